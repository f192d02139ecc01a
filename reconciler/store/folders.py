"""Where state is kept when no folder is given."""

import os
from pathlib import Path

from reconciler.model.errors import ReconcilerError


def default_server_dir() -> Path:
    """Beside the clusters' own folders, whose names never start with a dot."""
    return state_root() / ".server"


def state_root() -> Path:
    """It holds every default state folder."""
    given = Path(os.environ.get("XDG_STATE_HOME", ""))
    try:
        return (given if given.is_absolute() else Path.home() / ".local" / "state") / "reconciler"
    except RuntimeError as error:
        raise ReconcilerError("can't find your home folder", "Give --state-dir.") from error
