"""The `reconciler` command. It imports and builds only the command that is run, to keep start-up short."""

import gc
import io
import os
import sys
from typing import TYPE_CHECKING

from reconciler.cli.common.completion import command_being_completed, fix_zsh_script, is_completing
from reconciler.cli.common.output import CommandFailed

if TYPE_CHECKING:
    import typer

_USAGE_ERROR = 2  # Typer's; ours is 1, since `plan --detailed-exitcode` means something else by 2
# Nearly all that these make stays until they end, so the cycle collector would only keep walking it.
_BRIEF = ("validate", "plan")


def build_app(only: str = "") -> "typer.Typer":
    """With every command, unless `only` is the name of one."""
    from reconciler.cli.commands import app_with

    return app_with(only)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    command = command_being_completed() if is_completing() else "".join(sys.argv[1:2])
    gc.disable()
    try:
        app = build_app(command)
        if command == "simulate":  # it keeps nearly all that it makes, so there is seldom anything to collect
            gc.set_threshold(200_000)
        if command not in _BRIEF and not is_completing():
            gc.enable()
        app(prog_name="reconciler")
    except CommandFailed as failure:
        sys.exit(failure.status)
    except SystemExit as ending:
        if ending.code != _USAGE_ERROR:
            raise
        from reconciler.cli.common.errors import show_bad_usage

        show_bad_usage(ending.__context__, sys.argv[1:])  # Typer exits while it handles the error
        sys.exit(1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        sys.exit(1)
    finally:
        if command == "--install-completion":
            fix_zsh_script()
        gc.freeze()  # or Python walks every object once more as it exits
