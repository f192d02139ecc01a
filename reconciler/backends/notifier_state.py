"""Where a server's notifier keeps its place in the event log, and what it has yet to send."""

from pathlib import Path
from typing import Protocol

from reconciler.agent.supervisor import files
from reconciler.backends.local.folder import StateFolder


class StateSlot(Protocol):
    """One stored value. Only the holder of the lease uses it."""

    def read(self) -> bytes:
        """Empty until the first write."""

    def write(self, value: bytes) -> None:
        """Whole or not at all, and durable when it returns."""


class FileSlot:
    """In a state folder. A backup leaves it out, so a restore sends no old news."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = StateFolder(state_dir)

    def read(self) -> bytes:
        with self._folder.explained():
            return self._folder.notifier.read_bytes() if self._folder.notifier.exists() else b""

    def write(self, value: bytes) -> None:
        with self._folder.explained():
            files.replace(self._folder.notifier, value, durable=True)
