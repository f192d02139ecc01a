"""Whose expected starts a change moves."""

from collections.abc import Mapping, Sequence
from math import inf

from reconciler.model.names import natural_key
from reconciler.model.plan import MovedStart, Pending, StartEstimate
from reconciler.planning.world import World
from reconciler.reports.estimates.estimator import Estimator
from reconciler.reports.forecast import Forecast

_NOTICEABLE = 60.0  # seconds

Starts = Mapping[str, float | None]
"""The likely start of each job that waits."""


def moved_starts(
    base: Forecast, changed: World, estimator: Estimator, estimates: Mapping[str, StartEstimate]
) -> list[MovedStart]:
    """Of the jobs that wait on one side, and wait or run on the other. `estimator` made the change's `estimates`."""
    with_change = {job_id: each.likely for job_id, each in estimates.items()}
    alike = Estimator(base.world, run_times=estimator.run_times, size=estimator.size)
    without = _likely_starts(alike, base.plan.pending, with_change)
    moved = []
    for job_id in without.keys() | with_change.keys():
        if not (_is_due(base.world, without, job_id) and _is_due(changed, with_change, job_id)):
            continue
        before, after = without.get(job_id, changed.now), with_change.get(job_id, changed.now)
        seconds = None if before is None or after is None else round(after - before, 3)
        if before != after and (seconds is None or abs(seconds) >= _NOTICEABLE):
            moved.append(MovedStart(job_id, before, after, seconds, changed.owner_of(job_id)))
    return sorted(moved, key=lambda each: (-abs(each.seconds or inf), natural_key(each.job)))


def _likely_starts(estimator: Estimator, jobs: Sequence[Pending], other_side: Starts) -> Starts:
    """Whole estimates cost twice as much, but only they say what counts as unknown."""
    placeable, found = [each.job for each in jobs if each.placeable], {}
    compared = [other_side[each] for each in placeable if each in other_side]
    if compared and None not in compared:
        found = {job_id: at for job_id, at in estimator.likely(placeable).items() if at < inf}
    rest = estimator.starts([each.job for each in jobs if each.job not in found])
    return found | {job_id: each.likely for job_id, each in rest.items()}


def _is_due(world: World, waiting: Starts, job_id: str) -> bool:
    record = world.records.jobs.get(job_id)
    return job_id in waiting or bool(record and record.attempt and not record.attempt.stop)
