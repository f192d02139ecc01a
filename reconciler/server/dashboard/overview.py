"""What the front page shows."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from reconciler.model.gpu_map import MappedNode, condition
from reconciler.model.jobs import project_of
from reconciler.model.names import natural_key
from reconciler.model.plan import Blocked, Share
from reconciler.model.project_marks import project_marks
from reconciler.model.views import NodeView, PoolView
from reconciler.server.dashboard import events
from reconciler.server.dashboard.map_shapes import Palette
from reconciler.server.dashboard.use_painter import UsePainter
from reconciler.server.view_cache import CachedView

_MOST_WITH_JOBS = 12  # nodes
_MOST_IN_DETAIL = 64
_MOST_IN_LARGE_DOTS = 1000
_RECENT_EVENTS = 10


class PoolMap(NamedTuple):
    """One pool's section of the GPU map."""

    name: str  # empty for the nodes that are in none
    view: PoolView | None
    nodes: list[MappedNode]
    out: Counter[str]  # nodes that take no jobs, by condition


class RolloutProgress(NamedTuple):
    """How far a pool's nodes have come through their transitions."""

    pool: str
    cause: str
    nodes: int
    done: int
    under_way: list[tuple[NodeView, Blocked | None]]
    waiting: dict[str, list[str]]  # by cause
    failing: set[str]  # the nodes whose last reset failed


class ShareBar(NamedTuple):
    """A project's bar: GPUs used, quota and fair share."""

    share: Share
    depth: int
    full: float  # the GPUs that its whole width stands for


def palette_of(cached: CachedView, picked: str = "") -> Palette:
    """A project that has been removed keeps a colour while its jobs are stopping."""
    records = cached.view.world.records.jobs
    active = cached.memo("projects", lambda: {project_of(job) for job in records if records[job].attempt})
    names = {*cached.view.desired.projects, *active}
    marks = cached.memo("marks", lambda: project_marks(names, cached.overview.marks))
    return Palette(marks, picked, project_subtree(cached, picked))


def project_subtree(cached: CachedView, name: str) -> set[str]:
    """A project, and all that are under it."""
    projects = cached.view.desired.projects.values() if name else ()
    return {name}.union(*(project_subtree(cached, each.name) for each in projects if each.parent == name))


def pool_maps(cached: CachedView) -> list[PoolMap]:
    views: dict[str, PoolView | None] = {each.name: each for each in cached.overview.status.pools}
    members: defaultdict[str, list[MappedNode]] = defaultdict(list)
    for name, each in cached.nodes.items():
        joining = cached.view.world.goals[name].pool
        members[each.node.pool or (joining.name if joining else "")].append(each)
    return [
        PoolMap(name, views.get(name), members[name], _out(members[name] if name else []))
        for name in views | dict.fromkeys(members)
        if members[name]
    ]


def _out(nodes: list[MappedNode]) -> Counter[str]:
    return Counter(filter(None, (condition(each.node) for each in nodes)))


def overview(cached: CachedView, project: str = "", colour: str = "") -> dict[str, object]:
    pools, palette = pool_maps(cached), palette_of(cached, project)
    managed = [each.node for pool in pools if pool.name for each in pool.nodes]
    rollouts = list(_rollouts(cached, pools))
    in_rollouts = {node.name for each in rollouts for node, _ in each.under_way}
    in_rollouts.update(name for each in rollouts for names in each.waiting.values() for name in names)
    return {
        "palette": palette,
        "painter": UsePainter(cached) if colour == "use" else palette,
        "pools": pools,
        "with_jobs": len(cached.nodes) <= _MOST_WITH_JOBS,
        "detailed": len(cached.nodes) <= _MOST_IN_DETAIL,
        "zoom": 2 if len(cached.nodes) <= _MOST_IN_LARGE_DOTS else 1,
        "gpus": sum(each.gpus for each in managed),
        "gpus_used": sum(each.gpus_used for each in managed),
        "nodes": len(managed),
        "nodes_out": sum(pool.out.total() for pool in pools),
        "bars": _bars(cached),
        "rollouts": rollouts,
        "blocked": [each for each in cached.overview.status.blocked if each.node not in in_rollouts],
        "events": events.recent(cached, _RECENT_EVENTS),
    }


def _bars(cached: CachedView) -> dict[str, list[ShareBar]]:
    """By quota group. The bars of one group have one scale."""
    groups: defaultdict[str, list[Share]] = defaultdict(list)
    for share in cached.overview.status.projects:
        groups[share.group].append(share)
    found: defaultdict[str, list[ShareBar]] = defaultdict(list)
    for group, shares in groups.items():
        full = (
            max(max(each.in_use + each.promised, each.quota, each.fair_share) for each in shares) * 1.04 or 1
        )
        paths: dict[str, tuple[str, ...]] = {}
        for share in shares:  # a department comes before its projects
            paths[share.name] = (*paths.get(share.parent, ()), natural_key(share.name))
        for share in sorted(shares, key=lambda each: paths[each.name]):
            found[group].append(ShareBar(share, len(paths[share.name]) - 1, full))
    return found


def _rollouts(cached: CachedView, pools: list[PoolMap]) -> Iterator[RolloutProgress]:
    world, blocked = cached.view.world, {each.node: each for each in cached.overview.status.blocked}
    for pool in pools:
        under_way: list[tuple[NodeView, Blocked | None]] = []
        waiting: defaultdict[str, list[str]] = defaultdict(list)
        for node in (each.node for each in pool.nodes):
            record, wait = world.records.nodes.get(node.name), blocked.get(node.name)
            if not record or not world.goals[node.name].needs_transition(record):
                continue
            if record.cordoned or record.phase != "steady":
                under_way.append((node, wait))
            else:
                waiting[wait.reason if wait else "it is next"].append(node.name)
        if left := len(under_way) + sum(map(len, waiting.values())):
            first = under_way[0][0].name if under_way else next(iter(waiting.values()))[0]
            cause = world.goals[first].cause(world.records.nodes[first])
            failing = {node.name for node, _ in under_way if world.records.nodes[node.name].failure}
            under_way.sort(key=lambda each: each[0].name not in failing)
            total = len(pool.nodes)
            yield RolloutProgress(pool.name, cause, total, total - left, under_way, waiting, failing)
