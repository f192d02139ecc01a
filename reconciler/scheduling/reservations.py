"""What reservations mean for the other rules. `reserved_turns` is how a project claims one.

A reservation names an amount, and no nodes. While it is in force, the project's jobs on matching nodes use it: first
those that aren't preemptible, then the oldest. Those GPUs are added to the project's quota, and a job that fits in the
reservation is *covered*: no other project displaces it.

What the project doesn't use is lent, before the start too. So that it can be taken back, as many GPUs are *kept* from
jobs that couldn't be displaced in time (`kept_gpus`). Both are worked out afresh from the bookings for each round, so
nothing has to be stored. Where reservations compete, the one with the fewest matching nodes comes first.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import reduce
from math import inf
from operator import or_
from typing import TYPE_CHECKING

from msgspec import Struct, field
from msgspec.structs import replace

from reconciler.model.desired import Reservation
from reconciler.model.jobs import Job
from reconciler.scheduling.accounts import Account, Limit
from reconciler.scheduling.capacity import Node
from reconciler.scheduling.kept_gpus import KeptGpus

if TYPE_CHECKING:
    from reconciler.scheduling.state import Booking, SchedulerState


class Reserved(Struct, eq=False):
    """A reservation that hasn't ended."""

    terms: Reservation
    leaves: dict[Account, None]  # of its project, or of a department's projects
    projects: frozenset[str]
    nodes: int = 0  # that match
    rank: int = 0
    rivals: "set[Reserved]" = set()  # those that come before it, and overlap it in time
    unused: int = 0  # 0 before its start
    preemptible_use: Counter[Account] = field(default_factory=Counter)  # departments' too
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
        self._in_force: defaultdict[Account, list[Reserved]] = defaultdict(list)  # by top-level account
        self._kept: KeptGpus | None = None
        self._ranked_for: object = None
        self._refreshed_for: object = None

    def declare(self, reservations: Iterable[Reservation], now: float) -> None:
        accounts = self._state.accounts
        for terms in reservations:
            if terms.end > now:
                tops = (accounts.by_key[f"{group}/{terms.project}"] for group in accounts.roots)
                own = {leaf: None for top in tops for leaf in top.leaves}
                self.coming.append(Reserved(terms, own, frozenset(leaf.name for leaf in own)))
        self.refresh()

    def refresh(self) -> None:
        state = self._state
        if not self.coming or self._refreshed_for == (state.now, state.nodes.updates, state.booking_changes):
            return
        self._refreshed_for = state.now, state.nodes.updates, state.booking_changes
        before = {each: each.kept for each in self.coming}
        self.coming = [each for each in self.coming if each.terms.end > state.now]
        if self._ranked_for != (state.nodes.updates, len(self.coming)):
            self._ranked_for = state.nodes.updates, len(self.coming)
            self._rank()
        self._cover()
        self._kept = KeptGpus(state, self.coming) if self.coming else None
        for each, kept in before.items():
            has_moved = each.kept != kept or each.terms.end <= state.now
            # On a node that it shares, a job may have had its `minRuntime`.
            state.changes.freed |= sum(node.bit for node in (kept if has_moved else each.shared_nodes))
        state.changes.touched = -1  # time alone can close nodes to a job that holds them

    def next_change(self) -> float:
        return self._kept.next_change() if self._kept else inf

    def _rank(self) -> None:
        index = self._state.nodes
        in_pools = sum(index.groups.values())
        for each in self.coming:
            each.nodes = index.labels.selected(each.terms.constraints) & in_pools
        self.coming.sort(key=lambda each: (each.nodes.bit_count(), each.terms.start, each.terms.name))
        for rank, each in enumerate(self.coming):
            each.rank = rank
            each.rivals = {other for other in self.coming[:rank] if other.terms.overlaps(each.terms)}

    def _cover(self) -> None:
        state, was_covered, self.covered = self._state, self.covered, {}
        added: Counter[Account] = Counter()
        counted: Counter[Booking] = Counter()  # a job may need two reservations of its project
        self._in_force.clear()
        for each in self.coming:
            if each.terms.start > state.now:
                continue
            for top in {leaf.path[0] for leaf in each.leaves}:
                self._in_force[top].append(each)
            each.unused, before, each.preemptible_use = (
                each.terms.gpus * state.unit,
                each.preemptible_use,
                Counter(),
            )
            own = [job for leaf in each.leaves for job in state.of_account[leaf] if job.charge]
            for job in sorted(
                own, key=lambda job: (job.job.terms.preemptible, job.state != "running", job.serial)
            ):
                if job.mask & each.nodes == job.mask and (
                    part := min(job.charge - counted[job], each.unused)
                ):
                    added[job.account] += part
                    counted[job] += part
                    self.use(each, job, part, is_covered=counted[job] == job.charge)
            if each.preemptible_use != before:
                state.changes.relieved.update(dict.fromkeys(each.leaves, inf))
        for leaf in list(self._added | added):
            self.add_to_quota(leaf, added[leaf] - self._added[leaf])
        for job_id, reserved in was_covered.items():
            if self.covered.get(job_id) is not reserved and (booking := state.bookings.get(job_id)):
                state.changes.exposed |= booking.mask

    def use(self, reserved: Reserved, booking: "Booking", part: int, *, is_covered: bool) -> None:
        reserved.unused -= part
        if is_covered:
            self.covered[booking.id] = reserved
        for account in booking.account.path if booking.job.terms.preemptible else ():
            reserved.preemptible_use[account] += part

    def add_to_quota(self, leaf: Account, amount: int) -> None:
        if amount:
            self._added[leaf] += amount
            self._state.change_quota(leaf, amount)

    def closed_to(self, job: Job) -> dict[str, int]:
        """By reservation, the nodes that a job may not start on, since it couldn't be displaced in time."""
        return self._kept.closed_to(job) if self._kept else {}

    def open_to(self, job: Job, account: Account, charge: int) -> int:
        """The nodes that the reservations leave to a job."""
        nodes = ~reduce(or_, self.closed_to(job).values(), 0)
        return nodes if job.terms.preemptible or not charge else nodes & self._with_quota_for(account, charge)

    def _with_quota_for(self, leaf: Account, charge: int) -> int:
        """Where a job that isn't preemptible has the quota.

        What preemptible jobs have added to that counts only where it would take their place in the reservation.
        Otherwise both would be safe, on twice as many GPUs as are reserved.
        """
        in_force, nodes = self._in_force.get(leaf.path[0], ()), -1
        if not in_force or any(quota.excess(charge) > 0 for quota in leaf.quotas):
            return nodes  # the limit is the reason to give, if it waits
        for account, quota in zip(leaf.path, self.quotas_elsewhere(leaf), strict=True):
            if (lacking := quota.excess(charge)) > 0:
                enough = [each.nodes for each in in_force if each.preemptible_use[account] >= lacking]
                nodes &= reduce(or_, enough, 0)
        return nodes

    def quotas_elsewhere(self, leaf: Account) -> list[Limit]:
        """Its `quotas`, without what preemptible jobs have added."""
        in_force = self._in_force.get(leaf.path[0], ())
        return [
            replace(quota, most=quota.most - sum(each.preemptible_use[account] for each in in_force))
            for account, quota in zip(leaf.path, leaf.quotas, strict=True)
        ]
