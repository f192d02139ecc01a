"""Byte streams to a replica: a terminal, a port, or its working folder. Every back end speaks these frames.

A stream is opened with a `StreamRequest`. Each *frame* is then one byte that names its channel, and a payload.
The opener sends INPUT, INPUT_END and RESIZE. The node sends OUTPUT and ERRORS, and last of all one END. A stream
that closes with no END was cut off.
"""

from collections.abc import Callable, Generator
from contextlib import closing
from enum import IntEnum
from typing import NamedTuple, Protocol

import msgspec

from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Forbidden
from reconciler.model.value import Value
from reconciler.wire.outage import Outage

FRAME_BYTES = 256 << 10  # the largest payload


class Channel(IntEnum):
    INPUT = 0
    OUTPUT = 1
    ERRORS = 2
    END = 3  # a `StreamEnd`, as JSON
    RESIZE = 4  # a `TerminalSize`, as JSON
    INPUT_END = 5


class Frame(NamedTuple):
    channel: Channel
    data: bytes = b""


class TerminalSize(Value, frozen=True):
    rows: int
    columns: int


class NothingThere(ReconcilerError):
    """The job has no such port or path, or no working folder at all."""


class NotRunningYet(ReconcilerError):
    """The replica has yet to start, so the same request may succeed in a moment."""


class StreamCut(Outage):
    """The stream closed with no END."""

    def __init__(self, message: str = "the connection to the job was cut", hint: str = "") -> None:
        super().__init__(message, hint)


_CAUSES = {"missing": NothingThere, "early": NotRunningYet, "forbidden": Forbidden, "cut": StreamCut}


class StreamEnd(Value, frozen=True):
    """How a stream ended: with a command's exit code, or with why the operation failed."""

    exit_code: int = 0
    error: str = ""
    hint: str = ""
    cause: str = ""  # one of `_CAUSES`, for an error that a caller may want to tell from others

    @staticmethod
    def of(error: ReconcilerError) -> "StreamEnd":
        cause = next((name for name, kind in _CAUSES.items() if isinstance(error, kind)), "")
        return StreamEnd(1, error.message, error.hint, cause)

    def frame(self) -> Frame:
        return Frame(Channel.END, msgspec.json.encode(self))


def exit_code_of(end: Frame) -> int:
    """Raises the error that the END holds, if any."""
    try:
        ended = msgspec.json.decode(end.data, type=StreamEnd)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise StreamCut("the end of the stream can't be read") from None
    if ended.error:
        raise _CAUSES.get(ended.cause, ReconcilerError)(ended.error, ended.hint)
    return ended.exit_code


class _Operation(Value, frozen=True, tag_field="type", tag=True):
    """A class's name is its tag on the wire, so it can't be renamed."""


class Exec(_Operation, frozen=True):
    """Runs a command with a running replica's environment, user and container."""

    command: tuple[str, ...]
    terminal: TerminalSize | None = None  # None: pipes, with the errors apart from the output
    term: str = ""  # the value of TERM


class Connect(_Operation, frozen=True):
    """Connects to one of a running replica's `ports`."""

    name: str
    port: int = 0  # `Service.open_stream` looks it up


class ReadFolder(_Operation, frozen=True):
    """Sends a path in the job's working folder as a tar archive, whether or not the job runs.

    The archive's top entry has the path's last name, or is `.` for the whole folder. Links stay links.
    A file that can't be read is left out and named on ERRORS, and the exit code is then 1. One that becomes shorter
    while it is read is filled up with zeros, and its `torn_line` comes before those.
    """

    path: str = "."
    is_move: bool = False  # then hard links and holes are kept, which is safe only while nothing writes there


def torn_line(name: str) -> str:
    return f"left out {name[:1000]!r}: the job wrote it anew while it was read"


Operation = Exec | Connect | ReadFolder


class StreamRequest(Value, frozen=True):
    """An operation, and the replica that it is for."""

    node: str
    job: str
    job_serial: int
    serial: int  # of the attempt
    rank: int
    operation: Operation


class Stream(Protocol):
    """The opener's end. Both calls block, which is the back-pressure. One thread may send while another receives."""

    def send(self, frame: Frame) -> None:
        """Once the stream has ended, the frame is dropped: `receive` says why."""

    def receive(self) -> Frame:
        """Raises ReconcilerError once the stream is cut off."""

    def close(self) -> None:
        """From any thread. A command that still runs is hung up on."""


def archive_of(stream: Stream, on_left_out: Callable[[str], None]) -> Generator[bytes, None, None]:
    """The tar of a `ReadFolder`, whose stream it closes. It ends without raising only if the tar is whole.

    `on_left_out` gets a line for each file that the node couldn't read.
    """
    has_warned = False
    with closing(stream):
        while (frame := stream.receive()).channel != Channel.END:
            if frame.channel == Channel.OUTPUT:
                yield frame.data
            else:
                has_warned = True
                for line in frame.data.decode(errors="replace").splitlines():
                    on_left_out(line)
        if (code := exit_code_of(frame)) and not has_warned:
            raise ReconcilerError(f"reading the folder failed with exit code {code}")
