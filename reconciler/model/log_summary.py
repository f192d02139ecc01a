"""Summaries of the event log, so that a report on a recent period need not read the log from its start.

To count use from some moment on, a report must know what was under way then: which attempts ran, which jobs
waited, and which quotas held. The events that say so may be months old. A summary is the log up to some event,
without the events that no longer matter: it grows with the unfinished jobs, not with the finished ones. Replaying
a summary and then the rest of the log gives the same report as replaying the whole log, for any period that
begins after the summary's `latest`. `reports.timeline` is what replays them, and a property test holds the two equal.

Summaries are derived from the log, so a store that has none only reads more.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reconciler.model import events as e
from reconciler.model.value import Value

INTERVAL = 5000
"""The fewest events between two summaries."""


class LogSummary(Value, frozen=True):
    """The events up to `serial` that are still in force after it."""

    serial: int = 0
    latest: float = 0.0  # the latest time that any event up to `serial` mentions; clocks can be set back
    truncated: bool = False  # the log had lost its beginning before it was first summarised
    events: tuple[e.LoggedEvent, ...] = ()

    @property
    def next_due(self) -> int:
        """A serial. Large summaries are made less often, so that together they stay smaller than the log."""
        return self.serial + max(INTERVAL, 2 * len(self.events))

    def window(self, later: Sequence[e.LoggedEvent]) -> "LogWindow":
        """`later` are the events that follow the summary."""
        lacks_beginning = not self.serial and bool(later) and later[0].serial > 1
        return LogWindow([*self.events, *later], self.truncated or lacks_beginning)

    def extended(self, later: Sequence[e.LoggedEvent]) -> "LogSummary":
        """The summary that also covers `later`, which is not empty."""
        log, truncated = self.window(later)
        ends = (each.event.at for each in later if isinstance(each.event, e.Ended))
        latest = max(self.latest, *(each.at for each in later), *ends)
        # The last event stays whatever it is, to show that the log had begun.
        kept = {each.serial: each for each in (*_in_force(log), log[-1])}
        return LogSummary(log[-1].serial, latest, truncated, tuple(kept[each] for each in sorted(kept)))


class LogWindow(NamedTuple):
    """All that a report needs of the log from some moment on, oldest first."""

    events: list[e.LoggedEvent]
    truncated: bool  # events that it would need are no longer kept


def _in_force(log: Iterable[e.LoggedEvent]) -> list[e.LoggedEvent]:
    repo: dict[str, e.LoggedEvent] = {}
    jobs: defaultdict[str, dict[type, e.LoggedEvent]] = defaultdict(dict)  # the last event of each type
    groups: dict[str, str] = {}
    regroupings: dict[str, list[e.LoggedEvent]] = {}  # by node, its last two: it takes two to show a change
    schedules: dict[str, e.LoggedEvent] = {}  # they outlast each run
    for logged in log:
        if isinstance(logged.event, (e.Forgotten, e.Cancelled)):
            schedules.pop(logged.event.job, None)
        match event := logged.event:
            case e.Scheduled() | e.RunDue():
                schedules[event.job] = logged
            case e.ParentsChecked() if event.job in jobs or event.job in schedules:
                jobs[event.job][e.ParentsChecked] = logged
            case e.RepoChanged():
                repo["suspended"] = logged
                if event.projects is not None:
                    repo["quotas"] = logged
            case (
                e.Submitted()
                | e.Retried()
                | e.Restored(outcome=None)
                | e.StopOrdered(reason="removed" | "idle")
            ):
                jobs[event.job][type(event)] = logged
            case e.Cancelled() if e.Started not in jobs[event.job] or e.Ended in jobs[event.job]:
                del jobs[event.job]
            case e.Stranded() | e.Adopted() | e.Cancelled():
                jobs[event.job][type(event)] = logged
            case e.Started():
                jobs[event.job] = {e.Started: logged}
            case e.Ended() if e.Started in jobs[event.job]:
                jobs[event.job][e.Ended] = logged
                if event.then == "finish":
                    del jobs[event.job]
            case e.Forgotten() | e.EditUndone():
                jobs.pop(event.job, None)
            case e.Noted() if groups.get(event.node) != event.group:
                groups[event.node] = event.group
                regroupings[event.node] = [*regroupings.get(event.node, [])[-1:], logged]
    parts = (
        repo.values(),
        schedules.values(),
        *(each.values() for each in jobs.values()),
        *regroupings.values(),
    )
    return [logged for part in parts for logged in part]
