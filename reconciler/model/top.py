"""What `top` reports. These values, as JSON, are its output, so no field has a default. None is unknown."""

from reconciler.model.use_history import AttemptHistory
from reconciler.model.value import Value


class GpuUse(Value, frozen=True):
    index: int
    utilisation: float | None  # from 0 to 1
    memory_used: int | None  # bytes
    power: float | None  # watts
    temperature: float | None  # degrees Celsius


class ReplicaUse(Value, frozen=True):
    rank: int
    node: str
    gpus: tuple[GpuUse, ...]
    cpu: float | None  # cores
    memory: int | None  # bytes
    simulated: bool


class JobUse(Value, frozen=True):
    """A job's use now. A sum is unknown if any of its parts is."""

    job: str
    owner: str
    running: bool
    gpus: float  # booked
    measured_gpus: float  # those of them whose utilisation is known
    busy_gpus: float | None
    utilisation: float | None  # the mean over the GPUs of which it is known
    gpu_memory: int | None
    power: float | None
    temperature: float | None  # of the hottest
    cpu: float | None
    memory: int | None
    simulated: bool
    replicas: tuple[ReplicaUse, ...]
    history: AttemptHistory | None  # of its latest attempt, where it is the only job that was asked for


class Top(Value, frozen=True):
    at: float
    jobs: tuple[JobUse, ...]
