"""Keeps room for a project's first job as other jobs end, so that small jobs can't starve it.

A hold names nodes. During a pass it takes from each the part of a replica's needs that is free; what is
busy stays open to reclaim.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from heapq import heapify, heappop, heappush
from math import inf
from operator import attrgetter, or_

from reconciler.model.jobs import Job
from reconciler.model.records import Hold
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.board import Board, Booking, less_all, plus_all
from reconciler.scheduling.claimant import Claimant, Moment
from reconciler.scheduling.ledger import Node, Spot
from reconciler.scheduling.node_sets import lowest
from reconciler.scheduling.rooms import Room
from reconciler.scheduling.turns import Turn

_NEWER_THAN_ANY_RECORD = 1 << 62
_last_change = attrgetter("changed")


@dataclass(slots=True)
class _Kept:
    turn: Turn
    nodes: Counter[Node]  # with the replicas on each
    mask: int
    spots: list[Spot]
    ready_by: float | None = None
    is_loose: bool = False  # lifted and restored, it might take other room than it has
    has_services: bool = False  # on its nodes, so that what it takes depends on the standings


class Holds:
    def __init__(self, board: Board, moment: Moment) -> None:
        self._board = board
        self._moment = moment
        self.all = dict(sorted(board.holds.items(), key=lambda each: each[1].serial))  # oldest first
        self._kept: dict[str, _Kept] = {}
        self._ever_held = 0  # nodes
        self._bounded: dict[str, float] = {}
        self._loose_until = -inf
        self._is_stale = False
        self._reckoned_at = -1  # the ledger's `changes`
        self._holders: dict[Account, Turn] = {}

    def holder(self, account: Account) -> Turn | None:
        return self._holders.get(account)

    def keep(self, turn: Turn, *, choose: bool) -> bool:
        """Takes the job's room off the ledger. With `choose`, first moves it to where it is closest to fitting."""
        job_id = turn.ticket.id
        old = self.all.get(job_id)
        if choose or old is None:
            if not (nodes := self._choose(turn, Counter(old.nodes if old else ()))):
                self.drop(job_id)
                return False
            self.all[job_id] = Hold(old.serial if old else _NEWER_THAN_ANY_RECORD, turn.scope.group, nodes)
        spots, counts = [], Counter(self._board.sites.by_name[name] for name in self.all[job_id].nodes)
        for node, replicas in counts.items():
            spots += self._spots_in(node.room, turn, node, replicas)
        for spot in spots:
            self._board.ledger.take(spot)
        kept = self._kept[job_id] = _Kept(turn, counts, sum(node.bit for node in counts), spots)
        self._ever_held |= kept.mask
        self._is_stale = True
        self._holders[turn.account] = turn
        return True

    def _spots_in(self, room: Room, turn: Turn, node: Node, replicas: int) -> list[Spot]:
        spots, lasting = [], self._lasting(turn, node)
        for _ in range(replicas):
            if part := self._board.portions.of(node.kind, room, lasting, turn.ticket.job.terms.request):
                room, lasting = room.less(part.free), lasting.less(part.whole)
                spots.append(Spot(node, part.free))
        return spots

    def spots_on(self, nodes: Collection[Node]) -> list[Spot]:
        mask = sum(node.bit for node in nodes)
        near = (kept for kept in self._kept.values() if kept.mask & mask) if self._ever_held & mask else ()
        return [spot for kept in near for spot in kept.spots if spot.node in nodes]

    def spots_of(self, job_ids: Iterable[str]) -> list[Spot]:
        return [spot for job_id in job_ids for spot in self._kept[job_id].spots]

    def nodes_of(self, job_ids: Iterable[str]) -> int:
        return reduce(or_, (self._kept[job_id].mask for job_id in job_ids), 0)

    def lift(self, job_ids: Iterable[str]) -> list[Turn]:
        """Puts the room back on the ledger, for now."""
        turns = []
        for job_id in [each for each in job_ids if each in self._kept]:
            kept = self._kept.pop(job_id)
            self._is_stale = True
            del self._holders[kept.turn.account]
            for spot in kept.spots:
                self._board.ledger.give(spot)
            turns.append(kept.turn)
        return turns

    def restore(self, turns: Iterable[Turn]) -> None:
        for turn in turns:
            self.keep(turn, choose=False)

    def drop(self, job_id: str) -> None:
        if job_id in self._kept:
            self.lift([job_id])
        self.all.pop(job_id, None)

    def refit(self, nodes: Iterable[Node]) -> None:
        """Call when the room of these nodes has changed under their holds."""
        names = {node.name for node in nodes}
        self.restore(self.lift(job for job, hold in self.all.items() if not names.isdisjoint(hold.nodes)))

    def unused_for(self, borrower: Job) -> list[str]:
        """The holds whose jobs, going by the timeouts of those in their way, can't start before it has ended."""
        end = _end_of(borrower, self._moment.now)
        return [job_id for job_id, ready in self.bounded().items() if end <= ready]

    def might_shift_for(self, borrower: Job) -> bool:
        """Whether lifting those holds and restoring them might change the ledger, as where room has come free."""
        return bool(self.bounded()) and _end_of(borrower, self._moment.now) <= self._loose_until

    def bounded(self) -> dict[str, float]:
        """When each hold's job can start at the latest, where the timeouts of those in its way say so."""
        if self._is_stale or self._reckoned_at != self._board.ledger.changes:
            self._reckon()
        return self._bounded

    def _reckon(self) -> None:
        in_order = [self._kept[job_id] for job_id in self.all if job_id in self._kept]
        self._bounded, self._loose_until = {}, -inf
        for at, kept in enumerate(in_order):
            has_changed = max(map(_last_change, kept.nodes)) > self._reckoned_at
            if kept.ready_by is None or has_changed:
                kept.ready_by, has_changed = self._ready_by(kept), True
                here = (booking for node in kept.nodes for booking in self._board.on_node[node])
                kept.has_services = any(booking.job.restart == "always" for booking in here)
            if kept.ready_by == inf:
                continue
            self._bounded[kept.turn.ticket.id] = kept.ready_by
            if has_changed or kept.has_services:
                kept.is_loose = self._is_loose(kept, in_order[at:])
            if kept.is_loose:
                self._loose_until = max(self._loose_until, kept.ready_by)
        self._reckoned_at, self._is_stale = self._board.ledger.changes, False

    def _is_loose(self, kept: _Kept, lifted: list[_Kept]) -> bool:
        """If it takes the same with every younger hold lifted too, it does with any of them."""
        rooms = {node: node.room for node in kept.nodes}
        for node, take in (spot for each in lifted if each.mask & kept.mask for spot in each.spots):
            if node in rooms:
                rooms[node] = rooms[node].plus(take)
        anew = (self._spots_in(room, kept.turn, node, kept.nodes[node]) for node, room in rooms.items())
        return kept.spots != [spot for spots in anew for spot in spots]

    def _ready_by(self, kept: _Kept) -> float:
        request, spots, ready = kept.turn.ticket.job.terms.request, kept.spots, self._moment.now
        for node, replicas in kept.nodes.items():
            here = self._board.on_node[node]
            room = plus_all(node.room, (spot for spot in spots if spot.node is node))
            leaving = sorted(here, key=self._ends_by, reverse=True)
            while node.kind.count(room, request, replicas) < replicas:
                if not leaving:
                    return inf
                ready = max(ready, self._ends_by(leaving[-1]))
                room = plus_all(room, here[leaving.pop()])
        return ready

    def _ends_by(self, booking: Booking) -> float:
        return _end_of(booking.job, booking.started_at if booking.state == "running" else self._moment.now)

    def _lasting(self, turn: Turn, node: Node) -> Room:
        """The room that the node will have once every job that can end has ended."""
        room = node.empty
        for booking, spots in self._board.on_node[node].items():
            if booking.job.restart == "always":
                claimant = Claimant(self._board, self._moment, turn.ticket, turn.account, turn.scope.smallest)
                if not (
                    claimant.may_take_from(booking.account, {}, booking.charge)
                    and claimant.may_displace(booking)
                ):
                    room = less_all(room, spots)
        return room

    def _choose(self, turn: Turn, current: Counter[str]) -> tuple[str, ...]:
        sites, terms = self._board.sites, turn.ticket.job.terms
        mask = turn.scope.within(turn.account.headroom(terms.preemptible)) & sites.open & ~sites.waiting
        options = [
            found for each in sites.domains(terms, mask) if (found := self._closest(turn, each, current))
        ]
        return min(options)[2] if options else ()

    def _closest(
        self, turn: Turn, mask: int, current: Counter[str]
    ) -> tuple[float, bool, tuple[str, ...]] | None:
        """The nodes that lack the least. The current ones win ties, so a hold only ever gets closer."""
        terms, nodes, by_name = turn.ticket.job.terms, self._board.ledger.nodes, self._board.sites.by_name
        held = sum(by_name[name].bit for name in current if name in by_name)
        # An entry stands for like nodes that haven't been looked at, or for the next replica on one node.
        heap: list[tuple[float, bool, int, int, tuple[Room, Room] | None]] = []
        for peers in self._board.ledger.all_peers():
            if peers.mask & mask and (
                part := self._board.portions.of(peers.kind, peers.room, peers.kind.capacity, terms.request)
            ):
                for moves, found in enumerate((peers.mask & mask & held, peers.mask & mask & ~held)):
                    if found:
                        heap.append((part.lack, bool(moves), lowest(found), found, None))
        heapify(heap)
        chosen: Counter[str] = Counter()
        lacking, replicas = 0.0, 0
        while heap and replicas < terms.replicas:
            lack, moves, index, found, rooms = heappop(heap)
            node = nodes[index]
            if rooms is None:
                if rest := found ^ node.bit:
                    heappush(heap, (lack, moves, lowest(rest), rest, None))
                rooms = node.room, self._lasting(turn, node)
            else:
                chosen[node.name] += 1
                lacking, replicas = lacking + lack, replicas + 1
            if part := self._board.portions.of(node.kind, *rooms, terms.request):
                after = rooms[0].less(part.free), rooms[1].less(part.whole)
                heappush(heap, (part.lack, chosen[node.name] >= current[node.name], index, 0, after))
        if replicas < terms.replicas:
            return None
        return round(lacking, 9), chosen != current, tuple(sorted(chosen.elements()))


def _end_of(job: Job, start: float) -> float:
    return inf if job.terms.timeout is None else start + job.terms.timeout + job.grace_period
