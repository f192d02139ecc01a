"""Turns the exits of a job's replicas into one `Ended` event: how the attempt ended, and what follows.

A job that we stopped queues again whatever its exit code. One that its node refused or lost is retried, and spends
no retry, as that is not its fault. Only its own failure counts against `maxRetries`. A refusal or a quick failure is
likely to recur, so the next attempt backs off, and the job goes on probation so that it displaces nobody in vain.
A job whose exit code is unknown has failed. It may have succeeded, so only its `restart` can run it again.
"""

from typing import Literal

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.jobs import Job
from reconciler.model.node_reports import ReplicaStatus
from reconciler.model.prerequisites import Prerequisites
from reconciler.model.records import JobAttempt, JobRecord, Probation, StopReason
from reconciler.model.value import digest

How = Literal["succeeded", "failed", "stopped", "refused", "vanished"]

LONGEST_BACK_OFF = 300.0
_HEALTHY_RUN = 60.0  # an attempt that lasted so long is retried at once
FIRST_PROBATION, LONGEST_PROBATION = 300.0, 6 * 3600.0


def has_ended(status: ReplicaStatus | None) -> bool:
    return status is not None and status.state != "running"


def reason_to_stop_the_rest(statuses: list[ReplicaStatus | None]) -> StopReason | None:
    """When one replica fails, the gang stops."""
    for status in filter(None, statuses):
        if status.state == "vanished":
            return "lost"
        if status.timed_out:
            return "timeout"
        if status.state == "refused" or (status.state == "exited" and status.exit_code != 0):
            return "failed"
    return None


def ending(
    job_id: str,
    job: Job | None,
    record: JobRecord,
    statuses: list[ReplicaStatus],
    now: float,
    known: Prerequisites,
) -> e.Ended:
    attempt = record.attempt
    assert attempt
    how, status = _how_it_ended(attempt, statuses)
    at = min(max(attempt.started_at, *[each.ended_at or now for each in statuses]), now)
    timed_out = how == "failed" and (attempt.stop == "timeout" or status.timed_out)
    message = "timed out" if timed_out else status.message
    then: Literal["finish", "retry", "requeue"] = "finish"
    retries, delay = record.retries, 0.0
    quick = at - attempt.started_at < _HEALTHY_RUN
    if record.outcome == "cancelled":
        then = "finish"
    elif how == "stopped" or attempt.run_hash != record.run_hash:
        then = "requeue"
    elif job is None:  # it was removed, and may come back
        then = "finish" if how in ("succeeded", "failed") else "requeue"
    elif how in ("refused", "vanished"):
        then = "retry"
        delay = _back_off(record.refusals) if how == "refused" or (record.refusals and quick) else 0.0
    elif job.restart == "always":
        then = "retry"
        retries, delay = (retries + 1, _back_off(retries)) if quick else (0, 0.0)
    elif how == "failed" and may_retry(job, record):
        then = "retry"
        retries, delay = retries + 1, _back_off(retries) if quick else 0.0
    # A refusal is timed from now: it may have waited unseen, and must not win the room straight back.
    resumes = (now if how == "refused" else at) + delay
    not_before = resumes if resumes > now else None
    probation, refused_by = record.probation, record.refused_by
    has_failed = how == "refused" or (delay > 0 and not timed_out)
    if job and has_failed:
        failures = probation.failures if probation else 0
        length = min(FIRST_PROBATION * 2.0 ** min(failures, 16), LONGEST_PROBATION)
        probation = Probation(failures + 1, now + length, fingerprint(job, known))
        if not known.unmet(job):  # otherwise any node would refuse it
            nodes = {attempt.placements[each.rank].node for each in statuses if each.state == "refused"}
            # A second refusal by one node means that the job has tried the others: start the list afresh.
            refused_by = tuple(sorted(nodes.union(refused_by) if nodes.isdisjoint(refused_by) else nodes))
    elif not quick or then == "finish":
        probation, refused_by = None, ()
    code = status.exit_code
    ended = e.Ended(
        job_id, record.attempts, how, then, at, code, message, retries, not_before, probation, refused_by
    )
    is_at_fault = how not in ("succeeded", "stopped") and not (timed_out or status.interrupted)
    if is_at_fault and len(attempt.placements) > 1:
        return replace(ended, failed_rank=status.rank, failed_on=attempt.placements[status.rank].node)
    return ended


def may_retry(job: Job, record: JobRecord) -> bool:
    return job.restart == "on-failure" and record.retries < job.max_retries


def _exit_is_unknown(status: ReplicaStatus) -> bool:
    """It ended by itself, and no supervisor was left to see how."""
    return (
        status.state == "exited" and status.exit_code is None and not (status.interrupted or status.timed_out)
    )


def fingerprint(job: Job, known: Prerequisites) -> str:
    """Probation ends when this changes: with a newly set secret, or an edit that leaves the run hash alone."""
    return digest((job.terms, known.secrets_set_at(job), known.unmet(job)))


def _how_it_ended(attempt: JobAttempt, statuses: list[ReplicaStatus]) -> tuple[How, ReplicaStatus]:
    """How the attempt ended, and the replica that shows it."""
    own = [each for each in statuses if each.timed_out or not each.interrupted]
    unsuccessful = [each for each in own if each.exit_code != 0 or each.timed_out]
    if len(own) == len(statuses) and not unsuccessful:  # even if a stop was on its way
        return "succeeded", statuses[0]
    if len(own) == len(statuses) and all(map(_exit_is_unknown, unsuccessful)):
        return "failed", unsuccessful[0]
    if attempt.stop not in (None, "timeout", "failed"):
        return "stopped", statuses[0]
    # When one replica never starts or is lost, the others fail for want of it. That is no failure of the job.
    for status in unsuccessful:
        if status.state in ("refused", "vanished"):
            return status.state, status
    if unsuccessful:
        return "failed", min(unsuccessful, key=lambda each: (_exit_is_unknown(each), each.ended_at or 0))
    # A restored state may know of a stop for a failure that no node remembers. That may have been only a refusal.
    return "failed" if attempt.stop == "timeout" else "vanished", statuses[0]


def _back_off(failures: int) -> float:
    return min(2.0 ** min(failures, 16), LONGEST_BACK_OFF)
