"""What is kept of the sampled use: running totals of busy GPU-time, and each attempt's use over time."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from reconciler.model.value import Value

MOST_POINTS = 100
_SHORTEST_STEP = 10.0


class Account(NamedTuple):
    """Whose GPU-time it is."""

    project: str
    owner: str
    group: str
    simulated: bool


class GpuTime(NamedTuple):
    """In GPU-seconds."""

    measured: float  # booked, and with a known utilisation
    busy: float


class UsePoint(Value, frozen=True):
    """An attempt's mean use from `start` to `end`. None is unknown, and so is any time between two points."""

    start: float
    end: float
    seconds: float  # for which there were samples
    utilisation: float | None  # this and the next three are the mean over its GPUs
    gpu_memory: float | None
    power: float | None
    temperature: float | None
    cpu: float | None  # this and the next are the mean over its replicas
    memory: float | None


FIGURES = UsePoint.__struct_fields__[3:]


class AttemptHistory(Value, frozen=True):
    attempt: int
    simulated: bool
    points: tuple[UsePoint, ...]  # oldest first


def step_for(length: float) -> float:
    """The time that one point of so long a history stands for. It doubles as the history grows."""
    step = _SHORTEST_STEP
    while length >= step * MOST_POINTS:
        step *= 2
    return step


def merged(points: Sequence[UsePoint]) -> UsePoint:
    """Each figure is the mean over the time for which it is known."""
    seconds = sum(each.seconds for each in points)
    return UsePoint(points[0].start, points[-1].end, seconds, *(_mean(points, name) for name in FIGURES))


def in_slots(points: Sequence[UsePoint], count: int) -> list[UsePoint | None]:
    """The points that overlap each of so many equal parts of their time, merged."""
    first, width = points[0].start, (points[-1].end - points[0].start) / count
    edges = (first + width * at for at in range(count + 1))
    within = ([x for x in points if x.start < end and x.end > start] for start, end in pairwise(edges))
    return [merged(each) if each else None for each in within]


def _mean(points: Sequence[UsePoint], name: str) -> float | None:
    total = seconds = 0.0
    for point in points:
        if (value := getattr(point, name)) is not None:
            total += value * point.seconds
            seconds += point.seconds
    return total / seconds if seconds else None
