"""Keeps as many GPUs as a reservation names from the jobs that couldn't be displaced in time.

They are where its project runs, then on as few nodes as possible, and of those on the busiest, which leaves the free
room to everybody. Before its start, only those of the project's jobs count that are sure to run then. So reservations
that follow each other keep the same nodes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import reduce
from heapq import heappop, heappush
from math import inf
from operator import or_
from typing import TYPE_CHECKING, NamedTuple

from reconciler.model.jobs import Job, Request, Terms
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.capacity import Node

if TYPE_CHECKING:
    from reconciler.scheduling.reservations import Reserved
    from reconciler.scheduling.state import SchedulerState

_ONE_GPU = Terms(Request(gpus=1))


class _Stayer(NamedTuple):
    """A job's part of one node, while it can't be displaced."""

    project: str
    until: float
    charge: int


class _Order(NamedTuple):
    is_special: bool  # not every job could use it
    minus_lendable: int
    free: int
    minus_index: int


class KeptGpus:
    """Chooses them for all reservations, at one moment."""

    def __init__(self, state: "SchedulerState", coming: "list[Reserved]") -> None:
        """`coming` is by rank."""
        self._state, self._coming, index = state, coming, state.nodes
        self._keepers: defaultdict[Node, list[Reserved]] = defaultdict(list)
        self._serving = reduce(or_, [each.nodes for each in coming], 0) & (index.open | index.arriving)
        self._stayers = {node: self._stayers_on(node) for node in state.capacity.nodes_in(self._serving)}
        self._stayers_of: defaultdict[str, list[tuple[Node, _Stayer]]] = defaultdict(list)
        plain = sum(scope.mask for scope in index.scopes(_ONE_GPU).values())
        self._at_best: dict[Node, _Order] = {}  # for a project that has no job there
        for node, stayers in self._stayers.items():
            gpus = node.type.free_gpus(node.empty)
            for each in stayers:
                self._stayers_of[each.project].append((node, each))
                gpus -= each.charge if each.until == inf else 0
            free = node.type.free_gpus(node.free)
            self._at_best[node] = _Order(not node.bit & plain, -gpus, free, -node.index)
        hopeful = (node for node, order in self._at_best.items() if order.minus_lendable < 0)
        self._best_first = sorted(hopeful, key=self._at_best.__getitem__)
        for reserved in coming:
            self._keep(reserved)

    def next_change(self) -> float:
        """When time alone makes more GPUs lendable, as a job has had its `minRuntime`."""
        needed_at = min(map(self._needed_at, self._coming), default=inf)
        ends = (each.until for stayers in self._stayers.values() for each in stayers)
        return min((until for until in ends if until > needed_at), default=inf)

    def closed_to(self, job: Job) -> dict[str, int]:
        """By reservation, the nodes that a job may not start on."""
        state, request = self._state, job.terms.request
        account = next(iter(state.accounts.by_project[job.project].values()))
        until = safe_until(job, account, state.now)
        closed = {}
        for each in self._coming if until > state.now else ():
            if job.project not in each.projects and until > each.terms.start:
                closed[each.terms.name] = each.whole_nodes | sum(
                    node.bit
                    for node in each.shared_nodes
                    if request.gpus
                    and node.type.charges(request)[1] * job.terms.replicas
                    > self._lendable(node, self._stayers_on(node), each, job.project) - each.kept[node]
                )
        return closed

    def _needed_at(self, reserved: "Reserved") -> float:
        return max(reserved.terms.start, self._state.now)

    def _stayers_on(self, node: Node) -> list[_Stayer]:
        state, found = self._state, []
        for booking, replicas in state.on_node[node].items():
            is_firm = not state.is_preemptible(booking)
            if is_firm or booking.account.min_runtime:
                start = min(booking.started_at, state.now)
                until = safe_until(booking.job, booking.account, start, is_excess=not is_firm)
                charge = sum(each.allocation.charge for each in replicas)
                found.append(_Stayer(booking.job.project, until, charge))
        return found

    def _keep(self, reserved: "Reserved") -> None:
        reserved.kept, reserved.missing = {}, reserved.terms.gpus * self._state.unit
        reserved.whole_nodes, reserved.shared_nodes = 0, []
        for node, lendable in self._in_order(reserved):
            if (part := min(lendable, reserved.missing)) > 0:
                reserved.missing -= part
                reserved.kept[node] = part
                self._keepers[node].append(reserved)
                if part == node.type.free_gpus(node.empty):
                    reserved.whole_nodes |= node.bit
                else:
                    reserved.shared_nodes.append(node)
            if not reserved.missing:
                return

    def _in_order(self, reserved: "Reserved") -> Iterator[tuple[Node, int]]:
        """Nodes, with what each could lend. It looks at no more of them than are asked for."""
        nodes = self._state.capacity.nodes
        left = (
            reserved.nodes & self._serving & ~reduce(or_, [each.whole_nodes for each in reserved.rivals], 0)
        )

        def order(node: Node) -> _Order:
            lendable = self._lendable(node, self._stayers[node], reserved)
            return self._at_best[node]._replace(minus_lendable=-lendable)

        def with_lendable(found: _Order) -> tuple[Node, int]:
            return nodes[-found.minus_index], -found.minus_lendable

        own = {nodes[at]: gpus for at, gpus in self._own_gpus(reserved).items() if nodes[at].bit & left}
        for _, found in sorted((-gpus, order(node)) for node, gpus in own.items()):
            yield with_lendable(found)
        seen: list[_Order] = []
        for node in self._best_first:
            if node.bit & left and node not in own:
                heappush(seen, order(node))
                while seen and seen[0] <= self._at_best[node]:
                    yield with_lendable(heappop(seen))
        yield from map(with_lendable, sorted(seen))

    def _own_gpus(self, reserved: "Reserved") -> Counter[int]:
        """By the node's index."""
        own = Counter[int]()
        if reserved.terms.start <= self._state.now:
            for leaf in reserved.leaves:
                own.update(leaf.gpus_on)
            return own
        for project in reserved.projects:
            for node, each in self._stayers_of.get(project, ()):
                if each.charge and each.until > reserved.terms.start:
                    own[node.index] += each.charge
        return own

    def _lendable(self, node: Node, stayers: list[_Stayer], reserved: "Reserved", asking: str = "") -> int:
        """The node's GPUs, less those of jobs that stay, and those that rivals keep, but for the asking project."""
        needed_at, staying = self._needed_at(reserved), dict[str, int]()
        for project, until, charge in stayers:
            if until > needed_at and project not in reserved.projects:
                staying[project] = staying.get(project, 0) + charge
        gpus = node.type.free_gpus(node.empty)
        for rival in self._keepers.get(node, ()):
            if rival in reserved.rivals and asking not in rival.projects:  # its own jobs are in what it keeps
                own = sum(staying.pop(each) for each in list(staying) if each in rival.projects)
                gpus -= max(rival.kept[node], own)
        return gpus - sum(staying.values())


def safe_until(job: Job, account: Account, start: float, *, is_excess: bool = False) -> float:
    """When a job that starts then can be displaced or has ended. `is_excess`: its quota no longer protects it."""
    safe_for = account.min_runtime if job.terms.preemptible or is_excess else inf
    return min(start + safe_for, job.latest_end(start))
