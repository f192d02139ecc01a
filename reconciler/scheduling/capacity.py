"""Every node's free resources, indexed so that nodes with the same free resources are scored once.

The index shows the cluster as it will be once every stop is confirmed and every reset done. Decisions
therefore don't depend on how fast jobs exit; only the moment of a start does.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from math import inf
from typing import NamedTuple

from msgspec import Struct

from reconciler.model.jobs import Request
from reconciler.model.taints import Taint
from reconciler.model.value import MILLION
from reconciler.scheduling.node_sets import members
from reconciler.scheduling.packing import Cost, Packer
from reconciler.scheduling.resources import Allocation, FreeResources, NodeType, with_sorted_slots

_MOST_SCORES_CACHED = 200_000


class Node(Struct, eq=False):
    name: str
    index: int
    bit: int
    type: NodeType
    empty: FreeResources  # with no job of ours
    free: FreeResources
    group: str | None = None  # None: in no pool
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    node_class: "NodeClass | None" = None


class ReplicaPlacement(NamedTuple):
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


class NodeClass(Struct, eq=False):
    """Nodes of one type with the same free resources. Once it has no node, it is never used again."""

    type: NodeType
    free: FreeResources
    free_gpus: int
    serial: int
    mask: int


_Score = tuple[*Cost, str, FreeResources]  # flat, as nested tuples take twice as long to compare


class _Scores(Struct):
    """The node classes that one request fits, best first."""

    entries: list[tuple[*_Score, int, NodeClass]] = []
    last_serial: int = 0  # of the classes that have been scored
    known: dict[tuple[NodeType, FreeResources], _Score | None] = {}


class CapacityIndex:
    """Finds the nodes on which a replica fits, best first."""

    def __init__(self, packer: Packer, unit: int) -> None:
        self._unit = unit
        self.nodes: list[Node] = []
        self.packer = packer
        self._classes: dict[tuple[NodeType, FreeResources], NodeClass] = {}  # oldest first
        self._with_gpus: dict[tuple[NodeType, FreeResources], NodeClass] = {}  # few, on a busy cluster
        self.by_free_gpus: defaultdict[int, int] = defaultdict(int)  # the nodes with so many, if any
        self._serial = 0
        self._scores: dict[Request, _Scores] = {}
        self._scores_cached = 0

    def repack(self, packer: Packer) -> None:
        self.packer = packer
        self._scores.clear()
        self._scores_cached = 0

    def take(self, replica: ReplicaPlacement) -> None:
        self.set_free(replica.node, replica.node.free.less(replica.allocation))

    def give(self, replica: ReplicaPlacement) -> None:
        self.set_free(replica.node, replica.node.free.plus(replica.allocation))

    def set_free(self, node: Node, free: FreeResources) -> None:
        node.free = free
        old = node.node_class
        key = node.type, with_sorted_slots(free) if node.type.slots_alike else free
        new = self._classes.get(key)
        if old is not None:
            if old is new:
                return
            old.mask ^= node.bit
            if old.free_gpus:
                self.by_free_gpus[old.free_gpus] ^= node.bit
                if not self.by_free_gpus[old.free_gpus]:
                    del self.by_free_gpus[old.free_gpus]
            if not old.mask:
                del self._classes[old.type, old.free]
                if old.free_gpus:
                    del self._with_gpus[old.type, old.free]
        if new is None:
            self._serial += 1
            new = self._classes[key] = NodeClass(*key, node.type.free_gpus(key[1]), self._serial, 0)
            if new.free_gpus:
                self._with_gpus[key] = new
        new.mask |= node.bit
        node.node_class = new
        if new.free_gpus:
            self.by_free_gpus[new.free_gpus] |= node.bit

    def nodes_in(self, mask: int) -> Iterable[Node]:
        if not mask & (mask - 1):  # one node or none, as most often
            return (self.nodes[mask.bit_length() - 1],) if mask else ()
        return map(self.nodes.__getitem__, members(mask))

    def classes(self) -> Collection[NodeClass]:
        return self._classes.values()

    def with_free_gpus(self, least: float) -> int:
        """The nodes that have any, and at least so many."""
        return sum([nodes for gpus, nodes in self.by_free_gpus.items() if gpus >= least])

    def fitting(self, request: Request) -> list[NodeClass]:
        """The classes with room for one replica, best first."""
        entries = self._scored(request)
        entries[:] = [entry for entry in entries if entry[-1].mask]
        return [entry[-1] for entry in entries]

    def fits(self, request: Request, mask: int) -> bool:
        """Whether one of these nodes has room for a replica. Scores pay only for a request that many jobs make."""
        if request in self.packer.common or not (mask and request.gpus):
            return bool(self.best(request, mask))
        gpus, cpu, memory = self._least_gpus(request), request.cpu, request.memory
        mask &= self.with_free_gpus(gpus)
        few = mask.bit_count() < len(self._with_gpus) // 4
        for each in [node.node_class for node in self.nodes_in(mask)] if few else self._with_gpus.values():
            assert each
            if (
                gpus > each.free_gpus
                or (cpu and cpu > each.free.cpu)
                or (memory and memory > each.free.memory)
            ):
                continue
            if each.mask & mask and each.type.fit(each.free, request):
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
        scores = self._scores.get(request)
        entries = scores.entries if scores and scores.last_serial == self._serial else self._scored(request)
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
        """By how many GPUs a replica on the node adds to what is stranded. `best` must have found the node."""
        assert node.node_class
        return (self._scores[request].known[node.type, node.node_class.free] or (inf,))[0]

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

    def _scored(self, request: Request) -> list[tuple[*_Score, int, NodeClass]]:
        if self._scores_cached > _MOST_SCORES_CACHED:
            self.repack(self.packer)
        scores = self._scores.get(request) or self._scores.setdefault(request, _Scores())
        entries, known, seen = scores.entries, scores.known, scores.last_serial
        if seen == self._serial:
            return entries
        candidates = self._with_gpus if request.gpus else self._classes
        if len(entries) > 2 * len(candidates):
            entries[:] = [entry for entry in entries if entry[-1].mask]
        gpus, cpu, memory = self._least_gpus(request), request.cpu, request.memory
        for key, each in reversed(candidates.items()):
            if each.serial <= seen:
                break
            if (
                gpus > each.free_gpus
                or (cpu and cpu > each.free.cpu)
                or (memory and memory > each.free.memory)
            ):
                continue
            if key not in known:
                known[key] = self._score(*key, request)
            if score := known[key]:
                insort(entries, (*score, each.serial, each))
        scores.last_serial = self._serial
        return entries

    def _score(self, node_type: NodeType, free: FreeResources, request: Request) -> _Score | None:
        self._scores_cached += 1
        fitted = node_type.fit(free, request)
        return fitted and (*self.packer.cost(node_type, free, *fitted), node_type.key, free)
