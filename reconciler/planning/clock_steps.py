"""Moves the times in the records when the server's clock is set, so that no duration changes.

Otherwise a step forward would end timeouts, drains and the memory of removed jobs early, and a step back would
prolong them. The event log keeps its times.
"""

from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from reconciler.model.records import JobRecord, Records

S = TypeVar("S", bound=Struct)


def shift_times(records: Records, seconds: float) -> None:
    for job_id, job in records.jobs.items():
        records.jobs[job_id] = _shifted_job(job, seconds)
    for key, removed in records.removed_jobs.items():
        records.removed_jobs[key] = replace(
            removed, at=removed.at + seconds, record=_shifted_job(removed.record, seconds)
        )
    for name, node in records.nodes.items():
        records.nodes[name] = _shifted(node, seconds, "since", "cut_off_at")
    shares = records.counters.shares
    shares = replace(
        _shifted(shares, seconds, "weighed_at"),
        below_since={key: since + seconds for key, since in shares.below_since.items()},
        borrowed={key: _shifted(use, seconds, "at") for key, use in shares.borrowed.items()},
    )
    records.counters = replace(_shifted(records.counters, seconds, "oldest_removal"), shares=shares)


def _shifted_job(job: JobRecord, seconds: float) -> JobRecord:
    if not (
        job.attempts or job.outcome or job.claim or job.hold
    ):  # it has no times, so a long queue isn't stored again
        return job
    return replace(
        _shifted(job, seconds, "not_before", "ended_at", "last_started_at"),
        attempt=job.attempt and _shifted(job.attempt, seconds, "started_at", "stopped_at"),
        before_edit=job.before_edit and _shifted_job(job.before_edit, seconds),
        claim=job.claim and _shifted(job.claim, seconds, "since"),
        hold=job.hold and _shifted(job.hold, seconds, "since"),
        probation=job.probation and _shifted(job.probation, seconds, "until"),
    )


def _shifted(value: S, seconds: float, *fields: str) -> S:
    """A time of 0 or None isn't set."""
    return replace(value, **{name: at + seconds for name in fields if (at := getattr(value, name))})
