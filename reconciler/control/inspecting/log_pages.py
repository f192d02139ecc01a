"""Reads one piece of a replica's output from a back end, and says whether more may come."""

from reconciler.backends.protocol import Backend
from reconciler.model.events import Started
from reconciler.model.observed import Observed
from reconciler.model.views import LogPage


def log_page(backend: Backend, job_id: str, attempt: int | None, rank: int, offset: int) -> LogPage:
    observed = backend.observe()  # first, so that a replica seen to have ended has written all that it will
    record = observed.records.jobs.get(job_id)
    number = attempt or (record.attempts if record else _last_attempt(backend, job_id))
    if not number:
        return LogPage(0, b"", 0, record is not None)
    chunk = backend.read_log(job_id, number, rank, offset)
    return LogPage(number, bytes(chunk), chunk.next_offset, _is_running(observed, job_id, number, rank))


def _last_attempt(backend: Backend, job_id: str) -> int:
    """Of a job that has been removed."""
    starts = [each.event.attempt for each in backend.events(job_id) if isinstance(each.event, Started)]
    return starts[-1] if starts else 0


def _is_running(observed: Observed, job_id: str, number: int, rank: int) -> bool:
    record = observed.records.jobs.get(job_id)
    if not (
        record and record.attempt and record.attempts == number and rank < len(record.attempt.placements)
    ):
        return False
    report, key = observed.nodes.get(record.attempt.placements[rank].node), (record.attempt.serial, rank)
    return report is not None and all(
        each.state == "running" for each in report.replicas if (each.serial, each.rank) == key
    )
