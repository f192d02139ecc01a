"""Refuses reservations of more GPUs than there are: on the repo's simulated machines, or for a plan the real ones."""

from collections.abc import Collection, Iterator, Mapping

from reconciler.model.desired import DesiredState, Reservation
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.membership import Membership, managed_labels
from reconciler.model.names import counted, first_few
from reconciler.model.node_reports import NodeReport
from reconciler.model.observed import Observed
from reconciler.model.selectors import selects
from reconciler.repo.checks.known_nodes import usable_gpus
from reconciler.repo.resolve.inventory import Inventory


def errors_on_cluster(
    inventory: Inventory, desired: DesiredState, last: DesiredState | None, observed: Observed
) -> tuple[Diagnostic, ...]:
    """Only for a reservation that is new or edited: a machine that breaks must not make the repo invalid."""
    coming = [each for each in desired.reservations.values() if each.end > observed.at]
    new = {each.name for each in coming if not (last and last.reservations.get(each.name) == each)}
    return tuple(overbookings(inventory, desired, observed.nodes, coming, new)) if new else ()


def overbookings(
    inventory: Inventory,
    desired: DesiredState,
    reports: Mapping[str, NodeReport],
    reservations: Collection[Reservation],
    to_blame: Collection[str],
) -> Iterator[Diagnostic]:
    """Nothing is known before the first node has joined a pool."""
    membership, gpus, labels = Membership(desired.pools.values()), {}, {}
    for name, report in reports.items():
        for pool in membership.pools_of(name, report.own_labels())[:1] if not report.retired else ():
            gpus[name] = len(usable_gpus(desired, name, report.hardware))
            labels[name] = report.own_labels() | managed_labels(desired, desired.pools[pool], name)
    selectors = {each.constraints for each in reservations} if gpus else set()
    matching = {each: frozenset(name for name in gpus if selects(each, labels[name])) for each in selectors}
    scopes = {nodes: sum(map(gpus.__getitem__, nodes)) for nodes in {*matching.values(), frozenset(gpus)}}
    blamed = set()
    for nodes, present in sorted(scopes.items(), key=lambda each: (each[1], sorted(each[0]))) if gpus else ():
        confined = {selector for selector, own in matching.items() if own <= nodes}
        within = [each for each in reservations if each.constraints in confined]
        for start in sorted({each.start for each in within}):
            together = [each for each in within if each.start <= start < each.end]
            suspects = [each for each in together if each.name in to_blame]
            if suspects and sum(each.gpus for each in together) > present:
                last = max(suspects, key=lambda each: (each.gpus > present, each.start, each.name))
                if last.name not in blamed:
                    blamed.add(last.name)
                    yield _error(inventory, last, together, present)


def _error(inventory: Inventory, last: Reservation, together: list[Reservation], present: int) -> Diagnostic:
    asked = f"the reservation {last.name!r} is for {counted(last.gpus, 'GPU')}"
    if last.gpus <= present:
        others = first_few([repr(each.name) for each in together if each is not last])
        asked += f", which with {others} at the same time makes {sum(each.gpus for each in together):,}"
    nodes = "the nodes that match" if last.constraints else "the pools' nodes"
    message, hint = (
        f"{asked}, but {nodes} have {present:,}",
        "Reserve fewer GPUs, other nodes or another time.",
    )
    return inventory.reservations[last.name].document.error(("spec", "gpus"), "over-reserved", message, hint)
