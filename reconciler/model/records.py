"""The records: what the planner remembers of jobs and nodes between steps. Only `planning.apply_event` changes them.

Events are numbered, and an event's number is its *serial*. An attempt, a claim or a reset is identified by the
serial at which it was made. An *epoch* is a stretch with no news from outside, such as a commit or a job's exit.
"""

from collections.abc import Sequence
from itertools import compress
from math import log
from operator import is_not
from typing import Any, Literal, get_args, get_origin

import msgspec

from reconciler.model.desired import DEFAULT_GROUP
from reconciler.model.jobs import Job, Request
from reconciler.model.names import first_few
from reconciler.model.node_reports import CheckResult, ResetStatus
from reconciler.model.policy import NO_POLICY, Maintenance, Policy, Rollout
from reconciler.model.taints import Taint
from reconciler.model.value import Value

StopReason = Literal[
    "removed",
    "changed",
    "suspended",
    "timeout",
    "drain",
    "taint",
    "lost",
    "reclaim",
    "priority",
    "failed",
    "cancelled",
    "folder",
    "idle",
]
Outcome = Literal["succeeded", "failed", "cancelled"]
Phase = Literal["steady", "draining", "drained", "resetting", "failed"]


class Placement(Value, frozen=True):
    """Where one replica runs."""

    node: str
    gpus: tuple[int, ...]
    instance: int | None = None  # under MIG, a position in the policy's profiles


def where(placements: Sequence[Placement]) -> str:
    """`gpu-0[0,1]` for each replica."""
    return first_few(
        [each.node + (f"[{','.join(map(str, each.gpus))}]" if each.gpus else "") for each in placements]
    )


class JobAttempt(Value, frozen=True):
    """One run of a job, from the decision to start it until its last replica is confirmed gone."""

    serial: int
    started_at: float
    epoch: int
    run_hash: str
    request: Request
    placements: tuple[Placement, ...]  # by rank
    grace_period: float
    stop: StopReason | None = None
    stopped_at: float = 0.0  # or when it was stranded
    constraints: tuple[str, ...] = ()  # the job's own, as last seen; tells an edit from a change of labels
    was_held: bool = False  # resources had been held for it
    yields_to: tuple[str, ...] = ()  # the jobs whose held resources it has borrowed
    stranded: bool = (
        False  # its node is lost, so its job queues; it isn't stopped until the job has other room
    )
    folder_from: tuple[
        str, ...
    ] = ()  # by rank, the node to fetch the working folder from; empty once it has moved
    idle_for: float = 0.0  # the `idleTimeout` that its GPUs have been idle for, while it is marked


class Claim(Value, frozen=True):
    """Resources promised to a job, which starts on them as soon as they are really free."""

    serial: int
    placements: tuple[Placement, ...]
    since: float
    displacing: bool = False  # jobs were stopped for it
    was_held: bool = False
    yields_to: tuple[str, ...] = ()


class Hold(Value, frozen=True):
    """Nodes on which resources are kept for a waiting job as other jobs end."""

    serial: int
    group: str
    nodes: tuple[str, ...]  # one for each replica
    since: float = 0.0


class Probation(Value, frozen=True):
    """A job that was refused, or failed at once, is likely to again. For a while it displaces no job."""

    failures: int  # in a row
    until: float | None  # None once that time has passed
    fingerprint: str  # of what an edit or a newly set secret changes


class CronRecord(Value, frozen=True):
    """Where a job with `cron` is in its schedule."""

    schedule: str  # the expression and the time zone that `next_run` follows from
    since: float
    next_run: float | None  # None while a run is queued or under way


class JobRecord(Value, frozen=True):
    """What is remembered of a job: its attempt, claim or hold, and how its last attempt ended."""

    serial: int  # names its logs and its working folder
    run_hash: str
    first_seen: int  # an epoch, so the jobs of one commit are equals
    attempts: int = 0
    retries: int = 0  # failures since its run hash changed; for a service, quick exits in a row
    refusals: int = 0  # attempts in a row that were refused or vanished
    not_before: float | None = None
    displaced_in: int = 0  # an epoch
    outcome: Outcome | None = None  # a cancelled job has it while its attempt still stops
    exit_code: int | None = None
    message: str = ""  # how its last attempt ended, where the exit code doesn't say
    ended_at: float | None = None
    last_placements: tuple[Placement, ...] = ()
    attempt: JobAttempt | None = None
    claim: Claim | None = None
    hold: Hold | None = None
    commit: str = ""  # its `source` is pinned to this for as long as the run hash lasts
    folder_on: tuple[str, ...] = ()  # by rank, the nodes that have its working folder
    longest_run: float = 0.0  # of its attempts there since it last finished; says whether it has a checkpoint
    folder_stays: str = ""  # why its working folder can't be moved
    old_copies: dict[
        str, int
    ] = {}  # the nodes that its present folder came from, each with that move's serial
    probation: Probation | None = None
    refused_by: tuple[str, ...] = ()  # nodes, since its last good run
    earlier_hashes: tuple[str, ...] = ()  # its last few; a revert to one of them is still this job
    uid: str = ""
    dropped_uid: str = ""  # one that was taken out of its file; putting it back changes nothing
    before_edit: "JobRecord | None" = None  # as it had finished, until the edited job starts; for a revert
    ran_for: float | None = None  # the attempt with which it last finished; estimates go by it
    cron: CronRecord | None = None
    parents_met: tuple[str, ...] = ()  # remembered, since a parent that has finished may be removed
    awaits_parents: bool = False
    is_past_parents: bool = False  # this run has begun, so what becomes of its parents no longer matters
    last_started_at: float | None = None  # of the last attempt that has ended, as are the next two
    last_duration: float | None = None
    failed_rank: int | None = None
    stopped_idle: bool = False  # so it asks for nothing until a `retry`, an edit or its next `cron` time

    @property
    def next_run(self) -> float | None:
        return self.cron.next_run if self.cron else None

    @property
    def is_running(self) -> bool:
        """It has an attempt that hasn't been told to stop."""
        return self.attempt is not None and not self.attempt.stop

    @property
    def is_deferred(self) -> bool:
        """It waits for its parents or its next time, and asks for nothing until then."""
        return self.awaits_parents or (self.cron is not None and self.cron.next_run is not None)

    @property
    def is_over(self) -> bool:
        """It has finished, and nothing but an edit or a `retry` runs it again."""
        return self.outcome is not None and self.attempt is None and self.cron is None


class RemovedJob(Value, frozen=True):
    """A job that has run and then left the repo. If it comes back in time, it goes on from this record."""

    job: str
    at: float
    record: JobRecord  # with no attempt, claim or hold


class Submission(Value, frozen=True):
    """A job that came from `run`, not from the repo. It is kept here until it expires."""

    job: Job
    at: float


class Undo(Value, frozen=True):
    """A policy whose set-up a reset has to undo."""

    policy: Policy
    must_succeed: bool = True


class ResetOrder(Value, frozen=True):
    """The work on a drained node: undo each policy, run the maintenance, set up the target and verify it."""

    serial: int
    undo: tuple[Undo, ...]
    target: Policy
    maintenance: Maintenance | None = None


class NodeRecord(Value, frozen=True):
    """What is remembered of a node: its pool, labels and policy, and how far its transition has got."""

    serial: int = 0  # of the last change that the node has to act on
    pool: str = ""  # empty before its first relabel, and after its last
    group: str = DEFAULT_GROUP
    rollout: Rollout = Rollout()  # kept for the day that its pool is deleted
    policy: Policy = NO_POLICY  # the last one that was set up in full
    dirty: tuple[Policy, ...] | None = None  # policies that may be half set up; None: the node is clean
    maintenance_id: str = ""
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    drifted: bool = False  # its last relabel put back a policy label
    cordoned: bool = False
    phase: Phase = "steady"
    since: float = 0.0  # when the phase began
    order: ResetOrder | None = None  # while resetting, and after a failure
    failure: ResetStatus | None = None  # also while it is tried again
    failures: int = 0  # resets in a row
    lost: bool = False  # from `lostAfter` until it is back, with no old copy of a job left
    cut_off_at: float = 0.0  # when it was last found silent together with most other nodes
    evicting: tuple[str, ...] = ()  # other people's Pods that the back end asks to leave
    faults_cleared: dict[str, int] = {}  # by a GPU's UUID, the serial of its last `clear-fault`
    failed_checks: tuple[CheckResult, ...] = ()  # each as it first failed
    closed_by_checks: bool = False  # it takes no new jobs; a failing node beyond its pool's budget stays open

    @property
    def is_retrying(self) -> bool:
        return self.failure is not None and self.phase in ("draining", "drained", "resetting")


class PastUse(Value, frozen=True):
    """A project's past use of GPUs beyond its quota, which decays with a half-life."""

    at: float
    until_then: float  # GPU-seconds, decayed
    gpus: float  # in use since then

    def gpu_seconds(self, now: float, half_life: float) -> float:
        kept: float = 0.5 ** (max(now - self.at, 0) / half_life)
        return self.until_then * kept + self.gpus * (1 - kept) * half_life / log(2)


class ShareHistory(Value, frozen=True):
    """What fair share remembers, by `GROUP/PROJECT`, or `GROUP/PROJECT/own` for a department's own jobs."""

    below_since: dict[str, float] = {}  # the projects that use less than their fair share
    borrowed: dict[str, PastUse] = {}
    weight_factors: dict[str, float] = {}  # those that past use has made less than 1
    weighed_at: float = 0.0
    settings_hash: str = ""  # of the Projects and the fair-share settings
    edited_in: int = 0  # the epoch in which that changed


class IdleCount(Value, frozen=True):
    """For how long an attempt's GPUs had been measured as idle, at the time `until`."""

    seconds: int
    until: float


class Counters(Value, frozen=True):
    """The part of the records that belongs to no one job or node."""

    serial: int = 0  # of the last event
    epoch: int = 0  # rises when the repo changes, a job ends by itself or a back-off ends
    content_hash: str = ""
    jobs_since_mix: int = 0
    mix: tuple[tuple[Request, int], ...] = ()  # the commonest requests, counted; packing leaves room for them
    operator_cordons: tuple[str, ...] = ()  # not in the nodes' records: one in no pool has none
    shares: ShareHistory = ShareHistory()
    oldest_removal: float | None = None  # no entry of `removed_jobs` is older
    reservations: tuple[str, ...] = ()  # those in force
    idle_counts: dict[int, IdleCount] = {}  # by the attempt's serial; a new server counts on from these


def owner_key(project: str, owner: str, group: str, has_gpus: bool) -> str:
    """Owners take turns in each quota group, and apart for the jobs that have no GPU."""
    return f"{group}/{project}/{'gpu' if has_gpus else 'cpu'}/{owner}"


class Records(msgspec.Struct, rename="camel"):
    """All that the planner remembers. Each dict here is a *table*: the stores find them through `TABLES`."""

    counters: Counters = Counters()
    jobs: dict[str, JobRecord] = {}
    nodes: dict[str, NodeRecord] = {}
    last_starts: dict[str, int] = {}  # by project, the serial of its latest attempt
    owner_starts: dict[str, int] = {}  # the same by `owner_key`; empty until a submitted job has started
    removed_jobs: dict[str, RemovedJob] = {}  # by `job_identity.removal_key`
    submissions: dict[str, Submission] = {}  # by the job's id

    def copy(self) -> "Records":
        return Records(self.counters, **{table: dict(getattr(self, table)) for table in TABLES})

    def changes_since(self, before: "Records") -> dict[str, dict[str, Any]]:
        """By table, the entries that were set since this was copied from `before`, and None for those removed."""
        return {table: _changes(getattr(before, table), getattr(self, table)) for table in TABLES}


TABLES: dict[str, Any] = {
    field.name: get_args(field.type)[1]
    for field in msgspec.structs.fields(Records)
    if get_origin(field.type) is dict
}
"""The name of each table of the records, and the type of its entries."""


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    # Entries are immutable, so identity shows a change. This runs at every commit: keep its loops in C.
    changed = dict(compress(after.items(), map(is_not, after.values(), map(before.get, after))))
    kept = len(after) - sum(key not in before for key in changed)
    return changed if kept == len(before) else changed | dict.fromkeys(before.keys() - after.keys())
