"""Reads the event log backward, a page of lines at a time."""

from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model.events import LoggedEvent
from reconciler.reports.happenings import Happening, Wanted, bursts
from reconciler.server.view_cache import CachedView

_FIRST_READ, _MOST_READ = 250, 16_000  # entries of the log, for one page


class EventPage(NamedTuple):
    lines: list[Happening]  # the newest first
    older: int  # the `before` of the next page; 0 where the log has no more


def read_page(
    cached: CachedView, wanted: Wanted, lines: int, before: int = 0, job: str = "", node: str = ""
) -> EventPage:
    """At least so many lines, unless the log ends, or a bounded part of it has no more."""
    backend, log, size = cached.view.backend, list[LoggedEvent](), _FIRST_READ
    before = before or cached.view.observed.records.counters.serial + 1
    while True:
        more = (
            backend.events(job, node, limit=size, before=log[0].serial if log else before) if backend else []
        )
        log = more + log
        found, shown = bursts(log, wanted), list[Happening]()
        for burst in found:
            if len(shown) >= lines:
                return EventPage(shown, _end_of_step(log, burst[0]))
            shown += burst
        if len(more) < size:
            return EventPage(shown, 0)
        if len(log) >= _MOST_READ:
            is_cut = [len(each.subjects) > 1 and each.at == log[0].at for each in shown]
            marked = [replace(each, may_lack_subjects=cut) for each, cut in zip(shown, is_cut, strict=True)]
            return EventPage(marked, log[0].serial)
        size = 3 * len(log)


def _end_of_step(log: list[LoggedEvent], line: Happening) -> int:
    """The serial after those of the line's step."""
    return next(
        (each.serial for each in log if each.serial > line.serial and each.at != line.at), log[-1].serial + 1
    )


def recent(cached: CachedView, lines: int) -> list[Happening]:
    """The last things that happened, the newest first. `lines` in event_parts.html shows them."""
    return cached.memo(("recent events", lines), lambda: read_page(cached, Wanted(), lines).lines[:lines])
