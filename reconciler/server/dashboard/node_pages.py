"""What the list of nodes and a node's page show."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase

from reconciler.control.inspecting import reads
from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.model.gpu_map import MappedNode, condition
from reconciler.model.selector_syntax import check_key, check_value, parse_selector
from reconciler.model.selectors import Selector, selects
from reconciler.repo.suggest import did_you_mean
from reconciler.reports.suspect_nodes import suspect_nodes
from reconciler.server.auth import HttpError
from reconciler.server.dashboard.listings import QueryCount, page_of
from reconciler.server.dashboard.overview import palette_of, pool_maps
from reconciler.server.dashboard.rendering import link
from reconciler.server.view_cache import CachedView

_ONE_WORD = re.compile(r"[\w.*?/-]+")


def nodes(
    cached: CachedView,
    selector: str = "",
    pool: str = "",
    out: str = "",
    label: str = "",
    page: QueryCount = 1,
) -> dict[str, object]:
    """The pool `-` is no pool. `label` is one KEY=VALUE taken literally, for a value that no selector can hold."""
    pools, problem = cached.memo("pools", lambda: pool_maps(cached)), None
    try:
        found, hint = _search(cached, [each for one in pools for each in one.nodes], selector.strip())
    except ReconcilerError as error:
        found, hint, problem = [], "", error
    if pool:
        members = {each.node.name for one in pools if pool == (one.name or "-") for each in one.nodes}
        found = [each for each in found if each.node.name in members]
        if not members:
            hint = f"No node is in the pool {pool!r}. {did_you_mean(pool, [x.name for x in pools if x.name])}"
    key, _, value = label.partition("=")
    found = [
        x for x in found if (not label or x.node.labels.get(key) == value) and (not out or condition(x.node))
    ]
    return {
        "page": page_of(found, page),
        "all_nodes": len(cached.nodes),
        "pools": pools,
        "selector": selector,
        "pool": pool,
        "out": out,
        "label": label,
        "problem": problem,
        "hint": hint,
        "suspects": cached.memo("suspects", lambda: suspect_nodes(cached.view.world)),
        "palette": palette_of(cached),
    }


def _search(cached: CachedView, among: list[MappedNode], text: str) -> tuple[list[MappedNode], str]:
    """The nodes, and a hint. One word that is no label's key is part of a name, or a glob."""
    values = cached.memo("label values", lambda: _label_values(cached))
    if _ONE_WORD.fullmatch(text) and text not in values:
        pattern = text.lower() if "*" in text else f"*{text.lower()}*"
        if found := [each for each in among if fnmatchcase(each.node.name.lower(), pattern)]:
            return found, ""
        return [], f"No node has that name or label. {did_you_mean(text, [*values, *cached.nodes])}"
    wanted = parse_selector(text, cached.view.desired.label_types)
    return [each for each in among if selects(wanted, each.node.labels)], _doubt(wanted, values)


def _label_values(cached: CachedView) -> dict[str, set[str]]:
    values: defaultdict[str, set[str]] = defaultdict(set)
    for each in cached.nodes.values():
        for key, value in each.node.labels.items():
            values[key].add(value)
    return dict(values)


def _doubt(wanted: Selector, values: dict[str, set[str]]) -> str:
    """Also where nodes are found: with a mistyped key, `!=` finds them all."""
    for term in wanted:
        if term.key not in values:
            return f"No node has the label {term.key!r}. {did_you_mean(term.key, values)}"
        if term.operator in ("in", "notin") and values[term.key].isdisjoint(term.values):
            return (
                f"No node has {term.key}={term.values[0]}. {did_you_mean(term.values[0], values[term.key])}"
            )
    return ""


def node(cached: CachedView, name: str) -> dict[str, object]:
    if name not in cached.nodes:
        raise HttpError(404, f"there is no node {name!r}", did_you_mean(name, cached.nodes))
    why = cached.read(reads.explain, name)
    return {
        "mapped": cached.nodes[name],
        "why": why,
        "palette": palette_of(cached),
        "label_link": _label_link,
    }


def _label_link(key: str, value: str) -> str:
    try:
        return link("/nodes", selector=f"{check_key(key)}={check_value(value)}")
    except BadValue:
        return link("/nodes", label=f"{key}={value}")
