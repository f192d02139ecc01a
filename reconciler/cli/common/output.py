"""The only place that prints."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TextIO, TypeVar

T = TypeVar("T")

_COLOUR = re.compile(r"\x1b\[\d+m")


class CommandFailed(Exception):
    """Ends the command with this exit status. The error has already been printed."""

    def __init__(self, status: int = 1) -> None:
        self.status = status


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def show(lines: Iterable[str], *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    text = "".join(f"{line}\n" for line in lines)
    stream.write(text if is_terminal(stream) and not os.environ.get("NO_COLOR") else _COLOUR.sub("", text))
    stream.flush()


def show_json(value: object) -> None:
    import msgspec

    data = msgspec.json.encode(value)
    show_bytes((msgspec.json.format(data) if is_terminal(sys.stdout) else data) + b"\n")


def show_result(result: T, output: str, as_text: Callable[[T], Iterable[str]]) -> None:
    """Prints a command's result in the format that `-o` chose."""
    if output == "json":
        show_json(result)
    else:
        show(as_text(result))


def show_outcome(result: object, output: str, *lines: str) -> None:
    """Prints what a command did: `result` for a script, or `lines` for a person."""
    show_result(result, output, lambda _: lines)


def show_notice(job: str, text: str) -> None:
    """News of a job, kept apart from its output."""
    from reconciler.render.text import clean

    show([clean(f"{job}: {text}")], error=True)


def show_bytes(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def show_error_bytes(data: bytes) -> None:
    sys.stderr.buffer.write(data)
    sys.stderr.buffer.flush()


def path_prefix(folder: Path, start: Path) -> str:
    """What goes before a file's name in the repo to make it a path from `start`."""
    relative = Path(os.path.relpath(folder.resolve(), start.resolve()))
    return "" if relative == Path() else f"{(folder if '..' in relative.parts else relative).as_posix()}/"
