"""The event log in words. It quotes no command, so that it can be shown to anyone."""

from collections.abc import Iterable, Iterator

from reconciler.model import events as e
from reconciler.model.names import first_few
from reconciler.model.quantities import format_duration
from reconciler.model.records import StopReason, where
from reconciler.model.views import EventView
from reconciler.reports.idle_notes import describe_idleness

RUNS_AGAIN = "; it will run again"
STOPPED_FOR: dict[StopReason, str] = {
    "removed": "it was removed from the repo",
    "changed": "it was edited",
    "suspended": "it was suspended",
    "timeout": "it timed out",
    "drain": "its node is drained",
    "taint": "its node has a new taint",
    "lost": "its node is lost",
    "reclaim": "it was displaced",
    "priority": "it was displaced",
    "failed": "a replica failed",
    "cancelled": "it was cancelled",
    "folder": "its working folder can't be moved there",
    "idle": "its GPUs were idle",
}
_NO_LONGER_IDLE = {
    "busy": "its GPUs are in use",
    "unknown": "the use of its GPUs isn't known",
    "timeout": "its project's idleTimeout has changed",
}


def event_views(log: Iterable[e.LoggedEvent]) -> Iterator[EventView]:
    """Events that matter only to the planner are left out."""
    causes: dict[str, str] = {}  # by job, why it was told to stop
    for entry in log:
        event = entry.event
        if isinstance(event, e.StopOrdered):
            causes[event.job] = stop_cause(event)
        cause = causes.pop(event.job, "") if isinstance(event, e.Ended) else ""
        if described := _describe(event, cause):
            job = event.job if isinstance(event, e.JobEvent) else None
            node = event.node if isinstance(event, e.NodeEvent) else None
            yield EventView(entry.serial, entry.at, described[0], job, node, described[1])


def has_every_cause(log: Iterable[e.LoggedEvent], since: int) -> bool:
    """Whether the log has the order to stop of each attempt that stopped at this serial or later."""
    ordered = set()
    for entry in log:
        if isinstance(event := entry.event, e.StopOrdered):
            ordered.add(event.job)
        elif (
            isinstance(event, e.Ended)
            and event.how == "stopped"
            and entry.serial >= since
            and event.job not in ordered
        ):
            return False
    return True


def stop_cause(event: e.StopOrdered) -> str:
    if event.reason == "idle":
        return f"displaced by {event.claimant}, as its GPUs were idle"
    return f"displaced by {event.claimant}" if event.claimant else STOPPED_FOR[event.reason]


def _describe(event: e.Event, stopped_for: str) -> tuple[str, str] | None:
    """Its type and its message."""
    match event:
        case e.RepoChanged():
            return "revision", f"a new revision is in force (content {event.content_hash[:8]})"
        case e.ClockStepped():
            way = "forward" if event.seconds > 0 else "back"
            return (
                "clock",
                f"the server's clock was set {way} by {format_duration(round(abs(event.seconds)))}",
            )
        case e.Restored():
            had = {None: "queued", "cancelled": "still cancelled"}.get(event.outcome)
            return "restore", f"back in the repo, and {had or f'has already {event.outcome}'}"
        case e.EditUndone():
            return "restore", "its edit was undone before it ran, so it has finished"
        case e.Submitted():
            return "submit", "queued"
        case e.Forgotten():
            return "forget", "no longer listed" if event.expired else "removed from the repo"
        case e.Received():
            return "run", f"submitted by {event.owner}"
        case e.Cancelled():
            return "cancel", f"cancelled by {event.by}"
        case e.Retried():
            return "retry", f"queued again by {event.by}"
        case e.ReservationsChanged():
            news = [f"the reservation {each} is in force" for each in event.began]
            return "reservation", "; ".join(
                news + [f"the reservation {each} has ended" for each in event.ended]
            )
        case e.Scheduled() if event.next_run is not None:
            return "schedule", f"its next run is due {event.when}"
        case e.RunDue():
            return "due", "queued for a new run"
        case e.ParentsChecked() if event.unmet:
            return "after", f"waits for {first_few(event.unmet)}"
        case e.ParentsChecked() if event.met:
            return "after", f"no longer waits for {first_few(event.met)}"
        case e.Claimed():
            return "claim", f"promised room on {where(event.placements)}"
        case e.ClaimDropped():
            return "unclaim", "the room promised to it was taken back"
        case e.Held():
            return "hold", f"room is held for it on {first_few(list(dict.fromkeys(event.nodes)))}"
        case e.Started():
            without = event.folder_left and f", without its working folder: {event.folder_left}"
            return "start", f"attempt {event.attempt} started on {where(event.placements)}{without}"
        case e.FolderMoved():
            return "move", event.missing or f"its working folder has moved from {first_few(event.sources)}"
        case e.FolderMeasured() if event.stays:
            return "folder", f"its working folder can't follow it to another node: {event.stays}"
        case e.FolderMeasured():
            return "folder", "its working folder can follow it again"
        case e.StopOrdered(reason="folder"):
            return "stop", "told to stop: its working folder can't be moved there"
        case e.MarkedIdle():
            return "idle", describe_idleness(event.seconds)
        case e.IdleMarkLifted():
            return "unidle", f"no longer counts as idle: {_NO_LONGER_IDLE[event.cause]}"
        case e.StopOrdered(reason="idle"):
            return "stop", f"told to stop for {event.claimant}, as its GPUs were idle"
        case e.Pinned():
            return "pin", f"its source is pinned to commit {event.commit}"
        case e.StopOrdered():
            claimant = f", for {event.claimant}" if event.claimant else ""
            return "stop", f"told to stop: {event.reason}{claimant}"
        case e.Stranded():
            return (
                "strand",
                f"queued, as its node {event.node} is lost; its attempt is kept until it is replaced",
            )
        case e.Adopted():
            return "adopt", "its node is back, and its attempt is adopted"
        case e.Ended():
            return event.how, describe_ending(event, stopped_for)
        case e.SessionOpened():
            replica = f" of replica {event.rank}" if event.rank else ""
            if event.port:
                return "port-forward", f"{event.by} connected to the port {event.port}{replica}"
            return "exec", f"{event.by} opened a shell or ran a command{replica.replace(' of ', ' in ')}"
        case e.Cordoned():
            return "cordon", f"cordoned: {event.cause}"
        case e.Drained():
            return "drain", "drained"
        case e.EvictionOrdered():
            cause = "the drain" if event.reason == "drain" else "a NoExecute taint"
            return "evict", f"the Pod {event.pod}, which isn't ours, is evicted for {cause}"
        case e.EvictionsCancelled():
            return "unevict", "the drain is held up, so the Pods that haven't left may stay"
        case e.ResetOrdered(order=order):
            return "reset", f"reset from {order.undo[-1].policy.schedule} to {order.target.schedule}"
        case e.ResetEnded() if event.status.state == "failed":
            return "failed", f"the reset failed: {event.status.message}"
        case e.Relabelled():
            place = f"in the pool {event.pool}" if event.pool else "in no pool"
            return "relabel", "a drifted label was put back" if event.drifted else f"relabelled, {place}"
        case e.Uncordoned():
            return "uncordon", "uncordoned"
        case e.OperatorCordoned():
            return "cordon", "cordoned by an administrator"
        case e.OperatorUncordoned():
            return "uncordon", "an administrator's cordon was lifted"
        case e.FaultsCleared():
            return "clear", f"an administrator cleared the fault of {', '.join(event.gpus)}"
        case e.CheckFailed():
            return "failed", f"the health check {event.result.name} {event.result.failure}"
        case e.CheckCleared():
            return (
                "check",
                f"the health check {event.check} {'passes again' if event.passed else 'is no longer run'}",
            )
        case e.ClosedByChecks():
            return "close", "closed to new jobs, as a health check fails"
        case e.Reopened(still_failing=True):
            return (
                "reopen",
                "no longer closed, though a health check fails: its pool's maxUnavailable is used up",
            )
        case e.Reopened():
            return "reopen", "no longer closed by a health check"
        case e.NodeForgotten():
            return "forget", "forgotten by an administrator"
        case e.CutOff():
            silent = f"{event.silent} of {event.of} nodes fell silent together"
            return "cutoff", f"{silent}: the server's own network is suspected, so it waits longer"
        case e.Lost():
            return "lost", f"lost, after {format_duration(round(event.silence))} of silence"
        case e.Returned():
            return "return", "back, with no old copy of a job left"
        case e.Released():
            return "release", "no longer managed"
    return None


def describe_attempt(log: Iterable[e.Event], attempt: int) -> str:
    """How it ended, with the cause of a stop. `log` has one job's events. Empty if they don't say."""
    described = cause = ""
    for event in log:
        match event:
            case e.Started():
                described, cause = "" if event.attempt == attempt else described, ""
            case e.StopOrdered():
                cause = stop_cause(event)
            case e.Cancelled():
                cause = f"cancelled by {event.by}"
            case e.Ended() if event.attempt == attempt:
                described = (
                    f"attempt {attempt} stopped: {cause}"
                    if event.how == "stopped"
                    else describe_ending(event)
                )
    return described


def describe_ending(event: e.Ended, stopped_for: str = "") -> str:
    how = {"refused": "could not start", "vanished": "was lost"}.get(event.how, event.how)
    code = f" with exit code {event.exit_code}" if event.how == "failed" and event.exit_code else ""
    cause = f" ({event.message})" if event.message else ""
    replica = "" if event.failed_rank is None else f" in replica {event.failed_rank} on {event.failed_on}"
    if event.how == "stopped" and stopped_for:
        cause += f": {stopped_for}"
    then = RUNS_AGAIN if event.then == "retry" else ""
    return f"attempt {event.attempt} {how}{code}{replica}{cause}{then}"
