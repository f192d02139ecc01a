"""The format of the state on Kubernetes: what its ConfigMaps hold, and how an earlier release's are read.

The *head* is the one ConfigMap that changes. It names *blobs*, which never do. Each ConfigMap has its own
format version, and is migrated in memory whenever it is read. So an upgrade rewrites nothing but the head, in
the one compare-and-swap with which a new writer takes over, and there is no half-migrated state to be left in.
"""

import zlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.names import HEAD
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import LoggedEvent
from reconciler.model.node_reports import ReplicaStatus
from reconciler.model.records import TABLES, Counters
from reconciler.model.value import Value
from reconciler.wire.versions import JsonFormat, additions_only

T = TypeVar("T")

FORMAT = JsonFormat(additions_only, additions_only, additions_only)
"""A migration is called for each ConfigMap's contents in turn, as `{PART: JSON}`."""

Part = Literal["head", "accepted", "attempted", "base", "segment", "summary", "index"]
Blob = tuple[str, ...]
"""The names of a blob's ConfigMaps, in order."""

_ENTRIES = TABLES | {"launches": tuple[ReplicaStatus | None]}
Tables: Any = msgspec.defstruct(
    "Tables",
    [(table, dict[str, kind | None], {}) for table, kind in _ENTRIES.items()],  # type: ignore[valid-type]
    bases=(Value,),
)
"""The tables of the records, and the launches. In the head's `changes`, None stands for a removed entry."""


class Segment(NamedTuple):
    """A stretch of the event log that has been moved out of the head."""

    last_serial: int
    blob: Blob


class StoredSummary(NamedTuple):
    """Where a `LogSummary` is, and enough of it to choose one without reading it."""

    serial: int
    latest: float
    next_due: int
    blob: Blob


class Head(Value, frozen=True):
    """The root of the state. The records are `base` with `changes` laid over it."""

    store: str = ""  # a random id, which marks our Pods and Nodes
    cluster: str = ""
    writer: str = ""  # the only process that may replace the head
    accepted: Blob = ()
    attempted: Blob = ()
    counters: Counters = Counters()
    base: Blob = ()
    changes: Tables = Tables()
    history: tuple[Segment, ...] = ()
    recent: tuple[LoggedEvent, ...] = ()  # the events after the last segment
    summaries: tuple[StoredSummary, ...] = ()
    index: Blob = ()  # which segments mention which jobs and nodes

    def blobs(self) -> set[Blob]:
        log = [each.blob for each in self.history] + [each.blob for each in self.summaries]
        return {self.accepted, self.attempted, self.base, self.index, *log}

    def with_blobs(self, replacement: Callable[[Blob], Blob]) -> "Head":
        """With each blob replaced. An empty one is lost, and the history then begins after the last lost segment."""
        history = [each._replace(blob=replacement(each.blob)) for each in self.history]
        lost = max((each.last_serial for each in history if not each.blob), default=0)
        later = (each for each in self.summaries if each.serial >= lost)
        summaries = [each._replace(blob=replacement(each.blob)) for each in later]
        return replace(
            self,
            accepted=replacement(self.accepted),
            attempted=replacement(self.attempted),
            base=replacement(self.base),
            index=replacement(self.index),
            history=tuple(each for each in history if each.last_serial > lost),
            summaries=tuple(each for each in summaries if each.blob),
        )

    def shards(self) -> set[str]:
        return {name for blob in self.blobs() for name in blob}


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 3)


def unpack(api: KubeApi, data: bytes, version: str, part: Part, kind: type[T]) -> T:
    if not version.isdecimal():
        raise damaged(api, f"the ConfigMap that holds its {part} has no format version")
    is_outdated = FORMAT.is_outdated(int(version), f"the state in the namespace {api.namespace}")
    try:
        text = zlib.decompress(data)
        if is_outdated:
            document: dict[str, Any] = {part: msgspec.json.decode(text)}
            FORMAT.migrate(document, int(version))
            text = msgspec.json.encode(document[part])
        return msgspec.json.decode(text, type=kind)
    except (zlib.error, msgspec.DecodeError) as error:
        raise damaged(api, str(error)) from error


def damaged(api: KubeApi, cause: str, kind: type[ReconcilerError] = ReconcilerError) -> ReconcilerError:
    return kind(
        f"the state in the namespace {api.namespace} is damaged: {cause}",
        f"Restore the ConfigMaps named {HEAD}* from a backup, or delete {HEAD} to have it rebuilt. Jobs keep running.",
    )
