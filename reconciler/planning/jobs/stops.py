"""Orders a job to stop. The order is stored before any signal is sent, so the exit is never taken for a failure."""

from math import inf

from reconciler.model import events as e
from reconciler.model.plan import Stop
from reconciler.model.records import StopReason
from reconciler.planning import queries
from reconciler.planning.world import World


def stop(world: World, job_id: str, reason: StopReason, claimant: str = "") -> None:
    attempt, job = world.records.jobs[job_id].attempt, world.jobs.get(job_id)
    assert attempt
    gpus = queries.gpus_of(world, job_id)
    nodes = [placement.node for placement in attempt.placements]
    # An edited job may be different work, to which the old checkpoints are of no use.
    interval = world.checkpoints.interval(job, nodes) if job and job.run_hash == attempt.run_hash else inf
    hours = round(gpus * min(max(world.now - attempt.started_at, 0), interval) / 3600, 3)
    event = e.StopOrdered(job_id, reason, claimant, interval if interval < inf else None)
    action = Stop(
        job_id,
        reason,
        tuple(dict.fromkeys(nodes)),
        gpus,
        hours,
        claimant,
        interval < inf,
        world.owner_of(job_id),
    )
    world.emit(event, action)
