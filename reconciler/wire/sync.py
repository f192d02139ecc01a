"""The sync: an agent sends its node's report, and the server replies with the node's assignment.

Either message may be lost, repeated or late. So an agent process numbers its requests, and the server takes a
report only if its number is the highest yet. A new process, or one whose server has restarted, must first quote
the ticket of a reply. That ticket then expires, so a dead process's requests can never count again.

Versions: a server speaks this protocol version and the one before, and replies in the version of the request. So
upgrade the server first. Both sides ignore fields that they don't know, so a new field that is safe to ignore
needs no new version. Any other change raises `assignment.VERSION`, and `downgraded` then translates the reply.
"""

from msgspec.structs import replace

from reconciler.model.errors import ReconcilerError
from reconciler.model.node_reports import NodeReport
from reconciler.model.samples import NodeSample
from reconciler.model.value import Value
from reconciler.wire import assignment
from reconciler.wire.assignment import Assignment
from reconciler.wire.folders import FolderAnswer, FolderRequest
from reconciler.wire.versions import check_version

VERSION = assignment.VERSION
HEARTBEAT = 2.0  # seconds; an agent syncs at least this often, so a server holds a request no longer
LOG_BYTES = 128 << 10  # in one answer
LOGS_AT_ONCE = 4  # answers in one request


class LogRequest(Value, frozen=True):
    id: str
    job_serial: int
    serial: int  # of the attempt
    rank: int
    offset: int


class LogAnswer(Value, frozen=True):
    id: str
    data: bytes = b""
    next_offset: int = 0
    missing: bool = False  # the node has no such log: not yet, or no longer
    error: str = ""


class SyncRequest(Value, frozen=True):
    """From an agent: its report, and its answers to requests for logs and folders."""

    version: int
    session: str  # random, for the life of the agent's process
    sequence: int
    report: NodeReport  # its times are on the server's clock
    ticket: str = ""
    seen: str = ""  # the tag of the last reply
    store: str = ""  # of the last assignment that it acted on
    generation: int = 0
    logs: tuple[LogAnswer, ...] = ()
    folders: tuple[FolderAnswer, ...] | None = None  # None: its release doesn't know `gc`
    takes_streams: bool = False  # its release knows `wire.relay`
    sample: NodeSample | None = None  # a new one, until a request that had it is answered


class SyncReply(Value, frozen=True):
    """From the server: the node's assignment, and requests for logs and folders."""

    version: int
    session: str  # of the request
    sequence: int
    ticket: str
    now: float  # the server's clock, against which the assignment's deadlines are read
    tag: str  # a hash of the assignment and the requests
    is_news: bool = False  # the agent needs it at once
    assignment: Assignment | None = None  # None: no change
    logs: tuple[LogRequest, ...] = ()
    folders: tuple[FolderRequest, ...] = ()
    streams: tuple[str, ...] = ()  # the ids of those that it should connect for, or keep open


def check_supported(version: int, node: str) -> None:
    check_version(version, VERSION, f"the report of {node}")
    if version < VERSION - 1:
        raise ReconcilerError(
            f"the agent of {node} speaks protocol version {version}, and the server needs {VERSION - 1} or later",
            "Upgrade reconciler on that node, and restart its agent. Its jobs keep running.",
        )


def downgraded(reply: SyncReply, version: int) -> SyncReply:
    """The reply as an agent of that version can read it. No field differs between versions yet."""
    sent = reply.assignment and replace(reply.assignment, version=version)
    return replace(reply, version=version, assignment=sent)
