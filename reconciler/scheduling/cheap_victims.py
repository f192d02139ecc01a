"""Keeps track of what a claim beyond quota could afford: the jobs and whole nodes that lose at most `maxWorkLost`.

A job only gets dearer as it runs. So what has become too dear stays so, until a job comes or goes there.
"""

from collections.abc import Iterable, Mapping
from heapq import heappop, heappush
from math import inf
from typing import TYPE_CHECKING

from reconciler.scheduling.capacity import CapacityIndex, Node

if TYPE_CHECKING:
    from reconciler.scheduling.booking import Booking

_LONGEST_KEPT = 3600.0  # seconds, for a node's verdict; or a large `maxWorkLost` would let the heap grow


class CheapVictims:
    """It fills each account's `cheap`, and judges nodes when it is asked."""

    def __init__(
        self, max_work_lost: float, capacity: CapacityIndex, on_node: "Mapping[Node, Iterable[Booking]]"
    ) -> None:
        self._max_work_lost = max_work_lost
        self._capacity = capacity
        self._on_node = on_node
        self._now = -inf
        self._dear_after: dict[float, list[Booking]] = {}
        self._ends: list[float] = []  # those times, as a heap
        self._judged = 0  # nodes
        self._dear = 0  # those of them that can't be cleared
        self._node_ends: list[tuple[float, int]] = []  # a heap; the others are still cheap until then

    def update(self, booking: "Booking") -> None:
        """It has been booked, or its state has changed."""
        if self._judged and self._judged & booking.mask:
            self._judged &= ~booking.mask
        account = booking.account
        if (until := self._cheap_until(booking) if booking.state == "running" else inf) < self._now:
            _drop(booking)
            return
        if not booking.is_cheap:
            booking.is_cheap = True
            account.cheap.add(booking, booking.mask)
            account.with_cheap_jobs.add(account)
        if until in self._dear_after:
            self._dear_after[until].append(booking)
        elif until < inf:
            self._dear_after[until] = [booking]
            heappush(self._ends, until)

    def discard(self, booking: "Booking") -> None:
        if self._judged and self._judged & booking.mask:
            self._judged &= ~booking.mask
        _drop(booking)

    def advance_to(self, now: float) -> None:
        self._now = now
        while self._ends and self._ends[0] < now:
            for booking in self._dear_after.pop(heappop(self._ends)):
                if booking.is_cheap and self._cheap_until(booking) < now:
                    _drop(booking)
                    for each in booking.account.path:
                        each.note_standing()

    def _cheap_until(self, booking: "Booking") -> float:
        longest = self._max_work_lost / (booking.gpus or 1)
        return booking.started_at + longest + 1 if longest < booking.checkpoint_interval else inf

    def too_dear_to_clear(self, nodes: int) -> int:
        """Those of these nodes whose jobs together would lose more."""
        while self._node_ends and self._node_ends[0][0] <= self._now:
            self._judged &= ~heappop(self._node_ends)[1]
        unjudged = nodes & ~self._judged
        self._judged |= unjudged
        self._dear &= ~unjudged
        for node in self._capacity.nodes_in(unjudged):
            here = self._on_node[node]
            lost = sum([each.seconds_at_risk(self._now) * each.gpus for each in here])
            if (left := self._max_work_lost + 1 - lost) < 0:
                self._dear |= node.bit
            elif gpus := sum([each.gpus for each in here]):
                heappush(self._node_ends, (self._now + min(left / gpus - 1, _LONGEST_KEPT), node.bit))
        return nodes & self._dear


def _drop(booking: "Booking") -> None:
    if booking.is_cheap:
        booking.is_cheap, account = False, booking.account
        account.cheap.remove(booking)
        if not account.cheap:
            account.with_cheap_jobs.remove(account)
