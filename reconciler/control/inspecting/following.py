"""Follows a job or a matrix until it has finished, through every attempt: for `run`, `wait` and a matrix's `logs -f`.

Each round asks how far the jobs have got, and then for their new output, so that an attempt which was seen to have
ended is read to its end. It only reads: whatever happens to it, the jobs go on.
"""

import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from reconciler.control.inspecting import reads
from reconciler.control.inspecting.logs import last_lines, retry_outages
from reconciler.control.inspecting.waiting_news import WaitingNews
from reconciler.control.service import Service
from reconciler.model.errors import ReconcilerError, StillRunning
from reconciler.model.jobs import project_of
from reconciler.model.people import Forbidden
from reconciler.model.views import JobProgress
from reconciler.wire.outage import Outage

_SHORTEST_POLL, _LONGEST_POLL = 0.05, 0.5
_POLL_WITH_OUTPUT = 0.25
_LARGE_PIECE = 16 << 10  # more probably waits behind it
_LONGEST_REST = 2.0
_READERS = 4


class Output(NamedTuple):
    job: str
    data: bytes


class Notice(NamedTuple):
    """Why a job waits, or how an attempt ended."""

    job: str
    text: str


class _Cursor:
    """How much of one job's output has been given out."""

    def __init__(self, attempt: int, tail: int | None) -> None:
        self.attempt, self.offset, self.tail = attempt, 0, tail
        self.warned = ""


class Follower:
    """Iterate over it once. Afterwards `jobs` has how each ended."""

    def __init__(
        self,
        service: Service,
        name: str,
        *,
        replica: int | None,
        tail: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """With `replica` None it gives no output."""
        self._service, self._name, self._replica = service, name, replica
        self._deadline = None if timeout is None else time.monotonic() + timeout
        service.take_due_steps()
        self._between_runs: dict[str, JobProgress] = {}
        self.jobs = self._progress()  # no retry yet: the address may be wrong
        self.is_matrix = len(self.jobs) > 1
        first = self.jobs[0].job  # from here on by its id, since the name alone may become ambiguous
        self._name = f"{project_of(first)}/{name.rpartition('/')[2]}" if self.is_matrix else first
        self._cursors = {
            job.job: _Cursor(max(job.attempt, 1), tail if job.attempt else None) for job in self.jobs
        }
        self._news = WaitingNews(service)
        self._idle: set[str] = set()

    def _progress(self) -> list[JobProgress]:
        """A job with `cron` stays as its run ended, or a matrix whose jobs take turns might never finish."""
        jobs = self._service.reader().read(reads.job_progress, self._name)
        self._between_runs = {job.job: job for job in jobs if job.next_run is not None} | self._between_runs
        return [self._between_runs.get(job.job, job) for job in jobs]

    def __iter__(self) -> Iterator[Output | Notice]:
        pause, cost = _SHORTEST_POLL, 0.0
        with ThreadPoolExecutor(_READERS) as readers:
            while True:
                before = time.monotonic()
                for start in range(0, len(behind := self._behind()), _READERS):
                    some = behind[start : start + _READERS]
                    for job, news in zip(some, readers.map(self._read_on, some), strict=True):
                        if news:
                            pause = 0 if _has_more(job, news[0]) else min(pause, _POLL_WITH_OUTPUT)
                        yield from news
                if all(job.has_finished for job in self.jobs) and not self._behind():
                    return
                yield from self._why_waiting()
                yield from self._newly_idle()
                self._check_deadline()
                # A large matrix or a busy server is asked less often.
                time.sleep(max(before + pause - time.monotonic(), pause and min(4 * cost, _LONGEST_REST)))
                pause = min(1.5 * pause or _SHORTEST_POLL, _LONGEST_POLL)
                self._service.take_due_steps()
                asked = time.monotonic()
                self.jobs = retry_outages(self._progress, self._check_deadline)
                cost = time.monotonic() - asked

    def _check_deadline(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise StillRunning(f"{self._name} has not finished in time", "It goes on.")

    def _behind(self) -> list[JobProgress]:
        """The jobs with an attempt that hasn't been followed to its end."""
        for job in self.jobs:
            self._cursors.setdefault(job.job, _Cursor(1, None))
        return [job for job in self.jobs if self._cursors[job.job].attempt <= job.attempt]

    def _read_on(self, job: JobProgress) -> list[Output | Notice]:
        cursor = self._cursors[job.job]
        has_ended = cursor.attempt < job.attempt or job.state not in ("running", "stopping")
        news: list[Output | Notice] = []
        try:
            if data := self._next_piece(job.job, cursor):
                return [Output(job.job, data)]
        except Forbidden:
            raise
        except ReconcilerError as error:
            if error.message != cursor.warned:
                news.append(Notice(job.job, f"its output can't be read: {error.message}"))
            cursor.warned = error.message
            has_ended &= not isinstance(error, Outage)
        if has_ended:
            with suppress(Outage):
                news.append(Notice(job.job, self._ending(job, cursor.attempt)))
                self._cursors[job.job] = _Cursor(cursor.attempt + 1, None)
        return news

    def _next_piece(self, job: str, cursor: _Cursor) -> bytes:
        if self._replica is None:
            return b""
        reader = self._service.reader()
        if cursor.tail is None:
            page = reader.read(reads.logs, job, cursor.attempt, self._replica, cursor.offset)
        else:
            page = last_lines(reader, job, cursor.attempt, self._replica, cursor.tail)
        cursor.offset, cursor.tail = page.next_offset, None
        return page.data

    def _ending(self, job: JobProgress, attempt: int) -> str:
        if attempt == job.attempt and job.state == "succeeded":
            return "succeeded"
        try:
            return self._service.reader().read(reads.ending, job.job, attempt)
        except Forbidden:  # it is another project's
            return f"attempt {attempt} ended"

    def _newly_idle(self) -> Iterator[Notice]:
        told, self._idle = self._idle, {job.job for job in self.jobs if job.idle}
        return (Notice(job.job, job.idle) for job in self.jobs if job.idle and job.job not in told)

    def _why_waiting(self) -> Iterator[Notice]:
        """Only while none runs."""
        if any(job.state in ("running", "stopping") for job in self.jobs):
            self._news.forget()
        elif job := next((each.job for each in self.jobs if not each.has_finished), None):
            yield from (Notice(job, text) for text in self._news.of(job))


def _has_more(job: JobProgress, news: Output | Notice) -> bool:
    """Whether to ask again at once. Not for a line from a running job, or a talkative one would be polled non-stop."""
    is_running = job.state in ("running", "stopping")
    return isinstance(news, Output) and (not is_running or len(news.data) >= _LARGE_PIECE)


def labelled(news: Iterator[Output | Notice]) -> Iterator[Output | Notice]:
    """For a matrix: whole lines, each with its job's name in front."""
    rest: dict[str, bytes] = {}
    for each in news:
        data, label = rest.pop(each.job, b""), f"[{each.job.partition('/')[2]}] ".encode()
        if isinstance(each, Output):
            data += each.data
            if len(unfinished := re.split(rb"[\r\n]", data[-(64 << 10) :])[-1]) < 64 << 10:
                data, rest[each.job] = data[: len(data) - len(unfinished)], unfinished
        if data:
            yield Output(each.job, b"".join(label + line + b"\n" for line in data.splitlines()))
        if isinstance(each, Notice):
            yield each
