"""The event log as spans of time: who had GPUs, who waited, and under which quotas.

It can be fed bit by bit, so a server reads each event once. A back end may leave out old events that no longer
matter: `model.log_summary` must keep all that this reads.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from reconciler.model import events as e
from reconciler.model.jobs import project_of
from reconciler.model.usage import DisplacedJob
from reconciler.model.value import MILLION

HOUR = 3600.0


class GpuSpan(NamedTuple):
    project: str
    owner: str
    group: str
    amount: int  # millionths of a GPU
    start: float
    end: float = inf


class QueueSpan(NamedTuple):
    project: str
    start: float
    end: float
    started: bool  # False: it was withdrawn, or still waits


class QuotaSpan(NamedTuple):
    start: float
    shares: dict[str, e.Entitlement]


class _RunningAttempt(NamedTuple):
    span: GpuSpan
    began: float
    node: str  # of rank 0, whose quota group is the job's


class Timeline:
    """When each job had GPUs or waited. `gpu_spans` and `all_waits` add open spans to `held` and `waits`."""

    def __init__(self) -> None:
        self.serial = 0
        self.began = inf
        self.truncated = False  # a back end has dropped the log's beginning
        self.quota_spans: list[QuotaSpan] = []
        self.held: list[GpuSpan] = []
        self.waits: list[QueueSpan] = []
        self.displacements: list[DisplacedJob] = []
        self.queued: dict[str, float] = {}  # by job, since when
        self._running: dict[str, _RunningAttempt] = {}
        self._stranded: dict[str, _RunningAttempt] = {}  # each span begins when its node was lost
        self._groups: dict[str, str] = {}
        self._led_from: defaultdict[str, set[str]] = defaultdict(set)  # attempts' jobs, by the node of rank 0
        self._unfinished: set[str] = set()
        self._suspended: frozenset[str] = frozenset()
        self._between_runs: set[str] = set()
        self._awaiting_parents: set[str] = set()

    def feed(self, log: Iterable[e.LoggedEvent]) -> None:
        for logged in log:
            self.truncated |= not self.serial and logged.serial > 1
            self.serial, self.began = logged.serial, min(self.began, logged.at)
            self._take(logged.event, logged.at)

    def gpu_spans(self, unnoticed: Iterable[e.Event] = ()) -> Iterator[GpuSpan]:
        """`unnoticed` are endings that the nodes report and the log doesn't have yet."""
        ends = {each.job: each.at for each in unnoticed if isinstance(each, e.Ended)}
        yield from self.held
        for job, attempt in self._running.items():
            yield attempt.span._replace(end=ends[job]) if job in ends else attempt.span

    def span_of(self, job: str) -> GpuSpan | None:
        """What its running attempt is charged, and to whom."""
        return attempt.span if (attempt := self._running.get(job)) else None

    def all_waits(self) -> Iterator[QueueSpan]:
        yield from self.waits
        yield from (QueueSpan(project_of(job), since, inf, False) for job, since in self.queued.items())

    def forget(self, before: float) -> None:
        self.held = [each for each in self.held if each.end >= before]
        self.waits = [each for each in self.waits if each.end >= before]
        self.displacements = [each for each in self.displacements if each.at >= before]

    def _take(self, event: e.Event, at: float) -> None:
        if isinstance(event, (e.Submitted, e.Forgotten, e.Cancelled, e.EditUndone)):
            self._awaiting_parents.discard(event.job)
        if isinstance(event, (e.Forgotten, e.Cancelled)):
            self._between_runs.discard(event.job)
        match event:
            case e.Scheduled():
                self._defer(event.job, self._between_runs, at, is_deferred=event.next_run is not None)
            case e.RunDue():
                self._unfinished.add(event.job)
                self._defer(event.job, self._between_runs, at, is_deferred=False)
            case e.ParentsChecked():
                self._defer(event.job, self._awaiting_parents, at, is_deferred=bool(event.unmet))
            case e.Started():
                self._unfinished.add(event.job)
                self._leave_queue(event.job, at, started=True)
                span = GpuSpan(
                    project_of(event.job), event.owner, event.group, round(event.gpus * MILLION), at
                )
                node = event.placements[0].node
                self._running[event.job] = _RunningAttempt(span, at, node)
                self._led_from[node].add(event.job)
            case e.Ended() if attempt := self._running.pop(event.job, None):
                self._led_from[attempt.node].discard(event.job)
                end = max(event.at, attempt.began)
                self.held.append(attempt.span._replace(end=end))
                if event.then == "finish":
                    self._unfinished.discard(event.job)
                self._join_queue(event.job, end)
            case e.Ended() if attempt := self._stranded.pop(event.job, None):
                self._led_from[attempt.node].discard(event.job)
                if event.then == "finish":
                    self._unfinished.discard(event.job)
                    self._leave_queue(event.job, at)
            case e.Stranded() if attempt := self._running.pop(event.job, None):
                end = max(at, attempt.began)
                self.held.append(attempt.span._replace(end=end))
                self._stranded[event.job] = attempt._replace(span=attempt.span._replace(start=end))
                self._join_queue(event.job, end)
            case e.Adopted() if attempt := self._stranded.pop(event.job, None):  # it had its GPUs all along
                self.queued.pop(event.job, None)
                self._running[event.job] = attempt
            case e.Submitted() | e.Retried() | e.Restored(outcome=None):
                self._unfinished.add(event.job)
                self._join_queue(event.job, at)
            case e.Forgotten() | e.EditUndone() | e.Cancelled() | e.StopOrdered(reason="removed"):
                self._unfinished.discard(event.job)
                self._leave_queue(event.job, at)
            case e.StopOrdered() if event.claimant and (attempt := self._running.get(event.job)):
                group, gpus = attempt.span.group, attempt.span.amount / MILLION
                lost = max(at - attempt.began, 0)
                if event.checkpoint_every:
                    lost %= event.checkpoint_every
                work = round(gpus * lost / HOUR, 9)
                self.displacements.append(
                    DisplacedJob(at, event.job, event.claimant, event.reason, group, gpus, work)
                )
                if event.reason == "idle":  # it doesn't queue again by itself
                    self._unfinished.discard(event.job)
            case e.Noted():
                if self._groups.setdefault(event.node, event.group) != event.group:
                    self._regroup(event.node, event.group, at)
            case e.RepoChanged():
                self._change_repo(event, at)

    def _defer(self, job: str, deferred: set[str], at: float, *, is_deferred: bool) -> None:
        """A wait for a time or a parent is no wait for GPUs."""
        if is_deferred:
            deferred.add(job)
            self.queued.pop(job, None)
        else:
            deferred.discard(job)
            self._join_queue(job, at)

    def _join_queue(self, job: str, at: float) -> None:
        if job in self._between_runs or job in self._awaiting_parents:
            return
        if job in self._unfinished and job not in self._suspended and job not in self._running:
            self.queued.setdefault(job, at)

    def _leave_queue(self, job: str, at: float, *, started: bool = False) -> None:
        if (since := self.queued.pop(job, None)) is not None:
            self.waits.append(QueueSpan(project_of(job), since, max(at, since), started))

    def _regroup(self, node: str, group: str, at: float) -> None:
        self._groups[node] = group
        for job in sorted(self._led_from[node]):
            if (attempt := self._running.get(job)) and attempt.span.group != group:
                self.held.append(attempt.span._replace(end=at))
                self._running[job] = attempt._replace(span=attempt.span._replace(group=group, start=at))
            elif attempt := self._stranded.get(job):
                self._stranded[job] = attempt._replace(span=attempt.span._replace(group=group))

    def _change_repo(self, event: e.RepoChanged, at: float) -> None:
        if event.projects is not None and (
            not self.quota_spans or self.quota_spans[-1].shares != event.projects
        ):
            self.quota_spans.append(QuotaSpan(at, event.projects))
        earlier, self._suspended = self._suspended, frozenset(event.suspended)
        for job in sorted(self._suspended - earlier):
            self._leave_queue(job, at)
        for job in sorted(earlier - self._suspended):
            self._join_queue(job, at)
