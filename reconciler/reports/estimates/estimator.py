"""Start estimates, from up to three kinds of playback.

    likely    Jobs run as long as like jobs have, or else to their timeouts. Each job draws its place among like jobs
              from a hash of its id, so the first of many jobs to end is as early as it is in life. Of several such
              playbacks, the median counts.
    earliest  Jobs are among the quickest of their like, and those with no history end at once.
    latest    Jobs use their whole timeouts, grace periods and retries.

A playback of a large cluster is costly. So the larger it is, the fewer there are, and each ends after so much work,
when `deep_queue` does the rest. Asking about one job allows more.
"""

from collections.abc import Callable, Collection
from functools import cache, cached_property
from hashlib import blake2b
from math import inf
from statistics import median_low
from typing import NamedTuple

from reconciler.model.desired import DesiredState
from reconciler.model.jobs import Job, Terms
from reconciler.model.observed import Observed
from reconciler.model.plan import StartEstimate
from reconciler.planning import queries
from reconciler.planning.world import World
from reconciler.reports.estimates.deep_queue import rough_starts
from reconciler.reports.estimates.playback import Playback, RunTime, unfinished_part
from reconciler.reports.estimates.run_times import RunTimes


class Effort(NamedTuple):
    """Sizes are in unfinished jobs."""

    small_cluster: int  # up to here there are several likely playbacks, and one for `earliest`
    large_cluster: int  # beyond here there are none
    work: int  # of all playbacks together, in steps, starts and endings


LISTING = Effort(200, 10_000, 2400)
ASKED = Effort(1000, 30_000, 4800)

_SAMPLES = 5  # a prime
_QUICKEST = 0.3  # for `earliest`, every job is below this quantile


def _quantile(job: Job, sample: int, samples: int) -> float:
    """Over the samples, each job is once in each part of the range, and in another order than other jobs."""
    hashed = blake2b(job.id.encode(), digest_size=4).digest()
    stride = 1 + hashed[2] % max(samples - 1, 1)
    return ((hashed[3] + sample * stride) % samples + (int.from_bytes(hashed[:2]) + 0.5) / 65536) / samples


def _to_timeout(job: Job, elapsed: float) -> float:
    return inf if job.terms.timeout is None else max(job.terms.timeout - elapsed, 0)


def _longest(job: Job, elapsed: float) -> float:
    retries = job.max_retries if job.restart == "on-failure" else 0
    return (1 + retries) * job.latest_end(0) - elapsed


class Estimator:
    """For one cluster at one moment. The world must have just stepped, and is not changed."""

    def __init__(
        self,
        world: World,
        *,
        is_asked: bool = False,
        effort: Effort | None = None,
        run_times: RunTimes | None = None,
        size: int | None = None,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        """Estimates that are to be compared share `run_times` and `size`. `pause` is called between steps."""
        self._world, self._pause = world, pause
        self._run_times = run_times
        self.size = sum(not each.is_over for each in world.records.jobs.values()) if size is None else size
        self._effort = effort or (ASKED if is_asked else LISTING)
        self.is_too_large = self.size > self._effort.large_cluster
        self._is_small = self.size <= self._effort.small_cluster

    @property
    def run_times(self) -> RunTimes:
        if self._run_times is None:
            self._run_times = RunTimes(self._world.records, self._world.now)
        return self._run_times

    def starts(self, job_ids: Collection[str]) -> dict[str, StartEstimate]:
        """Of these waiting jobs. All three times are None for one that never starts, as things stand."""
        earliest = self._soonest(job_ids)
        likely = latest = dict[str, float]()
        if earliest and not self.is_too_large and self._has_something_to_go_on():
            likely, latest = self.likely(earliest), self._latest(earliest)
            if self._is_small:
                earliest = self._earliest(earliest)

        @cache
        def estimate(first: float, middle: float, last: float) -> StartEstimate:
            """A job that ends early can delay another, so the playbacks may come in any order."""
            middle = last if middle == inf else middle
            times = min(first, middle), middle, max(middle, last)
            return StartEstimate(*(None if each == inf else each for each in times))

        return {
            each: estimate(earliest.get(each, inf), likely.get(each, inf), latest.get(each, inf))
            for each in job_ids
        }

    def likely(self, wanted: Collection[str]) -> dict[str, float]:
        """Infinite for a job of which nothing can be said."""
        if self.is_too_large:
            return dict.fromkeys(wanted, inf)
        plays = [self._play(wanted, self._sampled(each))[0] for each in range(self._samples)]
        return {job_id: median_low([each.get(job_id, inf) for each in plays]) for job_id in wanted}

    def _soonest(self, job_ids: Collection[str]) -> dict[str, float]:
        """Whatever other jobs do. It leaves out those that no node could take, or whose parent has failed."""
        world, fits = self._world, dict[Terms, bool]()
        found = {}
        for job_id in job_ids:
            job, record = world.jobs[job_id], world.records.jobs.get(job_id)
            if (could_fit := fits.get(job.terms)) is None:
                could_fit = fits[job.terms] = queries.could_ever_fit(world, job.terms)
            if (
                could_fit
                and not job.suspend
                and not (record and record.awaits_parents and self._is_orphan(job))
            ):
                found[job_id] = max(world.now, (record and (record.next_run or record.not_before)) or 0)
        return found

    def _is_orphan(self, job: Job) -> bool:
        """A parent has failed, and has no next run."""
        world = self._world
        return any(
            each.when == "succeeded"
            and (parent := world.jobs.get(each.job))
            and not parent.cron
            and world.parents.verdict(each.job) == "ended"
            for each in job.after
        )

    def _has_something_to_go_on(self) -> bool:
        """In a small cluster, a playback may still find a job that time alone starts."""
        return self._is_small or self._has_timeouts or bool(self.run_times)

    @cached_property
    def _has_timeouts(self) -> bool:
        return any(job.terms.timeout for job in self._world.jobs.values())

    @cached_property
    def _samples(self) -> int:
        return _SAMPLES if self._is_small and self.run_times else 1

    def _sampled(self, sample: int) -> RunTime:
        """With one sample, a parent gets the median: its child's start would be down to a single draw."""
        typical = self._world.parents.names() if self._samples == 1 else ()

        def run_time(job: Job, elapsed: float) -> float:
            quantile = 0.5 if job.id in typical else _quantile(job, sample, self._samples)
            return min(self.run_times.remaining(job, elapsed, quantile), _to_timeout(job, elapsed))

        return run_time

    def _earliest(self, soonest: dict[str, float]) -> dict[str, float]:
        def quickest(job: Job, elapsed: float) -> float:
            remaining = self.run_times.remaining(job, elapsed, _QUICKEST * _quantile(job, 0, 1))
            return 0.0 if remaining == inf else min(remaining, _to_timeout(job, elapsed))

        starts, is_complete = self._play(soonest, quickest)
        return starts if is_complete else soonest | starts

    def _latest(self, wanted: Collection[str]) -> dict[str, float]:
        if not (self._is_small or self._has_timeouts):
            return {}
        starts, cut_off = self._playback(None).play(wanted, self._most_work, self._pause)
        return (rough_starts(cut_off, _longest, at_worst=True) if cut_off else {}) | starts

    def _play(self, wanted: Collection[str], run_time: RunTime) -> tuple[dict[str, float], bool]:
        """The starts, and whether the playback found them all by itself."""
        starts, cut_off = self._playback(run_time).play(wanted, self._most_work, self._pause)
        return (rough_starts(cut_off, run_time) if cut_off else {}) | starts, not cut_off

    @cached_property
    def _most_work(self) -> int:
        """Of one playback."""
        return self._effort.work // (self._samples + 2)

    @cached_property
    def _unfinished(self) -> tuple[DesiredState, Observed]:
        return unfinished_part(self._world)

    def _playback(self, run_time: RunTime | None) -> Playback:
        self._pause()
        return Playback(*self._unfinished, self._world.calendar, run_time)
