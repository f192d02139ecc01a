"""Keeps a job out of the queue until its time has come (`cron`) and its parents have finished (`after`).

A job that is deferred holds nothing, and is no demand on a quota. Its parents count as they are now, so one that runs
again makes it wait again, but only until it has started: no run is stopped or held up for what a parent does later.
"""

from reconciler.model import events as e
from reconciler.model.jobs import Dependency, Job
from reconciler.model.records import JobRecord
from reconciler.planning.jobs.schedules import follow_schedule
from reconciler.planning.world import World


def defer_jobs(world: World) -> None:
    """For the jobs with news. Schedules go first, so a child waits for a run of its parent that is due with its own."""
    if not world.has_had_deferrals:
        return
    jobs, records = world.jobs, world.records.jobs
    concerned = sorted(
        job_id
        for job_id in world.jobs_with_news
        if (record := records.get(job_id))
        and (record.cron or record.awaits_parents or ((job := jobs.get(job_id)) and (job.cron or job.after)))
    )
    for job_id in concerned:
        follow_schedule(world, job_id, _own_job(world, job_id), records[job_id])
    for job_id in sorted(world.parents.take_in(world.jobs_with_news, concerned).union(concerned)):
        _check_parents(world, job_id, _own_job(world, job_id), records[job_id])
        if records[job_id].claim and records[job_id].is_deferred:
            world.emit(e.ClaimDropped(job_id))


def _own_job(world: World, job_id: str) -> Job | None:
    """None while the record is still that of a job which is being replaced."""
    job = world.jobs.get(job_id)
    return job if job and job.uid == world.records.jobs[job_id].uid else None


def _check_parents(world: World, job_id: str, job: Job | None, record: JobRecord) -> None:
    if record.is_past_parents or record.is_over:
        return
    after = job.after if job else ()
    met = tuple(each.job for each in after if _is_met(world, each, record))
    asks_to_run = not record.is_running and record.next_run is None
    unmet = tuple(each.job for each in after if each.job not in met and asks_to_run)
    got_parents_late = bool(after) and record.is_running  # the event notes that this run has begun
    if got_parents_late or (met, bool(unmet)) != (record.parents_met, record.awaits_parents):
        world.emit(e.ParentsChecked(job_id, met, unmet))


def _is_met(world: World, parent: Dependency, record: JobRecord) -> bool:
    verdict = world.parents.verdict(parent.job)
    return parent.job in record.parents_met if verdict == "gone" else verdict in ("succeeded", parent.when)
