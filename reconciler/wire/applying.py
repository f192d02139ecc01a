"""The bodies with which an administrator applies a revision, follows that, and removes old folders."""

from reconciler.model.approval import Approval
from reconciler.model.desired import Revision
from reconciler.model.folders import JobFolder
from reconciler.model.progress import IdleState, Progress
from reconciler.model.value import Value


class ApplyRequest(Value, frozen=True):
    """The body of `POST /apply`. It carries the repo's files, so that the server checks them itself."""

    files: dict[str, bytes]
    revision: Revision
    replacing: str  # the content hash of the applied state that the plan was made against
    allow_mass_removal: bool = False
    approval: Approval | None = None


class ApplyReceipt(Value, frozen=True):
    """The answer to `POST /apply`: the revision is accepted, and the work has begun."""

    content_hash: str
    cursor: int  # where its progress begins


class ProgressPage(Value, frozen=True):
    """The answer to `GET /progress`."""

    cursor: int
    items: tuple[Progress, ...]
    content_hash: str  # of the applied state
    rest: IdleState | None  # None while work is under way
    trouble: str  # why the server can't act


class FolderRemoval(Value, frozen=True):
    """The body of `POST /old-folders/remove`. Of each folder, only the node and the serial count."""

    folders: tuple[JobFolder, ...]
