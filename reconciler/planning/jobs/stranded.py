"""When the attempt of a job on a lost node is given up.

Often only the node's agent or network is away, and the attempt is healthy or has succeeded. So it is *stranded*: its
job queues as if it had been stopped, but no node is told to stop it. If its nodes are back first, it is adopted. It is
stopped only once that gains something: when its job has other room, or when a gang's replicas on the nodes that are
still there are in somebody's way. Until then the scheduler sees those replicas as stopping, and may promise their room.
"""

from reconciler.model import events as e
from reconciler.model.records import JobAttempt
from reconciler.model.taints import untolerated
from reconciler.planning.jobs.stops import stop
from reconciler.planning.world import World
from reconciler.scheduling.booking import Booking

_OTHERS_FOLLOW_WITHIN = 15.0  # seconds after the first node is back from an outage


def adopt_if_back(world: World, job_id: str, attempt: JobAttempt) -> None:
    if not world.updater.lost_nodes(attempt):
        world.emit(e.Adopted(job_id))


def wait_for_other_nodes(world: World) -> None:
    """Nodes come back one by one. The first must not be given the jobs that the others are about to report."""
    for job_id in sorted(world.stranded):
        record = world.records.jobs[job_id]
        assert record.attempt
        if not (record.claim or record.not_before) and world.updater.lost_nodes(record.attempt):
            world.emit(e.ReplacementPutOff(job_id, world.now + _OTHERS_FOLLOW_WITHIN))


def give_up_stranded(world: World) -> None:
    """Call it after the scheduler. The next step ends the attempts, and starts what waited for that."""
    if not world.stranded:
        return
    state = world.state
    claims = [state.bookings[each] for each in sorted(world.claims) if each in state.bookings]
    waiting = [each for each in claims if not state.can_start(each)]
    startable = {each.id for each in claims} - {each.id for each in waiting}
    for job_id in sorted(world.stranded):
        rest = state.stopping.get(job_id)  # of a gang
        if job_id in startable or (rest and (job_id in world.claims or _is_in_the_way(world, rest, waiting))):
            stop(world, job_id, "lost")


def _is_in_the_way(world: World, rest: Booking, waiting: list[Booking]) -> bool:
    tolerations = rest.job.terms.tolerations + world.desired.cluster.default_tolerations
    for node in rest.nodes():
        record = world.records.nodes[node.name]
        evicting = [taint for taint in record.taints if taint.effect == "NoExecute"]
        if record.phase == "draining" or untolerated(evicting, tolerations):
            return True
    return any(
        claim.mask & rest.mask
        or (world.state.waits_for_a_limit(claim) and any(limit in rest.limits for limit in claim.limits))
        for claim in waiting
    )
