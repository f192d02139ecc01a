"""Arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Format(StrEnum):
    text = "text"
    json = "json"


HERE = Path()

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The cluster repo.")]
FolderOption = Annotated[Path, typer.Option("-C", "--directory", metavar="DIR", help="The cluster repo.")]
Output = Annotated[Format, typer.Option("-o", "--output", help="What to print.")]
StateDir = Annotated[
    Path | None,
    typer.Option(
        "--state-dir",
        envvar="RECONCILER_STATE_DIR",
        metavar="DIR",
        help="Where the state is kept. By default, in your state folder: the local back end has a folder for"
        " each cluster name, and a server has one of its own, which `token` and `secret` use.",
    ),
]
Revision = Annotated[
    str | None,
    typer.Option("--revision", metavar="REV", help="Read this commit instead of the files on disk."),
]
Snapshot = Annotated[
    Path | None,
    typer.Option("--observed", metavar="FILE", help="Read this snapshot instead of the back end."),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask.")]
Full = Annotated[bool, typer.Option("--full", help="List everything, even in a large plan.")]


def flag(names: str, metavar: str, text: str, **more: Any) -> Any:
    """An option whose help states its own default. `names` is separated by spaces, as in "-p --project"."""
    return typer.Option(*names.split(), metavar=metavar, help=text, show_default=False, **more)
