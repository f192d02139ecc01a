"""Every change to the records. The store keeps them in order, as the cluster's history.

A JobEvent changes that job's record, and a NodeEvent that node's. Any event may change the counters, and
`Started` also changes its project's entry in `last_starts`.
"""

from typing import Literal

from reconciler.model.jobs import Request, Terms
from reconciler.model.policy import Policy, Rollout
from reconciler.model.records import Placement, Probation, ResetOrder, StopReason
from reconciler.model.reports import ResetStatus
from reconciler.model.taints import Taint
from reconciler.model.value import Value


class _Event(Value, frozen=True, tag_field="type", tag=True):
    """A class's name is its stored tag, so it can't be renamed."""


class Entitlement(Value, frozen=True):
    """A project's place among the others."""

    quota: dict[str, int] = {}  # millionths of a GPU, by group
    parent: str = ""


class RepoChanged(_Event, frozen=True):
    """It holds what `usage` has to know of a revision that is long gone."""

    content_hash: str
    projects: dict[str, Entitlement] | None = None  # None: as they were
    suspended: tuple[str, ...] = ()


class MixCounted(_Event, frozen=True):
    mix: tuple[tuple[Request, int], ...]


class SharesCompared(_Event, frozen=True):
    """Projects that have fallen below their fair share, and that no longer are."""

    below: tuple[str, ...]
    caught_up: tuple[str, ...]


class BorrowingChanged(_Event, frozen=True):
    gpus: dict[str, float]  # in use beyond quota from now on
    half_life: float


class WeightsUpdated(_Event, frozen=True):
    factors: dict[str, float]


class PastUseForgotten(_Event, frozen=True):
    """The Cluster no longer has a half-life."""


class JobEvent(_Event, frozen=True):
    job: str


class Submitted(JobEvent, frozen=True):
    """A new job, or a known one with a new run hash."""

    run_hash: str
    terms: Terms


class Edited(JobEvent, frozen=True):
    """A change that restarts nothing."""

    constraints: tuple[str, ...]
    grace_period: float


class Forgotten(JobEvent, frozen=True):
    pass


class Claimed(JobEvent, frozen=True):
    placements: tuple[Placement, ...]
    displacing: bool
    was_held: bool = False
    yields_to: tuple[str, ...] = ()


class ClaimDropped(JobEvent, frozen=True):
    pass


class Held(JobEvent, frozen=True):
    group: str
    nodes: tuple[str, ...]


class HoldDropped(JobEvent, frozen=True):
    pass


class Started(JobEvent, frozen=True):
    attempt: int
    terms: Terms
    placements: tuple[Placement, ...]
    grace_period: float
    group: str
    gpus: float  # its charge
    was_held: bool = False
    yields_to: tuple[str, ...] = ()


class Pinned(JobEvent, frozen=True):
    """Rank 0 has checked out the job's `source`. The other ranks, and later attempts, get the same."""

    commit: str


class StopOrdered(JobEvent, frozen=True):
    reason: StopReason
    claimant: str = ""
    checkpoint_every: float | None = None  # where it can resume from its last checkpoint


class Ended(JobEvent, frozen=True):
    """The last replica of an attempt is confirmed gone."""

    attempt: int
    how: Literal["succeeded", "failed", "stopped", "refused", "vanished"]
    then: Literal["finish", "retry", "requeue"]
    at: float
    exit_code: int | None = None
    message: str = ""
    retries: int = 0
    not_before: float | None = None
    probation: Probation | None = None
    refused_by: tuple[str, ...] = ()


class ProbationEnded(JobEvent, frozen=True):
    mended: bool  # by an edit or a secret, so its failures are forgotten; else its time has passed


class BackOffEnded(JobEvent, frozen=True):
    pass


class NodeEvent(_Event, frozen=True):
    node: str


class Noted(NodeEvent, frozen=True):
    """What we know of a node changed, and the node has nothing to do about it."""

    policy: Policy
    dirty: tuple[Policy, ...] | None
    group: str
    rollout: Rollout


class Cordoned(NodeEvent, frozen=True):
    cause: str


class DrainBegan(NodeEvent, frozen=True):
    pass


class DrainCancelled(NodeEvent, frozen=True):
    pass


class Drained(NodeEvent, frozen=True):
    pass


class ResetOrdered(NodeEvent, frozen=True):
    order: ResetOrder


class ResetEnded(NodeEvent, frozen=True):
    status: ResetStatus


class Relabelled(NodeEvent, frozen=True):
    pool: str
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    drifted: bool = False


class Uncordoned(NodeEvent, frozen=True):
    pass


class Released(NodeEvent, frozen=True):
    """It has left its last pool, and is no longer ours."""


class Lost(NodeEvent, frozen=True):
    """It has been silent for its pool's `lostAfter`."""

    silence: float


class Returned(NodeEvent, frozen=True):
    """A lost node is back, and the old copies of its jobs are gone."""


class OperatorCordoned(NodeEvent, frozen=True):
    """By `reconciler cordon`. It has no bearing on our own cordon, and only `uncordon` lifts it."""


class OperatorUncordoned(NodeEvent, frozen=True):
    pass


Event = (
    RepoChanged
    | MixCounted
    | SharesCompared
    | BorrowingChanged
    | WeightsUpdated
    | PastUseForgotten
    | Submitted
    | Edited
    | Forgotten
    | Claimed
    | ClaimDropped
    | Held
    | HoldDropped
    | Started
    | Pinned
    | StopOrdered
    | Ended
    | BackOffEnded
    | ProbationEnded
    | Noted
    | Cordoned
    | DrainBegan
    | DrainCancelled
    | Drained
    | ResetOrdered
    | ResetEnded
    | Relabelled
    | Uncordoned
    | Released
    | Lost
    | Returned
    | OperatorCordoned
    | OperatorUncordoned
)


class LoggedEvent(Value, frozen=True):
    serial: int
    at: float
    event: Event
