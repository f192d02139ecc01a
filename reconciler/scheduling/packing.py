"""Scores a placement by how much GPU it strands for the jobs that are likely to come next.

GPU is stranded in three ways: as a remainder that no run of likely requests fills, on a node whose CPU or
memory can't feed it, and on a node with too few free GPUs for a request that needs several. The likely
requests are those seen so far; the planner is never told the future.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import gcd, inf

from msgspec.structs import astuple

from reconciler.model.jobs import Request
from reconciler.scheduling.resources import Allocation, FreeResources, NodeType, Slots, with_sorted_slots

Mix = tuple[tuple[Request, int], ...]
Cost = tuple[float, int, int, int, int, int]

MIX_SIZE = 96
_APPETITES = 16  # requests that stand for the mix's needs of CPU and memory
_GRAINS = 1000  # to a GPU, for reckoning remainders; what fits is decided exactly, elsewhere
_CACHE_SIZE = 200_000

# A remainder is as likely to be filled as not when this share of requests fit it. It is small because such a
# request is steered there from anywhere in the cluster.
_EVEN_CHANCE = 0.02
# A remainder is lost for sure, and counts in full. These losses are only risks, as the right job may yet come.
_UNFED_ON_AVERAGE = 0.5
_UNFED_BY_ONE_SHAPE = 0.25
_TOO_FEW_GPUS = 0.5


def count_mix(requests: Iterable[Request]) -> Mix:
    """The commonest requests for GPUs, and an even sample that stands for all the others."""
    counts = Counter(request for request in requests if request.gpus)
    mix = sorted(counts.items(), key=lambda each: (-each[1], astuple(each[0])))
    if len(mix) <= MIX_SIZE:
        return tuple(mix)
    common = MIX_SIZE // 2
    rare = sorted(mix[common:], key=lambda each: astuple(each[0]))
    return (*mix[:common], *_sample(rare, MIX_SIZE - common))


def _sample(mix: Sequence[tuple[Request, int]], size: int) -> Mix:
    """Cuts a sorted mix into parts of equal count, and lets the request in the middle of each stand for it."""
    if len(mix) <= size:
        return tuple(mix)
    ends = list(accumulate(count for _, count in mix))
    sample: Counter[Request] = Counter()
    for part in range(size):
        first, last = ends[-1] * part // size, ends[-1] * (part + 1) // size
        sample[mix[bisect_right(ends, (first + last) // 2)][0]] += last - first
    return tuple(sample.items())


class Packer:
    def __init__(self, mix: Mix) -> None:
        self.mix = mix
        self.common = {request for request, _ in mix}
        self._outlooks: dict[NodeType, _Outlook] = {}

    def cost(
        self, node_type: NodeType, before: FreeResources, allocation: Allocation, after: FreeResources
    ) -> Cost:
        """Lowest is best. Where as much is stranded, faster links win, and then the tighter fit."""
        outlook = self._outlooks.get(node_type) or self._outlooks.setdefault(
            node_type, _Outlook(node_type, self.mix)
        )
        slowest, total = node_type.link_quality(allocation)
        stranded, free = outlook.of(after)
        added = stranded - outlook.of(before)[0]
        return added and round(added, 9), -slowest, -total, free, after.cpu, after.memory


class _Outlook:
    """The mix as it looks from one type of node. Amounts of GPU are in GPUs."""

    def __init__(self, node_type: NodeType, mix: Mix) -> None:
        self._type = node_type
        mix = tuple(each for each in mix if node_type.fit(node_type.capacity, each[0]))
        total = sum(count for _, count in mix)
        gpus = {request: node_type.charges(request)[0] / node_type.unit for request, _ in mix}
        asked = sum(count * gpus[request] for request, count in mix) or inf
        self._cpu_per_gpu = sum(count * request.cpu for request, count in mix) / asked
        self._memory_per_gpu = sum(count * request.memory for request, count in mix) / asked

        def hunger(request: Request) -> float:
            cpu, memory = self._cpu_per_gpu or inf, self._memory_per_gpu or inf
            return max(request.cpu / cpu, request.memory / memory) / (gpus[request] or inf)

        self._appetites = [
            (count / total, gpus[request], request.cpu, request.memory)
            for request, count in _sample(sorted(mix, key=lambda each: hunger(each[0])), _APPETITES)
        ]
        self._wide = [(request, count / total) for request, count in mix if request.gpus > 1]
        first_like: dict[object, int] = {}
        likes = [first_like.setdefault(slot[2:], at) for at, slot in enumerate(node_type.slots)]
        remainders = {at: _remainders(self._sizes(mix, at), total) for at in first_like.values()}
        self._remainders = [remainders[at] for at in likes]
        self._by_slots: dict[Slots, tuple[float, float, int]] = {}
        self._known: dict[FreeResources, tuple[float, int]] = {}

    def _sizes(self, mix: Mix, slot: int) -> tuple[tuple[int, int], ...]:
        """How many grains of this slot the requests would take, counted."""
        sizes: Counter[int] = Counter()
        for request, count in mix:
            if need := self._type.needs(request).get(slot):
                sizes[max(round(max(need) * _GRAINS / self._type.unit), 1)] += count
        return tuple(sorted(sizes.items()))

    def of(self, room: FreeResources) -> tuple[float, int]:
        """The GPUs expected to be stranded, and the free amount."""
        if (known := self._known.get(room)) is None:
            if len(self._known) > _CACHE_SIZE:
                self._known.clear()
                self._by_slots.clear()
            like = with_sorted_slots(room) if self._type.slots_alike else room
            if (gpus := self._by_slots.get(like.slots)) is None:
                gpus = self._by_slots[like.slots] = self._reckon_gpus(like)
            stranded, usable, free = gpus
            known = self._known[room] = stranded + self._unfed(usable, room.cpu, room.memory), free
        return known

    def _reckon_gpus(self, room: FreeResources) -> tuple[float, float, int]:
        """What is stranded whatever the CPU and memory, what jobs could fill, and the free amount."""
        node_type = self._type
        free = node_type.free_gpus(room)
        if not self._appetites:
            return 0.0, 0.0, free
        wasted = usable = 0.0
        for left, slot, remainders in zip(room.slots, node_type.slots, self._remainders, strict=True):
            grains = round(max(min(left), 0) * _GRAINS / node_type.unit)
            grain = slot.worth / node_type.unit / _GRAINS
            wasted += remainders[grains] * grain
            usable += (grains - remainders[grains]) * grain
        shut_out = sum(share for request, share in self._wide if not self._has_gpus_for(request, room.slots))
        return wasted + _TOO_FEW_GPUS * shut_out * usable, usable, free

    def _has_gpus_for(self, request: Request, slots: Slots) -> bool:
        needs = self._type.needs(request).items()
        fitting = sum(memory <= slots[at][0] and compute <= slots[at][1] for at, (memory, compute) in needs)
        return fitting >= request.gpus

    def _unfed(self, usable: float, cpu: int, memory: int) -> float:
        """The GPUs that would idle for lack of CPU or memory: under the whole mix, and under each shape alone."""
        if not usable:
            return 0.0
        cpu, memory = max(cpu, 0), max(memory, 0)
        by_one_shape = 0.0
        for share, gpus, needs_cpu, needs_memory in self._appetites:
            jobs = cpu / needs_cpu if needs_cpu else inf
            if needs_memory and memory < jobs * needs_memory:
                jobs = memory / needs_memory
            if jobs < 1:
                by_one_shape += share * usable
            elif jobs * gpus < usable:
                by_one_shape += share * (usable - jobs * gpus)
        fed = min(
            usable,
            cpu / self._cpu_per_gpu if self._cpu_per_gpu else inf,
            memory / self._memory_per_gpu if self._memory_per_gpu else inf,
        )
        return _UNFED_ON_AVERAGE * (usable - fed) + _UNFED_BY_ONE_SHAPE * by_one_shape


@lru_cache(maxsize=256)
def _remainders(sizes: tuple[tuple[int, int], ...], total: int) -> tuple[float, ...]:
    """For each number of free grains, how many are expected to be left once no further request comes to fill them."""
    step = gcd(*(size for size, _ in sizes)) or 1
    left: list[float] = []
    for free in range(_GRAINS + 1):
        if free % step:
            left.append(left[-1] + 1)
            continue
        fitting, after = 0, 0.0
        for size, count in sizes:
            if size > free:
                break
            fitting += count
            after += count * left[free - size]
        misses = _EVEN_CHANCE * (total - fitting)
        left.append((after + misses * free) / (fitting + misses) if fitting else free)
    return tuple(left)
