"""Empties a cordoned node.

A drain waits for GPU processes that aren't ours and for Pods that nothing would recreate, and until `drainTimeout` for
jobs that aren't preemptible. While it waits for any of those, or for approval, it evicts no Pod and stops no job: that
would lose their work and bring the reset no closer. Other people's Pods then go first, as a disruption budget may yet
refuse, and our jobs last. A node that leaves its pool with nothing to undo is emptied of our jobs alone.
"""

from msgspec.structs import replace

from reconciler.model.names import counted, first_few
from reconciler.model.node_reports import NodeReport
from reconciler.model.plan import Blocked
from reconciler.model.quantities import format_duration
from reconciler.model.records import NodeRecord
from reconciler.planning import queries
from reconciler.planning.jobs.stops import stop
from reconciler.planning.nodes.evictions import bare_pods, cancel_evictions, evict, not_yet_evicted
from reconciler.planning.nodes.node_info import foreign_processes, rollout_of
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World

MOST_EVICTIONS = 250  # in one drain: over twice the Pods that a kubelet takes by default


def to_be_drained(world: World, name: str, record: NodeRecord) -> NodeReport:
    """The node's report, less the work of others where that may stay."""
    report = world.reports[name]
    return replace(report, foreign=(), guests=()) if world.goals[name].is_only_released(record) else report


def is_empty(world: World, name: str, record: NodeRecord) -> bool:
    """Takes a report from after the cordon: an older one may miss a replica that was just starting."""
    report = to_be_drained(world, name, record)
    return (
        report.ready
        and report.serial >= record.serial
        and not world.attempts_on.get(name)
        and not report.guests
        and all(replica.state != "running" for replica in world.replicas[name].values())
        and not foreign_processes(report, rollout_of(record, world.goals[name]))
    )


def would_wait(world: World, name: str, record: NodeRecord) -> bool:
    """Whether a drain which began now would be held up."""
    return _holder(world, name, record, timed_out=False) is not None


def unapproved(world: World, name: str, record: NodeRecord, options: StepOptions) -> str:
    """What the drain has yet to do and may not, in words."""
    if options.approval is None or name in options.approval.unattended:
        return ""
    jobs = [each.id for each in queries.running_on(world, name) if not options.may_stop(each.id)]
    guests = not_yet_evicted(to_be_drained(world, name, record), record)
    pods = [each.name for each in guests if not options.may_evict(each)]
    return f"stopping {first_few(jobs)}" if jobs else f"evicting {first_few(pods)}" if pods else ""


def continue_drain(world: World, name: str, record: NodeRecord, options: StepOptions) -> Blocked:
    """Evicts the node's Pods and stops its jobs if their time has come, and says what the drain waits for."""
    report = to_be_drained(world, name, record)
    deadline = record.since + rollout_of(record, world.goals[name]).drain_timeout
    timed_out = world.now >= deadline
    if not report.ready:
        return Blocked(name, "draining: the node is not ready")
    if held := _holder(world, name, record, timed_out=timed_out):
        cancel_evictions(world, name)
        cause, then = held
    elif more := unapproved(world, name, record, options):
        cancel_evictions(world, name)
        return Blocked(name, f"draining: {more} has not been approved")
    elif report.guests:
        cause, then = _evict_guests(world, name, record)
    else:
        for job in world.running_on(name):
            stop(world, job.id, "drain")
        left = len(world.attempts_on.get(name, ()))
        awaited = f"{counted(left, 'job')} to exit" if left else "the node's report"
        return Blocked(name, f"draining: waits for {awaited}")
    if timed_out:
        return Blocked(name, f"the drain has timed out on {cause}: {then}", deadline)
    world.wake_at = min(world.wake_at, deadline)
    remaining = format_duration(max(round(deadline - world.now), 1))
    return Blocked(name, f"draining: waits for {cause}; in {remaining} it times out, and {then}", deadline)


def evict_latecomers(world: World, name: str, record: NodeRecord, options: StepOptions) -> str:
    """For Pods that turn up on a node whose reset is ordered, and hold that up. Returns what it waits for."""
    report = world.reports[name]
    if bare := bare_pods(report):
        cancel_evictions(world, name)
        return _describe_bare(bare)
    if more := unapproved(world, name, record, options):
        return f"approval of {more}"
    return _evict_guests(world, name, record)[0]


def _holder(world: World, name: str, record: NodeRecord, *, timed_out: bool) -> tuple[str, str] | None:
    """What keeps the drain from finishing, and what happens about that at its timeout."""
    report, rollout = to_be_drained(world, name, record), rollout_of(record, world.goals[name])
    if foreign := foreign_processes(report, rollout):
        names = dict.fromkeys(f"{each.name}, pid {each.pid}" if each.pid else each.name for each in foreign)
        cause = f"GPU processes that aren't ours ({first_few(list(names))})"
        return cause, "we never signal those; end them, or list them in ignoreProcesses"
    if bare := bare_pods(report):
        return _describe_bare(bare), "we never evict those; delete them, or let them end"
    evicting = rollout.on_timeout == "evict"
    non_preemptible = [each.id for each in world.running_on(name) if not world.state.is_preemptible(each)]
    if non_preemptible and not (timed_out and evicting):
        cause = f"jobs that aren't preemptible ({first_few(non_preemptible)})"
        return cause, "they are evicted" if evicting else "it holds until they end"
    return None


def _describe_bare(pods: list[str]) -> str:
    return f"Pods that nothing would recreate ({first_few(pods)})"


def _evict_guests(world: World, name: str, record: NodeRecord) -> tuple[str, str]:
    """Returns what the drain then waits for, and what happens about that at its timeout."""
    report = world.reports[name]
    newcomers = not_yet_evicted(report, record)
    if newcomers and len(record.evicting) >= MOST_EVICTIONS:
        cause = f"Pods that keep coming back in spite of the cordon ({first_few([each.name for each in newcomers])})"
        return cause, "we no longer evict those; make them run elsewhere"
    evict(world, name, newcomers, "drain")
    held = [f"{each.name}: {each.obstacle}" for each in report.guests if each.obstacle]
    cause = f"work that isn't ours ({first_few(held or [each.name for each in report.guests])})"
    return cause, "we go on asking it to leave, and never force it"
