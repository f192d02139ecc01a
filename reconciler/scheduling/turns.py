"""Whose job is next: that of the project whose standing would be lowest with it."""

from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

from msgspec import Struct

from reconciler.scheduling.accounts import Account, Standing
from reconciler.scheduling.backlog import Entry, entry_of, order_of
from reconciler.scheduling.board import Board
from reconciler.scheduling.queue import Lane, Ticket
from reconciler.scheduling.sites import Scope


class Turn(Struct, frozen=True):
    ticket: Ticket
    account: Account
    scope: Scope


Hopeless = Callable[[Lane, Scope], bool]
"""Whether a turn is sure to fail, and to change nothing."""

_Bid = tuple[Standing, int, str, str, int, Account, Turn]
"""An account's best turn, ranked among its siblings': by standing, last start, name and group."""


class Turns:
    """One round, in which each lane has turns in each group until it fails there."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._lanes: defaultdict[Account, deque[Entry]] = defaultdict(deque)  # in order
        self._bids: defaultdict[Account | None, list[_Bid]] = defaultdict(list)  # by parent
        self._current: dict[Account, _Bid] = {}
        self._tiebreak = count()
        for leaf, entries in board.backlogs.by_leaf().items():
            self._lanes[leaf] = deque(entries)
            self._bid(leaf)

    def add(self, lane: Lane) -> None:
        leaves = self._board.accounts.by_project[lane.project]
        for group, scope in self._board.sites.scopes(lane.terms).items():
            insort(self._lanes[leaves[group]], entry_of(lane, scope), key=order_of)
        self.refresh(lane.project)

    def next(self) -> Turn | None:
        return self._best(None)

    def fail(self, turn: Turn, is_hopeless: Hopeless) -> None:
        """Also passes over the hopeless turns that would come straight after: the account's own, if no larger."""
        lanes, largest = self._lanes[turn.account], turn.scope.smallest
        lanes.popleft()
        while lanes:
            order, lane, scope, _ = lanes[0]
            if not lane.tickets or lane.tickets[0].order is not order:
                break
            if scope.smallest > largest or not is_hopeless(lane, scope):
                break
            lanes.popleft()
        self._bid(turn.account)

    def refresh(self, project: str) -> None:
        """Call when the project's use or queue has changed."""
        for leaf in self._board.accounts.by_project[project].values():
            self._bid(leaf)

    def _head(self, leaf: Account) -> Turn | None:
        lanes = self._lanes.get(leaf)
        while lanes:
            order, lane, scope, _ = lanes[0]
            if lane.tickets and lane.tickets[0].order == order:
                return Turn(lane.tickets[0], leaf, scope)
            lanes.popleft()
            if lane.tickets:
                insort(lanes, entry_of(lane, scope), key=order_of)
        return None

    def _bid(self, leaf: Account) -> None:
        turn = self._head(leaf)
        account: Account | None = leaf
        while account:
            parent = account.parent if len(account.path) > 1 else None  # the groups compete as one
            if turn is None:
                self._current.pop(account, None)
            else:
                standing = account.standing(account.used + turn.scope.smallest)
                bid = (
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
            account, turn = parent, self._best(parent) if parent else None

    def _best(self, parent: Account | None) -> Turn | None:
        bids = self._bids[parent]
        while bids and self._current.get(bids[0][-2]) is not bids[0]:
            heappop(bids)
        return bids[0][-1] if bids else None
