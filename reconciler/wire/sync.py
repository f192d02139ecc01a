"""The one exchange between an agent and its server. Either message may be lost, repeated or late.

An agent process numbers its requests, and the server takes a report only if its number is the highest yet. To
take over from an earlier process, or to speak to a server that has restarted, it quotes the ticket of a reply.
That ticket then lapses, so nothing that a dead process sent can count again. No disk and no clock is involved.
"""

from reconciler.model.reports import NodeReport
from reconciler.model.value import Value
from reconciler.wire.assignment import Assignment

VERSION = 1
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
    version: int
    session: str  # random, for the life of the agent's process
    sequence: int
    report: NodeReport  # its times are on the server's clock
    ticket: str = ""
    seen: str = ""  # the tag of the last reply
    store: str = ""  # of the last assignment that it acted on
    generation: int = 0
    logs: tuple[LogAnswer, ...] = ()


class SyncReply(Value, frozen=True):
    version: int
    session: str  # of the request
    sequence: int
    ticket: str
    now: float  # the server's clock, against which the assignment's deadlines are read
    tag: str  # stands for what the assignment and the log requests ask
    is_news: bool = False  # the agent needs it at once
    assignment: Assignment | None = None  # None: no change
    logs: tuple[LogRequest, ...] = ()
