"""Reads a replica's status from its Pod: whether it has ended and how, or what keeps it from starting."""

from msgspec.structs import replace

from reconciler.agent.supervisor.logs import cause_in
from reconciler.agent.supervisor.source import is_commit
from reconciler.backends.kubernetes.annotations import PodAnnotation, pod_annotation
from reconciler.backends.kubernetes.names import (
    CHECKOUT,
    CONTAINER,
    FIND_USER,
    INIT_CONTAINERS,
    NO_SUCH_PATH,
    PREPARE,
    UNPACK,
)
from reconciler.backends.kubernetes.objects import ContainerState, Pod, Reason, Terminated, seconds
from reconciler.model.node_reports import ReplicaStatus

MASTER_PORT = 29500
STUCK_SECONDS = 120.0  # for a Pod that can't be scheduled, or whose image or secret isn't there
START_SECONDS = 1800.0  # for one that is only slow, as when it pulls a large image

_CLEAN_UP_SECONDS = 60.0  # the longest that a kubelet takes to confirm a deletion
_HARMLESS_WAITS = ("", "ContainerCreating", "PodInitializing")
_PULL_FAILED = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable")
_CANNOT_RUN = ("StartError", "ContainerCannotRun")
_NO_EXIT_STATUS = ("ContainerStatusUnknown", "Unknown")
_NODE_WENT_DOWN = ("Evicted", "Terminated", "NodeShutdown", "Shutdown", "NodeLost", "Preempting")


def container(pod: Pod, name: str = CONTAINER) -> ContainerState:
    """By name, since an admission webhook may have added others."""
    statuses = (*pod.status.container_statuses, *pod.status.init_container_statuses)
    return next((each.state for each in statuses if each.name == name), None) or ContainerState()


def has_ended(pod: Pod) -> bool:
    """A deleted Pod's grace period is zero once its kubelet has stopped it, or if it never had a kubelet."""
    return pod.status.phase in ("Succeeded", "Failed") or pod.metadata.deletion_grace_period_seconds == 0


def exit_of(pod: Pod) -> Terminated | None:
    if end := container(pod).terminated:
        return None if end.reason in _NO_EXIT_STATUS else end
    return Terminated() if pod.status.phase == "Succeeded" else None


def is_starting(pod: Pod) -> bool:
    return pod.status.phase == "Pending" and not has_ended(pod)


def began_at(pod: Pod) -> float | None:
    """When its command began, by its node's clock."""
    state = container(pod).running or container(pod).terminated
    return seconds(state.started_at) if state else None


def _never_began(pod: Pod) -> bool:
    """For a Pod that has ended. A kubelet reports a container that it never created as one that it can't find."""
    state = container(pod)
    return bool(state.waiting or (state.terminated and not exit_of(pod) and not began_at(pod)))


def start_obstacle(pod: Pod) -> str:
    """What is known to keep it from starting."""
    if not pod.spec.node_name:
        found = (each.message for each in pod.status.conditions if each.type == "PodScheduled")
        return f"Kubernetes hasn't scheduled its Pod: {next(found, '') or 'no scheduler has answered'}"
    waiting = _waiting(pod)
    return f"{waiting.reason}: {waiting.message}".removesuffix(": ") if waiting else ""


def _waiting(pod: Pod) -> Reason | None:
    reasons = (container(pod, name).waiting for name in (*INIT_CONTAINERS, CONTAINER))
    return next((each for each in reasons if each and each.reason not in _HARMLESS_WAITS), None)


def is_stuck(pod: Pod) -> bool:
    """One that the scheduler hasn't got to yet is only slow: thousands may have been created at once."""
    return bool(start_obstacle(pod) and (pod.spec.node_name or pod.status.conditions))


def _obstacle_kind(pod: Pod) -> str:
    if not is_stuck(pod):
        return ""
    if not (waiting := _waiting(pod)):
        return "scheduling"
    return "pull" if waiting.reason in _PULL_FAILED else waiting.reason


def noted_obstacle(pod: Pod, now: float) -> PodAnnotation | None:
    """Its new annotation, if an obstacle has come or gone. Kubernetes doesn't say since when a container waits."""
    annotation, kind = pod_annotation(pod), _obstacle_kind(pod)
    if kind == annotation.obstacle:
        return None
    return replace(annotation, obstacle=kind, obstacle_since=now if kind else 0.0)


def start_deadline(pod: Pod) -> float:
    """An obstacle's time counts from when it came.

    A Pod goes on showing a failed pull during the kubelet's next try, so that gets as long again as the first took.
    """
    created, noted = seconds(pod.metadata.creation_timestamp) or 0, pod_annotation(pod)
    if not noted.obstacle or noted.obstacle != _obstacle_kind(pod):
        return created + START_SECONDS
    next_try = max(noted.obstacle_since - created, 0) if noted.obstacle == "pull" else 0
    return min(noted.obstacle_since + next_try + STUCK_SECONDS, created + START_SECONDS)


def why_not_started(pod: Pod) -> str:
    return start_obstacle(pod) or f"its Pod didn't start within {START_SECONDS / 60:g} minutes"


def cannot_run(pod: Pod) -> str:
    end = exit_of(pod)
    if end and end.reason in _CANNOT_RUN:
        return f"can't run {pod_annotation(pod).program!r}: {end.message}"
    return ""


def lacks_shell(pod: Pod) -> bool:
    """Whether its image can't run the scripts that prepare its volumes."""
    ends = (container(pod, name).terminated for name in (FIND_USER, UNPACK, PREPARE))
    return any(end and (end.exit_code == 127 or _lacks_program(end)) for end in ends)


def _lacks_program(end: Terminated) -> bool:
    return end.reason in _CANNOT_RUN and "/bin/sh" in end.message


def failed_init_container(pod: Pod) -> str:
    """Why one of them failed; empty where none has."""
    return _failed_preparation(pod) or failed_checkout(pod)


def _failed_preparation(pod: Pod) -> str:
    if lacks_shell(pod) and not pod_annotation(pod).borrowed_image:
        return "its image has no shell to prepare its folders with, so the next try borrows the hooks' image"
    for name in (FIND_USER, UNPACK, PREPARE):
        if (end := container(pod, name).terminated) and end.exit_code and end.reason not in _NO_EXIT_STATUS:
            said = end.message.strip().rpartition("\n")[2] or f"exit status {end.exit_code}"
            return said if said.endswith(NO_SUCH_PATH) else f"can't prepare its folders: {said}"
    return ""


def failed_checkout(pod: Pod) -> str:
    end = container(pod, CHECKOUT).terminated
    return f"can't check out its source: {cause_in(end.message)}" if end and end.exit_code else ""


def disruption(pod: Pod) -> str:
    """Why the cluster ended it, if it did."""
    for each in pod.status.conditions:
        if each.type == "DisruptionTarget" and each.status == "True":
            return each.message or each.reason
    return (pod.status.message or pod.status.reason) if pod.status.reason in _NODE_WENT_DOWN else ""


def status_of(pod: Pod, *, deleted_live: bool) -> ReplicaStatus:
    """`deleted_live`: it is known to have been deleted while it ran."""
    status, checkout = _status(pod, deleted_live), container(pod, CHECKOUT).terminated
    said = checkout.message.strip() if checkout and checkout.exit_code == 0 else ""
    return replace(status, commit=said) if said and is_commit(said) else status


def _status(pod: Pod, deleted_live: bool) -> ReplicaStatus:
    annotation = pod_annotation(pod)
    key, port = (annotation.serial, annotation.rank), 0 if annotation.rank else MASTER_PORT
    if not has_ended(pod):
        began = seconds(pod.status.start_time) or seconds(pod.metadata.creation_timestamp) or 0
        limit = pod.spec.active_deadline_seconds
        return ReplicaStatus(
            *key,
            "running",
            message=start_obstacle(pod) if is_starting(pod) else "",
            master_port=port,
            ports=annotation.ports,
            address=pod.status.pod_ip if annotation.ports else "",
            fixed_deadline=began + limit if limit and not annotation.stop else None,
            starting=is_starting(pod),
            began_at=began_at(pod),
        )
    if annotation.stop == "refused":
        return ReplicaStatus(*key, "refused", message=annotation.cause)
    end = exit_of(pod)
    code, at = (end.exit_code, seconds(end.finished_at)) if end else (None, None)
    timed_out = annotation.stop == "timeout" if annotation.stop else pod.status.reason == "DeadlineExceeded"
    if timed_out and _never_began(pod):
        return ReplicaStatus(*key, "refused", message="its Pod didn't start in time")
    if annotation.stop or timed_out:
        return ReplicaStatus(*key, "exited", code, True, timed_out, at, master_port=port)
    if cause := _ended_by_others(pod, end, deleted_live):
        return ReplicaStatus(*key, "vanished", ended_at=at, message=cause)
    if cause := failed_init_container(pod):
        return ReplicaStatus(*key, "refused", message=cause)
    if end is None:
        if container(pod).terminated:
            return ReplicaStatus(*key, "vanished", message="its container left no exit status")
        if pod.status.reason:  # the kubelet didn't admit it
            return ReplicaStatus(*key, "refused", message=pod.status.message or pod.status.reason)
        return ReplicaStatus(*key, "exited", 1, message=pod.status.message or "its Pod failed")
    message = cannot_run(pod) or ("it ran out of memory" if end.reason == "OOMKilled" else "")
    if end.reason in _CANNOT_RUN:
        code = 127 if "not found" in end.message or "no such file" in end.message.lower() else 126
    return ReplicaStatus(*key, "exited", code, ended_at=at, message=message, master_port=port)


def _ended_by_others(pod: Pod, end: Terminated | None, deleted_live: bool) -> str:
    """A job that saves its work and exits 0 on somebody else's signal has not succeeded."""
    if cause := disruption(pod):
        return f"its Pod was evicted: {cause}"
    about = pod.metadata
    if about.deletion_timestamp is None:
        return ""
    # A Pod that has finished is deleted with no grace.
    if deleted_live or end is None or about.deletion_grace_period_seconds or end.exit_code in (137, 143):
        return "its Pod was deleted"
    if end.finished_at is None:
        return ""
    # Once it has stopped a Pod, the kubelet deletes it again with no grace, which moves the time of deletion there.
    # What is left to show is that it saw the deletion: it never looks again at a Pod that had finished.
    gap = (about.deletion_timestamp - end.finished_at).total_seconds()
    was_seen = 0 < about.generation == pod.status.observed_generation and gap < _CLEAN_UP_SECONDS
    return "its Pod was deleted" if gap < 0 or was_seen else ""
