"""`backup` and `restore`, on the machine that holds the state."""

from pathlib import Path
from typing import Annotated

import typer

from reconciler.cli.output import show

_File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup.")]
_StateDir = Annotated[
    Path | None,
    typer.Option(
        "--state-dir",
        envvar="RECONCILER_STATE_DIR",
        metavar="DIR",
        help="Where the state is kept. By default, where `serve` keeps it.",
    ),
]


def backup(file: _File, state_dir: _StateDir = None) -> None:
    """Copy the state, with its tokens, secrets and TLS key, to one file. Safe while a server runs."""
    from reconciler.backends import backups
    from reconciler.store.access import default_server_dir

    manifest = backups.backup(state_dir or default_server_dir(), file)
    show([f"Wrote {file} ({', '.join(manifest.files)}). Keep it as private as the state folder."])


def restore(file: _File, state_dir: _StateDir = None) -> None:
    """Put a backup into a state folder that holds no state. Stop the old server first."""
    from reconciler.backends import backups
    from reconciler.render.text import moment
    from reconciler.store.access import default_server_dir

    state_dir = state_dir or default_server_dir()
    manifest = backups.restore(file, state_dir)
    show(
        [
            f"Restored the state of {moment(manifest.at)} into {state_dir}.",
            "Jobs that began since then will be stopped and run again. Tokens revoked since then are valid again.",
        ]
    )
