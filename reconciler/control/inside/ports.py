"""`port-forward`: listens on this machine's loopback, and carries each connection to a job's port.

Each connection is a stream of its own, opened by the job's name. So a forward goes on working when the job restarts
on another node, with other port numbers.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Self

from reconciler.control.inside.commands import open_once_started
from reconciler.control.inspecting import reads
from reconciler.control.service import Service
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import project_of
from reconciler.wire.streams import FRAME_BYTES, Channel, Connect, Frame, NothingThere, Stream, exit_code_of

HOST = "127.0.0.1"

OnError = Callable[[ReconcilerError], object]


class PortForward:
    """A port on this machine that leads to one of a job's. It works in the background until it is closed."""

    def __init__(
        self, listener: socket.socket, name: str, open_stream: Callable[[], Stream], on_error: OnError
    ) -> None:
        self.name = name
        """Of the job's port."""
        self.port: int = listener.getsockname()[1]
        """On 127.0.0.1."""
        self._listener = listener
        self._open_stream = open_stream
        self._on_error = on_error
        self._lock = threading.Lock()
        self._streams: set[Stream] | None = set()  # None once it is closed
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops listening, and cuts the open connections."""
        with self._lock:
            streams, self._streams = self._streams, None
        _hang_up(self._listener)
        self._listener.close()
        for stream in streams or ():
            stream.close()

    def _accept(self) -> None:
        while self._streams is not None:
            try:
                connection = self._listener.accept()[0]
            except OSError:  # it has been closed, or is out of descriptors for now
                time.sleep(0.1)
            else:
                threading.Thread(target=self._carry, args=(connection,), daemon=True).start()

    def _carry(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                with closing(self._open_stream()) as stream:
                    self._carry_on(connection, stream)
            except ReconcilerError as error:
                if self._streams is not None:
                    self._on_error(error)

    def _carry_on(self, connection: socket.socket, stream: Stream) -> None:
        with self._lock:
            if (streams := self._streams) is None:
                return
            streams.add(stream)
        was_reset = threading.Event()
        sender = threading.Thread(target=_send, args=(connection, stream, was_reset), daemon=True)
        sender.start()
        try:
            while (frame := stream.receive()).channel != Channel.END:
                connection.sendall(frame.data)
            exit_code_of(frame)
        except ReconcilerError:
            if not was_reset.is_set():
                raise
        finally:
            with self._lock:
                if self._streams is not None:
                    streams.discard(stream)
            stream.close()
            _hang_up(connection)
            sender.join()


def forward_port(service: Service, job: str, wanted: str, replica: int, on_error: OnError) -> PortForward:
    """`wanted` is as the command takes it. No connection is made to the job until one comes in."""
    with suppress(
        NothingThere
    ):  # no port has this name, but any other refusal comes now, and not at first use
        open_once_started(service, job, replica, Connect("")).close()
    reader = service.reader()
    job_id = reader.read(reads.job_progress, job)[0].job
    running = reader.read(reads.jobs, project_of(job_id), state="running,stopping")
    view = next((each for each in running if each.job == job_id), None)
    ports = view.ports[replica] if view and replica < len(view.ports) else {}
    local, name = _choose(job_id, wanted, ports)
    return PortForward(
        _listen(local), name, lambda: service.open_stream(job_id, replica, Connect(name)), on_error
    )


def log_error(error: ReconcilerError) -> None:
    logging.getLogger("reconciler").warning(error.message)


def _choose(job: str, wanted: str, ports: Mapping[str, int]) -> tuple[int, str]:
    """The local port, 0 for any, and the name of the job's.

    The job's own number is never the local one unasked: on the job's machine, that would take its port.
    """
    if not ports:
        raise ReconcilerError(
            f"{job} has no ports",
            "Give it one with `--port http`, or `ports: [http]`, and have it listen on $PORT_HTTP.",
        )
    left, colon, right = wanted.rpartition(":")
    by_number = {str(number): name for name, number in ports.items()}
    if not colon and right.isdecimal() and right not in by_number:
        left, right = right, ""
    name = by_number.get(right, right) or (next(iter(ports)) if len(ports) == 1 else "")
    if name not in ports:
        listed = ", ".join(f"{each} ({number})" for each, number in ports.items())
        message = f"{job} has no port {name!r}" if name else f"{job} has several ports"
        raise ReconcilerError(message, f"Name one of {listed}, as in 8888:{next(iter(ports))}.")
    if left and not (left.isascii() and left.isdecimal() and len(left) <= 5 and int(left) < 1 << 16):
        raise ReconcilerError(
            f"{left!r} isn't a port's number", f"Write it like 8888:{name}. It listens on {HOST}."
        )
    return int(left or 0), name


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        hint = "Choose another local port, or 0 for any that is free."
        raise ReconcilerError(f"can't listen on {HOST}:{port}: {cause}", hint) from None


def _send(connection: socket.socket, stream: Stream, was_reset: threading.Event) -> None:
    try:
        while data := connection.recv(FRAME_BYTES):
            stream.send(Frame(Channel.INPUT, data))
        stream.send(Frame(Channel.INPUT_END))
    except OSError:
        was_reset.set()
        stream.close()


def _hang_up(connection: socket.socket) -> None:
    """Also wakes a thread that is blocked on it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
