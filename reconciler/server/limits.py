"""Bounds the body of every request. FastAPI reads a body before it checks the token, so this goes first."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reconciler.model.quantities import format_size
from reconciler.server.auth import HttpError, admit, bearer_token
from reconciler.wire.tokens import Role

SMALL = 64 << 10


class SizeLimit(NamedTuple):
    """The largest body that one path takes."""

    size: int
    role: Role | None  # who may send more than SMALL; None where the body itself is signed


class BodyLimit:
    """Middleware that refuses a large or stalled body. A path in `larger` covers all that is below it."""

    def __init__(self, app: ASGIApp, larger: Mapping[str, SizeLimit] = {}, patience: float = 60) -> None:
        self._app = app
        self._larger = sorted(larger.items(), key=lambda item: -len(item[0]))
        self._patience = patience  # for each piece of a body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            unread = [await self._read(scope, receive)]
        except HttpError as refusal:
            await refusal.response()(scope, receive, send)
            return

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        if unread[0]["type"] == "http.request":
            await self._app(scope, replay, send)

    async def _read(self, scope: Scope, receive: Receive) -> Message:
        """The whole body as one message, or the message that the client has disconnected."""
        declared = Headers(scope=scope).get("content-length", "")
        limit = await self._admit(scope, int(declared) if declared.isdecimal() else 0, SMALL)
        body = bytearray()
        while True:
            try:
                async with asyncio.timeout(self._patience):
                    message = await receive()
            except TimeoutError:
                raise HttpError(408, "the request's body stopped arriving", "Try again.") from None
            if message["type"] != "http.request":
                return message
            body += message.get("body", b"")
            limit = await self._admit(scope, len(body), limit)
            if not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}

    async def _admit(self, scope: Scope, size: int, limit: int) -> int:
        """The limit from here on."""
        if size <= limit:
            return limit
        size_limit = self._size_limit(scope["path"])
        if size_limit.role:
            token = bearer_token(Headers(scope=scope))
            await admit(scope["app"].state.access, token, size_limit.role)
        if size > size_limit.size:
            raise HttpError(
                413, f"the request is over its limit of {format_size(size_limit.size)}", "Send less."
            )
        return size_limit.size

    def _size_limit(self, path: str) -> SizeLimit:
        covering = (each for top, each in self._larger if f"{path}/".startswith(f"{top.rstrip('/')}/"))
        return next(covering, SizeLimit(SMALL, None))
