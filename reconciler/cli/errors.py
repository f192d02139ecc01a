"""Shows an error as the command's chosen output would: a script that asked for JSON gets JSON."""

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from reconciler.cli.output import Failed, show, show_bytes, show_json
from reconciler.model.errors import ReconcilerError


def explained(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except ReconcilerError as error:
            _show_error(error, str(arguments.get("output", "")), arguments.get("folder"))
            raise Failed from error
        except KeyboardInterrupt as error:
            show(
                ["", "Interrupted. Jobs keep running, and `reconciler apply` goes on from here."], error=True
            )
            raise Failed from error

    return run


def _show_error(error: ReconcilerError, output: str, folder: Path | None) -> None:
    from reconciler.model.diagnostics import InvalidInput
    from reconciler.render.diagnostics import diagnostics_json, diagnostics_text
    from reconciler.render.text import clean, styled

    diagnostics = error.diagnostics if isinstance(error, InvalidInput) else ()
    in_repo = folder is not None and all(
        not Path(each.file).is_absolute() and os.path.lexists(folder / each.file) for each in diagnostics
    )
    show(
        diagnostics_text(diagnostics, path_prefix(folder, Path.cwd()) if folder and in_repo else ""),
        error=True,
    )
    first, *rest = error.message.splitlines() or [""]
    show(
        [f"{styled('error', 'red')}: {clean(first)}", *map(clean, rest + error.hint.splitlines())], error=True
    )
    if output == "json":
        show_json({"error": error.message, "hint": error.hint} | diagnostics_json(diagnostics))
    elif output == "markdown":
        from reconciler.render.plan_markdown import failure_markdown

        show_bytes(f"{failure_markdown(error.message, diagnostics)}\n".encode(errors="replace"))


def path_prefix(folder: Path, start: Path) -> str:
    """What goes before a file's name in the repo to make it a path from `start`."""
    relative = Path(os.path.relpath(folder.resolve(), start.resolve()))
    return "" if relative == Path() else f"{(folder if '..' in relative.parts else relative).as_posix()}/"
