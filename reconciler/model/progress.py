"""What `apply` has to tell as it goes."""

from reconciler.model.events import Ended
from reconciler.model.plan import Action, Blocked, Pending
from reconciler.model.value import Value
from reconciler.model.views import JobState


class NodeFailure(Value, frozen=True, tag_field="type", tag="failure"):
    node: str
    message: str
    output: str


class Tally(Value, frozen=True, tag_field="type", tag="tally"):
    """How things stand after a step."""

    running: int
    stopping: int
    pending: int
    waits: tuple[Blocked, ...]
    paused: str = ""  # why nothing is placed yet


class Result(Value, frozen=True):
    """How things stand once `apply` has nothing more to do."""

    jobs: dict[JobState, int]
    pending: tuple[Pending, ...]
    blocked: tuple[Blocked, ...]
    failed_nodes: tuple[NodeFailure, ...]
    failed_jobs: tuple[str, ...]  # those that can't be started too
    needs_approval: bool = False  # more has to be stopped or cordoned than was approved


class Rest(Value, frozen=True):
    """No step is due and no node is at work."""

    result: Result
    deadline_is_near: bool  # a drain is about to time out, which is worth seeing through
    jobs_go_on: bool  # some are running, or will be tried again

    def ends_apply(self, *, wait: bool) -> bool:
        return self.result.needs_approval or not (self.deadline_is_near or (wait and self.jobs_go_on))


Progress = Action | Ended | NodeFailure | Tally
