"""Remembers the jobs that have left the repo, so that a revert runs nothing again and finds every working folder."""

from functools import cached_property
from heapq import nlargest

from reconciler.model import events as e
from reconciler.model.job_identity import removal_key
from reconciler.model.jobs import Job
from reconciler.model.records import JobRecord
from reconciler.model.wanted_jobs import clashing_submissions
from reconciler.planning.jobs.endings import may_retry
from reconciler.planning.world import World

REMEMBERED_FOR = 30 * 86_400.0
MOST_REMEMBERED = 200_000  # the records are held in memory, and copied at each step
LISTED_FOR = 7 * 86_400.0  # how long a job from `run` stays once it has finished


class Expiry:
    """Takes finished jobs from `run` out of the listings, during one step.

    The jobs of a matrix leave together, or `cp`, `retry` and `wait` would miss the first results of a long sweep.
    """

    def __init__(self, world: World) -> None:
        self._world = world

    def expire(self, job: Job, record: JobRecord) -> bool:
        """Whether this finished job has left. It leaves early if the repo has come to use its id."""
        world = self._world
        until = (record.ended_at or 0) + LISTED_FOR
        if job.matrix and until <= world.now:
            until = self._matrix_ends[job.matrix] + LISTED_FOR
        if until > world.now and job.id not in world.desired.jobs:
            world.set_alarm(job.id, until)
            return False
        world.emit(e.Forgotten(job.id, expired=True))
        return True

    @cached_property
    def _matrix_ends(self) -> dict[str, float]:
        """When each one's last job ended. For one that is unfinished, the soonest that it can."""
        records, ends = self._world.records, dict[str, float]()
        for job_id, submission in records.submissions.items():
            if matrix := submission.job.matrix:
                record = records.jobs.get(job_id)
                end = (record.ended_at or 0) if record and record.is_over else self._world.now
                ends[matrix] = max(end, ends.get(matrix, 0))
        return ends


def expire_namesakes(world: World) -> None:
    """After a change of the repo: the finished jobs from `run` whose name, or whose matrix's, it has come to use."""
    for job_id in sorted(clashing_submissions(world.desired, world.records)):
        if (record := world.records.jobs.get(job_id)) and record.is_over:
            world.emit(e.Forgotten(job_id, expired=True))


def expire_removals(world: World) -> None:
    oldest, before = world.records.counters.oldest_removal, world.now - REMEMBERED_FOR
    if oldest is not None and oldest < before:
        world.emit(e.RemovalsExpired(before))


def limit_removals(world: World) -> None:
    """The oldest go first. The jobs of one removal stay together, so the latest can always be undone."""
    removed = world.records.removed_jobs
    if len(removed) > MOST_REMEMBERED and any(isinstance(each, e.Forgotten) for each in world.events):
        before = nlargest(MOST_REMEMBERED, (each.at for each in removed.values()))[-1]
        if any(each.at < before for each in removed.values()):
            world.emit(e.RemovalsExpired(before))


def restore(world: World, job_id: str, job: Job) -> JobRecord | None:
    """Gives the job its old record, if one is remembered."""
    key = removal_key(job_id, job)
    if (removed := world.records.removed_jobs.get(key)) is None:
        return None
    # An attempt that ended while the job was away counted as its last, as its `restart` wasn't known.
    old = removed.record
    has_retry = old.outcome == "failed" and may_retry(job, old)
    is_service = job.restart == "always" and old.outcome != "cancelled"
    world.emit(e.Restored(job_id, key, None if has_retry or is_service else old.outcome))
    return world.records.jobs[job_id]
