"""Tells our SQLite files from other programs', and from those of a newer release."""

import sqlite3
from pathlib import Path

from reconciler.model.errors import ReconcilerError
from reconciler.wire.versions import check_version


def has_schema(connection: sqlite3.Connection, path: Path, application_id: int, version: int) -> bool:
    """False for a database with nothing in it yet."""
    if not connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall():
        return False
    if connection.execute("PRAGMA application_id").fetchone()[0] != application_id:
        raise ReconcilerError(f"{path} is another program's database", "Use another state folder.")
    check_version(connection.execute("PRAGMA user_version").fetchone()[0], version, str(path))
    return True
