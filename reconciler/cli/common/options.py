"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from reconciler.model.errors import ReconcilerError

Format = Literal["text", "json"]


def flag(usage: str, text: str, **more: Any) -> Any:
    """An option. `usage` is as the help shows it: "-p --project PROJECT", or "--wait" for one with no value."""
    *names, last = usage.split()
    if last.startswith("-"):
        return typer.Option(*names, last, help=text, **more)
    return typer.Option(*names, metavar=last, help=text, **more)


def argument(name: str, text: str) -> Any:
    return typer.Argument(metavar=name, help=text)


def seconds_of(name: str, text: str) -> float:
    """The value of a flag that takes a duration."""
    from reconciler.model.quantities import parse_duration

    try:
        return parse_duration(text)
    except ReconcilerError as error:
        raise ReconcilerError(f"{name}: {error.message}", error.hint) from error


HERE = Path()
OUTPUT_FLAG = flag("-o --output", "What to print.")

Folder = Annotated[Path, argument("DIR", "The cluster repo.")]
FolderOption = Annotated[Path, flag("-C --directory DIR", "The cluster repo.")]
Output = Annotated[Format, OUTPUT_FLAG]
StateDir = Annotated[
    Path | None,
    flag(
        "--state-dir DIR",
        "Where the state is kept. By default, in your state folder: the local back end has a folder for"
        " each cluster name, and a server has one of its own, which `token` and `secret` use.",
        envvar="RECONCILER_STATE_DIR",
    ),
]
Revision = Annotated[str | None, flag("--revision REV", "Read this commit instead of the files on disk.")]
Snapshot = Annotated[Path | None, flag("--observed FILE", "Read this snapshot instead of the back end.")]
Full = Annotated[bool, flag("--full", "List everything, even in a large plan.")]
