"""WebSockets to the server's relay (`wire.relay`), for commands and for agents.

They all run on one event loop, in a thread of its own. The blocking client of `websockets` can't receive while a send
is blocked, so a command whose input and output are both large would never finish.
"""

import asyncio
import ssl
from contextlib import suppress
from typing import Any

import httpx
import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from reconciler.client.connection import Refused, Unavailable, check_url, refusal, unreachable
from reconciler.client.trust import is_certificate_error, pinned_context
from reconciler.model.errors import ReconcilerError
from reconciler.wire import relay
from reconciler.wire.streams import Stream, StreamCut, exit_code_of
from reconciler.wire.tokens import Token

_CONNECT_SECONDS = 10.0
_OPEN_SECONDS = 120.0  # for the server's answer


def open_stream(url: str, token: str, path: str, opening: msgspec.Struct) -> Stream:
    """Returns once the server has reached the node, or raises its refusal."""
    first = msgspec.json.encode(opening)
    if len(first) > relay.LARGEST_MESSAGE:
        raise ReconcilerError("the command or the path is too long", "Put a long command into a script.")

    async def opened() -> relay.Pipe:
        pipe = await dial(url, token, path)
        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                await pipe.send(first)
                exit_code_of(relay.unpacked(await pipe.receive()))
        except BaseException as error:
            pipe.close()
            if isinstance(error, TimeoutError):
                raise Unavailable(f"{url} didn't answer in time", "Try again.") from None
            raise
        if isinstance(opening, relay.Opening) and relay.has_terminal(opening.operation):
            pipe.mind_silence()
        return pipe

    loop = relay.event_loop()
    return relay.BlockingStream(asyncio.run_coroutine_threadsafe(opened(), loop).result(), loop)


async def dial(url: str, token: str, path: str) -> "_WebSocketPipe":
    """By the rules of `connection.connect`: the pin or the system's authorities, no proxy, and no redirect."""
    address, parsed = check_url(url), Token.parse(token)
    shown = str(address).rstrip("/")
    try:
        if address.scheme == "http":
            return await _connect(address, path, parsed, None)
        try:
            return await _connect(address, path, parsed, pinned_context(parsed.pin))
        except OSError as error:
            if not is_certificate_error(error):
                raise
        return await _connect(address, path, parsed, ssl.create_default_context())
    except InvalidStatus as answer:
        response = answer.response
        refused = refusal(shown, response.status_code, response.reason_phrase, bytes(response.body))
        if isinstance(refused, Refused) and not response.body:
            hint = "Upgrade the server. A proxy in front of it must pass WebSockets on."
            raise ReconcilerError(f"{shown} opens no streams: it answered {refused.status}", hint) from None
        raise refused from None
    except (OSError, WebSocketException) as error:
        raise unreachable(shown, error) from error


class _ConnectOnce(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc


async def _connect(
    address: httpx.URL, path: str, token: Token, context: ssl.SSLContext | None
) -> "_WebSocketPipe":
    secure: dict[str, Any] = {"ssl": context} if context else {}
    target = address.copy_with(scheme="wss" if context else "ws", path=address.path.rstrip("/") + path)
    connection = await _ConnectOnce(
        str(target),
        additional_headers={"Authorization": f"Bearer {token.text}"},
        proxy=None,
        compression=None,
        open_timeout=_CONNECT_SECONDS,
        ping_interval=relay.PING_SECONDS,
        ping_timeout=None,
        max_size=relay.LARGEST_MESSAGE,
        max_queue=4,
        **secure,
    )
    return _WebSocketPipe(connection)


class _WebSocketPipe:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection
        self._signs_of_life: asyncio.Task[None] | None = None

    def mind_silence(self) -> None:
        async def send_signs_of_life() -> None:
            with suppress(StreamCut):
                while True:
                    await asyncio.sleep(relay.PING_SECONDS)
                    await self.send(b"")

        self._signs_of_life = asyncio.create_task(send_signs_of_life())

    async def send(self, message: bytes) -> None:
        try:
            await self._connection.send(message)
        except ConnectionClosed:
            raise _cut_off() from None

    async def receive(self) -> bytes:
        return await relay.next_message(self._receive_any, minds_silence=self._signs_of_life is not None)

    async def _receive_any(self) -> bytes:
        try:
            return await self._connection.recv(decode=False)
        except ConnectionClosed:
            raise _cut_off() from None

    def close(self) -> None:
        """With no closing handshake, which would queue behind data that the other end may never read."""
        self._connection.transport.abort()
        if self._signs_of_life:
            self._signs_of_life.cancel()


def _cut_off() -> StreamCut:
    return StreamCut("the connection to the server was lost", "The job itself goes on.")
