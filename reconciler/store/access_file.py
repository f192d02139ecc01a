"""`access.db`: its format, its transactions, and its failures as messages.

Each call opens the file anew, so that any thread or process may make one and sees every earlier write. It has
no write-ahead log, so reading needs no write: tokens are still checked on a full disk.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from reconciler.model.errors import ReconcilerError
from reconciler.store.schema import SqliteFormat, disk_errors
from reconciler.wire.versions import additions_only

_BUSY_SECONDS = 30
_COARSEST_CLOCK = 3.0  # seconds; two writes so close together may leave a file with the same times
_VERSION_1 = (
    "CREATE TABLE grants (id TEXT PRIMARY KEY, role TEXT NOT NULL, name TEXT NOT NULL,"
    " created_at REAL NOT NULL, expires_at REAL, revoked_at REAL, digest TEXT NOT NULL)",
    "CREATE UNIQUE INDEX joined ON grants (name) WHERE role = 'node' AND revoked_at IS NULL",
    "CREATE TABLE secrets (project TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL,"
    " updated_at REAL NOT NULL, PRIMARY KEY (project, name))",
)


def _add_fingerprints(connection: sqlite3.Connection) -> None:
    """Version 2 also has the role `plan`."""
    connection.execute(
        "CREATE TABLE fingerprints (project TEXT NOT NULL, start BLOB NOT NULL, length INTEGER NOT NULL,"
        " digest BLOB NOT NULL)"
    )


_add_users = additions_only  # version 3 has the role `user`

FORMAT = SqliteFormat(_add_fingerprints, _add_users, application_id=0x52434E41, version_1=_VERSION_1)


class AccessFile:
    """Queries and transactions on the database of tokens and secrets."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self, query: str, *values: object) -> list[Any]:
        """It creates no file."""
        with self._explained("read"):
            if not self.path.exists():
                return []
            with closing(self._connect()) as connection:
                return (
                    FORMAT.read(connection, self.path, lambda db: db.execute(query, values).fetchall()) or []
                )

    @contextmanager
    def write(self) -> Iterator[sqlite3.Connection]:
        """One transaction, on disk when it returns."""
        with self._explained("write"):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Never opens a file that is there: closing it would drop the locks that other threads hold in SQLite.
            with suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            with closing(self._connect()) as connection:
                for setting in ("synchronous = EXTRA", "fullfsync = ON", "secure_delete = ON"):
                    connection.execute(f"PRAGMA {setting}")
                connection.execute("BEGIN IMMEDIATE")
                FORMAT.upgrade(connection, self.path)
                yield connection
                connection.commit()

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        return sqlite3.connect(uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None)

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            with disk_errors(f"{verb} the tokens and secrets in {self.path}"):
                yield
        except UnicodeEncodeError:
            raise ReconcilerError("a name or value isn't valid UTF-8") from None
        except sqlite3.DatabaseError as error:
            raise ReconcilerError(f"{self.path} is damaged: {error}", "Restore it from a backup.") from error


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """A value that any later write to the file changes. None where the file is too fresh to be sure of that."""
    try:
        status = path.stat()
    except OSError:
        return None
    if time.time() - max(status.st_mtime, status.st_ctime) < _COARSEST_CLOCK:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
