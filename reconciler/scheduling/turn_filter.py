"""Passes over the turns that are sure to fail, so that a pass costs what has changed and not what waits.

When a pass ends, every waiting job has just failed. One can start later only if it has a better claim (its project
uses less, or its patience has run out), or through a node that has changed since. So the others get no turn, and
those that might use a changed node search only there. A property test holds that this changes no decision.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import reduce
from heapq import heappop, heappush
from itertools import count, filterfalse, islice
from math import inf, nextafter
from operator import indexOf, or_

from msgspec import Struct
from msgspec.structs import replace

from reconciler.model.jobs import Request, Terms
from reconciler.scheduling import displacement
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.capacity import Node
from reconciler.scheduling.changes import Changed
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.eligibility import Candidate
from reconciler.scheduling.holds import Holds
from reconciler.scheduling.queue import JobClass, order_of
from reconciler.scheduling.resources import Allocation, FreeResources
from reconciler.scheduling.state import SchedulerState
from reconciler.scheduling.victim_search import might_make_room

FEW = 48
"""Changed nodes, or classes that fit them. With more, it is quicker to give every project its turn."""


class Hope(Struct):
    """Through what a job might start."""

    free_room: int  # nodes
    victims: int  # nodes
    rivals: Collection[Account] = ()  # and the nodes of these, if it may take from them


ANYWHERE = Hope(-1, -1)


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

    def fitting(self, node: Node, free: FreeResources, if_lent: FreeResources) -> Iterator[JobClass]:
        """`if_lent` is what a job has that may borrow held room for its timeout or its checkpoints."""
        if self.unsorted:
            self._sort()
        for (terms, may_borrow), entries in self._by_cpu.items():
            room = if_lent if may_borrow else free
            if node.type.fit(room, terms.request) and node.bit & self._state.nodes.admitting(terms)[0]:
                memory, fed = max(room.memory, 0), bisect_right(entries, (max(room.cpu, 0), inf))
                yield from (each[-1] for each in islice(entries, fed) if each[1] <= memory and each[-1].jobs)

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


class TurnFilter:
    def __init__(self, state: SchedulerState, holds: Holds) -> None:
        self._state = state
        self._holds = holds
        self._failed = _FailedClasses(state)
        self._earlier = Changed()  # during the last round, and so after some of its turns
        self._alarms: list[tuple[float, int]] = []
        self._now = -inf  # of the last pass
        self._patient: list[Account] = []
        self._version = -1  # of the changes that the following were worked out from
        self._classes: set[JobClass] = set()  # that fit what a changed node might give
        self._accounts: set[Account] = set()  # all of whose classes might
        self._hope = Hope(0, 0)
        self._standing = -inf  # so might those of each project that would stand lower

    def begin_pass(self, context: PassContext) -> None:
        state, self._context = self._state, context
        while self._alarms and self._alarms[0][0] <= context.now:
            state.changes.expose(heappop(self._alarms)[1])
        for epoch in [each for each in state.changes.started if each != context.epoch]:
            state.changes.expose(state.changes.started.pop(epoch))
        patience, by_key = state.settings.patience, state.accounts.by_key
        due = [key for key, since in context.below_share_since.items() if since + patience <= context.now]
        self._patient = [by_key[key] for key in due if key in by_key] if patience else []
        for account in self._patient:
            if context.below_share_since[account.key] + patience > self._now:
                state.changes.relieve(account)
        self._now = context.now

    def end_pass(self) -> float:
        """Returns when a job that was shielded no longer is."""
        for alarm in self._context.alarms.items():
            heappush(self._alarms, alarm)
        for job_id, times in self._context.times_displaced.items():
            if times >= displacement.MOST_DISPLACEMENTS and (booking := self._state.bookings.get(job_id)):
                self._state.changes.expose(booking.mask)
        return self._alarms[0][0] if self._alarms else inf

    def begin_round(self) -> None:
        self._state.ranking()  # so that new jobs count as this round's news
        self._earlier, self._state.changes.latest = self._state.changes.latest, Changed()
        self._version = -1

    def _note_failure(self, account: Account, job_class: JobClass) -> None:
        if account not in job_class.failed_in:
            job_class.failed_in.add(account)
            self._failed.unsorted.add(job_class)

    def next_account(self, done: set[Account]) -> Account | None:
        """The first in the ranking that might start a job. Those before it are added to `done`."""
        state, earlier = self._state, self._earlier
        ranking, latest = state.ranking(), state.changes.latest
        in_order = ranking.projects()
        first = next(filterfalse(done.__contains__, in_order), None)
        if first is None or first in earlier.enqueued or first in earlier.relieved:
            return first
        self._find_hopeful()
        if ranking.of[first].standing < self._standing:
            return first
        hopeful = self._accounts.union(earlier.enqueued, earlier.relieved, latest.enqueued, latest.relieved)
        hopeful.update(*[job_class.charges for job_class in self._classes])
        if not (hopeful := (hopeful - done) & ranking.of.keys()):
            return None
        at = indexOf(map(hopeful.__contains__, in_order), True)
        done.update(in_order[:at])
        return in_order[at]

    def turns(self, account: Account, first: int) -> Iterator[tuple[int, Hope]]:
        """Positions in its backlog. The caller goes on to the next only if a turn has failed."""
        earlier, latest, used = self._earlier, self._state.changes.latest, account.used
        classes = self._state.queue.backlogs[account].classes
        used_before = max(earlier.relieved.get(account, 0), latest.relieved.get(account, 0))
        failed: defaultdict[object, list[Request]] = defaultdict(list)  # by shape, since the last start
        tries_all = None
        for at in range(first, len(classes)):
            job_class = classes[at]
            charge, hope = job_class.charges[account], ANYWHERE
            # A class that is new has no past failure to go by. Nor has one with a better claim.
            if account in job_class.failed_in and (
                used >= used_before or not self._has_a_better_claim(account, charge, used_before)
            ):
                if tries_all is None:
                    self._find_hopeful()
                    tries_all = account in self._accounts or self._standing == inf
                    stands_low = account.standing(used) < self._standing
                if not (
                    tries_all
                    or job_class in self._classes
                    or (stands_low and account.standing(used + charge) < self._standing)
                ):
                    continue
                hope = self._hope
            job, smaller = job_class.jobs[0], failed[job_class.shape]
            request = job.job.terms.request
            for other in smaller if job.id not in self._holds.all else ():
                if other.cpu <= request.cpu and other.memory <= request.memory:
                    break
            else:
                yield at, hope
                smaller.append(request)
            self._note_failure(account, job_class)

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

    def _find_hopeful(self) -> None:
        state, earlier, latest = self._state, self._earlier, self._state.changes.latest
        if self._version == state.changes.version:
            return
        self._version, self._classes, self._accounts, self._standing = (
            state.changes.version,
            set(),
            set(),
            -inf,
        )
        freed, grown = earlier.freed | latest.freed, earlier.grown | latest.grown
        self._hope = Hope(freed, freed | earlier.exposed | latest.exposed, grown)
        if self._hope.victims.bit_count() > FEW or not self._add(self._fitting_free_room(freed)):
            self._standing = inf
        elif self._hope.victims or grown:
            self._look_at_own_claims(self._hope.victims, grown)
            self._look_at_reclaims()

    def _add(self, classes: Iterator[JobClass]) -> bool:
        """False where there are too many."""
        found = list(islice(classes, FEW + 1))
        self._classes.update(found if len(found) <= FEW else ())
        return len(found) <= FEW

    def _fitting_free_room(self, freed: int) -> Iterator[JobClass]:
        state = self._state
        for node in state.capacity.nodes_in(freed):
            if node.node_class and (node.node_class.free_gpus or state.queue.has_had_gpuless_jobs):
                is_held = any(node.bit & hold.mask for hold in self._holds.active)
                free = self._holds.strictest_access().free_on(node) if is_held else node.free
                yield from self._failed.fitting(node, free, node.free)

    def _look_at_own_claims(self, changed: int, grown: set[Account]) -> None:
        """Those that a project has by a hold, by priority or under a department's limit, whatever it stands at."""
        state = self._state
        for hold in self._holds.active:
            holder, backlog = hold.holder.queued, state.queue.backlogs[hold.holder.account].classes
            if hold.mask & changed:  # it is open to the jobs that come before its own
                self._classes.update(backlog[: bisect_right(backlog, holder.order, key=order_of)])
            elif self._hope.free_room or state.loans_from(holder.id):
                self._classes.add(state.queue.class_of(holder.id))
        if state.accounts.has_departments:
            self._accounts.update(each for each in state.queue.backlogs if each.limits)
        if len(state.queue.priorities_seen) > 1:
            changed = reduce(or_, [each.nodes() for each in grown if each.used > each.quota], changed)
            here = (each for node in state.capacity.nodes_in(changed) for each in state.on_node[node])
            for account, priority in {(each.account, each.job.terms.priority) for each in here}:
                backlog = state.queue.backlogs[account].classes
                self._classes.update(backlog[: bisect_left(backlog, (-priority,), key=order_of)])

    def _look_at_reclaims(self) -> None:
        state, ranking = self._state, self._state.ranking()
        lowest, highest, highest_cheap = (
            -inf,
            inf,
            inf,
        )  # with departments, standings can't be compared like this
        if not state.accounts.has_departments:
            lowest = ranking.of[ranking.projects()[0]].standing
            borrowers = [each for root in state.accounts.roots.values() for each in root.borrowers.items()]
            highest = max([standing for _, standing in borrowers], default=0)
            cheap = [standing for each, standing in borrowers if each.cheap]
            highest_cheap = max(cheap, default=0) if state.settings.patience else highest
        is_long = len(state.queue.classes()) > FEW
        if lowest < highest_cheap:
            rooms = [each for each in self._cleared_nodes(lowest, only_cheap=True) if each[2] > lowest]
            fitting = (
                job_class
                for node, free, standing in rooms
                for job_class in self._failed.fitting(node, free, free)
                if any(each.standing(each.used + charge) < standing for each, charge in job_class.charges.items())
            )
            highest_cheap = -inf if self._add(fitting) else max([standing for *_, standing in rooms])
        self._standing = highest_cheap
        patient = [each for each in self._patient if each.standing(each.used) < highest]
        if (lowest <= 0 or patient) and not (
            is_long and self._add_fitting(self._cleared_nodes(0, only_cheap=False))
        ):
            self._standing = max(self._standing, nextafter(0, 1) if lowest > -inf else inf)
            self._accounts.update(patient)

    def _add_fitting(self, rooms: Iterable[tuple[Node, FreeResources, float]]) -> bool:
        return self._add(each for node, free, _ in rooms for each in self._failed.fitting(node, free, free))

    def _cleared_nodes(
        self, lowest: float, *, only_cheap: bool
    ) -> Iterator[tuple[Node, FreeResources, float]]:
        """The changed nodes without what is borrowed, or is cheap too; and the highest standing of its projects."""
        state, hope, is_flat = self._state, self._hope, not self._state.accounts.has_departments
        most_lost = state.settings.max_work_lost if only_cheap and state.settings.patience else inf
        rivals = [
            leaf.cheap.nodes() if most_lost < inf else leaf.nodes()
            for each in hope.rivals
            if each.standing(each.used) > max(lowest, 0)
            for leaf in each.leaves
        ]
        held = (
            0 if only_cheap else hope.free_room & reduce(or_, [hold.mask for hold in self._holds.active], 0)
        )
        for node in state.capacity.nodes_in(reduce(or_, rivals, hope.victims)):
            free, highest = node.free, -inf
            for booking, replicas in state.on_node[node].items():
                account = booking.account
                over = account.used - account.quota if is_flat else inf
                lends_gpus = booking.charge <= over > 0 if only_cheap else over > 0
                lends_gpus = lends_gpus and booking.seconds_at_risk(self._now) * booking.gpus <= most_lost
                if not (lends_gpus or (booking.exceeds_share and not only_cheap)):
                    continue
                if booking.protected or displacement.is_too_young(booking, self._context):
                    continue
                for _, each in replicas:
                    free = free.plus(each if lends_gpus else Allocation(each.cpu, each.memory, ()))
                highest = max(highest, account.standing(account.used) if is_flat else inf)
            if highest > -inf or node.bit & held:  # a job within quota may pass a hold
                yield node, free, highest
