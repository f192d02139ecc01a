"""What reservations mean for the other rules. `reserved_turns` is how a project claims one.

A reservation names an amount, and no nodes. While it is in force, the project's jobs on matching nodes use it: first
those that aren't preemptible, then the oldest. Those GPUs are added to the project's quota, and a job that fits in the
reservation is *covered*: no other project displaces it.

What the project doesn't use is lent, before the start too. So that it can be taken back, as many GPUs are *kept* from
jobs that couldn't be displaced in time (`kept_gpus`). Both are worked out afresh from the bookings for each round, so
nothing has to be stored. Where reservations compete, the one with the fewest matching nodes comes first.
"""

from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct

from reconciler.model.desired import Reservation
from reconciler.model.jobs import Job
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.capacity import Node
from reconciler.scheduling.kept_gpus import KeptGpus, safe_until

if TYPE_CHECKING:
    from reconciler.scheduling.booking import Booking
    from reconciler.scheduling.state import SchedulerState


class Reserved(Struct, eq=False):
    """A reservation that hasn't ended."""

    terms: Reservation
    leaves: dict[Account, None]  # of its project, or of a department's projects
    projects: frozenset[str]
    nodes: int = 0  # that match
    rank: int = 0
    rivals: "set[Reserved]" = set()  # those that come before it, and overlap it in time
    unused: int = 0  # 0 before its start
    firm_left: int = 0  # likewise, if only the jobs that aren't preemptible count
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
        self.users: dict[
            str, Reserved
        ] = {}  # those jobs, and the ones that a reservation covers only in part
        self._added: Counter[Account] = Counter()  # to each quota
        self._added_firm: Counter[Account] = Counter()
        self._kept: KeptGpus | None = None
        self._ranked_for: object = None
        self._refreshed_for: object = None

    def declare(self, reservations: Iterable[Reservation], now: float) -> None:
        accounts = self._state.accounts
        for terms in reservations:
            if terms.end > now:
                tops = (accounts.by_key.get(f"{group}/{terms.project}") for group in accounts.roots)
                own = {leaf: None for top in tops if top for leaf in top.leaves}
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
        were_users, self.users = self.users, {}
        added, added_firm = Counter[Account](), Counter[Account]()
        counted: Counter[Booking] = Counter()  # a job may need two reservations of its project
        for each in self.coming:
            each.unused = each.firm_left = (
                each.terms.gpus * state.unit if each.terms.start <= state.now else 0
            )
            own = [job for leaf in each.leaves if each.unused for job in state.of_account[leaf] if job.charge]
            for job in sorted(own, key=_order_of_use):
                if job.mask & each.nodes == job.mask and (
                    part := min(job.charge - counted[job], each.unused)
                ):
                    each.unused -= part
                    added[job.account] += part
                    if not job.job.terms.preemptible:
                        each.firm_left -= part
                        added_firm[job.account] += part
                    counted[job] += part
                    self.users[job.id] = each
                    if counted[job] == job.charge:
                        self.covered[job.id] = each
        for leaf in list(self._added | added):
            self.add_to_quota(
                leaf, added[leaf] - self._added[leaf], added_firm[leaf] - self._added_firm[leaf]
            )
        for job_id in were_users:
            is_as_safe = job_id in self.users and self.covered.get(job_id) is was_covered.get(job_id)
            if not is_as_safe and (booking := state.bookings.get(job_id)):
                state.changes.exposed |= booking.mask

    def add_to_quota(self, leaf: Account, amount: int, firm: int) -> None:
        """`firm`: to that for jobs that aren't preemptible."""
        if amount or firm:
            self._added[leaf] += amount
            self._added_firm[leaf] += firm
            self._state.change_quota(leaf, amount, firm)

    def closed_to(self, job: Job) -> dict[str, int]:
        """By reservation, the nodes that a job may not start on, since it couldn't be displaced in time."""
        return self._kept.closed_to(job) if self._kept else {}

    def has_become_too_late(self, promise: "Booking", since: float) -> bool:
        """Whether a job that would have been gone in time, had it started when it was promised room, now wouldn't."""
        if not self.coming:
            return False
        then, now = (safe_until(promise.job, promise.account, start) for start in (since, self._state.now))
        return any(
            each.missing and each.nodes & promise.mask and then <= each.terms.start < now
            for each in self.coming
            if promise.job.project not in each.projects and now > self._state.now
        )


def _order_of_use(job: "Booking") -> tuple[bool, bool, int]:
    return job.job.terms.preemptible, job.state != "running", job.serial
