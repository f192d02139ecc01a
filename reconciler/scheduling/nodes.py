"""Which nodes a job may use, whatever runs on them now."""

from collections.abc import Hashable, Iterable, Mapping
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from reconciler.model.desired import Cluster
from reconciler.model.hardware import Hardware
from reconciler.model.jobs import Job, Request, Terms
from reconciler.model.policy import NO_POLICY, Policy
from reconciler.model.taints import Taint
from reconciler.scheduling.capacity import CapacityIndex, Node
from reconciler.scheduling.node_sets import LabelIndex, Partition
from reconciler.scheduling.resources import FreeResources, NodeType

Service = Literal["open", "waiting", "arriving", "closed"]
"""`waiting` takes preemptible jobs until its turn in a rollout; `arriving` opens once its reset is done."""


class NodeInfo(Struct, frozen=True):
    """A node as the scheduler should see it."""

    hardware: Hardware
    policy: Policy = NO_POLICY
    group: str | None = None
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    unusable: frozenset[int] = frozenset()  # GPUs
    service: Service = "closed"
    taken: tuple[int, int] = (0, 0)  # the CPU and memory that others have
    max_replicas: int | None = None


_shape = attrgetter("hardware", "policy", "group", "unusable", "taken", "max_replicas")
node_terms = attrgetter("replicas", "same_label", "constraints", "tolerations", "preemptible")
"""The part of a job's terms that, with its request, decides where it could run."""


class Scope(Struct, frozen=True):
    """Where in one quota group a job could run."""

    group: str
    mask: int
    avoided: int  # by a PreferNoSchedule taint
    charge: int  # the least that the whole job could be charged
    charges: tuple[tuple[int, int], ...]  # rising: a charge, and the nodes on which it costs at most that
    modest_on: int  # the nodes on which it has GPUs, and asks for no more CPU and memory than goes with them

    def within(self, headroom: float) -> int:
        """The nodes on which the job's real charge is sure to fit."""
        for charge, mask in reversed(self.charges):
            if charge <= headroom:
                return mask
        return 0


class NodeIndex:
    """The nodes by name, label, taint and quota group, and by whether they take jobs."""

    def __init__(self, cluster: Cluster, capacity: CapacityIndex, names: Iterable[str], unit: int) -> None:
        self._cluster = cluster
        self._capacity = capacity
        self._unit = unit
        self._types: dict[Hashable, NodeType] = {}
        nothing = self.type_of(NodeInfo(Hardware(0, 0)))
        capacity.nodes = [
            Node(name, at, 1 << at, nothing, nothing.capacity, nothing.capacity)
            for at, name in enumerate(names)
        ]
        self.by_name = {node.name: node for node in capacity.nodes}
        self.labels = LabelIndex(len(capacity.nodes))
        self.groups: Partition[str] = Partition()
        self.empties: Partition[tuple[NodeType, FreeResources]] = Partition()
        self.open = self.waiting = self.arriving = 0  # `open` includes `waiting`
        self.old_agents = 0  # they fill no working folder
        self._closing: dict[float, int] = {}  # by when their window opens, and they are drained
        self.updates = 0
        self._infos: dict[Node, NodeInfo] = {}
        self._scopes: dict[Hashable, dict[str, Scope]] = {}
        self._admitting: dict[Hashable, tuple[int, int]] = {}

    def type_of(self, info: NodeInfo) -> NodeType:
        traits = NodeType.traits(info.hardware, info.policy)
        if (node_type := self._types.get(traits)) is None:
            node_type = self._types[traits] = NodeType(info.hardware, info.policy, self._unit)
        return node_type

    def info(self, node: Node) -> NodeInfo | None:
        return self._infos.get(node)

    def mask_of(self, names: Iterable[str]) -> int:
        return sum({self.by_name[name].bit for name in names if name in self.by_name})

    def reshapes(self, node: Node, info: NodeInfo) -> bool:
        """Whether the node's bookings have to be taken off before this update."""
        old = self._infos.get(node)
        return old is None or _shape(old) != _shape(info)

    def update(self, node: Node, info: NodeInfo) -> None:
        known = self._infos.get(node)
        if self.reshapes(node, info):
            old = (node.type, node.empty) if known else None
            node.type = self.type_of(info)
            node.empty = node.type.without(info.unusable, *info.taken, info.max_replicas)
            self._capacity.set_free(node, node.empty)
            self.empties.move(node.bit, old, (node.type, node.empty))
            self.groups.move(node.bit, node.group, info.group)
        self.labels.relabel(node.index, info.labels)
        if node.taints != info.taints:
            self.labels.retaint(node.bit, node.taints, info.taints)
        node.group, node.labels, node.taints = info.group, info.labels, info.taints
        if known:
            self._toggle(node.bit, known.service)
        self._toggle(node.bit, info.service)
        self._infos[node] = info
        self.updates += 1
        self._scopes.clear()
        self._admitting.clear()

    def _toggle(self, bit: int, service: Service) -> None:
        if service in ("open", "waiting"):
            self.open ^= bit
        if service == "waiting":
            self.waiting ^= bit
        elif service == "arriving":
            self.arriving ^= bit

    def toggle_closing(self, name: str, at: float) -> None:
        if nodes := self._closing.pop(at, 0) ^ self.by_name[name].bit:
            self._closing[at] = nodes

    def closing_under(self, job: Job, now: float) -> int:
        """The nodes whose window may open before this job ends, if it starts now."""
        if not self._closing:
            return 0
        return sum(nodes for at, nodes in self._closing.items() if at < job.latest_end(now))

    def gpus_in(self, group: str) -> int:
        """The GPUs of the group's nodes that are in service."""
        serving = self.groups.get(group, 0) & (self.open | self.arriving)
        return sum(
            node_type.free_gpus(empty) * (mask & serving).bit_count()
            for (node_type, empty), mask in self.empties.items()
        )

    def serving(self, terms: Terms) -> int:
        mask = self.open | self.arriving
        return mask if terms.preemptible else mask & ~self.waiting

    def scopes(self, terms: Terms) -> dict[str, Scope]:
        """By group, for each in which the job would fit if nothing else ran."""
        if (scopes := self._scopes.get(terms)) is None:
            key = terms.request, node_terms(terms)  # other terms may share these
            if (scopes := self._scopes.get(key)) is None:
                scopes = self._scopes[key] = self.scopes_among(terms, self.serving(terms))
            self._scopes[terms] = scopes
        return scopes

    def scopes_among(self, terms: Terms, mask: int) -> dict[str, Scope]:
        admitting, avoided = self.admitting(terms)
        mask &= admitting
        scopes = (
            self._scope(terms, group, mask & self.groups[group], avoided) for group in sorted(self.groups)
        )
        return {scope.group: scope for scope in scopes if scope}

    def outline(self, terms: Terms) -> Hashable:
        """While this stays the same, so do the groups and the charges of all jobs with these `node_terms`."""
        mask = self.serving(terms) & self.admitting(terms)[0]
        return frozenset(
            (at, group, empty, min(found.bit_count(), terms.replicas))
            for at, domain in enumerate(self.domains(terms, mask))
            for group, in_group in self.groups.items()
            for empty, alike in self.empties.items()
            if (found := domain & in_group & alike)
        )

    def admitting(self, terms: Terms) -> tuple[int, int]:
        """The nodes whose labels and taints let the job on, and those that would rather not have it."""
        if (known := self._admitting.get((terms.constraints, terms.tolerations))) is None:
            mask, avoided = self.labels.selected(terms.constraints + self._cluster.default_constraints), 0
            tolerations = terms.tolerations + self._cluster.default_tolerations
            for taint, tainted in self.labels.repelling(tolerations).items():
                if taint.effect == "PreferNoSchedule":
                    avoided |= tainted
                else:
                    mask &= ~tainted
            known = self._admitting[terms.constraints, terms.tolerations] = mask, avoided
        return known

    def _scope(self, terms: Terms, group: str, mask: int, avoided: int) -> Scope | None:
        if terms.replicas > 1 or terms.same_label:
            domains = self.domains(terms, mask)
            mask = sum(each for each in domains if self._fits_if_empty(terms.request, each, terms.replicas))
        by_charge: dict[int, int] = {}
        smallest, modest_on, request = [], 0, terms.request
        for (node_type, empty), nodes in self.empties.items():
            if nodes & mask and node_type.fit(empty, terms.request):
                least, most = node_type.charges(terms.request)
                smallest.append(least)
                if least and not any(node_type.beyond_share(empty, least, request.cpu, request.memory)):
                    modest_on |= nodes & mask
                by_charge[most] = by_charge.get(most, 0) | nodes & mask
        charges, mask = [], 0
        for charge in sorted(by_charge):
            mask |= by_charge[charge]
            charges.append((charge * terms.replicas, mask))
        return (
            Scope(group, mask, avoided, min(smallest) * terms.replicas, tuple(charges), modest_on)
            if mask
            else None
        )

    def domains(self, terms: Terms, mask: int) -> list[int]:
        """The sets of nodes that a gang has to stay within."""
        if not terms.same_label:
            return [mask]
        values = self.labels.values(terms.same_label)
        return [found for value in sorted(values) if (found := values[value] & mask)]

    def _fits_if_empty(self, request: Request, mask: int, replicas: int) -> bool:
        counts = (
            found.bit_count() * node_type.count(empty, request, replicas)
            for (node_type, empty), nodes in self.empties.items()
            if (found := nodes & mask)
        )
        return sum(counts) >= replicas
