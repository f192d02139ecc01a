"""The room of one job that runs, or has been promised it."""

from bisect import bisect_left
from collections.abc import Collection
from math import inf
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from reconciler.model.jobs import Job
from reconciler.model.records import Placement
from reconciler.scheduling.accounts import Account, Limit
from reconciler.scheduling.capacity import Node, ReplicaPlacement
from reconciler.scheduling.queue import QueuedJob

_node = attrgetter("node")


class Booking(Struct, eq=False):
    """A job's room. A `draft` is a start that the pass in progress has decided on, and can take back for nothing."""

    id: str
    job: Job
    account: Account
    replicas: list[ReplicaPlacement]
    state: Literal["running", "claimed", "draft", "stopping"]
    serial: int  # of its attempt or claim; a draft's is higher than those
    queued: QueuedJob | None = None  # a draft's or a claim's place in the queue, should it be taken back
    started_at: float = inf
    epoch: int = 0  # in which it started
    protected: bool = False  # may not be displaced
    was_held: bool = False  # it started in room that was held for it
    yields_to: tuple[str, ...] = ()  # the jobs whose held room it has borrowed
    checkpoint_interval: float = inf  # where it can get back to its checkpoints
    is_idle: bool = False  # it is marked as idle and preemptible, so any job with GPUs may have its room
    # Worked out when it is booked:
    charge: int = 0
    gpus: float = 0.0
    mask: int = 0  # its nodes
    limits: tuple[Limit, ...] = ()
    exceeds_share: bool = False  # of some node's CPU or memory
    is_cheap: bool = False  # it is among its account's `cheap`
    _placements: tuple[Placement, ...] = ()

    def nodes(self) -> Collection[Node]:
        return dict.fromkeys(map(_node, self.replicas))

    def placements(self) -> tuple[Placement, ...]:
        if not self._placements:
            self._placements = tuple(map(_placement, self.replicas))
        return self._placements

    def reorder(self, replicas: list[ReplicaPlacement]) -> None:
        """The same replicas, with other ranks."""
        self.replicas, self._placements = replicas, ()

    def seconds_at_risk(self, now: float) -> float:
        """The running time that a stop would throw away."""
        ran, interval = now - self.started_at, self.checkpoint_interval
        return 0.0 if ran < 0 else ran if ran < interval else interval


class OldestFirst(Struct):
    """Running jobs, in order."""

    bookings: list[Booking] = []
    starts: list[tuple[float, int]] = []  # of each, the time and the serial

    def add(self, booking: Booking) -> None:
        start, starts = (booking.started_at, booking.serial), self.starts
        at = bisect_left(starts, start) if starts and start < starts[-1] else len(starts)
        starts.insert(at, start)
        self.bookings.insert(at, booking)

    def remove(self, booking: Booking) -> None:
        at = bisect_left(self.starts, (booking.started_at, booking.serial))
        del self.bookings[at], self.starts[at]


def _placement(replica: ReplicaPlacement) -> Placement:
    return replica.node.type.placement(replica.node.name, replica.allocation)
