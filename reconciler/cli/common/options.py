"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from reconciler.model.errors import ReconcilerError

Format = Literal["text", "json"]


def flag(names: str, metavar: str, text: str, **more: Any) -> Any:
    """An option whose help states its own default. `names` is separated by spaces, as in "-p --project"."""
    return typer.Option(*names.split(), metavar=metavar, help=text, show_default=False, **more)


def seconds_of(name: str, text: str) -> float:
    """The value of a flag that takes a duration."""
    from reconciler.model.quantities import parse_duration

    try:
        return parse_duration(text)
    except ReconcilerError as error:
        raise ReconcilerError(f"{name}: {error.message}", error.hint) from error


HERE = Path()

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The cluster repo.")]
FolderOption = Annotated[Path, typer.Option("-C", "--directory", metavar="DIR", help="The cluster repo.")]
Output = Annotated[Format, typer.Option("-o", "--output", help="What to print.")]
StateDir = Annotated[
    Path | None,
    flag(
        "--state-dir",
        "DIR",
        "Where the state is kept. By default, in your state folder: the local back end has a folder for"
        " each cluster name, and a server has one of its own, which `token` and `secret` use.",
        envvar="RECONCILER_STATE_DIR",
    ),
]
Revision = Annotated[str | None, flag("--revision", "REV", "Read this commit instead of the files on disk.")]
Snapshot = Annotated[Path | None, flag("--observed", "FILE", "Read this snapshot instead of the back end.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask.")]
Full = Annotated[bool, typer.Option("--full", help="List everything, even in a large plan.")]
