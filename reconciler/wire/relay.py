"""The relay: how a stream (`wire.streams`) crosses the server, over WebSockets.

The opener connects to the server, and sends one message that says what it wants. The server puts a random id into the
node's sync reply, and its agent connects to the server under that id, so agents open no port. The agent is sent the
`StreamRequest`, and answers with `OPENED` or with an END that holds a refusal; the opener gets the same. From then on
each message is one frame, which the server passes on unread. It reads the next only when the last is on its way, so a
slow reader slows the writer and nothing piles up. The opener closes once it has the END: a close from the other side
could overtake it.

A side that is blocked that way doesn't read, and so wouldn't see its peer leave. So the server now and then sends the
opener an empty message, which fails if it is gone, and an agent closes each stream that has left its sync reply.

A terminal may hold a job's GPUs, so it doesn't wait for TCP to notice a dead network. Its opener sends empty messages
too, and either side gives up when it has been reading for `SILENCE_SECONDS` and nothing came. Time in which a side is
blocked, and so doesn't read, isn't counted.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from reconciler.model.errors import ReconcilerError
from reconciler.model.value import Value
from reconciler.wire.streams import FRAME_BYTES, Channel, Exec, Frame, Operation, Stream, StreamCut, StreamEnd

T = TypeVar("T")

OPEN_PATH = "/api/v1/streams"  # for people; the first message is an `Opening`
NODE_OPEN_PATH = "/api/v1/agent/streams"  # for nodes; the first message is a `StreamRequest`
ANSWER_PATH = "/api/v1/agent/streams/{id}"
LARGEST_MESSAGE = FRAME_BYTES + 1
PING_SECONDS = 20.0  # pings keep idle connections open. None has a deadline, since back-pressure delays pongs
SILENCE_SECONDS = 120.0


class Opening(Value, frozen=True):
    """The arguments of `Service.open_stream`."""

    job: str
    replica: int
    operation: Operation


def packed(frame: Frame) -> bytes:
    return bytes([frame.channel]) + frame.data


def unpacked(message: bytes) -> Frame:
    try:
        return Frame(Channel(message[0]), message[1:])
    except (IndexError, ValueError):
        raise StreamCut("the other end of the stream sent something that isn't a frame") from None


OPENED = packed(StreamEnd().frame())


def has_terminal(operation: Operation) -> bool:
    return isinstance(operation, Exec) and operation.terminal is not None


async def next_message(receive: Callable[[], Awaitable[bytes]], *, minds_silence: bool) -> bytes:
    """The next that isn't empty."""
    try:
        while True:
            async with asyncio.timeout(SILENCE_SECONDS if minds_silence else None):
                if message := await receive():
                    return message
    except TimeoutError:
        raise StreamCut(f"the connection was silent for {SILENCE_SECONDS:.0f} seconds") from None


class Pipe(Protocol):
    """One end of a stream, on an event loop. Its messages are packed frames. Both calls raise `StreamCut`."""

    async def send(self, message: bytes) -> None: ...

    async def receive(self) -> bytes: ...

    def close(self) -> None:
        """On the loop's thread."""


_loops: list[asyncio.AbstractEventLoop] = []
_starting = threading.Lock()
os.register_at_fork(after_in_child=_loops.clear)  # its thread doesn't come along


def event_loop() -> asyncio.AbstractEventLoop:
    """The one on which this process dials WebSockets, in a thread of its own."""
    with _starting:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="relay", daemon=True).start()
        return _loops[0]


class BlockingStream:
    """A `Pipe` as a `Stream`, for threads other than its loop's."""

    def __init__(self, pipe: Pipe, loop: asyncio.AbstractEventLoop) -> None:
        self.pipe = pipe
        self._loop = loop
        self._closed: futures.Future[None] = futures.Future()

    def send(self, frame: Frame) -> None:
        with suppress(StreamCut):
            self._wait_for(self.pipe.send(packed(frame)))

    def receive(self) -> Frame:
        return unpacked(self._wait_for(self.pipe.receive()))

    def close(self) -> None:
        with suppress(futures.InvalidStateError, RuntimeError):  # it is closed already, or its loop is
            self._closed.set_result(None)
            self._loop.call_soon_threadsafe(self.pipe.close)

    def _wait_for(self, call: Coroutine[Any, Any, T]) -> T:
        if self._closed.done() or self._loop.is_closed():
            call.close()
            raise StreamCut
        pending = asyncio.run_coroutine_threadsafe(call, self._loop)
        either: list[futures.Future[Any]] = [pending, self._closed]
        futures.wait(either, return_when=futures.FIRST_COMPLETED)
        if pending.cancel():
            raise StreamCut
        return pending.result()


class _ThreadedPipe:
    """A `Stream` as a `Pipe`. It has a thread for each direction, so that it never waits for another stream's."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._threads = futures.ThreadPoolExecutor(2, "stream")

    async def send(self, message: bytes) -> None:
        await asyncio.wrap_future(self._threads.submit(self._stream.send, unpacked(message)))

    async def receive(self) -> bytes:
        return packed(await asyncio.wrap_future(self._threads.submit(self._stream.receive)))

    def close(self) -> None:
        self._stream.close()
        self._threads.shutdown(wait=False)


def pipe_of(stream: Stream) -> Pipe:
    """A stream that has come over a WebSocket needs no thread."""
    return stream.pipe if isinstance(stream, BlockingStream) else _ThreadedPipe(stream)


async def opened_by(opening: futures.Future[Stream]) -> Stream:
    """Waits for a thread to open a stream. If the wait is cancelled, the stream is closed when it comes."""

    def close(_: object) -> None:
        if not opening.cancelled() and opening.exception() is None:
            opening.result().close()

    try:
        return await asyncio.wrap_future(opening)
    except asyncio.CancelledError:
        opening.add_done_callback(close)
        raise


async def relay(opener: Pipe, node: Pipe) -> None:
    """Passes frames both ways until the opener leaves. Where the node's end fails, the opener gets an END."""

    async def inwards() -> None:
        while True:
            message = await opener.receive()
            with suppress(ReconcilerError):  # the other direction says why
                await node.send(message)

    async def outwards() -> None:
        message = b""
        while message[:1] != bytes([Channel.END]):
            try:
                message = await node.receive()
            except ReconcilerError as error:
                message = packed(StreamEnd.of(error).frame())
            await opener.send(message)
        await asyncio.Event().wait()

    with suppress(StreamCut):
        await first_of(inwards(), outwards())


async def first_of(*calls: Coroutine[Any, Any, object]) -> None:
    """Runs them until one returns or raises, and cancels the others."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
