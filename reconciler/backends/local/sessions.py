"""Shells and ports that were opened without a server, until a writer puts them into the event log.

`exec` must work while another command holds the lease, and must not keep one from taking it. So it leaves a file.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from reconciler.agent import disk
from reconciler.agent.supervisor import files
from reconciler.backends.fleet import Fleet
from reconciler.backends.local.folder import StateFolder
from reconciler.model.events import LoggedEvent, SessionOpened
from reconciler.model.value import Value
from reconciler.store.schema import DiskFull
from reconciler.store.store import SqliteStore


class _Note(Value, frozen=True):
    at: float
    event: SessionOpened


def leave_note(folder: StateFolder, event: SessionOpened) -> None:
    folder.sessions.mkdir(mode=0o700, exist_ok=True)
    name = f"{time.time_ns()}-{os.urandom(4).hex()}.json"
    files.replace(folder.sessions / name, disk.encode(_Note(time.time(), event)))


def noted(folder: StateFolder, store: SqliteStore) -> list[LoggedEvent]:
    """Oldest first, with the serials that they would get now."""
    notes = _notes(folder).values()
    last = max((each.serial for each in store.events("", "", 0, 1)), default=0) if notes else 0
    return [LoggedEvent(serial, note.at, note.event) for serial, note in enumerate(notes, last + 1)]


def log_noted(folder: StateFolder, fleet: Fleet) -> None:
    """Between two steps. On a full disk they wait."""
    for path, note in _notes(folder).items() if fleet.header.id else ():
        with suppress(DiskFull):
            fleet.commit([note.event], min(note.at, fleet.clock.now()), fleet.records.counters.serial)
            path.unlink()


def _notes(folder: StateFolder) -> dict[Path, _Note]:
    return {path: note for path in sorted(disk.entries(folder.sessions)) if (note := disk.load(path, _Note))}
