"""Who asks, where there is no server and so no token."""

import getpass
import os
from functools import cache

from reconciler.model.people import Caller


@cache
def local_caller() -> Caller:
    """Whoever can open the state is an admin. They go by their Unix user's name."""
    try:
        return Caller(getpass.getuser(), "admin")
    except (KeyError, OSError):  # in a container, the uid may have no name
        return Caller(f"uid-{os.getuid()}", "admin")
