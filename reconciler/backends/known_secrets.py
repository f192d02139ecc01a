"""Tells the planner which of a fleet's secrets are set."""

from pathlib import Path

from reconciler.model.errors import ReconcilerError
from reconciler.model.prerequisites import Prerequisites, secret_key
from reconciler.store.access import AccessStore
from reconciler.store.access_file import stamp_of


class KnownSecrets:
    """The names of the secrets in `access.db`. Any process may set one at any time, so each call checks the file."""

    def __init__(self, state_dir: Path) -> None:
        self.access = AccessStore(state_dir)
        self._cached: tuple[object, Prerequisites] = (None, Prerequisites())  # with the file's stamp
        self._noticed: Prerequisites | None = None

    def prerequisites(self) -> Prerequisites:
        """From any thread. It costs one `stat` while the file stays the same."""
        stamp = stamp_of(self.access.path)  # first, so that a write during the query outdates its answer
        cached_stamp, found = self._cached
        if stamp and stamp == cached_stamp:
            return found
        try:
            entries = self.access.secrets()
        except ReconcilerError:  # jobs without secrets can still be planned, and a start says what is wrong
            return Prerequisites()
        found = Prerequisites({secret_key(each.project, each.name): each.updated_at for each in entries})
        self._cached = stamp, found
        return found

    def notice_change(self) -> bool:
        """Whether a secret was set or deleted since the last call. Only the writer calls it."""
        before, self._noticed = self._noticed, self.prerequisites()
        return before != self._noticed
