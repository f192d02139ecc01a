"""An agent's side of the relay (`wire.relay`): it connects for each stream that its sync reply lists."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import msgspec

from reconciler.client.agent_link import ServerLink
from reconciler.client.relay import dial
from reconciler.model.errors import ReconcilerError
from reconciler.wire import relay
from reconciler.wire.streams import Stream, StreamCut, StreamEnd, StreamRequest
from reconciler.wire.sync import SyncReply

_log = logging.getLogger("reconciler")


class _Served(NamedTuple):
    work: Future[None]
    since: int  # the newest request that had been sent when it was first listed


class StreamAnswerer:
    """Keeps open the streams that the server lists, and no others."""

    def __init__(self, link: ServerLink, open_on_node: Callable[[StreamRequest], Stream]) -> None:
        self._link = link
        self._open_on_node = open_on_node
        self._served: dict[str, _Served] = {}
        self._openers = ThreadPoolExecutor(16, "open-stream")

    def follow(self, reply: SyncReply, newest_request: int) -> None:
        """Replies overtake each other, so only that to a later request shows that a stream has been dropped."""
        for call_id, served in list(self._served.items()):
            if call_id not in reply.streams and reply.sequence > served.since:
                self._served.pop(call_id).work.cancel()
        for call_id in set(reply.streams) - self._served.keys():
            work = asyncio.run_coroutine_threadsafe(self._serve(call_id), relay.event_loop())
            self._served[call_id] = _Served(work, newest_request)

    def close(self) -> None:
        """Otherwise the process would wait for the threads that read them."""
        for served in self._served.values():
            served.work.cancel()

    async def _serve(self, call_id: str) -> None:
        try:
            path = relay.ANSWER_PATH.format(id=call_id)
            with closing(await dial(self._link.url, self._link.credential, path)) as server:
                try:
                    stream = await self._open(await server.receive())
                except ReconcilerError as error:
                    await server.send(relay.packed(StreamEnd.of(error).frame()))
                    await server.receive()  # until it closes
                    return
                with closing(relay.pipe_of(stream)) as node:
                    await server.send(relay.OPENED)
                    await relay.relay(server, node)
        except StreamCut:
            pass
        except ReconcilerError as error:
            _log.warning(f"can't connect for a stream: {error.message}")
        except Exception:
            _log.exception("a stream failed")

    async def _open(self, message: bytes) -> Stream:
        try:
            request = msgspec.json.decode(message, type=StreamRequest)
        except msgspec.DecodeError:
            raise ReconcilerError("the node's agent is too old for this", "Upgrade the agent.") from None
        return await relay.opened_by(self._openers.submit(self._open_on_node, request))
