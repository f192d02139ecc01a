"""Every node's free resources, indexed so that nodes with the same free resources are scored once.

The index shows the cluster as it will be once every stop is confirmed and every reset done. Decisions
therefore don't depend on how fast jobs exit; only the moment of a start does.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from math import inf
from typing import Literal

from msgspec import Struct

from reconciler.model.jobs import Request
from reconciler.model.taints import Taint
from reconciler.model.value import MILLION
from reconciler.scheduling.node_sets import lowest, members
from reconciler.scheduling.packing import Cost, Packer
from reconciler.scheduling.resources import Allocation, FreeResources, NodeType, with_sorted_slots

FEW_CLASSES = 8
"""With so few that have GPUs free, it is quicker to compare them for each replica than to keep them in order."""

_MOST_SCORES_CACHED = 200_000
_EMPTY_CLASSES_KEPT = 4096


class Node(Struct, eq=False):
    name: str
    index: int
    bit: int
    type: NodeType
    empty: FreeResources  # with no job of ours
    free: FreeResources
    free_gpus: int = 0
    group: str | None = None  # None: in no pool
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    node_class: "NodeClass | None" = None


class ReplicaPlacement(Struct, frozen=True):
    node: Node
    allocation: Allocation


def less_all(free: FreeResources, replicas: Iterable[ReplicaPlacement]) -> FreeResources:
    for replica in replicas:
        free = free.less(replica.allocation)
    return free


def plus_all(free: FreeResources, replicas: Iterable[ReplicaPlacement]) -> FreeResources:
    for replica in replicas:
        free = free.plus(replica.allocation)
    return free


_Score = tuple[*Cost, str, FreeResources]  # flat, as nested tuples take twice as long to compare


class NodeClass(Struct, eq=False):
    """Nodes of one type with the same free resources. Once it has no node, it is never used again."""

    type: NodeType
    free: FreeResources
    free_gpus: int
    # False where the request doesn't fit. The next class with the same type and resources inherits them.
    scores: dict[Request, _Score | Literal[False]]
    serial: int
    mask: int


class _Ranked(Struct):
    """The node classes that one request fits, best first."""

    entries: list[tuple[*_Score, int, NodeClass]] = []
    last_serial: int = 0  # of the classes that have been scored


class CapacityIndex:
    """Finds the nodes on which a replica fits, best first."""

    def __init__(self, packer: Packer, unit: int) -> None:
        self._unit = unit
        self.nodes: list[Node] = []
        self.packer = packer
        self._classes: dict[NodeClass, None] = {}  # oldest first
        self._with_gpus: dict[NodeClass, None] = {}  # few, on a busy cluster
        self._latest: dict[tuple[NodeType, FreeResources], NodeClass] = {}  # some have no node left
        self.by_free_gpus: defaultdict[int, int] = defaultdict(int)  # the nodes with so many, if any
        self._serial = 0
        self._ranked: dict[Request, _Ranked] = {}
        self._scores_cached = 0

    def repack(self, packer: Packer) -> None:
        self.packer = packer
        self._ranked.clear()
        self._scores_cached = 0
        self._drop_empty_classes()
        for each in self._classes:
            each.scores.clear()

    def _drop_empty_classes(self) -> None:
        self._latest = {(each.type, each.free): each for each in self._classes}

    def take(self, replica: ReplicaPlacement) -> None:
        self.set_free(replica.node, replica.node.free.less(replica.allocation))

    def give(self, replica: ReplicaPlacement) -> None:
        self.set_free(replica.node, replica.node.free.plus(replica.allocation))

    def set_free(self, node: Node, free: FreeResources) -> None:
        node.free = free
        old, bit, by_free_gpus = node.node_class, node.bit, self.by_free_gpus
        if (new := self._latest.get(key := (node.type, free))) is None and node.type.slots_alike:
            new = self._latest.get(key := (node.type, with_sorted_slots(free)))
        if old is not None:
            if old is new:
                return
            old.mask ^= bit
            if not old.mask:
                del self._classes[old]
                self._with_gpus.pop(old, None)
            if old.free_gpus:
                if others := by_free_gpus[old.free_gpus] ^ bit:
                    by_free_gpus[old.free_gpus] = others
                else:
                    del by_free_gpus[old.free_gpus]
        if new and new.mask:
            new.mask |= bit
        else:
            new = self._add_class(key, new, bit)
        node.node_class, node.free_gpus = new, new.free_gpus
        if new.free_gpus:
            by_free_gpus[new.free_gpus] |= bit

    def _add_class(
        self, key: tuple[NodeType, FreeResources], last: NodeClass | None, nodes: int
    ) -> NodeClass:
        node_type, free = key
        self._serial += 1
        if last:
            new = NodeClass(node_type, free, last.free_gpus, last.scores, self._serial, nodes)
        else:
            if len(self._latest) > 2 * len(self._classes) + _EMPTY_CLASSES_KEPT:
                self._drop_empty_classes()
            new = NodeClass(node_type, free, node_type.free_gpus(free), {}, self._serial, nodes)
        self._latest[key] = new
        self._classes[new] = None
        if new.free_gpus:
            self._with_gpus[new] = None
        return new

    def nodes_in(self, mask: int) -> Iterable[Node]:
        if not mask & (mask - 1):  # one node or none, as most often
            return (self.nodes[mask.bit_length() - 1],) if mask else ()
        return map(self.nodes.__getitem__, members(mask))

    def first_of(self, mask: int) -> Node:
        last = self.nodes[mask.bit_length() - 1]
        return last if last.bit == mask else self.nodes[lowest(mask)]

    def classes(self) -> Collection[NodeClass]:
        return self._classes.keys()

    def with_free_gpus(self, least: float) -> int:
        """The nodes that have any, and at least so many."""
        found = 0
        for gpus, nodes in self.by_free_gpus.items():
            if gpus >= least:
                found |= nodes
        return found

    def fitting(self, request: Request) -> list[NodeClass]:
        """The classes with room for one replica, best first."""
        entries = self._rank(request)
        entries[:] = [entry for entry in entries if entry[-1].mask]
        return [entry[-1] for entry in entries]

    def fits(self, request: Request, mask: int) -> bool:
        """Whether one of these nodes has room for a replica."""
        if request.gpus and len(self._with_gpus) <= FEW_CLASSES:
            for each in self._with_gpus:  # `any` takes twice as long
                if each.mask & mask and (each.scores.get(request) or self._score(each, request)):
                    return True
            return False
        if request in self.packer.common or not (mask and request.gpus):
            return bool(self.best(request, mask))
        # To score many classes pays only for a request that many jobs make.
        gpus, cpu, memory = self._least_gpus(request), request.cpu, request.memory
        mask &= self.with_free_gpus(gpus)
        few = mask.bit_count() < len(self._with_gpus) // 4
        for found in [node.node_class for node in self.nodes_in(mask)] if few else self._with_gpus:
            assert found
            if (
                gpus > found.free_gpus
                or (cpu and cpu > found.free.cpu)
                or (memory and memory > found.free.memory)
            ):
                continue
            if found.mask & mask and found.type.fit(found.free, request):
                return True
        return False

    def _least_gpus(self, request: Request) -> int:
        """A node with fewer free has no room for a replica."""
        if (mode := request.mode) == "memory":
            return request.gpus * request.gpu_memory_share * (self._unit // MILLION)
        return request.gpus * self._unit if mode == "whole" else 0

    def best(self, request: Request, mask: int) -> int:
        """Those of these nodes that suit one replica best. They are all alike."""
        if not mask:
            return 0
        if request.gpus and len(self._with_gpus) <= FEW_CLASSES:
            best, least = 0, None
            for each in self._with_gpus:
                if (
                    (found := each.mask & mask)
                    and (score := each.scores.get(request) or self._score(each, request))
                    and (least is None or score < least)
                ):
                    best, least = found, score
            return best
        ranked = self._ranked.get(request)
        entries = ranked.entries if ranked and ranked.last_serial == self._serial else self._rank(request)
        at = 0
        while at < len(entries):
            if not (nodes := entries[at][-1].mask):
                del entries[at]
            elif found := nodes & mask:
                return found
            else:
                at += 1
        return 0

    def stranded(self, request: Request, node: Node) -> float:
        """By how many GPUs a replica on the node adds to what is stranded."""
        assert node.node_class
        return (self._score(node.node_class, request) or (inf,))[0]

    def count(self, request: Request, mask: int, most: int) -> int:
        """How many replicas these nodes have room for, up to `most`."""
        if most == 1:
            return int(self.fits(request, mask))
        total = 0
        for each in self.fitting(request):
            if found := each.mask & mask:
                total += found.bit_count() * each.type.count(each.free, request, most)
                if total >= most:
                    return most
        return total

    def _rank(self, request: Request) -> list[tuple[*_Score, int, NodeClass]]:
        ranked = self._ranked.get(request) or self._ranked.setdefault(request, _Ranked())
        entries, seen = ranked.entries, ranked.last_serial
        if seen == self._serial:
            return entries
        candidates = self._with_gpus if request.gpus else self._classes
        if len(entries) > 2 * len(candidates):
            entries[:] = [entry for entry in entries if entry[-1].mask]
        gpus, cpu, memory = self._least_gpus(request), request.cpu, request.memory
        for each in reversed(candidates):
            if each.serial <= seen:
                break
            if (
                gpus > each.free_gpus
                or (cpu and cpu > each.free.cpu)
                or (memory and memory > each.free.memory)
            ):
                continue
            if score := self._score(each, request):
                insort(entries, (*score, each.serial, each))
        ranked.last_serial = self._serial
        return entries

    def _score(self, node_class: NodeClass, request: Request) -> _Score | Literal[False]:
        if (score := node_class.scores.get(request)) is None:
            self._scores_cached += 1
            if self._scores_cached > _MOST_SCORES_CACHED:
                self.repack(self.packer)
            node_type, free, score = node_class.type, node_class.free, False
            if fitted := node_type.fit(free, request):
                score = (*self.packer.cost(node_type, free, *fitted), node_type.key, free)
            node_class.scores[request] = score
        return score
