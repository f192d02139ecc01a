"""A replica's output, as it is or as it comes."""

import time
from collections.abc import Iterator

from reconciler.backends.protocol import Backend
from reconciler.control.reading import Reading
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Started
from reconciler.model.observed import Observed

_POLL = 0.2


def read_logs(
    reading: Reading, name: str, attempt: int | None, rank: int, *, follow: bool
) -> Iterator[bytes]:
    """With `follow`, it waits for a pending job to start, and ends when the replica does."""
    job_id, backend = reading.job_id(name, known=False), reading.backend
    if backend is None or reading.accepted is None:
        raise ReconcilerError(
            f"{job_id} has not started: nothing has been applied", "Run `reconciler apply`."
        )
    number, offset = attempt or _latest_attempt(backend, job_id), 0
    while not number and follow and job_id in backend.observe().records.jobs:
        time.sleep(_POLL)
        number = _latest_attempt(backend, job_id)
    if not number:
        reading.job_id(job_id)
        raise ReconcilerError(f"{job_id} has not started", f"`reconciler explain {job_id}` says why.")
    while True:
        may_grow = follow and _is_running(backend.observe(), job_id, number, rank)
        while chunk := backend.read_log(job_id, number, rank, offset):
            offset = chunk.next_offset
            yield bytes(chunk)
        if not may_grow:
            return
        time.sleep(_POLL)


def _latest_attempt(backend: Backend, job_id: str) -> int:
    if record := backend.observe().records.jobs.get(job_id):
        return record.attempts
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
