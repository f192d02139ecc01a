"""What a plan warns of, though it calls for no action of its own."""

from collections.abc import Collection, Iterable, Iterator

from reconciler.model.jobs import project_of
from reconciler.model.names import counted, first_few, natural_key
from reconciler.model.observed import Observed
from reconciler.model.plan import Action, Stop
from reconciler.planning.nodes.node_info import drifted_labels, unusable_gpus
from reconciler.planning.world import World
from reconciler.scheduling.state import Booking

_DISPLACING = ("reclaim", "priority", "drain")


def cautions_before(world: World) -> Iterator[str]:
    for name, report in world.reports.items():
        if (record := world.records.nodes.get(name)) is None:
            continue
        for key, found in sorted(drifted_labels(report, record).items()):
            now = "was removed" if found is None else f"was changed to {found}"
            yield f"drift on {name}: the label {key}={record.labels[key]} {now}; it is put back"
        if record.phase == "failed" and record.failure:
            yield f"the last reset of {name} failed ({record.failure.message}); it is tried again"


def over_quota(world: World) -> set[str]:
    """The jobs that aren't preemptible, but count as such."""
    tops = (top for root in world.state.accounts.roots.values() for top in root.children)
    return {each.id for top in tops for each in world.state.excess(top)}


def cautions_after(
    world: World, was_over_quota: Collection[str] = (), actions: Iterable[Action] = ()
) -> Iterator[str]:
    state = world.state
    running = [each for each in state.bookings.values() if each.state == "running" and each.id in world.jobs]
    displaced = {each.job for each in actions if isinstance(each, Stop) and each.reason in _DISPLACING}
    excess = over_quota(world) & {each.id for each in running} | displaced.intersection(was_over_quota)
    found = [
        (each, f"{each} counts as preemptible: {project_of(each)}'s jobs that aren't no longer fit its quota")
        for each in excess
    ]
    found += ((each.id, caution) for each in running for caution in _about_job(world, each))
    yield from (caution for _, caution in sorted(found, key=lambda each: natural_key(each[0])))
    unmanaged = [name for name, goal in world.goals.items() if not goal.pool and not goal.problem]
    if unmanaged := [name for name in unmanaged if not world.reports[name].retired]:
        yield f"in no pool, and left alone: {counted(len(unmanaged), 'node')} ({first_few(unmanaged)})"


def evictions(before: Observed, after: World) -> Iterator[str]:
    for name, report in after.reports.items():
        if gone := [each.name for each in before.nodes[name].guests if each not in report.guests]:
            yield f"draining {name} evicts work that isn't ours: {first_few(gone)}"
        old, new = before.records.nodes.get(name), after.records.nodes.get(name)
        for taint in new.taints if new and report.guests else ():
            if taint.effect == "NoExecute" and not (old and taint in old.taints):
                guests = first_few([each.name for each in report.guests])
                yield f"the taint {taint} on {name} evicts work that isn't ours, unless that tolerates it: {guests}"


def _about_job(world: World, booking: Booking) -> Iterator[str]:
    state, cluster, terms = world.state, world.desired.cluster, booking.job.terms
    for requirement in terms.constraints + cluster.default_constraints:
        matching = state.nodes.labels.matching(requirement)
        if booking.mask & matching != booking.mask:
            failing = [node.name for node in booking.nodes() if not node.bit & matching]
            yield f"{booking.id} keeps running on {first_few(failing)}, which no longer matches `{requirement}`"
    for node, take in booking.replicas:
        if node.empty.holds(take):
            continue
        causes = unusable_gpus(
            world.reports[node.name], world.records.nodes[node.name], world.goals[node.name]
        )
        for gpu in node.type.placement(node.name, take).gpus:
            if gpu in causes:
                yield f"{booking.id} keeps running on GPU {gpu} of {node.name}, which is {causes[gpu]}"
