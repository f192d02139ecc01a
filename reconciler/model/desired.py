"""A cluster repo once loaded: checked, with inheritance, defaults and matrices resolved."""

import re
from typing import Literal

from reconciler.model.approval import Approval
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.hardware import Hardware
from reconciler.model.jobs import Job
from reconciler.model.label_types import LabelType
from reconciler.model.notifications import NotifyRule
from reconciler.model.policy import NO_POLICY, HealthCheck, Maintenance, Policy, Rollout
from reconciler.model.selectors import Selector
from reconciler.model.simulated_load import JobLoad
from reconciler.model.taints import Taint, Toleration
from reconciler.model.value import Value

BackendKind = Literal["local", "agents", "kubernetes"]
DEFAULT_GROUP = "default"


class PodSettings(Value, frozen=True):
    """What the administrator adds to jobs' Pods. None: not set here, so a pool has the Cluster's."""

    runtime_class: str | None = None  # empty: none; not set anywhere: the back end looks for NVIDIA's
    pull_secrets: tuple[str, ...] | None = None
    service_account: str | None = None
    extra_resources: dict[str, int] | None = None  # the most that one replica gets; huge pages in bytes


def huge_page_size(resource: str) -> int:
    """In bytes, or 0 if the resource is not one like `hugepages-2Mi`."""
    match = re.fullmatch("hugepages-([0-9]{1,4})([KMG])i", resource)
    return int(match[1]) << 10 * " KMG".index(match[2]) if match else 0


class FolderClaims(Value, frozen=True):
    """The volume claim that each replica gets for its working folder."""

    size: int  # bytes
    storage_class: str = ""  # empty: the cluster's default


class DcgmExporter(Value, frozen=True):
    """The Pods of NVIDIA's DCGM exporter, one on each node."""

    namespace: str
    selector: str  # of their labels, as kubectl takes it
    port: int


class KubernetesSettings(Value, frozen=True):
    resources: Literal["nvidia", "ack"] = "nvidia"  # whose names for GPUs the Pods ask by
    hook_image: str = ""  # empty: the back end's own choice
    pods: PodSettings | None = None
    folder_claims: FolderClaims | None = None  # None: working folders stay on the nodes
    dcgm_exporter: DcgmExporter | None = None  # None: the GPUs' use is unknown


class FairShare(Value, frozen=True):
    """How GPUs beyond the quotas are evened out."""

    max_work_lost: float = 3600.0  # GPU-seconds that a job beyond quota may throw away to start at once
    patience: float = 86400.0  # how long a project is below its fair share before it may throw away more
    half_life: float | None = None  # of past use; None: it is not remembered


class Cluster(Value, frozen=True):
    """The cluster's name and cluster-wide settings."""

    name: str
    backend: BackendKind | None = None
    labels: dict[str, str] = {}
    default_constraints: Selector = ()
    default_tolerations: tuple[Toleration, ...] = ()
    schedule_label: str = "gpu.schedule"
    placement_label: str = "gpu.placement"
    kubernetes: KubernetesSettings | None = None
    fair_share: FairShare = FairShare()
    time_zone: str = "UTC"


class Pool(Value, frozen=True):
    """Nodes that share labels, taints and a GPU policy."""

    name: str
    nodes: tuple[str, ...] = ()  # names or globs
    selector: Selector | None = None  # with neither, the pool is a template
    labels: dict[str, str] = {}  # inherited ones included
    label_origins: dict[str, str] = {}  # for each inherited label, the pool that sets it
    taints: tuple[Taint, ...] = ()
    policy: Policy = NO_POLICY
    quota_group: str = DEFAULT_GROUP
    maintenance: Maintenance | None = None
    rollout: Rollout = Rollout()
    pods: PodSettings | None = None
    health_checks: tuple[HealthCheck, ...] = ()  # by name


class NodeSettings(Value, frozen=True):
    """One node's exceptions to its pool, from a Node document."""

    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    disabled_gpus: tuple[int | str, ...] = ()  # indices or UUIDs
    state: Literal["active", "cordoned", "drained"] = "active"


class AllowedMount(Value, frozen=True):
    """A path on the nodes, or a claim, that a project's members may mount."""

    source: str = ""
    claim: str = ""
    read_only: bool = False


class Project(Value, frozen=True):
    """A team's quota and limits. Amounts are millionths of a GPU."""

    name: str
    parent: str = ""
    quota: dict[str, int] = {}  # by group; where a parent states none, its children's sum
    weight: int | None = None  # None: its quota in the group, or 1 where that is 0
    limit: int | None = None  # over all groups
    group_limits: dict[str, int] = {}
    min_runtime: float = 0.0  # where it states none, its parent's
    run_as: str = ""  # the Unix user of its jobs on agents
    members: tuple[str, ...] = ()  # the users who may `run` jobs in it, and look inside its jobs
    allowed_mounts: tuple[AllowedMount, ...] | None = None  # for its members; None: the back end's default
    max_priority: int | None = None  # the lowest of its own and its departments'
    notify: tuple[NotifyRule, ...] = ()  # for all its jobs
    idle_timeout: float | None = None  # where it states none, its parent's


class Reservation(Value, frozen=True):
    """GPUs that a project is guaranteed for a time, ahead of other projects' quotas."""

    name: str
    project: str
    gpus: int
    start: float
    end: float
    constraints: Selector = ()

    def overlaps(self, other: "Reservation") -> bool:
        return self.start < other.end and other.start < self.end


class SimulatedMachine(Value, frozen=True):
    """One simulated node, from a SimulatedNode document."""

    hardware: Hardware
    labels: dict[str, str] = {}
    load: tuple[JobLoad, ...] = ()  # with none, its use is unknown


class DesiredState(Value, frozen=True):
    """All that the repo asks for. The order of each dict means nothing."""

    cluster: Cluster
    content_hash: str  # of everything else here; comments, key order and file moves leave it alone
    label_types: dict[str, LabelType] = {}  # every declared and every detected key
    policies: dict[str, Policy] = {}
    pools: dict[str, Pool] = {}
    nodes: dict[str, NodeSettings] = {}
    projects: dict[str, Project] = {}
    jobs: dict[str, Job] = {}  # by id
    machines: dict[str, SimulatedMachine] = {}
    reservations: dict[str, Reservation] = {}


class Revision(Value, frozen=True):
    """Where a desired state was read from."""

    folder: str  # absolute
    commit: str = ""  # the commit that was read, or the folder's HEAD; empty outside git
    modified: bool = False  # the folder differs from that commit

    def describe(self) -> str:
        """As the subject of a verdict. A commit is not blamed for edits that it doesn't have."""
        if not self.commit:
            return "the latest change"
        return f"{'an uncommitted edit on top of ' * self.modified}commit {self.commit[:8]}"


class ProjectMark(Value, frozen=True):
    """How a project is drawn."""

    tag: str  # one or two characters, so that it isn't known by its colour alone
    colour: int


class HeldBack(Value, frozen=True):
    """A project that `serve` keeps at its last good jobs, while the rest of a revision applies."""

    project: str
    reason: str  # with the way out
    since: str = ""  # the commit that those jobs are from; empty outside git
    refused_jobs: tuple[str, ...] = ()  # those of its jobs that the guard counted, if that holds it back

    @property
    def notice(self) -> str:
        return f"the project {self.project} is held back at its last good jobs: {self.reason}"


class AppliedRevision(Value, frozen=True):
    """The desired state that passed the guards, and that the back end works toward."""

    desired: DesiredState
    revision: Revision
    at: float
    approval: Approval | None = None  # binds `serve` until the approved plan is done
    held_back: tuple[HeldBack, ...] = ()  # the projects whose jobs are from an earlier revision
    label_schemas: tuple[str, ...] = ()  # those documents as typed, to check the jobs from `run` against
    marks: dict[str, ProjectMark] = {}  # handed on from revision to revision, so that a project keeps its own

    def held_back_notice(self, project: str) -> str:
        """Empty unless the project is held back."""
        return next((each.notice for each in self.held_back if each.project == project), "")


class LastSeenRevision(Value, frozen=True):
    """The last revision that `serve` looked at, and its verdict."""

    revision: Revision
    at: float
    content_hash: str = ""  # empty where none of it loads
    refusal: str = ""  # empty where it was accepted
    diagnostics: tuple[Diagnostic, ...] = ()
    warnings: tuple[str, ...] = ()
