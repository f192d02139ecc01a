"""`uploads.db`: the contents of uploads, by project and hash.

In SQLite, any number of small files takes one `fsync`, a killed writer leaves nothing behind, and a backup is
consistent. It is a file of its own, so that an upload never makes the control loop wait. Every call holds the one
connection only for a few megabytes.
"""

import os
import shutil
import sqlite3
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from reconciler.model.errors import ReconcilerError
from reconciler.store.schema import DiskFull, SqliteFormat, disk_errors
from reconciler.wire.uploads import content_hash

FILE = "uploads.db"
FILES = (FILE, f"{FILE}-wal", f"{FILE}-shm")
FORMAT = SqliteFormat(
    application_id=0x52434E55,
    version_1=(  # two tables, since a change of a mark would rewrite the bytes in its row
        "CREATE TABLE bodies (id INTEGER PRIMARY KEY, body BLOB NOT NULL)",
        "CREATE TABLE contents (project TEXT NOT NULL, hash TEXT NOT NULL, size INTEGER NOT NULL,"
        " body_id INTEGER NOT NULL, marked_at REAL, PRIMARY KEY (project, hash)) WITHOUT ROWID",
    ),
)

_BUSY_SECONDS = 30
# What uploads leave free, each as the lesser of an amount and a share of the disk. The first is a little more than
# the state needs beside its reserve, and the second than a node on the same disk needs to start jobs.
_LEFT_FREE = ((640 << 20, 1 / 6), (2200 << 20, 0.06))
_DELETED_AT_ONCE = 32
_LISTED = "project = ? AND hash IN (SELECT value FROM json_each(?))"
_SETTINGS = ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "journal_size_limit = 8388608")


class SqliteContents:
    """The `ContentStore` of a state folder. Any thread or process may use it."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / FILE
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def claim(self, project: str, hashes: Collection[str]) -> dict[str, int]:
        query, values = (
            f"SELECT hash, size, marked_at FROM contents WHERE {_LISTED}",
            (project, _json(hashes)),
        )
        rows = self._rows(query, *values)
        if any(marked_at is not None for _, _, marked_at in rows):
            with self._transaction() as db:
                db.execute(f"UPDATE contents SET marked_at = NULL WHERE {_LISTED}", values)
                rows = db.execute(query, values).fetchall()  # some may have been deleted meanwhile
        return {each: size for each, size, _ in rows}

    def read(self, project: str, hashes: Collection[str]) -> dict[str, bytes]:
        query = f"SELECT hash, body FROM contents JOIN bodies ON id = body_id WHERE {_LISTED}"
        found = dict(self._rows(query, project, _json(hashes)))
        damaged = [each for each, body in found.items() if content_hash(body) != each]
        for each in damaged:  # deleted, so that the next upload sends it again
            with self._transaction() as db:
                _delete(db, "project = ? AND hash = ?", (project, each))
            del found[each]
        return found

    def write(self, project: str, contents: Mapping[str, bytes]) -> None:
        self._check_room(sum(map(len, contents.values())))
        with self._transaction() as db:
            for each, body in contents.items():
                unmark = "UPDATE contents SET marked_at = NULL WHERE project = ? AND hash = ?"
                if not db.execute(unmark, (project, each)).rowcount:
                    body_id = db.execute("INSERT INTO bodies (body) VALUES (?)", (body,)).lastrowid
                    db.execute(
                        "INSERT INTO contents VALUES (?, ?, ?, ?, NULL)", (project, each, len(body), body_id)
                    )

    def sweep(self, keep: Collection[tuple[str, str]], now: float, marked_before: float) -> None:
        marks: list[tuple[float | None, str, str]] = []
        old = []
        for project, each, marked_at in self._rows("SELECT project, hash, marked_at FROM contents"):
            if (project, each) in keep:
                if marked_at is not None:
                    marks.append((None, project, each))
            elif marked_at is None:
                marks.append((now, project, each))
            elif marked_at < marked_before:
                old.append((project, each, marked_at))
        for first in range(0, len(old), _DELETED_AT_ONCE):
            with self._transaction() as db:
                for row in old[first : first + _DELETED_AT_ONCE]:
                    _delete(db, "project = ? AND hash = ? AND marked_at = ?", row)  # if still marked
        if marks:
            with self._transaction() as db:
                db.executemany("UPDATE contents SET marked_at = ? WHERE project = ? AND hash = ?", marks)
        if old:
            self._rows("PRAGMA wal_checkpoint")  # only now does the file shrink

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def _check_room(self, size: int) -> None:
        with self._explained():
            disk = shutil.disk_usage(self._path.parent)
        left_free = max(min(amount, disk.total * share) for amount, share in _LEFT_FREE)
        if disk.free - 2 * size < left_free:  # it is written to the log first
            raise DiskFull(
                f"can't store the folder: the disk of {self._path.parent} is nearly full",
                "An administrator has to free space there. What is left is kept for the cluster's state.",
            )

    def _rows(self, query: str, *values: object) -> list[Any]:
        """It creates no file."""
        with self._lock, self._explained():
            return self._connected().execute(query, values).fetchall() if self._path.exists() else []

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """On disk when it returns."""
        with self._lock, self._explained(), self._connected() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def _connected(self) -> sqlite3.Connection:
        if self._connection is None:
            # Never opens a file that is there: closing it would drop the locks that other threads hold in SQLite.
            with suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            connection = sqlite3.connect(
                self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            weakref.finalize(self, connection.close).atexit = False
            is_current = FORMAT.stored_version(connection, self._path) == FORMAT.version
            if not is_current:
                connection.execute("PRAGMA auto_vacuum = FULL")  # it works only before the first table
            for setting in _SETTINGS:
                connection.execute(f"PRAGMA {setting}")
            if not is_current:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    FORMAT.upgrade(connection, self._path)
            self._connection = connection
        return self._connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with disk_errors(f"use the uploads in {self._path}"):
                yield
        except sqlite3.DatabaseError as error:
            hint = "Stop the server, and restore or delete that file. Without it, jobs from `run` can't start again."
            raise ReconcilerError(f"{self._path} is damaged: {error}", hint) from error


def _delete(db: sqlite3.Connection, condition: str, values: tuple[object, ...]) -> None:
    db.execute(f"DELETE FROM bodies WHERE id = (SELECT body_id FROM contents WHERE {condition})", values)
    db.execute(f"DELETE FROM contents WHERE {condition}", values)


def _json(hashes: Collection[str]) -> str:
    return msgspec.json.encode(list(hashes)).decode()
