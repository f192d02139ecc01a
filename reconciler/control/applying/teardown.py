"""Finds what `down` would stop. It must work on damaged state, since `down` is the way to clear that."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from reconciler.backends.local import LocalBackend, stored_state
from reconciler.backends.local.folder import StateFolder
from reconciler.backends.protocol import Backend
from reconciler.control.backend_choice import Location, locate_state
from reconciler.model.errors import ReconcilerError
from reconciler.planning.guards import running_jobs


class Teardown(NamedTuple):
    """The back end that `down` is about to clear, and the jobs that run on it."""

    backend: Backend
    running: list[str] | None  # None: the state can't be read


@contextmanager
def begin_teardown(location: Location) -> Iterator[Teardown | None]:
    """Holds the lease. None where there is no state."""
    if not location.folder.is_dir():
        raise ReconcilerError(
            f"{location.folder} is not a folder", "Give the folder that holds the cluster repo."
        )
    name, state_dir = locate_state(location)
    if state_dir is None:
        raise ReconcilerError(f"can't tell which cluster {location.folder} is for", "Give its --state-dir.")
    if not StateFolder(state_dir).lock.exists() and stored_state(state_dir) is None:
        yield None
        return
    stored = None
    with suppress(ReconcilerError):
        stored = stored_state(state_dir)
    if stored and name not in (None, stored.cluster):
        raise ReconcilerError(
            f"the state in {state_dir} belongs to the cluster {stored.cluster!r}, not {name!r}"
        )
    backend = LocalBackend(state_dir, stored.cluster if stored else name or "")
    with backend.lease():
        running = None
        with suppress(ReconcilerError):
            running = sorted(running_jobs(backend.observe()))
        yield Teardown(backend, running)
