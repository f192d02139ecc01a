"""What `apply` reports as it goes, and when it ends."""

from reconciler.model.events import Ended
from reconciler.model.plan import Action, Blocked, ComingWindow, Pending
from reconciler.model.value import Value
from reconciler.model.views import JobState


class NodeFailure(Value, frozen=True, tag_field="type", tag="failure"):
    node: str
    message: str
    output: str


class StepSummary(Value, frozen=True, tag_field="type", tag="tally"):
    """The counts of jobs after a step, and what is being waited for."""

    running: int
    stopping: int
    pending: int
    waits: tuple[Blocked, ...]
    paused: str = ""  # why nothing is placed yet


class ApplyResult(Value, frozen=True):
    """The state of jobs and nodes once `apply` has nothing more to do."""

    jobs: dict[JobState, int]
    pending: tuple[Pending, ...]
    blocked: tuple[Blocked, ...]
    failed_nodes: tuple[NodeFailure, ...]
    failed_jobs: tuple[str, ...]  # those that can't be started too
    needs_approval: bool = False  # more has to be stopped or cordoned than was approved
    windows: tuple[ComingWindow, ...] = ()  # those that some of the blocked nodes wait for


class IdleState(Value, frozen=True):
    """The cluster is idle: no step is due and no node is busy."""

    result: ApplyResult
    deadline_is_near: bool  # a drain is about to time out, which is worth seeing through
    jobs_go_on: bool  # some are running, or will be tried again

    def ends_apply(self, *, wait: bool) -> bool:
        return self.result.needs_approval or not (self.deadline_is_near or (wait and self.jobs_go_on))


Progress = Action | Ended | NodeFailure | StepSummary
