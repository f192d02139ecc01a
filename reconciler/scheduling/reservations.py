"""What reservations mean for the other rules. `reserved_turns` is how a project claims one.

A reservation names an amount, and no nodes. While it is in force, the project's jobs on matching nodes use it, the
oldest first. Those GPUs are added to the project's quota, and a job that fits in the reservation is *covered*: no other
project displaces it.

What the project doesn't use is lent, before the start too. So that it can be taken back, as many GPUs are *kept* from
jobs that couldn't be displaced in time. They are where the project runs, then on as few nodes as possible, and of those
on the busiest, which leaves the free room to everybody. Both are worked out afresh from the bookings for each round, so
nothing has to be stored. Where reservations compete, the one with the fewest matching nodes comes first.
"""

from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct

from reconciler.model.desired import Reservation
from reconciler.model.jobs import Job, Request, Terms
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.capacity import Node

if TYPE_CHECKING:
    from reconciler.scheduling.state import Booking, SchedulerState

_ONE_GPU = Terms(Request(gpus=1))


class Reserved(Struct, eq=False):
    """A reservation that hasn't ended."""

    terms: Reservation
    leaves: dict[Account, None]  # of its project, or of a department's projects
    projects: frozenset[str]
    nodes: int = 0  # that match
    rank: int = 0
    unused: int = 0  # 0 before its start
    rivals: "list[Reserved]" = []  # those that come before it, and overlap it in time
    kept: dict[Node, int] = {}
    whole_nodes: int = 0  # those of which all is kept
    shared_nodes: list[Node] = []  # the others
    missing: int = 0  # GPUs that it couldn't be sure of


class Reservations:
    """The reservations that are in force or still to come."""

    def __init__(self, state: "SchedulerState") -> None:
        self._state = state
        self.coming: list[Reserved] = []  # by rank
        self.covered: dict[str, Reserved] = {}  # by job
        self._added: Counter[Account] = Counter()  # to each quota

    def declare(self, reservations: Iterable[Reservation], now: float) -> None:
        for terms in reservations:
            if terms.end > now:
                leaves = self._state.queue.backlogs
                own = {leaf: None for leaf in leaves if any(each.name == terms.project for each in leaf.path)}
                self.coming.append(Reserved(terms, own, frozenset(leaf.name for leaf in own)))
        self.refresh()

    def refresh(self) -> None:
        if not self.coming:
            return
        state, before = self._state, {each: each.kept for each in self.coming}
        self.coming = [each for each in self.coming if each.terms.end > state.now]
        in_pools = sum(state.nodes.groups.values())
        for each in self.coming:
            each.nodes = state.nodes.labels.selected(each.terms.constraints) & in_pools
        self.coming.sort(key=lambda each: (each.nodes.bit_count(), each.terms.start, each.terms.name))
        self._cover()
        for rank, each in enumerate(self.coming):
            each.rank = rank
            each.rivals = [other for other in self.coming[:rank] if other.terms.overlaps(each.terms)]
            self._keep(each)
        for each, kept in before.items():
            if each.kept != kept or each.terms.end <= state.now:
                state.changes.freed |= sum(node.bit for node in kept)
            state.changes.freed |= sum(
                node.bit for node in each.shared_nodes
            )  # a `minRuntime` may have passed
        state.changes.touched = -1  # time alone can close nodes to a job that holds them

    def _cover(self) -> None:
        state, was_covered, self.covered = self._state, self.covered, {}
        added: Counter[Account] = Counter()
        counted: Counter[Booking] = Counter()  # a job may need two reservations of its project
        for each in self.coming:
            each.unused = each.terms.gpus * state.unit if each.terms.start <= state.now else 0
            own = [job for leaf in each.leaves if each.unused for job in state.of_account[leaf] if job.charge]
            for job in sorted(own, key=lambda job: (job.state != "running", job.serial)):
                if job.mask & each.nodes == job.mask and (
                    part := min(job.charge - counted[job], each.unused)
                ):
                    each.unused -= part
                    added[job.account] += part
                    counted[job] += part
                    if counted[job] == job.charge:
                        self.covered[job.id] = each
        for leaf in list(self._added | added):
            self.add_to_quota(leaf, added[leaf] - self._added[leaf])
        for job_id in was_covered.keys() - self.covered.keys():
            if booking := state.bookings.get(job_id):
                state.changes.exposed |= booking.mask

    def add_to_quota(self, leaf: Account, amount: int) -> None:
        if amount:
            self._added[leaf] += amount
            self._state.change_quota(leaf, amount)

    def _keep(self, reserved: Reserved) -> None:
        state, index = self._state, self._state.nodes
        serving = state.capacity.nodes_in(reserved.nodes & (index.open | index.arriving))
        lendable = {node: self._lendable(node, reserved, reserved.rivals) for node in serving}
        plain = sum(scope.mask for scope in index.scopes(_ONE_GPU).values())  # any job could use them
        own: Counter[int] = sum((Counter(leaf.gpus_on) for leaf in reserved.leaves), Counter())

        def order(node: Node) -> tuple[int, bool, int, int, int]:
            free = node.type.free_gpus(node.free)
            return -own[node.bit], not node.bit & plain, -lendable[node], free, -node.index

        reserved.kept, reserved.missing = {}, reserved.terms.gpus * state.unit
        reserved.whole_nodes, reserved.shared_nodes = 0, []
        for node in sorted(lendable, key=order):
            if (part := min(lendable[node], reserved.missing)) > 0:
                reserved.missing -= part
                reserved.kept[node] = part
                if part == node.type.free_gpus(node.empty):
                    reserved.whole_nodes |= node.bit
                else:
                    reserved.shared_nodes.append(node)

    def _lendable(self, node: Node, reserved: Reserved, rivals: list[Reserved]) -> int:
        """The node's GPUs, less those that the rivals keep, and those of jobs that can't be displaced in time."""
        state, staying = self._state, Counter[str]()
        for booking, replicas in state.on_node[node].items():
            safe_for = booking.account.min_runtime if state.is_preemptible(booking) else inf
            if safe_for and self._outstays(
                booking.job, min(booking.started_at, state.now), safe_for, reserved
            ):
                staying[booking.job.project] += sum(each.allocation.charge for each in replicas)
        gpus = node.type.free_gpus(node.empty)
        for rival in rivals:  # its own jobs are in what it keeps
            gpus -= max(rival.kept.get(node, 0), sum(staying.pop(each, 0) for each in rival.projects))
        return gpus - staying.total()

    def _outstays(self, job: Job, start: float, safe_for: float, reserved: Reserved) -> bool:
        needed_at = max(reserved.terms.start, self._state.now)
        return (
            job.project not in reserved.projects and min(start + safe_for, job.latest_end(start)) > needed_at
        )

    def closed_to(self, job: Job) -> dict[str, int]:
        """By reservation, the nodes that a job may not start on, since it couldn't be displaced in time."""
        state, request = self._state, job.terms.request
        account = next(iter(state.accounts.by_project[job.project].values()))
        safe_for = account.min_runtime if job.terms.preemptible else inf
        closed = {}
        for each in self.coming if safe_for else ():
            if self._outstays(job, state.now, safe_for, each):
                rivals = [rival for rival in each.rivals if job.project not in rival.projects]
                closed[each.terms.name] = each.whole_nodes | sum(
                    node.bit
                    for node in each.shared_nodes
                    if request.gpus
                    and node.type.charges(request)[1] * job.terms.replicas
                    > self._lendable(node, each, rivals) - each.kept[node]
                )
        return closed
