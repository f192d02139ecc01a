"""The results of `history` and `simulate`. A Simulation, as JSON, is the output of `simulate -o json`.

Times are seconds from the start of the workload.
"""

from typing import Literal

from reconciler.model.records import Placement
from reconciler.model.value import Value
from reconciler.model.workload import Arrival

PlayedState = Literal["pending", "running", "succeeded", "failed", "suspended", "dropped"]


class PlayedJob(Value, frozen=True):
    """A job, or one run of a job with `cron`, which arrives when it is due."""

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
    run: int = 0  # from 1, with `cron`
    eligible: float | None = None  # when its parents let it queue, if that was after its arrival


class PlayedProject(Value, frozen=True):
    """A wait lasts from joining the queue to the first start, so jobs that never started have none."""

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
    start: float | None = (
        None  # in seconds since 1970; only where a schedule, window or reservation goes by it
    )
    time_zone: str = "UTC"


class Comparison(Value, frozen=True):
    """One workload under two revisions. As JSON, it is the output of `simulate --base -o json`."""

    base: str  # the commit
    before: Simulation
    after: Simulation
    warnings: tuple[str, ...]


class RecordedWorkload(Value, frozen=True):
    arrivals: list[Arrival]  # the first is at 0
    withdrawn: int  # runs left out because they were given up before they started, so have no known length
    orphaned: dict[str, int]  # runs left out because their project is gone, by project
    awaiting_parents: int = 0  # runs left out because they have yet to join the queue
