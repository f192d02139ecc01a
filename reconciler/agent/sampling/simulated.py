"""Plays a SimulatedNode's declared load on its GPUs."""

from collections.abc import Collection, Mapping, Sequence

from reconciler.agent.sampling.meter import GpuUse, PlacedReplica, ReplicaProcesses
from reconciler.model.hardware import Hardware
from reconciler.model.samples import GpuSample
from reconciler.model.simulated_load import JobLoad, load_of

_WATTS, _DEGREES = (60, 300), (30, 75)  # of an idle GPU, and of a busy one


class SimulatedMeter:
    """A job that no entry matches has an unknown use, and so has its GPU."""

    is_simulated = True

    def __init__(self, hardware: Hardware, load: Sequence[JobLoad]) -> None:
        self._gpus = hardware.gpus
        self._load = load

    def read(self, running: Collection[PlacedReplica]) -> None: ...

    def take(self, running: Mapping[PlacedReplica, ReplicaProcesses]) -> GpuUse:
        loads = {replica: load_of(self._load, replica.job) for replica in running}
        cards, parts = [], {}
        for index, gpu in enumerate(self._gpus):
            users = {replica: load for replica, load in loads.items() if index in replica.gpus}
            times = _fitted([load.utilisation if load else None for load in users.values()], 1)
            sizes = _fitted([load.gpu_memory if load else None for load in users.values()], gpu.memory)
            cards.append(card := _card(_total(times), _total(sizes)))
            for replica, time, size in zip(users, times, sizes, strict=True):
                parts[replica, index] = card if len(users) == 1 else GpuSample(time, _whole(size))
        by_replica = {
            each: tuple(parts.get((each, index), GpuSample()) for index in each.gpus) for each in running
        }
        return GpuUse(tuple(cards), by_replica)


def _fitted(amounts: Sequence[float | None], limit: float) -> list[float | None]:
    """Scaled down where together they are more than the GPU has."""
    total = sum(filter(None, amounts))
    scale = limit / total if 0 < limit < total else 1
    return [each and round(each * scale, 4) for each in amounts]


def _total(amounts: Sequence[float | None]) -> float | None:
    return None if None in amounts else sum(filter(None, amounts))


def _whole(size: float | None) -> int | None:
    return None if size is None else round(size)


def _card(utilisation: float | None, memory: float | None) -> GpuSample:
    if utilisation is None:
        return GpuSample(memory_used=_whole(memory))
    level = min(round(float(utilisation), 4), 1.0)
    power, temperature = (round(idle + (busy - idle) * level, 1) for idle, busy in (_WATTS, _DEGREES))
    return GpuSample(level, _whole(memory), power, temperature)
