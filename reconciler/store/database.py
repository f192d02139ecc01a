"""`state.db`: its format and migrations, its transactions, and its failures as messages.

One process writes, through a write-ahead log, and any number read. A reader leaves no trace in the state folder.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from reconciler.model.errors import ReconcilerError
from reconciler.store.schema import SqliteFormat, disk_errors

T = TypeVar("T")

_BUSY_SECONDS = 30
_VERSION_1 = (
    "CREATE TABLE meta (name TEXT PRIMARY KEY, body BLOB NOT NULL)",
    "CREATE TABLE machines (name TEXT PRIMARY KEY, body BLOB NOT NULL)",
    "CREATE TABLE jobs (name TEXT PRIMARY KEY, body BLOB NOT NULL)",
    "CREATE TABLE nodes (name TEXT PRIMARY KEY, body BLOB NOT NULL)",
    "CREATE TABLE last_starts (name TEXT PRIMARY KEY, body BLOB NOT NULL)",
    "CREATE TABLE events (serial INTEGER PRIMARY KEY, job TEXT, node TEXT, body BLOB NOT NULL)",
    "CREATE INDEX events_by_job ON events (job) WHERE job IS NOT NULL",
    "CREATE INDEX events_by_node ON events (node) WHERE node IS NOT NULL",
    "CREATE TABLE attempts (serial INTEGER PRIMARY KEY, job TEXT NOT NULL, job_serial INTEGER NOT NULL,"
    " number INTEGER NOT NULL, body BLOB NOT NULL)",
    "CREATE INDEX attempts_by_job ON attempts (job, job_serial, number)",
)


def _add_summaries(connection: sqlite3.Connection) -> None:
    """The writer fills the table. Version 2 also has new events and fields, which need no change of old rows."""
    connection.execute(
        "CREATE TABLE summaries (serial INTEGER PRIMARY KEY, latest REAL NOT NULL, next_due INTEGER NOT NULL,"
        " body BLOB NOT NULL)"
    )


def _add_removed_jobs(connection: sqlite3.Connection) -> None:
    """Version 3 also has new events and fields, which need no change of old rows."""
    connection.execute("CREATE TABLE removed_jobs (name TEXT PRIMARY KEY, body BLOB NOT NULL)")


def _add_submissions(connection: sqlite3.Connection) -> None:
    """Version 4 also has new events and fields, which need no change of old rows."""
    connection.execute("CREATE TABLE submissions (name TEXT PRIMARY KEY, body BLOB NOT NULL)")
    connection.execute("CREATE TABLE owner_starts (name TEXT PRIMARY KEY, body BLOB NOT NULL)")


FORMAT = SqliteFormat(
    _add_summaries, _add_removed_jobs, _add_submissions, application_id=0x52434E4C, version_1=_VERSION_1
)


class DamagedStore(ReconcilerError):
    """The file is there, but its contents can't be read."""


class StateDatabase:
    """Transactions on `state.db`. The first write opens a connection, which stays until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer: sqlite3.Connection | None = None

    def read(self, query: Callable[[sqlite3.Connection], T]) -> T | None:
        """One consistent view, or None where nothing was ever stored. It creates no file."""
        with self._explained("read"):
            if self._writer:
                return FORMAT.read(self._writer, self.path, query)
            while (before := self._fingerprint()) is not None:
                # Even a read-only connection makes the WAL's files. While the WAL is missing or empty, the
                # file holds everything: read it as it is, and check afterwards that nobody began to write.
                has_wal = before[0]
                try:
                    answer = self._read_with_wal(query) if has_wal else self._read_as("immutable=1", query)
                except (sqlite3.Error, msgspec.DecodeError):
                    if self._fingerprint() == before:
                        raise
                else:
                    if has_wal or self._fingerprint() == before:
                        return answer
            return None

    def _read_with_wal(self, query: Callable[[sqlite3.Connection], T]) -> T | None:
        """With no writer, the first reader rebuilds the WAL's index. On a full disk it does that in memory."""
        try:
            return self._read_as("mode=ro", query)
        except sqlite3.OperationalError:
            return self._read_as("mode=ro&readonly_shm=1", query)

    def _read_as(self, parameters: str, query: Callable[[sqlite3.Connection], T]) -> T | None:
        with closing(_connect(f"{self.path.absolute().as_uri()}?{parameters}")) as connection:
            return FORMAT.read(connection, self.path, query)

    @contextmanager
    def write(self) -> Iterator[sqlite3.Connection]:
        """One transaction, on disk when it returns."""
        with self._explained("write"):
            connection = self._writer = self._writer or self._open_writer()
            connection.execute("BEGIN IMMEDIATE")
            try:
                FORMAT.upgrade(connection, self.path)
                yield connection
                connection.commit()
            finally:
                connection.rollback()

    def checkpoint(self) -> None:
        """Lets the next write start the WAL again, in room that it already has. A reader may prevent that."""
        if self._writer:
            with suppress(sqlite3.Error):
                self._writer.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def delete(self) -> None:
        self.close()
        for suffix in ("", "-wal", "-shm", "-journal"):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def _open_writer(self) -> sqlite3.Connection:
        if not self.path.exists():  # it holds every job's env
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
        connection = _connect(self.path.absolute().as_uri())
        try:
            FORMAT.stored_version(connection, self.path)  # a file that we refuse must not be changed
            for setting in ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON"):
                connection.execute(f"PRAGMA {setting}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _fingerprint(self) -> tuple[bool, int, int, int] | None:
        has_wal = False
        with suppress(FileNotFoundError):
            has_wal = Path(f"{self.path}-wal").stat().st_size > 0
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return has_wal, status.st_ino, status.st_size, status.st_mtime_ns

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            with disk_errors(f"{verb} the state in {self.path}", "Running jobs carry on."):
                yield
        except UnicodeEncodeError as error:
            raise ReconcilerError(
                f"{error.object!r} isn't valid UTF-8, so the state can't hold it"
            ) from error
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DamagedStore(
                f"the state in {self.path} is damaged: {error}",
                "Running jobs carry on. `reconciler restore` puts a backup in its place. On the local back end,"
                " `reconciler down` stops them and starts afresh.",
            ) from error


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(
        uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
    )
