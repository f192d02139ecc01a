"""Which pool a node belongs to, and the labels and taints that it gets there."""

import fnmatch
import re
from collections.abc import Iterable, Mapping

from reconciler.model.desired import Cluster, DesiredState, NodeSettings, Pool
from reconciler.model.policy import Policy
from reconciler.model.selectors import Selector, selects
from reconciler.model.taints import Taint, merge_taints

NO_SETTINGS = NodeSettings()


def is_glob(pattern: str) -> bool:
    return any(sign in pattern for sign in "*?[")


class Membership:
    """Finds the pools that match a node, by its name or its labels."""

    def __init__(self, pools: Iterable[Pool]) -> None:
        self._named: dict[str, set[str]] = {}
        self._globbed: list[tuple[re.Pattern[str], str]] = []
        self._selecting: list[tuple[Selector, str]] = []
        for pool in pools:
            if globs := [fnmatch.translate(each) for each in pool.nodes if is_glob(each)]:
                self._globbed.append((re.compile("|".join(globs)), pool.name))
            for name in pool.nodes:
                self._named.setdefault(name, set()).add(pool.name)
            if pool.selector is not None:
                self._selecting.append((pool.selector, pool.name))

    @property
    def goes_by_labels(self) -> bool:
        return bool(self._selecting)

    def pools_of(self, node: str, reported_labels: Mapping[str, str] | None) -> list[str]:
        """Every pool that matches. With no reported labels, pools with a selector are left out."""
        pools = [name for pattern, name in self._globbed if pattern.match(node)]
        if node in self._named:
            pools += self._named[node]
        if reported_labels is not None:
            pools += (name for selector, name in self._selecting if selects(selector, reported_labels))
        return pools if len(pools) < 2 else sorted(set(pools))


def policy_labels(cluster: Cluster, policy: Policy) -> dict[str, str]:
    labels: dict[str, str] = {cluster.schedule_label: policy.schedule}
    if policy.placement:
        labels[cluster.placement_label] = policy.placement
    return labels


def managed_labels(desired: DesiredState, pool: Pool, node: str) -> dict[str, str]:
    """The labels that we set on a node. They win over those that it reports."""
    cluster, settings = desired.cluster, desired.nodes.get(node, NO_SETTINGS)
    return cluster.labels | pool.labels | settings.labels | policy_labels(cluster, pool.policy)


def managed_taints(desired: DesiredState, pool: Pool, node: str) -> tuple[Taint, ...]:
    own = desired.nodes.get(node, NO_SETTINGS).taints
    return merge_taints(pool.taints, own) if pool.taints or own else ()
