"""Skips the turns that are sure to fail, so that a pass's time depends on what changed, not on the queue's length.

When a pass ends, every waiting job has just failed. One can start later only if it has a better claim (its project
uses less, or its patience has run out), or through a node that has changed since: `openings` finds those. The
others get no turn, and those that might use a changed node search only there. A property test holds that this changes
no decision.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from heapq import heappop, heappush
from itertools import compress, filterfalse, islice
from math import inf
from operator import indexOf, or_

from msgspec import Struct

from reconciler.model.jobs import Request, Terms
from reconciler.scheduling import displacement, openings
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.eligibility import Candidate
from reconciler.scheduling.holds import Holds
from reconciler.scheduling.openings import Gainers, Opening, Openings
from reconciler.scheduling.placement import has_room
from reconciler.scheduling.queue import JobClass
from reconciler.scheduling.ranking import Ranking
from reconciler.scheduling.state import SchedulerState
from reconciler.scheduling.victim_search import might_make_room

ANYWHERE = Opening(-1, -1)

_Way = Callable[[Opening, Ranking], Gainers | None]


class _Rush(Struct):
    """An opening that many jobs might use. The first to start usually ends it, so each start has it looked at again."""

    opening: Opening
    gainers: Gainers
    tried_by: set[Account] = set()


class TurnFilter:
    """Says which project has the next turn that might succeed, and for which of its jobs."""

    def __init__(self, state: SchedulerState, holds: Holds) -> None:
        self._state = state
        self._holds = holds
        self._openings = ways = Openings(state, holds)
        self._ways: tuple[_Way, ...] = (
            ways.by_free_room,
            ways.by_own_claims,
            ways.by_idle_jobs,
            ways.by_cheap_victims,
            ways.by_owed_victims,
        )
        self._has_failures = False
        self._alarms: list[tuple[float, int]] = []
        self._now = -inf  # of the last pass
        self._patient: list[Account] = []
        # Of the pass in progress:
        self._opening = Opening(0, 0)  # all of its changes
        self._named: dict[Account, set[JobClass]] = {}  # each until its next failure
        self._rushes: dict[_Way, _Rush] = {}
        self._rushes_are_stale = False  # a job has started since they were looked at
        self._no_free_room: set[tuple[str, Terms]] = set()

    def begin_pass(self, context: PassContext) -> None:
        state, changes, self._context = self._state, self._state.changes, context
        while self._alarms and self._alarms[0][0] <= context.now:
            changes.exposed |= heappop(self._alarms)[1]
        for epoch in [each for each in changes.started if each != context.epoch]:
            changes.exposed |= changes.started.pop(epoch)
        patience, by_key = state.settings.patience, state.accounts.by_key
        below, self._patient = context.below_share_since, []
        if patience and min(below.values(), default=inf) + patience <= context.now:
            due = (key for key, since in below.items() if since + patience <= context.now)
            self._patient = [by_key[key] for key in due if key in by_key]
        for account in self._patient:
            if context.below_share_since[account.key] + patience > self._now:
                changes.relieved[account] = inf
        self._now = context.now
        self._openings.begin_pass(context, self._patient)

    def end_pass(self) -> float:
        """Returns when a job that was shielded no longer is."""
        changes = self._state.changes
        self._opening, self._named, self._rushes = Opening(0, 0), {}, {}
        changes.enqueued, changes.relieved = set(), {}
        for alarm in self._context.alarms.items():
            heappush(self._alarms, alarm)
        for job_id, times in self._context.times_displaced.items():
            if times >= displacement.MOST_DISPLACEMENTS and (booking := self._state.bookings.get(job_id)):
                changes.exposed |= booking.mask
        return self._alarms[0][0] if self._alarms else inf

    def next_account(self, done: set[Account], has_started: bool) -> Account | None:
        """The first in the ranking that might start a job. Those before it are added to `done`.

        `has_started`: whether a job has started since the last call.
        """
        ranking, changes = self._state.ranking(), self._state.changes
        self._rushes_are_stale |= has_started
        in_order = ranking.projects()
        first = next(filterfalse(done.__contains__, in_order) if done else iter(in_order), None)
        if first in changes.enqueued or first in changes.relieved:
            return first
        self._take_in_changes()
        if first is None or not (self._rushes or self._named or changes.enqueued or changes.relieved):
            return None
        for rush in self._rushes.values():
            might_gain = ranking.of[first].standing < rush.gainers.standing or first in rush.gainers.accounts
            if might_gain and first not in rush.tried_by:
                return first
        hopeful = changes.enqueued.union(changes.relieved, self._named)
        for rush in self._rushes.values():
            gainers = rush.gainers
            accounts = set(ranking.below(gainers.standing)).union(
                gainers.accounts, *[each.charges for each in gainers.classes]
            )
            hopeful |= accounts - rush.tried_by
        if not (hopeful := (hopeful - done) & ranking.of.keys()):
            return None
        at = indexOf(map(hopeful.__contains__, in_order), True)
        done.update(in_order[:at])
        return in_order[at]

    def _take_in_changes(self) -> None:
        """Finds the jobs that have failed, but might gain by what has changed since the last call."""
        changes, rushes, has_started = self._state.changes, self._rushes, self._rushes_are_stale
        if not (has_started or changes.freed or changes.exposed or changes.grown):
            return
        ranking, self._rushes_are_stale = self._state.ranking(), False
        new = Opening(changes.freed, changes.freed | changes.exposed, changes.grown)
        changes.freed, changes.exposed, changes.grown = 0, 0, set()
        if new.free_room:
            self._no_free_room.clear()
        if not (ranking.of and self._has_failures):
            return
        for way, rush in list(rushes.items()) if has_started else ():
            if gainers := way(rush.opening, ranking):
                rush.gainers = gainers
            else:
                del rushes[way]
        if not (new.victims or new.rivals):
            return
        self._opening = self._opening.joined(new)
        for way in self._ways:
            if (gainers := way(new, ranking)) is None:
                continue
            if gainers.classes and way != self._openings.by_free_room:
                for job_class in gainers.classes:
                    for account in job_class.charges:
                        self._named.setdefault(account, set()).add(job_class)
            elif way in rushes:
                opening = rushes[way].opening.joined(new)
                rushes[way] = _Rush(opening, way(opening, ranking) or gainers)
            else:
                rushes[way] = _Rush(new, gainers)

    def turns(self, account: Account, classes: list[JobClass], first: int) -> Iterator[tuple[int, Opening]]:
        """Positions in `classes`, which are all of its backlog. The caller goes on only if a turn has failed."""
        # A new class has its turn whatever has changed. So while such turns succeed, nobody has to look at that.
        is_new = first < len(classes) and account not in classes[first].failed_in
        if is_new:
            yield first, ANYWHERE
        self._take_in_changes()
        if is_new:
            self._note_failure(
                account, classes[first], displacement.tolerance(classes[first].first_seen, self._context)
            )
        state, changes, used, start = self._state, self._state.changes, account.used, first + is_new
        used_before, standing = changes.relieved.get(account, 0), -inf
        hopeful = named = self._named.get(account) or set()
        for rush in self._rushes.values():
            if account not in rush.tried_by:
                gainers = rush.gainers
                if gainers.narrowed:
                    hopeful = hopeful.union(gainers.narrowed(account))
                else:
                    standing = max(standing, inf if account in gainers.accounts else gainers.standing)
                    if gainers.classes:
                        hopeful = hopeful.union(gainers.classes)
        places: Iterable[int] = range(start, len(classes))
        if not (standing > -inf or used < used_before or account in changes.enqueued):
            places = (
                compress(places, map(hopeful.__contains__, islice(classes, start, None))) if hopeful else ()
            )
        failed: dict[object, list[Request]] = {}  # by shape, since the last start
        least_priority: dict[tuple[int, float], float] = {}  # to displace any job; by charge and tolerance
        has_a_hold = account.name in self._holds.projects
        for at in places:
            job_class = classes[at]
            charge = job_class.charges[account]
            # A class that is new has no past failure to go by. Nor has one with a better claim.
            if account not in job_class.failed_in or (
                used < used_before and self._has_a_better_claim(account, job_class, used_before)
            ):
                opening = ANYWHERE
            elif (
                standing == inf
                or job_class in hopeful
                or (standing > -inf and account.standing(used + charge) < standing)
            ):
                opening = self._opening
            else:
                continue
            terms, tolerance = job_class.terms, displacement.tolerance(job_class.first_seen, self._context)
            if (least := least_priority.get((charge, tolerance))) is None:
                least = least_priority[charge, tolerance] = self._least_priority(account, charge, tolerance)
            if has_a_hold and job_class.jobs[0].id in self._holds.all:
                yield at, opening
            elif terms.priority >= least or (opening.free_room and self._has_free_room(account, terms)):
                request = terms.request
                for other in failed.get((state.queue.shape_of(job_class), tolerance), ()) if failed else ():
                    if other.cpu <= request.cpu and other.memory <= request.memory:
                        break
                else:
                    yield at, opening
                    failed.setdefault((state.queue.shape_of(job_class), tolerance), []).append(request)
            named.discard(job_class)
            self._note_failure(account, job_class, tolerance)
        if not first:  # so each of its classes has now seen all that has changed
            self._named.pop(account, None)
            changes.relieved.pop(account, None)
            changes.enqueued.discard(account)
            for rush in self._rushes.values():
                rush.tried_by.add(account)

    def _note_failure(self, account: Account, job_class: JobClass, tolerance: float) -> None:
        if tolerance == 1:
            self._openings.note_exact_failure()
        if account not in job_class.failed_in:
            job_class.failed_in += (account,)
            self._openings.failed.add(job_class, account)
            self._has_failures = True

    def _has_a_better_claim(self, account: Account, job_class: JobClass, used_before: float) -> bool:
        """Whether a job might gain by its project's using less than it did, or having waited for longer."""
        state, charge, job = self._state, job_class.charges[account], job_class.jobs[0]
        if used_before + charge <= account.quota:
            return False
        if used_before == inf and (state.accounts.limits_on(job.job, account) or state.loans_from(job.id)):
            return True
        has_priorities = len(state.queue.priorities_seen) > 1
        tolerance = displacement.tolerance(job.first_seen, self._context)
        return (has_priorities and account.quota_depth(0) >= 0) or self._has_a_claim(
            account, charge, tolerance
        )

    def _least_priority(self, account: Account, charge: int, tolerance: float) -> float:
        """The least priority at which a job might displace. With no claim, it must outrank one of its project's."""
        if self._has_a_claim(account, charge, tolerance):
            return -inf
        return min(own) + 1 if (own := self._state.priorities[account]) else inf

    def _has_a_claim(self, account: Account, charge: int, tolerance: float) -> bool:
        """Whether a job might displace an idle one, or one of another project."""
        state = self._state
        if account.quota_depth(charge) >= 0 or (charge and state.idle):
            return True
        only_cheap = bool(state.settings.patience) and account not in self._patient
        for own in account.path:
            standing = own.standing(own.used + charge) * (tolerance if only_cheap else 1)
            if own.parent and own.parent.highest_borrower(only_cheap) > standing:
                return True
        return False

    def _has_free_room(self, account: Account, terms: Terms) -> bool:
        """Many projects ask for the same, so a lack of it is remembered until room comes free."""
        if (account.group, terms) in self._no_free_room:
            return False
        if has_room(self._state, terms, self._state.nodes.scopes(terms)[account.group].mask):
            return True
        self._no_free_room.add((account.group, terms))
        return False

    def might_displace(self, job: Candidate, opening: Opening) -> bool:
        for claimant in displacement.claimants(self._state, self._context, job):
            if opening is ANYWHERE or (
                job.limits and any(limit.excess(claimant.charge) > 0 for limit in job.limits)
            ):
                return True
            rivals = [each.nodes() for each in opening.rivals if not claimant.losers.isdisjoint(each.leaves)]
            if mask := reduce(or_, rivals, opening.victims) & job.usable:
                if job.terms.replicas > 1 and self._state.capacity.fits(job.terms.request, mask):
                    return True  # a gang may have lacked only the free room there
                mask = claimant.promising(mask)
                if mask.bit_count() > max(openings.FEW, len(self._state.capacity.nodes) // 4) or (
                    mask and might_make_room(claimant, self._holds.access(job), mask)
                ):
                    return True
        return False
