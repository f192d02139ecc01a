"""What is said of a job that is marked as idle, or was stopped for that."""

from reconciler.model.jobs import Job
from reconciler.model.quantities import format_duration
from reconciler.model.records import JobRecord


def describe_idleness(seconds: float) -> str:
    return f"its GPUs have been idle for {format_duration(seconds)}"


def describe_mark(job: Job, seconds: float) -> str:
    """With what follows from it."""
    then = "so it may be stopped for a waiting job" if job.terms.preemptible else "but it isn't preemptible"
    return f"{describe_idleness(seconds)}, {then}"


def idle_note(job: Job | None, record: JobRecord) -> str:
    """The reason that `jobs` gives. Empty for most jobs."""
    if job and record.attempt and record.attempt.idle_for and record.is_running:
        return f"idle: {describe_mark(job, record.attempt.idle_for)}"
    return f"stopped as its GPUs were idle; {way_back(job.id)}" if job and record.stopped_idle else ""


def way_back(job_id: str) -> str:
    return f"`reconciler retry {job_id}` queues it again"
