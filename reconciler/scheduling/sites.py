"""Which nodes a job may use, whatever runs on them now."""

from collections.abc import Hashable, Iterable, Mapping
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from reconciler.model.desired import Cluster
from reconciler.model.hardware import Hardware
from reconciler.model.jobs import Request, Terms
from reconciler.model.policy import NO_POLICY, Policy
from reconciler.model.taints import Taint
from reconciler.scheduling.ledger import Ledger, Node
from reconciler.scheduling.node_sets import LabelIndex, Partition
from reconciler.scheduling.rooms import Kind, Room

Service = Literal["open", "waiting", "arriving", "closed"]
"""`waiting` takes preemptible jobs until its turn in a rollout; `arriving` opens once its reset is done."""


class Site(Struct, frozen=True):
    """A node as the scheduler should see it."""

    hardware: Hardware
    policy: Policy = NO_POLICY
    group: str | None = None
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    unusable: frozenset[int] = frozenset()  # GPUs
    service: Service = "closed"
    taken: tuple[int, int] = (0, 0)  # the CPU and memory that others have


_shape = attrgetter("hardware", "policy", "group", "unusable", "taken")
reach_of = attrgetter("request", "replicas", "same_label", "constraints", "tolerations", "preemptible")
"""The part of a job's terms that decides where it could run."""


class Scope(Struct, frozen=True):
    """Where in one quota group a job could run."""

    group: str
    mask: int
    avoided: int  # by a PreferNoSchedule taint
    smallest: int  # the least that the whole job could be charged
    levels: tuple[tuple[int, int], ...]  # rising: a charge, and the nodes on which it costs at most that

    def within(self, headroom: int | None) -> int:
        """The nodes on which the job's real charge is sure to fit."""
        if headroom is None:
            return self.mask
        for charge, mask in reversed(self.levels):
            if charge <= headroom:
                return mask
        return 0


class Sites:
    def __init__(self, cluster: Cluster, ledger: Ledger, names: Iterable[str], unit: int) -> None:
        self._cluster = cluster
        self._ledger = ledger
        self._unit = unit
        self._kinds: dict[Hashable, Kind] = {}
        nothing = self.kind_of(Site(Hardware(0, 0)))
        ledger.nodes = [
            Node(name, at, 1 << at, nothing, nothing.capacity, nothing.capacity)
            for at, name in enumerate(names)
        ]
        self.by_name = {node.name: node for node in ledger.nodes}
        self.labels = LabelIndex(len(ledger.nodes))
        self.groups: Partition[str] = Partition()
        self.empties: Partition[tuple[Kind, Room]] = Partition()
        self.open = self.waiting = self.arriving = 0  # `open` includes `waiting`
        self.updates = 0
        self._sites: dict[Node, Site] = {}
        self._scopes: dict[Terms, dict[str, Scope]] = {}
        self._like_scopes: dict[Hashable, dict[str, Scope]] = {}
        self._admitting: dict[Hashable, tuple[int, int]] = {}

    def kind_of(self, site: Site) -> Kind:
        traits = Kind.traits(site.hardware, site.policy)
        if (kind := self._kinds.get(traits)) is None:
            kind = self._kinds[traits] = Kind(site.hardware, site.policy, self._unit)
        return kind

    def site(self, node: Node) -> Site | None:
        return self._sites.get(node)

    def reshapes(self, node: Node, site: Site) -> bool:
        """Whether the node's bookings have to be taken off before it becomes this site."""
        old = self._sites.get(node)
        return old is None or _shape(old) != _shape(site)

    def update(self, node: Node, site: Site) -> None:
        known = self._sites.get(node)
        if self.reshapes(node, site):
            old = (node.kind, node.empty) if known else None
            node.kind = self.kind_of(site)
            node.empty = node.kind.without(site.unusable, *site.taken)
            self._ledger.set_room(node, node.empty)
            self.empties.move(node.bit, old, (node.kind, node.empty))
            self.groups.move(node.bit, node.group, site.group)
        self.labels.relabel(node.index, site.labels)
        if node.taints != site.taints:
            self.labels.retaint(node.bit, node.taints, site.taints)
        node.group, node.labels, node.taints = site.group, site.labels, site.taints
        self._toggle(node.bit, known.service if known else "closed")
        self._toggle(node.bit, site.service)
        self._sites[node] = site
        self.updates += 1
        if self._admitting:
            for cache in (self._scopes, self._like_scopes, self._admitting):
                cache.clear()

    def _toggle(self, bit: int, service: Service) -> None:
        if service in ("open", "waiting"):
            self.open ^= bit
        if service == "waiting":
            self.waiting ^= bit
        elif service == "arriving":
            self.arriving ^= bit

    def capacity(self, group: str) -> int:
        """The GPUs of the group's nodes that are in service."""
        serving = self.groups.get(group, 0) & (self.open | self.arriving)
        return sum(
            kind.free_gpus(empty) * (mask & serving).bit_count()
            for (kind, empty), mask in self.empties.items()
        )

    def scopes(self, terms: Terms) -> dict[str, Scope]:
        """By group, for each in which the job would fit if nothing else ran."""
        if (scopes := self._scopes.get(terms)) is None:
            key = reach_of(terms)
            if (scopes := self._like_scopes.get(key)) is None:
                mask = self.open | self.arriving
                scopes = self.scopes_among(terms, mask if terms.preemptible else mask & ~self.waiting)
            self._scopes[terms] = self._like_scopes[key] = scopes
        return scopes

    def scopes_among(self, terms: Terms, mask: int) -> dict[str, Scope]:
        admitting, avoided = self._admitting_of(terms)
        mask &= admitting
        scopes = (
            self._scope(terms, group, mask & self.groups[group], avoided) for group in sorted(self.groups)
        )
        return {scope.group: scope for scope in scopes if scope}

    def _admitting_of(self, terms: Terms) -> tuple[int, int]:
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
            mask = sum(each for each in domains if self.fits_if_empty(terms.request, each, terms.replicas))
        by_charge: dict[int, int] = {}
        smallest = []
        for (kind, empty), nodes in self.empties.items():
            if nodes & mask and kind.fit(empty, terms.request):
                least, most = kind.charges(terms.request)
                smallest.append(least)
                by_charge[most] = by_charge.get(most, 0) | nodes & mask
        levels, mask = [], 0
        for charge in sorted(by_charge):
            mask |= by_charge[charge]
            levels.append((charge * terms.replicas, mask))
        return Scope(group, mask, avoided, min(smallest) * terms.replicas, tuple(levels)) if mask else None

    def domains(self, terms: Terms, mask: int) -> list[int]:
        """The sets of nodes that a gang has to stay within."""
        if not terms.same_label:
            return [mask]
        values = self.labels.values(terms.same_label)
        return [found for value in sorted(values) if (found := values[value] & mask)]

    def fits_if_empty(self, request: Request, mask: int, replicas: int) -> bool:
        """Whether these nodes, if empty, would have room for so many replicas."""
        counts = (
            found.bit_count() * kind.count(empty, request, replicas)
            for (kind, empty), nodes in self.empties.items()
            if (found := nodes & mask)
        )
        return sum(counts) >= replicas
