"""Start estimates for the reads. A command works them out on the spot; a server shares them between its callers."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model.observed import Observed
from reconciler.model.plan import StartEstimate
from reconciler.model.views import JobExplanation, JobView
from reconciler.planning.state_updater import is_pending
from reconciler.planning.world import World
from reconciler.reports.estimates import words
from reconciler.reports.estimates.estimator import Estimator
from reconciler.reports.estimates.sizes import compare_sizes

_UNKNOWN = StartEstimate(None, None, None)


class Estimated(NamedTuple):
    starts: dict[str, StartEstimate]
    sizes: str = ""


class Question(NamedTuple):
    stepped: World  # it belongs to the thread that asks
    observed: Observed  # from which that was made, by one step
    job_ids: Collection[str]
    is_asked: bool  # about one job, which is worth more effort


def still_waits(world: World, job_id: str) -> bool:
    job, record = world.jobs.get(job_id), world.records.jobs.get(job_id)
    return job is not None and record is not None and is_pending(job, record)


def work_out(
    world: World, job_ids: Collection[str], *, is_asked: bool, pause: Callable[[], None] = lambda: None
) -> Estimated:
    estimator = Estimator(world, is_asked=is_asked, pause=pause)
    starts = estimator.starts(job_ids)
    if not (is_asked and starts):
        return Estimated(starts)
    ((job_id, start),) = starts.items()
    alike = partial(Estimator, is_asked=True, run_times=estimator.run_times, size=estimator.size, pause=pause)
    return Estimated(starts, compare_sizes(world, world.jobs[job_id], start.likely, alike))


class Estimates:
    """Adds estimates to what the reads show."""

    @property
    def version(self) -> int:
        """It rises when the same question may get a better answer."""
        return 0

    def _answer(self, question: Question) -> Estimated:
        """It lacks the jobs that aren't worked out yet."""
        return work_out(question.stepped, question.job_ids, is_asked=question.is_asked)

    def in_jobs(self, jobs: Sequence[JobView], stepped: World, observed: Observed) -> list[JobView]:
        return self._filled(jobs, stepped, observed, is_asked=False)[0]

    def in_explanation(self, found: JobExplanation, stepped: World, observed: Observed) -> JobExplanation:
        (job,), sizes = self._filled([found.job], stepped, observed, is_asked=True, by=found.waits_until)
        latest = job.estimated_start.latest if job.estimated_start else None
        if latest is not None and found.waits_until is not None and latest < found.waits_until:
            found = replace(found, waits_for="", waits_until=None)  # timeouts make room before that matters
        return replace(found, job=job, sizes=sizes)

    def _filled(
        self,
        jobs: Sequence[JobView],
        world: World,
        observed: Observed,
        *,
        is_asked: bool,
        by: float | None = None,
    ) -> tuple[list[JobView], str]:
        """With the comparison of sizes. `by` is when time alone is known to start the job."""
        if not any(each.state == "pending" for each in jobs):
            return list(jobs), ""
        waiting = {each.job for each in jobs if each.state == "pending" and still_waits(world, each.job)}
        is_too_large = Estimator(world, is_asked=is_asked).is_too_large
        question = Question(world, observed, waiting, is_asked)
        starts, sizes = self._answer(question) if waiting and not is_too_large else Estimated({})
        described = words.EstimateWords(world)

        def estimate(job_id: str) -> tuple[StartEstimate, str]:
            if job_id not in waiting:
                return StartEstimate(world.now, world.now, world.now), words.NOW
            if is_too_large:
                return _UNKNOWN, words.TOO_LARGE if is_asked else words.ASK_EXPLAIN
            if job_id not in starts:
                return _UNKNOWN, words.NOT_READY
            start = _between(starts[job_id], world.now, by)
            return start, described.of(world.jobs[job_id], start)

        def filled(job: JobView) -> JobView:
            start, text = estimate(job.job)
            return replace(job, estimated_start=start, estimate=text)

        return [filled(each) if each.state == "pending" else each for each in jobs], sizes


def _between(start: StartEstimate, now: float, by: float | None) -> StartEstimate:
    """A shared estimate may be a little old."""

    def bounded(at: float | None) -> float | None:
        if at is None:
            return by
        return max(at if by is None else min(at, by), now)

    return StartEstimate(bounded(start.earliest), bounded(start.likely), bounded(start.latest))
