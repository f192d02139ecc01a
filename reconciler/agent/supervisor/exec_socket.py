"""The Unix socket in a run's folder, through which `reconciler exec` asks the supervisor to run another command.

Only the supervisor has the replica's environment, since secrets are never on disk. For each connection it starts a
process of its own (`exec_command`), and takes no further part. That process is one of the run's, so whatever it starts
is stopped with the run, and has gone before the GPUs count as free. Connections wait until the run's command has begun.

The frames are those of `wire.streams`, each with its length. The first holds the `Exec`, as JSON.
"""

import json
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reconciler.agent.supervisor.files import Json
from reconciler.agent.supervisor.tree import Tree

NAME = "exec.sock"
INPUT, OUTPUT, ERRORS, END, RESIZE, INPUT_END = range(
    6
)  # `wire.streams` needs more than the standard library

_HEADER = struct.Struct("!BI")
_SCRIPT = Path(__file__).with_name("start_exec.py")
_SHARED = ("env", "workdir", "user", "cgroups", "runtime", "token")
_LONGEST_ADDRESS = 100


class ExecSocket:
    """The supervisor's end."""

    def __init__(self, listener: socket.socket, spec: Json, tree: Tree) -> None:
        self.listener = listener
        self._spec = {key: spec.get(key) for key in _SHARED}
        self._tree = tree

    @staticmethod
    def open(folder: Path, spec: Json, tree: Tree) -> "ExecSocket | None":
        """None where the folder can't hold a socket. The job runs all the same."""
        with suppress(OSError), _address(folder) as address:
            listener = socket.socket(socket.AF_UNIX)
            (folder / NAME).unlink(missing_ok=True)  # that of a killed supervisor
            listener.bind(address)
            (folder / NAME).chmod(0o600)
            listener.listen()
            listener.setblocking(False)
            return ExecSocket(listener, spec, tree)
        return None

    def accept(self) -> None:
        """No failure here is worth a job's supervisor. The caller sees its connection close."""
        with suppress(OSError, ValueError), self.listener.accept()[0] as connection:
            connection.setblocking(True)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", _SCRIPT],
                stdin=subprocess.PIPE,
                stdout=connection.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._tree.include(process.pid)
            assert process.stdin
            with process.stdin as pipe:
                pipe.write(json.dumps(self._spec).encode())


def connect(folder: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _address(folder) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def send_frame(connection: socket.socket, channel: int, data: bytes) -> None:
    connection.sendall(_HEADER.pack(channel, len(data)) + data)


def receive_frame(connection: socket.socket) -> tuple[int, bytes]:
    """Raises EOFError at the end."""
    channel, size = _HEADER.unpack(_exactly(connection, _HEADER.size))
    return channel, _exactly(connection, size)


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := connection.recv(min(size - len(data), 1 << 20))):
            raise EOFError
        data += more
    return bytes(data)


@contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A socket's path must be short, so a long one goes through the open folder."""
    if len(os.fsencode(folder / NAME)) <= _LONGEST_ADDRESS:
        yield str(folder / NAME)
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{NAME}"
    finally:
        os.close(descriptor)
