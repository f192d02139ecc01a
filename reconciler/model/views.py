"""What the read commands show. These values, as JSON, are their output, so no field has a default."""

from typing import Literal

from reconciler.model.desired import HeldBack, LastSeenRevision, Revision
from reconciler.model.jobs import Dependency
from reconciler.model.observed import Target
from reconciler.model.people import CallerRole
from reconciler.model.plan import Blocked, ComingWindow, ReservationView, Share, StartEstimate
from reconciler.model.records import Outcome, Placement
from reconciler.model.value import Value

JobState = Literal["pending", "running", "stopping", "succeeded", "failed", "suspended", "cancelled"]


class JobView(Value, frozen=True):
    job: str
    state: JobState
    attempt: int
    exit_code: int | None
    placements: tuple[Placement, ...]  # a finished job's last
    request: str
    reason: str  # why it waits or is stopping, or how it ended
    started_at: float | None
    ended_at: float | None
    ports: tuple[dict[str, int], ...]  # by rank
    hosts: tuple[str, ...]  # where each rank's ports are
    owner: str  # who submitted it; empty for a job of the repo
    after: tuple[Dependency, ...]
    next_run: float | None  # of a job with `cron`, between runs
    estimated_start: StartEstimate | None  # while it is pending
    estimate: str  # the same in words
    duration: float | None  # in seconds, of a finished job's last attempt
    failed_replica: int | None  # of a gang that has failed: the one that did first

    @property
    def failure(self) -> str:
        """A failed job's exit code, and the replica that it came from."""
        code = f"exit code {self.exit_code}" if self.state == "failed" and self.exit_code else ""
        if self.failed_replica is None:
            return code
        replica = f"replica {self.failed_replica} on {self.placements[self.failed_replica].node}"
        return f"{code} from {replica}" if code else f"{replica} failed"

    @property
    def addresses(self) -> list[tuple[str, str]]:
        """Each port's name, and its `HOST:PORT`."""
        return [
            (name, f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
            for host, own in zip(self.hosts, self.ports, strict=True)
            for name, port in own.items()
        ]


class CallerView(Value, frozen=True):
    name: str
    role: CallerRole
    projects: tuple[str, ...]  # whose `members` has the name
    cluster: str


class JobProgress(Value, frozen=True):
    """How far a job has got. Unlike a `JobView`, it is cheap enough to ask for again and again."""

    job: str
    state: JobState
    attempt: int  # its latest; 0 until it has started
    exit_code: int | None
    owner: str = ""
    next_run: float | None = None  # of a job with `cron`, between runs
    idle: str = ""  # while it is marked as idle, what that means for it
    failed_replica: int | None = None  # of a gang that has failed: the one that did first

    @property
    def has_finished(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")


class NodeView(Value, frozen=True):
    name: str
    pool: str | None
    ready: bool
    cordoned: bool
    schedule: str
    labels: dict[str, str]
    taints: tuple[str, ...]
    phase: str
    gpus: int
    gpus_used: float
    gpus_unusable: dict[int, str]  # by index, the cause
    jobs: tuple[str, ...]
    agent_version: str | None = None  # None: it has no agent, or that has not synced since the server started
    low_disk: str | None = None  # why it takes no new job, though it is ready
    enforces: tuple[str, ...] | None = None  # for jobs outside containers: each `Enforced`
    failed_checks: tuple[str, ...] = ()  # the names of the health checks that fail
    closed_by_checks: bool = False
    suspect: str | None = None  # how unrelated jobs keep failing on it


class PoolView(Value, frozen=True):
    name: str
    labels: tuple[str, ...]
    taints: tuple[str, ...]
    schedule: str
    gpu_policy: str | None
    quota_group: str
    nodes: int
    nodes_out_of_service: int
    gpus: int
    gpus_used: float
    other_schedules: dict[str, int] = {}  # how many nodes have each, and not yet the pool's

    def describe_schedule(self) -> str:
        """Like `default -> share`, or `3 default, 1 share` while the nodes change."""
        done = self.nodes - sum(self.other_schedules.values())
        if not self.other_schedules:
            return self.schedule
        if not done:
            return f"{', '.join(self.other_schedules)} -> {self.schedule}"
        counts = self.other_schedules | {self.schedule: done}
        return ", ".join(f"{count:,} {schedule}" for schedule, count in counts.items())


class StatusView(Value, frozen=True):
    target: Target
    applied: Revision | None
    applied_at: float | None
    pools: tuple[PoolView, ...]
    projects: tuple[Share, ...]
    jobs: dict[JobState, int]
    blocked: tuple[Blocked, ...]
    warnings: tuple[str, ...]
    follows: str | None  # the repo that a server follows
    attempted: LastSeenRevision | None
    trouble: str | None  # why the server can't fetch that repo, or can't act
    held_back: tuple[HeldBack, ...] = ()
    windows: tuple[ComingWindow, ...] = ()
    reservations: tuple[ReservationView, ...] = ()
    time_zone: str = "UTC"  # the Cluster's


class LabelValueView(Value, frozen=True):
    value: str
    nodes: tuple[str, ...]
    pools: tuple[str, ...]  # that set it


class LabelView(Value, frozen=True):
    key: str
    type: str | None  # None: it is neither ours, nor declared by a LabelSchema
    detected: bool
    values: tuple[LabelValueView, ...]
    users: tuple[str, ...]  # jobs by id, `pool NAME` for a pool's selector, and `jobDefaults`
    unused: bool


class EventView(Value, frozen=True):
    serial: int
    at: float
    type: str
    job: str | None
    node: str | None
    message: str


class LogPage(Value, frozen=True):
    attempt: int  # 0: the job is pending, and has never started
    data: bytes  # empty at the end
    next_offset: int
    may_grow: bool
    warning: str = ""  # a doubt about the output, which is no part of it


class RuledOut(Value, frozen=True):
    cause: str
    nodes: int  # that fail this, whatever else they fail


class Standing(Value, frozen=True):
    """A project or department in one quota group."""

    name: str
    group: str
    used: float  # what counts toward its quota
    quota: float
    fair_share: float
    limit: float | None
    past_use: float | None  # GPU-hours beyond quota, decayed; None without a half-life
    weight_factor: float  # the part of its weight that past use leaves it
    promised: float = 0.0  # the part of `used` that its jobs get once others have left
    stopping: float = 0.0  # still held by its stopping jobs, and no part of `used`

    @property
    def in_use(self) -> float:
        """What its processes hold, as on the map."""
        return round(self.used - self.promised + self.stopping, 6)


class CronRun(Value, frozen=True):
    """A finished run of a job with `cron`."""

    outcome: Outcome
    first_attempt: int
    attempt: int  # its last
    exit_code: int | None
    started_at: float
    ended_at: float


class JobExplanation(Value, frozen=True, tag_field="kind", tag="job"):
    job: JobView
    applied: bool  # False: this is what the repo's plan would do with it
    nodes: int
    ruled_out: tuple[RuledOut, ...]
    standings: tuple[Standing, ...]
    ahead: tuple[str, ...]
    suggestions: tuple[str, ...]  # the smallest change first
    events: tuple[EventView, ...]
    waits_for: str  # what it waits for, where the passing of time alone will start it
    waits_until: float | None
    held_back: str = ""  # that its project is held back, and why
    sizes: str = ""  # when it would start if it were smaller
    runs: tuple[CronRun, ...] = ()  # the newest last
    time_zone: str = "UTC"  # the Cluster's

    @property
    def estimate(self) -> str:
        """The job's, unless `waits_for` says as much."""
        start, until = self.job.estimated_start, self.waits_until
        return self.job.estimate if until is None or (start and (start.likely or until) < until) else ""


class LabelOrigin(Value, frozen=True):
    key: str
    value: str
    origin: str
    overrides: tuple[str, ...]


class GpuUse(Value, frozen=True):
    job: str
    share: float
    profile: str | None


class GpuView(Value, frozen=True):
    index: int
    uuid: str
    model: str
    memory: int
    unusable: str | None
    jobs: tuple[GpuUse, ...]


class CheckView(Value, frozen=True):
    name: str
    state: Literal["passes", "fails", "unknown"]
    detail: str  # how it fails, or why that is unknown
    output: str


class NodeExplanation(Value, frozen=True, tag_field="kind", tag="node"):
    node: NodeView
    reason: str  # what it waits for, or why it takes no jobs
    hook_output: str
    labels: tuple[LabelOrigin, ...]
    gpus: tuple[GpuView, ...]
    held_for: tuple[str, ...]
    events: tuple[EventView, ...]
    checks: tuple[CheckView, ...] = ()
    time_zone: str = "UTC"  # the Cluster's
