"""The service for a command that works on the back end itself, and is its writer while it runs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from reconciler.control.applying.guards import refuse_wrong_backend
from reconciler.control.backend_choice import Place, backend_for, find_backend, observe_for
from reconciler.control.service import Offer, State
from reconciler.model.desired import Accepted, DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.progress import Progress, Result
from reconciler.planning.nodes.cordons import set_cordon
from reconciler.planning.options import Options

if TYPE_CHECKING:  # `plan` needs neither the readers nor the loop
    from reconciler.backends.protocol import Backend
    from reconciler.control.inspecting.reads import Reading


class LocalService:
    def __init__(self, place: Place) -> None:
        self._place = place

    def reading(self) -> "Reading":
        from reconciler.control.inspecting.reads import Reading

        return Reading(self._place)

    def state(self, desired: DesiredState) -> State:
        return _Writer(backend_for(self._place, desired)).state(desired)

    @contextmanager
    def writer(self, desired: DesiredState) -> Iterator["_Writer"]:
        backend = backend_for(self._place, desired)
        refuse_wrong_backend(desired, backend.target)
        with backend.lease():
            yield _Writer(backend)

    def set_cordon(self, node: str, *, cordoned: bool) -> None:
        backend = find_backend(self._place)
        if backend is None:
            raise ReconcilerError(
                "nothing has been applied, so there is no node to cordon", "Apply the repo first."
            )
        with backend.lease():
            commit_cordon(backend, node, cordoned=cordoned)


def commit_cordon(backend: "Backend", node: str, *, cordoned: bool) -> None:
    observed = backend.observe()
    backend.commit(set_cordon(observed, node, cordoned), observed.at, observed.records.counters.serial)


class _Writer:
    def __init__(self, backend: "Backend") -> None:
        self._backend = backend
        self._retry_up_to: int | None = None

    def state(self, desired: DesiredState) -> State:
        return State(observe_for(self._backend, desired), self._backend.accepted())

    def apply(self, offer: Offer, *, wait: bool) -> Iterator[Progress | Result]:
        from reconciler.control.applying.loop import run_to_rest

        backend, desired = self._backend, offer.loaded.require()
        backend.accept(Accepted(desired, offer.loaded.revision, time.time()), offer.replacing)
        if self._retry_up_to is None:  # what fails in this run is left for the next
            self._retry_up_to = backend.observe().records.counters.serial
        return run_to_rest(backend, desired, Options(self._retry_up_to, offer.approval), wait=wait)
