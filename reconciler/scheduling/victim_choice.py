"""The victims chosen so far for one claimant, and the cheapest further set that makes room on a node.

That set is found by branch and bound, with the cost of stopping jobs in part as the bound. `victim_search` says which
nodes to try.

Priorities mean nothing between projects, but a job is passed over where jobs of lower priority in its own
project would do instead.
"""

from collections.abc import Iterable
from itertools import chain
from math import inf
from operator import attrgetter

from msgspec import Struct

from reconciler.scheduling.accounts import Account
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.capacity import Node
from reconciler.scheduling.displacement import Claimant, Victim, cost
from reconciler.scheduling.holds import HoldAccess
from reconciler.scheduling.resources import Allocation, FreeResources

STEPS_ON_A_NODE = 256
"""Sets of victims that are tried on one node: all of them, where it has up to eight jobs."""

_charge = attrgetter("charge")


class _PossibleVictim(Struct):
    """A possible victim on one node."""

    victim: Victim
    cost: float
    gpus: int
    freed: list[Allocation]


class VictimChoice:
    """A set of victims in the making, with the room that they would leave on the nodes of `mask`."""

    def __init__(
        self, claimant: Claimant, access: HoldAccess, mask: int, spared: Booking | None = None
    ) -> None:
        self._mask = mask
        self._claimant = claimant
        self._state = claimant.state
        self._now = claimant.context.now
        self._job = claimant.job
        self._access = access
        self._allowed: dict[Booking, list[Victim]] = {spared: []} if spared else {}
        self.met_a_quota = False  # a set of victims was refused, though each might go alone
        self.chosen: dict[Booking, Victim] = {}
        self._free: dict[Node, FreeResources] = {}  # once the chosen victims are gone
        self.lacking = 0  # replicas that have no room yet
        self.budget = self._budget_left()
        self._lower_will_do: dict[tuple[Account, int], bool] = {}
        self.instead: list[
            Node
        ] = []  # on each, jobs of lower priority would do instead of one that was spared
        self._passed_over: dict[tuple[Account, int], dict[Node, None]] = {}

    def count_room(self) -> None:
        """Works out `lacking`, before any victim is chosen."""
        state, terms = self._state, self._job.terms
        special = self._mask if self._job.queued.past.checkpoint_on else self._mask & self._access.closed
        room = state.capacity.count(terms.request, self._mask & ~special, terms.replicas)
        if special and state.capacity.fits(terms.request, special):
            nodes = state.capacity.nodes_in(special)
            room += sum(self._count(node, self._free_on(node)) for node in nodes)
        self.lacking = terms.replicas - room

    def _count(self, node: Node, free: FreeResources) -> int:
        """The replicas that fit."""
        terms, home = self._job.terms, self._job.queued.past.checkpoint_on
        most = home.count(node.name) if home else terms.replicas
        return node.type.count(free, terms.request, most) if node.bit & self._mask else 0

    def _free_on(self, node: Node) -> FreeResources:
        return self._free.get(node) or self._access.free_on(node)

    def _freed(self, victim: Victim, node: Node) -> list[Allocation]:
        """A job that borrows only CPU or memory is never stopped for its GPUs, so they don't count."""
        held = [each.allocation for each in self._state.on_node[node][victim.booking]]
        if victim.ground != "cpu and memory":
            return held
        if not node.bit & self._job.scope.modest_on:
            return []
        gpus, cpu, memory = (sum(map(attrgetter(name), held)) for name in ("charge", "cpu", "memory"))
        over_cpu, over_memory = node.type.beyond_share(node.empty, gpus, cpu, memory)
        return (
            [Allocation(cpu * over_cpu, memory * over_memory, (), replicas=0)]
            if over_cpu or over_memory
            else []
        )

    def choose(self, victim: Victim, sign: int = 1) -> None:
        if sign > 0:
            self.chosen[victim.booking] = victim
        else:
            del self.chosen[victim.booking]
        for node in victim.booking.nodes():
            before = after = self._free_on(node)
            for allocation in self._freed(victim, node):
                after = after.plus(allocation) if sign > 0 else after.less(allocation)
            self._free[node] = after
            self.lacking -= self._count(node, after) - self._count(node, before)

    def add(self, victims: list[Victim]) -> None:
        for victim in victims:
            self.choose(victim)
        self.budget = self._budget_left()
        self._lower_will_do.clear()

    def no_longer_passed_over(self) -> list[Node]:
        """Those with a job that was spared for jobs of lower priority, which would now no longer do."""
        spent = [key for key in self._passed_over if not self._has_lower(*key)]
        return [node for key in spent for node in self._passed_over.pop(key)]

    def _budget_left(self) -> float:
        """What further victims may cost, where all count against `maxWorkLost`; with room for `cost`'s small terms."""
        claimant = self._claimant
        if claimant.most_lost_by_one == inf or claimant.by_right:
            return inf
        lost = sum([each.seconds_at_risk(self._now) * each.gpus for each in self.chosen])
        return claimant.most_lost_by_one * 1.01 + 1 - lost

    def gain(self, victims: list[Victim]) -> int:
        """The replicas that they make room for, of those that lack it."""
        if self.lacking == 1:
            return 1
        lacking = self.lacking
        for victim in victims:
            self.choose(victim)
        gain = lacking - max(self.lacking, 0)
        for victim in victims:
            self.choose(victim, -1)
        return max(gain, 1)

    def still_makes_room(self, node: Node, victims: list[Victim]) -> bool:
        is_untouched = not any(each.booking in self.chosen for each in victims) and not any(
            booking in self.chosen for booking in self._state.on_node[node]
        )
        return is_untouched and self.allows(victims)

    def allows(self, victims: list[Victim], *, is_complete: bool = False) -> bool:
        is_allowed = self._claimant.allows(chain(self.chosen.values(), victims), is_complete=is_complete)
        self.met_a_quota |= not is_allowed
        return is_allowed

    def as_victims(self, booking: Booking) -> list[Victim]:
        if (found := self._allowed.get(booking)) is None:
            found = self._allowed[booking] = self._claimant.as_victims(booking)
        return found

    def might_clear_a_node(self) -> bool:
        nodes = self._state.capacity.nodes_in(self._mask)
        return any(self._branch_and_bound(node, self._options(node, self.budget), inf) for node in nodes)

    # The search on one node

    def _options(
        self, node: Node, below: float, among: Iterable[Booking] | None = None
    ) -> list[_PossibleVictim]:
        """None where the sums show that no room can be made for less than `below`, whatever the rules allow."""
        here, now, request = self._state.on_node[node], self._now, self._job.terms.request
        jobs = here if among is None else among
        suspects = [each for each in self._claimant.suspects(jobs, -1) if each not in self.chosen]
        if not suspects:
            return []
        free, prices = self._free_on(node), []
        if (needed := self._gpus_needed(node)) > sum(map(_charge, suspects)):
            return []
        cpu, memory = request.cpu and request.cpu - free.cpu, request.memory and request.memory - free.memory
        for booking in suspects:
            gpus = 0
            for replica in here[booking]:
                allocation = replica.allocation
                gpus, cpu, memory = gpus + allocation.charge, cpu - allocation.cpu, memory - allocation.memory
            if gpus and (booking.account in self._claimant.losers or booking in self._claimant.by_right):
                prices.append((cost(booking, now) / gpus, gpus))
        if cpu > 0 or memory > 0 or _least_cost(sorted(prices), needed) >= below:
            return []
        options = []
        for victim in (each for booking in suspects for each in self.as_victims(booking)):
            if freed := self._freed(victim, node):
                gpus = sum([each.charge for each in freed])
                options.append(_PossibleVictim(victim, cost(victim.booking, now), gpus, freed))
        return options

    def _gpus_needed(self, node: Node) -> int:
        """At least, for one more replica. Under core_mem a GPU's memory and compute run out apart, so no sum says."""
        request, free = self._job.terms.request, self._free_on(node)
        replicas = self._count(node, free) + 1 if self._job.terms.replicas > 1 else 1
        return (
            0 if request.gpu_compute else replicas * node.type.charges(request)[0] - node.type.free_gpus(free)
        )

    def cheapest_on(self, node: Node, below: float) -> list[Victim]:
        """The cheapest set that makes room for one more replica and respects each project's priorities."""
        options = self._options(node, below)
        while found := self._branch_and_bound(node, options, below):
            outranked = next((each for each in found if self._is_spared(each, found, node, options)), None)
            if outranked is None:
                return found
            account, priority = outranked.booking.account, outranked.booking.job.terms.priority
            self._passed_over.setdefault((account, priority), {})[node] = None
            options = [
                each
                for each in options
                if each.victim.booking.account is not account
                or each.victim.booking.job.terms.priority < priority
                or each.victim.ground in ("idle", "loan")
            ]
        return []

    def _is_spared(
        self, victim: Victim, found: list[Victim], node: Node, options: list[_PossibleVictim]
    ) -> bool:
        """Whether jobs of lower priority in its project would do: on this node with the other victims, or alone."""
        account, priority = victim.booking.account, victim.booking.job.terms.priority
        if victim.ground in ("idle", "loan") or min(self._state.priorities[account]) == priority:
            return False
        instead = [
            each
            for each in options
            if (
                each.victim.booking.job.terms.priority < priority
                if each.victim.booking.account is account
                else each.victim in found
            )
        ]
        return bool(self._branch_and_bound(node, instead, inf)) or self._has_lower(account, priority)

    def _has_lower(self, account: Account, priority: int) -> bool:
        """Whether the project's jobs of lower priority could make room alone, on any node."""
        if (account, priority) not in self._lower_will_do:
            state = self._state

            def is_lower(booking: Booking) -> bool:
                return booking.account is account and booking.job.terms.priority < priority

            def will_do(node: Node) -> bool:
                options = self._options(node, self.budget, filter(is_lower, state.on_node[node]))
                return bool(self._branch_and_bound(node, options, inf))

            lower = self._claimant.suspects(filter(is_lower, reversed(state.of_account[account])), self._mask)
            nodes = (node for each in lower for node in each.nodes() if node.bit & self._mask)
            if found := next(filter(will_do, nodes), None):
                self.instead.append(found)
            self._lower_will_do[account, priority] = found is not None
        return self._lower_will_do[account, priority]

    def _branch_and_bound(self, node: Node, options: list[_PossibleVictim], below: float) -> list[Victim]:
        if not options:
            return []
        start, needed = self._free_on(node), self._gpus_needed(node)
        had = self._count(node, start)
        options = sorted(
            options,
            key=lambda each: (
                each.cost / each.gpus if each.gpus else inf,
                each.cost,
                -each.victim.booking.serial,
            ),
        )
        prices = [(each.cost / each.gpus, each.gpus) for each in options if each.gpus]
        everything = (allocation for each in options for allocation in each.freed)
        if _least_cost(prices, needed) >= below or self._count(node, _plus(start, everything)) <= had:
            return []
        is_last = self._job.terms.replicas == 1 and not self._job.limits
        best: list[Victim] = []
        steps = STEPS_ON_A_NODE
        # Depth first. Each has the next option, the victims so far, their room and cost, and the GPUs still needed.
        branches: list[tuple[int, list[Victim], FreeResources, float, int]] = [(0, [], start, 0.0, needed)]
        while branches and steps > 0:
            at, victims, free, total, gpus = branches.pop()
            if at == len(options) or total + _least_cost(prices[at:], gpus) >= below:
                continue
            branches.append((at + 1, victims, free, total, gpus))
            option = options[at]
            if total + option.cost >= below or any(each.booking is option.victim.booking for each in victims):
                continue
            steps -= 1
            more, after = [*victims, option.victim], _plus(free, option.freed)
            fits = gpus <= option.gpus and self._count(node, after) > had
            if not self.allows(more, is_complete=fits and is_last):
                continue
            if fits:
                best, below = more, (total + option.cost) * (1 - 1e-12)
            else:
                branches.append((at + 1, more, after, total + option.cost, gpus - option.gpus))
        return best


def _least_cost(prices: list[tuple[float, int]], gpus: int) -> float:
    """Of freeing so many GPUs if jobs could be stopped in part. `prices`: each job's cost for one, and its GPUs."""
    total = 0.0
    for price, amount in prices:
        if gpus <= 0:
            break
        total, gpus = total + price * min(amount, gpus), gpus - amount
    return total if gpus <= 0 else inf


def _plus(free: FreeResources, allocations: Iterable[Allocation]) -> FreeResources:
    for allocation in allocations:
        free = free.plus(allocation)
    return free
