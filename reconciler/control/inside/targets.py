"""From a job's name to the node and the attempt that a stream goes to, and whether the caller may go there."""

from collections.abc import Callable
from typing import NamedTuple

from reconciler.backends.attempt_logs import check_rank
from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.model.desired import DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import SessionOpened
from reconciler.model.jobs import project_of
from reconciler.model.names import first_few
from reconciler.model.node_reports import ReplicaStatus
from reconciler.model.observed import Observed
from reconciler.model.records import JobRecord
from reconciler.model.wanted_jobs import wanted_job
from reconciler.planning.apply_event import folder_nodes
from reconciler.wire.streams import (
    Connect,
    Exec,
    NothingThere,
    NotRunningYet,
    Operation,
    ReadFolder,
    StreamRequest,
)


class StreamTarget(NamedTuple):
    request: StreamRequest
    check_access: Callable[[DesiredState], None]  # to repeat for as long as the stream is open
    event: SessionOpened | None  # to record before it is opened


def find_target(view: ClusterView, name: str, rank: int, operation: Operation) -> StreamTarget:
    job_id, observed, caller = view.job_id(name, may_be_gone=True), view.observed, view.caller
    job = wanted_job(view.desired, observed.records, job_id)

    def check_access(desired: DesiredState) -> None:
        if isinstance(operation, ReadFolder):
            caller.require_member(desired, project_of(job_id))
        else:
            caller.require_control(desired, job_id, job)

    check_access(view.desired)
    record = observed.records.jobs.get(job_id) or (None if job else _last_removed(observed, job_id))
    if record is None:
        view.job_id(job_id)  # the id may be mistyped
    if isinstance(operation, ReadFolder):
        return StreamTarget(_folder_request(observed, job_id, record, rank, operation), check_access, None)
    request = _replica_request(observed, job_id, record, rank, operation)
    port = operation.name if isinstance(operation, Connect) else ""
    return StreamTarget(request, check_access, SessionOpened(job_id, caller.name, rank, port))


def _last_removed(observed: Observed, job_id: str) -> JobRecord | None:
    removed = [each for each in observed.records.removed_jobs.values() if each.job == job_id]
    return max(removed, key=lambda each: each.at).record if removed else None


def _status(observed: Observed, node: str, serial: int, rank: int) -> ReplicaStatus | None:
    replicas = observed.nodes[node].replicas if node in observed.nodes else ()
    return next((each for each in replicas if (each.serial, each.rank) == (serial, rank)), None)


def _folder_request(
    observed: Observed, job_id: str, record: JobRecord | None, rank: int, operation: ReadFolder
) -> StreamRequest:
    """Until a new attempt has begun, its folder may still be on its way from the node of the last one."""
    nodes = folder_nodes(record) if record else ()
    attempt = record.attempt if record else None
    if attempt and 0 <= rank < len(attempt.placements):
        status = _status(observed, attempt.placements[rank].node, attempt.serial, rank)
        has_begun = status and status.state != "refused" and not (status.starting or attempt.folder_from)
        if rank >= len(nodes) or has_begun:
            nodes = tuple(each.node for each in attempt.placements)
    elif attempt and not nodes:
        nodes = tuple(each.node for each in attempt.placements)
    if record is None or not nodes:
        raise NothingThere(f"{job_id} has no files, since it has not started", _explain(job_id))
    check_rank(job_id, record.attempts, rank, len(nodes))
    return StreamRequest(
        nodes[rank], job_id, record.serial, attempt.serial if attempt else 0, rank, operation
    )


def _replica_request(
    observed: Observed, job_id: str, record: JobRecord | None, rank: int, operation: Exec | Connect
) -> StreamRequest:
    if isinstance(operation, Exec) and not operation.command:
        raise ReconcilerError("there is no command to run")
    ended = ReconcilerError(f"{job_id} has ended", "`reconciler cp` still reads its folder.")
    if record and record.outcome and record.attempt is None:
        raise ended
    if record is None or record.attempt is None:
        raise NotRunningYet(f"{job_id} isn't running", _explain(job_id))
    attempt = record.attempt
    check_rank(job_id, record.attempts, rank, len(attempt.placements))
    node = attempt.placements[rank].node
    status = _status(observed, node, attempt.serial, rank)
    if status is None or status.starting or status.state == "refused":
        raise NotRunningYet(f"{job_id} is still starting on {node}", "Try again in a moment.")
    if status.state != "running":
        raise ended
    if isinstance(operation, Connect):
        port = status.ports.get(operation.name)
        if port is None or operation.port not in (0, port):
            hint = f"Its ports: {first_few(list(status.ports))}." if status.ports else "It has no `ports`."
            raise NothingThere(f"{job_id} has no such port", hint)
        operation = Connect(operation.name, port)
    return StreamRequest(node, job_id, record.serial, attempt.serial, rank, operation)


def _explain(job_id: str) -> str:
    return f"`reconciler explain {job_id}` says why."
