"""A node's report: its hardware, and the state of its replicas and its reset, as its back end observed them."""

from typing import Literal

from reconciler.model.hardware import Hardware
from reconciler.model.taints import Taint, Toleration
from reconciler.model.value import Value

ResetStage = Literal["reset", "maintenance", "setup", "verify"]
Enforced = Literal["gpus", "cpu", "memory", "projects"]
WorkingFolders = Literal["stay", "move", "shared"]
"""Whether a node's working folders stay on it, can move to and from its like, or are on storage that those share."""


class ReplicaStatus(Value, frozen=True):
    """Reported from the moment the node knows of the replica until its end is acknowledged.

    `refused`: it could not be started, for a cause that may pass. `vanished`: it is gone and left no exit
    status, as after a reboot. Any state but `running` means that none of its processes is left.
    """

    serial: int  # of its attempt
    rank: int
    state: Literal["running", "exited", "refused", "vanished"]
    exit_code: int | None = None  # 128 + N for signal N; None if it never started, or isn't known
    interrupted: bool = False  # we signalled it, or stopped it before it started
    timed_out: bool = False  # its supervisor stopped it at its deadline
    ended_at: float | None = None
    message: str = ""
    master_port: int = 0  # rank 0 picks it
    ports: dict[str, int] = {}
    commit: str = ""  # what its `source` resolved to
    fixed_deadline: float | None = None  # it is stopped then, even if its job's timeout is raised
    address: str = ""  # where its ports are, if not at its node
    starting: bool = False  # it counts as running, but its command has yet to begin, as during an image pull
    began_at: float | None = None  # when its command began, where that may be long after its attempt
    folder_arrived: bool = False  # its working folder has been moved here, and it waits for the word to start
    folder_stays: str | None = None  # why its working folder can't be moved; empty if it can; None: not known


class ResetStatus(Value, frozen=True):
    serial: int
    state: Literal["running", "done", "failed"]
    stage: ResetStage
    message: str = ""  # the cause of a failure, such as "the setup hook exited 3"
    output: str = ""  # the end of the failed hook's output


class CheckResult(Value, frozen=True):
    """How a health check's last run ended. It has no time, so that a report stays the same while a check passes."""

    name: str
    fingerprint: str  # of the check as it was run
    failure: str = ""  # like "exited 3"; empty: it passed. It never quotes the command
    output: str = ""  # the end of a failed run's


class ForeignProcess(Value, frozen=True):
    """A GPU process that isn't ours."""

    gpu: int
    pid: int  # 0 where it isn't known
    name: str


class Guest(Value, frozen=True):
    """Somebody else's Pod. It takes up resources, and has to leave before its node is reset."""

    name: str  # NAMESPACE/NAME
    gpus: tuple[int, ...] = ()
    cpu: int = 0
    memory: int = 0
    obstacle: str = ""  # why it hasn't left, though it was asked to
    owner: str = ""  # its controller, like `ReplicaSet shop/web-5d4f`, which its replacement will have too
    bare: bool = False  # it has no controller, so nothing would recreate it
    terminating: bool = False
    tolerations: tuple[Toleration, ...] = ()  # those that let it stay for good under a NoExecute taint


class NodeReport(Value, frozen=True):
    """The observed state of one node: all that the planner knows of the machine itself."""

    hardware: Hardware
    labels: dict[str, str] = {}  # given to the agent; detected labels follow from the hardware
    address: str = "127.0.0.1"  # where a gang's other replicas reach it
    ready: bool = True
    retired: bool = False  # a simulated machine that the repo no longer has; it leaves its pool
    serial: int = 0  # the NodeRecord.serial that it had acted on before it made this report
    carried_labels: dict[str, str] = {}  # the labels that we set, as they are found on the node now
    replicas: tuple[ReplicaStatus, ...] = ()
    foreign: tuple[ForeignProcess, ...] = ()
    reset: ResetStatus | None = None
    problem: str = ""  # why it isn't ready, where that is known
    silent_since: float | None = None  # when it was last heard; set by the back end once that is too long ago
    taints: tuple[Taint, ...] = ()  # other people's
    cordoned: bool = False  # by somebody else, who alone lifts that
    guests: tuple[Guest, ...] = ()
    reserved_cpu: int = 0  # taken for good, by the system and by work that no drain moves
    reserved_memory: int = 0
    max_replicas: int | None = None  # how many replicas of ours it takes at once; None: no limit
    agent_version: str | None = None  # None: it has no agent, or none has synced since the server started
    keeps_time: bool = False  # it stops its replicas at their timeouts itself, whatever any clock shows
    low_disk: str = ""  # why it takes no new job, though it is ready: its disk is nearly full
    enforces: tuple[str, ...] | None = None  # each `Enforced` outside containers; None: it doesn't say
    working_folders: WorkingFolders = "stay"
    checks: tuple[CheckResult, ...] | None = None  # those that have a result; None: it doesn't say

    @property
    def runs_no_checks(self) -> bool:
        """Its agent is from before health checks."""
        return self.agent_version is not None and self.checks is None

    @property
    def has_old_agent(self) -> bool:
        """One that would start a job without its uploaded or moved folder."""
        return self.agent_version is not None and self.working_folders == "stay"

    def own_labels(self) -> dict[str, str]:
        """What a pool's selector sees."""
        return self.hardware.detected_labels() | self.labels
