"""Orders a job to stop. The order is recorded before any signal, so its exit is never taken for its end."""

from reconciler.model import events as e
from reconciler.model.plan import Stop
from reconciler.model.records import StopReason
from reconciler.planning.world import World


def stop(world: World, job_id: str, reason: StopReason, claimant: str = "") -> None:
    attempt = world.records.jobs[job_id].attempt
    assert attempt
    booking = world.board.stopping.get(job_id) or world.board.bookings.get(job_id)
    gpus = world.gpus(booking.charge) if booking else 0
    hours = round(gpus * max(world.now - attempt.started_at, 0) / 3600, 3)
    nodes = tuple(dict.fromkeys(placement.node for placement in attempt.placements))
    world.emit(e.StopOrdered(job_id, reason, claimant), Stop(job_id, reason, nodes, gpus, hours, claimant))
