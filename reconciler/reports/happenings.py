"""The event log as one line for each thing that happened, with its cause.

One thing takes several entries of the log. A displacement is a promise of room, an order to stop, and an ending, and
only the order knows the cause. So that one is told, and the others are left out. Whether an entry is told depends
only on its own step, so a page of lines reads the same wherever the log was cut.

One step may also do the same to many jobs or nodes. A *burst* is the entries of one step, or a run of nodes that do
the same one after the other. Within a burst, more than a few lines that say the same become one.
Pages end between bursts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import asdict, replace

from reconciler.model import events as e
from reconciler.model.jobs import project_of
from reconciler.model.names import natural_key
from reconciler.model.views import EventView
from reconciler.reports.event_text import event_views, stop_cause

_MOST_APART = 3  # lines that say the same
_LONGEST_GAP = 60.0  # seconds, within a run of nodes
_TOLD_BY_ANOTHER = ("cancelled", "failed", "timeout")  # reasons for a stop
_ROUTINE = (e.Held, e.Pinned, e.Scheduled, e.FolderMeasured, e.FolderMoved, e.Drained, e.ResetOrdered)
_DISPLACED = {"reclaim": "whose project is owed the room", "priority": "which has a higher priority"}


class Happening(EventView, frozen=True):
    """One line. Its `job` or `node` is one of its subjects, and all its jobs are in one project."""

    subjects: tuple[str, ...]
    claimant: str  # the job that displaced them
    may_lack_subjects: bool = False  # its burst goes on in the older entries


class Wanted(NamedTuple):
    """Which lines to tell."""

    accepts: Callable[[EventView], bool] = lambda _: True
    routine: bool = False  # also the small steps of one job or node
    every_entry: bool = False  # as `reconciler events` has them


def bursts(log: Sequence[e.LoggedEvent], wanted: Wanted) -> list[list[Happening]]:
    """From a log that has the oldest first. The bursts and their lines have the newest first."""
    found: list[list[Happening]] = []
    for line in _lines(log, wanted):
        if found and _is_one_burst(found[-1][-1], line):
            found[-1].append(line)
        else:
            found.append([line])
    return [each[::-1] if wanted.every_entry else _merged(each) for each in reversed(found)]


def _lines(log: Sequence[e.LoggedEvent], wanted: Wanted) -> Iterator[Happening]:
    told = {each.serial: each.event for each in (log if wanted.every_entry else _told(log, wanted.routine))}
    for view in event_views(each for each in log if each.serial in told):
        event, claimant = told[view.serial], ""
        if isinstance(event, e.StopOrdered):
            claimant = event.claimant
            view = replace(view, type="displace") if claimant else view
            view = view if wanted.every_entry else replace(view, message=_stop_message(event))
        if wanted.accepts(view):
            subject = view.job or view.node
            yield Happening(**asdict(view), subjects=(subject,) if subject else (), claimant=claimant)


def _stop_message(event: e.StopOrdered) -> str:
    if not event.claimant:
        return f"stopped, as {stop_cause(event)}"
    return ", ".join(filter(None, (stop_cause(event), _DISPLACED.get(event.reason))))


def _told(log: Iterable[e.LoggedEvent], routine: bool) -> Iterator[e.LoggedEvent]:
    for _, entries in groupby(log, lambda each: each.at):
        step = list(entries)
        placed = {each.event.job for each in step if isinstance(each.event, e.Started | e.Claimed)}
        deferred = {
            each.event.job for each in step if isinstance(each.event, e.ParentsChecked) and each.event.unmet
        }
        for entry in step:
            match entry.event:
                case e.Claimed() | e.ClaimDropped() | e.Ended(how="stopped"):
                    pass
                case e.StopOrdered(reason=reason) if reason in _TOLD_BY_ANOTHER:
                    pass
                case e.Submitted(job=job) | e.RunDue(job=job) | e.ParentsChecked(job=job) if job in placed:
                    pass
                case e.Submitted(job=job) if job in deferred:
                    pass
                case event if routine or not isinstance(event, _ROUTINE):
                    yield entry


def _is_one_burst(earlier: Happening, later: Happening) -> bool:
    is_alike = bool(earlier.node and later.node) and earlier.message == later.message
    return earlier.at == later.at or (is_alike and later.at - earlier.at < _LONGEST_GAP)


def _merged(burst: list[Happening]) -> list[Happening]:
    alike: defaultdict[tuple[str, str, str], list[Happening]] = defaultdict(list)
    for line in burst:
        alike[project_of(line.job or ""), line.type, _summary(line)].append(line)
    merged = []
    for (_, _, summary), lines in alike.items():
        subjects = sorted({name for line in lines for name in line.subjects}, key=natural_key)
        if len(subjects) > _MOST_APART:
            lines = [replace(lines[-1], message=summary, subjects=tuple(subjects))]
        merged += lines
    return sorted(merged, key=lambda line: -line.serial)


def _summary(line: Happening) -> str:
    """What it says, less a plain start's nodes, which are sure to differ between jobs."""
    return "started" if line.type == "start" and ": " not in line.message else line.message
