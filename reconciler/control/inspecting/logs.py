"""A replica's output, as it is or as it comes."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial

from reconciler.backends.protocol import Backend
from reconciler.control.service import Readings
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Started
from reconciler.model.observed import Observed
from reconciler.model.views import LogPage
from reconciler.wire.outage import Outage

_POLL = 0.25
_RETRY = 1.0
_log = logging.getLogger("reconciler")


def read_logs(
    reading: Readings, job: str, attempt: int | None, rank: int, *, follow: bool
) -> Iterator[bytes]:
    """With `follow`, it waits for a pending job to start, and ends when the replica does."""
    page = reading.log_page(job, attempt, rank, 0)  # not patiently: the address may be wrong
    while True:
        if page.data:
            yield page.data
        elif follow and page.may_grow:
            time.sleep(_POLL)
        elif page.attempt:
            return
        else:
            raise ReconcilerError(f"{job} has not started", f"`reconciler explain {job}` says why.")
        ask = partial(reading.log_page, job, page.attempt or None, rank, page.next_offset)
        page = _patiently(ask) if follow else ask()


def _patiently(ask: Callable[[], LogPage]) -> LogPage:
    is_said = False
    while True:
        try:
            return ask()
        except Outage as error:
            if not is_said:
                _log.warning(f"{error.message}; still trying")
            is_said = True
        time.sleep(_RETRY)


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
