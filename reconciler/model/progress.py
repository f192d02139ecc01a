"""What `apply` has to tell as it goes."""

from reconciler.model.events import Ended
from reconciler.model.plan import Action, Blocked, Pending
from reconciler.model.value import Value
from reconciler.model.views import JobState


class NodeFailure(Value, frozen=True):
    node: str
    message: str
    output: str


class Tally(Value, frozen=True):
    """How things stand after a step."""

    running: int
    stopping: int
    pending: int
    waits: tuple[Blocked, ...]


class Result(Value, frozen=True):
    """How things stand once `apply` has nothing more to do."""

    jobs: dict[JobState, int]
    pending: tuple[Pending, ...]
    blocked: tuple[Blocked, ...]
    failed_nodes: tuple[NodeFailure, ...]
    failed_jobs: tuple[str, ...]  # those that can't be started too


Progress = Action | Ended | NodeFailure | Tally
