"""Records the history of use on a thread of its own. It only reads the back end, so it can't affect a job.

A write takes the attempts that have waited longest, so on a large cluster each is written only every few minutes, and
the disk is spared. When a write fails, those points are lost. The totals stay in memory for the next write.
"""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from itertools import chain
from math import inf
from typing import Protocol

from reconciler.backends.protocol import Backend
from reconciler.control.inspecting.real_use import ServedUse
from reconciler.control.serving.use_tally import UseTally
from reconciler.control.troubles import Troubles
from reconciler.model.events import LoggedEvent, SessionOpened
from reconciler.model.use_history import Account, GpuTime
from reconciler.store.schema import DiskFull, disk_errors
from reconciler.store.use_history import BusyTotals, DamagedHistory, Reading

_POLL = 1.0
WRITE_EVERY = 10.0
_THIN_EVERY = 60.0
_COPY_EVERY = 300.0
_ATTEMPTS_A_WRITE, _WRITES_A_ROUND = 300, 30  # it takes more where a round of all would take longer
_LEFT_FREE, _SHARE_LEFT_FREE = 640 << 20, 1 / 6  # the lesser, which the state and its reserve may need
_log = logging.getLogger("reconciler")


class LastingCopy(Protocol):
    """Of the totals, for a server whose own disk doesn't last."""

    def read(self) -> BusyTotals: ...

    def write(self, totals: BusyTotals) -> None: ...


class UseRecorder:
    """One thread calls `run`. Any may read `served`, `warnings` and `totals`."""

    def __init__(
        self,
        served: ServedUse,
        backend: Callable[[], Backend],
        copy: LastingCopy | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.served = served
        self.warnings: tuple[str, ...] = ()
        self.totals: dict[Account, GpuTime] = {}
        self._store, self._backend, self._copy, self._clock = served.store, backend, copy, clock
        self._tally = UseTally(clock())
        self._is_open = False
        self._unwritten_start: list[Reading] = []  # so that nothing is spread over the time before it
        self._done_at = {"write": clock(), "thin": -inf, "copy": clock()}
        self._troubles = Troubles("the recorder of use")

    def run(self, stopping: threading.Event, may_copy: Callable[[], bool] = lambda: True) -> None:
        """`may_copy` says whether this server is still the leader."""
        self.poll()
        while not stopping.wait(_POLL):
            self.poll()
        if self._is_open:
            self._attempt("stored", lambda: self._write(None))
            if may_copy():
                self._attempt("copied", self._write_copy)
        self._store.close()

    def poll(self) -> None:
        if not self._is_open:
            self._attempt("read", self._open)
        if self._is_open:
            self._attempt("sampled", self._sample)
            if self._is_due("write", WRITE_EVERY):
                most = max(_ATTEMPTS_A_WRITE, self._tally.unwritten // _WRITES_A_ROUND)
                self._attempt("stored", lambda: self._write(most))
            if self._is_due("copy", _COPY_EVERY):
                self._attempt("copied", self._write_copy)
        warnings = tuple(
            f"the history of use can't be {task}: {why}" for task, why in self._troubles.by_task.items()
        )
        for warning in set(warnings) - set(self.warnings):
            _log.warning(warning)
        self.warnings = warnings

    def _is_due(self, task: str, every: float) -> bool:
        if is_due := not 0 <= (now := self._clock()) - self._done_at[task] < every:
            self._done_at[task] = now
        return is_due

    def _attempt(self, task: str, work: Callable[[], None]) -> None:
        def work_or_begin_anew() -> None:
            try:
                work()
            except DamagedHistory as error:
                _log.warning(f"{error.message}; the history of use begins anew")
                self._store.delete()
                work()

        self._troubles.attempt(task, work_or_begin_anew)

    def _open(self) -> None:
        if self._copy and (copied := self._copy.read()).readings:
            self._store.add_totals(copied, replacing=True)  # another server may have led meanwhile
        accounts, readings = self._store.latest_totals()
        counters = iter(readings[-1].counters if readings else ())
        self._tally.counters = {each: [next(counters, 0.0), next(counters, 0.0)] for each in accounts}
        self._unwritten_start, self._is_open = [self._reading()], True

    def _sample(self) -> None:
        samples, tally = self.served.samples(), self._tally
        if tally.serial:
            tally.follow(_logged(self._backend().events(after=tally.serial)))
        elif any(each.replicas for each in samples.values()):
            tally.follow(_logged(self._backend().events_since(self._clock()).events))
        tally.add(samples)

    def _reading(self) -> Reading:
        self.totals = {account: GpuTime(*each) for account, each in self._tally.counters.items()}
        return Reading(self._clock(), list(chain.from_iterable(self.totals.values())))

    def _write(self, most: int | None) -> None:
        points, before, reading = self._tally.take_points(most), self.totals, self._reading()
        is_thinning = self._is_due("thin", _THIN_EVERY)
        if not (points or self.totals):  # no file until there is something to keep
            self._unwritten_start = [reading]
        elif points or is_thinning or self.totals != before:
            self._check_room()
            self._store.add_totals(BusyTotals(list(self.totals), [*self._unwritten_start, reading]))
            self._unwritten_start = []
            self._store.add_points(points)
            if is_thinning:
                self._store.thin(reading.at, self._tally.running)

    def _write_copy(self) -> None:
        if self._copy:
            self._copy.write(self._store.totals())

    def _check_room(self) -> None:
        folder = self._store.path.parent
        with disk_errors(f"use {folder}"):
            disk = shutil.disk_usage(folder)
        if disk.free < min(_LEFT_FREE, disk.total * _SHARE_LEFT_FREE):
            raise DiskFull(
                f"the disk of {folder} is nearly full, and what is left is kept for the cluster's state"
            )


def _logged(log: Sequence[LoggedEvent]) -> list[LoggedEvent]:
    """The local back end lists the sessions that aren't logged yet under serials that others may get."""
    return [each for each in log if not isinstance(each.event, SessionOpened)]
