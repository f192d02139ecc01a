"""Prints errors in the command's output format: a script that asked for JSON gets JSON."""

import os
import re
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from reconciler.cli.common.output import CommandFailed, path_prefix, show, show_bytes, show_json
from reconciler.model.errors import ReconcilerError
from reconciler.render.text import clean, styled

_AFTER_INTERRUPTION = {
    "apply": "Jobs keep running, and `reconciler apply` goes on from here.",
    "run": "If the job had been stored it goes on, and `reconciler jobs --mine` lists it.",
    "cancel": "`reconciler jobs` shows whether it took effect.",
    "retry": "`reconciler jobs` shows whether it took effect.",
}


def with_error_output(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except ReconcilerError as error:
            _show_error(error, str(arguments.get("output", "")), arguments.get("folder"), command.__name__)
            raise CommandFailed from error
        except KeyboardInterrupt as error:
            hint = _AFTER_INTERRUPTION.get(command.__name__, "")
            show(["", f"Interrupted. {hint}".strip()], error=True)
            if arguments.get("output") == "json":
                show_json({"error": "interrupted", "hint": hint, "diagnostics": []})
            raise CommandFailed from error

    return run


def show_bad_usage(error: BaseException | None, words: Sequence[str]) -> None:
    """Adds JSON to Typer's usage error. Typer stopped parsing, so `-o json` is looked for in the raw words."""
    if hasattr(error, "format_message") and _chosen_output(words) == "json":
        message = " ".join(error.format_message().split())  # type: ignore[union-attr]
        command = getattr(getattr(error, "ctx", None), "command_path", " ".join(("reconciler", *words[:1])))
        show_json({"error": message, "hint": f"See `{command} --help`.", "diagnostics": []})


def _chosen_output(words: Sequence[str]) -> str:
    chosen = ""
    for word, following in pairwise([*takewhile("--".__ne__, words), ""]):
        if match := re.fullmatch(r"-y?o(.*)|--output(?:=(.*))?", word):
            chosen = match[1] or match[2] or following
    return chosen


def _show_error(error: ReconcilerError, output: str, folder: Path | None, command: str) -> None:
    from reconciler.model.diagnostics import InvalidInput
    from reconciler.render.diagnostics import diagnostics_json, diagnostics_text

    diagnostics = error.diagnostics if isinstance(error, InvalidInput) else ()
    in_repo = folder is not None and all(
        not Path(each.file).is_absolute() and os.path.lexists(folder / each.file) for each in diagnostics
    )
    prefix = path_prefix(folder, Path.cwd()) if folder and in_repo else ""
    first, *rest = error.message.splitlines() or [""]
    headline = f"{styled('error', 'red')}: {clean(first)}"
    show(diagnostics_text(diagnostics, prefix), error=True)
    show([headline, *map(clean, rest + error.hint.splitlines())], error=True)
    if output == "json":
        show_json({"error": error.message, "hint": error.hint} | diagnostics_json(diagnostics))
    elif output == "markdown":
        from reconciler.render.plan_markdown import NO_PLAN, failure_markdown

        heading = "## No simulation" if command == "simulate" else NO_PLAN
        show_bytes(f"{failure_markdown(heading, error.message, diagnostics)}\n".encode(errors="replace"))
