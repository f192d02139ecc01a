"""What a hold takes of a node for one replica."""

from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model.jobs import Request
from reconciler.scheduling.rooms import Kind, Parts, Room, Slots, Take


class Portion(NamedTuple):
    lack: float  # how far it is from fitting
    whole: Take  # all that the replica will take
    free: Take  # the part of that which is free


class Portions:
    """Each board has its own, as a cache that outlived it would keep its kinds alive, with all of their caches."""

    def __init__(self) -> None:
        self._of_gpus = lru_cache(5_000)(_of_gpus)
        self.of = lru_cache(20_000)(self._of)

    def _of(self, kind: Kind, room: Room, lasting: Room, request: Request) -> Portion | None:
        """`lasting`: the node's room once every job that can end has ended."""
        if request.cpu > max(lasting.cpu, 0) or request.memory > max(lasting.memory, 0):
            return None
        if (
            gpus := self._of_gpus(kind, room.slots, lasting.slots, replace(request, cpu=0, memory=0))
        ) is None:
            return None
        lack, whole, free = gpus
        cpu, memory = _up_to(request.cpu, room.cpu), _up_to(request.memory, room.memory)
        lack += (request.cpu - cpu) / max(request.cpu, 1) + (request.memory - memory) / max(request.memory, 1)
        return Portion(round(lack, 9), Take(request.cpu, request.memory, whole), Take(cpu, memory, free))


def _of_gpus(kind: Kind, room: Slots, lasting: Slots, request: Request) -> tuple[float, Parts, Parts] | None:
    options = []
    for at, (memory, compute) in kind.needs(request).items():
        if memory <= lasting[at][0] and compute <= lasting[at][1]:
            free = _up_to(memory, room[at][0]), _up_to(compute, room[at][1])
            options.append((1 - sum(free) / (memory + compute), (at, memory, compute), (at, *free)))
    if len(options) < request.gpus:
        return None
    options = sorted(options)[: request.gpus]
    lack = sum(option[0] for option in options) / max(request.gpus, 1)
    return lack, tuple(option[1] for option in options), tuple(option[2] for option in options)


def _up_to(need: int, free: int) -> int:
    return max(min(need, free), 0)
