"""All that the scheduler works on: nodes, accounts, the queue, and who has booked what."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from math import inf
from operator import attrgetter
from typing import Literal

from reconciler.model.desired import Cluster, Project
from reconciler.model.jobs import Job
from reconciler.model.records import Hold
from reconciler.scheduling.accounts import Account, Accounts, Limit
from reconciler.scheduling.booking import Booking, OldestFirst
from reconciler.scheduling.capacity import CapacityIndex, Node, ReplicaPlacement, less_all
from reconciler.scheduling.changes import Changes
from reconciler.scheduling.cheap_victims import CheapVictims
from reconciler.scheduling.fair_share import FairShares
from reconciler.scheduling.nodes import NodeIndex, NodeInfo
from reconciler.scheduling.packing import Packer
from reconciler.scheduling.queue import Backlog, JobClass, Queue
from reconciler.scheduling.racks import Racks
from reconciler.scheduling.ranking import OwnerRanking, Ranking
from reconciler.scheduling.reservations import Reservations
from reconciler.scheduling.resources import FreeResources

_serial = attrgetter("serial")


def _has_room(booking: Booking, free: dict[Node, FreeResources]) -> bool:
    """On these of its nodes."""
    for replica in booking.replicas if free else ():
        if (node := replica.node) in free:
            if not free[node].holds(replica.allocation):
                return False
            free[node] = free[node].less(replica.allocation)
    return True


class SchedulerState:
    """The cluster as it will be once every stop is confirmed, with the indexes that the rules read."""

    def __init__(
        self,
        cluster: Cluster,
        projects: Mapping[str, Project],
        groups: Iterable[str],
        node_labels: Mapping[str, Mapping[str, str]],
        unit: int,
        packer: Packer,
        keeps_folders: bool,
        owner_starts: Mapping[str, int],
    ) -> None:
        """`keeps_folders`: a job's working folder stays on its node after the job has stopped."""
        self.unit = unit
        self.settings = cluster.fair_share
        self.keeps_folders = keeps_folders
        self.capacity = CapacityIndex(packer, unit)
        self.nodes = NodeIndex(cluster, self.capacity, node_labels, unit)
        self.racks = Racks(list(node_labels.values()))
        self.accounts = Accounts(projects, groups, unit)
        self.queue = Queue(self.nodes, self.accounts)
        self.owners = OwnerRanking(owner_starts, unit)
        self.changes = Changes(self.accounts)
        self.reservations = Reservations(self)
        self.holds: dict[str, Hold] = {}
        self.bookings: dict[str, Booking] = {}
        self.promised: deque[Booking] = deque()
        """By serial: the claims, and then the drafts in the order decided."""
        self.running: defaultdict[tuple[int, float], OldestFirst] = defaultdict(OldestFirst)
        """By charge and checkpoint interval. So each is in the order of the work at risk."""
        self.on_node: defaultdict[Node, dict[Booking, list[ReplicaPlacement]]] = defaultdict(dict)
        self.of_account: defaultdict[Account, dict[Booking, None]] = defaultdict(dict)
        self.priorities: defaultdict[Account, dict[int, int]] = defaultdict(dict)  # of its bookings, counted
        self.idle: dict[Booking, None] = {}
        # Their room counts as free, though their processes still exist.
        self.stopping: dict[str, Booking] = {}
        self.stopping_on: dict[Node, dict[Booking, list[ReplicaPlacement]]] = {}
        self.changed_use: set[Account] = set()  # since whoever records it last cleared this
        self._outranked: defaultdict[Account, dict[int, dict[Booking, None]]] = defaultdict(dict)
        self._loans: dict[str, dict[Booking, None]] = {}  # by the job whose held room they have borrowed
        self.exceeding_shares = 0  # bookings
        self.services = 0  # bookings of jobs with `restart: always`
        self.charged = 0  # to all accounts together
        self.booking_changes = 0
        self.now = -inf
        self.cheap = CheapVictims(self.settings.max_work_lost, self.capacity, self.on_node)
        self._ranking = Ranking(self.accounts.has_departments)
        self._unranked: set[Account] = set()
        self._fair_shares = FairShares()
        self._unshared: set[Account] = set()  # ranked anew since the fair shares were last updated
        self._excess: dict[Account, set[Booking]] = {}  # by top-level account

    def update_node(self, node: Node, info: NodeInfo) -> None:
        self.nodes.update(node, info)
        self._fair_shares.set_gpus({})
        self.changes.freed |= node.bit
        self.changes.touched = -1

    def book(self, booking: Booking, *, taken: bool = False) -> None:
        """`taken`: its replicas are already off the capacity index."""
        self._measure(booking)
        self.bookings[booking.id] = booking
        self.of_account[booking.account][booking] = None
        for replica in booking.replicas:
            if not (here := self.on_node[replica.node]):
                self.racks.toggle(replica.node.index)
            here.setdefault(booking, []).append(replica)
            booking.account.count_on(replica.node, replica.allocation.charge)
            if not taken:
                self.capacity.take(replica)
        self._count(booking, 1)
        self._index(booking)

    def release(self, booking: Booking) -> None:
        self._unindex(booking)
        self.cheap.discard(booking)
        self._note_booking(booking)
        del self.bookings[booking.id]
        del self.of_account[booking.account][booking]
        for replica in booking.replicas:
            if self.on_node[replica.node].pop(booking, None) and not self.on_node[replica.node]:
                self.racks.toggle(replica.node.index)
            booking.account.count_on(replica.node, -replica.allocation.charge)
            self.capacity.give(replica)
        self._count(booking, -1)

    def confirm(
        self,
        booking: Booking,
        state: Literal["running", "claimed"],
        serial: int,
        protected: bool,
        started_at: float = inf,
        checkpoint_interval: float = inf,
        is_idle: bool = False,
    ) -> None:
        """Books it as the records have it, or makes a draft a claim or a start, or a claim a start."""
        is_booked = booking.state == "draft" or self.bookings.get(booking.id) is booking
        if is_booked:
            is_same = booking.state == state and booking.serial == serial
            if is_same and booking.protected == protected and booking.is_idle == is_idle:
                return
            self._unindex(booking)
        booking.state, booking.serial, booking.protected = state, serial, protected
        booking.started_at, booking.checkpoint_interval = started_at, checkpoint_interval
        booking.is_idle = is_idle
        if state == "running":
            booking.queued = None
        if is_booked:
            self._index(booking)
        else:
            self.book(booking)

    def _measure(self, booking: Booking) -> None:
        charge = mask = 0
        for replica in booking.replicas:
            node, held = replica.node, replica.allocation
            charge += held.charge
            mask = mask | node.bit if mask else node.bit  # `0 |` would copy a large int
            if (held.cpu or held.memory) and any(
                node.type.beyond_share(node.empty, held.charge, held.cpu, held.memory)
            ):
                booking.exceeds_share = True
        booking.charge, booking.mask, booking.gpus = charge, mask, charge / self.unit
        booking.limits = self.accounts.limits_on(booking.job, booking.account)

    def checkpoint_interval(self, job: Job) -> float:
        """Infinite where the job saves nothing, or only in a folder that goes when it stops."""
        every = job.terms.checkpoint_every
        return every if every and (self.keeps_folders or job.launch.has_outside_storage) else inf

    def _count(self, booking: Booking, sign: int) -> None:
        account, priority = booking.account, booking.job.terms.priority
        charge = sign * booking.charge
        for each in account.path:
            each.used += charge
            each.note_standing()
        if booking.job.owner or not booking.charge:
            self.owners.count(account, booking.job.owner, booking.charge, sign)
        for limit in booking.limits:
            limit.used += sign * limit.amount(booking.charge)
            self.queue.note_use(limit)
        if account in self._outranked:
            del self._outranked[account]
        priorities = self.priorities[account]
        if priority not in priorities:
            priorities[priority] = 1
            self.queue.priorities_seen.add(priority)
        elif alike := priorities[priority] + sign:
            priorities[priority] = alike
        else:
            del priorities[priority]
        for holder in booking.yields_to:
            loans = self._loans.setdefault(holder, {})
            loans.update({booking: None}) if sign > 0 else loans.pop(booking)
            if not loans:
                del self._loans[holder]
        if booking.exceeds_share:
            self.exceeding_shares += sign
        if booking.job.restart == "always":
            self.services += sign
        self.charged += charge
        self._note_change(account)
        if sign < 0:
            self.changes.release(account, booking.mask, booking.charge, is_limited=bool(booking.limits))
            if priorities and max(priorities) > priority:  # those may now be the project's first to go
                self.changes.grown.add(account)

    def _index(self, booking: Booking) -> None:
        if booking.state == "running":
            self.running[booking.charge, booking.checkpoint_interval].add(booking)
            self.changes.start(booking.account, booking.mask, booking.epoch)
            if booking.is_idle:
                self.idle[booking] = None
        else:
            if self.promised and booking.serial < self.promised[-1].serial:
                insort(self.promised, booking, key=_serial)
            else:
                self.promised.append(booking)
            self.changes.promise(booking.account, booking.mask)
        self.cheap.update(booking)
        self._count_state(booking, 1)
        self._note_booking(booking)

    def advance_to(self, now: float) -> None:
        self.now = now
        self.cheap.advance_to(now)

    def _unindex(self, booking: Booking) -> None:
        if booking.state == "running":
            alike = self.running[key := (booking.charge, booking.checkpoint_interval)]
            alike.remove(booking)
            if not alike.bookings:
                del self.running[key]
            self.idle.pop(booking, None)
        else:
            self._unpromise(booking)
        self._count_state(booking, -1)

    def _unpromise(self, booking: Booking) -> None:
        promised = self.promised
        if promised[0] is booking:
            promised.popleft()
        else:
            del promised[promised.index(booking, bisect_left(promised, booking.serial, key=_serial))]

    def _count_state(self, booking: Booking, sign: int) -> None:
        """Takes it out of the counts for its state, or puts it in."""
        if booking.state in ("running", "stopping"):
            for limit in booking.limits:
                limit.present += sign * limit.amount(booking.charge)
        else:
            for each in booking.account.path:
                each.promised += sign * booking.charge

    def _note_booking(self, booking: Booking) -> None:
        """It has come, gone or changed its state."""
        self.changed_use.add(booking.account)
        self.booking_changes += 1
        if self._excess and not booking.job.terms.preemptible:
            self._excess.pop(booking.account.path[0], None)

    def add_stopping(self, booking: Booking) -> None:
        booking.state = "stopping"
        self._measure(booking)
        self.stopping[booking.id] = booking
        for replica in booking.replicas:
            self.stopping_on.setdefault(replica.node, {}).setdefault(booking, []).append(replica)
        self._count_state(booking, 1)
        self._note_booking(booking)

    def drop_stopping(self, booking: Booking) -> None:
        del self.stopping[booking.id]
        for node in booking.nodes():
            del self.stopping_on[node][booking]
            if not self.stopping_on[node]:
                del self.stopping_on[node]
        self._count_state(booking, -1)
        self._note_booking(booking)

    def note_start(self, project: str, serial: int) -> None:
        """`serial` is that of the project's latest start, or draft."""
        for leaf in self.accounts.by_project.get(project, {}).values():
            if (old := leaf.last_start) == serial:
                continue
            leaf.last_start = serial
            self._unranked.add(leaf)
            for department in leaf.path[-2::-1] if len(leaf.path) > 1 else ():
                others = (each.last_start for each in department.children) if serial < old else ()
                department.last_start = max(others, default=max(serial, department.last_start))

    def set_weights(self, factors: Mapping[str, float]) -> None:
        """`factors` has the part of its weight that each account keeps, where that is not all."""
        for account in self.accounts.all:
            factor = factors.get(account.key)
            weight = round(account.stated_weight * factor) if factor else account.stated_weight
            if weight != account.weight:
                account.weight = weight
                account.note_standing()
                self.changes.grown.add(account)
                for leaf in account.leaves:
                    self._note_change(leaf)
                    self.changes.relieved[leaf] = inf

    def change_quota(self, leaf: Account, amount: int, firm: int) -> None:
        """Adds to that of a project and of its departments. `firm` is for the jobs that aren't preemptible."""
        for account in leaf.path:
            account.quota += amount
            account.quotas[-1].most += firm
            account.note_standing()
        top = leaf.path[0]
        self._excess.pop(top, None)
        self.changed_use.add(leaf)
        self._note_change(leaf)
        self.changes.grown.add(top)
        self.changes.relieved.update(dict.fromkeys(top.leaves, inf))

    def _note_change(self, leaf: Account) -> None:
        """Call when a project's use or its weight has changed."""
        self._unranked.update(leaf.in_all_groups)

    def _update_backlogs(self) -> None:
        self.queue.update_backlogs(self._unranked, self.changes.enqueued)

    def backlog(self, account: Account) -> Backlog:
        self._update_backlogs()
        return self.queue.backlogs[account]

    def turn_order(self, account: Account) -> list[JobClass]:
        """The classes of its backlog, in the order in which they are tried."""
        backlog = self.backlog(account)
        return self.owners.in_order(account, backlog.classes) if backlog.submitted else backlog.classes

    def outranked(self, account: Account, priority: int) -> dict[Booking, None]:
        """Its jobs of lower priority. Don't change the result: it is kept until one of its jobs comes or goes."""
        known = self._outranked[account]
        if priority not in known:
            own = self.of_account[account]
            known[priority] = {each: None for each in own if each.job.terms.priority < priority}
        return known[priority]

    def loans_from(self, holder: str) -> dict[Booking, None]:
        """The jobs that have borrowed room of the job's present hold."""
        if holder not in self._loans or (hold := self.holds.get(holder)) is None:
            return {}
        return {each: None for each in self._loans[holder] if each.started_at >= hold.since}

    def renumber(self, draft: Booking, serial: int) -> None:
        if draft.serial != serial:
            self._unpromise(draft)
            draft.serial = serial
            insort(self.promised, draft, key=_serial)

    def ranking(self) -> Ranking:
        self._update_backlogs()
        if self._unranked:
            for leaf in self._unranked:
                self._ranking.update(leaf, self.queue.backlogs[leaf].least_charge)
                self._unshared.add(leaf)
            self._unranked.clear()
        return self._ranking

    def fair_shares(self) -> FairShares:
        """A job that could run in several groups counts as demand in each."""
        self.ranking()  # which notes the accounts that have changed
        shares = self._fair_shares
        if not shares.gpus:
            shares.set_gpus({root: self.nodes.gpus_in(group) for group, root in self.accounts.roots.items()})
        for leaf in self._unshared:
            shares.update(leaf, self.queue.backlogs[leaf].demand)
        self._unshared.clear()
        return shares

    def excess(self, top: Account) -> set[Booking]:
        """The newest jobs under a top-level account that aren't preemptible, but no longer fit a quota."""
        if top not in self._excess:
            found = self._excess[top] = set()
            overfull = any(each.used > each.most for leaf in top.leaves for each in leaf.quotas)
            jobs = [each for leaf in top.leaves if overfull for each in self.of_account[leaf]]
            kept: Counter[Limit] = Counter()
            for job in sorted(jobs, key=lambda each: (each.state != "running", each.serial)):
                if job.charge and not job.job.terms.preemptible:
                    quotas = job.account.quotas
                    if any(kept[quota] + job.charge > quota.most for quota in quotas):
                        found.add(job)
                    else:
                        kept.update(dict.fromkeys(quotas, job.charge))
        return self._excess[top]

    def is_preemptible(self, booking: Booking) -> bool:
        return booking.job.terms.preemptible or booking in self.excess(booking.account.path[0])

    def can_start(self, booking: Booking) -> bool:
        """Whether the room that it has booked is free at this moment: room frees only on a confirmed exit."""
        if booking.id in self.stopping or booking.mask & self.nodes.open != booking.mask:
            return False
        if booking.limits and self.waits_for_a_limit(booking):
            return False
        if not self.stopping_on:
            return True
        return _has_room(
            booking, {node: self._free_now(node) for node in booking.nodes() if node in self.stopping_on}
        )

    def fits(self, booking: Booking) -> bool:
        """Whether a booking that has been released could be put back as it was."""
        within_limits = all(limit.excess(booking.charge) <= 0 for limit in booking.limits)
        return within_limits and _has_room(booking, {node: node.free for node in booking.nodes()})

    def waits_for_a_limit(self, booking: Booking) -> bool:
        amounts = ((limit, limit.amount(booking.charge)) for limit in booking.limits)
        return any(amount and limit.present + amount > limit.most for limit, amount in amounts)

    def _free_now(self, node: Node) -> FreeResources:
        free = node.empty
        for other, replicas in (*self.on_node[node].items(), *self.stopping_on[node].items()):
            if other.state in ("running", "stopping"):
                free = less_all(free, replicas)
        return free
