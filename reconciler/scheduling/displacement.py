"""Whom a pending job may displace, and on what ground. `victim_search` looks for the cheapest such set."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import filterfalse
from math import inf
from operator import attrgetter, or_
from typing import Literal, NamedTuple

from reconciler.model.value import MILLION
from reconciler.scheduling.accounts import Account, parting
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.eligibility import Candidate
from reconciler.scheduling.state import SchedulerState

SETTLING_TIME = 60.0
"""While nothing new happens, a job is safe for so long after its start. So no plan starts a job only to stop it."""

MOST_DISPLACEMENTS = 3
"""Of one job in one pass, which can take its own decisions back. After that the job stays, so that a pass ends.

A stop that is taken back at no other job's expense doesn't count. In a large reclaim the cheapest jobs are picked and
spared many times, and shielding them would stop dearer ones.
"""

DRIFT_TOLERATED = 2
"""How many times as high as its own another project must stand, for a job that has been waiting to stop its cheap jobs.

Standings drift whenever a job ends, and the order of turns brings them back at no loss. To even out every such drift
would stop the jobs of a busy cluster again and again. They are evened out exactly when a job arrives, when the
Projects are edited, and when patience has run out.
"""

NO_LOSS = 1e-6  # what a job costs that hasn't started, so that fewer of them are preferred
IDLE_LOSS = 1e-4  # what an idle job costs: a node full of them is cheaper than any other running job

_MANY_PROJECTS = 64  # between them they have jobs nearly everywhere
_gpu_nodes = attrgetter("gpu_nodes")

Ground = Literal["idle", "loan", "priority", "gpus", "cpu and memory"]
"""It is idle; it borrowed the claimant's held room; it is the project's own; its project borrows GPUs, or it those."""


VictimSource = Literal["others", "own", "both"]
"""The projects that victims come from."""

_SOURCES: tuple[VictimSource, ...] = ("others", "own", "both")


class Victim(NamedTuple):
    booking: Booking
    ground: Ground


def cost(booking: Booking, now: float) -> float:
    """GPU-seconds lost. The small terms put a job with no GPU in order of age, and prefer fewer stops."""
    if booking.is_idle:
        return IDLE_LOSS
    return (
        booking.seconds_at_risk(now) * (booking.gpus + 1e-3) + 1e-3 if booking.state == "running" else NO_LOSS
    )


def is_too_young(booking: Booking, context: PassContext, safe_for: float = 0) -> bool:
    """Whether a job is safe for now. If so, the scheduler will look again when that ends."""
    if safe_for < booking.account.min_runtime:
        safe_for = booking.account.min_runtime
    if safe_for < SETTLING_TIME and booking.epoch == context.epoch:
        safe_for = SETTLING_TIME
    if not safe_for or not context.now < (until := booking.started_at + safe_for) < inf:
        return False
    context.alarms[until] = context.alarms.get(until, 0) | booking.mask
    return True


def tolerance(first_seen: int, context: PassContext) -> float:
    """What a standing is multiplied by before it is compared with a rival's, while a job's patience lasts."""
    return 1 if first_seen == context.epoch or context.shares_were_edited else DRIFT_TOLERATED


def claimants(state: SchedulerState, context: PassContext, job: Candidate) -> Iterator["Claimant"]:
    """The ways in which the job might displace, in the order to try them.

    Reclaim comes before priority, as a job that was displaced by priority would only go on to reclaim. It takes from
    its own project and from others together only while its project is within quota, or to recall a loan.
    Idle jobs may go in each of these ways, whosever they are.
    """
    outranks_its_own = min(state.priorities[job.account], default=inf) < job.terms.priority
    for charge, _ in job.scope.charges:
        if job.limits and any(limit.excess(charge) > 0 and limit.field != "limit" for limit in job.limits):
            return
        for source in _SOURCES if outranks_its_own else _SOURCES[:1]:
            if source == "both" and job.account.quota_depth(0) < 0 and not state.loans_from(job.queued.id):
                continue
            claimant = Claimant(state, context, job, charge, source)
            if source == "own" or claimant.losers or claimant.takes_cpu or claimant.loans or claimant.idle:
                yield claimant


class Claimant:
    """A pending job that looks for victims, given how many GPUs it would count for (its charge)."""

    def __init__(
        self, state: SchedulerState, context: PassContext, job: Candidate, charge: int, source: VictimSource
    ) -> None:
        self.state, self.context, self.job, self.charge, self.source = state, context, job, charge, source
        self.account = account = job.account
        self.outranked = state.outranked(account, job.terms.priority) if source != "others" else {}
        self.own_victims = min(charge, sum([each.charge for each in self.outranked]))  # the most they free
        patience, hold = state.settings.patience, state.holds.get(job.queued.id)
        is_patient = not patience or context.now >= context.below_share_since.get(account.key, inf) + patience
        self.max_work_lost = inf if is_patient else state.settings.max_work_lost
        self._tolerance = 1 if is_patient else tolerance(job.queued.first_seen, context)
        self._hold_is_overdue = hold is not None and context.now >= hold.since + patience
        has_quota = account.quota_depth(charge - self.own_victims) >= 0
        self._lower_is_cheap: dict[tuple[Account, int], bool] = {}
        self._oldest_start: dict[Account, float] = {}
        # What may be displaced at all, which is quick to ask:
        self.most_lost_by_one = inf if has_quota else self.max_work_lost
        self.loans = state.loans_from(job.queued.id)
        self.idle = state.idle if charge else {}
        self.by_right = self.outranked | self.loans | self.idle  # whatever the standings
        self.takes_cpu = (
            source != "own" and has_quota and state.exceeding_shares > 0 and job.scope.modest_on > 0
        )
        self.losers = set() if source == "own" else self._rivals()  # the projects that might lose GPUs

    def _rivals(self) -> set[Account]:
        found: set[Account] = set()
        net_charge = self.charge - self.own_victims
        for depth, own in enumerate(self.account.path):
            is_owed = self.most_lost_by_one == inf and self.account.is_owed(net_charge, depth)
            if own.parent and (is_owed or not self.job.queued.past.displaced):
                standing = 0 if is_owed else own.standing(own.used + net_charge) * self._tolerance
                above = own.parent.borrowers_above(standing, self.most_lost_by_one < inf)
                found = found | above if found else above
        return found

    def promising(self, nodes: int) -> int:
        """Leaves out those on which too little could be freed, where that is quicker to see than by looking."""
        request, state = self.job.terms.request, self.state
        projects = state.accounts.roots[self.account.group].leaves
        # Other projects' jobs go only to clear a node together with its own.
        if self.outranked and not self.job.limits:
            return nodes & reduce(or_, [each.mask for each in self.outranked])
        by_right = reduce(or_, [each.mask for each in self.by_right], 0)
        filled = self._filled_by_a_replica() & nodes & ~by_right
        if filled and self.most_lost_by_one < inf:
            nodes &= ~state.cheap.too_dear_to_clear(filled)
        if len(projects) > 32 * nodes.bit_count():
            return nodes
        if filled and (self.most_lost_by_one == inf or len(projects) <= _MANY_PROJECTS):
            others = filterfalse(self.losers.__contains__, projects)
            nodes &= ~(filled & reduce(or_, map(_gpu_nodes, others), 0))
        if len(self.losers) > _MANY_PROJECTS:
            return nodes
        if self.most_lost_by_one < inf:
            mask = reduce(or_, [each.cheap.nodes() for each in self.losers], by_right)
        else:
            mask = reduce(or_, [each.gpu_nodes | each.gpuless_nodes for each in self.losers], by_right)
        if self.takes_cpu:
            gpus = 0 if request.gpu_compute else self.job.scope.charge // self.job.terms.replicas
            mask |= state.capacity.with_free_gpus(gpus)
        return nodes & mask

    def _filled_by_a_replica(self) -> int:
        """The nodes of which one replica would take every GPU."""
        request = self.job.terms.request
        if request.gpus < 2 or not (request.mode == "whole" or request.gpu_memory_share == MILLION):
            return 0
        empties = self.state.nodes.empties.items()
        return sum([nodes for (node_type, _), nodes in empties if len(node_type.slots) == request.gpus])

    def running_in_reach(self) -> Iterator[Iterable[Booking]]:
        """Lists of running jobs, each cheapest first, but none that is idle, loses too much or has just started."""
        context, state = self.context, self.state
        levels = (each for leaf in self.losers for each in leaf.path)
        if not (self.takes_cpu or any(each.used - each.promised > each.quota for each in levels)):
            return  # the rivals are beyond quota only by jobs that haven't started

        def is_settling(booking: Booking) -> bool:
            return booking.epoch == context.epoch and booking.started_at + SETTLING_TIME > context.now

        for (_, interval), running in state.running.items():
            alike = running.bookings
            longest = self.most_lost_by_one / (alike[0].gpus or 1)
            first = bisect_left(running.starts, (context.now - longest - 1, 0)) if longest < interval else 0
            last = bisect_left(alike, True, key=is_settling) if is_settling(alike[-1]) else len(alike)
            if last < len(alike):
                until = alike[last].started_at + SETTLING_TIME
                context.alarms[until] = context.alarms.get(until, 0) | state.changes.started[context.epoch]
            if first < last:
                in_reach = map(alike.__getitem__, range(last - 1, first - 1, -1))
                yield filterfalse(state.idle.__contains__, in_reach) if state.idle else in_reach

    def suspects(self, bookings: Iterable[Booking], mask: int) -> Iterator[Booking]:
        """A quick first sieve for `as_victims`, among the jobs on these nodes."""
        losers, by_right, takes_cpu = self.losers, self.by_right, self.takes_cpu
        most, now = self.most_lost_by_one, self.context.now
        for each in bookings:
            loses = each.account in losers and (most == inf or each.seconds_at_risk(now) * each.gpus <= most)
            if (loses or (takes_cpu and each.exceeds_share) or each in by_right) and each.mask & mask:
                yield each

    def has_a_right_to(self, booking: Booking) -> bool:
        """Whether it could take the job's GPUs, if that lost no work and nothing shielded the job."""
        may_go = self.state.is_preemptible(booking) and not self._is_covered(booking)
        return may_go and self._ground_for_gpus(booking) is not None

    def _is_covered(self, booking: Booking) -> bool:
        """By a reservation, against which only its own project's claims count."""
        if booking.id not in self.state.reservations.covered:
            return False
        return not (booking in self.outranked or (booking in self.idle and booking.account is self.account))

    def as_victims(self, booking: Booking) -> list[Victim]:
        """The job on each ground that holds for it alone."""
        if booking.protected or not self.state.is_preemptible(booking) or self._is_covered(booking):
            return []
        ground, found = self._ground_for_gpus(booking), []
        if ground and self._is_affordable(victim := Victim(booking, ground)):
            found.append(victim)
        if (
            self.takes_cpu
            and booking.exceeds_share
            and booking.account is not self.account
            and booking.id not in self.state.reservations.users  # it would take them straight back
            and self.is_within_quota(booking.account)
        ):
            found.append(Victim(booking, "cpu and memory"))
        return [] if found and self._is_shielded(found[0]) else found

    def _ground_for_gpus(self, booking: Booking) -> Ground | None:
        if booking in self.idle:
            return "idle"
        if booking in self.loans:
            return "loan"
        if booking in self.outranked:
            return "priority"
        return (
            "gpus"
            if booking.account in self.losers and self._may_take_gpus(booking, {}, self.own_victims)
            else None
        )

    def is_within_quota(self, rival: Account, own_victims: int | None = None) -> bool:
        """At the level where its project is compared with that one."""
        net_charge = self.charge - (self.own_victims if own_victims is None else own_victims)
        return self.account.is_owed(net_charge, parting(self.account, rival))

    def _may_take_gpus(self, booking: Booking, taken: dict[Account, int], own_victims: int) -> bool:
        """`taken`: what earlier victims take off each account."""
        path, depth = booking.account.path, parting(self.account, booking.account)
        own, other = self.account.path[depth], path[depth]
        within_quota = self.account.is_owed(self.charge - own_victims, depth)
        is_running = booking.state == "running"
        theirs = 0
        for account in reversed(path[depth:]):
            # No running job is stopped because of a start that may yet be taken back.
            theirs = account.used - taken.get(account, 0) - (account.promised if is_running else 0)
            if account is other or not (account.parent and account.parent.oversubscribed):
                over = theirs - account.quota
                if over <= 0 or (not within_quota and booking.charge > over):
                    return False
        if within_quota:
            return True
        ours = own.used + self.charge - own_victims
        if self.job.queued.past.displaced or other.standing(theirs) <= own.standing(ours):
            return False
        if other.standing(theirs + taken.get(other, 0)) <= own.standing(ours) * self._tolerance:
            return False
        if not is_running or other.standing(theirs, other.stated_weight) > own.standing(
            ours, own.stated_weight
        ):
            return True
        # Only past use speaks for it, and that drifts. So it must be a clear gain, and only the project that came
        # later may act on it, or two teams would take turns at displacing each other for ever.
        leaves_some = theirs - booking.charge > other.quota
        is_clear_gain = leaves_some and other.standing(theirs - booking.charge // 2) >= own.standing(ours)
        return is_clear_gain and booking.started_at < self._running_since(own)

    def _running_since(self, account: Account) -> float:
        """When the oldest of its jobs with GPUs started."""
        if account not in self._oldest_start:
            jobs = (each for leaf in account.leaves for each in self.state.of_account[leaf] if each.charge)
            self._oldest_start[account] = min((each.started_at for each in jobs), default=inf)
        return self._oldest_start[account]

    def _is_shielded(self, victim: Victim) -> bool:
        booking, context = victim.booking, self.context
        if context.times_displaced.get(booking.id, 0) >= MOST_DISPLACEMENTS:
            return True
        served = booking.was_held and victim.ground == "gpus" and not self.is_within_quota(booking.account)
        if booking.state != "running":
            return served and booking.charge > self.charge
        if context.approved is not None and booking.id not in context.approved:
            return True
        if booking.epoch == context.epoch and self.job.queued.past.displaced and victim.ground == "priority":
            return True  # so a chain of displacements runs out of jobs, and can't cycle
        return is_too_young(booking, context, self.state.settings.patience if served else 0)

    def _counted_loss(self, victim: Victim, own_victims: int) -> float:
        """The GPU-seconds that count against `maxWorkLost`. A job with no GPU counts as having one."""
        booking, ground = victim
        if ground == "loan" and (self._hold_is_overdue or booking.checkpoint_interval < inf):
            return 0
        if ground in ("idle", "priority", "cpu and memory") or self.is_within_quota(
            booking.account, own_victims
        ):
            return 0
        return booking.seconds_at_risk(self.context.now) * (booking.gpus or 1)

    def _is_affordable(self, victim: Victim) -> bool:
        if self.max_work_lost == inf or not (loss := self._counted_loss(victim, self.own_victims)):
            return True
        if loss > self.max_work_lost:
            return False
        # It would go on to displace a job of lower priority in its own project, whose loss is then the real one.
        account, priority = victim.booking.account, victim.booking.job.terms.priority
        if victim.ground == "loan" or min(self.state.priorities[account]) == priority:
            return True
        if (account, priority) not in self._lower_is_cheap:
            are_cheap = (
                each.seconds_at_risk(self.context.now) * each.gpus <= self.max_work_lost
                for each in reversed(self.state.of_account[account])
                if each.job.terms.priority < priority and each.charge and each.job.terms.preemptible
            )
            self._lower_is_cheap[account, priority] = next(are_cheap, True) or any(are_cheap)
        return self._lower_is_cheap[account, priority]

    def allows(self, victims: Iterable[Victim], *, is_complete: bool = True) -> bool:
        """Judges a whole set. Smallest first keeps each project's standing up for longest."""
        in_order = sorted(
            victims, key=lambda each: (each.ground not in ("idle", "loan"), each.booking.charge)
        )
        own_victims = self.own_victims
        if is_complete and own_victims:
            own_victims = sum(
                each.booking.charge for each in in_order if each.booking.account is self.account
            )
        running: dict[Account, int] = {}
        promised: dict[Account, int] = {}
        lost = 0.0
        for victim in in_order:
            booking, ground = victim
            taken = running if booking.state == "running" else promised
            if ground == "cpu and memory":
                if not self.is_within_quota(booking.account, own_victims):
                    return False
                continue
            if ground == "idle" and self.is_within_quota(booking.account, own_victims):
                continue  # or a mark could shield a project's other jobs from a claim that is owed
            if ground == "gpus" and not self._may_take_gpus(booking, taken, own_victims):
                return False
            for account in booking.account.path:
                taken[account] = taken.get(account, 0) + booking.charge
            lost += self._counted_loss(victim, own_victims) if self.max_work_lost < inf else 0
        return lost <= self.max_work_lost
