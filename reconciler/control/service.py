"""What the commands need of a cluster, whether they reach its back end directly or through a server."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from reconciler.control.inspecting.snapshots import Snapshot
from reconciler.model import views as v
from reconciler.model.approval import Approval
from reconciler.model.desired import Accepted, DesiredState
from reconciler.model.events import LoggedEvent
from reconciler.model.gpu_map import Overview
from reconciler.model.observed import Observed
from reconciler.model.progress import Progress, Result
from reconciler.model.usage import Usage

if TYPE_CHECKING:
    from reconciler.repo.load import Loaded


class State(NamedTuple):
    observed: Observed
    accepted: Accepted | None


class Offer(NamedTuple):
    """A revision that has been reviewed, and is to be accepted."""

    loaded: "Loaded"
    replacing: str  # the content hash that it was reviewed against
    allow_mass_removal: bool
    approval: Approval | None


class Readings(Protocol):
    """The read commands. None changes anything."""

    @property
    def accepted(self) -> Accepted | None:
        """Through a server it has no commands or env."""
        ...

    @property
    def desired(self) -> DesiredState: ...

    def status(self) -> v.StatusView: ...

    def nodes(self, selector: str = "") -> list[v.NodeView]: ...

    def pools(self) -> list[v.PoolView]: ...

    def labels(self) -> list[v.LabelView]: ...

    def jobs(self) -> list[v.JobView]: ...

    def events(self, job: str = "", node: str = "", limit: int | None = None) -> list[v.EventView]: ...

    def job_events(self) -> list[LoggedEvent]: ...

    def usage(self, seconds: float) -> Usage: ...

    def overview(self) -> Overview: ...

    def explain(self, name: str) -> v.JobExplanation | v.NodeExplanation: ...

    def snapshot(self) -> Snapshot: ...

    def log_page(self, name: str, attempt: int | None, rank: int, offset: int) -> v.LogPage: ...


class Writer(Protocol):
    def state(self, desired: DesiredState) -> State: ...

    def apply(self, offer: Offer, *, wait: bool) -> Iterator[Progress | Result]:
        """Accepts the revision, and follows it to rest. The result comes last."""
        ...


class Service(Protocol):
    def reading(self) -> Readings: ...

    def state(self, desired: DesiredState) -> State:
        """With the nodes that the cluster will have once this desired state is accepted."""
        ...

    def writer(self, desired: DesiredState) -> AbstractContextManager[Writer]: ...

    def set_cordon(self, node: str, *, cordoned: bool) -> None: ...
