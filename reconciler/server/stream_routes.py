"""The server's side of the relay (`wire.relay`): WebSockets from people and from nodes.

A stream through an agent holds no thread once it is open. Access is checked when a stream is opened, and again every
few seconds, so a stream ends soon after its token is revoked or its member removed.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.control.inside.session_log import SessionLog, commit_session
from reconciler.control.inside.targets import find_target
from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Forbidden
from reconciler.server.auth import HttpError, admit, bearer_token
from reconciler.server.context import ServerContext
from reconciler.wire import relay
from reconciler.wire.access import Grant
from reconciler.wire.streams import ReadFolder, Stream, StreamCut, StreamEnd, StreamRequest, exit_code_of
from reconciler.wire.tokens import Role

T = TypeVar("T")

STREAMS_PER_CALLER = 128
_CHECK_SECONDS = 2.0
_FIRST_MESSAGE_SECONDS = 30.0
_LAST_WORD_SECONDS = 2.0


class _Allowed(NamedTuple):
    request: StreamRequest
    check_again: Callable[[], None]


def stream_router(server: ServerContext, agents: AgentsBackend | None) -> APIRouter:
    router, streams = APIRouter(), _Streams(server)
    sessions = SessionLog(lambda event: server.controller.change(partial(commit_session, event=event)))

    def allow_person(grant: Grant, message: bytes) -> _Allowed:
        asked = _read(message, relay.Opening)
        target = find_target(server.view(grant.caller), asked.job, asked.replica, asked.operation)
        sessions.add(target)

        def check_again() -> None:
            if accepted := server.controller.accepted:
                target.check_access(accepted.desired)

        return _Allowed(target.request, check_again)

    @router.websocket(relay.OPEN_PATH)
    async def open_stream(socket: WebSocket) -> None:
        await streams.serve(socket, "user", allow_person)

    if agents is None:
        return router

    def allow_node(grant: Grant, message: bytes) -> _Allowed:
        request = _read(message, StreamRequest)

        def check() -> None:
            is_a_read = isinstance(request.operation, ReadFolder)
            if not (is_a_read and agents.has_attempt_on(grant.name, request.job, request.job_serial)):
                raise Forbidden(f"node {grant.name} may only read the folder of a job that is placed on it")

        check()
        return _Allowed(request, check)

    @router.websocket(relay.NODE_OPEN_PATH)
    async def open_stream_for_node(socket: WebSocket) -> None:
        await streams.serve(socket, "node", allow_node)

    @router.websocket(relay.ANSWER_PATH)
    async def answer_stream(socket: WebSocket, id: str) -> None:
        await _answer(socket, agents, id)

    return router


class _Streams:
    """Serves the openers, and counts each one's streams."""

    def __init__(self, server: ServerContext) -> None:
        self._server = server
        self._open: Counter[tuple[str, str]] = Counter()
        self._openers = ThreadPoolExecutor(
            64, "open-stream"
        )  # a slow node must not use up the routes' threads

    async def serve(self, socket: WebSocket, role: Role, allow: Callable[[Grant, bytes], _Allowed]) -> None:
        try:
            grant = await _admit(socket, role)
            caller = (grant.role, grant.name or grant.id)
            if self._open[caller] >= STREAMS_PER_CALLER:
                raise HttpError(
                    429, f"{caller[1]} has {STREAMS_PER_CALLER} streams open", "Close some first."
                )
        except HttpError as refusal:
            await socket.send_denial_response(refusal.response())
            return
        self._open[caller] += 1
        opener = _WebSocketPipe(socket)
        try:
            await opener.accept()
            await self._relay(opener, partial(allow, grant), partial(_admit, socket, role))
        except (ReconcilerError, HttpError) as error:
            await opener.end_with(error)
        finally:
            self._open[caller] -= 1

    async def _relay(
        self,
        opener: "_WebSocketPipe",
        allow: Callable[[bytes], _Allowed],
        check_token: Callable[[], Awaitable[object]],
    ) -> None:
        allowed = await asyncio.wrap_future(self._openers.submit(allow, await _first_message(opener)))
        stream = await relay.opened_by(self._openers.submit(self._open_stream, allowed.request))

        async def check_access() -> None:
            await check_token()
            allowed.check_again()

        with closing(relay.pipe_of(stream)) as node:
            await opener.send(relay.OPENED)
            opener.minds_silence = relay.has_terminal(allowed.request.operation)
            is_it_there = partial(opener.send, b"")
            await relay.first_of(relay.relay(opener, node), _repeat(check_access), _repeat(is_it_there))

    def _open_stream(self, request: StreamRequest) -> Stream:
        return self._server.backend().open_stream(request)


async def _answer(socket: WebSocket, agents: AgentsBackend, call_id: str) -> None:
    """Hands an agent's connection to the thread that waits for it, and keeps it until that stream is closed."""
    try:
        call = agents.take_stream_call((await _admit(socket, "node")).name, call_id)
        if call is None:
            raise HttpError(404, "nobody waits for this stream any more")
    except HttpError as refusal:
        await socket.send_denial_response(refusal.response())
        return
    pipe = _WebSocketPipe(socket, f"the connection to {call.request.node} was lost")
    try:
        await pipe.accept()
        await pipe.send(msgspec.json.encode(call.request))
        exit_code_of(relay.unpacked(await _first_message(pipe)))
        call.answer.set_result(relay.BlockingStream(pipe, asyncio.get_running_loop()))
        with suppress(HttpError):
            await relay.first_of(pipe.closed.wait(), _repeat(partial(_admit, socket, "node")))
    except ReconcilerError as error:
        call.answer.set_exception(error)
    finally:
        if not call.answer.done():
            call.answer.set_exception(StreamCut("the server is stopping"))
        agents.end_stream_call(call)


async def _admit(socket: WebSocket, role: Role) -> Grant:
    return await admit(socket.app.state.access, bearer_token(socket.headers), role)


async def _first_message(pipe: relay.Pipe) -> bytes:
    try:
        return await asyncio.wait_for(pipe.receive(), _FIRST_MESSAGE_SECONDS)
    except TimeoutError:
        raise StreamCut("the stream wasn't opened in time") from None


async def _repeat(check: Callable[[], Awaitable[object]]) -> None:
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        await check()


def _read(message: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(message, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ReconcilerError(
            f"the request isn't valid ({error})", "The server may need an upgrade."
        ) from None


class _WebSocketPipe:
    """The connection itself ends when its route returns."""

    def __init__(self, socket: WebSocket, lost: str = "the connection was lost") -> None:
        self._socket = socket
        self._lost = lost
        self.closed = asyncio.Event()
        self.minds_silence = False

    async def accept(self) -> None:
        await self._unless_lost(self._socket.accept())

    async def send(self, message: bytes) -> None:
        await self._unless_lost(self._socket.send_bytes(message))

    async def receive(self) -> bytes:
        return await relay.next_message(self._receive_any, minds_silence=self.minds_silence)

    async def _receive_any(self) -> bytes:
        message = await self._unless_lost(self._socket.receive())
        if not isinstance(data := message.get("bytes"), bytes):
            raise StreamCut(self._lost)
        return data

    def close(self) -> None:
        self.closed.set()

    async def end_with(self, error: ReconcilerError | HttpError) -> None:
        """Sends it as the END, and gives the opener a moment to read that and leave."""
        known = error if isinstance(error, ReconcilerError) else Forbidden(error.message, error.hint)
        with suppress(StreamCut, TimeoutError):
            async with asyncio.timeout(_LAST_WORD_SECONDS):
                await self.send(relay.packed(StreamEnd.of(known).frame()))
                while True:
                    await self.receive()

    async def _unless_lost(self, call: Awaitable[T]) -> T:
        try:
            return await call
        except (WebSocketDisconnect, RuntimeError, OSError):  # RuntimeError: it has been seen to close
            raise StreamCut(self._lost) from None
