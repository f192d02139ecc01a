"""Resolves the Reservation documents: their projects, constraints and times."""

from collections.abc import Mapping

from reconciler.model.desired import Cluster, Project, Reservation
from reconciler.model.errors import BadValue
from reconciler.model.selector_syntax import normalized
from reconciler.repo import limits
from reconciler.repo.documents.entries import Entry
from reconciler.repo.documents.reservation import ReservationSpec
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.label_rules import LabelRules


def resolve_reservations(
    inventory: Inventory, rules: LabelRules, cluster: Cluster, projects: Mapping[str, Project]
) -> dict[str, Reservation]:
    found = {}
    for name, entry in sorted(inventory.reservations.items()):
        spec = entry.spec
        if "project" not in entry.bad_fields:
            inventory.check_reference(entry, "project", "Project", spec.project, projects)
        constraints = normalized(rules.selector(entry, ("constraints",), spec.constraints))
        start, end = (_timestamp(inventory, entry, each, cluster.time_zone) for each in ("start", "end"))
        if start and end and end <= start:
            inventory.error(entry, ("end",), "conflict", "it must end after its start", "Write a later end.")
        if not inventory.has_errors(entry):
            found[name] = Reservation(name, spec.project, spec.gpus, start, end, constraints)
        if len(found) > limits.RESERVATIONS:
            message = f"there are more than the limit of {limits.RESERVATIONS} reservations"
            inventory.error(entry, None, "limit", message, "Delete those that have ended.")
            break
    return found


def _timestamp(inventory: Inventory, entry: Entry[ReservationSpec], field: str, zone: str) -> float:
    """0 where the field is bad."""
    from reconciler.calendars import timestamp

    try:
        return 0.0 if field in entry.bad_fields else timestamp(getattr(entry.spec, field), zone)
    except BadValue as error:
        inventory.error(entry, (field,), "bad-value", error.message, error.hint)
        return 0.0
