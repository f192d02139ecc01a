"""Resolves NodePool documents with what they inherit, and the Node documents that override them for one node."""

import re
from collections.abc import Mapping
from typing import Any

from reconciler.model.desired import NodeSettings, Pool
from reconciler.model.membership import is_glob
from reconciler.model.policy import MOST_CHECKS, NO_POLICY, HealthCheck, Maintenance, Policy, Rollout, Window
from reconciler.model.selector_syntax import normalized
from reconciler.model.taints import Taint, merge_taints
from reconciler.repo.documents.entries import Entry
from reconciler.repo.documents.fields import NAME_PATTERN
from reconciler.repo.documents.nodes import NodePoolSpec, RolloutSpec
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.label_rules import LabelRules

_NODE_NAME = re.compile(NAME_PATTERN)
_NODE_GLOB = re.compile(r"(?:[A-Za-z0-9_.*?-]|\[!?[A-Za-z0-9_.-]+\])+")
_NUMBER_RANGE = re.compile(r"\[[^\]]*(?:[0-9]{2}-[0-9]|[0-9]-[0-9]{2})[^\]]*\]")


def resolve_pools(inventory: Inventory, rules: LabelRules, policies: Mapping[str, Policy]) -> dict[str, Pool]:
    pools: dict[str, Pool] = {}
    for name, parent in inventory.parents_first(inventory.pools, "extends").items():
        entry = inventory.pools[name]
        pools[name] = _pool(inventory, rules, entry, pools.get(parent, Pool("")), policies)
        if parent:
            _check_not_inherited(inventory, entry, inventory.pools[parent])
    return dict(sorted(pools.items()))


def resolve_nodes(inventory: Inventory, rules: LabelRules) -> dict[str, NodeSettings]:
    nodes = {}
    for name, entry in sorted(inventory.nodes.items()):
        spec = entry.spec
        rules.check_labels(entry)
        disabled = sorted(set(spec.disabled_gpus), key=lambda gpu: (isinstance(gpu, str), gpu))
        labels = dict(sorted(spec.labels.items()))
        nodes[name] = NodeSettings(labels, _taints(inventory, entry), tuple(disabled), spec.state)
    return nodes


def is_template(pool: Pool) -> bool:
    return not pool.nodes and pool.selector is None


def _pool(
    inventory: Inventory,
    rules: LabelRules,
    entry: Entry[NodePoolSpec],
    base: Pool,
    policies: Mapping[str, Policy],
) -> Pool:
    spec, maintenance = entry.spec, entry.spec.maintenance
    rules.check_labels(entry)
    _check_nodes(inventory, entry)
    selector = None
    if spec.selector is not None and spec.nodes:
        hint = "Remove one."
        inventory.error(entry, ("selector",), "conflict", "a pool has nodes or a selector, not both", hint)
    elif spec.selector is not None:
        selector = normalized(rules.selector(entry, ("selector",), spec.selector))
        if not selector and any(clause.text.strip() for clause in spec.selector):
            selector = None  # it didn't parse, and must not seem to select every node
    if spec.gpu_policy:
        inventory.check_reference(entry, "gpuPolicy", "GpuPolicy", spec.gpu_policy, policies)
    if maintenance and not maintenance.id.strip():
        hint = "Name the work to be done."
        inventory.error(entry, ("maintenance", "id"), "bad-value", "the id is empty", hint)
    return Pool(
        name=entry.name,
        nodes=tuple(sorted(set(spec.nodes))),
        selector=selector,
        labels=dict(sorted((base.labels | spec.labels).items())),
        label_origins={
            key: base.label_origins.get(key, base.name) for key in base.labels if key not in spec.labels
        },
        taints=merge_taints(base.taints, _taints(inventory, entry)),
        policy=policies.get(spec.gpu_policy, NO_POLICY),
        quota_group=spec.quota_group,
        maintenance=Maintenance(maintenance.id, tuple(maintenance.run)) if maintenance else None,
        rollout=_rollout(spec.rollout, spec.lost_after),
        pods=spec.kubernetes.resolved() if spec.kubernetes else None,
        health_checks=_health_checks(inventory, entry),
    )


def _health_checks(inventory: Inventory, entry: Entry[NodePoolSpec]) -> tuple[HealthCheck, ...]:
    checks: dict[str, HealthCheck] = {}
    for index, each in enumerate(entry.spec.health_checks):
        if each.name in checks:
            message = f"two health checks are named {each.name!r}"
            inventory.error(entry, ("healthChecks", index, "name"), "conflict", message, "Rename one.")
        checks[each.name] = HealthCheck(each.name, tuple(each.run), each.interval, each.timeout)
    if len(checks) > MOST_CHECKS:
        message = f"a pool has at most {MOST_CHECKS} health checks"
        inventory.error(entry, ("healthChecks",), "bad-value", message, "Join some in one script.")
    return tuple(checks[name] for name in sorted(checks))


def _rollout(spec: RolloutSpec | None, lost_after: float | None) -> Rollout:
    if spec is None:
        return Rollout(lost_after=lost_after)
    ignored = tuple(sorted(set(spec.ignore_processes)))
    window = Window(spec.window.cron, spec.window.duration) if spec.window else None
    return Rollout(*spec.max_unavailable, spec.drain_timeout, spec.on_timeout, ignored, lost_after, window)


def _check_nodes(inventory: Inventory, entry: Entry[NodePoolSpec]) -> None:
    """A pattern that can match nothing, or not what it seems to, would release nodes in silence."""
    for index, pattern in enumerate(entry.spec.nodes):
        if _NUMBER_RANGE.search(pattern):
            message = f"in the glob {pattern!r}, [ ] matches one character, not a range of numbers"
            hint = 'For 1 to 12, write "gpu-[1-9]" and "gpu-1[0-2]".'
        elif not (_NODE_GLOB if is_glob(pattern) else _NODE_NAME).fullmatch(pattern):
            message = f"{pattern!r} is neither a node's name nor a glob"
            hint = 'List each name or glob on its own, like [gpu-1, "spot-*", "cpu-[0-3]"].'
        else:
            continue
        inventory.error(entry, ("nodes", index), "bad-value", message, hint)


def _taints(inventory: Inventory, entry: Entry[Any]) -> tuple[Taint, ...]:
    seen: dict[tuple[str, str], Taint] = {}
    for index, taint in enumerate(entry.spec.taints):
        if (first := seen.setdefault((taint.key, taint.effect), taint)) != taint:
            message = f"{taint} and {first} have the same key and effect"
            inventory.error(entry, ("taints", index), "conflict", message, "Remove one.")
    return merge_taints(seen.values())


def _check_not_inherited(inventory: Inventory, entry: Entry[NodePoolSpec], base: Entry[NodePoolSpec]) -> None:
    """On a template these fields can only have been meant for the pools that extend it."""
    if base.spec.nodes or base.spec.selector is not None or base.bad_fields or entry.bad_fields:
        return
    for field, attribute in zip(NodePoolSpec.field_names(), NodePoolSpec.model_fields, strict=True):
        if field not in ("nodes", "selector", "extends", "labels", "taints"):
            is_set = getattr(base.spec, attribute) != NodePoolSpec.model_fields[attribute].default
            if is_set and attribute not in entry.spec.model_fields_set:
                message = (
                    f"{field} of the template {base.name!r} is not inherited: only labels and taints are"
                )
                inventory.warn(entry, ("extends",), "not-inherited", message, f"Set {field} in this pool.")
