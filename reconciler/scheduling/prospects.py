"""Quick proofs that a turn would fail.

On a full cluster nearly every turn does, in every round. Each proof asks whether the job would fit even with
all the room that it could hope for, and that is worked out once for all jobs until the board changes.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from math import inf

from reconciler.model.jobs import Request, Terms
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.board import Board
from reconciler.scheduling.claimant import Claimant, Moment
from reconciler.scheduling.holds import Holds
from reconciler.scheduling.ledger import Ledger, Node, Spot
from reconciler.scheduling.queue import Lane, Ticket
from reconciler.scheduling.rooms import Kind, Room
from reconciler.scheduling.sites import Scope
from reconciler.scheduling.turns import Hopeless


class _Free(dict[Request, int]):
    """For each request, the nodes that have room for it now."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def __missing__(self, request: Request) -> int:
        self[request] = sum(peers.mask for peers in self._ledger.fitting(request))
        return self[request]


class _Clearing(dict[Request, int]):
    """For each request, the nodes of these spots that would have room for it if the spots were given back."""

    def __init__(self, spots: Iterable[Spot]) -> None:
        rooms: dict[Node, Room] = {}
        for node, take in spots:
            rooms[node] = rooms.get(node, node.room).plus(take)
        self.nodes: dict[tuple[Kind, Room], int] = {}
        for node, room in rooms.items():
            self.nodes[node.kind, room] = self.nodes.get((node.kind, room), 0) | node.bit

    def __missing__(self, request: Request) -> int:
        self[request] = sum(nodes for (kind, room), nodes in self.nodes.items() if kind.fit(room, request))
        return self[request]

    def most_replicas(self, terms: Terms, mask: int) -> int:
        """Shared GPUs are filled greedily, so there a count with more room is no bound on one with less."""
        request, replicas = terms.request, terms.replicas
        return sum(
            found.bit_count() * (kind.count(room, request, replicas) if kind.mode == "whole" else replicas)
            for (kind, room), nodes in self.nodes.items()
            if (found := nodes & mask & self[request])
        )


@dataclass(slots=True)
class _Prey:
    """The projects that a claimant may take from. Claimants with the same share one."""

    claimant: Claimant
    leaves: tuple[Account, ...]
    sums_up: bool  # false until one search has been let through
    clearing: _Clearing | None = None

    def spots(self) -> list[Spot]:
        victims = (each for leaf in self.leaves for each in self.claimant.possible_victims(leaf))
        return [spot for victim in victims for spot in victim.spots]


class Prospects:
    def __init__(self, board: Board, moment: Moment, holds: Holds) -> None:
        self._board = board
        self._moment = moment
        self._holds = holds
        self._version = -1
        self._free = _Free(board.ledger)
        self._held: _Clearing | None = None  # of all the room that may be borrowed
        self._prey: dict[Hashable, _Prey] = {}
        self._like_prey: dict[Hashable, _Prey] = {}

    def forget(self) -> None:
        self._version, self._held = self._board.ledger.changes, None
        for known in (self._free, self._prey, self._like_prey):
            known.clear()

    def _catch_up(self) -> None:
        if self._version != self._board.ledger.changes:
            self.forget()

    def hopeless(self, account: Account, holds_above: float) -> Hopeless:
        """For as long as the board stays as it is. Jobs above that priority might get a hold."""
        self._catch_up()
        is_bounded, has_holds, free = bool(account.limits), bool(self._holds.all), self._free
        has_rivals = any(each.parent.borrowers() for each in account.path if each.parent)
        lowest = min(self._board.priorities[account], default=inf)

        def is_hopeless(lane: Lane, scope: Scope) -> bool:
            terms, mask = lane.terms, scope.mask
            if is_bounded or not terms.preemptible:
                mask = scope.within(account.headroom(terms.preemptible))
            if mask and terms.priority > holds_above:
                return False
            if free[terms.request] & mask and self._might_fit(terms, mask, None):
                return False
            if has_holds and terms.timeout is not None and self._might_backfill(lane.tickets[0], mask):
                return False
            if not (has_rivals or terms.priority > lowest):
                return True
            return not self._might_displace(lane.tickets[0], account, scope)

        return is_hopeless

    def might_backfill(self, ticket: Ticket, mask: int) -> bool:
        self._catch_up()
        return self._might_backfill(ticket, mask)

    def _might_backfill(self, ticket: Ticket, mask: int) -> bool:
        terms = ticket.job.terms
        if self._holds.might_shift_for(ticket.job):  # then even a try that fails has an effect
            return True
        if self._held is None:
            self._held = _Clearing(self._holds.spots_of(self._holds.bounded()))
        if not self._held[terms.request] & mask:
            return False
        usable = self._free[terms.request] | self._holds.nodes_of(self._holds.unused_for(ticket.job))
        return self._might_fit(terms, mask & usable, self._held)

    def _might_displace(self, ticket: Ticket, account: Account, scope: Scope) -> bool:
        terms = ticket.job.terms
        for charge, mask in scope.levels:
            key = account, terms.priority, charge, ticket.displaced
            if (prey := self._prey.get(key)) is None:
                prey = self._prey[key] = self._prey_of(
                    Claimant(self._board, self._moment, ticket, account, charge)
                )
            if not prey.leaves:
                continue
            if prey.clearing is None:
                # Among rivals a search mostly succeeds, sooner than this is summed up. So one is tried first.
                if not prey.sums_up:
                    prey.sums_up = True
                    return True
                prey.clearing = _Clearing(prey.spots())
            if self._might_fit(terms, mask, prey.clearing):
                return True
        return False

    def _prey_of(self, claimant: Claimant) -> _Prey:
        leaves = rivals = tuple(claimant.rivals())
        priority = None
        if claimant.outranks_its_own():
            leaves, priority = (*leaves, claimant.account), claimant.ticket.job.terms.priority
        if not claimant.might_get_under_limits(leaves):
            leaves = ()
        return self._like_prey.setdefault((leaves, priority), _Prey(claimant, leaves, sums_up=not rivals))

    def _might_fit(self, terms: Terms, mask: int, clearing: _Clearing | None) -> bool:
        request, ledger = terms.request, self._board.ledger
        if not (self._free[request] & mask or (clearing is not None and clearing[request] & mask)):
            return False
        if terms.replicas == 1:
            return True
        cleared = clearing.most_replicas(terms, mask) if clearing is not None else 0
        return cleared + ledger.count(request, mask, terms.replicas) >= terms.replicas
