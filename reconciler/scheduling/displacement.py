"""Searches for the jobs to stop so that a pending one can start.

The search changes nothing, and looks at each node a bounded number of times.
"""

from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from reconciler.scheduling.accounts import Account, Limit, Standing
from reconciler.scheduling.board import Board, Booking, less_all, plus_all
from reconciler.scheduling.claimant import Claimant, Moment, Taken, with_victim
from reconciler.scheduling.ledger import Node
from reconciler.scheduling.rooms import Room
from reconciler.scheduling.turns import Turn

_NODES_COMPARED = 64
_NODES_COMPARED_IN_BULK = 2
_BULK = 100  # displacements in one pass; where so many jobs go, it matters less which go first

Loss = tuple[int, float, int, int]
_Entry = tuple[Loss, int, Booking]
_EVERYWHERE = -1


class Displacement(NamedTuple):
    victims: list[Booking]
    mask: int  # where the claimant fits once they are gone


def loss(booking: Booking, now: float) -> Loss:
    """Lowest is displaced first: by priority, then work lost, then the latest to start."""
    latest = booking.serial if booking.state != "draft" else booking.sequence
    return booking.job.terms.priority, booking.work(now), booking.state != "draft", -latest


@dataclass(slots=True)
class _Lineup:
    """One project's possible victims on some nodes, in the order of `loss`. Released ones go when met."""

    entries: list[_Entry] = field(default_factory=list)
    last_sequence: int = 0


class Displacer:
    def __init__(self, board: Board, moment: Moment) -> None:
        self.board = board
        self.moment = moment
        self.successes = 0
        self._lineups: dict[tuple[Account, int], _Lineup] = {}

    def find(self, turn: Turn) -> Displacement | None:
        """Reclaim comes first: a job displaced by priority would only go on to reclaim."""
        terms, account = turn.ticket.job.terms, turn.account
        for charge, mask in turn.scope.levels:
            if not terms.preemptible and charge > max(account.quota - account.firm, 0):
                break
            claimant = Claimant(self.board, self.moment, turn.ticket, account, charge)
            own = [account] if claimant.outranks_its_own() else []
            rivals = claimant.rivals()
            if not claimant.might_get_under_limits(rivals + own):
                continue
            rivals = [leaf for leaf in rivals if self._has_victims(leaf)]
            for leaves in (rivals, own, rivals + own) if rivals and own else (rivals + own,):
                is_promising = leaves and claimant.might_get_under_limits(leaves)
                if is_promising and (found := self._cheapest(claimant, leaves, mask)):
                    self.successes += 1
                    return self._without_swap(claimant, leaves, mask, found)
        return None

    def _without_swap(
        self, claimant: Claimant, leaves: list[Account], mask: int, found: Displacement
    ) -> Displacement:
        """A job that has just got its held room gives it up, rather than start at the cost of one like it."""
        moment, bookings = self.moment, self.board.bookings
        served = (bookings[job_id] for job_id in moment.served if job_id in bookings)
        yielding = {each.id for each in served if any(_yields_to(each, victim) for victim in found.victims)}
        if not yielding:
            return found
        moment.served -= yielding
        other = self._cheapest(claimant, leaves, mask)
        moment.served |= yielding
        return min(found, other or found, key=lambda each: _total_loss(each.victims, moment.now))

    def _cheapest(self, claimant: Claimant, leaves: list[Account], mask: int) -> Displacement | None:
        now = self.moment.now
        found = [
            Displacement(victims, domain)
            for domain in self.board.sites.domains(claimant.ticket.job.terms, mask)
            if (victims := _Search(self, claimant, leaves, domain).run())
        ]
        return min(found, key=lambda each: _total_loss(each.victims, now), default=None)

    def _is_exposed(self, booking: Booking) -> bool:
        firm = booking.state == "running" and not self.board.is_preemptible(booking)
        return not (firm or self.moment.shields(booking))

    def stop_no_more(self) -> None:
        """For the rest of the pass only drafts and claims are displaced."""
        self.moment.approved = frozenset()
        self._lineups.clear()

    def _has_victims(self, leaf: Account) -> bool:
        lineup = self._lineups.get((leaf, _EVERYWHERE))
        if lineup and lineup.entries and _is_booked(lineup.entries[-1]):
            return True
        return bool(self._lined_up(leaf, _EVERYWHERE))

    def lineup(self, leaf: Account, mask: int) -> Iterator[Booking]:
        entries = self._lined_up(leaf, mask)
        return (booking for _, sequence, booking in entries if booking.sequence == sequence)

    def _lined_up(self, leaf: Account, mask: int) -> list[_Entry]:
        board = self.board
        if (lineup := self._lineups.get((leaf, mask))) is None:
            lineup = self._lineups[leaf, mask] = _Lineup()
            if mask != _EVERYWHERE:
                lineup.entries = [each for each in self._lined_up(leaf, _EVERYWHERE) if each[2].mask & mask]
                lineup.last_sequence = board.sequence
        entries, seen, new = lineup.entries, lineup.last_sequence, []
        for booking in reversed(board.of_account[leaf]):
            if booking.sequence <= seen:
                break
            if booking.mask & mask and self._is_exposed(booking):
                new.append((loss(booking, self.moment.now), booking.sequence, booking))
        if len(new) > len(entries) // 16:
            entries += new
            entries.sort()
        else:
            for entry in new:
                insort(entries, entry)
        lineup.last_sequence = board.sequence
        stale = next((at for at, entry in enumerate(entries) if _is_booked(entry)), len(entries))
        del entries[:stale]
        return entries


def _yields_to(served: Booking, victim: Booking) -> bool:
    """A larger job doesn't, or its project's stream of small ones could starve it."""
    return victim.account is served.account and victim.state == "running" and served.charge <= victim.charge


def _is_booked(entry: _Entry) -> bool:
    return entry[2].sequence == entry[1]


def _total_loss(victims: Sequence[Booking], now: float) -> tuple[int, float, int]:
    work = sum(max(victim.work(now), 0.0) for victim in victims)
    stops = sum(victim.state == "running" for victim in victims)
    return max(victim.job.terms.priority for victim in victims), work, stops


class _Search:
    """Makes room one replica at a time, always at the cost of the project of highest standing."""

    def __init__(self, displacer: Displacer, claimant: Claimant, leaves: list[Account], mask: int) -> None:
        self._displacer = displacer
        self._board = displacer.board
        self._now = displacer.moment.now
        self._claimant = claimant
        self._leaves = dict.fromkeys(leaves)
        self._mask = mask
        self._terms = claimant.ticket.job.terms
        self._victims: dict[Booking, None] = {}
        self._taken: Taken = {}
        self._rooms: dict[Node, Room] = {}
        self._lacking = self._terms.replicas - self._board.ledger.count(
            self._terms.request, mask, self._terms.replicas
        )

    def run(self) -> list[Booking] | None:
        offers = {leaf: self._offers(leaf) for leaf in self._leaves}
        while self._lacking > 0:
            for leaf in sorted(offers, key=lambda each: self._rank(each, self._taken), reverse=True):
                if victims := self._claimant.may_take_from(leaf, self._taken) and next(offers[leaf], None):
                    break
                del offers[leaf]
            else:
                return None
            for victim in victims:
                self._add(victim)
        while (limit := self._exceeded_limit()) is not None:
            if (relief := self._relief(limit)) is None:
                return None
            self._add(relief)
        for victim in self._dearest_first(list(self._victims)):
            self._add(victim, -1)
            if self._lacking > 0 or self._exceeded_limit():
                self._add(victim)
        return list(self._victims) if self._claimant.is_fair(self._victims, {}) else None

    def _rank(self, leaf: Account, taken: Taken) -> tuple[bool, list[Standing], int, str]:
        standings = [account.standing(account.used - taken.get(account, 0)) for account in leaf.path]
        return leaf is not self._claimant.account, standings, leaf.last_start, leaf.name

    def _dearest_first(self, victims: list[Booking]) -> list[Booking]:
        victims.sort(key=lambda victim: loss(victim, self._now), reverse=True)
        ranks = {leaf: self._rank(leaf, {}) for leaf in {victim.account for victim in victims}}
        return sorted(victims, key=lambda victim: ranks[victim.account])

    def _count(self, node: Node, room: Room) -> int:
        return (
            node.kind.count(room, self._terms.request, self._terms.replicas) if node.bit & self._mask else 0
        )

    def _add(self, victim: Booking, sign: int = 1) -> None:
        if sign > 0:
            self._victims[victim] = None
        else:
            del self._victims[victim]
        self._taken = with_victim(self._taken, victim, sign)
        for node in victim.nodes():
            before = self._rooms.get(node, node.room)
            after = (plus_all if sign > 0 else less_all)(before, self._board.on_node[node][victim])
            self._rooms[node] = after
            self._lacking -= self._count(node, after) - self._count(node, before)

    def _is_candidate(self, booking: Booking) -> bool:
        return (
            booking.account in self._leaves
            and booking not in self._victims
            and self._claimant.may_displace(booking)
        )

    def _offers(self, leaf: Account) -> Iterator[list[Booking]]:
        """Sets of victims that each make room for another replica, cheapest first."""
        heap: list[tuple[tuple[int, tuple[int, float, int], Loss], int, Node]] = []

        def consider(node: Node) -> list[Booking]:
            if victims := self._clear(node):
                strangers = sum(victim.account is not leaf for victim in victims)
                dearest = max(loss(victim, self._now) for victim in victims)
                heappush(heap, ((strangers, _total_loss(victims, self._now), dearest), node.index, node))
            return victims

        sites = self._sites(leaf)
        compared = _NODES_COMPARED if self._displacer.successes < _BULK else _NODES_COMPARED_IN_BULK
        while True:
            for booking, node in sites:
                # Every node further down the lineup costs at least this one job.
                if consider(node) == [booking] or len(heap) >= max(compared, 2 * self._lacking):
                    break
            if not heap:
                return
            node = heappop(heap)[2]
            if victims := self._clear(node):
                yield victims
                consider(node)

    def _sites(self, leaf: Account) -> Iterator[tuple[Booking, Node]]:
        seen: set[Node] = set()
        for booking in self._displacer.lineup(leaf, self._mask):
            if leaf is self._claimant.account and booking.job.terms.priority >= self._terms.priority:
                return
            for node, _ in booking.spots:
                if node in seen or not node.bit & self._mask:
                    continue
                if not self._might_clear(node):
                    seen.add(node)
                elif self._is_candidate(booking):
                    seen.add(node)
                    yield booking, node

    def _might_clear(self, node: Node) -> bool:
        """A quick sum that rules out most nodes: the GPUs that aren't in use by jobs which must stay."""
        if node.kind.mode != "whole":
            return True
        own, priority = self._claimant.account, self._terms.priority
        spare = len(node.kind.slots) * node.kind.unit
        for booking, spots in self._board.on_node[node].items():
            account = booking.account
            if account not in self._leaves or (account is own and booking.job.terms.priority >= priority):
                for _, take in spots:
                    spare -= take.charge
        return max(spare, 0) >= self._terms.request.gpus * node.kind.unit

    def _clear(self, node: Node) -> list[Booking]:
        """The victims that make room for one more replica on the node; none where that can't be done."""
        here = self._board.on_node[node]
        start = self._rooms.get(node, node.room)
        had = self._count(node, start)
        candidates = sorted(filter(self._is_candidate, here), key=lambda each: loss(each, self._now))
        everything = plus_all(start, (spot for each in candidates for spot in here[each]))
        if self._count(node, everything) <= had:
            return []
        chosen, room, taken, rest = [], start, self._taken, list(candidates)
        while self._count(node, room) <= had:
            allowed = [
                each for each in rest if self._claimant.may_take_from(each.account, taken, each.charge)
            ]
            if not allowed:
                # Jobs that were no help may have used up what fairness allows, so start again from all.
                chosen = self._trim(node, candidates, everything, had)
                return chosen if self._claimant.is_fair(chosen, self._taken) else []
            leaf = max({each.account for each in allowed}, key=lambda each: self._rank(each, taken))
            victim = next(each for each in allowed if each.account is leaf)
            rest.remove(victim)
            chosen.append(victim)
            room, taken = plus_all(room, here[victim]), with_victim(taken, victim)
        chosen = self._trim(node, chosen, room, had)
        alone = self._terms.replicas == 1 and not self._claimant.account.limits
        return chosen if not alone or self._claimant.is_fair(chosen, self._taken) else []

    def _trim(self, node: Node, victims: list[Booking], room: Room, had: int) -> list[Booking]:
        needed = []
        for victim in self._dearest_first(victims):
            without = less_all(room, self._board.on_node[node][victim])
            if self._count(node, without) > had:
                room = without
            else:
                needed.append(victim)
        return needed

    def _exceeded_limit(self) -> Limit | None:
        charge = self._claimant.charge
        for account in self._claimant.account.path if charge else ():
            for limit in account.own_limits:
                if limit.used - self._taken.get(account, 0) + charge > limit.most:
                    return limit
        return None

    def _relief(self, limit: Limit) -> Booking | None:
        """A victim, on any node, that makes way under a limit."""
        leaves = [leaf for leaf in self._leaves if limit in leaf.limits]
        for leaf in sorted(leaves, key=lambda each: self._rank(each, self._taken), reverse=True):
            for booking in self._displacer.lineup(leaf, _EVERYWHERE):
                allowed = booking.charge and self._claimant.may_take_from(leaf, self._taken, booking.charge)
                if allowed and self._is_candidate(booking):
                    return booking
        return None
