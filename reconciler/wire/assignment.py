"""What one node should be doing. An agent gets no commands: it makes its machine match this."""

from typing import Literal

from reconciler.model.jobs import Launch, Request
from reconciler.model.policy import NO_POLICY, HealthCheck, Policy
from reconciler.model.records import ResetOrder
from reconciler.model.taints import Taint
from reconciler.model.value import Value

VERSION = 1


class NodeConfig(Value, frozen=True):
    """The labels, taints and GPU policy that a node should have, and the reset that it should run."""

    serial: int  # of the node's record
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    policy: Policy = NO_POLICY  # decides how a replica is given its GPUs
    reset: ResetOrder | None = None
    faults_cleared: dict[str, int] = {}  # by a GPU's UUID; an agent clears it once, on passing that serial
    is_sending: bool = False  # a job's working folder has yet to leave it, so no maintenance may begin
    health_checks: tuple[HealthCheck, ...] = ()  # none during a reset


class Master(Value, frozen=True):
    """The address and port of a gang's rank 0, to which its other replicas connect."""

    address: str
    port: int = 0  # 0 in the order of rank 0, whose agent picks it


class StartSpec(Value, frozen=True):
    """Everything that an agent needs to start a replica."""

    launch: Launch
    master: Master
    job: str
    job_serial: int
    attempt: int  # its number within the job
    replicas: int
    request: Request
    gpus: tuple[int, ...] = ()
    instance: int | None = None
    run_as: str = ""
    commit: str = ""  # of `launch.source`; empty until rank 0 has resolved it
    secrets: dict[str, str] = {}  # by variable, the values that are set. Never write these to disk
    shares_user: bool = False  # another project has the same `run_as`

    def __rich_repr__(self) -> list[tuple[str, object]]:
        hidden = dict.fromkeys(self.secrets, "<secret>")
        return [
            (name, hidden if name == "secrets" else getattr(self, name)) for name in self.__struct_fields__
        ]

    def __repr__(self) -> str:
        return f"Start({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"


class FolderMove(Value, frozen=True):
    """Where a node fetches a job's working folder from. No replica starts until all of its gang have theirs."""

    sources: tuple[str, ...]  # nodes; more than one where replicas that were apart come together
    own_copy: Literal["merge", "delete", "set-aside"]  # it is current, is an older state, or may be neither
    run_as: str = ""
    upload: str = ""  # which the folder already has


class ReplicaOrder(Value, frozen=True):
    """One replica that a node should run, or stop."""

    serial: int  # of its attempt
    rank: int
    grace_period: float
    deadline: float | None = None  # the timeout on the server's clock, for an agent of release 0.1
    stop: bool = False
    start: StartSpec | None = None  # without it, what runs is kept and nothing is started
    timeout: float | None = None  # seconds from the start of its command
    job: str = ""  # with `job_serial`, it names the working folder
    job_serial: int = 0
    move: FolderMove | None = None
    gpus: tuple[int, ...] = ()  # whose use is sampled for it


class Assignment(Value, frozen=True):
    """One node's whole desired state: its configuration, and the replicas that it should have."""

    version: int
    store: str  # a node serves one store
    generation: int  # rises with every write to that store
    config: NodeConfig | None = None  # None: the node isn't ours, and is left as it is
    replicas: tuple[ReplicaOrder, ...] = ()  # leaving one out acknowledges its end
