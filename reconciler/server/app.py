"""The HTTP application: its routes, and errors that all have one shape."""

import logging

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.model.diagnostics import InvalidInput
from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Forbidden
from reconciler.server import (
    access_routes,
    agent_routes,
    apply_routes,
    job_routes,
    monitoring_routes,
    openapi,
    upload_routes,
    webhook,
)
from reconciler.server.auth import HttpError, require
from reconciler.server.bodies import answer
from reconciler.server.context import ServerContext
from reconciler.server.dashboard.failures import failure_page, is_for_a_browser, no_such_page
from reconciler.server.dashboard.pages import add_dashboard
from reconciler.server.limits import BodyLimit, SizeLimit
from reconciler.server.read_routes import read_router
from reconciler.server.shared_estimates import EstimateWorker, SharedEstimates
from reconciler.server.stream_routes import stream_router
from reconciler.server.view_cache import ViewCache
from reconciler.store.access import AccessStore
from reconciler.wire.api import PREFIX, VERSION, Failure

_LARGEST_REPO = 256 << 20
_log = logging.getLogger("reconciler")


def build_app(server: ServerContext, access: AccessStore, agents: AgentsBackend | None) -> ASGIApp:
    app = FastAPI(title="reconciler", version=str(VERSION), openapi_url=None, redirect_slashes=False)
    app.state.server, app.state.access, app.state.agents = server, access, agents
    larger = {
        f"{PREFIX}/apply": SizeLimit(_LARGEST_REPO, "admin"),
        webhook.PATH: SizeLimit(webhook.LARGEST, None),
    }
    app.add_middleware(
        BodyLimit,
        larger=larger
        | job_routes.LARGER
        | agent_routes.BODY_LIMITS
        | access_routes.LARGER
        | upload_routes.BODY_LIMITS,
    )
    worker = EstimateWorker(lambda: server.controller.wait_until_idle())
    app.state.view_cache = ViewCache(lambda: server.view(estimates=SharedEstimates(worker, is_polled=True)))
    app.include_router(read_router(server, app.state.view_cache, SharedEstimates(worker, is_polled=False)))
    for module in (job_routes, apply_routes, access_routes, upload_routes, webhook, monitoring_routes):
        app.include_router(module.router)
    app.include_router(stream_router(server, agents))
    add_dashboard(app)
    if agents:
        app.include_router(agent_routes.router)
        app.include_router(upload_routes.agent_router)
    else:

        @app.post(f"{PREFIX}/agent/{{action}}", include_in_schema=False)
        async def no_agents() -> None:
            raise HttpError(
                404, "this server takes no agents", "It was started with --local or --kubernetes."
            )

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", tags=["health"])
    async def health() -> Response:
        """Anyone may call it. It is 503 while the loop can't act."""
        if server.controller.trouble:
            raise HttpError(503, "the server can't act", "`reconciler status` says why.")
        return answer({"status": "ok"})

    @app.get("/openapi.json", include_in_schema=False, dependencies=[Depends(require("read", "user"))])
    def description() -> Response:
        return openapi.document(app)

    for kind in (HttpError, ReconcilerError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _failure)
    return agent_routes.SyncShortcut(app, _failure) if agents else app


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HttpError) and not is_for_a_browser(request):
        return error.response()
    status = 400
    if isinstance(error, HttpError):
        status, failure = error.status, Failure(error.message, error.hint)
    elif isinstance(error, ReconcilerError):
        status = 403 if isinstance(error, Forbidden) else 400
        failure = Failure(
            error.message, error.hint, error.diagnostics if isinstance(error, InvalidInput) else ()
        )
    elif isinstance(error, RequestValidationError):
        causes = "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
        failure = Failure(f"the request isn't valid ({causes})", "See /openapi.json.")
    elif isinstance(error, HTTPException):
        status = error.status_code
        if status == 404 and is_for_a_browser(request):
            return no_such_page(request)
        failure = Failure(f"{error.detail}: {request.url.path}", "See /openapi.json.")
    else:
        _log.error(f"{request.method} {request.url.path} failed", exc_info=error)
        status, failure = 500, Failure("the server failed", "Its log has the cause.")
    return failure_page(request, failure, status) if is_for_a_browser(request) else answer(failure, status)
