"""What the pages of jobs and of nodes show."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Generic, NamedTuple, TypeVar

from fastapi import Query

from reconciler.control.inspecting import reads
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Started
from reconciler.model.gpu_map import condition
from reconciler.model.jobs import project_of
from reconciler.model.names import natural_key
from reconciler.model.selector_syntax import parse_selector
from reconciler.model.selectors import selects
from reconciler.planning import queries
from reconciler.reports.views import job_state, listed_jobs
from reconciler.server.auth import HttpError
from reconciler.server.dashboard.map_shapes import NODES_PER_BLOCK
from reconciler.server.dashboard.overview import palette_of, pool_maps, project_subtree
from reconciler.server.view_cache import CachedView

T = TypeVar("T")
QueryCount = Annotated[int, Query(ge=0, le=2**62)]

STATES = ("pending", "stopping", "running", "failed", "suspended", "cancelled", "succeeded")
_MOST_EVENTS = 200


class Page(NamedTuple, Generic[T]):
    """One page of a long list."""

    items: Sequence[T]
    number: int
    pages: int
    total: int


def _page(items: Sequence[T], number: int) -> Page[T]:
    """A page is as long as a block of the map, so that each block links to one page."""
    pages = max(-(-len(items) // NODES_PER_BLOCK), 1)
    number = min(max(number, 1), pages)
    return Page(items[(number - 1) * NODES_PER_BLOCK : number * NODES_PER_BLOCK], number, pages, len(items))


def jobs(
    cached: CachedView, state: str = "", project: str = "", name: str = "", page: QueryCount = 1
) -> dict[str, object]:
    within = project_subtree(cached, project)
    named = [
        (job, found)
        for job, found in cached.memo("jobs", lambda: _in_order(cached))
        if name.strip().lower() in job.lower() and (not project or project_of(job) in within)
    ]
    shown = _page([job for job, found in named if state in ("", found)], page)
    views = {each.job: each for each in cached.view.job_views(shown.items)}
    return {
        "page": shown,
        "rows": [views[job] for job in shown.items],
        "queued": cached.timeline().queued,
        "counts": dict.fromkeys(STATES, 0) | Counter(found for _, found in named),
        "state": state,
        "project": project,
        "text": name,
        "palette": palette_of(cached),
    }


def _in_order(cached: CachedView) -> list[tuple[str, str]]:
    """A project's pending jobs are in the order of its queue."""
    world, found = cached.view.world, []
    turns = queries.places_in_turn(world)
    for job_id in listed_jobs(world):
        job, record = world.jobs.get(job_id), world.records.jobs.get(job_id)
        state = job_state(job, record)
        place = (-job.terms.priority, record.first_seen) if job and record and state == "pending" else (0, 0)
        if job_id in turns:
            place = place[0], turns[job_id]
        order = (STATES.index(state), natural_key(project_of(job_id)), place, natural_key(job_id))
        found.append((order, job_id, state))
    return [(job_id, state) for _, job_id, state in sorted(found)]


def job(
    cached: CachedView, project: str, name: str, attempt: QueryCount = 0, replica: QueryCount = 0
) -> dict[str, object]:
    """A job that has been removed still has its events and its output."""
    view, job_id = cached.view, f"{project}/{name}"
    events = cached.read(reads.events, job_id, limit=_MOST_EVENTS)
    is_listed = job_id in listed_jobs(view.world)
    if not (is_listed or events):
        raise HttpError(404, f"there is no job {job_id!r}")
    log = view.backend.events(job_id, limit=_MOST_EVENTS) if view.backend else []
    starts = [each.event for each in log if isinstance(each.event, Started)]
    record = view.world.records.jobs.get(job_id)
    latest = record.attempts if record else starts[-1].attempt if starts else 0
    shown = attempt if 0 < attempt <= latest else latest
    replicas = {each.attempt: len(each.placements) for each in starts}.get(shown, 1)
    return {
        "job": job_id,
        "why": cached.read(reads.explain, job_id) if is_listed else None,
        "events": events[::-1],
        "attempts": range(latest, max(latest - 50, 0), -1),
        "chosen": attempt,
        "attempt": shown,
        "replicas": replicas,
        "replica": min(max(replica, 0), replicas - 1),
        "palette": palette_of(cached),
    }


def nodes(
    cached: CachedView, selector: str = "", pool: str = "", out: str = "", page: QueryCount = 1
) -> dict[str, object]:
    """The pool `-` is no pool."""
    pools, problem = cached.memo("pools", lambda: pool_maps(cached)), None
    found = [each for one in pools if pool in ("", one.name or "-") for each in one.nodes]
    try:
        wanted = parse_selector(selector, cached.view.desired.label_types)
        found = [x for x in found if selects(wanted, x.node.labels) and (not out or condition(x.node))]
    except ReconcilerError as error:
        found, problem = [], error
    return {
        "page": _page(found, page),
        "all_nodes": len(cached.nodes),
        "pools": pools,
        "selector": selector,
        "pool": pool,
        "out": out,
        "problem": problem,
        "palette": palette_of(cached),
    }


def node(cached: CachedView, name: str) -> dict[str, object]:
    if name not in cached.nodes:
        raise HttpError(404, f"there is no node {name!r}")
    why = cached.read(reads.explain, name)
    return {"mapped": cached.nodes[name], "why": why, "palette": palette_of(cached)}
