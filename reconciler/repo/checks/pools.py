"""Checks pools against the nodes that the repo names: membership, required labels, MIG layouts and capacity."""

from collections import defaultdict
from collections.abc import Mapping

from reconciler.model.desired import DesiredState, Pool
from reconciler.model.hardware import DETECTED_LABELS
from reconciler.model.membership import is_glob
from reconciler.model.mig import layout_problem
from reconciler.model.names import first_few
from reconciler.model.node_reports import NodeReport
from reconciler.repo.checks.capacity import Machine, capacity_warnings
from reconciler.repo.checks.known_nodes import uses_simulated_nodes
from reconciler.repo.checks.reservations import overbookings
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.label_rules import LabelRules
from reconciler.repo.resolve.pools import is_template

NodePools = Mapping[str, list[str]]


def check_pools(inventory: Inventory, rules: LabelRules, desired: DesiredState, nodes: NodePools) -> None:
    _check_overlap(inventory, desired, nodes)
    members: defaultdict[str, list[str]] = defaultdict(list)
    for node, pools in nodes.items():
        for name in pools:
            members[name].append(node)
    for name, pool in desired.pools.items():
        if not is_template(pool) and _labels_are_known(inventory, name):
            _check_required(inventory, rules, desired, pool, members[name])
        if pool.policy.mig_profiles:
            _check_mig(inventory, desired, pool, [node for node in members[name] if len(nodes[node]) == 1])


def check_nodes(inventory: Inventory, desired: DesiredState, nodes: NodePools) -> None:
    by_selector = any(pool.selector is not None for pool in desired.pools.values())
    for name in desired.nodes:
        entry = inventory.nodes[name]
        if not nodes[name] and not by_selector:
            message = f"no pool has the node {name!r}, so this has no effect"
            inventory.warn(entry, None, "no-pool", message, "Check its name, or add it to a pool's nodes.")


def check_capacity(inventory: Inventory, desired: DesiredState, nodes: NodePools) -> None:
    if not uses_simulated_nodes(desired):
        return
    machines = {name: Machine(each.hardware, nodes[name]) for name, each in desired.machines.items()}
    # Unless the back end is local, a pool with no simulated node may have real ones.
    seen = {pool for each in machines.values() for pool in each.pools}
    unseen = (pool for name, pool in desired.pools.items() if name not in seen and not is_template(pool))
    unknown = {pool.quota_group for pool in unseen if desired.cluster.backend is None}
    inventory.problems += capacity_warnings(inventory, desired, machines, "simulated node", unknown)
    if (reservations := desired.reservations) and not unknown:
        reports = {name: NodeReport(each.hardware, each.labels) for name, each in desired.machines.items()}
        inventory.problems += overbookings(inventory, desired, reports, reservations.values(), reservations)


def _check_overlap(inventory: Inventory, desired: DesiredState, nodes: NodePools) -> None:
    shared: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for node, pools in nodes.items():
        for other in pools[1:]:
            shared[pools[0], other].append(node)
    subjects = {pair: f"the node {first_few([*map(repr, names)], 1)}" for pair, names in shared.items()}
    first_with: dict[object, str] = {}
    for name, pool in desired.pools.items():
        for rule in filter(is_glob, pool.nodes) if pool.selector is None else [pool.selector]:
            if (first := first_with.setdefault(rule, name)) != name:
                subjects.setdefault((first, name), "the same nodes")
    for (first, second), subject in subjects.items():
        place = inventory.pools[first].document.file_and_line
        message = f"the pools {second!r} and {first!r} ({place}) both match {subject}"
        field = "nodes" if desired.pools[second].nodes else "selector"
        hint = "A node belongs to one pool. Narrow one of them."
        inventory.error(inventory.pools[second], (field,), "two-pools", message, hint)


def _labels_are_known(inventory: Inventory, name: str) -> bool:
    """False where a label may only seem missing, for an error that is already reported."""
    seen = set()
    while name and name not in seen and name in inventory.pools:
        seen.add(name)
        entry = inventory.pools[name]
        if entry.bad_fields & {"labels", "extends", "selector"}:
            return False
        name = entry.spec.extends
    return not name and not any("labels" in entry.bad_fields for entry in inventory.clusters.values())


def _check_required(
    inventory: Inventory, rules: LabelRules, desired: DesiredState, pool: Pool, members: list[str]
) -> None:
    selected = {each.key for each in pool.selector or () if not each.accepts(None)}
    given = {*desired.cluster.labels, *pool.labels, *selected, *DETECTED_LABELS, *rules.policy_values}
    for key, spec in rules.declared.items():
        if not spec.required or spec.source == "agent" or key in given:
            continue
        lacking = [node for node in members if not _node_may_set(inventory, node, key)]
        if (lacking or not members) and not inventory.may_be_unread(key, "labels"):
            message = f"the pool {pool.name!r} does not set the required label {key!r}"
            if len(lacking) < len(members):
                message += f", nor does its node {lacking[0]!r}"
            hint = "Add it to the pool's labels. If agents report it, declare it with source: agent."
            inventory.error(inventory.pools[pool.name], ("labels",), "missing-label", message, hint)


def _node_may_set(inventory: Inventory, node: str, key: str) -> bool:
    entries = (inventory.nodes.get(node), inventory.machines.get(node))
    return any(entry and (key in entry.spec.labels or "labels" in entry.bad_fields) for entry in entries)


def _check_mig(inventory: Inventory, desired: DesiredState, pool: Pool, members: list[str]) -> None:
    checked = set()
    for node in members:
        entry = inventory.machines.get(node)
        if entry is None or entry in checked or entry.bad_fields:
            continue
        checked.add(entry)
        if problem := layout_problem(desired.machines[node].hardware.gpus[:1], pool.policy.mig_profiles):
            message = f"the simulated node {node!r} can't take the policy {pool.policy.name!r}: {problem}"
            hint = "Use the profiles of its GPU model, or move it to another pool."
            inventory.error(inventory.pools[pool.name], ("gpuPolicy",), "mig-layout", message, hint)
