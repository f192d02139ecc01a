"""How a person's request becomes events. It is decided under the lease, on the very state that it then changes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from reconciler.backends.protocol import Backend
from reconciler.control.applying.world_cache import WorldCache
from reconciler.model.desired import AppliedRevision, DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Event
from reconciler.model.observed import Observed

T = TypeVar("T")

Decision = Callable[[DesiredState, Observed], tuple[Sequence[Event], T]]
"""Gives the events to commit, and the answer to the request."""


def require_applied(backend: Backend) -> AppliedRevision:
    if (applied := backend.accepted()) is None:
        raise ReconcilerError(
            "nothing has been applied, so there is no project or job", "Apply the repo first."
        )
    return applied


def commit_decision(backend: Backend, decide: Decision[T], cache: WorldCache | None = None) -> T:
    desired, observed = require_applied(backend).desired, backend.observe()
    events, answer = decide(desired, observed)
    if events:
        backend.commit(events, observed.at, observed.records.counters.serial)
        if cache:
            cache.take_in(events, observed.at, observed.records.counters.serial)
    return answer
