"""Groups nodes that are in no pool yet into pools of like nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from reconciler.model.hardware import Hardware
from reconciler.model.policy import Policy
from reconciler.model.taints import Taint
from reconciler.repo.importing.survey import FoundNode, FoundPool


class UnpooledNode(NamedTuple):
    node: FoundNode
    hardware: Hardware
    policy: Policy
    group_name: str = ""  # of the node group that its cloud keeps it in


def group_into_pools(nodes: Iterable[UnpooledNode]) -> list[FoundPool]:
    alike: defaultdict[tuple[object, ...], list[UnpooledNode]] = defaultdict(list)
    for each in nodes:
        found = each.hardware.detected_labels()
        shape = [found.get(key) for key in ("gpu-model", "gpu-count", "gpu-mem-gb", "cpu-cores", "arch")]
        alike[each.group_name, each.policy, *shape].append(each)
    return [
        FoundPool(_name(members[0]), members[0].policy, nodes=part)
        for members in alike.values()
        for part in _by_taints([each.node for each in members])
    ]


def _by_taints(nodes: list[FoundNode]) -> list[list[FoundNode]]:
    """Taints that several nodes share make a pool. A lone node with more taints is an exception in one."""
    counts = Counter(frozenset(node.taints) for node in nodes)
    pools: dict[frozenset[Taint], list[FoundNode]] = {}
    for node in sorted(nodes, key=lambda each: len(each.taints)):
        taints = frozenset(node.taints)
        if counts[taints] == 1:
            taints = max((each for each in pools if each < taints), key=len, default=taints)
        pools.setdefault(taints, []).append(node)
    return list(pools.values())


def _name(first: UnpooledNode) -> str:
    if first.group_name:
        return first.group_name
    found = first.hardware.detected_labels()
    model = found.get("gpu-model", "cpu").replace("unknown", "gpu")
    return model if first.policy.schedule == "default" else f"{model}-{first.policy.schedule}"
