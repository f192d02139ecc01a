"""One cluster's state in SQLite: the applied revision, the records and the event log.

It stores what it is given, and decides nothing. Each method is one transaction, and each write checks inside
it that the state is still what the caller saw. Values are JSON, one row each, so a commit writes only what changed.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import count
from pathlib import Path
from sqlite3 import Connection
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import msgspec
from msgspec.json import decode, encode
from msgspec.structs import replace

from reconciler.model.desired import (
    AppliedRevision,
    BackendKind,
    LastSeenRevision,
    Revision,
    SimulatedMachine,
)
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Forgotten, LoggedEvent
from reconciler.model.log_summary import LogWindow
from reconciler.model.records import TABLES, Counters, JobRecord, Placement, Records
from reconciler.model.value import Value
from reconciler.store import event_log
from reconciler.store.database import StateDatabase
from reconciler.store.reserve import Reserve
from reconciler.store.schema import DiskFull

P = ParamSpec("P")
T = TypeVar("T")


class StoreHeader(Value, frozen=True):
    """Whose state this is, and how far it has got. Agents use `id` and `generation` to refuse a stale assignment."""

    cluster: str  # empty until the first revision is accepted
    id: str = ""  # random; empty until the first write
    generation: int = 0  # counts the writes
    content_hash: str = ""
    revision: Revision | None = None
    backend: BackendKind = "local"  # the kind of back end that made it
    floor: int = 0  # the first serial and generation after the last restore
    recovering: bool = False  # restored, and jobs that began after the backup may still run


class KnownMachine(Value, frozen=True):
    """A node's hardware as last seen, so that the node is known before it reports."""

    machine: SimulatedMachine
    retired: bool = False  # no longer part of the cluster, but still in use


class StoreContents(NamedTuple):
    """What a writer keeps in memory, read in one transaction."""

    header: StoreHeader
    records: Records
    machines: dict[str, KnownMachine]


class PastAttempt(NamedTuple):
    """Where an attempt ran, so that its output can be found after the job's record has moved on."""

    job: str
    job_serial: int
    number: int
    serial: int
    placements: tuple[Placement, ...]


def read_header(path: Path) -> StoreHeader | None:
    """Of whichever cluster the file belongs to. None where there is no state."""
    return StateDatabase(path).read(lambda connection: _meta(connection, "header", StoreHeader))


def _even_on_a_full_disk(
    write: Callable[Concatenate["SqliteStore", P], T],
) -> Callable[Concatenate["SqliteStore", P], T]:
    """Tries the transaction again: first in the room that the write-ahead log has, then in the reserve's."""

    @wraps(write)
    def retried(store: "SqliteStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        for tries in count():
            try:
                result = write(store, *args, **kwargs)
                break
            except DiskFull:
                if tries and not store.reserve.release():
                    raise
                store.database.checkpoint()
        store.reserve.refill()
        return result

    return retried


class SqliteStore:
    """The state in one `state.db`. It refuses that of another cluster, or of another kind of back end."""

    def __init__(self, path: Path, cluster: str, backend: BackendKind = "local") -> None:
        """With `cluster` empty, it opens any cluster's state."""
        self.database = StateDatabase(path)
        self.reserve = Reserve(path.parent)
        self._new = StoreHeader(cluster, backend=backend)

    def header(self) -> StoreHeader:
        return self._read(self._header) or self._new

    def contents(self, *, with_removed_jobs: bool = True) -> StoreContents:
        wanted = [table for table in TABLES if with_removed_jobs or table != "removed_jobs"]

        def query(connection: Connection) -> StoreContents:
            tables = {table: _rows(connection, table, TABLES[table]) for table in wanted}
            machines = _rows(connection, "machines", KnownMachine)
            return StoreContents(self._header(connection), Records(_counters(connection), **tables), machines)

        return self._read(query) or StoreContents(self._new, Records(), {})

    def accepted(self) -> AppliedRevision | None:
        return self._read(lambda connection: _meta(connection, "accepted", AppliedRevision))

    def attempted(self) -> LastSeenRevision | None:
        return self._read(lambda connection: _meta(connection, "attempted", LastSeenRevision))

    def upgrade(self) -> None:
        """For a new writer: migrates a state that an earlier release stored, and summarises its log.

        On a full disk that is left to the first write, so that a server still starts.
        """
        if not self.header().id:
            return
        try:
            with self.database.write() as connection:
                event_log.add_summaries(connection)
        except DiskFull:
            self.database.close()
        self.reserve.refill()

    @_even_on_a_full_disk
    def note(
        self, machines: Mapping[str, KnownMachine], attempted: LastSeenRevision | None, *, recovered: bool
    ) -> StoreHeader:
        """Stores what no assignment depends on: nodes' hardware, the last revision seen, the end of a recovery."""
        with self._write() as (connection, header):
            header = replace(header, recovering=header.recovering and not recovered)
            _put(connection, "meta", {"header": header} | ({"attempted": attempted} if attempted else {}))
            _put(connection, "machines", machines)
        return header

    def mark_restored(self, floor: int) -> None:
        """Makes serials and generations continue from `floor`, above all that the original may have used."""
        with self._write() as (connection, header):
            counters = _counters(connection)
            if floor <= max(counters.serial, header.generation):
                raise ReconcilerError("this machine's clock is behind the backup", "Set it, and try again.")
            header = replace(header, generation=floor, floor=floor, recovering=True)
            _put(connection, "meta", {"header": header, "counters": replace(counters, serial=floor)})

    @_even_on_a_full_disk
    def accept(
        self, accepted: AppliedRevision, replacing: str, machines: Mapping[str, KnownMachine | None]
    ) -> StoreHeader:
        """`machines` holds only those that change; None removes one."""
        name, content_hash = accepted.desired.cluster.name, accepted.desired.content_hash
        if (owner := self.header().cluster) not in ("", name):
            raise self._other_cluster(owner, name)
        with self._write() as (connection, header):
            if header.content_hash != replacing:
                raise ReconcilerError("another revision was accepted meanwhile", "Plan and apply again.")
            header = replace(header, cluster=name, content_hash=content_hash, revision=accepted.revision)
            _put(connection, "meta", {"header": header, "accepted": accepted})
            _put(connection, "machines", machines)
        return header

    @_even_on_a_full_disk
    def commit(
        self,
        before: Records,
        after: Records,
        log: Sequence[LoggedEvent],
        attempts: Sequence[PastAttempt],
        forgotten: Collection[str] = (),
    ) -> StoreHeader:
        """Appends the events that led from `before` to `after`, and writes the records that they changed.

        `forgotten` are the machines that the events drop.
        """
        with self._write() as (connection, header):
            check_serial(_counters(connection), before.counters.serial)
            _put(connection, "meta", {"header": header, "counters": after.counters})
            for table, changes in after.changes_since(before).items():
                _put(connection, table, changes)
            _put(connection, "machines", dict.fromkeys(forgotten))
            event_log.append(connection, log)
            for each in attempts:
                row = (each.serial, each.job, each.job_serial, each.number, encode(each.placements))
                connection.execute("INSERT INTO attempts VALUES (?, ?, ?, ?, ?)", row)
        return header

    def events(
        self, job: str, node: str, after: int, limit: int | None, before: int = 0
    ) -> list[LoggedEvent]:
        up_to = event_log.storable(before - 1) if before else event_log.LARGEST
        return (
            self._read(lambda connection: event_log.select(connection, job, node, after, limit, up_to)) or []
        )

    def events_since(self, at: float) -> LogWindow:
        return self._read(lambda connection: event_log.window(connection, at)) or LogWindow([], False)

    def removed_before(self, at: float, serials: Collection[int]) -> dict[int, str]:
        """The ids of those of these jobs that have run, and that the log shows to have been removed by then."""

        def query(connection: Connection) -> dict[int, str]:
            found = {}
            for serial, job in connection.execute("SELECT DISTINCT job_serial, job FROM attempts").fetchall():
                log = event_log.select(connection, job, after=serial) if serial in serials else ()
                if next((each.at for each in log if isinstance(each.event, Forgotten)), at) < at:
                    found[serial] = job
            return found

        return self._read(query) or {}

    def has_job(self, job: str) -> bool:
        sql = "SELECT 1 FROM jobs WHERE name = ?"
        return bool(self._read(lambda connection: connection.execute(sql, (job,)).fetchone()))

    def attempt(self, job: str, number: int) -> PastAttempt | None:
        """That attempt of the job that has this id now, or else of the last one that had it and ran."""

        def query(connection: Connection) -> PastAttempt | None:
            if row := connection.execute("SELECT body FROM jobs WHERE name = ?", (job,)).fetchone():
                job_serial = decode(row[0], type=JobRecord).serial
            else:
                sql = "SELECT job_serial, max(serial) FROM attempts WHERE job = ?"  # of the latest attempt
                job_serial = connection.execute(sql, (job,)).fetchone()[0]
            row = connection.execute(
                "SELECT serial, body FROM attempts WHERE job = ? AND job_serial = ? AND number = ?"
                " ORDER BY serial DESC LIMIT 1",
                (job, job_serial, event_log.storable(number)),
            ).fetchone()
            if row is None:
                return None
            return PastAttempt(job, job_serial, number, row[0], decode(row[1], type=tuple[Placement, ...]))

        return self._read(query)

    def _read(self, query: Callable[[Connection], T]) -> T | None:
        def checked(connection: Connection) -> T:
            self._header(connection)
            return query(connection)

        return self.database.read(checked)

    @contextmanager
    def _write(self) -> Iterator[tuple[Connection, StoreHeader]]:
        with self.database.write() as connection:
            old = self._header(connection)
            yield connection, replace(old, id=old.id or os.urandom(16).hex(), generation=old.generation + 1)

    def _header(self, connection: Connection) -> StoreHeader:
        header, cluster = _meta(connection, "header", StoreHeader) or self._new, self._new.cluster
        if header.backend != self._new.backend:
            raise ReconcilerError(
                f"the state in {self.database.path.parent} belongs to the {header.backend} back end,"
                f" not the {self._new.backend} one",
                "Reach it with --server, or give another --state-dir."
                if header.backend == "agents"
                else "Serve it with --local, or give another --state-dir.",
            )
        if cluster and header.cluster not in ("", cluster):
            raise self._other_cluster(header.cluster, cluster)
        return header if header.cluster else replace(header, cluster=cluster)

    def _other_cluster(self, owner: str, other: str) -> ReconcilerError:
        return ReconcilerError(
            f"the state in {self.database.path.parent} belongs to cluster {owner!r}, not {other!r}",
            "Give each cluster its own --state-dir, or change the Cluster's name back.",
        )


def check_serial(counters: Counters, based_on: int) -> None:
    if counters.serial != based_on:
        raise ReconcilerError(
            f"the records changed after this step was planned (event {based_on}, now {counters.serial})",
            "Nothing was done. Apply again.",
        )


def _counters(connection: Connection) -> Counters:
    return _meta(connection, "counters", Counters) or Counters()


def _meta(connection: Connection, name: str, kind: type[T]) -> T | None:
    row = connection.execute("SELECT body FROM meta WHERE name = ?", (name,)).fetchone()
    return decode(row[0], type=kind) if row else None


def _rows(connection: Connection, table: str, kind: type[T]) -> dict[str, T]:
    decoder = msgspec.json.Decoder(kind)
    return {
        name: decoder.decode(body) for name, body in connection.execute(f"SELECT name, body FROM {table}")
    }


def _put(connection: Connection, table: str, rows: Mapping[str, object]) -> None:
    connection.executemany(
        f"INSERT INTO {table} VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET body = excluded.body",
        ((name, encode(value)) for name, value in rows.items() if value is not None),
    )
    gone = ((name,) for name, value in rows.items() if value is None)
    connection.executemany(f"DELETE FROM {table} WHERE name = ?", gone)
