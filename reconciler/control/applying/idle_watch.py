"""Counts how long each job's GPUs have all been idle, and turns that into events for the planner.

Samples change all the time, so they are counted here, in memory, and `poll` says when the loop has something to
record. A job is *marked* once its count has reached its project's `idleTimeout`. Every step first asks for `events`,
which lifts each mark that the latest samples don't bear out. So the planner may trust any mark that it sees.

Only time for which every GPU of every replica was measured at zero is counted, and any use ends the count. Unknown
time adds nothing, and too much of it at once ends the count too. Long counts are stored now and then, so that to a
new server the time since then is one more gap.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from typing import NamedTuple

from msgspec import Struct

from reconciler.model import events as e
from reconciler.model.desired import DesiredState
from reconciler.model.jobs import project_of
from reconciler.model.observed import Observed
from reconciler.model.records import IdleCount, JobAttempt
from reconciler.model.samples import SAMPLE_LIFETIME, NodeSample

STORE_EVERY = 600.0
"""Seconds of idleness between two stores of a count. A shorter count isn't stored."""

_JITTER = 1.0  # between two samples that follow each other, as their times are set on arrival

Samples = Mapping[str, NodeSample]


def longest_gap(timeout: float) -> float:
    """Of unknown use, that only pauses a count."""
    return max(timeout / 10, 60.0)


class _Span(NamedTuple):
    """For which one replica has been measured as idle, with no break."""

    start: float
    end: float


class _Count(Struct):
    seconds: float
    until: float  # the end of the last time that was counted
    spans: dict[int, _Span] = {}  # by rank; none for a replica whose use is unknown now
    was_marked: bool = False


class IdleWatch:
    """For one writer of a cluster. `poll` may be called from another thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._desired: DesiredState | None = None
        self._observed: Observed | None = None
        self._counts: dict[int, _Count] = {}  # by the attempt's serial
        self._due: set[str] = set()  # the jobs whose marks `poll` has found to be wrong

    @property
    def has_work(self) -> bool:
        """Whether there is any need to poll."""
        desired = self._desired
        return bool(
            self._counts or (desired and any(each.idle_timeout for each in desired.projects.values()))
        )

    def poll(self, samples: Samples, now: float) -> bool:
        """Counts the samples of all jobs. True if there is something to record."""
        with self._lock:
            if not (observed := self._observed):
                return False
            running = set()
            for job_id, record in observed.records.jobs.items():
                if (attempt := record.attempt) and not attempt.stop:
                    running.add(attempt.serial)
                    if self._change_of_mark(job_id, attempt, samples, now):
                        self._due.add(job_id)
            for serial in self._counts.keys() - running:
                del self._counts[serial]
            return bool(self._due or self._counts_to_store(observed))

    def events(
        self, desired: DesiredState, observed: Observed, marked: Iterable[str], samples: Callable[[], Samples]
    ) -> list[e.Event]:
        """To be recorded before the step decides anything. `marked` are the jobs that have a mark."""
        with self._lock:
            if self._observed is None:
                stored = observed.records.counters.idle_counts
                self._counts = {serial: _Count(each.seconds, each.until) for serial, each in stored.items()}
            self._desired, self._observed = desired, observed
            due, self._due = self._due.union(marked), set()
            marks = list(self._changes_of_marks(due, observed, samples())) if due else []
            found = [*marks, self._counts_to_store(observed)]
            return [each for each in found if each]

    def _changes_of_marks(
        self, job_ids: set[str], observed: Observed, samples: Samples
    ) -> Iterator[e.Event | None]:
        for job_id in sorted(job_ids):
            record = observed.records.jobs.get(job_id)
            if record and record.attempt and not record.attempt.stop:
                yield self._change_of_mark(job_id, record.attempt, samples, observed.at)

    def _change_of_mark(
        self, job_id: str, attempt: JobAttempt, samples: Samples, now: float
    ) -> e.Event | None:
        project = self._desired and self._desired.projects.get(project_of(job_id))
        if not (project and (timeout := project.idle_timeout) and _can_be_idle(attempt)):
            self._counts.pop(attempt.serial, None)
            return e.IdleMarkLifted(job_id, "timeout") if attempt.idle_for else None
        if (count := self._count(attempt, samples, timeout)) is None:
            return e.IdleMarkLifted(job_id, "busy") if attempt.idle_for else None
        count.was_marked |= bool(attempt.idle_for)
        is_known = len(count.spans) == len(attempt.placements) and abs(now - count.until) <= SAMPLE_LIFETIME
        if is_known and count.seconds >= timeout:
            return e.MarkedIdle(job_id, timeout, count.was_marked) if attempt.idle_for != timeout else None
        if not attempt.idle_for:
            return None
        return e.IdleMarkLifted(job_id, "timeout" if timeout > attempt.idle_for else "unknown")

    def _count(self, attempt: JobAttempt, samples: Samples, timeout: float) -> _Count | None:
        """Takes in the attempt's latest samples, which may have been seen before. None if it is busy."""
        idle_ranks: dict[int, NodeSample] = {}
        for rank, placement in enumerate(attempt.placements):
            if (sample := samples.get(placement.node)) is None:
                continue
            use = _utilisations(sample, attempt.serial, rank)
            if any(use):
                self._counts.pop(attempt.serial, None)
                return None
            if len(use) == len(placement.gpus) and None not in use and self._has_begun(attempt, rank):
                idle_ranks[rank] = sample
        count = self._counts.get(attempt.serial) or self._counts.setdefault(attempt.serial, _Count(0.0, -inf))
        count.spans = {rank: _extended(count.spans.get(rank), sample) for rank, sample in idle_ranks.items()}
        if len(count.spans) == len(attempt.placements):
            start = max(attempt.started_at, *(each.start for each in count.spans.values()))
            end = min(each.end for each in count.spans.values())
            clock_went_back = end < count.until - SAMPLE_LIFETIME
            if clock_went_back or start - count.until > longest_gap(timeout):
                count.seconds, count.until, count.was_marked = 0.0, min(start, end), False
            count.seconds += max(end - max(start, count.until), 0.0)
            count.until = max(count.until, end)
        return count

    def _has_begun(self, attempt: JobAttempt, rank: int) -> bool:
        """Its command runs, on a node that answers. To pull an image or fetch a folder is not to be idle."""
        report = self._observed and self._observed.nodes.get(attempt.placements[rank].node)
        return any(
            each.serial == attempt.serial
            and each.rank == rank
            and each.state == "running"
            and not each.starting
            for each in (report.replicas if report and report.ready else ())
        )

    def _counts_to_store(self, observed: Observed) -> e.IdleCounted | None:
        """All the long ones together, once any has grown enough. One that has ended is forgotten at once."""
        stored = observed.records.counters.idle_counts
        long = {serial: each for serial, each in self._counts.items() if each.seconds >= STORE_EVERY}
        ended = [
            serial
            for serial, each in stored.items()
            if serial not in long or long[serial].seconds < each.seconds
        ]
        last = max((each.until for each in stored.values()), default=-inf)
        is_due = any(each.until >= last + STORE_EVERY for each in long.values())
        counts = {serial: IdleCount(int(each.seconds), each.until) for serial, each in long.items() if is_due}
        return e.IdleCounted(counts, tuple(sorted(ended))) if counts or ended else None


def _can_be_idle(attempt: JobAttempt) -> bool:
    """Of a MIG instance there is only DCGM's profiling metric, which is known to stick at zero under load."""
    return attempt.request.mode not in ("none", "mig")


def _utilisations(sample: NodeSample, serial: int, rank: int) -> list[float | None]:
    for replica in sample.replicas:
        if replica.serial == serial and replica.rank == rank:
            return [gpu.utilisation for gpu in replica.gpus]
    return []


def _extended(span: _Span | None, sample: NodeSample) -> _Span:
    start = sample.at - sample.seconds
    follows_on = span is not None and start - _JITTER <= span.end <= sample.at
    return _Span(span.start if span and follows_on else start, sample.at)
