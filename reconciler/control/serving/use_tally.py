"""Adds samples up in memory: each account's busy GPU-time, and each attempt's use since it was last written.

It follows the event log to know whose an attempt is, so it charges the same accounts as `usage`, and needs nothing
of the control loop. A sample counts once, and only for the time that it covers. All other time stays unknown.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from reconciler.model import events as e
from reconciler.model.samples import NodeSample, ReplicaSample
from reconciler.model.use_history import FIGURES, Account, UsePoint
from reconciler.reports.timeline import Timeline
from reconciler.reports.top import busy_weight
from reconciler.store.use_history import NewPoint

_LATEST = 1.5  # a sample that comes within so many of its lengths follows on from the last one


class _Attempt:
    __slots__ = ("booked", "gpus", "job", "number", "replicas", "started_at", "weight", "written_until")

    def __init__(self, event: e.Started, at: float) -> None:
        self.job, self.number, self.replicas = event.job, event.attempt, len(event.placements)
        self.started_at = self.written_until = at
        self.gpus = len(event.placements[0].gpus)  # of each replica
        self.booked = event.gpus / (self.gpus * self.replicas or 1)  # of each GPU
        self.weight = busy_weight(event.terms.request, self.booked)


class _Sums:
    """For each of the `FIGURES`, its sum over time, and the time for which it was known."""

    __slots__ = ("attempt", "end", "known", "seconds", "simulated", "start", "totals")

    def __init__(self, attempt: _Attempt, start: float, simulated: bool) -> None:
        self.attempt, self.start, self.end, self.simulated = attempt, start, start, simulated
        self.seconds = 0.0
        self.totals, self.known = [0.0] * len(FIGURES), [0.0] * len(FIGURES)

    def add(self, first: int, values: Iterable[float | None], seconds: float) -> None:
        for place, value in enumerate(values, first):
            if value is not None:
                self.totals[place] += value * seconds
                self.known[place] += seconds


class UseTally:
    def __init__(self, since: float) -> None:
        """What was sampled before `since` may have been counted by an earlier server."""
        self.counters: dict[Account, list[float]] = {}  # measured and busy GPU-seconds
        self._since = since
        self._timeline = Timeline()
        self._attempts: dict[int, _Attempt] = {}  # by serial
        self._serials: dict[str, int] = {}  # by job
        self._sampled_at: dict[str, float] = {}  # by node
        self._unwritten: dict[int, _Sums] = {}  # by serial; the longest unwritten first

    @property
    def serial(self) -> int:
        return self._timeline.serial

    @property
    def running(self) -> int:
        return len(self._attempts)

    @property
    def unwritten(self) -> int:
        return len(self._unwritten)

    def follow(self, log: Sequence[e.LoggedEvent]) -> None:
        self._timeline.feed(log)
        self._timeline.forget(before=float("inf"))
        for each in log:
            if isinstance(event := each.event, (e.Started, e.Ended)):
                self._attempts.pop(self._serials.pop(event.job, 0), None)
            if isinstance(event, e.Started):
                self._attempts[each.serial], self._serials[event.job] = _Attempt(event, each.at), each.serial

    def add(self, samples: Mapping[str, NodeSample]) -> None:
        for node, sample in samples.items():
            last = self._sampled_at.get(node, self._since)
            if sample.at != last:
                start = last if sample.at - last <= _LATEST * sample.seconds else sample.at - sample.seconds
                self._sampled_at[node] = sample.at
                for replica in sample.replicas:
                    self._add_replica(replica, max(start, self._since), sample)

    def _add_replica(self, replica: ReplicaSample, start: float, sample: NodeSample) -> None:
        attempt = self._attempts.get(replica.serial)
        if attempt is None or not (span := self._timeline.span_of(attempt.job)):
            return
        start = max(start, attempt.started_at)
        if (seconds := sample.at - start) <= 0:
            return
        if (sums := self._unwritten.get(replica.serial)) is None:
            start = max(start, attempt.written_until)  # a gang's nodes don't sample at the same moments
            sums = self._unwritten[replica.serial] = _Sums(attempt, start, sample.simulated)
        sums.end = max(sums.end, sample.at)
        sums.seconds += seconds / attempt.replicas
        sums.add(4, (replica.cpu, replica.memory), seconds)
        known = []
        for gpu in replica.gpus[: attempt.gpus]:
            sums.add(0, (gpu.utilisation, gpu.memory_used, gpu.power, gpu.temperature), seconds)
            if gpu.utilisation is not None:
                known.append(gpu.utilisation)
        if known:
            account = Account(span.project, span.owner, span.group, sample.simulated)
            counters = self.counters.setdefault(account, [0.0, 0.0])
            counters[0] += attempt.booked * len(known) * seconds
            counters[1] += attempt.weight * sum(known) * seconds

    def take_points(self, most: int | None) -> list[NewPoint]:
        """Those that have waited longest. The others go on adding up."""
        points = []
        for serial in list(islice(self._unwritten, most)):
            sums = self._unwritten.pop(serial)
            attempt, pairs = sums.attempt, zip(sums.totals, sums.known, strict=True)
            attempt.written_until = sums.end
            means = [total / seconds if seconds else None for total, seconds in pairs]
            point = UsePoint(sums.start, sums.end, sums.seconds, *means)
            points.append(
                NewPoint(serial, attempt.job, attempt.number, attempt.started_at, sums.simulated, point)
            )
        return points
