"""Chooses the nodes to hold for a job, and works out what a hold keeps of each."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from math import inf
from operator import or_

from msgspec import Struct
from msgspec.structs import astuple

from reconciler.model.jobs import Request
from reconciler.scheduling.capacity import Node, less_all, plus_all
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.displacement import Claimant
from reconciler.scheduling.eligibility import Candidate
from reconciler.scheduling.resources import Allocation, FreeResources, NodeType
from reconciler.scheduling.state import SchedulerState


class Portion(Struct, frozen=True):
    """Of a node, for one replica."""

    lack: float  # how far it is from fitting
    free: Allocation  # the part of its needs that is free


class _Place(Struct, order=True):
    """A place for one replica. The lowest is the best."""

    is_taken: bool  # by the hold of an older job
    lack: float
    is_new: bool
    node: int
    free_gpus: int


class Choice(Struct):
    nodes: dict[Node, int]  # with the replicas for each
    least_free: float  # GPUs, on any of them


class HoldChooser:
    """Picks the nodes to hold for a large job: those that are closest to having room for it."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._portions = lru_cache(10_000)(_portions)  # its own, so that the cache dies with the state

    def begin_pass(self, context: PassContext) -> None:
        self._context = context
        self.taken = 0  # the nodes of the holds so far, which are those of older jobs

    def holdable(self, job: Candidate) -> int:
        return job.eligible & job.preferred & self._state.nodes.open & ~self._state.nodes.waiting

    def has_emptier_node(self, job: Candidate, current: int, least_free: float) -> bool:
        emptier = self._state.capacity.with_free_gpus(least_free + 1) & ~(current | self.taken)
        return bool(emptier and job.terms.request.gpus and emptier & self.holdable(job))

    def choose(self, job: Candidate, old: tuple[str, ...]) -> Choice | None:
        """The nodes that lack the least. The old ones stay unless another has more free GPUs."""
        index, mask = self._state.nodes, self.holdable(job)
        stays: dict[Node, int] = {}
        for node in filter(None, map(index.by_name.get, old)):
            stays[node] = stays.get(node, 0) + 1
        current = sum([node.bit for node in stays]) & mask
        domains = index.domains(job.terms, current)
        might_stay = current and len(domains) == 1 and not current & self.taken
        if might_stay and not self._state.loans_from(job.queued.id):  # a quick look, which saves one search
            free = [node.free_gpus for node in stays if node.bit & current]
            might_stay = not self.has_emptier_node(job, current, min(free))
        best = self._closest(job, current, stays) if might_stay else []
        least_free = min([each.free_gpus for each in best], default=-inf)
        if not best or self.has_emptier_node(job, current, least_free):
            domains = index.domains(job.terms, mask)
            choices = [found for domain in domains if (found := self._closest(job, domain, stays))]
            best = choices[0] if len(choices) == 1 else min(choices, key=_total, default=[])
        nodes: dict[Node, int] = {}
        for each in best:
            node = self._state.capacity.nodes[each.node]
            nodes[node] = nodes.get(node, 0) + 1
        return Choice(nodes, min([each.free_gpus for each in best])) if best else None

    def _closest(self, job: Candidate, mask: int, stays: dict[Node, int]) -> list[_Place]:
        """`stays` has the nodes that are held for it now, with the replicas for each."""
        state, replicas, home = self._state, job.terms.replicas, job.queued.past.checkpoint_on
        loans = state.loans_from(job.queued.id)
        lent = reduce(or_, [loan.mask for loan in loans]) if loans else 0
        options: list[_Place] = []
        others = 0
        for node in self._emptiest_first(mask, stays):
            free, gpus = node.free, node.free_gpus
            if node.bit & lent:
                free = plus_all(free, [each for loan in loans for each in state.on_node[node].get(loan, ())])
                gpus = node.type.free_gpus(free)
            portions = self.portions(job, node, free, home.count(node.name) if home else replicas)
            is_taken, held_here = bool(node.bit & self.taken), stays.get(node, 0)
            for at, portion in enumerate(portions):
                options.append(_Place(is_taken, portion.lack, at >= held_here, node.index, gpus))
            if portions and not held_here and (others := others + 1) >= replicas:
                break
        return sorted(options)[:replicas] if len(options) >= replicas else []

    def _emptiest_first(self, mask: int, current: Iterable[Node]) -> Iterator[Node]:
        for node in current:
            if node.bit & mask:
                mask ^= node.bit
                yield node
        for others in (mask & ~self.taken, mask & self.taken):
            for _, nodes in sorted(self._state.capacity.by_free_gpus.items(), reverse=True) if others else ():
                if level := nodes & others:
                    others ^= level
                    yield from self._state.capacity.nodes_in(level)
            yield from self._state.capacity.nodes_in(others)

    def portions(self, job: Candidate, node: Node, free: FreeResources, most: int) -> tuple[Portion, ...]:
        lasting = node.empty
        for booking, replicas in self._state.on_node[node].items() if self._state.services else ():
            if booking.job.restart == "always":
                claimant = Claimant(self._state, self._context, job, job.scope.charge, "both")
                if not claimant.has_a_right_to(booking):
                    lasting = less_all(lasting, replicas)
        return self._portions(node.type, free, lasting, job.terms.request, most)


def _total(options: list[_Place]) -> tuple[float, ...]:
    return tuple(round(sum(column), 9) for column in zip(*map(astuple, options), strict=True))


def _portions(
    node_type: NodeType, free: FreeResources, lasting: FreeResources, request: Request, most: int
) -> tuple[Portion, ...]:
    """`lasting` is what the node will have free once every job that can end has ended."""
    portions: list[Portion] = []
    while len(portions) < most and node_type.fit(lasting, request):
        slots = []
        for at, (memory, compute) in node_type.needs(request).items():
            if memory <= lasting.slots[at][0] and compute <= lasting.slots[at][1]:
                have = _up_to(memory, free.slots[at][0]), _up_to(compute, free.slots[at][1])
                slots.append((1 - sum(have) / (memory + compute), (at, memory, compute), (at, *have)))
        slots = sorted(slots)[: request.gpus]
        cpu, memory = _up_to(request.cpu, free.cpu), _up_to(request.memory, free.memory)
        lack = sum(each[0] for each in slots) / max(request.gpus, 1)
        lack += (request.cpu - cpu) / max(request.cpu, 1) + (request.memory - memory) / max(request.memory, 1)
        has_a_place = free.replicas >= 1
        kept = Allocation(cpu, memory, tuple(each[2] for each in slots), replicas=int(has_a_place))
        portions.append(Portion(round(lack + (not has_a_place), 9), kept))
        free = free.less(portions[-1].free)
        lasting = lasting.less(Allocation(request.cpu, request.memory, tuple(each[1] for each in slots)))
    return tuple(portions)


def _up_to(need: int, free: int) -> int:
    return max(min(need, free), 0)
