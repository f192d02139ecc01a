"""Keeps room for a large job as other jobs end, so that small jobs can't starve it.

A hold names nodes, and keeps the part of its job's needs that is free there. What is busy stays open to reclaim.
`Holds.access` is the rule: whom a hold keeps out, and who may borrow its room until its job can start.
"""

from functools import reduce
from math import inf
from operator import or_

from msgspec import Struct

from reconciler.model.records import Hold
from reconciler.scheduling.accounts import Account, parting
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.capacity import Node, ReplicaPlacement, less_all, plus_all
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.eligibility import Candidate, candidate
from reconciler.scheduling.hold_nodes import HoldChooser
from reconciler.scheduling.placement import has_room
from reconciler.scheduling.ranking import Contender
from reconciler.scheduling.resources import FreeResources
from reconciler.scheduling.state import SchedulerState

MOST_HOLDS = 1
"""In a group, for the oldest jobs. Each keeps GPUs idle, and with more of them large jobs start no sooner.

Jobs within quota may have as many besides. A hold that has lasted for `LONGEST_IDLE` no longer counts.
"""

LONGEST_IDLE = 86400.0
"""How long a hold keeps room idle before it lends it to any job that can be displaced."""


class HeldRoom(Struct):
    holder: Candidate
    record: Hold
    nodes: dict[Node, int]  # with the replicas for each
    mask: int
    least_free: float  # GPUs, on any of them
    ready_by: float = inf  # by the timeouts of the jobs in its way
    in_the_way: tuple[Account, ...] = ()  # whose jobs have GPUs on its nodes, and didn't borrow them
    is_settled: bool = True  # all of that stays so until a job comes or goes on its nodes
    # Judged at the start of each round:
    quota_depth: int = -1
    is_open: bool = False  # jobs within quota keep needing its room, which would idle in vain
    lends_to_all: bool = False  # it has kept room idle for long enough
    teammates_ahead: frozenset[Contender] = frozenset()  # whose turn comes before that of its job's owner


class HoldAccess(Struct):
    """What the holds mean for one job."""

    chooser: HoldChooser
    held: int = 0  # the nodes of all the other jobs' holds
    closed: int = 0  # the nodes of those that keep it out
    lent: int = 0  # the nodes of those whose room it may only borrow
    no_victims: int = 0  # the nodes on which it may not displace, as the holder has the better claim
    closed_by: list[HeldRoom] = []
    yields_to: list[HeldRoom] = []
    _kept: dict[Node, list[ReplicaPlacement]] = {}

    def kept_on(self, node: Node) -> list[ReplicaPlacement]:
        """What the job has to leave of the node's free room, as it was when this was first asked."""
        if (kept := self._kept.get(node)) is None:
            kept = self._kept[node] = []
            for hold in self.closed_by:
                if replicas := hold.nodes.get(node):
                    portions = self.chooser.portions(hold.holder, node, less_all(node.free, kept), replicas)
                    kept += (ReplicaPlacement(node, each.free) for each in portions)
        return kept

    def free_on(self, node: Node) -> FreeResources:
        return less_all(node.free, self.kept_on(node)) if node.bit & self.closed else node.free


class _Slots(Struct):
    """The holds of one group that count against `MOST_HOLDS`."""

    total: int = 0
    within_quota: int = 0

    def admit(self, account: Account, charge: int) -> bool:
        return self.total < MOST_HOLDS or (
            self.within_quota < MOST_HOLDS and account.quota_depth(charge) >= 0
        )

    def take(self, job: Candidate) -> None:
        self.total += 1
        self.within_quota += job.account.quota_depth(job.scope.charge) >= 0


class Holds:
    """All the held room of a cluster, and whom it keeps out."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._chooser = HoldChooser(state)
        self._no_holds = HoldAccess(self._chooser)
        self.all: dict[str, HeldRoom] = {}  # by job
        self.projects: set[str] = set()  # theirs
        self.active: list[HeldRoom] = []  # those whose jobs still wait
        self.wake_at = inf
        self._terms: dict[str, tuple[int, object]] = {}  # as last judged: nodes, and whom each keeps out

    def access(self, job: Candidate) -> HoldAccess:
        if not self.active:
            return self._no_holds
        access, quota_depth = HoldAccess(self._chooser), job.account.quota_depth(job.scope.charge)
        for hold in self.active:
            if hold.mask & job.usable and hold.holder.queued.id != job.queued.id:
                access.held |= hold.mask
                within_quota = quota_depth >= parting(job.account, hold.holder.account)
                if not self._keeps_out(hold, job, within_quota):
                    continue
                if self._lends(hold, job, within_quota):
                    access.lent |= hold.mask
                    access.yields_to.append(hold)
                elif hold.is_open and not within_quota:
                    continue
                else:
                    access.closed |= hold.mask
                    access.closed_by.append(hold)
                access.no_victims |= 0 if within_quota else hold.mask
        return access

    def full_access(self) -> HoldAccess:
        """For a job that no hold keeps out."""
        return HoldAccess(self._chooser, held=reduce(or_, [each.mask for each in self.active], 0))

    def strictest_access(self) -> HoldAccess:
        """At least that of any job which has no timeout and no checkpoints."""
        closed_by = [hold for hold in self.active if not (hold.lends_to_all or hold.is_open)]
        return HoldAccess(self._chooser, closed=-1 if closed_by else 0, closed_by=closed_by)

    def _keeps_out(self, hold: HeldRoom, job: Candidate, within_quota: bool) -> bool:
        holder = hold.holder
        holder_within_quota = hold.quota_depth >= parting(job.account, holder.account)
        if job.account is holder.account:
            # A teammate's sweep that fills the quota would otherwise keep the holder beyond it for ever.
            is_teammate = holder.queued.job.owner != job.queued.job.owner
            holder_within_quota |= is_teammate and holder.scope.charge <= job.account.quota
            return _comes_first(hold, job) and (holder_within_quota or not within_quota)
        if not within_quota:
            return holder_within_quota or job.queued.id not in self.all or _age(holder) < _age(job)
        if job.account.has_quota_for(job.scope.charge) and hold.quota_depth < len(holder.account.path) - 1:
            return False  # only its department has the quota for the holder
        if holder.terms.preemptible and hold.mask & job.scope.modest_on & ~holder.scope.modest_on:
            return False  # the holder would borrow CPU or memory, which this job could reclaim
        return holder_within_quota and holder.queued.first_seen < job.queued.first_seen

    def _lends(self, hold: HeldRoom, job: Candidate, within_quota: bool) -> bool:
        if job.queued.job.latest_end(self._context.now) <= hold.ready_by < inf:
            return True
        can_yield = job.terms.preemptible and not job.account.min_runtime
        loses_little = self._state.checkpoint_interval(job.queued.job) < inf
        return can_yield and (loses_little or (hold.lends_to_all and not (within_quota or hold.is_open)))

    def renew(self, context: PassContext) -> None:
        """At the start of a pass: ends holds, moves them, and adds new ones."""
        state, self._context = self._state, context
        self._chooser.begin_pass(context)
        known, self.all, self.projects = self.all, {}, set()
        touched, state.changes.touched = state.changes.touched, 0
        holders = (self._holder(job_id, known.get(job_id), touched) for job_id in state.holds)
        for job in sorted(filter(None, holders), key=_age):
            hold = known.get(job.queued.id)
            if hold and hold.holder is job and not self._might_move(hold):
                self._keep(hold)
            else:
                self._hold(job, state.holds[job.queued.id])
        self._add_holds()
        for job_id in self.all.keys() - state.holds.keys() if len(self.all) > 1 else ():
            job_class = state.queue.class_of(job_id)  # the holds of younger jobs no longer keep it out
            job_class.failed_in = ()
            state.changes.enqueued.update(job_class.charges)

    def _might_move(self, hold: HeldRoom) -> bool:
        chooser = self._chooser
        return bool(hold.mask & chooser.taken) or chooser.has_emptier_node(
            hold.holder, hold.mask, hold.least_free
        )

    def _holder(self, job_id: str, known: HeldRoom | None, touched: int) -> Candidate | None:
        """None where the job has stopped waiting, or has to give way to another of its project."""
        state, queued = self._state, self._state.queue.get(job_id)
        if queued is None or queued.past.on_probation or state.queue.class_of(job_id).jobs[0] is not queued:
            return None
        is_unchanged = (
            known and known.is_settled and known.holder.queued is queued and not known.mask & touched
        )
        job = known.holder if known and is_unchanged else candidate(state, queued, state.holds[job_id].group)
        might_be_outranked = job and job.terms.priority < max(state.queue.priorities_seen)
        return (
            None
            if job and might_be_outranked and self._first_large_job(job.account, job.terms.priority)
            else job
        )

    def _add_holds(self) -> None:
        """For the projects below their fair share, those that have waited longest first."""
        state, now, backlogs = self._state, self._context.now, self._state.queue.backlogs
        slots = {group: _Slots() for group in state.accounts.roots}
        for hold in self.all.values():
            if now < hold.record.since + LONGEST_IDLE:
                slots[hold.holder.account.group].take(hold.holder)
        if all(each.within_quota >= MOST_HOLDS for each in slots.values()):
            return
        ranking, holders = state.ranking(), {hold.holder.account for hold in self.all.values()}
        is_full = all(each.total >= MOST_HOLDS for each in slots.values())
        waiting = ranking.within_quota() if is_full else ranking.projects()
        waiting = [each for each in waiting if backlogs[each].large and each not in holders]
        if not any(map(self._might_need_a_hold, waiting)):  # which saves working out the fair shares
            return
        below_share = state.fair_shares().below_share()
        # A job with no GPU takes nothing of anyone's share.
        due = [each for each in waiting if each in below_share or 0 in backlogs[each].charges]
        for account in sorted(due, key=lambda each: (backlogs[each].classes[0].first_seen, each.key)):
            free = slots[account.group]
            if not free.admit(account, min(backlogs[account].charges)):
                continue
            job = self._first_large_job(account, most_charged=inf if account in below_share else 0)
            if job and free.admit(account, job.scope.charge) and job.queued.id not in self.all:
                record = Hold(self._context.serial, account.group, (), now)
                if not self._has_unheld_room(job) and self._hold(job, record):
                    free.take(job)

    def _might_need_a_hold(self, account: Account) -> bool:
        if 0 in self._state.queue.backlogs[account].charges:
            return True
        return bool((job := self._first_large_job(account)) and not self._has_unheld_room(job))

    def _has_unheld_room(self, job: Candidate) -> bool:
        unheld = 0 if job.queued.past.checkpoint_on else job.eligible & ~self._chooser.taken
        return has_room(self._state, job.terms, unheld)

    def _first_large_job(
        self, account: Account, above: float = -inf, most_charged: float = inf
    ) -> Candidate | None:
        for job_class in self._state.turn_order(account):
            queued = job_class.jobs[0]
            if queued.job.terms.priority <= above:
                break
            if (
                job_class.is_large
                and job_class.charges[account] <= most_charged
                and not (queued.past.on_probation or queued.id in self._context.no_hold_for)
            ):
                job = candidate(self._state, queued, account.group)
                if job and job.eligible:
                    return job
        return None

    def _hold(self, job: Candidate, record: Hold) -> bool:
        if (choice := self._chooser.choose(job, record.nodes)) is None:
            return False
        names = tuple(sorted([node.name for node, replicas in choice.nodes.items() for _ in range(replicas)]))
        if names != record.nodes:
            record = Hold(record.serial, record.group, names, record.since)
        hold = HeldRoom(
            job, record, choice.nodes, sum([node.bit for node in choice.nodes]), choice.least_free
        )
        owners, hold.is_settled = set(), not job.limits
        for node in hold.nodes:
            for each in self._state.on_node[node]:
                if each.queued or each.job.restart == "always":
                    hold.is_settled = False
                if each.charge and job.queued.id not in each.yields_to:
                    owners.add(each.account)
        hold.in_the_way = tuple(owners)
        hold.ready_by = self._ready_by(hold)
        self._keep(hold)
        return True

    def _keep(self, hold: HeldRoom) -> None:
        self.all[hold.holder.queued.id] = hold
        self.projects.add(hold.holder.account.name)
        self._chooser.taken |= hold.mask

    def _ready_by(self, hold: HeldRoom) -> float:
        request, now, ready = hold.holder.terms.request, self._context.now, -inf
        for node, replicas in hold.nodes.items():
            here, free = self._state.on_node[node], node.free
            ends = [
                (each.job.latest_end(min(each.started_at, now)), each.id, each)
                for each in here
                if each.job.terms.timeout
            ]
            ends.sort(reverse=True)
            while node.type.count(free, request, replicas) < replicas:
                if not ends:
                    return inf
                end, _, booking = ends.pop()
                ready, free = max(ready, end), plus_all(free, here[booking])
        return ready

    def begin_round(self) -> None:
        """Judges whom each hold keeps out."""
        state = self._state
        self.active = [each for job_id, each in self.all.items() if job_id not in state.bookings]
        before, self.wake_at = self._terms, inf
        self._terms = {hold.holder.queued.id: (hold.mask, self._judge(hold)) for hold in self.active}
        for job_id in before.keys() | self._terms.keys() if before != self._terms else ():
            if (old := before.get(job_id, (0, None))) != (new := self._terms.get(job_id, (0, None))):
                state.changes.freed |= old[0] | new[0]
                for booking in state.loans_from(job_id):
                    state.changes.exposed |= booking.mask

    def _judge(self, hold: HeldRoom) -> object:
        """Returns all that the other jobs' access depends on."""
        state, now, record = self._state, self._context.now, hold.record
        account, charge = hold.holder.account, hold.holder.scope.charge
        hold.quota_depth = account.quota_depth(charge)
        idle_for = LONGEST_IDLE
        if hold.quota_depth < 0 and charge > account.quota:  # the larger than its share, the less its claim
            idle_for *= min(float(state.fair_shares().of(account)) / charge, 1)
        hold.lends_to_all = now >= record.since + idle_for
        is_open = False
        for other in hold.in_the_way:
            is_open = is_open or (other.used <= other.quota > 0 and other.last_start > record.serial)
        hold.is_open = is_open
        for wait in (idle_for, LONGEST_IDLE, state.settings.patience):
            if now < record.since + wait < self.wake_at:
                self.wake_at = record.since + wait
        is_overdue = now >= record.since + state.settings.patience
        has_loans = bool(state.loans_from(hold.holder.queued.id))
        hold.teammates_ahead = self._teammates_ahead(hold.holder)
        return (
            record.nodes,
            hold.quota_depth,
            hold.is_open,
            hold.lends_to_all,
            hold.ready_by,
            is_overdue,
            has_loans,
            hold.teammates_ahead,
        )

    def _teammates_ahead(self, holder: Candidate) -> frozenset[Contender]:
        """Between owners that rank alike, the job that was first seen comes first."""
        account, owners, queued = holder.account, self._state.owners, holder.queued
        if not (backlog := self._state.backlog(account)).submitted:
            return frozenset()
        rivals = [
            each
            for each in backlog.classes
            if each.terms.priority == holder.terms.priority and each.owner != queued.job.owner
        ]
        ranks = owners.ranks(account, rivals)
        own = owners.rank(account, Contender(queued.job.owner, holder.scope.charge > 0)), queued.order
        contenders = ((Contender.of(each, account), each.order) for each in rivals)
        return frozenset(each for each, order in contenders if (ranks[each], order) < own)

    def note_draft(self, draft: Booking) -> None:
        """Lifts the job's own hold, and notes the held room that other jobs may now have.

        If the draft is taken back, its hold returns with the next round.
        """
        if terms := self._terms.pop(draft.id, None):
            self.active = [each for each in self.active if each.holder.queued.id != draft.id]
            self._state.changes.freed |= terms[0]
        for hold in self.active:
            # Beside a service the holder may never fit, and then nothing is kept for it there.
            if draft.job.restart == "always":
                self._state.changes.freed |= hold.mask & draft.mask
            # Its project's waiting jobs may now be beyond quota, and some holds give way only to such jobs.
            if (hold.is_open or hold.lends_to_all) and self._may_have_used_up_quota(draft):
                self._state.changes.freed |= hold.mask

    def _may_have_used_up_quota(self, draft: Booking) -> bool:
        """Whether a waiting job may have been within quota before this draft, and not be now."""
        for account in draft.account.path:
            left = account.quota - account.used
            if left + draft.charge > 0 and (
                account.children
                or any(
                    left < each <= left + draft.charge for each in self._state.queue.backlogs[account].charges
                )
            ):
                return True
        return False


def _comes_first(hold: HeldRoom, job: Candidate) -> bool:
    """Whether the holder comes before this job of its own project."""
    holder, owner = hold.holder.queued, job.queued.job.owner
    if holder.job.owner == owner or holder.job.terms.priority != job.terms.priority:
        return holder.order < job.queued.order
    return (owner, job.scope.charge > 0) not in hold.teammates_ahead


def _age(job: Candidate) -> tuple[int, str, str]:
    return job.queued.first_seen, job.queued.id, job.account.group
