"""The state folder: where it is, and what in it is ours."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from reconciler.agent.disk import explained, safe_name, why_nearly_full
from reconciler.store import reserve, upload_contents, use_history
from reconciler.store.folders import state_root
from reconciler.store.store import StoreHeader, read_header


class StateFolder:
    """The paths in a state folder. It may also hold files that aren't ours."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = path / "reconciler.lock"  # made first and removed last: it marks the other names as ours
        self.database = path / "state.db"
        self.exit_pipe = path / "doorbell"
        self.host = path / "host.json"
        self.notifier = path / "notifier.json"
        self.nodes = path / "nodes"
        self.work = path / "work"
        self.mps = path / "mps"
        self.sessions = path / "opened-sessions"
        self.folders = (self.nodes, self.work, self.mps)
        self.contents = (
            self.database,
            self.exit_pipe,
            self.host,
            self.notifier,
            self.sessions,
            path / "faults",
            path / reserve.FOLDER,
            *(path / name for name in (*upload_contents.FILES, *use_history.FILES)),
            *self.folders,
        )

    def node(self, name: str) -> Path:
        return self.nodes / safe_name(name)

    def holds_state(self) -> bool:
        return any(os.path.lexists(path) for path in self.contents)

    def why_nearly_full(self) -> str:
        return why_nearly_full(self.path, self.work)

    def explained(self) -> AbstractContextManager[None]:
        return explained(self.path)


def default_state_dir(cluster: str) -> Path:
    return state_root() / safe_name(cluster)


def stored_state(state_dir: Path) -> StoreHeader | None:
    """Whose state the folder holds, if any. It only reads."""
    return read_header(StateFolder(state_dir).database)
