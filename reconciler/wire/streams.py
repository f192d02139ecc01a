"""Byte streams to a replica: a terminal, a port, or its working folder. Every back end speaks these frames.

A stream is opened with a `StreamRequest`. Each *frame* is then one byte that names its channel, and a payload.
The opener sends INPUT, INPUT_END and RESIZE. The node sends OUTPUT and ERRORS, and last of all one END. A stream
that closes with no END was cut off.
"""

from enum import IntEnum
from typing import NamedTuple, Protocol

from reconciler.model.value import Value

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


class StreamEnd(Value, frozen=True):
    """How a stream ended: with a command's exit code, or with why the operation failed."""

    exit_code: int = 0
    error: str = ""
    hint: str = ""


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
    port: int


class ReadFolder(_Operation, frozen=True):
    """Sends a path in the job's working folder as a tar archive, whether or not the job runs.

    The archive's top entry has the path's last name, or is `.` for the whole folder. Links stay links.
    """

    path: str = "."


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

    def send(self, frame: Frame) -> None: ...

    def receive(self) -> Frame:
        """Raises ReconcilerError once the stream is cut off."""

    def close(self) -> None:
        """From any thread. A command that still runs is hung up on."""
