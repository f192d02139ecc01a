"""Every node's free room, indexed so that nodes with the same room are scored once.

The ledger shows the cluster as it will be once every stop is confirmed and every reset done. Decisions
therefore don't depend on how fast jobs exit; only the moment of a start does.
"""

from bisect import insort
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from reconciler.model.jobs import Request
from reconciler.model.taints import Taint
from reconciler.scheduling.node_sets import lowest
from reconciler.scheduling.packing import Cost, Packer
from reconciler.scheduling.rooms import Kind, Room, Take, with_sorted_slots

_MOST_RANKS_KEPT = 200_000


@dataclass(eq=False, slots=True)
class Node:
    name: str
    index: int
    bit: int
    kind: Kind
    empty: Room  # its room with no job of ours
    room: Room
    group: str | None = None  # None: in no pool
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    peers: "Peers | None" = None
    changed: int = 0  # the ledger's `changes` when its room was last set


class Spot(NamedTuple):
    """One replica's place."""

    node: Node
    take: Take


@dataclass(eq=False, slots=True)
class Peers:
    """Nodes of one kind with the same free room. Once it has none, it is dead for good."""

    kind: Kind
    room: Room
    birth: int
    mask: int = 0


_Rank = tuple[*Cost, str, Room]  # flat, as nested tuples take twice as long to compare
_Entry = tuple[*_Rank, int, Peers]


@dataclass(slots=True)
class _Ranking:
    """The peers that one request fits, best first."""

    entries: list[_Entry] = field(default_factory=list)
    last_birth: int = 0
    ranks: dict[tuple[Kind, Room], _Rank | None] = field(default_factory=dict)  # None where it doesn't fit


@dataclass(slots=True)
class Trial:
    kept: bool = False


class Ledger:
    def __init__(self, packer: Packer) -> None:
        self.nodes: list[Node] = []
        self.packer = packer
        self._peers: dict[tuple[Kind, Room], Peers] = {}  # oldest first
        self._peers_with_gpus: dict[tuple[Kind, Room], Peers] = {}  # most of a busy cluster's have none free
        self._births = 0
        self._ranks_kept = 0
        self.changes = 0
        self._rankings: dict[Request, _Ranking] = {}
        self._journal: list[tuple[Node, Room]] | None = None

    def repack(self, packer: Packer) -> None:
        self.packer = packer
        self._rankings.clear()
        self._ranks_kept = 0

    def take(self, spot: Spot) -> None:
        self.set_room(spot.node, spot.node.room.less(spot.take))

    def give(self, spot: Spot) -> None:
        self.set_room(spot.node, spot.node.room.plus(spot.take))

    def set_room(self, node: Node, room: Room) -> None:
        if self._journal is not None:
            self._journal.append((node, node.room))
        node.room = room
        node.changed = self.changes = self.changes + 1
        kind, old = node.kind, node.peers
        key = kind, with_sorted_slots(room) if kind.slots_alike else room
        peers = self._peers.get(key)
        if old is not None:
            if old is peers:
                return
            old.mask ^= node.bit
            if not old.mask:
                del self._peers[old.kind, old.room]
                self._peers_with_gpus.pop((old.kind, old.room), None)
        if peers is None:
            self._births += 1
            node.peers = self._peers[key] = Peers(*key, self._births, node.bit)
            if room.slots and max(room.slots)[0] > 0:
                self._peers_with_gpus[key] = node.peers
        else:
            peers.mask |= node.bit
            node.peers = peers

    @contextmanager
    def trial(self) -> Iterator[Trial]:
        """Rooms go back to what they were, unless the trial is kept."""
        outer, trial = self._journal, Trial()
        journal: list[tuple[Node, Room]] = []
        self._journal = journal
        yield trial
        self._journal = None
        if not trial.kept:
            for node, room in dict(reversed(journal)).items():
                self.set_room(node, room)
        elif outer is not None:
            outer.extend(journal)
        self._journal = outer

    def all_peers(self) -> list[Peers]:
        return list(self._peers.values())

    def fitting(self, request: Request) -> list[Peers]:
        """The peers with room for one replica, best first."""
        entries = self._ranked(request)
        entries[:] = [entry for entry in entries if entry[-1].mask]
        return [entry[-1] for entry in entries]

    def best(self, request: Request, mask: int) -> Node | None:
        entries = self._ranked(request)
        at = 0
        while at < len(entries):
            if not (nodes := entries[at][-1].mask):
                del entries[at]
            elif found := nodes & mask:
                return self.nodes[lowest(found)]
            else:
                at += 1
        return None

    def count(self, request: Request, mask: int, most: int) -> int:
        """How many replicas these nodes have room for, up to `most`."""
        total = 0
        for peers in self.fitting(request):
            if found := peers.mask & mask:
                total += found.bit_count() * peers.kind.count(peers.room, request, most)
                if total >= most:
                    return most
        return total

    def _ranked(self, request: Request) -> list[_Entry]:
        if self._ranks_kept > _MOST_RANKS_KEPT:
            self.repack(self.packer)
        ranking = self._rankings.get(request) or self._rankings.setdefault(request, _Ranking())
        entries, ranks, seen = ranking.entries, ranking.ranks, ranking.last_birth
        if seen == self._births:
            return entries
        candidates = self._peers_with_gpus if request.gpus else self._peers
        if len(entries) > 2 * len(candidates):
            entries[:] = [entry for entry in entries if entry[-1].mask]
        for key, peers in reversed(candidates.items()):
            if peers.birth <= seen:
                break
            if key not in ranks:
                ranks[key] = self._rank(*key, request)
            if rank := ranks[key]:
                insort(entries, (*rank, peers.birth, peers))
        ranking.last_birth = self._births
        return entries

    def _rank(self, kind: Kind, room: Room, request: Request) -> _Rank | None:
        self._ranks_kept += 1
        fitted = kind.fit(room, request)
        return fitted and (*self.packer.cost(kind, room, *fitted), kind.key, room)
