"""The routes that agents call. An agent that waits for news holds no thread."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from starlette.concurrency import run_in_threadpool

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.server import bodies
from reconciler.server.auth import Refusal, authorize, bearer_token, require
from reconciler.server.limits import Allowance
from reconciler.store.access import AlreadyJoined, RevokedCredential
from reconciler.wire import join, sync
from reconciler.wire.access import Grant

LARGER = {join.SYNC_PATH: Allowance(8 << 20, "node")}
"""For `BodyLimit`."""

router = APIRouter(tags=["agents"])


@router.post(join.JOIN_PATH, status_code=204, dependencies=[Depends(require("agent"))])
async def join_node(request: Request) -> Response:
    """Registers the credential that a node has made for itself. 409: the name is taken; 410: it was revoked."""
    asked = await bodies.read(request, join.Join, join.VERSION)
    try:
        await run_in_threadpool(request.app.state.access.join, asked.node, asked.id, asked.digest)
    except (AlreadyJoined, RevokedCredential) as error:
        raise Refusal(409 if isinstance(error, AlreadyJoined) else 410, error.message, error.hint) from None
    return Response(status_code=204)


@router.post(join.SYNC_PATH)
async def sync_node(request: Request, grant: Annotated[Grant, Depends(require("node"))]) -> Response:
    """Takes a node's report at once, and answers when there is news for it or a heartbeat is due.

    The credential alone says which node this is.
    """
    agents: AgentsBackend = request.app.state.agents
    asked = await bodies.read(request, sync.SyncRequest, sync.VERSION)
    reply = agents.sync(grant.name, asked)
    if not reply.is_news:
        await _wait_for_news(agents, grant.name, reply)
        tag, reply = reply.tag, agents.sync(grant.name, asked)
        if reply.tag != tag:  # it may hold secrets, and the node may have been revoked meanwhile
            await run_in_threadpool(
                authorize, request.app.state.access, bearer_token(request.headers), "node"
            )
    return bodies.answer(reply)


async def _wait_for_news(agents: AgentsBackend, node: str, reply: sync.SyncReply) -> None:
    loop, stirred = asyncio.get_running_loop(), asyncio.Event()

    def stir() -> None:
        with suppress(RuntimeError):  # the server has just stopped
            loop.call_soon_threadsafe(stirred.set)

    unwatch = agents.watch(node, stir)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(sync.HEARTBEAT):
                while not agents.has_news_for(node, reply):
                    await stirred.wait()
                    stirred.clear()
    finally:
        unwatch()
