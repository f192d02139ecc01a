"""Finds the waiting jobs that a change of some nodes might let start. It may find too many, but never too few.

There are five ways in which a job that has failed to start can gain by such a change, and a method for each. Two
of them work out what the nodes would have free with every possible victim gone, and look up the jobs that fit there.
`turn_filter` gives those a turn, and the rules decide.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from itertools import chain, islice
from math import inf
from operator import attrgetter, or_

from msgspec import Struct

from reconciler.scheduling import displacement
from reconciler.scheduling.accounts import Account, parting
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.capacity import Node, plus_all
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.displacement import is_too_young
from reconciler.scheduling.failed_jobs import FailedJobs
from reconciler.scheduling.holds import Holds
from reconciler.scheduling.queue import JobClass, order_from
from reconciler.scheduling.ranking import WITHIN_QUOTA, Ranking
from reconciler.scheduling.resources import Allocation, FreeResources
from reconciler.scheduling.state import SchedulerState

FEW = 48
"""Changed nodes, or classes that fit them. With more, it is quicker to give every project its turn."""

_charge = attrgetter("charge")


class Opening(Struct):
    """Where a job might find room that it didn't find before."""

    free_room: int  # nodes
    victims: int  # nodes
    rivals: set[Account] = set()  # and the nodes of these, if it may take from them

    def joined(self, other: "Opening") -> "Opening":
        return Opening(
            self.free_room | other.free_room, self.victims | other.victims, self.rivals | other.rivals
        )


class Gainers(Struct):
    """Those that might use an opening: some classes by name, or where they are too many, by project."""

    classes: Collection[JobClass] = ()
    standing: float = -inf  # any class with which its project would stand lower than this
    accounts: Collection[Account] = ()  # any of their classes
    narrowed: Callable[[Account], Iterable[JobClass]] | None = None  # if given, only these of a project's


EVERYONE = Gainers((), inf)


class Openings:
    """Looks up the jobs that failed to start but might fit in an `Opening`: nodes with new room or new victims."""

    def __init__(self, state: SchedulerState, holds: Holds) -> None:
        self._state = state
        self._holds = holds
        self.failed = FailedJobs(state)
        self._tolerance = 1.0  # the least that any failed job has
        self._exact_in = -1  # the last epoch in which a job failed that had no tolerance

    def begin_pass(self, context: PassContext, patient: list[Account]) -> None:
        self._context, self._patient = context, patient
        is_exact = self._exact_in == context.epoch or not self._state.settings.patience
        self._tolerance = 1 if is_exact else displacement.DRIFT_TOLERATED

    def note_exact_failure(self) -> None:
        """A job that tolerates no drift has failed to start."""
        self._exact_in, self._tolerance = self._context.epoch, 1

    def by_free_room(self, opening: Opening, ranking: Ranking) -> Gainers | None:
        state = self._state
        if opening.free_room.bit_count() > FEW:
            return EVERYONE
        nodes = [
            node
            for node in state.capacity.nodes_in(opening.free_room)
            if node.free_gpus or state.queue.has_had_gpuless_jobs
        ]
        if not nodes:
            return None
        access, first = self._holds.strictest_access(), state.queue.backlogs[ranking.projects()[0]]
        for job_class in first.classes[:4]:  # usually the next turn takes it, and the others needn't be found
            terms = job_class.jobs[0].job.terms
            is_plain = terms.replicas == 1 and not (terms.constraints or nodes[0].taints)
            if is_plain and nodes[0].type.fit(access.free_on(nodes[0]), terms.request):
                return EVERYONE
        unheld, held = self.failed.vacancies(), self.failed.vacancies()
        for node in nodes:
            if (free := access.free_on(node)) is node.free:
                unheld.add(node, free)
            else:
                unheld.add(node, free, if_lent=node.free)
                held.add(node, node.free)
        # A holder's project counts in every quota group: it may take room that is held there for a younger job.
        holders = (each.holder.account.in_all_groups for each in self._holds.active)
        passing = [*chain.from_iterable(holders), *ranking.within_quota()] if held else []

        def of(account: Account) -> Iterator[JobClass]:
            yield from unheld.fitting_of([account])
            yield from filter(self._might_pass_a_hold, held.fitting_of([account]))

        fitting = chain(unheld.fitting(), filter(self._might_pass_a_hold, held.fitting_of(passing)))
        if (gainers := _named(fitting, EVERYONE)) is not EVERYONE:
            return gainers
        # Too many classes to name. Name their projects, as the first in the ranking often have only larger jobs left.
        return Gainers(accounts=unheld.accounts().union(passing), narrowed=of)

    def _might_pass_a_hold(self, job_class: JobClass) -> bool:
        """A holder might, and so might a job that is within quota, or may come before a holder in its project."""
        order, charges = job_class.jobs[0].order, job_class.charges
        holders = (hold.holder for hold in self._holds.active if hold.holder.account in charges)
        return any(each.quota_depth(charge) >= 0 for each, charge in charges.items()) or any(
            order <= holder.queued.order or job_class.owner != holder.queued.job.owner for holder in holders
        )

    def by_own_claims(self, opening: Opening, ranking: Ranking) -> Gainers | None:
        """The claims that a project has by a hold, by priority or under a department's limit, whatever it stands at."""
        state = self._state
        holders = [hold.holder.queued.id for hold in self._holds.active]
        found = [state.queue.class_of(each) for each in holders if state.loans_from(each)]
        if len(state.queue.priorities_seen) > 1:
            if opening.victims.bit_count() > FEW:
                return EVERYONE
            found += self._outranking(opening, ranking)
        for account, backlog in state.queue.backlogs.items() if state.accounts.has_departments else ():
            found += backlog.classes if account.limits else ()
        return Gainers(found) if found else None

    def _outranking(self, opening: Opening, ranking: Ranking) -> Iterator[JobClass]:
        state = self._state
        of_rivals = reduce(or_, [each.nodes() for each in opening.rivals if each.used > each.quota], 0)
        # They matter only to projects within quota.
        if len(ranking.not_borrowing) < 8 * of_rivals.bit_count() and not state.accounts.has_departments:
            of_rivals &= reduce(
                or_, [each.gpu_nodes | each.gpuless_nodes for each in ranking.not_borrowing], 0
            )
        for node in state.capacity.nodes_in(opening.victims | of_rivals):
            here = state.on_node[node]
            outranked: dict[Account, list[Booking]] = {}
            for each in here:
                backlog = state.queue.backlogs[each.account].classes
                if backlog and each.job.terms.priority < backlog[0].terms.priority:
                    outranked.setdefault(each.account, []).append(each)
            for account, lower in outranked.items():
                waiting = state.queue.backlogs[account]
                priority = min([each.job.terms.priority for each in lower])
                higher = waiting.classes[: bisect_left(waiting.orders, order_from(priority))]
                if account.limits or account.quota_depth(0) >= 0:  # more than these jobs' room may be of use
                    yield from higher
                elif node.bit & opening.victims:
                    room = plus_all(node.free, [replica for each in lower for replica in here[each]])
                    (vacancies := self.failed.vacancies()).add(node, room)
                    yield from set(higher).intersection(vacancies.fitting_of([account]))

    def by_idle_jobs(self, opening: Opening, ranking: Ranking) -> Gainers | None:
        """Any job may have an idle job's room, together with whatever else it may take on that node."""
        if not self._state.idle:
            return None
        borrowers = [each.nodes() for each in opening.rivals if each.used > each.quota]
        changed = reduce(or_, borrowers, opening.victims)
        return EVERYONE if any(each.mask & changed for each in self._state.idle) else None

    def by_cheap_victims(self, opening: Opening, ranking: Ranking) -> Gainers | None:
        """The claims beyond quota."""
        state, highest = self._state, 0.0
        if state.accounts.has_departments:
            return self._across_departments(opening, ranking)
        for root in state.accounts.roots.values():
            highest = max(highest, root.highest_borrower(bool(state.settings.patience)))
        highest = self._claims_below(highest)
        if not highest or not (lower := ranking.below(highest)):
            return None
        lowest, needed = ranking.of[lower[0]].standing, self._smallest_replica(lower, highest)
        lowest *= self._tolerance
        if (nodes := self._changed_nodes(opening, lowest, needed, is_owed=False)).bit_count() > FEW:
            return Gainers((), highest)
        vacancies, highest = self.failed.vacancies(), -inf
        for node, free, standing, gpus in self._cleared_nodes(nodes, lowest, needed, is_owed=False):
            vacancies.add(node, free, most_gpus=gpus, below=(below := self._claims_below(standing)))
            highest = max(highest, below)

        def of(*accounts: Account) -> Iterator[JobClass]:
            return (each for each in vacancies.fitting_of(accounts) if not each.jobs[0].past.displaced)

        return _named(of(*ranking.below(highest)), Gainers((), highest, (), of)) if vacancies else None

    def _claims_below(self, standing: float) -> float:
        """What a claimant must stand below, against a rival that stands there. It is rounded up."""
        return standing if self._tolerance == 1 else standing / self._tolerance * (1 + 1e-12)

    def _across_departments(self, opening: Opening, ranking: Ranking) -> Gainers | None:
        """There is no one order of standings, so each project is compared with those on the changed nodes."""
        if (nodes := self._changed_nodes(opening, -inf, 0, is_owed=False)).bit_count() > FEW:
            return EVERYONE
        rooms = list(self._cleared_nodes(nodes, -inf, 0, is_owed=False))
        here = {each.account for node, *_ in rooms for each in self._state.on_node[node]}
        rivals = [each for each in here if each.cheap or not self._state.settings.patience]

        def has_a_rival(account: Account, charge: int) -> bool:
            levels = ((parting(account, each), each) for each in rivals)
            pairs = ((account.path[depth], rival.path[depth]) for depth, rival in levels)
            return any(
                own.standing(own.used + charge) < other.standing(other.used) > 0 for own, other in pairs
            )

        lower = (
            [each for each in ranking.projects() if has_a_rival(each, ranking.of[each].charge)]
            if rooms
            else []
        )
        vacancies = self.failed.vacancies()
        for node, free, _, gpus in rooms if lower else ():
            vacancies.add(node, free, most_gpus=gpus)

        def of(*accounts: Account) -> Iterator[JobClass]:
            fitting = vacancies.fitting_of(accounts)
            return (each for each in fitting if any(has_a_rival(*pair) for pair in each.charges.items()))

        return _named(of(*lower), Gainers((), -inf, set(lower), of))

    def _smallest_replica(self, accounts: list[Account], below: float = inf) -> float:
        """The least that a replica is charged, of their jobs with which they would stand `below`.

        Zero where that takes long to find.
        """
        queue, least = self._state.queue, inf
        if queue.has_had_gpuless_jobs or len(accounts) > FEW:
            return 0
        for account in accounts:
            for each in queue.backlogs[account].classes:
                charge = each.charges[account]
                replica = charge // each.terms.replicas
                if replica < least and account.standing(account.used + charge) < below:
                    if len(queue.classes()) > FEW and not self._takes_any_node_whole(replica):
                        return 0
                    least = replica
        return least

    def by_owed_victims(self, opening: Opening, ranking: Ranking) -> Gainers | None:
        """The claims within quota, and those whose patience has run out: any borrowed room will do for them."""
        if not (owed := ranking.within_quota() + self._patient):
            return None
        has_departments = self._state.accounts.has_departments
        everyone = (
            Gainers((), -inf, set(owed)) if has_departments else Gainers((), WITHIN_QUOTA, self._patient)
        )
        needed = self._smallest_replica(owed)
        is_short = len(self._state.queue.classes()) <= FEW
        if is_short and not self._takes_any_node_whole(needed):
            return everyone
        if (nodes := self._changed_nodes(opening, 0, needed, is_owed=True)).bit_count() > FEW:
            return everyone
        vacancies = self.failed.vacancies()
        for node, free, _, _ in self._cleared_nodes(nodes, 0, needed, is_owed=True):
            vacancies.add(node, free)
        everyone.narrowed = lambda account: vacancies.fitting_of([account])
        return _named(vacancies.fitting_of(owed), everyone)

    def _takes_any_node_whole(self, gpus: float) -> bool:
        return gpus >= max([node_type.gpus for node_type, _ in self._state.nodes.empties]) > 0

    def _changed_nodes(self, opening: Opening, lowest: float, needed: float, *, is_owed: bool) -> int:
        """The opening's nodes and its rivals', less some of those that `_cleared_nodes` would leave out."""
        state, is_flat = self._state, not self._state.accounts.has_departments
        must_be_cheap = state.settings.patience and not is_owed
        nodes = opening.victims
        for rival in opening.rivals:
            if rival.standing(rival.used) > max(lowest, 0):
                for leaf in rival.leaves:
                    nodes |= leaf.cheap.nodes() if must_be_cheap else leaf.nodes()
        if is_flat and needed and self._takes_any_node_whole(needed):
            if must_be_cheap:
                nodes &= ~state.cheap.too_dear_to_clear(nodes)
            for account in state.queue.backlogs if len(state.queue.backlogs) < 8 * nodes.bit_count() else ():
                if account.gpu_nodes & nodes and account.standing(account.used) <= max(lowest, 0):
                    nodes &= ~account.gpu_nodes
        return nodes

    def _cleared_nodes(
        self, nodes: int, lowest: float, needed: float, *, is_owed: bool
    ) -> Iterator[tuple[Node, FreeResources, float, float]]:
        """What each of these nodes would have free for a claimant that stands below the given standing.

        It leaves out nodes that would have fewer GPUs free than `needed`, and victims that stand at `lowest` or less.
        """
        state, is_flat = self._state, not self._state.accounts.has_departments
        must_be_cheap = state.settings.patience and not is_owed
        has_a_budget, now = must_be_cheap and is_flat, self._context.now
        budget = state.settings.max_work_lost * state.unit
        for node in state.capacity.nodes_in(nodes):
            here, free = state.on_node[node], node.free
            suspects = [each for each in here if each.is_cheap] if must_be_cheap else here
            if not suspects or (needed and node.free_gpus + sum(map(_charge, suspects)) < needed):
                continue
            prices = []  # of each job's GPUs here: the seconds that it would lose, and how many
            freed: dict[float, list[Allocation]] = {}  # by the standing of the project
            lent: dict[Account, float] = {}  # no project loses more than it borrows
            for booking in suspects:
                account = booking.account
                over = account.used - account.quota if is_flat else inf
                standing = account.standing(account.used) if is_flat and not is_owed else inf
                lends_gpus = over > 0 and standing > lowest and (is_owed or booking.charge <= over)
                if not (lends_gpus or (is_owed and booking.exceeds_share)):
                    continue
                if not (booking.protected or is_too_young(booking, self._context)):
                    held = [each.allocation for each in here[booking]]
                    if not lends_gpus:
                        held = [Allocation(each.cpu, each.memory, (), replicas=0) for each in held]
                    freed.setdefault(standing, []).extend(held)
                    if has_a_budget:
                        prices.append((booking.seconds_at_risk(now), amount := sum(map(_charge, held))))
                        lent[account] = min(lent.get(account, 0) + amount, over)
            gpus = inf
            if prices:
                gpus = node.free_gpus + min(_most_for(sorted(prices), budget), sum(lent.values()))
                if gpus < needed:
                    continue
            for standing in sorted(freed, reverse=True):
                free = reduce(FreeResources.plus, freed[standing], free)
                if not needed or node.type.free_gpus(free) >= needed:
                    yield node, free, standing, gpus


def _most_for(prices: list[tuple[float, int]], budget: float) -> float:
    """The GPUs that could be freed for so much lost work, if jobs could be stopped in part. It is rounded up."""
    gpus = 0.0
    for seconds, amount in prices:
        if seconds * amount > budget:
            return (gpus + budget / seconds) * (1 + 1e-9)
        gpus, budget = gpus + amount, budget - seconds * amount
    return inf


def _named(classes: Iterable[JobClass], if_many: Gainers) -> Gainers | None:
    found = list(islice(classes, FEW + 1))
    return if_many if len(found) > FEW else Gainers(set(found)) if found else None
