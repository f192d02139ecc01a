"""Keeps the scheduler's board equal to what the records and the nodes say of a job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from reconciler.model.jobs import Job, Launch, Request, Terms
from reconciler.model.records import Attempt, JobRecord, Placement, Records
from reconciler.model.reports import NodeReport, ReplicaStatus
from reconciler.planning.endings import has_ended
from reconciler.planning.placeholders import is_placeholder
from reconciler.scheduling.board import Board, Booking
from reconciler.scheduling.ledger import Spot
from reconciler.scheduling.queue import Ticket

REQUEUEING_STOPS = ("changed", "suspended", "drain", "taint", "lost", "reclaim", "priority")


def is_pending(job: Job, record: JobRecord) -> bool:
    running = record.attempt is not None and record.attempt.stop is None
    return not (job.suspend or record.outcome or running)


@dataclass(slots=True)
class Books:
    """Its fields are the world's own, and change under it."""

    board: Board
    jobs: Mapping[str, Job]
    records: Records
    reports: Mapping[str, NodeReport]
    replicas: Mapping[str, Mapping[tuple[int, int], ReplicaStatus]]

    def unconfirmed(self, attempt: Attempt) -> tuple[Placement, ...]:
        """The replicas whose end no node has reported."""
        return tuple(
            placement
            for rank, placement in enumerate(attempt.placements)
            if placement.node in self.reports
            and not has_ended(self.replicas[placement.node].get((attempt.serial, rank)))
        )

    def silent_nodes(self, attempt: Attempt) -> list[str]:
        """Where a stop of this attempt couldn't be confirmed for now."""
        for placement in attempt.placements:
            if (report := self.reports.get(placement.node)) and not report.ready:
                return sorted(
                    {at.node for at in self.unconfirmed(attempt) if not self.reports[at.node].ready}
                )
        return []

    def wants_room(self, job: Job | None, record: JobRecord) -> bool:
        """A job that is stopping and will run again queues at once, so that it keeps its place."""
        attempt = record.attempt
        return (
            job is not None
            and not job.suspend
            and not is_placeholder(job.launch.command)
            and job.run_hash == record.run_hash
            and record.outcome is None
            and record.not_before is None
            and (attempt is None or (attempt.stop in REQUEUEING_STOPS and not self.silent_nodes(attempt)))
        )

    def sync(self, job_id: str) -> None:
        board, job, record = self.board, self.jobs.get(job_id), self.records.jobs.get(job_id)
        if stopping := board.stopping.get(job_id):
            board.drop_stopping(stopping)
        has_room = record and (record.attempt or record.claim) and self._sync_room(job_id, job, record)
        if not has_room and job_id in board.bookings:
            board.release(board.bookings[job_id])
        if not (job and record and self.enqueue(job_id, job, record)):
            board.queue.discard(job_id)
        if record and record.hold:
            board.holds[job_id] = record.hold
        else:
            board.holds.pop(job_id, None)

    def enqueue(self, job_id: str, job: Job, record: JobRecord) -> bool:
        """Whether it belongs in the queue."""
        if record.claim or not self.wants_room(job, record):
            return False
        displaced = record.displaced_in == self.records.counters.epoch
        self.board.queue.add(Ticket.of(job_id, job, record.first_seen, displaced))
        return True

    def _sync_room(self, job_id: str, job: Job | None, record: JobRecord) -> bool:
        """Whether the job has room on the ledger."""
        if attempt := record.attempt:
            silent = self.silent_nodes(attempt)
            staying = attempt.placements
            if attempt.stop:  # nothing may count on an exit that a silent node has to confirm
                alive = self.unconfirmed(attempt)
                staying = tuple(each for each in alive if each.node in silent)
                leaving = tuple(each for each in alive if each.node not in silent)
                if stopping := self._booking(job_id, record, attempt.request, leaving, "stopping"):
                    self.board.add_stopping(stopping)
            if staying:
                if booking := self._book(job_id, record, attempt.request, staying, "running"):
                    booking.started_at, booking.serial = attempt.started_at, attempt.serial
                    booking.epoch, booking.displaced = attempt.epoch, False
                    booking.protected = bool(silent) or job is None
                return booking is not None
        if not (job and record.claim):
            return False
        if booking := self._book(job_id, record, job.terms.request, record.claim.placements, "claimed"):
            booking.serial, booking.protected = record.claim.serial, record.claim.displacing
            booking.displaced = record.displaced_in == self.records.counters.epoch
        return booking is not None

    def _book(
        self,
        job_id: str,
        record: JobRecord,
        request: Request,
        placements: tuple[Placement, ...],
        state: Literal["running", "claimed"],
    ) -> Booking | None:
        board = self.board
        if booking := board.bookings.get(job_id):
            if booking.placements() == placements and (state == "running" or booking.state != "running"):
                board.confirm(booking, state)
                return booking
            board.release(booking)
        if booking := self._booking(job_id, record, request, placements, state):
            board.book(booking)
        return booking

    def _booking(
        self,
        job_id: str,
        record: JobRecord,
        request: Request,
        placements: tuple[Placement, ...],
        state: Literal["running", "claimed", "stopping"],
    ) -> Booking | None:
        """None where none of its nodes is ours any more."""
        nodes = self.board.sites.by_name
        spots = [
            Spot(node, node.kind.take_at(request, placement))
            for placement in placements
            if (node := nodes.get(placement.node)) and node.group is not None
        ]
        if not spots:
            return None
        if (job := self.jobs.get(job_id)) is None:
            project, _, name = job_id.partition("/")
            job = Job(project, name, Terms(request), Launch(()), record.run_hash)
        account = self.board.accounts.by_project[job.project][spots[0].node.group or ""]
        return Booking(job_id, job, account, spots, state, record.first_seen)
