"""Pending jobs, in lanes: jobs that the scheduler can't tell apart, and that therefore fail together."""

from collections.abc import Collection, Hashable, Iterator
from heapq import heappop, heappush

from msgspec import Struct

from reconciler.model.jobs import Job
from reconciler.model.names import natural_key

Order = tuple[int, int, str]


class Ticket(Struct, frozen=True):
    """A job's place within its project."""

    order: Order
    job: Job
    first_seen: int
    displaced: bool  # in this epoch, so that it makes no claim beyond quota

    @classmethod
    def of(cls, job: Job, first_seen: int, displaced: bool) -> "Ticket":
        return cls((-job.terms.priority, first_seen, natural_key(job.name)), job, first_seen, displaced)


class Lane(Struct, eq=False):
    """Once it is empty, it is dead for good."""

    key: Hashable
    project: str
    head: Ticket
    tickets: dict[Order, Ticket]
    heap: list[Order]  # of its tickets, and of some that have left


class Queue:
    def __init__(self) -> None:
        self._lanes: dict[str, dict[Hashable, Lane]] = {}  # by project
        self._places: dict[str, tuple[Lane, Ticket]] = {}
        self.changed: set[str] = set()  # projects, since `Backlogs` last looked

    def __len__(self) -> int:
        return len(self._places)

    def projects(self) -> Collection[str]:
        return self._lanes.keys()

    def lanes_of(self, project: str) -> Collection[Lane]:
        return self._lanes.get(project, {}).values()

    def lanes(self) -> Iterator[Lane]:
        for lanes in self._lanes.values():
            yield from lanes.values()

    def ticket(self, job_id: str) -> Ticket | None:
        place = self._places.get(job_id)
        return place[1] if place else None

    def add(self, job_id: str, ticket: Ticket) -> Lane:
        job, order = ticket.job, ticket.order
        if job_id in self._places:
            self.discard(job_id)
        lanes = self._lanes.get(job.project) or self._lanes.setdefault(job.project, {})
        key = (job.terms, job.max_parallel and job.matrix, job.grace_period, ticket.displaced)
        if (lane := lanes.get(key)) is None:
            lane = lanes[key] = Lane(key, job.project, ticket, {order: ticket}, [order])
        else:
            lane.tickets[order] = ticket
            heappush(lane.heap, order)
            if order < lane.head.order:
                lane.head = ticket
        self._places[job_id] = lane, ticket
        self.changed.add(job.project)
        return lane

    def discard(self, job_id: str) -> None:
        if (place := self._places.pop(job_id, None)) is None:
            return
        lane, ticket = place
        self.changed.add(lane.project)
        del lane.tickets[ticket.order]
        if not lane.tickets:
            del self._lanes[lane.project][lane.key]
            if not self._lanes[lane.project]:
                del self._lanes[lane.project]
        elif ticket is lane.head:
            while lane.heap[0] not in lane.tickets:
                heappop(lane.heap)
            lane.head = lane.tickets[lane.heap[0]]
