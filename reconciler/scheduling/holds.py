"""Keeps room for a project's first job as other jobs end, so that small jobs can't starve it.

A hold names nodes. During a pass it takes from each the part of a replica's needs that is free; what is
busy stays open to reclaim.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce
from heapq import heapify, heappop, heappush
from math import inf
from operator import attrgetter, or_

from msgspec.structs import replace

from reconciler.model.jobs import Job, Request
from reconciler.model.records import Hold
from reconciler.scheduling.accounts import Account
from reconciler.scheduling.board import Board, Booking, less_all, plus_all
from reconciler.scheduling.claimant import Claimant, Moment
from reconciler.scheduling.ledger import Node, Spot
from reconciler.scheduling.node_sets import lowest
from reconciler.scheduling.rooms import Kind, Parts, Room, Slots, Take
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


class Holds:
    def __init__(self, board: Board, moment: Moment) -> None:
        self._board = board
        self._moment = moment
        self.all = dict(sorted(board.holds.items(), key=lambda each: each[1].serial))  # oldest first
        self._kept: dict[str, _Kept] = {}
        self._ever_held = 0  # nodes
        self._bounded: dict[str, float] = {}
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
            lasting = self._lasting(turn, node)
            for _ in range(replicas):
                if part := _part(node.kind, node.room, lasting, turn.ticket.job.terms.request):
                    lasting = lasting.less(part[1])
                    spots.append(Spot(node, part[2]))
                    self._board.ledger.take(spots[-1])
        kept = self._kept[job_id] = _Kept(turn, counts, sum(node.bit for node in counts), spots)
        self._ever_held |= kept.mask
        self._is_stale = True
        self._holders[turn.account] = turn
        return True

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
        assert borrower.terms.timeout is not None
        end = self._moment.now + borrower.terms.timeout + borrower.grace_period
        return [job_id for job_id, ready in self.bounded().items() if end <= ready]

    def bounded(self) -> dict[str, float]:
        """When each hold's job can start at the latest, where the timeouts of those in its way say so."""
        if self._is_stale or self._reckoned_at != self._board.ledger.changes:
            self._reckon()
        return self._bounded

    def _reckon(self) -> None:
        for job_id, kept in self._kept.items():
            if kept.ready_by is None or max(map(_last_change, kept.nodes)) > self._reckoned_at:
                kept.ready_by = self._ready_by(job_id)
        self._reckoned_at, self._is_stale = self._board.ledger.changes, False
        times = ((job_id, self._kept[job_id].ready_by) for job_id in self.all if job_id in self._kept)
        self._bounded = {job_id: ready for job_id, ready in times if ready is not None and ready < inf}

    def _ready_by(self, job_id: str) -> float:
        kept = self._kept[job_id]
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
        if booking.job.terms.timeout is None:
            return inf
        start = booking.started_at if booking.state == "running" else self._moment.now
        return start + booking.job.terms.timeout + booking.job.grace_period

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
                part := _part(peers.kind, peers.room, peers.kind.capacity, terms.request)
            ):
                for moves, found in enumerate((peers.mask & mask & held, peers.mask & mask & ~held)):
                    if found:
                        heap.append((part[0], bool(moves), lowest(found), found, None))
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
            if part := _part(node.kind, *rooms, terms.request):
                after = rooms[0].less(part[2]), rooms[1].less(part[1])
                heappush(heap, (part[0], chosen[node.name] >= current[node.name], index, 0, after))
        if replicas < terms.replicas:
            return None
        return round(lacking, 9), chosen != current, tuple(sorted(chosen.elements()))


@lru_cache(maxsize=20_000)
def _part(kind: Kind, room: Room, lasting: Room, request: Request) -> tuple[float, Take, Take] | None:
    """For one replica: how much it still lacks, all that it will take, and the part of that which is free."""
    if request.cpu > max(lasting.cpu, 0) or request.memory > max(lasting.memory, 0):
        return None
    if (gpus := _gpu_part(kind, room.slots, lasting.slots, replace(request, cpu=0, memory=0))) is None:
        return None
    lack, whole, free = gpus
    cpu, memory = _up_to(request.cpu, room.cpu), _up_to(request.memory, room.memory)
    lack += (request.cpu - cpu) / max(request.cpu, 1) + (request.memory - memory) / max(request.memory, 1)
    return round(lack, 9), Take(request.cpu, request.memory, whole), Take(cpu, memory, free)


@lru_cache(maxsize=5_000)
def _gpu_part(kind: Kind, room: Slots, lasting: Slots, request: Request) -> tuple[float, Parts, Parts] | None:
    options = []
    for at, (memory, compute) in kind.needs(request).items():
        if memory <= lasting[at][0] and compute <= lasting[at][1]:
            free = _up_to(memory, room[at][0]), _up_to(compute, room[at][1])
            options.append((1 - sum(free) / (memory + compute), (at, memory, compute), (at, *free)))
    if len(options) < request.gpus:
        return None
    options = sorted(options)[: request.gpus]
    lack = sum(option[0] for option in options) / max(request.gpus, 1)
    return lack, tuple(option[1] for option in options), tuple(option[2] for option in options)


def _up_to(need: int, free: int) -> int:
    return max(min(need, free), 0)
