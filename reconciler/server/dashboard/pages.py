"""The routes of the pages. A page updates itself by asking for its own address again."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from reconciler.model.errors import ReconcilerError
from reconciler.server.auth import Refusal
from reconciler.server.dashboard import charts, listings, overview, sign_in
from reconciler.server.dashboard.rendering import HEADERS, CompressedBody, render, send
from reconciler.server.dashboard.sessions import Sessions
from reconciler.server.parts import CurrentServer
from reconciler.server.view_cache import CachedView

Count = Annotated[int, Query(ge=0, le=2**62)]

_LOGS_AT_ONCE = 8  # each may hold a thread until its agent answers

router = APIRouter(include_in_schema=False)


def add_dashboard(app: FastAPI) -> None:
    app.state.sessions = Sessions(app.state.access)
    app.state.log_turns = asyncio.Semaphore(_LOGS_AT_ONCE)
    app.include_router(sign_in.router)
    app.include_router(router)


async def _show(
    request: Request, section: str, template: str, values: Callable[[CachedView], dict[str, object]]
) -> Response:
    state, query = request.app.state, request.scope["query_string"].decode("latin-1")
    address = request.scope["raw_path"].decode("latin-1") + (f"?{query}" if query else "")
    try:
        await run_in_threadpool(state.sessions.check, request)
    except Refusal as refusal:
        return sign_in.form(request, refusal, address)

    def page(cached: CachedView) -> CompressedBody:
        status = state.server.with_server_status(cached.overview.status)
        key = (address, status.trouble, status.attempted and status.attempted.at, status.warnings)
        found: CompressedBody = cached.memo(
            key, lambda: render(template, section=section, status=status, **values(cached))
        )
        return found

    try:
        return send(request, await state.view_cache.use(page))
    except (Refusal, ReconcilerError) as error:
        failure = render("failure.html", section=section, status=None, error=error)
        return send(request, failure, error.status if isinstance(error, Refusal) else 503)


@router.get("/")
async def front(request: Request, project: str = "") -> Response:
    return await _show(
        request, "Overview", "overview.html", lambda cached: overview.overview(cached, project)
    )


@router.get("/jobs")
async def jobs(
    request: Request, state: str = "", project: str = "", name: str = "", page: Count = 1
) -> Response:
    return await _show(
        request, "Jobs", "jobs.html", lambda cached: listings.jobs(cached, state, project, name, page)
    )


@router.get("/jobs/{project}/{name}")
async def job(request: Request, project: str, name: str, attempt: Count = 0, replica: Count = 0) -> Response:
    return await _show(
        request,
        "Jobs",
        "job.html",
        lambda cached: listings.job(cached, f"{project}/{name}", attempt, replica),
    )


@router.get("/jobs/{project}/{name}/output")
async def output(
    request: Request,
    server: CurrentServer,
    project: str,
    name: str,
    attempt: Count = 1,
    replica: Count = 0,
    offset: Count = 0,
) -> Response:
    """A piece of it, as bytes that no browser takes for a page."""
    await run_in_threadpool(request.app.state.sessions.check, request)
    async with request.app.state.log_turns:
        chunk = await run_in_threadpool(
            lambda: server.backend().read_log(f"{project}/{name}", attempt, replica, offset)
        )
    return Response(bytes(chunk), 200, HEADERS | {"Next-Offset": str(chunk.next_offset)}, "text/plain")


@router.get("/nodes")
async def nodes(
    request: Request, selector: str = "", pool: str = "", out: str = "", page: Count = 1
) -> Response:
    return await _show(
        request, "Nodes", "nodes.html", lambda cached: listings.nodes(cached, selector, pool, bool(out), page)
    )


@router.get("/nodes/{name}")
async def node(request: Request, name: str) -> Response:
    return await _show(request, "Nodes", "node.html", lambda cached: listings.node(cached, name))


@router.get("/usage")
async def usage(request: Request, since: str = "") -> Response:
    return await _show(request, "Usage", "usage.html", lambda cached: charts.usage_page(cached, since))
