"""`reconciler cancel` and `retry`: the events that they come to. They change the records, and never the repo."""

from collections.abc import Iterator

from reconciler.model import events as e
from reconciler.model.errors import ReconcilerError
from reconciler.model.job_identity import is_record_of, record_of
from reconciler.model.jobs import Job
from reconciler.model.records import JobRecord, Records


def cancel(job: Job, records: Records, by: str) -> Iterator[e.Event]:
    """No events for a job that has finished, unless it has another run to come."""
    record = _own_record(job, records)
    if record is None or record.run_hash != job.run_hash:  # the planner has yet to see it
        yield e.Submitted(job.id, job.run_hash, job.terms, job.uid)
    elif record.outcome and not record.cron:
        return
    if record and record.attempt and not record.attempt.stop:
        yield e.StopOrdered(job.id, "cancelled")
    yield e.Cancelled(job.id, by)


def retry(job: Job, records: Records, by: str, *, failed_only: bool) -> Iterator[e.Event]:
    """No events for a job that has neither finished nor been stopped as idle.

    One with `cron` runs now, unless a run is under way.
    """
    record = _own_record(job, records)
    outcome = record.outcome if record and record.run_hash == job.run_hash else None
    is_at_rest = outcome or (record and (record.next_run is not None or record.stopped_idle))
    if outcome == "failed" or (is_at_rest and not failed_only):
        yield e.Retried(job.id, by)
        if job.cron:
            yield e.RunDue(job.id)


def _own_record(job: Job, records: Records) -> JobRecord | None:
    record = records.jobs.get(job.id)
    is_leaving = record is not None and record.attempt is not None and record.attempt.stop == "removed"
    if is_leaving or (not is_record_of(job, record, records) if record else record_of(job, records)):
        raise ReconcilerError(
            f"{job.id} has just been put in the place of an earlier job", "Try again once that has stopped."
        )
    return record
