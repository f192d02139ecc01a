"""Resolves Project documents: a department's quota defaults to its children's sum; they inherit some fields."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from reconciler.model.desired import DEFAULT_GROUP, AllowedMount, Pool, Project
from reconciler.model.value import MILLION
from reconciler.repo.documents.cluster import ProjectSpec
from reconciler.repo.documents.entries import Entry
from reconciler.repo.documents.notify import notify_rules
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.suggest import did_you_mean


def resolve_projects(inventory: Inventory, pools: Mapping[str, Pool]) -> dict[str, Project]:
    parents = inventory.parents_first(inventory.projects, "parent")
    quotas: dict[str, dict[str, int]] = {}
    below: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, parent in reversed(parents.items()):
        entry = inventory.projects[name]
        quotas[name] = dict(sorted((dict(below[name]) | entry.spec.quota).items()))
        below[parent].update(quotas[name])
        _check_quota(inventory, entry, below[name])
    groups = {DEFAULT_GROUP, *(pool.quota_group for pool in pools.values())}
    groups_known = not any("quotaGroup" in entry.bad_fields for entry in inventory.pools.values())
    projects: dict[str, Project] = {}
    for name, parent in parents.items():
        entry = inventory.projects[name]
        spec = entry.spec
        if groups_known:
            _check_groups(inventory, entry, groups)
        inherited = projects[parent].min_runtime if parent else 0.0
        idle_timeout = projects[parent].idle_timeout if parent else None
        caps = spec.max_priority, projects[parent].max_priority if parent else None
        projects[name] = Project(
            name=name,
            parent=parent,
            quota=quotas[name],
            weight=spec.weight,
            limit=spec.limit if isinstance(spec.limit, int) else None,
            group_limits=dict(sorted(spec.limit.items())) if isinstance(spec.limit, dict) else {},
            min_runtime=inherited if spec.min_runtime is None else spec.min_runtime,
            idle_timeout=idle_timeout if spec.idle_timeout is None else spec.idle_timeout or None,
            run_as=spec.run_as,
            notify=notify_rules(spec.notify),
            members=tuple(sorted(set(spec.members or ()))),
            allowed_mounts=_allowed_mounts(spec),
            max_priority=min((each for each in caps if each is not None), default=None),
        )
    return dict(sorted(projects.items()))


def _allowed_mounts(spec: ProjectSpec) -> tuple[AllowedMount, ...] | None:
    if spec.allowed_mounts is None:
        return None
    listed = {(each.source, each.claim, each.read_only) for each in spec.allowed_mounts}
    return tuple(AllowedMount(*each) for each in sorted(listed))


def format_gpus(millionths: int) -> str:
    return f"{millionths / MILLION:,.6f}".rstrip("0").rstrip(".")


def _check_quota(inventory: Inventory, entry: Entry[ProjectSpec], children: Mapping[str, int]) -> None:
    for group, quota in entry.spec.quota.items():
        if quota < children.get(group, 0):
            message = (
                f"the quota of {format_gpus(quota)} in the group {group!r} is less than"
                f" its children's sum, {format_gpus(children[group])}"
            )
            hint = "Raise it, or remove it."
            inventory.warn(entry, ("quota", group), "quota-below-children", message, hint)


def _check_groups(inventory: Inventory, entry: Entry[ProjectSpec], groups: set[str]) -> None:
    for field, amounts in (("quota", entry.spec.quota), ("limit", entry.spec.limit)):
        for group in amounts if isinstance(amounts, dict) else ():
            if group not in groups and not inventory.may_be_unread("quotaGroup", group):
                message = f"no pool is in the quota group {group!r}"
                hint = did_you_mean(
                    group, inventory.suggestions.candidates(groups), "A pool names its group in quotaGroup."
                )
                path = field, group
                inventory.report("error", entry, path, "dangling-reference", message, hint, at_key=True)
