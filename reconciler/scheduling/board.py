"""All that the scheduler works on: nodes, accounts, the queue, and who has booked what."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Literal

from reconciler.model.desired import Cluster, Project
from reconciler.model.jobs import Job
from reconciler.model.records import Hold, Placement
from reconciler.scheduling.accounts import Account, Accounts
from reconciler.scheduling.backlog import Backlogs
from reconciler.scheduling.fair_share import Amount, fair_shares
from reconciler.scheduling.ledger import Ledger, Node, Spot
from reconciler.scheduling.packing import Packer
from reconciler.scheduling.portions import Portions
from reconciler.scheduling.queue import Lane, Queue, Ticket
from reconciler.scheduling.rooms import Room
from reconciler.scheduling.sites import Sites


@dataclass(eq=False, slots=True)
class Booking:
    """A job's room. A `draft` is a decision of the pass in progress, and costs nothing to take back."""

    id: str
    job: Job
    account: Account
    spots: list[Spot]
    state: Literal["running", "claimed", "draft", "stopping"]
    first_seen: int
    displaced: bool = False
    protected: bool = False  # may not be displaced
    started_at: float = 0.0
    serial: int = 0  # of its attempt
    epoch: int = 0
    sequence: int = 0  # rises with each booking; 0 while it isn't on the board
    charge: int = 0
    mask: int = 0  # its nodes, while it is on the board
    placed: tuple[Placement, ...] | None = None  # its spots as placements, once they have been asked for

    def ticket(self) -> Ticket:
        """Its old place in the queue."""
        return Ticket.of(self.id, self.job, self.first_seen, self.displaced or self.state == "running")

    def nodes(self) -> list[Node]:
        return list({node: None for node, _ in self.spots})

    def placements(self) -> tuple[Placement, ...]:
        if self.placed is None:
            self.placed = tuple([node.kind.placement(node.name, take) for node, take in self.spots])
        return self.placed

    def work(self, now: float) -> float:
        """What a stop would throw away. A job with no GPU counts for a little, so that age still orders it."""
        if self.state != "running":
            return -1.0
        return max(now - self.started_at, 0.0) * (self.charge / self.spots[0].node.kind.unit + 0.001)


class Board:
    def __init__(
        self,
        cluster: Cluster,
        projects: Mapping[str, Project],
        groups: Iterable[str],
        node_names: Iterable[str],
        unit: int,
        packer: Packer,
    ) -> None:
        self.unit = unit
        self.ledger = Ledger(packer)
        self.sites = Sites(cluster, self.ledger, node_names, unit)
        self.accounts = Accounts(projects, groups, unit)
        self.queue = Queue()
        self.backlogs = Backlogs(self.queue, self.sites, self.accounts)
        self.holds: dict[str, Hold] = {}
        self.portions = Portions()
        self.bookings: dict[str, Booking] = {}
        self.drafts: dict[Booking, None] = {}  # in the order decided
        self.on_node: defaultdict[Node, dict[Booking, list[Spot]]] = defaultdict(dict)
        self.of_account: defaultdict[Account, dict[Booking, None]] = defaultdict(dict)  # oldest first
        self.stopping: dict[str, Booking] = {}  # not in the ledger, though their processes still exist
        self.stopping_on: dict[Node, dict[Booking, list[Spot]]] = {}
        self.sequence = 0
        self.priorities: defaultdict[Account, dict[int, int]] = defaultdict(dict)  # its bookings, counted
        self._in_matrix: Counter[str] = Counter()
        self._present_in_matrix: Counter[str] = Counter()
        self._excess: dict[Account, set[Booking]] = {}
        self._shares: tuple[object, dict[Account, Amount]] = None, {}
        self._whole_shares: dict[Account, int] = {}

    def book(self, booking: Booking, *, taken: bool = False) -> None:
        """`taken`: its spots are already off the ledger."""
        self.sequence += 1
        booking.sequence = self.sequence
        booking.charge = booking.mask = 0
        self.bookings[booking.id] = booking
        self.of_account[booking.account][booking] = None
        if booking.state == "draft":
            self.drafts[booking] = None
        for spot in booking.spots:
            booking.charge += spot.take.charge
            booking.mask = booking.mask | spot.node.bit if booking.mask else spot.node.bit
            self.on_node[spot.node].setdefault(booking, []).append(spot)
            if not taken:
                self.ledger.take(spot)
        self._count(booking, 1)

    def release(self, booking: Booking, *, given: bool = False) -> None:
        """`given`: its spots are already back on the ledger."""
        booking.sequence = 0
        del self.bookings[booking.id]
        self.drafts.pop(booking, None)
        del self.of_account[booking.account][booking]
        for spot in booking.spots:
            self.on_node[spot.node].pop(booking, None)
            if not given:
                self.ledger.give(spot)
        self._count(booking, -1)

    def requeue(self, booking: Booking, *, given: bool = False) -> Lane:
        self.release(booking, given=given)
        return self.queue.add(booking.ticket())

    def move(self, booking: Booking, moves: list[tuple[Spot, Spot]]) -> None:
        """Notes that replicas of a draft have been moved on the ledger, each from one spot to another."""
        self._count(booking, -1)
        booking.placed = None
        for old, new in moves:
            if old is new:
                continue
            booking.spots[booking.spots.index(old)] = new
            booking.charge += new.take.charge - old.take.charge
            self.on_node[old.node][booking].remove(old)
            if not self.on_node[old.node][booking]:
                del self.on_node[old.node][booking]
            self.on_node[new.node].setdefault(booking, []).append(new)
        booking.mask = sum(node.bit for node in booking.nodes())
        self._count(booking, 1)

    def _count(self, booking: Booking, sign: int) -> None:
        account, job = booking.account, booking.job
        account.charge(sign * booking.charge)
        priorities, priority = self.priorities[account], job.terms.priority
        if left := priorities.get(priority, 0) + sign:
            priorities[priority] = left
        else:
            del priorities[priority]
        if not job.terms.preemptible:
            account.firm += sign * booking.charge
            self._excess.pop(account, None)
        if job.max_parallel:
            self._in_matrix[job.matrix] += sign
        if booking.state == "running":
            self._count_present(booking, sign)

    def _count_present(self, booking: Booking, sign: int) -> None:
        for limit in booking.account.limits:
            limit.present += sign * booking.charge
        if booking.job.max_parallel:
            self._present_in_matrix[booking.job.matrix] += sign

    def confirm(self, booking: Booking, state: Literal["running", "claimed"]) -> None:
        """A draft has become a claim or a start, or a claim a start."""
        self.drafts.pop(booking, None)
        self._excess.pop(booking.account, None)
        if state == "running" and booking.state != "running":
            self._count_present(booking, 1)
        booking.state = state

    def add_stopping(self, booking: Booking) -> None:
        booking.charge = sum(spot.take.charge for spot in booking.spots)
        self.stopping[booking.id] = booking
        for spot in booking.spots:
            self.stopping_on.setdefault(spot.node, {}).setdefault(booking, []).append(spot)
        self._count_present(booking, 1)

    def drop_stopping(self, booking: Booking) -> None:
        del self.stopping[booking.id]
        for node in booking.nodes():
            del self.stopping_on[node][booking]
            if not self.stopping_on[node]:
                del self.stopping_on[node]
        self._count_present(booking, -1)

    def matrix_room(self, job: Job, most: int = 1) -> int:
        """How many more jobs of its matrix may run, up to `most`."""
        return max(min(job.max_parallel - self._in_matrix[job.matrix], most), 0) if job.max_parallel else most

    def matrix_is_overfull(self, job: Job) -> bool:
        return job.max_parallel is not None and self._in_matrix[job.matrix] > job.max_parallel

    def excess(self, account: Account) -> set[Booking]:
        """The newest jobs that aren't preemptible but no longer fit the quota, and so count as preemptible."""
        if account.firm <= account.quota:
            return set()
        if account not in self._excess:
            firm = [
                each for each in self.of_account[account] if each.charge and not each.job.terms.preemptible
            ]
            firm.sort(key=lambda each: (each.state != "running", each.serial, each.id))
            excess = self._excess[account] = set()
            over = account.firm - account.quota
            while over > 0:
                over -= firm[-1].charge
                excess.add(firm.pop())
        return self._excess[account]

    def is_preemptible(self, booking: Booking) -> bool:
        return booking.job.terms.preemptible or booking in self.excess(booking.account)

    def can_start(self, booking: Booking) -> bool:
        """Whether the room that it has booked is free at this moment: room frees only on a confirmed exit."""
        job = booking.job
        if booking.id in self.stopping:
            return False
        if job.max_parallel and self._present_in_matrix[job.matrix] >= job.max_parallel:
            return False
        for limit in booking.account.limits if booking.charge else ():
            if limit.present + booking.charge > limit.most:
                return False
        if booking.mask & self.sites.open != booking.mask:
            return False
        return not self.stopping_on or all(
            self._free_now(booking, node) for node in booking.nodes() if node in self.stopping_on
        )

    def _free_now(self, booking: Booking, node: Node) -> bool:
        here = self.on_node[node]
        room = node.empty
        for other, spots in (*here.items(), *self.stopping_on[node].items()):
            if other.state in ("running", "stopping"):
                room = less_all(room, spots)
        return holds_all(room, here[booking])

    def fair_shares(self) -> dict[Account, Amount]:
        """A job that could run in several groups counts as demand in each."""
        demand = {account: account.used for account in self.accounts.all if not account.children}
        for leaf, entries in self.backlogs.by_leaf().items():
            demand[leaf] += sum(
                scope.smallest * self.matrix_room(lane.tickets[0].job, len(lane.tickets))
                if asked is None
                else asked
                for _, lane, scope, asked in entries
            )
        capacities = [self.sites.capacity(group) for group in self.accounts.roots]
        elsewhere = [limit.used - each.used for each in self.accounts.all for limit in each.own_limits]
        inputs = (capacities, list(demand.values()), elsewhere)
        if self._shares[0] == inputs:  # starts and stops move demand about, but seldom change it
            return self._shares[1]
        shares: dict[Account, Amount] = {}
        for root, capacity in zip(self.accounts.roots.values(), capacities, strict=True):
            shares |= fair_shares(root, capacity, demand)
        self._shares, self._whole_shares = (inputs, shares), {}
        return shares

    def whole_shares(self) -> dict[Account, int]:
        """Rounded up, which is the same to whole amounts, and far quicker to compare."""
        shares = self.fair_shares()
        self._whole_shares = self._whole_shares or {account: ceil(share) for account, share in shares.items()}
        return self._whole_shares


def less_all(room: Room, spots: Iterable[Spot]) -> Room:
    for spot in spots:
        room = room.less(spot.take)
    return room


def plus_all(room: Room, spots: Iterable[Spot]) -> Room:
    for spot in spots:
        room = room.plus(spot.take)
    return room


def holds_all(room: Room, spots: Iterable[Spot]) -> bool:
    for spot in spots:
        if not room.holds(spot.take):
            return False
        room = room.less(spot.take)
    return True
