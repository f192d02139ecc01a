"""Corrects a node's report where it and the records disagree, after a restore from backup or a wiped node.

The planner takes a replica that is in the records and in no report for one that has yet to start. That is wrong
if the node has lost its files, or if the replica ended after the backup. Such replicas are reported as vanished.
"""

from collections.abc import Collection

from msgspec.structs import replace

from reconciler.backends.fleet import Fleet
from reconciler.model.names import first_few, natural_key
from reconciler.model.node_reports import NodeReport, ReplicaStatus

_RESTORED = "it ended after the backup that the state was restored from"
_WIPED = "its node has no record of it any more"
_OLD_AGENT = "its node's agent is too old to fill its working folder; upgrade the agent"


def corrected_report(fleet: Fleet, node: str, report: NodeReport, earlier: NodeReport | None) -> NodeReport:
    """The report with vanished replicas added, and without the ended ones that the records don't place there."""
    found = {(each.serial, each.rank): each for each in report.replicas}
    before = {(each.serial, each.rank): each for each in earlier.replicas} if earlier else {}
    kept = {key: each for key, each in found.items() if each.state == "running"}
    unfit = fleet.needs_a_fill(node) if report.has_old_agent else ()  # it was downgraded after the start
    for attempt, rank in fleet.replicas_on(node):
        key, is_restored = (attempt.serial, rank), attempt.serial < fleet.header.floor
        status = found.get(key)
        if status is None and attempt.serial in unfit:
            status = ReplicaStatus(*key, "refused", message=_OLD_AGENT)
        elif status is None and key in before:
            status = before[key] if before[key].state != "running" else _vanished(key, _WIPED)
        stopped_since = status and status.interrupted and not (status.timed_out or attempt.stop)
        if is_restored and (status is None or status.starting or stopped_since):
            status = _vanished(key, _RESTORED)
        if status:
            kept[key] = status
    return replace(report, replicas=tuple(kept[key] for key in sorted(kept)))


def has_old_copies(fleet: Fleet, node: str, report: NodeReport) -> bool:
    """Whether the node runs a replica that the records don't place there."""
    ours = {(attempt.serial, rank) for attempt, rank in fleet.replicas_on(node)}
    return any(each.state == "running" and (each.serial, each.rank) not in ours for each in report.replicas)


def recovery_notice(nodes: Collection[str]) -> str:
    if not nodes:
        return ""
    names = first_few(sorted(nodes, key=natural_key))
    return f"the state was restored from a backup, and jobs that began after it may still run on {names}"


def _vanished(key: tuple[int, int], message: str) -> ReplicaStatus:
    return ReplicaStatus(*key, "vanished", message=message)
