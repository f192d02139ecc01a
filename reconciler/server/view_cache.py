"""One view of the cluster, shared by every open dashboard page, every scrape and every polled read.

A view builds the planner's index, which takes seconds on a large cluster and isn't safe to share between
threads. So callers take turns, and hold no thread while they wait: agents need those.

A view expires after three times what it cost to build. It is then reused if the cluster hasn't changed, and
rebuilt otherwise. A slow rebuild runs in the background, and callers get the old view meanwhile.

Work that may read years of the event log takes turns of its own, so that nobody else waits for it.
"""

import asyncio
import copy
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from starlette.concurrency import run_in_threadpool

from reconciler.control.inspecting import reads
from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.reports.timeline import Timeline
from reconciler.server.event_totals import EventTotals

P = ParamSpec("P")
T = TypeVar("T")

_SHORTEST_LIFE = 1.0
_LIFE_PER_COST = 3  # so building views takes at most a quarter of the server's time
_SLOW = 0.3  # a view that takes longer is rebuilt in the background
_STALE = 20.0  # a view that expired so long ago isn't shown, even during a rebuild
_LONGEST_REUSE = 15.0  # of a view whose cluster hasn't changed
_MOST_MEMOIZED = 64
_APART_IS_KEPT = 600.0  # seconds for which the copy for slow work outlives its last use


class CachedView:
    """A `ClusterView` that remembers the reads, pages and metrics that have been computed from it."""

    def __init__(self, view: ClusterView, totals: EventTotals) -> None:
        self.view = view
        self.totals = totals
        self._memos: dict[Hashable, Any] = {}
        self.overview = self.read(reads.overview)
        self.nodes = {each.node.name: each for each in self.overview.nodes}
        self.at = view.observed.at

    def read(self, read: reads.Read[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        version = read.shows_estimates and self.view.estimates.version
        return self.memo(
            (read, version, args, *kwargs.items()), lambda: self.view.read(read, *args, **kwargs)
        )

    def timeline(self) -> Timeline:
        return self.totals.timeline(self.view)

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Computes a key's value once. The least recently used are dropped."""
        found: T = self._memos.pop(key) if key in self._memos else compute()
        self._memos[key] = found
        if len(self._memos) > _MOST_MEMOIZED:
            del self._memos[next(iter(self._memos))]
        return found

    def apart(self, totals: EventTotals) -> "CachedView":
        """A copy that shares only the view, for use at the same time as this one."""
        other = copy.copy(self)
        other.totals, other._memos = totals, {}
        return other

    def is_current(self, later: ClusterView) -> bool:
        old, new = self.view.observed, later.observed
        return (
            0 <= new.at - old.at < _LONGEST_REUSE
            and (old.records.counters.serial, old.paused) == (new.records.counters.serial, new.paused)
            and _applied_at(self.view) == _applied_at(later)
            and (old.nodes, old.prerequisites) == (new.nodes, new.prerequisites)
        )


def _applied_at(view: ClusterView) -> float | None:
    return view.accepted.at if view.accepted else None


class ViewCache:
    """Holds the server's one `CachedView`, and renews it when it has expired."""

    def __init__(self, new_view: Callable[[], ClusterView]) -> None:
        self._new_view = new_view
        self._totals = EventTotals()
        self._lock = asyncio.Lock()
        self._cached: CachedView | None = None
        self._cost = 0.0
        self._expires = 0.0
        self._renewal: threading.Thread | None = None
        self._apart_lock = asyncio.Lock()
        self._apart: CachedView | None = None
        self._apart_used_at = 0.0

    async def use(self, work: Callable[[CachedView], T]) -> T:
        """Runs `work` in a thread, for one caller at a time."""
        async with self._lock:
            return await run_in_threadpool(lambda: work(self._current()))

    async def use_apart(self, work: Callable[[CachedView], T]) -> T:
        """As `use`, but beside its callers. So `work` may look at the view's records, but not ask the planner."""
        async with self._apart_lock:
            shared, apart = await self.use(lambda cached: cached), self._apart
            if apart is None or apart.view is not shared.view:
                apart = shared.apart(apart.totals if apart else EventTotals())
            try:
                return await run_in_threadpool(work, apart)
            finally:
                self._apart, self._apart_used_at = apart, time.monotonic()

    def _current(self) -> CachedView:
        renewal = self._renewal if self._renewal and self._renewal.is_alive() else None
        if renewal and time.monotonic() > self._expires + _STALE:
            renewal.join()
        cached, overdue = self._cached, time.monotonic() - self._expires
        if cached and overdue < 0:
            return cached
        if cached and self._cost > _SLOW and overdue < _STALE:
            if not renewal:
                self._renewal = threading.Thread(target=self._renew_in_background, daemon=True)
                self._renewal.start()
            return cached
        return self._renew()

    def _renew_in_background(self) -> None:
        with suppress(Exception):
            self._renew()
            return
        self._cached = None  # so the next caller tries again, and gets the error

    def _renew(self) -> CachedView:
        began, cached, view = time.monotonic(), self._cached, self._new_view()
        if cached is None or not cached.is_current(view):
            cached = CachedView(view, self._totals)
            self._cost = time.monotonic() - began
        now = time.monotonic()
        if now > self._apart_used_at + _APART_IS_KEPT:
            self._apart = None
        self._cached, self._expires = cached, now + max(_SHORTEST_LIFE, _LIFE_PER_COST * (now - began))
        return cached
