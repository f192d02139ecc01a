"""Runs a job with `cron` at its times.

The next run is at the first of its times after the last run has ended. That one rule gives the rest: runs never
overlap, a time that passes during a run is skipped, and after an outage at most one run is overdue. The times are on
the wall clock, so they stay as they are when the server's clock is set.
"""

from reconciler.model import events as e
from reconciler.model.jobs import Job
from reconciler.model.records import JobRecord
from reconciler.planning.world import World

CLOCK_CORRECTION = 3 * 3600.0
"""A clock that is set back by less repeats no run. One that is set back by more was wrong, and its times are void."""


def follow_schedule(world: World, job_id: str, job: Job | None, record: JobRecord) -> None:
    cron, last = record.cron, record.before_edit or record  # an edit may come with the end of a run
    is_in_a_run = cron is not None and cron.next_run is None and not (last.outcome or record.stopped_idle)
    if not (job and job.cron) or record.outcome == "cancelled" or (job.suspend and not is_in_a_run):
        if cron:
            world.emit(e.Scheduled(job_id))
        return
    if is_in_a_run:
        return
    schedule = f"{job.cron} {world.desired.cluster.time_zone}"
    if cron is None and record.is_running:
        world.emit(e.Scheduled(job_id, schedule))
        return
    if cron is None or cron.since > world.now + CLOCK_CORRECTION:
        next_run = _schedule(world, job, schedule, world.now)
    elif cron.next_run is None:
        next_run = _schedule(world, job, schedule, max(last.ended_at or 0, cron.since))
    elif cron.schedule != schedule:
        next_run = _schedule(world, job, schedule, world.now)
    else:
        next_run = cron.next_run
    if next_run > world.now:
        world.set_alarm(job_id, next_run)
    else:
        world.emit(e.RunDue(job_id))


def _schedule(world: World, job: Job, schedule: str, after: float) -> float:
    at = world.calendar.next_time(job.cron, world.desired.cluster.time_zone, after)
    world.emit(e.Scheduled(job.id, schedule, at, world.describe_time(at)))
    return at
