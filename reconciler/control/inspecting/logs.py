"""`logs` and `logs --follow`: asks for a replica's output piece by piece, and waits out outages."""

import logging
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from reconciler.control.inspecting import reads
from reconciler.control.service import Reader
from reconciler.model.errors import ReconcilerError
from reconciler.model.views import LogPage
from reconciler.wire.outage import Outage

T = TypeVar("T")

_POLL = 0.25
_RETRY = 1.0
_WINDOW = 256 << 10
_log = logging.getLogger("reconciler")


def read_logs(
    reader: Reader, job: str, attempt: int | None, rank: int, *, follow: bool, tail: int | None = None
) -> Generator[bytes, None, int]:
    """With `follow`, it waits for a pending or changed job to start, and ends when the replica does.

    Meanwhile it yields empty pieces. It returns the number of the attempt that it has read.
    """

    def after(last: LogPage) -> LogPage:
        return reader.read(reads.logs, job, last.attempt or None, rank, last.next_offset, follow)

    page = reader.read(
        reads.logs, job, attempt, rank, follow=follow
    )  # no retry yet: the address may be wrong
    if tail is not None and page.data:
        page = last_lines(reader, job, page.attempt, rank, tail)
    warned = ""
    while True:
        if page.warning and page.warning != warned:
            _log.warning(warned := page.warning)
        if page.data:
            yield page.data
        elif follow and page.may_grow:
            yield b""
            time.sleep(_POLL)
        elif page.attempt:
            return page.attempt
        else:
            raise ReconcilerError(f"{job} has not started", f"`reconciler explain {job}` says why.")
        page = retry_outages(partial(after, page)) if follow else after(page)


def last_lines(reader: Reader, job: str, attempt: int, rank: int, lines: int) -> LogPage:
    """As one page. Nothing tells a log's length, so its end is found by bisection, and not by reading it all."""

    def read(offset: int) -> LogPage:
        return reader.read(reads.logs, job, attempt, rank, offset)

    within, beyond = 0, _WINDOW
    while read(beyond).data:
        within, beyond = beyond, 8 * beyond
    while beyond - within > _WINDOW:
        middle = (within + beyond) // 2
        within, beyond = (middle, beyond) if read(middle).data else (within, middle)
    start, window = within, _WINDOW
    while True:
        pieces = [read(start)]
        while pieces[-1].data and pieces[-1].next_offset < beyond:  # it may grow faster than it is read
            pieces.append(read(pieces[-1].next_offset))
        data = b"".join(each.data for each in pieces)
        before, *last = data.removesuffix(b"\n").rsplit(b"\n", lines)
        if len(last) == lines:
            return replace(pieces[-1], data=data[len(before) + 1 :])
        if start == 0:
            return replace(pieces[-1], data=data)
        start, window = max(start - window, 0), 4 * window


def retry_outages(ask: Callable[[], T], between: Callable[[], None] = lambda: None) -> T:
    warned = False
    while True:
        try:
            return ask()
        except Outage as error:
            if not warned:
                _log.warning(f"{error.message}; still trying")
            warned = True
        between()
        time.sleep(_RETRY)
