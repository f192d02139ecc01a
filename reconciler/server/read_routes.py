"""Makes a GET route of each read in `control.inspecting.reads`. It answers what `-o json` prints."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, get_args, get_origin

from fastapi import APIRouter, Depends, Query, Response
from starlette.concurrency import run_in_threadpool

from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.control.inspecting.estimates import Estimates
from reconciler.control.inspecting.reads import READS, Read
from reconciler.server.auth import require
from reconciler.server.bodies import answer
from reconciler.server.context import ServerContext
from reconciler.server.openapi import described
from reconciler.server.view_cache import CachedView, ViewCache
from reconciler.wire.access import Grant
from reconciler.wire.api import PREFIX

_LONGEST_FETCH = 30.0  # seconds; a command waits twice as long for an answer


def read_router(server: ServerContext, cache: ViewCache, estimates: Estimates) -> APIRouter:
    router = APIRouter(
        prefix=PREFIX,
    )
    for read in READS.values():
        router.get(
            f"/{read.path}",
            tags=list(read.roles),
            name=read.compute.__name__,
            description=inspect.getdoc(read.compute),
            openapi_extra=described(read.signature.return_annotation),
        )(_endpoint(read, server, cache, estimates))
    return router


def _endpoint(
    read: Read[..., Any], server: ServerContext, cache: ViewCache, estimates: Estimates
) -> Callable[..., Awaitable[Response]]:
    async def endpoint(grant: Grant, **query: object) -> Response:
        def respond(view: ClusterView | CachedView) -> Response:
            result = server.with_server_status(view.read(read, **query))
            if grant.role == "user":
                result = read.hide(result, server.projects_of(grant.caller))
            return answer(result)

        if query.get("fetch") and server.follower:
            await run_in_threadpool(server.follower.catch_up, _LONGEST_FETCH)
        if read.cached:
            return await cache.use(respond)
        return await run_in_threadpool(lambda: respond(server.view(grant.caller, estimates)))

    # FastAPI finds a route's parameters in its signature.
    admitted = Annotated[Grant, Depends(require(*read.roles))]
    parameters = [_in_query(each) for each in read.signature.parameters.values()]
    parameters.append(inspect.Parameter("grant", inspect.Parameter.KEYWORD_ONLY, annotation=admitted))
    vars(endpoint)["__signature__"] = inspect.Signature(parameters, return_annotation=Response)
    return endpoint


def _in_query(parameter: inspect.Parameter) -> inspect.Parameter:
    """With the bounds of its `msgspec.Meta`, if it has one."""
    kind, query = parameter.annotation, Query()
    if get_origin(kind) is Annotated:
        kind, bounds = get_args(kind)
        query = Query(gt=bounds.gt, ge=bounds.ge, lt=bounds.lt, le=bounds.le)
    return parameter.replace(annotation=Annotated[kind, query])
