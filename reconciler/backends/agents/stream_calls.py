"""The streams that agents have been asked to connect for, or have connected for (see `wire.relay`)."""

import os
from concurrent.futures import Future
from typing import NamedTuple

from reconciler.wire.streams import Stream, StreamRequest


class StreamCall(NamedTuple):
    id: str
    request: StreamRequest
    answer: Future[Stream]  # running once the agent has connected


class StreamCalls:
    """Not thread-safe: the back end locks around it."""

    def __init__(self) -> None:
        self._by_node: dict[str, dict[str, StreamCall]] = {}

    def add(self, request: StreamRequest) -> StreamCall:
        call = StreamCall(os.urandom(16).hex(), request, Future())
        self._by_node.setdefault(request.node, {})[call.id] = call
        return call

    def ids(self, node: str) -> tuple[str, ...]:
        return tuple(self._by_node.get(node, ()))

    def take(self, node: str, call_id: str) -> StreamCall | None:
        """Only once, and only for the node that was asked."""
        call = self._by_node.get(node, {}).get(call_id)
        if call is None or call.answer.running() or call.answer.done():
            return None
        call.answer.set_running_or_notify_cancel()
        return call

    def remove(self, call: StreamCall) -> None:
        self._by_node.get(call.request.node, {}).pop(call.id, None)
