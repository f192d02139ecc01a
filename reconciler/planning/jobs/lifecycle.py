"""Brings each job's record up to date with the repo and with its nodes' reports, before the scheduler runs.

For each job with news, it ends the attempt once every replica has exited; orders a stop if a replica has failed, the
timeout has passed or the repo calls for one; sets a removed job's record aside once its processes are gone, and gives
it back when the job returns; and ends back-off and probation. New and changed jobs are then submitted, and
those that have to wait for a time or a parent are deferred. Starts and displacements are left to the scheduler.
"""

from reconciler.model import events as e
from reconciler.model.job_identity import is_record_of
from reconciler.model.jobs import Job
from reconciler.model.node_reports import ReplicaStatus
from reconciler.model.records import JobAttempt, JobRecord, StopReason
from reconciler.model.selectors import as_texts, selects
from reconciler.planning.jobs.deferrals import defer_jobs
from reconciler.planning.jobs.endings import (
    LONGEST_BACK_OFF,
    LONGEST_PROBATION,
    ending,
    fingerprint,
    has_ended,
    reason_to_stop_the_rest,
)
from reconciler.planning.jobs.folder_moves import is_move_stuck, note_folder
from reconciler.planning.jobs.removals import (
    Expiry,
    expire_namesakes,
    expire_removals,
    limit_removals,
    restore,
)
from reconciler.planning.jobs.stops import stop
from reconciler.planning.jobs.stranded import adopt_if_back
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World
from reconciler.scheduling.packing import count_mix


def reconcile_jobs(world: World, options: StepOptions) -> None:
    if world.content_hash != world.records.counters.content_hash:
        world.emit(_repo_changed(world))
        expire_namesakes(world)
    expire_removals(world)
    if world.jobs_with_news:
        _take_in_news(world, options)
    limit_removals(world)
    # A recount discards packing's cached scores, so it waits until a quarter of the jobs are new.
    if world.records.counters.jobs_since_mix > len(world.records.jobs) // 4:
        world.emit(e.MixCounted(count_mix(job.terms.request for job in world.jobs.values())))


def _take_in_news(world: World, options: StepOptions) -> None:
    expiry = Expiry(world)
    arrivals = {
        job_id: job
        for job_id in sorted(world.jobs_with_news)
        if (job := _follow(world, job_id, options, expiry))
    }
    # After every ending, so that the jobs of one commit are first seen in one epoch.
    for job_id, job in arrivals.items():
        world.submit(job_id, job)
    defer_jobs(world)
    world.jobs_with_news.clear()


def _repo_changed(world: World) -> e.RepoChanged:
    desired = world.desired
    suspended = sorted(job_id for job_id, job in desired.jobs.items() if job.suspend)
    return e.RepoChanged(world.content_hash, world.entitlements, tuple(suspended))


def record_endings(world: World, *, losses: bool = True) -> None:
    """Records the attempts that have already ended and decides nothing, for callers that only read.

    Without `losses`, a job whose hardware is gone is left to the step, which orders its stop.
    """
    attempts = {job_id: record.attempt for job_id, record in world.records.jobs.items() if record.attempt}
    for job_id in sorted(attempts):
        if losses or not _lost_its_hardware(world, attempts[job_id]):
            statuses = _statuses(world, attempts[job_id])
            if attempts[job_id].folder_from:
                note_folder(world, job_id, statuses)
            _end_if_over(world, job_id, _job_of_attempt(world, job_id), statuses)


def _follow(world: World, job_id: str, options: StepOptions, expiry: Expiry) -> Job | None:
    """Returns the job if it is new, or is to run anew."""
    records, job = world.records.jobs, world.jobs.get(job_id)
    record = records.get(job_id)
    own = job  # None where the record is that of a removed job
    if record and record.attempt:
        own = _job_of_attempt(world, job_id)
        _follow_attempt(world, job_id, own, record.attempt, options)
        record = records[job_id]
    is_submitted = (
        job_id in world.records.submissions
    )  # a simulation's jobs have owners too, and never expire
    if is_submitted and record and record.is_over and job and expiry.expire(job, record):
        record, job = None, world.jobs.get(job_id)
    if record and own and (own.uid != record.uid or own.run_hash != record.run_hash):
        if not is_record_of(own, record, world.records):
            own = None
        elif own.uid != record.uid:
            world.emit(e.UidChanged(job_id, own.uid))
    if record and not own and not record.attempt:
        world.emit(e.Forgotten(job_id))
        record, own = None, job
    if record is None and job and world.records.removed_jobs:
        record = restore(world, job_id, job)
    if record is None:
        return job
    if record.attempt and not (record.attempt.stop or record.attempt.stranded):
        return None
    if own and own.run_hash != record.run_hash and not (record.attempt and record.attempt.stranded):
        if not record.before_edit or record.before_edit.run_hash != own.run_hash:
            return own
        world.emit(e.EditUndone(job_id))
        return None
    _follow_waiting(world, job_id, own, record)
    return None


def _job_of_attempt(world: World, job_id: str) -> Job | None:
    """None if it was removed. One that is back while its attempt stops gets its record once that has ended."""
    job, record = world.jobs.get(job_id), world.records.jobs[job_id]
    is_leaving = record.attempt is not None and record.attempt.stop == "removed"
    return job if job and not is_leaving and is_record_of(job, record, world.records) else None


def _statuses(world: World, attempt: JobAttempt) -> list[ReplicaStatus | None]:
    return [
        world.replica(placement.node, attempt.serial, rank)
        if placement.node in world.reports
        else ReplicaStatus(attempt.serial, rank, "vanished", message=f"its node {placement.node} is gone")
        for rank, placement in enumerate(attempt.placements)
    ]


def _end_if_over(world: World, job_id: str, job: Job | None, statuses: list[ReplicaStatus | None]) -> bool:
    if not all(map(has_ended, statuses)):
        return False
    ended = [status for status in statuses if status]
    world.emit(ending(job_id, job, world.records.jobs[job_id], ended, world.now, world.prerequisites))
    return True


def _follow_attempt(
    world: World, job_id: str, job: Job | None, attempt: JobAttempt, options: StepOptions
) -> None:
    lost = not attempt.stop and _lost_its_hardware(world, attempt)
    if lost:
        stop(world, job_id, "lost")
    elif attempt.stranded:
        adopt_if_back(world, job_id, attempt)
    statuses = _statuses(world, attempt)
    record, first = world.records.jobs[job_id], statuses[0]
    if first and first.commit and not record.commit and attempt.run_hash == record.run_hash:
        world.emit(e.Pinned(job_id, first.commit))
    note_folder(world, job_id, statuses)
    if _end_if_over(world, job_id, job, statuses):
        return
    if lost or attempt.stop:
        world.updater.update(job_id)  # each replica's room is free once its own exit is confirmed
        return
    if attempt.stranded:
        world.updater.update(job_id)
    deadline = _deadline(world, job, attempt, statuses)
    if reason := reason_to_stop_the_rest(statuses):
        stop(world, job_id, reason)
    elif reason := _reason_in_repo(world, job, attempt):
        if options.may_stop(job_id):
            stop(world, job_id, reason)
    elif attempt.folder_from and is_move_stuck(world, job_id, statuses):
        stop(world, job_id, "folder")
    elif deadline is not None and deadline <= world.now and not attempt.folder_from:
        stop(world, job_id, "timeout")
    elif job:
        constraints = as_texts(job.terms.constraints)
        if (constraints, job.grace_period) != (attempt.constraints, attempt.grace_period):
            world.emit(e.Edited(job_id, constraints, job.grace_period))
        if deadline is not None and deadline > world.now:
            world.set_alarm(job_id, deadline)


def _deadline(
    world: World, job: Job | None, attempt: JobAttempt, statuses: list[ReplicaStatus | None]
) -> float | None:
    """When to stop the attempt for its timeout. That counts from when its last command began, after any image pull."""
    if job is None or job.terms.timeout is None or any(each and each.starting for each in statuses):
        return None
    began = max([attempt.started_at, *(each.began_at or 0 for each in statuses if each)])
    deadline = began + job.terms.timeout
    if deadline > world.now:
        return deadline
    # A node that is away may know that the job ended in time. One that keeps time knows better than our clock,
    # which may have been set: only a prediction goes by that.
    nodes = [world.reports[each.node] for each in world.updater.unconfirmed(attempt)]
    is_up_to_us = any(
        each.silent_since is None and (deadline > world.heard_at or not each.keeps_time) for each in nodes
    )
    return deadline if is_up_to_us else None


def _lost_its_hardware(world: World, attempt: JobAttempt) -> bool:
    for placement in attempt.placements:
        report = world.reports.get(placement.node)
        if report is None or (placement.gpus and max(placement.gpus) >= len(report.hardware.gpus)):
            return True
    return False


def _reason_in_repo(world: World, job: Job | None, attempt: JobAttempt) -> StopReason | None:
    if job is None:
        return "removed"
    if job.suspend:
        return "suspended"
    if job.run_hash != attempt.run_hash:
        return "changed"
    # Only a constraint that the job has gained restarts it. A change of its node's labels does not.
    if as_texts(job.terms.constraints) == attempt.constraints:
        return None
    added = [each for each in job.terms.constraints if str(each) not in attempt.constraints]
    for name in {placement.node for placement in attempt.placements}:
        goal, record, own = world.goals[name], world.records.nodes.get(name), world.reports[name].own_labels()
        relabelled_now = record and goal.pool and not goal.needs_transition(record)
        if not selects(added, own | (record.labels if record and not relabelled_now else goal.labels)):
            return "changed"
    return None


def _follow_waiting(world: World, job_id: str, job: Job | None, record: JobRecord) -> None:
    if job and (probation := record.probation) and not record.attempt:
        if probation.fingerprint != fingerprint(job, world.prerequisites):
            world.emit(e.ProbationEnded(job_id, mended=True))
        elif probation.until is not None and _is_over(world, probation.until, LONGEST_PROBATION):
            world.emit(e.ProbationEnded(job_id, mended=False))
        elif probation.until is not None:
            world.set_alarm(job_id, probation.until)
        record = world.records.jobs[job_id]
    if record.not_before is not None:
        if _is_over(world, record.not_before, LONGEST_BACK_OFF):
            world.emit(e.BackOffEnded(job_id))
        else:
            world.set_alarm(job_id, record.not_before)
    elif record.claim and not world.updater.wants_room(job, record):
        world.emit(e.ClaimDropped(job_id))


def _is_over(world: World, until: float, longest: float) -> bool:
    """A wait with more than its longest left dates from before the clock was set back."""
    return not world.now < until <= world.now + longest
