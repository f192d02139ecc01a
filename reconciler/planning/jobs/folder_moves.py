"""Moves a job's working folder to the nodes of its next attempt.

A move has two halves. `Started` names, for each rank, the node to fetch from. Once every such replica reports that its
folder has arrived, `FolderMoved` makes the new nodes the job's own, and only then is any replica told to start. So a
command only ever runs in the folder that the records name, and whatever cuts a move short leaves the job's folder
where it was. If a move turns out to be impossible, the attempt is stopped, and the scheduler decides afresh.
"""

from collections.abc import Sequence
from typing import NamedTuple

from reconciler.model import events as e
from reconciler.model.jobs import Job
from reconciler.model.node_reports import ReplicaStatus
from reconciler.model.records import JobAttempt, JobRecord
from reconciler.planning.world import World
from reconciler.scheduling.booking import Booking


class FolderPlan(NamedTuple):
    sources: tuple[str, ...] = ()  # by rank, or empty; "" for a rank that fetches nothing
    left: str = ""  # why a folder stays behind


NO_MOVE = FolderPlan()


def plan_move(world: World, booking: Booking, record: JobRecord) -> FolderPlan:
    """For a job that starts now. It may put the booking's replicas in another order."""
    folder_on = world.updater.folder_on(record)
    if folder_on and world.target.backend == "kubernetes":
        return _plan_on_kubernetes(world, booking, record, folder_on)
    reports = [world.reports[node.name] for node in booking.nodes()]
    if not (folder_on and any(each.working_folders == "move" or each.has_old_agent for each in reports)):
        return NO_MOVE
    _keep_ranks_at_their_folders(booking, folder_on)
    sources, left = [""] * len(booking.replicas), ""
    for rank, (old, replica) in enumerate(zip(folder_on, booking.replicas, strict=False)):
        if old != replica.node.name:
            cause = _why_left(world, booking.job, record, old, replica.node.name)
            sources[rank], left = "" if cause else old, left or cause
    return FolderPlan(tuple(sources) if any(sources) else (), left)


def _plan_on_kubernetes(
    world: World, booking: Booking, record: JobRecord, folder_on: Sequence[str]
) -> FolderPlan:
    """Nothing is fetched there: a folder is either in reach, on its volume claim, or stays behind."""
    staying = world.prerequisites.staying_folders
    has_a_claim_there = any(each.claim and each.target == "/job" for each in booking.job.launch.mounts)
    if has_a_claim_there or (staying is not None and record.serial not in staying):
        return NO_MOVE
    _keep_ranks_at_their_folders(booking, folder_on)
    in_reach = (staying or {}).get(record.serial, ())
    for old, replica in zip(folder_on, booking.replicas, strict=False):
        if (new := replica.node.name) != old and new not in in_reach:
            if staying is None:
                return FolderPlan(left=f"it stays on {old}, as the Cluster has no `kubernetes.folderClaims`")
            cause = f"{new} can't reach its volume" if in_reach else f"only {old} can reach it"
            return FolderPlan(left=cause)
    return NO_MOVE


def _keep_ranks_at_their_folders(booking: Booking, folder_on: Sequence[str]) -> None:
    """Replicas are alike. So a node that the gang stays on keeps its ranks, and no two nodes swap their folders."""
    rest, kept = list(booking.replicas), {}
    for rank, name in enumerate(folder_on[: len(rest)]):
        if (at := next((at for at, each in enumerate(rest) if each.node.name == name), None)) is not None:
            kept[rank] = rest.pop(at)
    booking.reorder([kept.get(rank) or rest.pop(0) for rank in range(len(booking.replicas))])


def _why_left(world: World, job: Job, record: JobRecord, old: str, new: str) -> str:
    if cause := world.checkpoints.why_cant_send(old):
        return cause
    if record.folder_stays:
        return f"{record.folder_stays}, so it stays on {old}"
    if world.reports[new].has_old_agent:
        return f"the agent of {new} is too old to fetch it from {old}"
    if job.launch.has_outside_storage and world.reports[old].silent_since is not None:  # any other job waits
        return f"{old} is silent, and the job has other storage"
    return ""


def note_folder(world: World, job_id: str, statuses: Sequence[ReplicaStatus | None]) -> None:
    """Records what the replicas say of their working folders."""
    record = world.records.jobs[job_id]
    assert record.attempt
    if sources := record.attempt.folder_from:
        moving = [status for status, source in zip(statuses, sources, strict=True) if source]
        if all(map(_has_arrived, moving)):
            missing = next((each.message for each in moving if each and each.starting and each.message), "")
            world.emit(e.FolderMoved(job_id, tuple(dict.fromkeys(filter(None, sources))), missing))
    said = [each.folder_stays for each in statuses if each and each.folder_stays is not None]
    cause = next(filter(None, said), "")
    if cause != record.folder_stays and (cause or len(said) == len(statuses)):
        world.emit(e.FolderMeasured(job_id, cause))


def is_move_stuck(world: World, job_id: str, statuses: Sequence[ReplicaStatus | None]) -> bool:
    attempt = world.records.jobs[job_id].attempt
    return attempt is not None and any(
        (status and status.folder_stays) or world.checkpoints.why_cant_send(source)
        for status, source in zip(statuses, attempt.folder_from, strict=False)
        if source and not _has_arrived(status)
    )


def predict_arrival(world: World, job_id: str, attempt: JobAttempt) -> None:
    for rank, source in enumerate(attempt.folder_from):
        node = attempt.placements[rank].node
        reports = [world.reports.get(source), world.reports.get(node)]
        if all(each and each.working_folders == "move" and each.silent_since is None for each in reports):
            status = world.replica(node, attempt.serial, rank)
            if status is None or (status.starting and not status.folder_stays):
                arrived = ReplicaStatus(attempt.serial, rank, "running", folder_arrived=True)
                world.report_replica(job_id, node, arrived)


def _has_arrived(status: ReplicaStatus | None) -> bool:
    """After a restore, the records may be older than the start of its command."""
    return status is not None and (
        status.folder_arrived
        or status.exit_code is not None
        or (status.state == "running" and not status.starting)
    )
