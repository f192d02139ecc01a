"""The store on Kubernetes: the applied revision, the records and the event log, in ConfigMaps.

Only one ConfigMap ever changes: the head (see `head`). It names the blobs that hold the bulk, and holds what has
changed since they were written. So every write is one compare-and-swap, and a new writer fences out the old one by
putting its own name there. When the head has grown too large, its contents move into new blobs.

Somebody may delete any of these. The writer notices, and puts them back from memory. If there is no writer, whoever
reads the state next rebuilds the records from their copies (see `record_copies`), and the next writer stores them.
"""

import logging
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from reconciler.backends.kubernetes.api import ApiError, KubeApi
from reconciler.backends.kubernetes.blobs import Blobs, MissingBlob
from reconciler.backends.kubernetes.event_log import EventLog
from reconciler.backends.kubernetes.head import FORMAT, Blob, Head, Tables, pack, unpack
from reconciler.backends.kubernetes.names import HEAD
from reconciler.backends.kubernetes.objects import ConfigMap, KubeNode, Pod
from reconciler.backends.kubernetes.record_copies import FoundCopies, rebuilt
from reconciler.model.desired import AppliedRevision, LastSeenRevision
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Event, LoggedEvent
from reconciler.model.jobs import Job
from reconciler.model.log_summary import LogWindow
from reconciler.model.node_reports import ReplicaStatus
from reconciler.model.records import TABLES, Records
from reconciler.model.wanted_jobs import wanted_job
from reconciler.planning.apply_event import record
from reconciler.store.store import check_serial

T = TypeVar("T")
Launches = dict[str, ReplicaStatus | None]
"""By the name of its Pod, each replica that must not be started (again), and its end once that is known."""

HEAD_BYTES = 256_000  # of changes and events, before compression
KEPT_SEGMENTS = 100
_log = logging.getLogger("reconciler")


class FencedOut(ReconcilerError):
    """The head is no longer the one that this writer wrote."""


class StoredState(NamedTuple):
    """The state as one head describes it. It is never changed in place, so any thread may read it."""

    head: Head
    version: str  # of the head's ConfigMap; empty where there is none
    records: Records
    launches: Launches
    accepted: AppliedRevision | None

    def job(self, job_id: str) -> Job | None:
        """As it is wanted now, by the repo or by `run`."""
        return wanted_job(self.accepted.desired, self.records, job_id) if self.accepted else None


def _entries(base: Tables, changes: Tables, table: str) -> dict[str, Any]:
    merged = getattr(base, table) | getattr(changes, table)
    return {key: value for key, value in merged.items() if value is not None}


def _with_changes(head: Head, changes: Mapping[str, Mapping[str, object]]) -> Head:
    merged = {table: getattr(head.changes, table) | entries for table, entries in changes.items()}
    return replace(head, changes=replace(head.changes, **merged))


class ConfigMapStore:
    """Reads the state from any thread, and writes it once `take_over` has made this process its writer."""

    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._blobs = Blobs(api)
        self._log = EventLog(self._blobs)
        self._path = api.path("configmaps", HEAD)
        self._writer = ""
        self._written_serial = 0
        self._last = StoredState(Head(), "", Records(), {}, None)
        self._is_current = False
        self._has_sought_copies = False  # then `_last` is what they gave, for as long as there is no head
        self._last_missed = ""  # so that one loss gives one warning
        self._lock = threading.Lock()  # so that a slow reader can't put back what the writer has replaced

    def read(self) -> StoredState:
        """The writer answers from memory."""
        return self._last if self._is_current else self._retrying(lambda contents: contents)

    def _retrying(self, use: Callable[[StoredState], T]) -> T:
        """A blob may be deleted after we have read the head that names it. Then there is a newer head."""
        for _ in range(5):
            try:
                return use(self._fetch())
            except MissingBlob:
                continue
        return use(self._fetch(lacks_blobs=True))

    def _fetch(self, *, lacks_blobs: bool = False) -> StoredState:
        found, last = self._api.get(self._path, ConfigMap), self._last
        version = found.metadata.resource_version if found else ""
        if found is None and self._writer and last.head.writer == self._writer:
            return last  # `_swap` will put it back
        if version == last.version and (version or self._has_sought_copies) and not lacks_blobs:
            return last
        if found is None:
            head = self._without_head()
        else:
            data, format_version = found.binary_data.get("head", b""), found.data.get("version", "")
            head = unpack(self._api, data, format_version, "head", Head)
            if lacks_blobs:
                head = self._without_lost_blobs(head, self._blobs.if_readable)
        contents = self._contents(head, version)
        with self._lock:
            if not self._is_current:
                self._last, self._has_sought_copies = contents, found is None
        return contents

    def _without_head(self) -> Head:
        """An empty one, unless there are signs of an earlier state."""
        found = FoundCopies.fetch(self._api, "")
        if not found.copies:
            return Head()
        self._warn(HEAD, "the records are rebuilt from Pods and Nodes, but `events` is lost")
        blob = self._blobs.last_accepted()
        cluster = self._blobs.read(blob, "accepted", AppliedRevision).desired.cluster.name if blob else ""
        return rebuilt(self._api, Head(found.store, cluster, accepted=blob), None, found)

    def _without_lost_blobs(self, head: Head, replacement: Callable[[Blob], Blob]) -> Head:
        mended = head.with_blobs(replacement)
        if head.base and not mended.base:
            self._warn(head.base[0], "the records are rebuilt from Pods and Nodes")
            return rebuilt(self._api, mended, None, FoundCopies.fetch(self._api, head.store))
        if head.accepted and not mended.accepted:
            self._warn(head.accepted[0], "the repo has to be applied again")
        return mended

    def _warn(self, what: str, consequence: str) -> None:
        if what != self._last_missed:
            _log.warning(f"the namespace {self._api.namespace} has lost the ConfigMap {what}: {consequence}")
        self._last_missed = what

    def _contents(self, head: Head, version: str) -> StoredState:
        base = self._blobs.read(head.base, "base", Tables) if head.base else Tables()
        records = Records(head.counters, **{table: _entries(base, head.changes, table) for table in TABLES})
        launches = {name: end for name, (end,) in _entries(base, head.changes, "launches").items()}
        accepted = self._blobs.read(head.accepted, "accepted", AppliedRevision) if head.accepted else None
        self._blobs.remember_only(head.blobs())
        return StoredState(head, version, records, launches, accepted)

    def attempted(self) -> LastSeenRevision | None:
        def read(now: StoredState) -> LastSeenRevision | None:
            blob = now.head.attempted
            return self._blobs.read(blob, "attempted", LastSeenRevision) if blob else None

        return self._retrying(read)

    def events(
        self, job: str, node: str, after: int, limit: int | None, before: int = 0
    ) -> list[LoggedEvent]:
        return self._retrying(lambda now: self._log.select(now.head, job, node, after, limit, before))

    def events_since(self, at: float) -> LogWindow:
        return self._retrying(lambda now: self._log.window(now.head, at))

    def take_over(self, writer: str) -> None:
        """Fences out the last writer, brings the head up to this release's format, and deletes stray blobs."""
        # Listed first: whatever of these the fenced head doesn't name, no head ever will.
        existing, self._writer = self._blobs.all_names(), writer
        self._has_sought_copies = False
        for last_try in (False, False, True):
            now = self.read()
            try:
                head = replace(now.head, writer=writer, store=now.head.store or secrets.token_hex(8))
                self._swap(now, self._log.indexed(head))
                break
            except ReconcilerError:
                if last_try:
                    raise
        self.put_back_deleted()
        self._blobs.delete(existing - self._last.head.shards())

    def put_back_deleted(self) -> None:
        """For the writer. What it doesn't have in memory, which is at most old history, it gives up."""
        versions = {each.name: each.metadata.resource_version for each in self._blobs.config_maps()}
        if versions.get(HEAD) != self._last.version:
            self._is_current = False
        now = self.read()
        missing = sorted(({HEAD} | now.head.shards()) - versions.keys())
        if missing and now.head.writer == self._writer and now.head.counters.serial >= self._written_serial:
            self._warn(missing[0], "restoring the state from memory")
            before = now._replace(version="") if HEAD in missing else now
            self._swap(before, self._with_blobs_put_back(now.head))

    def _with_blobs_put_back(self, head: Head) -> Head:
        present = self._blobs.all_names()
        return self._without_lost_blobs(
            head, lambda blob: blob if present.issuperset(blob) else self._blobs.written_again(blob)
        )

    def catch_up(self, nodes: list[KubeNode], pods: list[Pod]) -> None:
        """For a new writer whose state is older than these objects, as when it was restored from a backup.

        Its applied revision is as old, and would stop the jobs that have been added since. So it is dropped.
        """
        now = self.own()
        found = FoundCopies.among(self._api.namespace, now.head.store, nodes, pods)
        if found.last_serial > now.head.counters.serial:
            _log.warning(
                "the state is older than its Pods and Nodes:"
                " their records are added to it, and the repo has to be applied again"
            )
            base = self._blobs.read(now.head.base, "base", Tables) if now.head.base else Tables()
            self._swap(now, rebuilt(self._api, replace(now.head, accepted=()), base, found))

    def step_down(self) -> None:
        self._writer, self._is_current = "", False

    def is_own(self) -> bool:
        return self.read().head.writer == self._writer

    def own(self) -> StoredState:
        now = self.read()
        if now.head.writer != self._writer:
            raise FencedOut(
                f"the lease has passed to {now.head.writer or 'nobody'}, so this process may not write",
                "Jobs keep running. Run it again.",
            )
        if now.head.counters.serial < self._written_serial:
            raise FencedOut("the state has been replaced by an older one", "Jobs keep running. Run it again.")
        return now

    def accept(self, accepted: AppliedRevision, replacing: str) -> None:
        now = self.own()
        if replacing != (now.accepted.desired.content_hash if now.accepted else ""):
            raise ReconcilerError("another revision was accepted meanwhile", "Plan and apply again.")
        cluster = accepted.desired.cluster.name
        self._swap(now, replace(now.head, cluster=cluster, accepted=self._blobs.write(accepted)))

    def save_last_seen(self, attempted: LastSeenRevision) -> None:
        now = self.own()
        self._swap(now, replace(now.head, attempted=self._blobs.write(attempted)))

    def commit(self, events: Sequence[Event], at: float, based_on: int) -> None:
        now = self.own()
        check_serial(now.records.counters, based_on)
        after, logged = now.records.copy(), []
        for event in events:
            record(after, event, at)
            logged.append(LoggedEvent.of(after.counters.serial, at, event))
        if logged:
            head = _with_changes(now.head, after.changes_since(now.records))
            self._swap(now, replace(head, counters=after.counters, recent=(*head.recent, *logged)))

    def note_launches(self, launches: Launches, forgotten: Iterable[str]) -> None:
        now = self.own()
        noted = {name: (end,) for name, end in launches.items()}
        self._swap(now, _with_changes(now.head, {"launches": dict.fromkeys(forgotten) | noted}))

    def clear(self) -> None:
        self._swap(self.own(), Head(secrets.token_hex(8), writer=self._writer))

    def _compacted(self, head: Head) -> Head:
        if len(msgspec.json.encode((head.changes, head.recent))) < HEAD_BYTES:
            return head
        old = self._blobs.read(head.base, "base", Tables) if head.base else Tables()
        base = Tables(**{table: _entries(old, head.changes, table) for table in Tables.__struct_fields__})
        return replace(self._log.sealed(head, KEPT_SEGMENTS), base=self._blobs.write(base), changes=Tables())

    def _swap(self, before: StoredState, head: Head) -> None:
        head = self._compacted(head)
        body = {
            "metadata": {"name": HEAD, "resourceVersion": before.version},
            "data": {"version": str(FORMAT.version)},
            "binaryData": {"head": pack(head)},
        }
        method, path = ("PUT", self._path) if before.version else ("POST", self._api.path("configmaps"))
        try:
            version = self._api.call(method, path, ConfigMap, body).metadata.resource_version
        except ReconcilerError as error:
            self._is_current = False  # it may have been stored, and only the answer lost
            if not isinstance(error, ApiError) or error.code not in (404, 409):
                raise
            if error.code == 404 and before.version:
                self._warn(HEAD, "restoring the state from memory")
                self._swap(before._replace(version=""), self._with_blobs_put_back(head))
                return
            found = self.own()
            if found.head != head:
                raise ReconcilerError("the state changed meanwhile", "Apply again.") from error
            version = found.version
        after = self._contents(head, version)
        with self._lock:
            self._last, self._is_current, self._last_missed = after, True, ""
        self._written_serial = head.counters.serial
        self._blobs.delete(before.head.shards() - head.shards())
