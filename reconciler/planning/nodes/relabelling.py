"""Sets a node's labels and taints, and stops the jobs that a NoExecute taint repels."""

from reconciler.model import events as e
from reconciler.model.plan import Relabel
from reconciler.model.taints import Taint, untolerated
from reconciler.planning import queries
from reconciler.planning.jobs.stops import stop
from reconciler.planning.nodes.node_info import drifted_labels
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World


def relabel(world: World, name: str, pool: str, labels: dict[str, str], taints: tuple[Taint, ...]) -> None:
    """Does nothing if the node already has them."""
    record = world.records.nodes[name]
    drift = drifted_labels(world.reports[name], record)
    if not drift and (pool, labels, taints) == (record.pool, record.labels, record.taints):
        return
    action = Relabel(
        name,
        {key: labels[key] for key in sorted(labels) if key in drift or record.labels.get(key) != labels[key]},
        tuple(sorted(record.labels.keys() - labels.keys())),
        tuple(str(taint) for taint in taints if taint not in record.taints),
        tuple(str(taint) for taint in record.taints if taint not in taints),
        pool or None,
        record.pool or None,
    )
    world.emit(e.Relabelled(name, pool, labels, taints, bool(drift)), action)


def evict_untolerating(world: World, name: str, options: StepOptions) -> None:
    record = world.records.nodes.get(name)
    if not (record and record.taints):
        return
    evicting = [taint for taint in record.taints if taint.effect == "NoExecute"]
    for job in queries.running_on(world, name) if evicting else ():
        tolerations = job.terms.tolerations + world.desired.cluster.default_tolerations
        if untolerated(evicting, tolerations) and options.may_stop(job.id):
            stop(world, job.id, "taint")
