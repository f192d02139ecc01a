"""The routes that agents call."""

from fastapi import APIRouter, Depends, Request, Response
from starlette.concurrency import run_in_threadpool

from reconciler.server import bodies
from reconciler.server.auth import Refusal, require
from reconciler.server.limits import Allowance
from reconciler.store.access import AlreadyJoined
from reconciler.wire import join

LARGER = {join.SYNC_PATH: Allowance(16 << 20, "node")}
"""For `BodyLimit`."""

router = APIRouter(tags=["agents"])


@router.post(join.JOIN_PATH, status_code=204, dependencies=[Depends(require("agent"))])
async def join_node(request: Request) -> Response:
    """Registers the credential that a node has made for itself."""
    asked = await bodies.read(request, join.Join, join.VERSION)
    try:
        await run_in_threadpool(request.app.state.access.join, asked.node, asked.id, asked.digest)
    except AlreadyJoined as error:
        raise Refusal(409, error.message, error.hint) from None
    return Response(status_code=204)
