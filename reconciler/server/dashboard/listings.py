"""What the pages of jobs and of nodes show."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Generic, NamedTuple, TypeVar

from fastapi import Query

from reconciler.model.jobs import project_of
from reconciler.model.names import natural_key
from reconciler.model.people import Caller
from reconciler.planning import queries
from reconciler.reports.views import job_state, listed_jobs
from reconciler.server.dashboard.map_shapes import NODES_PER_BLOCK
from reconciler.server.dashboard.overview import palette_of, project_subtree
from reconciler.server.view_cache import CachedView

T = TypeVar("T")
QueryCount = Annotated[int, Query(ge=0, le=2**62)]

STATES = ("pending", "stopping", "running", "failed", "suspended", "cancelled", "succeeded")
_GROUPS = ("Your jobs", "In your projects", "In other projects")


class Page(NamedTuple, Generic[T]):
    """One page of a long list."""

    items: Sequence[T]
    number: int
    pages: int
    total: int


def page_of(items: Sequence[T], number: int) -> Page[T]:
    """A page is as long as a block of the map, so that each block links to one page."""
    pages = max(-(-len(items) // NODES_PER_BLOCK), 1)
    number = min(max(number, 1), pages)
    return Page(items[(number - 1) * NODES_PER_BLOCK : number * NODES_PER_BLOCK], number, pages, len(items))


def jobs(
    cached: CachedView,
    caller: Caller,
    state: str = "",
    project: str = "",
    name: str = "",
    owner: str = "",
    page: QueryCount = 1,
) -> dict[str, object]:
    """The caller's own jobs come first, and then those of their projects. The queue keeps each project's order."""
    world, within = cached.view.world, project_subtree(cached, project)
    own_projects = set(caller.projects(world.desired) if caller.role != "read" else ())
    named = [
        (job, found)
        for job, found in cached.memo("jobs", lambda: _in_order(cached))
        if name.strip().lower() in job.lower()
        and (not project or project_of(job) in within)
        and (not owner or world.owner_of(job) == owner)
    ]

    def group_of(job: str) -> int:
        if project_of(job) not in own_projects:
            return 2
        return 0 if state != "pending" and world.owner_of(job) == caller.name else 1

    ids = [job for job, found in named if state in ("", found)]
    shown = page_of(sorted(ids, key=group_of) if own_projects else ids, page)
    views = {each.job: each for each in cached.view.job_views(shown.items)}
    return {
        "page": shown,
        "rows": [views[job] for job in shown.items],
        "idle": {job for job in shown.items if is_marked_idle(cached, job)},
        "queued": cached.timeline().queued,
        "counts": dict.fromkeys(STATES, 0) | Counter(found for _, found in named),
        "state": state,
        "project": project,
        "text": name,
        "owner": owner,
        "owners": cached.memo("owners", lambda: sorted({job.owner for job in world.jobs.values()} - {""})),
        "groups": {job: _GROUPS[group_of(job)] for job in shown.items if own_projects},
        "jobs": world.jobs,
        "children": children_of(cached),
        "palette": palette_of(cached),
    }


def is_marked_idle(cached: CachedView, job_id: str) -> bool:
    record = cached.view.world.records.jobs.get(job_id)
    return bool(record and record.attempt and record.attempt.idle_for and record.is_running)


def children_of(cached: CachedView) -> dict[str, list[str]]:
    """By a job or a matrix, the jobs and matrices that name it in `after`."""

    def find() -> dict[str, list[str]]:
        found: defaultdict[str, set[str]] = defaultdict(set)
        for job_id, job in cached.view.world.jobs.items():
            for parent in job.after:
                found[parent.job].add(job.matrix or job_id)
        return {parent: sorted(children, key=natural_key) for parent, children in found.items()}

    return cached.memo("children", find)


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
