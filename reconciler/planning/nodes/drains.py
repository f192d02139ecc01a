"""Empties a cordoned node.

A drain waits for processes and Pods that aren't ours, and until `drainTimeout` for jobs that aren't preemptible.
While it waits for any of those, it stops none of our jobs: that would lose their work and bring the reset no closer.
"""

from reconciler.model.names import counted, first_few
from reconciler.model.plan import Blocked
from reconciler.model.quantities import format_duration
from reconciler.model.records import NodeRecord
from reconciler.planning import queries
from reconciler.planning.jobs.stops import stop
from reconciler.planning.nodes.node_info import foreign_processes, rollout_of
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World


def is_empty(world: World, name: str, record: NodeRecord) -> bool:
    """Takes a report from after the cordon: an older one may miss a replica that was just starting."""
    report = world.reports[name]
    return (
        report.ready
        and report.serial >= record.serial
        and not world.attempts_on.get(name)
        and not report.guests
        and all(replica.state != "running" for replica in world.replicas[name].values())
        and not foreign_processes(report, rollout_of(record, world.goals[name]))
    )


def stopped_at_once(world: World, name: str, record: NodeRecord) -> list[str]:
    """The jobs that a drain which began now would stop without waiting."""
    running, rollout = queries.running_on(world, name), rollout_of(record, world.goals[name])
    waits = foreign_processes(world.reports[name], rollout) or not all(each.preemptible for each in running)
    return [] if waits else [each.id for each in running]


def continue_drain(world: World, name: str, record: NodeRecord, options: StepOptions) -> Blocked:
    """Stops the node's jobs if their time has come, and says what the drain waits for."""
    report, rollout = world.reports[name], rollout_of(record, world.goals[name])
    deadline = record.since + rollout.drain_timeout
    timed_out = world.now >= deadline
    if not report.ready:
        return Blocked(name, "draining: the node is not ready")
    running = queries.running_on(world, name)
    non_preemptible = [each.id for each in running if not each.preemptible]
    evicting = rollout.on_timeout == "evict"
    if foreign := foreign_processes(report, rollout):
        names = dict.fromkeys(f"{each.name}, pid {each.pid}" if each.pid else each.name for each in foreign)
        cause = f"GPU processes that aren't ours ({first_few(list(names))})"
        then = "we never signal those; end them, or list them in ignoreProcesses"
    elif report.guests:
        held = [f"{each.name}: {each.obstacle}" for each in report.guests if each.obstacle]
        cause = f"work that isn't ours ({first_few(held or [each.name for each in report.guests])})"
        then = "we go on asking it to leave, and never force it"
    elif non_preemptible and not (timed_out and evicting):
        cause = f"jobs that aren't preemptible ({first_few(non_preemptible)})"
        then = "they are evicted" if evicting else "it holds until they end"
    elif unapproved := [each.id for each in running if not options.may_stop(each.id)]:
        return Blocked(name, f"draining: stopping {first_few(unapproved)} has not been approved")
    else:
        for job in running:
            stop(world, job.id, "drain")
        left = len(world.attempts_on.get(name, ()))
        awaited = f"{counted(left, 'job')} to exit" if left else "the node's report"
        return Blocked(name, f"draining: waits for {awaited}")
    if timed_out:
        return Blocked(name, f"the drain has timed out on {cause}: {then}", deadline)
    world.wake_at = min(world.wake_at, deadline)
    remaining = format_duration(max(round(deadline - world.now), 1))
    return Blocked(name, f"draining: waits for {cause}; in {remaining} it times out, and {then}", deadline)
