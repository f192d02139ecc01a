"""What any of our SQLite files may meet with, though nothing is wrong with its contents."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from reconciler.model.errors import ReconcilerError


@contextmanager
def disk_trouble(task: str, comfort: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise ReconcilerError(
            f"can't {task}: {getattr(error, 'strerror', None) or error}",
            f"Check the free space and the permissions there. {comfort}".rstrip(),
        ) from error
