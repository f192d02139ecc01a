"""What the machines really do, as sampled on them. None always means that it isn't known, and never zero.

Samples travel beside a node's report, not in it: they change all the time, and must not wake the control loop.
"""

from reconciler.model.value import Value


class GpuSample(Value, frozen=True):
    utilisation: float | None = None  # from 0 to 1
    memory_used: int | None = None  # bytes
    power: float | None = None  # watts
    temperature: float | None = None  # degrees Celsius


class ReplicaSample(Value, frozen=True):
    serial: int  # of its attempt
    rank: int
    gpus: tuple[GpuSample, ...] = ()  # in the order of its placement; of a shared GPU, only its own part
    cpu: float | None = None  # cores
    memory: int | None = None  # bytes


class NodeSample(Value, frozen=True):
    """The mean use over the `seconds` up to `at`, which is on the server's clock."""

    at: float
    seconds: float
    gpus: tuple[GpuSample, ...] = ()  # by index
    replicas: tuple[ReplicaSample, ...] = ()
    simulated: bool = False  # a declared load, not a measurement
