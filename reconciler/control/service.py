"""What the commands need of a cluster. `LocalService` does it on the back end, `RemoteService` over HTTP."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, Protocol, TypeVar

from reconciler.model.approval import Approval
from reconciler.model.desired import AppliedRevision, DesiredState
from reconciler.model.folders import FolderReport, JobFolder
from reconciler.model.observed import Observed
from reconciler.model.progress import ApplyResult, Progress

if TYPE_CHECKING:
    from reconciler.control.inspecting.reads import Read
    from reconciler.repo.load import LoadedRepo
    from reconciler.wire.jobs import ChangeRequest, JobChange, RunReceipt, RunRequest
    from reconciler.wire.streams import Operation, Stream

P = ParamSpec("P")
T = TypeVar("T")


class LiveState(NamedTuple):
    """What a plan is made against: the cluster as it is observed, and the revision that was last applied."""

    observed: Observed
    accepted: AppliedRevision | None


class ReviewedRevision(NamedTuple):
    """A revision whose plan has been reviewed, with what the user approved."""

    loaded: "LoadedRepo"
    replacing: str  # the content hash that it was reviewed against
    allow_mass_removal: bool
    approval: Approval | None


class Reader(Protocol):
    """Answers the reads in `inspecting.reads`, as in `reader.read(reads.nodes, selector)`."""

    @property
    def accepted(self) -> AppliedRevision | None:
        """Through a server it has no commands or env."""

    @property
    def desired(self) -> DesiredState: ...

    def read(self, read: "Read[P, T]", /, *args: P.args, **kwargs: P.kwargs) -> T: ...


class Applier(Protocol):
    """Applies revisions. Without a server, it holds the back end's lease from the review to the end."""

    def state(self, desired: DesiredState) -> LiveState: ...

    def apply(self, reviewed: ReviewedRevision, *, wait: bool) -> Iterator[Progress | ApplyResult]:
        """Accepts the revision, and reports progress until nothing is left to do. The result comes last."""


class Service(Protocol):
    """A cluster, as a command sees it."""

    def reader(self) -> Reader: ...

    def state(self, desired: DesiredState) -> LiveState:
        """With the nodes that the cluster will have once this desired state is accepted."""

    def applier(self, desired: DesiredState) -> AbstractContextManager[Applier]: ...

    def upload(self, project: str, folder: Path) -> str:
        """Stores the folder for the project's jobs, and returns the digest for their `Launch.upload`."""

    def open_stream(self, job: str, replica: int, operation: "Operation") -> "Stream":
        """To a replica of the job with this name or id, or to its working folder. Any thread may call it."""

    def check_job(self, request: "RunRequest") -> "RunReceipt":
        """As `run_job`, but it stores nothing."""

    def run_job(self, request: "RunRequest") -> "RunReceipt": ...

    def cancel(self, request: "ChangeRequest") -> "JobChange": ...

    def retry(self, request: "ChangeRequest") -> "JobChange": ...

    def take_due_steps(self) -> None:
        """For a command that waits for jobs: where no server runs the loop, it has to."""

    def set_cordon(self, node: str, *, cordoned: bool) -> None: ...

    def clear_faults(self, node: str, gpus: Sequence[str]) -> list[str]:
        """Of these GPUs, by index or UUID, or else of all. Returns the UUIDs of those that had one."""

    def forget_node(self, node: str) -> None: ...

    def old_folders(self) -> FolderReport: ...

    def remove_folders(self, folders: Sequence[JobFolder]) -> FolderReport: ...
