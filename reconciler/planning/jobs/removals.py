"""Remembers the jobs that have left the repo, so that a revert runs nothing again and finds every working folder."""

from heapq import nlargest

from reconciler.model import events as e
from reconciler.model.job_identity import removal_key
from reconciler.model.jobs import Job
from reconciler.model.records import JobRecord
from reconciler.planning.jobs.endings import may_retry
from reconciler.planning.world import World

REMEMBERED_FOR = 30 * 86_400.0
MOST_REMEMBERED = 200_000  # the records are held in memory, and copied at each step
LISTED_FOR = 7 * 86_400.0  # how long a job from `run` stays once it has finished


def expire_submission(world: World, job_id: str, record: JobRecord) -> bool:
    """Whether this finished job from `run` has left. It leaves early if the repo has come to use its id."""
    until = (record.ended_at or 0) + LISTED_FOR
    if until > world.now and job_id not in world.desired.jobs:
        world.set_alarm(job_id, until)
        return False
    world.emit(e.Forgotten(job_id, expired=True))
    return True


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
