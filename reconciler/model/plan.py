"""What a change would do. These values, as JSON, are the output of `plan -o json`."""

from typing import Literal

import msgspec

from reconciler.model.approval import Approval
from reconciler.model.observed import Target
from reconciler.model.records import Outcome, Placement, StopReason
from reconciler.model.value import Value


class _Action(Value, frozen=True, tag_field="type", tag=str.lower):
    pass


class Cordon(_Action, frozen=True):
    node: str
    cause: str


class Stop(_Action, frozen=True):
    job: str
    reason: StopReason
    nodes: tuple[str, ...]
    gpus: float
    gpu_hours: float  # the work at risk: all of this attempt's, or at most that since a checkpoint
    claimant: str = msgspec.field(default="", name="for")
    checkpointed: bool = False  # it resumes from its last checkpoint
    owner: str = ""  # who submitted it with `run`

    @property
    def is_chosen(self) -> bool:
        """False where the job has run out of time, failed, or lost its node or its folder, which nobody approves."""
        return self.reason not in ("timeout", "failed", "lost", "folder")


class Evict(_Action, frozen=True):
    """Somebody else's Pod is made to leave."""

    node: str
    pod: str
    reason: Literal["drain", "taint"]
    owner: str  # its controller, where that is known
    recreated: bool  # False: it has no controller, and is gone for good


class Drain(_Action, frozen=True):
    node: str


class Reset(_Action, frozen=True):
    node: str
    old: str = msgspec.field(name="from")
    new: str = msgspec.field(name="to")
    maintenance: str = ""


class Relabel(_Action, frozen=True):
    node: str
    set: dict[str, str]
    remove: tuple[str, ...]
    add_taints: tuple[str, ...]
    remove_taints: tuple[str, ...]
    pool: str | None
    old_pool: str | None


class Uncordon(_Action, frozen=True):
    node: str


class Start(_Action, frozen=True):
    job: str
    placements: tuple[Placement, ...]
    gpus: float
    folder_from: tuple[str, ...] = ()  # the nodes that its working folder moves from
    folder_left: str = ""  # why it starts without the working folder that it had


Action = Cordon | Stop | Evict | Drain | Reset | Relabel | Uncordon | Start


class StartEstimate(Value, frozen=True):
    """When a waiting job starts, on the clock of the plan's `at`. None where there is nothing to go on."""

    earliest: float | None
    likely: float | None
    latest: float | None  # if jobs use their whole timeouts and nothing more arrives


class Pending(Value, frozen=True):
    job: str
    reason: str
    placeable: bool = True  # False: no node could take it even if the cluster were empty
    owner: str = ""
    estimated_start: StartEstimate | None = None  # only in a plan that is shown


class MovedStart(Value, frozen=True):
    """A job's likely start without a change, and with it: the plan's `at` if it runs, and None if unknown."""

    job: str
    before: float | None
    after: float | None
    seconds: float | None  # how much later; less than 0 for sooner
    owner: str = ""


class Rerun(Value, frozen=True):
    """A job that has finished, and would run again."""

    job: str
    was: str  # its id when it finished
    outcome: Outcome
    changed: bool  # it runs something else now; False where only its id is new


class Blocked(Value, frozen=True):
    node: str
    reason: str
    deadline: float | None = None


class Share(Value, frozen=True):
    """A project's GPUs in one quota group; a department's are summed."""

    name: str
    group: str
    quota: float
    fair_share: float
    before: float
    after: float
    parent: str = ""
    past_use: float | None = None  # GPU-hours beyond quota, decayed; None without a half-life
    weight_factor: float = 1.0  # the part of its weight that past use leaves it
    promised: float = 0.0  # the part of `after` that its jobs get once others have left; not set in a plan
    stopping: float = 0.0  # still held by its stopping jobs, and no part of `after`; likewise

    @property
    def in_use(self) -> float:
        """What its processes hold, as on the map."""
        return round(self.after - self.promised + self.stopping, 6)


class ComingWindow(Value, frozen=True):
    """The next opening of a pool's window, for the nodes whose transitions wait for it."""

    pool: str
    opens: float
    closes: float
    nodes: tuple[str, ...]
    stops: tuple[str, ...]  # the jobs that run there now, may still run then, and would be stopped
    waits_for: tuple[str, ...]  # likewise, those that the drains would wait for
    causes: tuple[str, ...] = ()  # of the transitions


class QuotaCut(Value, frozen=True):
    """A quota group in which a reservation leaves too few GPUs for the quotas."""

    group: str
    short_by: float  # GPUs
    quotas: dict[str, float]  # of the other top-level projects, which bear that


class ReservationView(Value, frozen=True):
    """A reservation that hasn't ended."""

    name: str
    project: str
    gpus: int
    start: float
    end: float
    constraints: tuple[str, ...]
    in_force: bool
    used: float
    missing: float  # GPUs that are out of service, or have jobs that can't be displaced in time
    cuts: tuple[QuotaCut, ...]


class Plan(Value, frozen=True):
    """The actions in order, and what still waits once they are done."""

    target: Target
    at: float
    actions: tuple[Action, ...]
    pending: tuple[Pending, ...]
    blocked: tuple[Blocked, ...]
    projects: tuple[Share, ...]
    warnings: tuple[str, ...]
    reruns: tuple[Rerun, ...] = ()
    windows: tuple[ComingWindow, ...] = ()
    reservations: tuple[ReservationView, ...] = ()

    def disruption(self) -> Approval:
        """The stops, cordons and evictions that a user agrees to by approving the plan."""
        return Approval(
            frozenset(each.job for each in self.actions if isinstance(each, Stop) and each.is_chosen),
            frozenset(each.node for each in self.actions if isinstance(each, Cordon)).union(
                *(each.nodes for each in self.windows)
            ),
            frozenset(each.owner or each.pod for each in self.actions if isinstance(each, Evict)),
        )
