"""The free room on one node, and what a replica takes from it.

GPU amounts are whole multiples of 1/unit of a GPU. The unit is chosen so that every request, on every GPU
in the cluster, is such a multiple: the arithmetic is exact, and as fast as integers.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import inf, lcm
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from reconciler.model import mig
from reconciler.model.hardware import Hardware
from reconciler.model.jobs import Request
from reconciler.model.policy import MODE_TAKEN, Policy
from reconciler.model.records import Placement
from reconciler.model.value import MILLION
from reconciler.scheduling.topology import best_linked, link_quality, link_table

_CACHE_SIZE = 100_000
_ROOMS_REMEMBERED = 1 << 14
_GpuPart = tuple[int, int, int, int, str]  # of a request: all but its CPU and memory
_gpu_part = attrgetter("gpus", "gpu_memory", "gpu_memory_share", "gpu_compute", "mig_profile")
_model_and_memory = attrgetter("model", "memory")
_mig_traits = attrgetter("model", "memory", "mig", "mig_profiles")


def unit_for(policies: Iterable[Policy], machines: Iterable[Hardware]) -> int:
    """No finer than these policies can divide a GPU, as large integers are slower."""
    modes = {MODE_TAKEN[each.schedule] for each in policies}
    slices = range(1, mig.MOST_SLICES + 1) if "mig" in modes else ()
    parts: set[int] = set()
    for machine in machines if modes & {"memory", "memory+compute"} else ():
        parts.update([gpu.memory for gpu in machine.gpus], [machine.gpu_parts])
    return lcm(MILLION, *slices, *parts - {0})


Slots = tuple[tuple[int, int], ...]
"""The free memory and compute of each slot."""

Parts = tuple[tuple[int, int, int], ...]
"""A slot, and so much of its memory and compute."""


class Allocation(Struct, frozen=True, cache_hash=True):
    cpu: int
    memory: int
    slots: Parts
    charge: int = 0
    replicas: int = 1  # 0 where it is only a part of what a replica takes


class FreeResources(Struct, frozen=True, cache_hash=True, order=True):
    """A slot is a GPU, or under MIG an instance. Amounts go below zero where a node has shrunk."""

    cpu: int
    memory: int
    slots: Slots
    replicas: float = inf  # how many more the node takes; Kubernetes limits a node's Pods

    def less(self, allocation: Allocation) -> "FreeResources":
        return _changed(self, allocation, -1)

    def plus(self, allocation: Allocation) -> "FreeResources":
        return _changed(self, allocation, 1)

    def holds(self, allocation: Allocation) -> bool:
        if (allocation.cpu and allocation.cpu > self.cpu) or (
            allocation.memory and allocation.memory > self.memory
        ):
            return False
        for slot, memory, compute in allocation.slots:
            if memory > self.slots[slot][0] or compute > self.slots[slot][1]:
                return False
        return allocation.replicas <= self.replicas


@lru_cache(_ROOMS_REMEMBERED)
def _shared(room: FreeResources) -> FreeResources:
    """A cluster has few distinct rooms. As one object each, they are looked up without being compared."""
    return room


@lru_cache(2 * _ROOMS_REMEMBERED)
def _changed(room: FreeResources, allocation: Allocation, sign: int) -> FreeResources:
    slots = _changed_slots(room.slots, allocation.slots, sign)
    cpu, memory = room.cpu + sign * allocation.cpu, room.memory + sign * allocation.memory
    return _shared(FreeResources(cpu, memory, slots, room.replicas + sign * allocation.replicas))


@lru_cache(2 * _ROOMS_REMEMBERED)
def _changed_slots(before: Slots, parts: Parts, sign: int) -> Slots:
    """Where every job has its own CPU and memory, no two rooms are alike, but their slots still are."""
    slots = list(before)
    for slot, memory, compute in parts:
        slots[slot] = (slots[slot][0] + sign * memory, slots[slot][1] + sign * compute)
    return _shared_slots(tuple(slots))


@lru_cache(_ROOMS_REMEMBERED)
def _shared_slots(slots: Slots) -> Slots:
    return slots


@lru_cache(_ROOMS_REMEMBERED)
def _sorted_slots(slots: Slots) -> Slots:
    return _shared_slots(tuple(sorted(slots)))


@lru_cache(_ROOMS_REMEMBERED)
def with_sorted_slots(room: FreeResources) -> FreeResources:
    return _shared(FreeResources(room.cpu, room.memory, _sorted_slots(room.slots), room.replicas))


class Slot(NamedTuple):
    gpu: int
    instance: int | None
    profile: str
    size: int  # bytes
    worth: int  # what the whole slot is charged


class NodeType:
    """What nodes with the same hardware and GPU policy share: their capacity, and how a replica fits on them."""

    def __init__(self, hardware: Hardware, policy: Policy, unit: int) -> None:
        # It settles ties between types, whatever order the nodes came in.
        *common, gpus, links, parts = self.traits(hardware, policy)
        self.key = repr((*common, list(gpus), links, parts))
        self.unit = unit
        self.schedule = policy.schedule
        self.mode = MODE_TAKEN[policy.schedule]
        self.slots = tuple(_slots(hardware, policy, unit))
        self.capacity = _shared(
            FreeResources(hardware.cpu, hardware.memory, ((unit, unit),) * len(self.slots))
        )
        self.gpus = sum(slot.worth for slot in self.slots)
        self.links = link_table(hardware) if policy.schedule == "topology" else None
        self.slots_alike = self.links is None and len({slot[2:] for slot in self.slots}) <= 1
        self._parts, most = hardware.gpu_parts, hardware.gpu_parts_per_replica
        self._most = unit * most // self._parts if 0 < most < self._parts and "memory" in self.mode else unit
        self._spread = policy.placement == "spread"
        self._by_place = {(slot.gpu, slot.instance): at for at, slot in enumerate(self.slots)}
        self._needs: dict[_GpuPart, dict[int, tuple[int, int]]] = {}
        self._fits: dict[tuple[Request, FreeResources], tuple[Allocation, FreeResources] | None] = {}
        self._choices: dict[tuple[_GpuPart, Slots], Allocation | None] = {}
        self._allocations: dict[tuple[_GpuPart, tuple[int, ...]], Allocation] = {}
        self._allocations_at: dict[tuple[Request, tuple[int, ...], int | None], Allocation] = {}
        self._places: dict[Allocation, tuple[tuple[int, ...], int | None]] = {}
        self._charges: dict[_GpuPart, tuple[int, int]] = {}
        self._free_gpus: dict[Slots, int] = {}

    @staticmethod
    def traits(hardware: Hardware, policy: Policy) -> tuple[Any, ...]:
        """What nodes of one type have in common."""
        gpus = tuple(map(_mig_traits if policy.schedule == "mig" else _model_and_memory, hardware.gpus))
        links = hardware.links if policy.schedule == "topology" else ()
        mode = policy.schedule, policy.placement, policy.mig_profiles
        parts = hardware.gpu_parts, hardware.gpu_parts_per_replica
        return *mode, hardware.cpu, hardware.memory, gpus, links, parts

    def takes_mode(self, request: Request) -> bool:
        return request.mode in ("none", self.mode)

    def needs(self, request: Request) -> dict[int, tuple[int, int]]:
        """For each slot that could serve the request, the memory and compute that it would take."""
        if (needs := self._needs.get(key := _gpu_part(request))) is None:
            needs = self._needs[key] = {
                at: need
                for at, slot in enumerate(self.slots)
                if request.mode == self.mode
                and slot.profile == request.mig_profile
                and (need := self._need(request, slot))[0] <= self._most
            }
        return needs

    def _need(self, request: Request, slot: Slot) -> tuple[int, int]:
        if request.mode in ("whole", "mig"):
            return self.unit, self.unit
        millionth = self.unit // MILLION
        memory = request.gpu_memory_share * millionth or request.gpu_memory * self.unit // max(slot.size, 1)
        if self._parts:
            memory = -(-memory * self._parts // self.unit) * self.unit // self._parts
        return memory, request.gpu_compute * millionth

    def charges(self, request: Request) -> tuple[int, int]:
        """The least and the most that one replica could be charged here."""
        if (charges := self._charges.get(key := _gpu_part(request))) is None:
            each = sorted(self._charge(at, need) for at, need in self.needs(request).items())
            charges = self._charges[key] = sum(each[: request.gpus]), sum(each[::-1][: request.gpus])
        return charges

    def _charge(self, slot: int, need: tuple[int, int]) -> int:
        return min(max(need), self.unit) * self.slots[slot].worth // self.unit

    def fit(self, room: FreeResources, request: Request) -> tuple[Allocation, FreeResources] | None:
        """What one replica would take by this type's policy, and the room left."""
        key = request, room
        if (fitted := self._fits.get(key)) is None and key not in self._fits:
            if len(self._fits) > _CACHE_SIZE:
                for cache in (
                    self._fits,
                    self._choices,
                    self._allocations,
                    self._allocations_at,
                    self._places,
                ):
                    cache.clear()
            allocation = self._choose(room, request)
            fitted = self._fits[key] = (allocation, room.less(allocation)) if allocation else None
        return fitted

    def _choose(self, room: FreeResources, request: Request) -> Allocation | None:
        if request.cpu > max(room.cpu, 0) or request.memory > max(room.memory, 0) or room.replicas < 1:
            return None
        gpus = self.fit_gpus(room.slots, request)
        return gpus and _with_cpu_and_memory(gpus, request)

    def fit_gpus(self, slots: Slots, request: Request) -> Allocation | None:
        """What one replica would take of the slots, with no CPU or memory."""
        key = _gpu_part(request), slots
        if (allocation := self._choices.get(key)) is None and key not in self._choices:
            allocation = self._choices[key] = self._choose_slots(slots, request)
        return allocation

    def _choose_slots(self, free: Slots, request: Request) -> Allocation | None:
        needs = self.needs(request).items()
        fitting = [at for at, (memory, compute) in needs if memory <= free[at][0] and compute <= free[at][1]]
        if len(fitting) < request.gpus:
            return None
        if self.links is not None:
            fitting = list(best_linked(self.links, tuple(fitting), request.gpus))
        elif self.mode in ("memory", "memory+compute"):
            fitting.sort(key=lambda at: (min(free[at]), sum(free[at])), reverse=self._spread)
        return self._gpus_at(request, tuple(sorted(fitting[: request.gpus])))

    def _gpus_at(self, request: Request, slots: tuple[int, ...]) -> Allocation:
        if (allocation := self._allocations.get(key := (_gpu_part(request), slots))) is None:
            needs = {at: self._need(request, self.slots[at]) for at in slots}
            charge = sum(self._charge(at, need) for at, need in needs.items())
            parts = tuple((at, *need) for at, need in needs.items())
            allocation = self._allocations[key] = Allocation(0, 0, parts, charge)
        return allocation

    def count(self, room: FreeResources, request: Request, most: int) -> int:
        """How many replicas fit, up to `most`."""
        if not (request.gpus or request.cpu or request.memory):
            return int(min(most, max(room.replicas, 0)))
        for count in range(most):
            if (fitted := self.fit(room, request)) is None:
                return count
            room = fitted[1]
        return most

    def allocation_at(self, request: Request, placement: Placement) -> Allocation:
        """What a replica that is already placed takes. GPUs that the node no longer has are left out."""
        key = request, placement.gpus, placement.instance
        if (allocation := self._allocations_at.get(key)) is None:
            places = ((gpu, placement.instance) for gpu in placement.gpus)
            slots = tuple(self._by_place[place] for place in places if place in self._by_place)
            allocation = self._allocations_at[key] = _with_cpu_and_memory(
                self._gpus_at(request, slots), request
            )
        return allocation

    def placement(self, node: str, allocation: Allocation) -> Placement:
        if (place := self._places.get(allocation)) is None:
            slots = [self.slots[at] for at, _, _ in allocation.slots]
            gpus = tuple(slot.gpu for slot in slots)
            place = self._places[allocation] = gpus, slots[0].instance if slots else None
        return Placement(node, place[0], place[1])

    def without(
        self, gpus: frozenset[int], cpu: int = 0, memory: int = 0, max_replicas: int | None = None
    ) -> FreeResources:
        """An empty node's room, less these GPUs, and so much CPU and memory."""
        if not (gpus or cpu or memory) and max_replicas is None:
            return self.capacity
        free = tuple((0, 0) if slot.gpu in gpus else (self.unit, self.unit) for slot in self.slots)
        replicas = inf if max_replicas is None else max_replicas
        return _shared(FreeResources(self.capacity.cpu - cpu, self.capacity.memory - memory, free, replicas))

    def free_gpus(self, room: FreeResources) -> int:
        if (gpus := self._free_gpus.get(room.slots)) is None:
            if len(self._free_gpus) > _CACHE_SIZE:
                self._free_gpus.clear()
            free = zip(room.slots, self.slots, strict=True)
            gpus = sum(max(min(each), 0) * slot.worth for each, slot in free) // self.unit
            self._free_gpus[room.slots] = gpus
        return gpus

    def beyond_share(self, empty: FreeResources, gpus: int, cpu: int, memory: int) -> tuple[bool, bool]:
        """Whether so much CPU, and so much memory, are more than the part of a node's that goes with those GPUs."""
        return cpu * self.gpus > empty.cpu * gpus, memory * self.gpus > empty.memory * gpus

    def link_quality(self, allocation: Allocation) -> tuple[int, int]:
        return link_quality(self.links, [at for at, _, _ in allocation.slots]) if self.links else (0, 0)


@lru_cache(_ROOMS_REMEMBERED)
def _with_cpu_and_memory(gpus: Allocation, request: Request) -> Allocation:
    """One object for all that are equal, as with rooms."""
    return Allocation(request.cpu, request.memory, gpus.slots, gpus.charge)


def _slots(hardware: Hardware, policy: Policy, unit: int) -> Iterable[Slot]:
    for index, gpu in enumerate(hardware.gpus):
        if policy.schedule != "mig":
            yield Slot(index, None, "", gpu.memory, unit)
        else:
            for instance, name in enumerate(policy.mig_profiles):
                if share := mig.compute_share(gpu, name):
                    yield Slot(index, instance, name, gpu.memory, int(unit * share))
