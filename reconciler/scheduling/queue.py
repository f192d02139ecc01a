"""Pending jobs, in lanes: jobs that the scheduler can't tell apart, and that therefore fail together."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from reconciler.model.jobs import Job
from reconciler.model.names import natural_key

Order = tuple[int, int, str]


class Ticket(NamedTuple):
    """A job's place within its project."""

    order: Order
    job: Job
    first_seen: int
    displaced: bool  # in this epoch, so that it makes no claim beyond quota

    @classmethod
    def of(cls, job: Job, first_seen: int, displaced: bool) -> "Ticket":
        return cls((-job.terms.priority, first_seen, natural_key(job.name)), job, first_seen, displaced)


@dataclass(eq=False, slots=True)
class Lane:
    key: Hashable
    project: str
    tickets: dict[Order, Ticket] = field(default_factory=dict)
    _heap: list[Order] = field(default_factory=list)

    def head(self) -> Ticket:
        while self._heap[0] not in self.tickets:
            heappop(self._heap)
        return self.tickets[self._heap[0]]


class Queue:
    def __init__(self) -> None:
        self._lanes: dict[Hashable, Lane] = {}
        self._places: dict[str, tuple[Lane, Ticket]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def lanes(self) -> Iterator[Lane]:
        return iter(self._lanes.values())

    def ticket(self, job_id: str) -> Ticket | None:
        place = self._places.get(job_id)
        return place[1] if place else None

    def add(self, ticket: Ticket) -> Lane:
        job = ticket.job
        self.discard(job.id)
        key = (job.project, job.terms, job.max_parallel and job.matrix, job.grace_period, ticket.displaced)
        lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane(key, job.project))
        lane.tickets[ticket.order] = ticket
        heappush(lane._heap, ticket.order)
        self._places[job.id] = lane, ticket
        return lane

    def discard(self, job_id: str) -> None:
        if place := self._places.pop(job_id, None):
            lane, ticket = place
            del lane.tickets[ticket.order]
            if not lane.tickets:
                del self._lanes[lane.key]
