"""Whose expected starts a change moves."""

from collections.abc import Mapping
from math import inf

from reconciler.model.names import natural_key
from reconciler.model.plan import MovedStart, StartEstimate
from reconciler.planning.world import World

_NOTICEABLE = 60.0  # seconds

Estimates = Mapping[str, StartEstimate]
"""For each job that waits."""


def moved_starts(base: World, without: Estimates, changed: World, with_change: Estimates) -> list[MovedStart]:
    """Of the jobs that wait on one side, and wait or run on the other."""
    moved = []
    for job_id in without.keys() | with_change.keys():
        if not (_is_due(base, without, job_id) and _is_due(changed, with_change, job_id)):
            continue
        before, after = _likely(base, without, job_id), _likely(changed, with_change, job_id)
        seconds = None if before is None or after is None else round(after - before, 3)
        if before != after and (seconds is None or abs(seconds) >= _NOTICEABLE):
            moved.append(MovedStart(job_id, before, after, seconds, changed.owner_of(job_id)))
    return sorted(moved, key=lambda each: (-abs(each.seconds or inf), natural_key(each.job)))


def _is_due(world: World, estimates: Estimates, job_id: str) -> bool:
    record = world.records.jobs.get(job_id)
    return job_id in estimates or bool(record and record.attempt and not record.attempt.stop)


def _likely(world: World, estimates: Estimates, job_id: str) -> float | None:
    return estimates[job_id].likely if job_id in estimates else world.now
