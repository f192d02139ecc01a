"""The node's end of a stream (`wire.streams`), for a remote agent and for the local back end alike.

It needs only the node's folders, and no `Agent`. A command is run by the replica's own supervisor, which alone has
its environment (`supervisor.exec_socket`).
"""

import socket
import struct
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from reconciler.agent import disk
from reconciler.agent.folder_archive import FolderArchive
from reconciler.agent.replicas import RUNS
from reconciler.agent.runs import SupervisedRun
from reconciler.agent.supervisor import exec_socket
from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import (
    FRAME_BYTES,
    Channel,
    Connect,
    Exec,
    Frame,
    NotRunningYet,
    ReadFolder,
    Stream,
    StreamCut,
    StreamEnd,
    StreamRequest,
)

_SOCKET_SECONDS = 2.0  # for a supervisor that has only just taken its run
_CONNECT_SECONDS = 10.0


def open_on_node(request: StreamRequest, node_folder: Path, work: Path) -> Stream:
    operation = request.operation
    if isinstance(operation, ReadFolder):
        folder = disk.working_folder(work, request.job, request.job_serial)
        return FolderArchive(
            folder, operation.path, f"{request.job} on {request.node}", is_move=operation.is_move
        )
    run = SupervisedRun(node_folder / RUNS / f"{request.serial}.{request.rank}")
    if isinstance(operation, Connect):
        return _PortStream(_connect_to_port(request, run, operation))
    stream = _ExecStream(_connect_to_supervisor(request, run), request.job)
    stream.start(operation)
    return stream


def _check_running(request: StreamRequest, run: SupervisedRun) -> None:
    if run.claim() is None:
        raise NotRunningYet(f"{request.job} isn't running on {request.node} yet", "Try again in a moment.")
    if not run.is_running():
        raise ReconcilerError(f"{request.job} has ended", "`reconciler cp` still reads its folder.")


def _connect_to_supervisor(request: StreamRequest, run: SupervisedRun) -> socket.socket:
    until = time.monotonic() + _SOCKET_SECONDS
    while True:
        _check_running(request, run)
        try:
            return exec_socket.connect(run.folder)
        except OSError as error:
            if time.monotonic() >= until:
                raise ReconcilerError(
                    f"the supervisor of {request.job} takes no commands: {error.strerror or error}",
                    "It was started by an earlier release, or has replaced one that was killed. "
                    "The job's next attempt will take them.",
                ) from None
        time.sleep(0.02)


def _connect_to_port(request: StreamRequest, run: SupervisedRun, wanted: Connect) -> socket.socket:
    _check_running(request, run)
    claim = run.claim()
    port = claim.ports.get(wanted.name) if claim else None
    if port is None or wanted.port not in (0, port):
        raise ReconcilerError(f"{request.job} has no such port", "Only its `ports` can be reached.")
    for host in ("127.0.0.1", "::1"):
        with suppress(OSError):
            connection = socket.create_connection((host, port), _CONNECT_SECONDS)
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
    raise ReconcilerError(
        f"nothing in {request.job} listens on its port {wanted.name} ({port})",
        "It may still be starting. It must listen on that number, on localhost or on every address.",
    )


class _SocketStream:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the threads that are blocked on it
        with self._sending, self._receiving:
            self._socket.close()


class _PortStream(_SocketStream):
    def send(self, frame: Frame) -> None:
        with self._sending, suppress(OSError):
            if frame.channel == Channel.INPUT:
                self._socket.sendall(frame.data)
            elif frame.channel == Channel.INPUT_END:
                self._socket.shutdown(socket.SHUT_WR)

    def receive(self) -> Frame:
        with self._receiving, suppress(OSError):
            if data := self._socket.recv(FRAME_BYTES):
                return Frame(Channel.OUTPUT, data)
            if not self._is_closed:
                return StreamEnd().frame()
        raise StreamCut


class _ExecStream(_SocketStream):
    def __init__(self, connection: socket.socket, job: str) -> None:
        super().__init__(connection)
        self._job = job

    def start(self, operation: Exec) -> None:
        self.send(Frame(Channel.INPUT, msgspec.json.encode(operation)))

    def send(self, frame: Frame) -> None:
        with self._sending, suppress(OSError):
            exec_socket.send_frame(self._socket, *frame)

    def receive(self) -> Frame:
        with self._receiving, suppress(OSError, EOFError, ValueError, struct.error):
            channel, data = exec_socket.receive_frame(self._socket)
            return Frame(Channel(channel), data)
        raise StreamCut(f"{self._job} has ended, or the process that ran the command was killed")
