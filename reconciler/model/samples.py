"""What the machines really do, as sampled on them. None always means that it isn't known, and never zero.

Samples travel beside a node's report, not in it: they change all the time, and must not wake the control loop.
"""

from typing import TypeVar

from reconciler.model.value import Value

Number = TypeVar("Number", int, float)

SAMPLE_SECONDS = 10.0  # between two samples of a node
SAMPLE_LIFETIME = 3 * SAMPLE_SECONDS  # with no newer one by then, the node's use is unknown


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


def within(value: Number | None, most: int, least: int = 0) -> Number | None:
    return value if value is not None and least <= value <= most else None


def plausible_gpu(sample: GpuSample) -> GpuSample:
    """With each figure that no GPU could have made unknown."""
    return GpuSample(
        within(sample.utilisation, 1),
        within(sample.memory_used, 1 << 46),
        within(sample.power, 10_000),
        within(sample.temperature, 200, least=-100),
    )
