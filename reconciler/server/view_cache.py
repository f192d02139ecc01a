"""One reading of the cluster, shared by every open page and every scrape.

A reading builds the planner's index, which takes seconds on a large cluster and isn't safe to share between
threads. So callers take turns, and hold no thread while they wait: agents need those.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from starlette.concurrency import run_in_threadpool

from reconciler.control.inspecting.reads import Reading
from reconciler.server.event_totals import Past

T = TypeVar("T")

_SHORTEST_LIFE = 1.0
_LIFE_PER_COST = 3  # so looking takes at most a quarter of the server's time
_NOTICEABLE = 0.3  # a reading that takes longer is made in the background
_STALE = 20.0  # past its life by so much, a reading isn't shown even meanwhile
_LONGEST_REUSE = 15.0  # of a reading whose cluster hasn't changed
_MOST_REMEMBERED = 64


class Sight:
    """A reading, and what has been worked out from it."""

    def __init__(self, reading: Reading, past: Past) -> None:
        self.reading = reading
        self.overview = reading.overview()
        self.nodes = {each.node.name: each for each in self.overview.nodes}
        self.at = reading.observed.at
        self._past = past
        self._remembered: dict[Hashable, Any] = {}

    def past(self) -> Past:
        return self.once("past", lambda: self._past.catch_up(self.reading))

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        found: T = self._remembered.pop(key) if key in self._remembered else work()
        self._remembered[key] = found
        if len(self._remembered) > _MOST_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        return found

    def still_holds(self, later: Reading) -> bool:
        old, new = self.reading.observed, later.observed
        return (
            0 <= new.at - old.at < _LONGEST_REUSE
            and (old.records.counters.serial, old.paused) == (new.records.counters.serial, new.paused)
            and _applied_at(self.reading) == _applied_at(later)
            and (old.nodes, old.prerequisites) == (new.nodes, new.prerequisites)
        )


def _applied_at(reading: Reading) -> float | None:
    return reading.accepted.at if reading.accepted else None


class Lookout:
    def __init__(self, read: Callable[[], Reading]) -> None:
        self._read = read
        self._past = Past()
        self._turn = asyncio.Lock()
        self._sight: Sight | None = None
        self._cost = 0.0
        self._expires = 0.0
        self._renewal: threading.Thread | None = None

    async def use(self, work: Callable[[Sight], T]) -> T:
        async with self._turn:
            return await run_in_threadpool(lambda: work(self._current()))

    def _current(self) -> Sight:
        renewal = self._renewal if self._renewal and self._renewal.is_alive() else None
        if renewal and time.monotonic() > self._expires + _STALE:
            renewal.join()
        sight, overdue = self._sight, time.monotonic() - self._expires
        if sight and overdue < 0:
            return sight
        if sight and self._cost > _NOTICEABLE and overdue < _STALE:
            if not renewal:
                self._renewal = threading.Thread(target=self._renew_quietly, daemon=True)
                self._renewal.start()
            return sight
        return self._renew()

    def _renew_quietly(self) -> None:
        with suppress(Exception):
            self._renew()
            return
        self._sight = None  # the next caller meets the error itself

    def _renew(self) -> Sight:
        began, sight, reading = time.monotonic(), self._sight, self._read()
        if sight is None or not sight.still_holds(reading):
            sight = Sight(reading, self._past)
            self._cost = time.monotonic() - began
        now = time.monotonic()
        self._sight, self._expires = sight, now + max(_SHORTEST_LIFE, _LIFE_PER_COST * (now - began))
        return sight


async def _lookout(request: Request) -> Lookout:
    lookout: Lookout = request.app.state.lookout
    return lookout


Shared = Annotated[Lookout, Depends(_lookout)]
