"""Where the reads find what the GPUs really do: the latest samples, and the history, which only a server records."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.backends.protocol import Backend
from reconciler.model.errors import ReconcilerError
from reconciler.model.samples import NodeSample
from reconciler.model.usage import Usage
from reconciler.model.use_history import AttemptHistory
from reconciler.reports.busy_hours import with_busy_hours
from reconciler.reports.timeline import Timeline
from reconciler.store.use_history import BusyTotals, UseStore


class ServedUse(NamedTuple):
    """What a server has at hand."""

    store: UseStore
    samples: Callable[[], dict[str, NodeSample]]


class RealUse:
    """A history that can't be read fails no report of what was booked."""

    def __init__(self, backend: Backend | None, served: ServedUse | None) -> None:
        """With no server, it reads the history that one has left with the back end."""
        self._backend = backend
        self._served = served

    @cached_property
    def samples(self) -> dict[str, NodeSample]:
        source = self._served or self._backend
        return source.samples() if source else {}

    def with_busy_hours(self, usage: Usage, timeline: Timeline) -> Usage:
        try:
            return with_busy_hours(usage, timeline, self._totals().between)
        except ReconcilerError as error:
            return replace(usage, warnings=(*usage.warnings, f"busy GPU-hours are unknown: {error.message}"))

    def attempt(self, job: str, number: int, job_serial: int) -> AttemptHistory | None:
        try:
            return store.attempt(job, number, job_serial) if (store := self._store()) else None
        except ReconcilerError:
            return None

    def _totals(self) -> UseStore | BusyTotals:
        if store := self._store():
            return store
        if self._backend is None:
            return BusyTotals([], [])
        from reconciler.backends.kubernetes.backend import KubernetesBackend
        from reconciler.backends.kubernetes.busy_totals import TotalsCopy

        assert isinstance(self._backend, KubernetesBackend)
        return TotalsCopy.of(self._backend.api).read()

    def _store(self) -> UseStore | None:
        if self._served:
            return self._served.store
        if self._backend is None or (target := self._backend.target).backend == "kubernetes":
            return None
        return UseStore(Path(target.location))
