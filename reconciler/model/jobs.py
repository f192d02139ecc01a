"""A job as the repo wants it: what it asks of the scheduler, and what it runs."""

from math import inf
from typing import Literal

from msgspec.structs import replace

from reconciler.model.notifications import NotifyRule
from reconciler.model.policy import GpuMode
from reconciler.model.selectors import Selector
from reconciler.model.taints import Toleration
from reconciler.model.value import Value, digest

LONGEST_MATRIX_NAME = 128  # the longest that any job's name gets


class Request(Value, frozen=True, cache_hash=True):
    """What one replica needs."""

    gpus: int = 0  # distinct GPUs; 1 with a MIG profile
    gpu_memory: int = 0  # bytes of each GPU, or instead:
    gpu_memory_share: int = 0  # millionths of each GPU's memory
    gpu_compute: int = 0  # millionths of each GPU's compute
    mig_profile: str = ""
    cpu: int = 0  # thousandths of a core
    memory: int = 0  # bytes

    @property
    def mode(self) -> GpuMode:
        if self.mig_profile:
            return "mig"
        if self.gpu_compute:
            return "memory+compute"
        if self.gpu_memory or self.gpu_memory_share:
            return "memory"
        return "whole" if self.gpus else "none"


class Terms(Value, frozen=True, cache_hash=True):
    """Everything about a job that the scheduler reads, less the Cluster's job defaults."""

    request: Request
    replicas: int = 1
    same_label: str = ""
    constraints: Selector = ()
    tolerations: tuple[Toleration, ...] = ()
    priority: int = 0
    preemptible: bool = True
    timeout: float | None = None
    checkpoint_every: float | None = None  # it saves its work this often, and resumes from there


class Mount(Value, frozen=True):
    source: str  # on the node; empty with a claim
    target: str  # in the container
    read_only: bool = False
    claim: str = ""  # a PersistentVolumeClaim


class GitSource(Value, frozen=True):
    """A git repository to check out as a job's working folder."""

    repo: str
    ref: str = "HEAD"


class Launch(Value, frozen=True):
    """What a replica runs. It never reaches a snapshot, a plan or an event."""

    command: tuple[str, ...]  # a string in the repo is ("sh", "-c", string); empty: the image's own
    env: dict[str, str] = {}
    workdir: str = ""
    ports: tuple[str, ...] = ()
    image: str = ""
    mounts: tuple[Mount, ...] = ()
    source: GitSource | None = None
    secrets: dict[str, str] = {}  # by variable, the name of one of its project's secrets
    listed_script: bool = False  # its ("sh", "-c", string) was typed as a list, and has a `$(` to fill in
    upload: str = ""  # the digest of the folder that `run` sent, with which its working folder begins

    @property
    def has_outside_storage(self) -> bool:
        """Whether it names a place to write other than its own folder, which stays on its node."""
        if self.image:
            return any(not mount.read_only for mount in self.mounts)
        return self.workdir.startswith("/")

    def redacted(self) -> "Launch":
        """A copy that is safe to share. It keeps only whether there is outside storage, and an upload."""
        return Launch((), workdir="/" if self.has_outside_storage else "", upload=self.upload and "-")


class Dependency(Value, frozen=True):
    """A job, or a whole matrix, that another job waits for: its *parent*."""

    job: str  # an id
    when: Literal["succeeded", "ended"] = "succeeded"

    def __str__(self) -> str:
        return self.job if self.when == "succeeded" else f"{self.job} (when ended)"


class Job(Value, frozen=True):
    """One job, fully resolved. A Job document with a matrix gives many."""

    project: str
    name: str
    terms: Terms
    launch: Launch
    run_hash: str
    restart: Literal["never", "on-failure", "always"] = "never"
    max_retries: int = 3
    grace_period: float = 30.0
    suspend: bool = False
    matrix: str = ""  # the id of the Job document it was expanded from
    max_parallel: int | None = None  # among the jobs of that matrix
    uid: str = ""  # tells it from other jobs that had its name; no part of the run hash
    owner: str = ""  # who submitted it with `run`; empty for a job of the repo
    notify: tuple[NotifyRule, ...] = ()  # besides its project's
    after: tuple[Dependency, ...] = ()
    cron: str = ""  # in the Cluster's time zone

    @property
    def id(self) -> str:
        return f"{self.project}/{self.name}"

    def latest_end(self, start: float) -> float:
        """Of an attempt that starts then."""
        return inf if self.terms.timeout is None else start + self.terms.timeout + self.grace_period


def run_hash(launch: Launch, request: Request, replicas: int, run: int) -> str:
    """Changes exactly when a finished job should run again. It is stored: no release may alter it."""
    hashed = replace(launch, listed_script=False) if launch.listed_script else launch
    return digest((hashed, request, replicas, run))


def project_of(job_id: str) -> str:
    return job_id.partition("/")[0]
