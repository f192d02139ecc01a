"""`Backend.open_stream` on Kubernetes: a command or a port in a replica's Pod. `folder_readers` has `ReadFolder`."""

import shlex
import threading
import time
from contextlib import suppress

from reconciler.backends.kubernetes import names, statuses
from reconciler.backends.kubernetes.annotations import pod_annotation
from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.commands import extending_lines
from reconciler.backends.kubernetes.objects import Pod
from reconciler.backends.kubernetes.pod_exec import (
    RUN_ON_A_TERMINAL,
    RUN_ON_PIPES,
    NoShell,
    PodCommand,
    clamped,
    shell,
)
from reconciler.backends.kubernetes.pod_sockets import CleanClose, port_socket
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model import commands
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import Job
from reconciler.wire.streams import (
    Channel,
    Connect,
    Exec,
    Frame,
    NothingThere,
    NotRunningYet,
    Stream,
    StreamCut,
    StreamEnd,
    StreamRequest,
)

LINGER_SECONDS = 10.0
_LONGEST_COMMAND = 100_000  # bytes; it travels in a URL
_PORT_DATA = 0  # the channel; the other has errors


def open_in_pod(
    api: KubeApi, state: StoredState, request: StreamRequest, operation: Exec | Connect
) -> Stream:
    name = names.replica_pod(request.job, state.head.store, request.serial, request.rank)
    pod = api.get(api.path("pods", name), Pod)
    if pod is None or statuses.is_starting(pod):
        raise NotRunningYet(f"{request.job} isn't running on {request.node} yet", "Try again in a moment.")
    if not statuses.container(pod).running:
        raise ReconcilerError(f"{request.job} has ended", "`reconciler cp` still reads its folder.")
    if isinstance(operation, Exec):
        return _run_command(api, pod, state.job(request.job), operation)
    port = pod_annotation(pod).ports.get(operation.name)
    if port is None or operation.port not in (0, port):
        raise NothingThere(f"{request.job} has no such port", "Only its `ports` can be reached.")
    return _PortStream(port_socket(api, name, port), request.job, f"{operation.name} ({port})")


def _run_command(api: KubeApi, pod: Pod, job: Job | None, operation: Exec) -> Stream:
    """It gets the container's variables, user and folder. What the job's own shell added is added again."""
    text = "".join((*operation.command, operation.term))
    if "\0" in text or len(text.encode(errors="replace")) > _LONGEST_COMMAND:
        raise ReconcilerError("the command is too long, or has a null byte", "Put it into a script.")
    lines = [f"export TERM={shlex.quote(operation.term)}"] if operation.term else []
    if job and job.launch.command:
        plain = {name: value for name, value in job.launch.env.items() if name not in job.launch.secrets}
        lines += extending_lines(commands.extensions(plain))
    if size := operation.terminal:  # the resize that is sent may come after the command has asked
        lines.insert(0, "stty rows {} cols {} 2>/dev/null".format(*clamped(size)))
    script = shell("\n".join([*lines, RUN_ON_A_TERMINAL if size else RUN_ON_PIPES]), *operation.command)
    command = PodCommand(api, pod.name, script, size, stdin=True)
    try:
        command.await_process_id()
    except NoShell:
        return PodCommand(api, pod.name, operation.command, size, stdin=True)
    return command


class _PortStream:
    """This API can't close one direction alone. So after the end of input, it closes once the port has gone quiet."""

    def __init__(self, socket: Stream, job: str, port: str) -> None:
        self._socket, self._job, self._port = socket, job, port
        self._has_begun: set[Channel] = set()
        self._quiet_since: float | None = None  # while `receive` waits
        self._is_lingering = self._has_lingered = False
        self._closed = threading.Event()

    def send(self, frame: Frame) -> None:
        if frame.channel == Channel.INPUT:
            self._socket.send(frame)
        elif frame.channel == Channel.INPUT_END and not self._is_lingering:
            self._is_lingering = True
            threading.Thread(target=self._linger, daemon=True).start()

    def _linger(self) -> None:
        while not self._closed.wait(LINGER_SECONDS):
            if (since := self._quiet_since) is not None and time.monotonic() >= since + LINGER_SECONDS:
                self._has_lingered = True
                self.close()

    def receive(self) -> Frame:
        self._quiet_since = time.monotonic()
        try:
            with suppress(CleanClose):
                return self._next_frame()
        except StreamCut:
            if not self._has_lingered:
                raise
        finally:
            self._quiet_since = None
        return StreamEnd().frame()

    def _next_frame(self) -> Frame:
        data = b""
        while not data:
            channel, data = self._socket.receive()
            data = data if channel in self._has_begun else data[2:]
            self._has_begun.add(channel)
        if channel == _PORT_DATA:
            return Frame(Channel.OUTPUT, data)
        if b"connection refused" in data.lower():
            return StreamEnd(
                1,
                f"nothing in {self._job} listens on its port {self._port}",
                "It may still be starting. It must listen on that number, on localhost or on every address.",
            ).frame()
        return StreamEnd(
            1, f"can't reach the port {self._port} of {self._job}: {data.decode(errors='replace')}"
        ).frame()

    def close(self) -> None:
        self._closed.set()
        self._socket.close()
