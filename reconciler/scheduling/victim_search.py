"""Finds the jobs to stop so that a pending one can start, losing the least work. It changes nothing.

It makes room for one replica at a time. Nodes are looked at in the order of their cheapest possible victim, until
none that is left can beat the best so far. On each, `victim_choice` finds the cheapest set that makes
room. A gang takes the node with the lowest cost for each replica gained, and at the end every victim that has
become needless is dropped. So the result is the cheapest there is for a single replica, short of the limits
below, and usually for a gang.
"""

from collections.abc import Iterable, Iterator
from heapq import heappop, heappush, merge
from itertools import chain, count, groupby
from math import inf
from typing import NamedTuple

from reconciler.scheduling.accounts import Limit
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.capacity import Node
from reconciler.scheduling.context import PassContext
from reconciler.scheduling.displacement import NO_LOSS, Claimant, Victim, claimants, cost, is_too_young
from reconciler.scheduling.eligibility import Candidate
from reconciler.scheduling.holds import HoldAccess
from reconciler.scheduling.state import SchedulerState
from reconciler.scheduling.victim_choice import VictimChoice

NODES_COMPARED = 32
"""Nodes on which room can be made, for a replica. Later ones start from a dearer victim, so they seldom win.

An eighth as many are compared once a node is found that loses nothing, as its victims haven't started.
"""

GANG_RETRIES = 8
"""Further searches for a gang within quota, each without one of the victims that led the first to a dead end."""

# The jobs on so few nodes, on an eighth of them, or on one project's, are sorted anew. That is quicker than
# picking them out of all jobs.
_FEW_NODES = 24
# More than a node full of drafts and claims costs, and less than any running job.
_NOTHING_LOST = 64 * NO_LOSS


class VictimSet(NamedTuple):
    victims: list[Booking]
    mask: int  # where the claimant fits once they are gone


def find_victims(
    state: SchedulerState, context: PassContext, job: Candidate, access: HoldAccess
) -> VictimSet | None:
    for claimant in claimants(state, context, job):
        mask = job.preferred & job.scope.within(claimant.charge) & ~access.no_victims
        if found := cheapest_victims(claimant, access, mask):
            return found
    return None


def cheapest_victims(claimant: Claimant, access: HoldAccess, mask: int) -> VictimSet | None:
    now, domains = claimant.context.now, claimant.state.nodes.domains(claimant.job.terms, mask)
    found = [VictimSet(victims, each) for each in domains if (victims := _search(claimant, access, each))]
    return min(found, key=lambda each: sum(cost(victim, now) for victim in each.victims), default=None)


def _search(claimant: Claimant, access: HoldAccess, mask: int) -> list[Booking] | None:
    """A gang's first victims can use up what their project has borrowed, and so shield those that it needs later.

    A gang within quota then tries again, without each of them in turn.
    """
    first = _Search(claimant, access, mask)
    if (found := first.run()) or not (first.choice.met_a_quota and claimant.most_lost_by_one == inf):
        return found
    retries = (
        _Search(claimant, access, mask, spared).run() for spared in list(first.choice.chosen)[:GANG_RETRIES]
    )
    return next(filter(None, retries), None)


def might_make_room(claimant: Claimant, access: HoldAccess, mask: int) -> bool:
    """Whether one of these nodes could be cleared for a replica."""
    return VictimChoice(claimant, access, mask & ~access.no_victims).might_clear_a_node()


class _Search:
    """Chooses the nodes to clear, one after another."""

    def __init__(
        self, claimant: Claimant, access: HoldAccess, mask: int, spared: Booking | None = None
    ) -> None:
        self._mask = mask
        self._claimant = claimant
        self._state = claimant.state
        self._now = claimant.context.now
        self._job = claimant.job
        self.choice = VictimChoice(claimant, access, mask, spared)

    def run(self) -> list[Booking] | None:
        queue = self._cheapest_first()
        first = next(queue, None)
        if first is None and not self._job.limits:
            return None
        self.choice.count_room()
        if self.choice.lacking > 0 and not (first and self._make_room(chain([first], queue))):
            return None
        while limit := self._exceeded_limit():
            if (relief := self._relief(limit)) is None:
                return None
            self.choice.choose(relief)
        for victim in sorted(self.choice.chosen.values(), key=self._dearness, reverse=True):
            self.choice.choose(victim, -1)
            if self.choice.lacking > 0 or self._exceeded_limit():
                self.choice.choose(victim)
        return list(self.choice.chosen) if self._claimant.allows(self.choice.chosen.values()) else None

    def _dearness(self, victim: Victim) -> tuple[int, float, int]:
        booking = victim.booking
        above_lowest = booking.job.terms.priority - min(self._state.priorities[booking.account])
        return -1 if booking.is_idle else above_lowest, cost(booking, self._now), -booking.serial

    # Which jobs to look at

    def _cheapest_first(self) -> Iterator[Booking]:
        """The jobs that might be victims; among equals, the latest to start first."""
        state, now, claimant = self._state, self._now, self._claimant
        if not (mask := claimant.promising(self._mask)):
            return iter(())

        def order(booking: Booking) -> tuple[float, float, int]:
            return cost(booking, now), -booking.started_at, -booking.serial

        if claimant.outranked or mask.bit_count() <= max(_FEW_NODES, len(state.capacity.nodes) // 8):
            here = {each: None for node in state.capacity.nodes_in(mask) for each in state.on_node[node]}
            suspects = list(claimant.suspects(here, mask))
            if all(is_too_young(each, claimant.context) for each in suspects):  # as in a rollout
                return iter(())
            return iter(sorted(suspects, key=order))
        lists: list[Iterable[Booking]] = [
            sorted(claimant.suspects(claimant.loans | state.idle, mask), key=order)
        ]
        if claimant.losers or claimant.takes_cpu:
            lists.append(claimant.suspects(reversed(state.promised), mask))
            lists += (claimant.suspects(each, mask) for each in claimant.running_in_reach())
        return (each for each, _ in groupby(merge(*lists, key=order)))

    # Which nodes to clear

    def _make_room(self, queue: Iterator[Booking]) -> bool:
        heap: list[tuple[float, float, int, Node, list[Victim], int]] = []
        seen: set[Node] = set()
        tiebreak, rounds = count(), 0

        def price(node: Node, below: float) -> None:
            if victims := self.choice.cheapest_on(node, min(below, self.choice.budget)):
                total = sum(cost(each.booking, self._now) for each in victims)
                standing = min(each.booking.account.standing(each.booking.account.used) for each in victims)
                heappush(
                    heap,
                    (total / self.choice.gain(victims), -standing, next(tiebreak), node, victims, rounds),
                )

        def consider(node: Node, below: float = inf) -> None:
            price(node, below)
            # Where most nodes are passed over for priorities, the first that isn't could be far down the queue.
            while self.choice.instead and not heap:
                if (other := self.choice.instead.pop()) not in seen:
                    seen.add(other)
                    price(other, inf)

        booking, compared = next(queue, None), 0
        while self.choice.lacking > 0:
            while booking:
                most = NODES_COMPARED if heap and heap[0][0] > _NOTHING_LOST else NODES_COMPARED // 8
                if heap and compared >= max(most, 2 * self.choice.lacking):
                    break
                if cost(booking, self._now) > self.choice.budget:
                    break
                least = cost(booking, self._now) / self.choice.lacking
                if heap and least > heap[0][0]:
                    break
                # Where the loss is the same, the project that stands highest loses the job.
                is_no_better = (
                    heap
                    and least == heap[0][0]
                    and -booking.account.standing(booking.account.used) >= heap[0][1]
                )
                for node in booking.nodes() if not is_no_better or self._job.terms.replicas > 1 else ():
                    if node not in seen and node.bit & self._mask:
                        seen.add(node)
                        size = len(heap)
                        consider(
                            node, heap[0][0] * (1 + 1e-9) if heap and self._job.terms.replicas == 1 else inf
                        )
                        compared += len(heap) > size or bool(heap and self._job.terms.replicas == 1)
                compared += bool(is_no_better and self._job.terms.replicas == 1)
                booking = next(queue, None)
            if not heap:
                return False
            _, _, _, node, victims, found_in = heappop(heap)
            compared -= 1
            if found_in == rounds or self.choice.still_makes_room(node, victims):
                self.choice.add(victims)
                rounds += 1
                if self.choice.lacking <= 0:
                    break
                touched = [
                    each
                    for victim in victims
                    for each in victim.booking.nodes()
                    if each is not node and each.bit & self._mask
                ]
                for other in dict.fromkeys(touched + self.choice.no_longer_passed_over()):
                    consider(other)
            consider(node)
        return True

    # Limits

    def _exceeded_limit(self) -> Limit | None:
        for limit in self._job.limits:
            excess = limit.excess(self._claimant.charge)
            if excess > 0 and excess > sum(
                each.charge for each in self.choice.chosen if limit in each.limits
            ):
                return limit
        return None

    def _relief(self, limit: Limit) -> Victim | None:
        """A victim, on any node, that makes way under a limit."""
        leaves = next(each for each in self._job.account.path if limit in each.own_limits).leaves
        under = self._claimant.suspects(
            (each for leaf in leaves for each in self._state.of_account[leaf] if each.charge), -1
        )
        victims = [
            victim
            for each in under
            if each not in self.choice.chosen
            for victim in self.choice.as_victims(each)
        ]
        in_order = sorted((each for each in victims if each.ground != "cpu and memory"), key=self._dearness)
        return next((each for each in in_order if self.choice.allows([each])), None)
