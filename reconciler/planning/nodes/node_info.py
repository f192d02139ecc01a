"""A node as the scheduler should see it: what it offers, and whether it takes jobs.

A node whose drain and reset nothing holds up is shown as it will be afterwards, so that no job is displaced for want
of a node that is about to come back.
"""

from operator import attrgetter

from msgspec.structs import replace

from reconciler.model.node_reports import ForeignProcess, NodeReport
from reconciler.model.policy import Rollout
from reconciler.model.records import NodeRecord
from reconciler.model.taints import Taint, merge_taints
from reconciler.planning.nodes.goals import Goal
from reconciler.scheduling.nodes import NodeInfo, Service

_fault, _mig_mode = attrgetter("fault"), attrgetter("mig")


def rollout_of(record: NodeRecord, goal: Goal) -> Rollout:
    return goal.pool.rollout if goal.pool else record.rollout


def foreign_processes(report: NodeReport, rollout: Rollout) -> list[ForeignProcess]:
    """Those that take a GPU and hold a drain."""
    return [process for process in report.foreign if not rollout.ignores(process.name)]


def unusable_gpus(
    report: NodeReport, record: NodeRecord, goal: Goal, *, lasting_only: bool = False
) -> dict[int, str]:
    """Each GPU that takes no new jobs, with the cause. `lasting_only` leaves out those that are only in use."""
    disabled, gpus = goal.settings.disabled_gpus, report.hardware.gpus
    has_stray_mig = "on" in map(_mig_mode, gpus) and not _mig_is_ours(record, goal)
    if not (report.foreign or report.guests or disabled or has_stray_mig or any(map(_fault, gpus))):
        return {}
    causes = {
        process.gpu: f"used by {process.name}{f' (pid {process.pid})' if process.pid else ''}, which isn't ours"
        for process in foreign_processes(report, rollout_of(record, goal))
    }
    for guest in report.guests:
        causes |= dict.fromkeys(guest.gpus, f"used by {guest.name}, which isn't ours")
    if lasting_only:
        causes.clear()
    for index, gpu in enumerate(gpus):
        if index in disabled or gpu.uuid in disabled:
            causes[index] = "disabled in the repo"
        elif gpu.fault:
            causes[index] = f"faulty ({gpu.fault})"
        elif has_stray_mig and gpu.mig == "on":
            cure = f"run `nvidia-smi -i {gpu.uuid} -mig 0` on the node, or move it to a mig pool"
            causes[index] = f"in MIG mode, which we didn't turn on ({cure})"
    return causes


def _mig_is_ours(record: NodeRecord, goal: Goal) -> bool:
    """Whether a policy of ours has turned MIG on, or is about to take it over."""
    policies = [record.policy, *(record.dirty or ()), *([goal.policy] if record.cordoned else [])]
    return any(policy.schedule == "mig" for policy in policies)


def drifted_labels(report: NodeReport, record: NodeRecord) -> dict[str, str | None]:
    """The labels of ours that somebody has edited on the node, as they are found."""
    if report.serial < record.serial or report.carried_labels == record.labels:
        return {}
    found = report.carried_labels
    return {key: found.get(key) for key, value in record.labels.items() if found.get(key) != value}


def node_info(report: NodeReport, record: NodeRecord | None, goal: Goal, *, emptying: bool) -> NodeInfo:
    """`emptying`: every job on it has been told to stop, and can be expected to."""
    if record is None:
        return NodeInfo(report.hardware)
    service = _service(report, record, goal, emptying)
    unusable = frozenset(unusable_gpus(report, record, goal))
    taken = report.reserved_cpu, report.reserved_memory
    for guest in report.guests:
        taken = taken[0] + guest.cpu, taken[1] + guest.memory
    if service == "arriving":
        return replace(goal_info(report, goal), unusable=unusable, service=service, taken=taken)
    labels, taints = report.own_labels() | record.labels, all_taints(report, record.taints)
    return NodeInfo(
        report.hardware,
        record.policy,
        record.group,
        labels,
        taints,
        unusable,
        service,
        taken,
        report.max_replicas,
    )


def all_taints(report: NodeReport, ours: tuple[Taint, ...]) -> tuple[Taint, ...]:
    return merge_taints(report.taints, ours) if report.taints else ours


def goal_info(report: NodeReport, goal: Goal) -> NodeInfo:
    """The node once it is as the repo wants it."""
    group = goal.pool.quota_group if goal.pool else None
    labels, taints = report.own_labels() | goal.labels, all_taints(report, goal.taints)
    return NodeInfo(report.hardware, goal.policy, group, labels, taints, max_replicas=report.max_replicas)


def _service(report: NodeReport, record: NodeRecord, goal: Goal, emptying: bool) -> Service:
    if not report.ready or report.low_disk or report.retired or record.lost or not goal.is_active:
        return "closed"
    if record.closed_by_checks:
        return "closed"
    if record.cordoned:
        under_way = record.phase in ("draining", "drained", "resetting")
        held_up = not emptying or report.guests or foreign_processes(report, rollout_of(record, goal))
        return "arriving" if goal.pool and under_way and not held_up else "closed"
    is_being_restored = record.drifted and report.serial < record.serial
    if not record.pool:
        return "closed"
    if is_being_restored or drifted_labels(report, record):  # back in a moment: displace no job for it
        return "arriving" if goal.pool and not goal.needs_transition(record) else "closed"
    if goal.needs_transition(record):
        return "closed" if not goal.pool else "open" if goal.window_opens else "waiting"
    return "open"
