"""Keeps the scheduler's board equal to what the records say of a job."""

from typing import TYPE_CHECKING, Literal

from reconciler.model.jobs import Job, Launch, Request, Terms
from reconciler.model.records import JobRecord, Placement
from reconciler.scheduling.board import Booking
from reconciler.scheduling.ledger import Spot
from reconciler.scheduling.queue import Ticket

if TYPE_CHECKING:
    from reconciler.planning.world import World

REQUEUEING_STOPS = ("changed", "suspended", "drain", "taint", "lost", "reclaim", "priority")


def wants_room(job: Job | None, record: JobRecord) -> bool:
    """A job that is stopping and will run again queues at once, so that it keeps its place."""
    return (
        job is not None
        and not job.suspend
        and job.run_hash == record.run_hash
        and record.outcome is None
        and record.not_before is None
        and (record.attempt is None or record.attempt.stop in REQUEUEING_STOPS)
    )


def is_pending(job: Job, record: JobRecord) -> bool:
    running = record.attempt is not None and record.attempt.stop is None
    return not (job.suspend or record.outcome or running)


def sync_job(world: "World", job_id: str) -> None:
    board = world.board
    job, record = world.jobs.get(job_id), world.records.jobs.get(job_id)
    attempt = record and record.attempt
    displaced = record is not None and record.displaced_in == world.records.counters.epoch

    if stopping := board.stopping.get(job_id):
        board.drop_stopping(stopping)
    if record and attempt and attempt.stop:
        stopping = _booking(world, job_id, record, attempt.request, attempt.placements, "stopping")
        if stopping:
            board.add_stopping(stopping)

    if record and attempt and not attempt.stop:
        if booking := _book(world, job_id, record, attempt.request, attempt.placements, "running"):
            booking.started_at, booking.serial, booking.epoch = (
                attempt.started_at,
                attempt.serial,
                attempt.epoch,
            )
            booking.protected, booking.displaced = job is None, False
    elif job and record and record.claim:
        if booking := _book(world, job_id, record, job.terms.request, record.claim.placements, "claimed"):
            booking.serial, booking.protected = record.claim.serial, record.claim.displacing
            booking.displaced = displaced
    elif booking := board.bookings.get(job_id):
        board.release(booking)

    if job and record and not record.claim and wants_room(job, record):
        board.queue.add(Ticket.of(job, record.first_seen, displaced))
    else:
        board.queue.discard(job_id)
    if record and record.hold:
        board.holds[job_id] = record.hold
    else:
        board.holds.pop(job_id, None)


def _book(
    world: "World",
    job_id: str,
    record: JobRecord,
    request: Request,
    placements: tuple[Placement, ...],
    state: Literal["running", "claimed"],
) -> Booking | None:
    board = world.board
    if booking := board.bookings.get(job_id):
        if booking.placements() == placements and (state == "running" or booking.state != "running"):
            board.confirm(booking, state)
            return booking
        board.release(booking)
    if booking := _booking(world, job_id, record, request, placements, state):
        board.book(booking)
    return booking


def _booking(
    world: "World",
    job_id: str,
    record: JobRecord,
    request: Request,
    placements: tuple[Placement, ...],
    state: Literal["running", "claimed", "stopping"],
) -> Booking | None:
    """None where none of its nodes is ours any more."""
    nodes = world.board.sites.by_name
    spots = [
        Spot(node, node.kind.take_at(request, placement))
        for placement in placements
        if (node := nodes.get(placement.node)) and node.group is not None
    ]
    if not spots:
        return None
    project, _, name = job_id.partition("/")
    job = world.jobs.get(job_id) or Job(project, name, Terms(request), Launch(()), record.run_hash)
    account = world.board.accounts.by_project[project][spots[0].node.group or ""]
    return Booking(job_id, job, account, spots, state, record.first_seen)
