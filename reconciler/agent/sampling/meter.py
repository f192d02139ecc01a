"""What the sampler needs of a node's GPUs."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from reconciler.model.samples import GpuSample


class PlacedReplica(NamedTuple):
    serial: int  # of its attempt
    rank: int
    job: str
    gpus: tuple[int, ...]
    folder: Path  # of its run


class ReplicaProcesses(NamedTuple):
    pids: Collection[int]
    uses_mps: bool = False


class GpuUse(NamedTuple):
    cards: tuple[GpuSample, ...]
    by_replica: dict[PlacedReplica, tuple[GpuSample, ...]]


class GpuMeter(Protocol):
    is_simulated: bool

    def read(self, running: Collection[PlacedReplica]) -> None:
        """Notes what the GPUs have done since the last call."""

    def take(self, running: Mapping[PlacedReplica, ReplicaProcesses]) -> GpuUse:
        """The means of what has been read since the last call."""


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are known."""
    known = [each for each in values if each is not None]
    return round(sum(known) / len(known), 4) if known else None
