"""The results of `history` and `simulate`. A Simulation, as JSON, is the output of `simulate -o json`.

Times are seconds from the start of the workload.
"""

from typing import Literal, NamedTuple

from reconciler.model.records import Placement
from reconciler.model.value import Value
from reconciler.model.workload import Arrival

PlayedState = Literal["pending", "running", "succeeded", "failed", "suspended", "dropped"]


class PlayedJob(Value, frozen=True):
    job: str
    state: PlayedState  # at the end of the run
    arrival: float
    start: float | None  # its first
    end: float | None  # when it ended for good
    attempts: int
    displaced: int
    gpu_hours: float
    lost_gpu_hours: float  # the part that displacement threw away
    placements: tuple[Placement, ...]  # its last
    reason: str = ""  # why it is still pending
    owner: str = ""


class PlayedProject(Value, frozen=True):
    """A wait lasts from arrival to first start, so jobs that never started have none."""

    name: str
    jobs: int
    started: int
    succeeded: int
    failed: int
    dropped: int
    pending: int
    mean_wait: float | None
    p95_wait: float | None
    max_wait: float | None
    displaced: int
    gpu_hours: float
    lost_gpu_hours: float


class Simulation(Value, frozen=True):
    jobs: tuple[PlayedJob, ...]  # in the workload's order
    projects: tuple[PlayedProject, ...]
    gpu_allocation: float  # the share of `gpus` that is allocated once the last arrival has been planned
    mean_gpu_allocation: float  # the same, averaged over time
    gpus: float  # in service
    end: float
    warnings: tuple[str, ...]


class RecordedWorkload(NamedTuple):
    arrivals: list[Arrival]  # the first is at 0
    withdrawn: int  # runs left out because they were given up before they started, so have no known length
    orphaned: dict[str, int]  # runs left out because their project is gone, by project
