"""Scores a placement by how much GPU it strands for the jobs that are likely to come next.

A free GPU is stranded for a request when the request doesn't fit it, or when the node's remaining CPU or
memory can't feed it. The likely requests are those seen so far; the planner is never told the future.
"""

from collections import Counter
from collections.abc import Iterable
from math import inf

from reconciler.model.jobs import Request
from reconciler.scheduling.rooms import Kind, Room, Take

Mix = tuple[tuple[Request, int], ...]
Cost = tuple[float, int, int, int, int, int]

MIX_SIZE = 48
_CACHE_SIZE = 200_000


def count_mix(requests: Iterable[Request]) -> Mix:
    counts = Counter(request for request in requests if request.gpus)
    return tuple(sorted(counts.items(), key=lambda each: (-each[1], repr(each[0])))[:MIX_SIZE])


class Packer:
    def __init__(self, mix: Mix) -> None:
        self.mix = mix
        self._outlooks: dict[Kind, _Outlook] = {}

    def cost(self, kind: Kind, before: Room, take: Take, after: Room) -> Cost:
        """Lowest is best. Where as much is stranded, faster links win, and then the tighter fit."""
        outlook = self._outlooks.get(kind) or self._outlooks.setdefault(kind, _Outlook(kind, self.mix))
        slowest, total = kind.link_quality(take)
        stranded, free = outlook.of(after)
        return round(stranded - outlook.of(before)[0], 9), -slowest, -total, free, after.cpu, after.memory


class _Outlook:
    """The mix as it looks from one kind of node."""

    def __init__(self, kind: Kind, mix: Mix) -> None:
        self._kind = kind
        fitting = [(request, count) for request, count in mix if kind.fit(kind.capacity, request)]
        total = sum(count for _, count in fitting)
        self._requests = [request for request, _ in fitting]
        self._appetites = [
            (count / total, kind.charges(request)[0] / kind.unit, request.cpu, request.memory)
            for request, count in fitting
        ]
        self._usable: dict[tuple[tuple[int, int], ...], tuple[int, list[float]]] = {}
        self._known: dict[Room, tuple[float, int]] = {}

    def of(self, room: Room) -> tuple[float, int]:
        """The GPUs expected to be stranded, and the free amount."""
        if (known := self._known.get(room)) is None:
            if len(self._known) > _CACHE_SIZE:
                self._known.clear()
                self._usable.clear()
            known = self._known[room] = self._reckon(room)
        return known

    def _reckon(self, room: Room) -> tuple[float, int]:
        slots = tuple(sorted(room.slots)) if self._kind.slots_alike else room.slots
        if slots not in self._usable:
            free = self._kind.free_gpus(room)
            self._usable[slots] = free, [self._usable_by(request, slots) for request in self._requests]
        free, usable = self._usable[slots]
        cpu, memory = room.cpu, room.memory
        expected = 0.0
        for gpus, (weight, charge, needs_cpu, needs_memory) in zip(usable, self._appetites, strict=True):
            if gpus and needs_cpu <= cpu and needs_memory <= memory:
                fed = min(
                    cpu / needs_cpu if needs_cpu else inf, memory / needs_memory if needs_memory else inf
                )
                expected += weight * min(gpus, fed * charge)
        return (free / self._kind.unit - expected if usable else 0.0), free

    def _usable_by(self, request: Request, slots: tuple[tuple[int, int], ...]) -> float:
        kind = self._kind
        fitting = [
            min(slots[at]) * kind.slots[at].worth
            for at, (memory, compute) in kind.needs(request).items()
            if memory <= slots[at][0] and compute <= slots[at][1]
        ]
        return sum(fitting) / kind.unit**2 if len(fitting) >= request.gpus else 0.0
