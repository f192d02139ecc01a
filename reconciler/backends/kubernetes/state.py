"""The state, in ConfigMaps.

Only one of them ever changes: the head. It names the blobs that hold the bulk, and holds what has changed
since they were written. So every write is one compare-and-swap, and a new writer fences out the old one by
putting its own name there.
"""

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from reconciler.backends.kubernetes.api import Api, ApiError
from reconciler.backends.kubernetes.blobs import Blob, Blobs, Missing, damaged, pack, unpack
from reconciler.backends.kubernetes.names import HEAD
from reconciler.backends.kubernetes.objects import ConfigMap
from reconciler.model.desired import Accepted, Attempted
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Event, LoggedEvent
from reconciler.model.records import Counters, JobRecord, NodeRecord, Records
from reconciler.model.reports import ReplicaStatus
from reconciler.model.value import Value
from reconciler.planning.record import record
from reconciler.store.store import check_serial
from reconciler.wire.versions import check_version

T = TypeVar("T")
Launches = dict[str, ReplicaStatus | None]
"""By the name of its Pod, each replica that must not be started (again), and its end once that is known."""

VERSION = 2  # version 1 is read as it is, and every write of the head stores this one
HEAD_BYTES = 256_000  # of changes and events, before compression
KEPT_SEGMENTS = 100


class _Bulk(Value, frozen=True):
    """In the head, None stands for an entry that has been removed."""

    jobs: dict[str, JobRecord | None] = {}
    nodes: dict[str, NodeRecord | None] = {}
    last_starts: dict[str, int | None] = {}
    launches: dict[str, tuple[ReplicaStatus | None] | None] = {}


class Head(Value, frozen=True):
    store: str = ""
    cluster: str = ""
    writer: str = ""
    accepted: Blob = ()
    attempted: Blob = ()
    counters: Counters = Counters()
    base: Blob = ()
    changes: _Bulk = _Bulk()
    history: tuple[tuple[int, Blob], ...] = ()  # each segment with the serial of its last event
    recent: tuple[LoggedEvent, ...] = ()

    def blobs(self) -> set[Blob]:
        return {self.accepted, self.attempted, self.base, *(blob for _, blob in self.history)}

    def shards(self) -> set[str]:
        return {name for blob in self.blobs() for name in blob}


class Contents(NamedTuple):
    """Never changed in place, so any thread may read it."""

    head: Head
    version: str  # of the head's ConfigMap; empty where there is none
    records: Records
    launches: Launches
    accepted: Accepted | None


def _overlaid(base: Mapping[str, T | None], changes: Mapping[str, T | None]) -> dict[str, T]:
    return {key: value for key, value in {**base, **changes}.items() if value is not None}


def _changed(before: Mapping[str, T], after: Mapping[str, T]) -> dict[str, T | None]:
    changed = {key: value for key, value in after.items() if before.get(key) is not value}
    return {**dict.fromkeys(before.keys() - after.keys()), **changed}


class State:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._blobs = Blobs(api)
        self._path = api.path("configmaps", HEAD)
        self._writer = ""
        self._last = Contents(Head(), "", Records(), {}, None)
        self._is_current = False
        self._lock = threading.Lock()  # so that a slow reader can't put back what the writer has replaced

    def read(self) -> Contents:
        """The writer knows it already."""
        return self._last if self._is_current else self._steadily(lambda contents: contents)

    def _steadily(self, use: Callable[[Contents], T]) -> T:
        """A blob may be swept away between our reading the head and reading it."""
        for _ in range(5):
            try:
                return use(self._fetch())
            except Missing:
                continue
        return use(self._fetch())

    def _fetch(self) -> Contents:
        found, last = self._api.get(self._path, ConfigMap), self._last
        if found is None:
            return Contents(Head(), "", Records(), {}, None)
        if found.metadata.resource_version == last.version:
            return last
        version = found.data.get("version", "")
        if not version.isdecimal():
            raise damaged(self._api, f"the ConfigMap {HEAD} has no format version")
        check_version(int(version), VERSION, f"the state in the namespace {self._api.namespace}")
        head = unpack(self._api, found.binary_data.get("head", b""), Head)
        contents = self._contents(head, found.metadata.resource_version)
        with self._lock:
            if not self._is_current:
                self._last = contents
        return contents

    def _contents(self, head: Head, version: str) -> Contents:
        base, changes = self._blobs.read(head.base, _Bulk) if head.base else _Bulk(), head.changes
        records = Records(
            head.counters,
            _overlaid(base.jobs, changes.jobs),
            _overlaid(base.nodes, changes.nodes),
            _overlaid(base.last_starts, changes.last_starts),
        )
        launches = {name: end for name, (end,) in _overlaid(base.launches, changes.launches).items()}
        accepted = self._blobs.read(head.accepted, Accepted) if head.accepted else None
        self._blobs.remember_only(head.blobs())
        return Contents(head, version, records, launches, accepted)

    def attempted(self) -> Attempted | None:
        return self._steadily(
            lambda now: self._blobs.read(now.head.attempted, Attempted) if now.head.attempted else None
        )

    def events(self, after: int) -> list[LoggedEvent]:
        def collect(now: Contents) -> list[LoggedEvent]:
            kind = tuple[LoggedEvent, ...]
            segments = [self._blobs.read(blob, kind) for last, blob in now.head.history if last > after]
            return [each for part in (*segments, now.head.recent) for each in part if each.serial > after]

        return self._steadily(collect)

    def take_over(self, writer: str) -> None:
        # Listed first: whatever of these the fenced head doesn't name, no head ever will.
        existing, self._writer = self._blobs.all_names(), writer
        for last_try in (False, False, True):
            now = self.read()
            try:
                self._swap(
                    now, replace(now.head, writer=writer, store=now.head.store or secrets.token_hex(8))
                )
                break
            except ReconcilerError:
                if last_try:
                    raise
        self._blobs.delete(existing - self._last.head.shards())

    def step_down(self) -> None:
        self._writer, self._is_current = "", False

    def is_own(self) -> bool:
        return self.read().head.writer == self._writer

    def own(self) -> Contents:
        now = self.read()
        if now.head.writer != self._writer:
            raise ReconcilerError(
                f"the lease has passed to {now.head.writer or 'nobody'}, so this process may not write",
                "Jobs keep running. Run it again.",
            )
        return now

    def accept(self, accepted: Accepted, replacing: str) -> None:
        now = self.own()
        if replacing != (now.accepted.desired.content_hash if now.accepted else ""):
            raise ReconcilerError("another revision was accepted meanwhile", "Plan and apply again.")
        cluster = accepted.desired.cluster.name
        self._swap(now, replace(now.head, cluster=cluster, accepted=self._blobs.write(accepted)))

    def note_attempt(self, attempted: Attempted) -> None:
        now = self.own()
        self._swap(now, replace(now.head, attempted=self._blobs.write(attempted)))

    def commit(self, events: Sequence[Event], at: float, based_on: int) -> None:
        now = self.own()
        check_serial(now.records.counters, based_on)
        before, after, logged = now.records, now.records.copy(), []
        for event in events:
            record(after, event, at)
            logged.append(LoggedEvent(after.counters.serial, at, event))
        old = now.head.changes
        changes = replace(
            old,
            jobs=old.jobs | _changed(before.jobs, after.jobs),
            nodes=old.nodes | _changed(before.nodes, after.nodes),
            last_starts=old.last_starts | _changed(before.last_starts, after.last_starts),
        )
        if logged:
            recent = (*now.head.recent, *logged)
            self._swap(now, replace(now.head, counters=after.counters, changes=changes, recent=recent))

    def note_launches(self, launches: Launches, forgotten: Iterable[str]) -> None:
        now = self.own()
        noted = {name: (end,) for name, end in launches.items()}
        changes = replace(
            now.head.changes, launches={**now.head.changes.launches, **dict.fromkeys(forgotten), **noted}
        )
        self._swap(now, replace(now.head, changes=changes))

    def clear(self) -> None:
        self._swap(self.own(), Head(secrets.token_hex(8), writer=self._writer))

    def _compacted(self, head: Head) -> Head:
        if len(msgspec.json.encode((head.changes, head.recent))) < HEAD_BYTES:
            return head
        now = self._contents(head, "")
        launches = {name: (end,) for name, end in now.launches.items()}
        base = _Bulk({**now.records.jobs}, {**now.records.nodes}, {**now.records.last_starts}, {**launches})
        sealed = [(head.counters.serial, self._blobs.write(head.recent))] if head.recent else []
        history = (*head.history, *sealed)[-KEPT_SEGMENTS:]
        return replace(head, base=self._blobs.write(base), changes=_Bulk(), history=history, recent=())

    def _swap(self, before: Contents, head: Head) -> None:
        head = self._compacted(head)
        body = {
            "metadata": {"name": HEAD, "resourceVersion": before.version},
            "data": {"version": str(VERSION)},
            "binaryData": {"head": pack(head)},
        }
        method, path = ("PUT", self._path) if before.version else ("POST", self._api.path("configmaps"))
        try:
            version = self._api.call(method, path, ConfigMap, body).metadata.resource_version
        except ReconcilerError as error:
            self._is_current = False  # it may have been stored, and only the answer lost
            if not isinstance(error, ApiError) or error.code not in (404, 409):
                raise
            found = self.own()
            if found.head != head:
                raise ReconcilerError("the state changed meanwhile", "Apply again.") from error
            version = found.version
        after = self._contents(head, version)
        with self._lock:
            self._last, self._is_current = after, True
        self._blobs.delete(before.head.shards() - head.shards())
