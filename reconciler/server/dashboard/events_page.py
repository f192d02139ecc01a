"""What the events page shows."""

from reconciler.model.jobs import project_of
from reconciler.model.views import EventView
from reconciler.reports.happenings import Wanted
from reconciler.server.auth import HttpError
from reconciler.server.dashboard.events import read_page
from reconciler.server.dashboard.listings import QueryCount
from reconciler.server.dashboard.overview import project_subtree
from reconciler.server.view_cache import CachedView

_LINES_A_PAGE = 50

KINDS = {
    "displaced": "Displacements",
    "failed": "Failures",
    "jobs": "Jobs",
    "nodes": "Nodes",
    "cluster": "Revisions and the cluster",
    "all": "Every entry of the log",
}
_FAILURES = ("failed", "refused", "vanished", "lost", "strand", "cutoff")


def events_page(
    cached: CachedView, kind: str = "", project: str = "", name: str = "", before: QueryCount = 0
) -> dict[str, object]:
    """`name` is a job's id or a node's name, or else part of one."""
    if kind and kind not in KINDS:
        raise HttpError(404, f"there is no kind of event {kind!r}", f"Use {', '.join(KINDS)}.")
    text, within = name.strip(), project_subtree(cached, project)
    job, node = text * (text in cached.view.world.records.jobs), text * (text in cached.nodes)

    def accepts(event: EventView) -> bool:
        return (
            _is_of_kind(event, kind)
            and text.lower() in (event.job or event.node or "").lower()
            and (not project or project_of(event.job or "") in within)
        )

    wanted = Wanted(accepts, routine=bool(job or node), every_entry=kind == "all")
    page = read_page(cached, wanted, _LINES_A_PAGE, before, job, node)
    return {
        "events": page.lines,
        "older": page.older,
        "before": before,
        "kinds": KINDS,
        "kind": kind,
        "projects": sorted(cached.view.desired.projects),
        "project": project,
        "text": name,
    }


def _is_of_kind(event: EventView, kind: str) -> bool:
    match kind:
        case "displaced":
            return event.type == "displace"
        case "failed":
            return event.type in _FAILURES
        case "jobs":
            return bool(event.job)
        case "nodes":
            return bool(event.node)
        case "cluster":
            return not (event.job or event.node)
    return True
