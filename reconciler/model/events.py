"""Every change to the records. The store keeps them in order, as the cluster's history.

A JobEvent changes that job's record, and a NodeEvent that node's. Any event may change the counters.
`Started` also changes `last_starts` and `owner_starts`, `Forgotten` and `Restored` move a record to and from
`removed_jobs`, `Received` adds to `submissions`, and `ClockStepped` changes every record that holds a time.
"""

from typing import Literal

from msgspec.structs import replace

from reconciler.model.jobs import Job, Request, Terms
from reconciler.model.node_reports import CheckResult, ResetStatus
from reconciler.model.policy import Policy, Rollout
from reconciler.model.records import IdleCount, Outcome, Placement, Probation, ResetOrder, StopReason
from reconciler.model.taints import Taint
from reconciler.model.value import Value


class _Event(Value, frozen=True, tag_field="type", tag=True):
    """A class's name is its stored tag, so it can't be renamed."""


class Entitlement(Value, frozen=True):
    """A project's quota and department."""

    quota: dict[str, int] = {}  # millionths of a GPU, by group
    parent: str = ""


class RepoChanged(_Event, frozen=True):
    """A new revision is in force. It holds what `usage` needs to know of it, long after it is replaced."""

    content_hash: str
    projects: dict[str, Entitlement] | None = None  # None: as they were
    suspended: tuple[str, ...] = ()


class MixCounted(_Event, frozen=True):
    """The commonest requests were counted again, for packing."""

    mix: tuple[tuple[Request, int], ...]


class SharesCompared(_Event, frozen=True):
    """Projects that have fallen below their fair share, and that no longer are."""

    below: tuple[str, ...]
    caught_up: tuple[str, ...]


class BorrowingChanged(_Event, frozen=True):
    """Projects' use of GPUs beyond their quota has changed."""

    gpus: dict[str, float]  # in use beyond quota from now on
    half_life: float


class WeightsUpdated(_Event, frozen=True):
    """Fair-share weights were worked out again from past use."""

    factors: dict[str, float]


class SharesEdited(_Event, frozen=True):
    """The Projects or the fair-share settings are not those under which the waiting jobs were last weighed."""

    settings_hash: str


class PastUseForgotten(_Event, frozen=True):
    """The Cluster no longer has a half-life."""


class RemovalsExpired(_Event, frozen=True):
    """The jobs that were removed before this time are no longer remembered."""

    before: float


class ClockStepped(_Event, frozen=True):
    """The server's clock was set forward by so much, or back. The times in the records move with it."""

    seconds: float


class ReservationsChanged(_Event, frozen=True):
    """Reservations have come into force, or are no longer."""

    began: tuple[str, ...]
    ended: tuple[str, ...]


class IdleCounted(_Event, frozen=True):
    """How long attempts have been idle, by their serials. Only the next server needs it."""

    counts: dict[int, IdleCount]
    ended: tuple[int, ...]


class JobEvent(_Event, frozen=True):
    job: str


class Received(JobEvent, frozen=True):
    """By `reconciler run`: the job is stored beside the repo's. The next step queues it."""

    owner: str
    definition: Job | None = None  # left out of the log, since it has the command and env


class Cancelled(JobEvent, frozen=True):
    """By `reconciler cancel`. A running attempt has been told to stop."""

    by: str


class Retried(JobEvent, frozen=True):
    """By `reconciler retry`: a job that has finished queues again."""

    by: str


class Submitted(JobEvent, frozen=True):
    """A new job, or a known one with a new run hash."""

    run_hash: str
    terms: Terms
    uid: str = ""


class Restored(JobEvent, frozen=True):
    """A removed job is back in the repo, and has its record again."""

    key: str  # in `removed_jobs`
    outcome: Outcome | None = None  # None: it queues


class EditUndone(JobEvent, frozen=True):
    """A finished job was edited, and is as it was again before that ran. So it has finished."""


class UidChanged(JobEvent, frozen=True):
    """A uid was added to the job or taken out, and it is still the same job."""

    uid: str


class Edited(JobEvent, frozen=True):
    """A change that restarts nothing."""

    constraints: tuple[str, ...]
    grace_period: float


class Forgotten(JobEvent, frozen=True):
    """The job has left the repo and no longer runs, so its record moves to `removed_jobs`, if it ever ran."""

    expired: bool = False  # it came from `run` and has finished, and its submission goes too


class Scheduled(JobEvent, frozen=True):
    """A job with `cron` waits for its next run."""

    schedule: str = ""  # empty: it has no further run
    next_run: float | None = None  # None: the attempt that it has counts as a run
    when: str = ""  # that time in words


class RunDue(JobEvent, frozen=True):
    """A job with `cron` queues for a new run."""


class ParentsChecked(JobEvent, frozen=True):
    """What the job's `after` asks for has come about, or no longer holds."""

    met: tuple[str, ...]
    unmet: tuple[str, ...]  # empty: it doesn't wait


class Claimed(JobEvent, frozen=True):
    placements: tuple[Placement, ...]
    displacing: bool
    was_held: bool = False
    yields_to: tuple[str, ...] = ()


class ClaimDropped(JobEvent, frozen=True):
    """The resources promised to the job were taken back."""


class Held(JobEvent, frozen=True):
    group: str
    nodes: tuple[str, ...]


class HoldDropped(JobEvent, frozen=True):
    """Nodes are no longer held for the job."""


class Started(JobEvent, frozen=True):
    attempt: int
    terms: Terms
    placements: tuple[Placement, ...]
    grace_period: float
    group: str
    gpus: float  # its charge
    was_held: bool = False
    yields_to: tuple[str, ...] = ()
    owner: str = ""
    folder_from: tuple[
        str, ...
    ] = ()  # by rank, the node to fetch the working folder from, if any rank has to
    folder_left: str = ""  # why it starts without the working folder that it had


class FolderMoved(JobEvent, frozen=True):
    """The working folder is on the nodes of the attempt, which may now begin."""

    sources: tuple[str, ...]
    missing: str = ""  # names the nodes that turned out not to have it


class FolderMeasured(JobEvent, frozen=True):
    """A node says that the working folder can't be moved, or that it can again."""

    stays: str  # why it can't


class Pinned(JobEvent, frozen=True):
    """Rank 0 has checked out the job's `source`. The other ranks, and later attempts, get the same."""

    commit: str


class MarkedIdle(JobEvent, frozen=True):
    """All its GPUs have been measured as idle for its project's `idleTimeout`, and still are."""

    seconds: float  # that timeout
    again: bool = False  # it has been marked before, and hasn't been busy since


class IdleMarkLifted(JobEvent, frozen=True):
    cause: Literal["busy", "unknown", "timeout"]  # the last: its project's was raised or removed


class StopOrdered(JobEvent, frozen=True):
    reason: StopReason
    claimant: str = ""
    checkpoint_every: float | None = None  # where it can resume from its last checkpoint


class Stranded(JobEvent, frozen=True):
    """A node of its attempt is lost. The job queues, and the attempt is left alone until the job has other room."""

    node: str


class Adopted(JobEvent, frozen=True):
    """The nodes of a stranded attempt are back before it was replaced, so it counts again."""


class ReplacementPutOff(JobEvent, frozen=True):
    """A lost node is back, and those of this stranded attempt may be about to follow."""

    until: float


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
    failed_rank: int | None = None  # of a gang: the replica whose fault ended the attempt
    failed_on: str = ""  # that replica's node


class ProbationEnded(JobEvent, frozen=True):
    mended: bool  # an edit or a secret may have fixed it, so its failures are forgotten; else time ran out


class BackOffEnded(JobEvent, frozen=True):
    """The job may be tried again."""


class SessionOpened(JobEvent, frozen=True):
    """Someone has run a command in the job, or connected to one of its ports. It changes no record."""

    by: str
    rank: int = 0
    port: str = ""  # its name; empty for a command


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
    """The node's jobs have to leave."""


class DrainCancelled(NodeEvent, frozen=True):
    """The node's jobs may stay after all."""


class Drained(NodeEvent, frozen=True):
    """The node's last job has left."""


class EvictionOrdered(NodeEvent, frozen=True):
    """Somebody else's Pod has to leave. For a drain the back end asks it to; a taint is enforced by Kubernetes."""

    pod: str
    reason: Literal["drain", "taint"]


class EvictionsCancelled(NodeEvent, frozen=True):
    """Something else holds the drain now, so the Pods that haven't left may stay."""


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
    """The node's transition is over, and it takes jobs again."""


class Released(NodeEvent, frozen=True):
    """It has left its last pool, and is no longer ours."""


class NodeForgotten(NodeEvent, frozen=True):
    """By `reconciler forget`: the machine is gone for good."""


class CutOff(NodeEvent, frozen=True):
    """It fell silent together with most other nodes, so the fault may be the server's, and it gets longer."""

    silent: int  # nodes
    of: int
    at: float


class Lost(NodeEvent, frozen=True):
    """It has been silent for its pool's `lostAfter`."""

    silence: float


class Returned(NodeEvent, frozen=True):
    """A lost node is back, and the old copies of its jobs are gone."""


class OperatorCordoned(NodeEvent, frozen=True):
    """By `reconciler cordon`. It has no bearing on our own cordon, and only `uncordon` lifts it."""


class OperatorUncordoned(NodeEvent, frozen=True):
    """By `reconciler uncordon`."""


class FaultsCleared(NodeEvent, frozen=True):
    """By `reconciler clear-fault`."""

    gpus: tuple[str, ...]  # UUIDs


class CheckFailed(NodeEvent, frozen=True):
    """A health check has begun to fail."""

    result: CheckResult


class CheckCleared(NodeEvent, frozen=True):
    """A health check that failed has passed, or the node no longer runs it."""

    check: str
    passed: bool


class ClosedByChecks(NodeEvent, frozen=True):
    """It takes no new jobs, as a health check fails."""


class Reopened(NodeEvent, frozen=True):
    """Its health checks no longer close it."""

    still_failing: bool = False  # more nodes were closed than its pool's budget allows


Event = (
    RepoChanged
    | MixCounted
    | SharesCompared
    | BorrowingChanged
    | WeightsUpdated
    | SharesEdited
    | PastUseForgotten
    | RemovalsExpired
    | ClockStepped
    | ReservationsChanged
    | IdleCounted
    | Received
    | Cancelled
    | Retried
    | Submitted
    | Restored
    | EditUndone
    | UidChanged
    | Edited
    | Forgotten
    | Scheduled
    | RunDue
    | ParentsChecked
    | Claimed
    | ClaimDropped
    | Held
    | HoldDropped
    | Started
    | FolderMoved
    | FolderMeasured
    | Pinned
    | MarkedIdle
    | IdleMarkLifted
    | StopOrdered
    | Stranded
    | Adopted
    | ReplacementPutOff
    | Ended
    | BackOffEnded
    | ProbationEnded
    | SessionOpened
    | Noted
    | Cordoned
    | DrainBegan
    | DrainCancelled
    | Drained
    | EvictionOrdered
    | EvictionsCancelled
    | ResetOrdered
    | ResetEnded
    | Relabelled
    | Uncordoned
    | Released
    | NodeForgotten
    | CutOff
    | Lost
    | Returned
    | OperatorCordoned
    | OperatorUncordoned
    | FaultsCleared
    | CheckFailed
    | CheckCleared
    | ClosedByChecks
    | Reopened
)


class LoggedEvent(Value, frozen=True):
    """An event with its serial and its time, as the log keeps it."""

    serial: int
    at: float
    event: Event

    @classmethod
    def of(cls, serial: int, at: float, event: Event) -> "LoggedEvent":
        """Without what not everybody may read, and without counts that only the records need."""
        if isinstance(event, IdleCounted):
            return cls(serial, at, IdleCounted({}, ()))
        return cls(serial, at, replace(event, definition=None) if isinstance(event, Received) else event)
