"""Finds free room for a job's replicas."""

from itertools import islice

from reconciler.model.jobs import Request, Terms
from reconciler.scheduling.board import Board, less_all
from reconciler.scheduling.ledger import Spot
from reconciler.scheduling.node_sets import members

_MOST_BUSY_NODES = 32  # with stopping jobs, searched for room that is free already


def has_room(board: Board, terms: Terms, mask: int) -> bool:
    return any(
        board.ledger.count(terms.request, domain, terms.replicas) == terms.replicas
        for domain in board.sites.domains(terms, mask)
    )


class Placer:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._ledger = board.ledger
        self._stopping = sum(node.bit for node in board.stopping_on)

    def note_stopping(self, spots: list[Spot]) -> None:
        for spot in spots:
            self._stopping |= spot.node.bit

    def place(self, terms: Terms, mask: int, avoided: int) -> list[Spot] | None:
        """Takes room for every replica off the ledger, or for none."""
        if terms.replicas > 1 or terms.same_label:
            mask = self._domain(terms, mask, avoided)
        spots: list[Spot] = []
        for _ in range(terms.replicas):
            if (spot := self.place_one(terms.request, mask, avoided)) is None:
                for taken in spots:
                    self._ledger.give(taken)
                return None
            spots.append(spot)
        return spots

    def _domain(self, terms: Terms, mask: int, avoided: int) -> int:
        """The nodes to put a gang on: those where it can start soonest, and then the tightest fit."""
        sites, request, replicas = self._board.sites, terms.request, terms.replicas
        ready = sites.open & ~self._stopping

        def rank(domain: int) -> tuple[bool, bool, int]:
            now = self._ledger.count(request, domain & ready, replicas)
            best = self._ledger.count(request, domain & ready & ~avoided & ~sites.waiting, replicas)
            return now < replicas, best < replicas, self._ledger.count(request, domain, 16 * replicas)

        domains = sites.domains(terms, mask)
        roomy = [each for each in domains if self._ledger.count(request, each, replicas) == replicas]
        return min(roomy, key=rank) if len(roomy) > 1 else sum(roomy)

    def place_one(self, request: Request, mask: int, avoided: int) -> Spot | None:
        sites = self._board.sites
        best = self._ledger.best(request, mask)
        if best is None:
            return None
        spot = None
        if best.bit & (avoided | sites.waiting | sites.arriving | self._stopping):
            tiers = list(dict.fromkeys((mask & ~sites.waiting & ~avoided, mask & ~sites.waiting, mask)))
            spot = next(filter(None, (self._free_now(request, tier & sites.open) for tier in tiers)), None)
            best = next(filter(None, (self._ledger.best(request, tier) for tier in tiers)))
        if spot is None:
            fitted = best.kind.fit(best.room, request)
            assert fitted, "a node fits what its peers fit"
            spot = Spot(best, fitted[0])
        self._ledger.take(spot)
        return spot

    def _free_now(self, request: Request, mask: int) -> Spot | None:
        """A spot that needs no job to exit first."""
        if node := self._ledger.best(request, mask & ~self._stopping):
            fitted = node.kind.fit(node.room, request)
            return fitted and Spot(node, fitted[0])
        mask &= self._stopping
        nodes = (at for peers in self._ledger.fitting(request) for at in members(peers.mask & mask))
        for at in islice(nodes, _MOST_BUSY_NODES if mask else 0):
            node = self._ledger.nodes[at]
            room = node.room
            for spots in self._board.stopping_on.get(node, {}).values():
                room = less_all(room, spots)
            if fitted := node.kind.fit(room, request):
                return Spot(node, fitted[0])
        return None
