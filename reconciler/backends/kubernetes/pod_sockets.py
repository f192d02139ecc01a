"""WebSockets to a Pod, through the API server: its `exec` and its `portforward`.

As in `wire.streams`, each message is one byte that names a channel, and a payload. Those of `exec` even have the same
numbers, so its messages pass as frames. Only the end of input is written another way.
"""

import asyncio
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.typing import Subprotocol

from reconciler.backends.kubernetes.api import ApiError, KubeApi
from reconciler.backends.kubernetes.names import CONTAINER
from reconciler.model.errors import ReconcilerError
from reconciler.wire import relay
from reconciler.wire.streams import Channel, Stream, StreamCut

_EXEC = "v5.channel.k8s.io"  # since Kubernetes 1.30; no earlier one can end a command's input
_PORT_FORWARD = "v4.channel.k8s.io"
_CLOSE_INPUT = bytes([255, Channel.INPUT])
_OPEN_SECONDS = 30.0
_QUIET_SECONDS = 20.0


def exec_socket(api: KubeApi, pod: str, command: Sequence[str], *, stdin: bool, tty: bool) -> Stream:
    """Its END frame holds Kubernetes' own Status."""
    wanted = {"stdin": stdin, "stdout": True, "stderr": not tty, "tty": tty}
    query = [("container", CONTAINER), *(("command", each) for each in command)]
    return _open(api, pod, "exec", _EXEC, query + [(name, "true") for name, on in wanted.items() if on])


def port_socket(api: KubeApi, pod: str, port: int) -> Stream:
    """Channel 0 carries the data both ways, and channel 1 an error. Each begins with the port's number."""
    return _open(api, pod, "portforward", _PORT_FORWARD, [("ports", str(port))])


def _open(api: KubeApi, pod: str, action: str, protocol: str, query: list[tuple[str, str]]) -> Stream:
    path, loop = f"{api.path('pods', pod)}/{action}", relay.event_loop()
    url = f"ws{api.server.removeprefix('http')}{path}?{urlencode(query)}"

    async def dial(options: dict[str, Any]) -> ClientConnection:
        return await _ConnectOnce(
            url,
            subprotocols=[Subprotocol(protocol)],
            compression=None,
            open_timeout=_OPEN_SECONDS,
            ping_interval=None,
            max_queue=8,
            **options,
        )

    def opened() -> ClientConnection:
        try:
            with api.explained():
                options = api.credentials.websocket_options()
                return asyncio.run_coroutine_threadsafe(dial(options), loop).result()
        except InvalidStatus as answer:
            code, body = answer.response.status_code, bytes(answer.response.body)
            if code == 403 and not body:  # how a kubelet refuses a protocol that it doesn't know
                raise _too_old(action) from None
            raise ApiError(f"open {path}", code, body) from None
        except WebSocketException as error:
            raise ReconcilerError(f"Kubernetes didn't open {path}: {error}", "Try again.") from error

    try:
        connection = opened()
    except ApiError as error:
        if error.code != 401:
            raise
        api.credentials.renew()
        connection = opened()
    return relay.BlockingStream(_PodPipe(connection), loop)


def _too_old(action: str) -> ReconcilerError:
    return ReconcilerError(
        f"Kubernetes refused to open `{action}` as a WebSocket",
        "That needs Kubernetes 1.30 or later, and any proxy before it must pass WebSockets on.",
    )


class _ConnectOnce(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Our credentials are for the API server alone."""
        return exc


class _PodPipe:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def send(self, message: bytes) -> None:
        try:
            await self._connection.send(_CLOSE_INPUT if message[0] == Channel.INPUT_END else message)
        except ConnectionClosed:
            raise StreamCut from None

    async def receive(self) -> bytes:
        """Pings keep a quiet connection open. None is sent while data flows: a server that closes with a ping
        unread resets the connection, and the last output is lost."""
        try:
            while True:
                try:
                    async with asyncio.timeout(_QUIET_SECONDS):
                        message = await self._connection.recv(decode=False)
                except TimeoutError:
                    await self._connection.ping()
                    continue
                if len(message) > 1:
                    return message
        except ConnectionClosed as closed:
            raise (
                CleanClose() if closed.rcvd else StreamCut("the connection to Kubernetes was lost")
            ) from None

    def close(self) -> None:
        """With no closing handshake, which would queue behind input that the Pod may never read."""
        self._connection.transport.abort()


class CleanClose(StreamCut):
    """The node has closed the WebSocket itself, after all that it had to send."""
