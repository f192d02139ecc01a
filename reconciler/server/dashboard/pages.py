"""The dashboard's routes. A page is a template, and a function that gets its values from the cached view.

The function's other parameters are those of the URL. A page updates itself by asking for its own address
again, so each is rendered once for each view, however many browsers have it open.

For a user, each value that holds free text about jobs first goes through the function that `_add_page` is given for
it, from `control.inspecting.hiding`. So each user has a rendering of their own.
"""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool

from reconciler.control.inspecting import hiding
from reconciler.model.errors import ReconcilerError
from reconciler.server.auth import HttpError
from reconciler.server.dashboard import (
    calendar_page,
    charts,
    events_page,
    job_actions,
    job_output,
    job_page,
    listings,
    node_pages,
    overview,
    sign_in,
)
from reconciler.server.dashboard.rendering import CompressedBody, render, send
from reconciler.server.dashboard.sessions import Sessions
from reconciler.server.view_cache import CachedView

_LOGS_AT_ONCE = 8  # each may hold a thread until its agent answers

_Hiding = Mapping[str, Callable[[Any, hiding.Projects], object]]  # by the name of a template's value

router = APIRouter(include_in_schema=False)


def add_dashboard(app: FastAPI) -> None:
    app.state.sessions = Sessions(app.state.access)
    app.state.log_turns = asyncio.Semaphore(_LOGS_AT_ONCE)
    app.include_router(sign_in.router)
    app.include_router(router)
    app.include_router(job_output.router)
    app.include_router(job_actions.router)


def _add_page(
    path: str,
    section: str,
    template: str,
    values: Callable[..., dict[str, object]],
    *,
    hide: _Hiding,
    is_slow: Callable[..., bool] | None = None,
) -> None:
    """`is_slow` is given the URL's parameters, and says whether other pages must not wait for this one."""
    is_personal = "caller" in inspect.signature(values).parameters

    async def show(request: Request, **arguments: object) -> Response:
        state, query = request.app.state, request.scope["query_string"].decode("latin-1")
        address = request.scope["raw_path"].decode("latin-1") + (f"?{query}" if query else "")
        try:
            caller = await run_in_threadpool(state.sessions.check, request)
        except HttpError as refusal:
            return sign_in.form(request, refusal, address)

        def page(cached: CachedView) -> CompressedBody:
            status = state.server.with_server_status(cached.overview.status)
            seen_at = status.attempted and status.attempted.at
            own = state.server.projects_of(caller) if caller.role == "user" else None

            personal = {"caller": caller} if is_personal else {}
            member = caller.name if caller.role == "user" else ""

            def rendered() -> CompressedBody:
                found = values(cached, **personal, **arguments) | {"status": status, "member": member}
                return render(
                    template, section=section, **(found if own is None else _hidden(found, hide, own))
                )

            estimates = section == "Jobs" and cached.view.estimates.version
            return cached.memo(
                (
                    address,
                    own,
                    member,
                    *personal.values(),
                    estimates,
                    status.trouble,
                    seen_at,
                    status.warnings,
                    status.held_back,
                ),
                rendered,
            )

        use = state.view_cache.use_apart if is_slow and is_slow(**arguments) else state.view_cache.use
        try:
            return send(request, await use(page))
        except (HttpError, ReconcilerError) as error:
            failure = render("failure.html", section=section, status=None, error=error)
            return send(request, failure, error.status if isinstance(error, HttpError) else 503)

    # FastAPI finds a route's parameters in its signature.
    first, *rest = inspect.signature(values).parameters.values()
    vars(show)["__signature__"] = inspect.Signature(
        [first.replace(name="request", annotation=Request), *(each for each in rest if each.name != "caller")]
    )
    router.get(path)(show)


def _hidden(values: dict[str, object], hide: _Hiding, own: hiding.Projects) -> dict[str, object]:
    rules = {"status": hiding.in_status, **hide}
    changed = {name: rule(values[name], own) for name, rule in rules.items() if values[name]}
    return values | changed | {"own_projects": own}


_EVENTS: _Hiding = {"events": hiding.in_events}
_WHY: _Hiding = {"why": hiding.in_explanation}
_add_page("/", "Overview", "overview.html", overview.overview, hide=_EVENTS)
_add_page("/jobs", "Jobs", "jobs.html", listings.jobs, hide={"rows": hiding.in_jobs})
_add_page("/jobs/{project}/{name}", "Jobs", "job.html", job_page.job, hide={**_WHY, **_EVENTS})
_add_page("/events", "Events", "events.html", events_page.events_page, hide=_EVENTS)
_add_page("/nodes", "Nodes", "nodes.html", node_pages.nodes, hide={})
_add_page("/nodes/{name}", "Nodes", "node.html", node_pages.node, hide=_WHY)
_add_page("/usage", "Usage", "usage.html", charts.usage_page, hide={}, is_slow=charts.may_be_long)
_add_page("/calendar", "Calendar", "calendar.html", calendar_page.calendar, hide={})
