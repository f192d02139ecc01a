"""Start estimates, from up to three kinds of playback.

    likely    Jobs run as long as like jobs have, or else to their timeouts. Each job draws its place among like jobs
              from a hash of its id, so the first of many jobs to end is as early as it is in life. Of several such
              playbacks, the median counts.
    earliest  Jobs are among the quickest of their like, and those with no history end at once.
    latest    Jobs use their whole timeouts and grace periods.

A playback of a large cluster is costly. So the larger it is, the fewer there are, and for a listing they end early and
`deep_queue` does the rest. Asking about one job allows ten times as much.
"""

from collections.abc import Callable, Collection
from functools import cached_property
from hashlib import blake2b
from math import inf
from statistics import median_low

from reconciler.model.desired import DesiredState
from reconciler.model.jobs import Job
from reconciler.model.observed import Observed
from reconciler.model.plan import StartEstimate
from reconciler.planning import queries
from reconciler.planning.world import World
from reconciler.reports.estimates.deep_queue import rough_starts
from reconciler.reports.estimates.playback import Playback, RunTime, unfinished_part
from reconciler.reports.estimates.run_times import RunTimes

SMALL_CLUSTER = 200
"""In jobs that run or wait. Up to here there are several likely playbacks, and one for `earliest`."""

LARGE_CLUSTER = 10_000
"""Beyond so many, a listing has no estimates."""

MOST_WORK = 1000
"""Starts and endings in one playback."""

_ASKED_FACTOR = 10
_SAMPLES = 5
_QUICKEST = 0.15  # the quantile, for `earliest`


def _quantile(job: Job, sample: int, samples: int) -> float:
    """Over the samples, each job is once in each part of the range, and in another order than other jobs."""
    hashed = blake2b(job.id.encode(), digest_size=4).digest()
    stride = 1 + hashed[2] % max(samples - 1, 1)  # `samples` is a prime
    return ((hashed[3] + sample * stride) % samples + (int.from_bytes(hashed[:2]) + 0.5) / 65536) / samples


def _to_timeout(job: Job, elapsed: float) -> float:
    return inf if job.terms.timeout is None else max(job.terms.timeout - elapsed, 0)


class Estimator:
    """For one cluster at one moment. The world must have just stepped, and is not changed."""

    def __init__(
        self,
        world: World,
        *,
        is_asked: bool = False,
        run_times: RunTimes | None = None,
        size: int | None = None,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        """Estimates that are to be compared share `run_times` and `size`. `pause` is called between steps."""
        self._world, self._pause = world, pause
        self._run_times = run_times
        self.size = len(queries.placed_jobs(world)) + queries.queue_length(world) if size is None else size
        self._effort = _ASKED_FACTOR if is_asked else 1
        self.is_too_large = self.size > LARGE_CLUSTER * self._effort
        self._is_small = self.size <= SMALL_CLUSTER * self._effort

    @property
    def run_times(self) -> RunTimes:
        if self._run_times is None:
            self._run_times = RunTimes(self._world.records)
        return self._run_times

    def starts(self, job_ids: Collection[str]) -> dict[str, StartEstimate]:
        """Of these pending jobs."""
        soonest = self._soonest(job_ids)
        likely = latest = earliest = dict[str, float]()
        if soonest and not self.is_too_large and self._has_something_to_go_on():
            likely, latest = self.likely(soonest), self._latest(soonest)
            if self._is_small:
                earliest = self._play(soonest, self._quickest)
        found = dict.fromkeys(job_ids, StartEstimate(None, None, None))
        for job_id, first in soonest.items():
            last = latest.get(job_id, inf)
            middle = min(likely.get(job_id, inf), last)
            times = min(earliest.get(job_id, first), middle), middle, last
            found[job_id] = StartEstimate(*(None if each == inf else each for each in times))
        return found

    def _soonest(self, job_ids: Collection[str]) -> dict[str, float]:
        """Whatever other jobs do. It leaves out those that no node could ever take."""
        world, fits = self._world, dict[object, bool]()
        found = {}
        for job_id in job_ids:
            terms, record = world.jobs[job_id].terms, world.records.jobs.get(job_id)
            if (could_fit := fits.get(terms)) is None:
                could_fit = fits[terms] = queries.could_ever_fit(world, terms)
            if could_fit:
                found[job_id] = max(world.now, (record and (record.next_run or record.not_before)) or 0)
        return found

    def _has_something_to_go_on(self) -> bool:
        """In a small cluster, a playback may still find a job that time alone starts."""
        return self._is_small or self._has_timeouts or bool(self.run_times)

    @cached_property
    def _has_timeouts(self) -> bool:
        return any(job.terms.timeout for job in self._world.jobs.values())

    def likely(self, wanted: Collection[str]) -> dict[str, float]:
        samples = _SAMPLES if self._is_small and self.run_times else 1
        plays = [self._play(wanted, self._sampled(each, samples)) for each in range(samples)]
        return {job_id: median_low(each.get(job_id, inf) for each in plays) for job_id in wanted}

    def _sampled(self, sample: int, samples: int) -> RunTime:
        def run_time(job: Job, elapsed: float) -> float:
            usual = self.run_times.remaining(job, elapsed, _quantile(job, sample, samples))
            return min(usual, _to_timeout(job, elapsed))

        return run_time

    def _quickest(self, job: Job, elapsed: float) -> float:
        remaining = self.run_times.remaining(job, elapsed, _QUICKEST * _quantile(job, 0, 1) * 2)
        return 0.0 if remaining == inf else min(remaining, _to_timeout(job, elapsed))

    def _latest(self, wanted: Collection[str]) -> dict[str, float]:
        if not (self._is_small or self._has_timeouts):
            return {}
        playback = Playback(self._copy(), lambda job, elapsed: inf, stops_take_grace=True)
        starts, cut_off = playback.play(wanted, MOST_WORK * self._effort, self._pause)
        rough = rough_starts(cut_off, lambda job, _: job.latest_end(0), at_worst=True) if cut_off else {}
        return rough | starts

    def _play(self, wanted: Collection[str], run_time: RunTime) -> dict[str, float]:
        starts, cut_off = Playback(self._copy(), run_time).play(wanted, MOST_WORK * self._effort, self._pause)
        return (rough_starts(cut_off, run_time) if cut_off else {}) | starts

    @cached_property
    def _unfinished(self) -> tuple[DesiredState, Observed]:
        return unfinished_part(self._world)

    def _copy(self) -> World:
        self._pause()
        return World(*self._unfinished, self._world.now, self._world.calendar)
