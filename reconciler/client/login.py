"""Which server to work through, and with which token. Every command asks, so this imports next to nothing."""

import os
from pathlib import Path
from typing import NamedTuple

LOCAL = "local"
"""In the place of a server's address: use no server, whatever login there is."""

OTHER_CLUSTER_HINT = (
    "The server is that of --server, RECONCILER_SERVER or `reconciler login`."
    f" To work on this machine instead: export RECONCILER_SERVER={LOCAL}"
)


class ChosenServer(NamedTuple):
    url: str
    token: str  # empty where there is none for it


def find_server(url: str | None = None, token: str | None = None) -> ChosenServer | None:
    """None means no server. Each value is the one given, or else the environment's, or else the login's.

    RECONCILER_STATE_DIR names a state on this machine, so it wins over the login too. A stored token is only
    ever paired with the address that it was stored for.
    """
    url = url or os.environ.get("RECONCILER_SERVER")
    token = token or os.environ.get("RECONCILER_TOKEN")
    if url == LOCAL or (not url and os.environ.get("RECONCILER_STATE_DIR")):
        return None
    if not (url and token) and os.access(path := login_path(), os.F_OK):
        from reconciler.client.login_file import read_logins

        logins = read_logins(path)
        url = url or logins.current
        token = token or logins.token_for(url)
    return ChosenServer(url, token or "") if url else None


def login_path() -> Path:
    from platformdirs import user_config_dir

    return Path(user_config_dir("reconciler"), "login.json")
