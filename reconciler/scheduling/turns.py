"""Whose job is next: that of the project whose standing would be lowest with it."""

from collections import defaultdict
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from reconciler.scheduling.accounts import Account, Standing
from reconciler.scheduling.board import Board
from reconciler.scheduling.queue import Lane, Order, Ticket
from reconciler.scheduling.sites import Scope


class Turn(NamedTuple):
    ticket: Ticket
    account: Account
    scope: Scope


class _Bid(NamedTuple):
    """An account's best turn, ranked among its siblings'."""

    standing: Standing
    last_start: int
    name: str
    group: str
    tiebreak: int
    account: Account
    turn: Turn


class Turns:
    """One round, in which each lane has turns in each group until it fails there."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._lanes: defaultdict[Account, list[tuple[Order, int, Lane, Scope]]] = defaultdict(list)
        self._bids: defaultdict[Account | None, list[_Bid]] = defaultdict(list)  # by parent
        self._current: dict[Account, _Bid] = {}
        self._tiebreak = count()
        for lane in board.queue.lanes():
            self._enter(lane)
        for leaf in list(self._lanes):
            self._bid(leaf)

    def add(self, lane: Lane) -> None:
        self._enter(lane)
        self.refresh(lane.project)

    def _enter(self, lane: Lane) -> None:
        head = lane.head()
        leaves = self._board.accounts.by_project[lane.project]
        for group, scope in self._board.sites.scopes(head.job.terms).items():
            heappush(self._lanes[leaves[group]], (head.order, next(self._tiebreak), lane, scope))

    def next(self) -> Turn | None:
        bid = self._best(None)
        return bid.turn if bid else None

    def fail(self, turn: Turn) -> None:
        heappop(self._lanes[turn.account])
        self._bid(turn.account)

    def refresh(self, project: str) -> None:
        """Call when the project's use or queue has changed."""
        for leaf in self._board.accounts.by_project[project].values():
            self._bid(leaf)

    def _head(self, leaf: Account) -> Turn | None:
        lanes = self._lanes.get(leaf)
        while lanes:
            order, _, lane, scope = lanes[0]
            head = lane.head() if lane.tickets else None
            if head and head.order == order:
                return Turn(head, leaf, scope)
            heappop(lanes)
            if head:
                heappush(lanes, (head.order, next(self._tiebreak), lane, scope))
        return None

    def _bid(self, leaf: Account) -> None:
        turn = self._head(leaf)
        for depth in range(len(leaf.path) - 1, -1, -1):
            account, parent = leaf.path[depth], leaf.path[depth - 1] if depth else None
            if turn is None:
                self._current.pop(account, None)
            else:
                standing = account.standing(account.used + turn.scope.smallest)
                bid = _Bid(
                    standing,
                    account.last_start,
                    account.name,
                    account.group,
                    next(self._tiebreak),
                    account,
                    turn,
                )
                self._current[account] = bid
                heappush(self._bids[parent], bid)
            best = parent and self._best(parent)
            turn = best.turn if best else None

    def _best(self, parent: Account | None) -> _Bid | None:
        bids = self._bids[parent]
        while bids and self._current.get(bids[0].account) is not bids[0]:
            heappop(bids)
        return bids[0] if bids else None
