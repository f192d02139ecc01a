"""Passes over the turns that are sure to fail, so that a pass costs what has changed and not what waits.

When a pass ends, every waiting job has just failed. One can start later only if it has a better claim (its project
uses less, or its patience has run out), or through a node that has changed since. So the others get no turn, and
those that might use a changed node search only there. A property test holds that this changes no decision.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from heapq import heappop, heappush
from itertools import count, filterfalse, islice
from math import inf, nextafter
from operator import attrgetter, indexOf, or_

from msgspec import Struct
from msgspec.structs import replace

from reconciler.model.jobs import Request, Terms
from reconciler.scheduling import displacement
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.capacity import Node
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.eligibility import Candidate
from reconciler.scheduling.holds import Holds
from reconciler.scheduling.queue import JobClass, order_of
from reconciler.scheduling.ranking import Ranking
from reconciler.scheduling.resources import Allocation, FreeResources
from reconciler.scheduling.state import SchedulerState
from reconciler.scheduling.victim_search import might_make_room

FEW = 48
"""Changed nodes, or classes that fit them. With more, it is quicker to give every project its turn."""


class Hope(Struct):
    """Through what a job might start."""

    free_room: int  # nodes
    victims: int  # nodes
    rivals: set[Account] = set()  # and the nodes of these, if it may take from them

    def joined(self, other: "Hope") -> "Hope":
        return Hope(
            self.free_room | other.free_room, self.victims | other.victims, self.rivals | other.rivals
        )


ANYWHERE = Hope(-1, -1)
_charge = attrgetter("charge")
_NONE: set[JobClass] = set()


class _FailedClasses:
    """Finds those that fit in some free room."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._by_cpu: defaultdict[tuple[Terms, bool], list[tuple[int, int, int, JobClass]]] = defaultdict(
            list
        )
        """By what they ask but for CPU and memory, and whether they may borrow held room."""
        self._sorted: set[JobClass] = set()
        self._serials = count()
        self.unsorted: set[JobClass] = set()

    def is_empty(self) -> bool:
        return not (self._sorted or self.unsorted)

    def fitting(self, node: Node, free: FreeResources, if_lent: FreeResources) -> Iterator[JobClass]:
        """`if_lent` is what a job has that may borrow held room for its timeout or its checkpoints."""
        if self.unsorted:
            self._sort()
        for (terms, may_borrow), entries in self._by_cpu.items():
            room = if_lent if may_borrow else free
            if node.type.fit(room, terms.request) and node.bit & self._state.nodes.admitting(terms)[0]:
                memory, fed = max(room.memory, 0), bisect_right(entries, (max(room.cpu, 0), inf))
                for _, needs, _, job_class in islice(entries, fed):
                    if needs <= memory and job_class.jobs:
                        yield job_class

    def _sort(self) -> None:
        if len(self._sorted) > 1.5 * len(self._state.queue.classes()) + 16:  # mostly classes that are gone
            self.unsorted, self._sorted = self.unsorted | self._sorted, set()
            self._by_cpu.clear()
        for job_class in [each for each in self.unsorted - self._sorted if each.jobs]:
            terms = job_class.jobs[0].job.terms
            request, may_borrow = terms.request, bool(terms.timeout or terms.checkpoint_every)
            gpus = Terms(replace(request, cpu=0, memory=0), 1, "", terms.constraints, terms.tolerations)
            insort(
                self._by_cpu[gpus, may_borrow], (request.cpu, request.memory, next(self._serials), job_class)
            )
            self._sorted.add(job_class)
        self.unsorted.clear()


class _Chances(Struct):
    """Who might gain by the changes of one round."""

    hope: Hope
    classes: dict[Account, set[JobClass]] = {}  # each until its next failure
    accounts: set[Account] = set()  # any of their classes
    standing: float = -inf  # any class with which its project would stand lower than this
    enqueued: set[Account] = set()
    relieved: dict[Account, float] = {}


class TurnFilter:
    def __init__(self, state: SchedulerState, holds: Holds) -> None:
        self._state = state
        self._holds = holds
        self._failed = _FailedClasses(state)
        self._earlier = _Chances(Hope(0, 0))  # from the last round, and so from after some of its turns
        self._latest = _Chances(Hope(0, 0))
        self._hope = Hope(0, 0)  # of both
        self._fit_free_room: set[JobClass] = set()  # each until its next failure, or until the room is gone
        self._alarms: list[tuple[float, int]] = []
        self._now = -inf  # of the last pass
        self._patient: list[Account] = []

    def begin_pass(self, context: PassContext) -> None:
        state, changes, self._context = self._state, self._state.changes, context
        while self._alarms and self._alarms[0][0] <= context.now:
            changes.exposed |= heappop(self._alarms)[1]
        for epoch in [each for each in changes.started if each != context.epoch]:
            changes.exposed |= changes.started.pop(epoch)
        patience, by_key = state.settings.patience, state.accounts.by_key
        due = [key for key, since in context.below_share_since.items() if since + patience <= context.now]
        self._patient = [by_key[key] for key in due if key in by_key] if patience else []
        for account in self._patient:
            if context.below_share_since[account.key] + patience > self._now:
                changes.relieved[account] = inf
        self._now = context.now

    def end_pass(self) -> float:
        """Returns when a job that was shielded no longer is."""
        for alarm in self._context.alarms.items():
            heappush(self._alarms, alarm)
        for job_id, times in self._context.times_displaced.items():
            if times >= displacement.MOST_DISPLACEMENTS and (booking := self._state.bookings.get(job_id)):
                self._state.changes.exposed |= booking.mask
        return self._alarms[0][0] if self._alarms else inf

    def begin_round(self) -> None:
        self._take_in_changes(self._state.ranking())
        self._earlier, self._latest = self._latest, _Chances(Hope(0, 0))
        self._hope = self._earlier.hope
        if not self._hope.free_room:
            self._fit_free_room.clear()

    def next_account(self, done: set[Account]) -> Account | None:
        """The first in the ranking that might start a job. Those before it are added to `done`."""
        ranking, earlier, latest = self._state.ranking(), self._earlier, self._latest
        self._take_in_changes(ranking)
        in_order = ranking.projects()
        first = next(filterfalse(done.__contains__, in_order), None)
        if first is None or first in earlier.enqueued:
            return first
        if ranking.of[first].standing < max(earlier.standing, latest.standing):
            return first
        hopeful = earlier.accounts.union(earlier.classes, earlier.enqueued, earlier.relieved)
        hopeful.update(latest.accounts, latest.classes, latest.enqueued, latest.relieved)
        hopeful.update(*[job_class.charges for job_class in self._fit_free_room])
        if not (hopeful := (hopeful - done) & ranking.of.keys()):
            return None
        at = indexOf(map(hopeful.__contains__, in_order), True)
        done.update(in_order[:at])
        return in_order[at]

    def turns(self, account: Account, first: int) -> Iterator[tuple[int, Hope]]:
        """Positions in its backlog. The caller goes on to the next only if a turn has failed."""
        earlier, latest, used = self._earlier, self._latest, account.used
        classes = self._state.queue.backlogs[account].classes
        used_before = max(earlier.relieved.get(account, 0), latest.relieved.get(account, 0))
        named = earlier.classes.get(account, _NONE), latest.classes.get(account, _NONE)
        standing = max(earlier.standing, latest.standing)
        tries_all = standing == inf or account in earlier.accounts or account in latest.accounts
        stands_low = account.standing(used) < standing
        failed: defaultdict[object, list[Request]] = defaultdict(list)  # by shape, since the last start
        for at in range(first, len(classes)):
            job_class = classes[at]
            charge = job_class.charges[account]
            # A class that is new has no past failure to go by. Nor has one with a better claim.
            if account not in job_class.failed_in or (
                used < used_before and self._has_a_better_claim(account, charge, used_before)
            ):
                hope = ANYWHERE
            elif (
                tries_all
                or job_class in named[0]
                or job_class in named[1]
                or job_class in self._fit_free_room
                or (stands_low and account.standing(used + charge) < standing)
            ):
                hope = self._hope
            else:
                continue
            job, smaller = job_class.jobs[0], failed[job_class.shape]
            request = job.job.terms.request
            for other in smaller if job.id not in self._holds.all else ():
                if other.cpu <= request.cpu and other.memory <= request.memory:
                    break
            else:
                yield at, hope
                smaller.append(request)
            if account not in job_class.failed_in:
                job_class.failed_in.add(account)
                self._failed.unsorted.add(job_class)
            named[0].discard(job_class)
            named[1].discard(job_class)
            if len(job_class.charges) == 1:
                self._fit_free_room.discard(job_class)
        for chances in (
            (earlier, latest) if not first else ()
        ):  # every class has now seen all that has changed
            chances.classes.pop(account, None)
            chances.relieved.pop(account, None)
            chances.accounts.discard(account)
            chances.enqueued.discard(account)

    def _has_a_better_claim(self, account: Account, charge: int, used_before: float) -> bool:
        """Whether a job might gain by its project's using less than it did."""
        if used_before + charge <= account.quota:
            return False
        if used_before == inf or account.has_quota_for(charge) or len(self._state.queue.priorities_seen) > 1:
            return True
        assert account.parent
        only_cheap = bool(self._state.settings.patience) and account not in self._patient
        return bool(account.parent.borrowers_above(account.standing(account.used + charge), only_cheap))

    def might_displace(self, job: Candidate, hope: Hope) -> bool:
        for claimant in displacement.claimants(self._state, self._context, job):
            if hope is ANYWHERE or (
                job.limits and any(limit.excess(claimant.charge) > 0 for limit in job.limits)
            ):
                return True
            rivals = [each.nodes() for each in hope.rivals if not claimant.losers.isdisjoint(each.leaves)]
            if mask := reduce(or_, rivals, hope.victims) & job.usable:
                if job.terms.replicas > 1 and self._state.capacity.best(job.terms.request, mask):
                    return True  # a gang may have lacked only the free room there
                mask = claimant.promising(mask)
                if mask.bit_count() > FEW or (
                    mask and might_make_room(claimant, self._holds.access(job), mask)
                ):
                    return True
        return False

    def _take_in_changes(self, ranking: Ranking) -> None:
        changes, latest = self._state.changes, self._latest
        if changes.enqueued or changes.relieved:
            latest.enqueued |= changes.enqueued
            for account, used in changes.relieved.items():
                latest.relieved[account] = max(latest.relieved.get(account, 0), used)
            changes.enqueued, changes.relieved = set(), {}
        if self._fit_free_room and not any(self._with_room(self._hope.free_room)):
            self._fit_free_room.clear()
        if not (changes.freed or changes.exposed or changes.grown):
            return
        new = Hope(changes.freed, changes.freed | changes.exposed, changes.grown)
        changes.freed, changes.exposed, changes.grown = 0, 0, set()
        latest.hope, self._hope = latest.hope.joined(new), self._hope.joined(new)
        if latest.standing == inf or self._failed.is_empty():
            return
        is_few = new.victims.bit_count() <= FEW
        fitting = (
            list(islice(self._fitting_free_room(new.free_room), FEW + 1)) if is_few and new.free_room else []
        )
        if not is_few or len(fitting) > FEW:
            latest.standing = inf
        elif ranking.of:
            self._fit_free_room.update(fitting)
            self._look_at_own_claims(new)
            self._look_at_reclaims(new, ranking)

    def _add(self, classes: Iterable[JobClass], most: int | None = None) -> bool:
        """False where there are too many."""
        most = FEW if most is None else most
        found = list(islice(classes, most + 1))
        if len(found) > most:
            return False
        for job_class in found:
            for account in job_class.charges:
                self._latest.classes.setdefault(account, set()).add(job_class)
        return True

    def _fitting_free_room(self, freed: int) -> Iterator[JobClass]:
        held = reduce(or_, [hold.mask for hold in self._holds.active], 0)
        for node in self._with_room(freed):
            free = self._holds.strictest_access().free_on(node) if node.bit & held else node.free
            yield from self._failed.fitting(node, free, node.free)
            if free is not node.free:
                yield from filter(self._might_pass_a_hold, self._failed.fitting(node, node.free, node.free))

    def _with_room(self, nodes: int) -> Iterator[Node]:
        for node in self._state.capacity.nodes_in(nodes):
            if node.node_class and (node.node_class.free_gpus or self._state.queue.has_had_gpuless_jobs):
                yield node

    def _might_pass_a_hold(self, job_class: JobClass) -> bool:
        """A holder might, and so might a job that comes before a holder in its project, or is within quota."""
        job = job_class.jobs[0]
        return any(each.quota_depth(charge) >= 0 for each, charge in job_class.charges.items()) or any(
            job.order <= hold.holder.queued.order
            for hold in self._holds.active
            if hold.holder.account in job_class.charges
        )

    def _look_at_own_claims(self, new: Hope) -> None:
        """Those that a project has by a hold, by priority or under a department's limit, whatever it stands at."""
        state, changed = self._state, new.victims
        holders = [hold.holder.queued.id for hold in self._holds.active]
        found = [state.queue.class_of(each) for each in holders if state.loans_from(each)]
        if state.accounts.has_departments:
            self._latest.accounts.update(each for each in state.queue.backlogs if each.limits)
        if len(state.queue.priorities_seen) > 1:
            changed = reduce(or_, [each.nodes() for each in new.rivals if each.used > each.quota], changed)
            here = (each for node in state.capacity.nodes_in(changed) for each in state.on_node[node])
            for account, priority in {(each.account, each.job.terms.priority) for each in here}:
                backlog = state.queue.backlogs[account].classes
                found += backlog[: bisect_left(backlog, (-priority,), key=order_of)]
        self._add(found, len(found))

    def _look_at_reclaims(self, new: Hope, ranking: Ranking) -> None:
        state, latest = self._state, self._latest
        # With departments, the standings of projects can't be compared.
        lowest, highest, highest_cheap = -inf, inf, inf
        if not state.accounts.has_departments:
            lowest, highest, highest_cheap = ranking.of[ranking.projects()[0]].standing, 0, 0
            for root in state.accounts.roots.values():
                for account, standing in root.borrowers.items():
                    if standing > highest_cheap and (account.cheap or not state.settings.patience):
                        highest_cheap = standing
                    if standing > highest:
                        highest = standing
        if lowest < highest_cheap:
            needed = self._smallest_replica(ranking, highest_cheap)
            rooms = [each for each in self._cleared_nodes(new, lowest, needed, True) if each[2] > lowest]
            fitting = (
                job_class
                for node, free, standing in rooms
                for job_class in self._failed.fitting(node, free, free)
                for account, charge in job_class.charges.items()
                if account.standing(account.used + charge) < standing
            )
            if rooms and not self._add(fitting):
                latest.standing = max(latest.standing, *[standing for *_, standing in rooms])
        patient = [each for each in self._patient if each.standing(each.used) < highest]
        if lowest <= 0 or patient:
            cleared = self._cleared_nodes(new, 0, 0, False)
            fitting = (each for node, free, _ in cleared for each in self._failed.fitting(node, free, free))
            if len(state.queue.classes()) <= FEW or not self._add(fitting):
                latest.standing = max(latest.standing, nextafter(0, 1) if lowest > -inf else inf)
                latest.accounts.update(patient)

    def _smallest_replica(self, ranking: Ranking, standing: float) -> float:
        """The least that a replica is charged, among the jobs with which a project would stand lower than this."""
        queue, smallest = self._state.queue, inf
        if len(queue.classes()) > FEW or queue.has_had_gpuless_jobs or standing == inf:
            return 0
        for account in ranking.projects():
            if ranking.of[account].standing >= standing:
                break
            for job_class in queue.backlogs[account].classes:
                smallest = min(smallest, job_class.charges[account] // job_class.jobs[0].job.terms.replicas)
        return smallest

    def _cleared_nodes(
        self, new: Hope, lowest: float, needed: float, only_cheap: bool
    ) -> Iterator[tuple[Node, FreeResources, float]]:
        """The changed nodes without what is borrowed, or is cheap too; and the highest standing of its projects.

        It leaves out those that would have fewer GPUs free than `needed`.
        """
        state, is_flat = self._state, not self._state.accounts.has_departments
        must_be_cheap = only_cheap and state.settings.patience
        nodes = new.victims
        for rival in new.rivals:
            if rival.standing(rival.used) > max(lowest, 0):
                for leaf in rival.leaves:
                    nodes |= leaf.cheap.nodes() if must_be_cheap else leaf.nodes()
        for node in state.capacity.nodes_in(nodes):
            here, free, highest = state.on_node[node], node.free, -inf
            victims = [each for each in here if each in each.account.cheap] if must_be_cheap else here
            if not victims or (needed and node.type.free_gpus(free) + sum(map(_charge, victims)) < needed):
                continue
            for booking in victims:
                account = booking.account
                over = account.used - account.quota if is_flat else inf
                lends_gpus = booking.charge <= over > 0 if only_cheap else over > 0
                if not (lends_gpus or (booking.exceeds_share and not only_cheap)):
                    continue
                if booking.protected or displacement.is_too_young(booking, self._context):
                    continue
                for _, each in here[booking]:
                    free = free.plus(each if lends_gpus else Allocation(each.cpu, each.memory, ()))
                highest = max(highest, account.standing(account.used) if is_flat else inf)
            if highest > -inf:
                yield node, free, highest
