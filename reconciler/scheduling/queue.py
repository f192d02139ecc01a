"""Pending jobs, in lanes: jobs that the scheduler can't tell apart, and that therefore fail together."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from operator import attrgetter

from msgspec import Struct

from reconciler.model.jobs import Job, Terms
from reconciler.model.names import natural_key

Order = tuple[int, int, str]
_order_of = attrgetter("order")


class Ticket(Struct, frozen=True):
    """A job's place within its project."""

    id: str
    order: Order
    job: Job
    first_seen: int
    displaced: bool  # in this epoch, so that it makes no claim beyond quota

    @staticmethod
    def of(job_id: str, job: Job, first_seen: int, displaced: bool) -> "Ticket":
        return Ticket(
            job_id, (-job.terms.priority, first_seen, natural_key(job.name)), job, first_seen, displaced
        )


class Lane(Struct, eq=False):
    """Once it is empty, it is dead for good."""

    key: Hashable
    project: str
    terms: Terms
    tickets: list[Ticket]  # in order


class Queue:
    def __init__(self) -> None:
        self._lanes: dict[str, dict[Hashable, Lane]] = {}  # by project
        self._places: dict[str, tuple[Lane, Ticket]] = {}
        self.changed: defaultdict[str, dict[Lane, None]] = defaultdict(dict)  # since `Backlogs` last looked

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

    def add(self, ticket: Ticket) -> Lane:
        job = ticket.job
        if ticket.id in self._places:
            self.discard(ticket.id)
        lanes = self._lanes.get(job.project) or self._lanes.setdefault(job.project, {})
        key = (job.terms, job.max_parallel and job.matrix, job.grace_period, ticket.displaced)
        if (lane := lanes.get(key)) is None:
            lane = lanes[key] = Lane(key, job.project, job.terms, [ticket])
        elif ticket.order > lane.tickets[-1].order:
            lane.tickets.append(ticket)
        else:
            insort(lane.tickets, ticket, key=_order_of)
        self._places[ticket.id] = lane, ticket
        self.changed[lane.project][lane] = None
        return lane

    def discard(self, job_id: str) -> None:
        if (place := self._places.pop(job_id, None)) is None:
            return
        lane, ticket = place
        tickets = lane.tickets
        del tickets[0 if tickets[0] is ticket else bisect_left(tickets, ticket.order, key=_order_of)]
        self.changed[lane.project][lane] = None
        if not tickets:
            del self._lanes[lane.project][lane.key]
            if not self._lanes[lane.project]:
                del self._lanes[lane.project]
