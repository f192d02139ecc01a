"""The `reconciler` command. It imports and builds only the command that is run, to keep start-up short."""

import gc
import io
import os
import sys

from reconciler.cli.commands import build_app
from reconciler.cli.common.completion import command_being_completed, fix_zsh_script, is_completing
from reconciler.cli.common.errors import show_bad_usage
from reconciler.cli.common.output import CommandFailed

_USAGE_ERROR = 2  # Typer's; ours is 1, since `plan --detailed-exitcode` means something else by 2
# These keep nearly every object until they exit, so the garbage collector would only waste time.
_WITHOUT_GC = ("validate", "plan")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    command = command_being_completed() if is_completing() else "".join(sys.argv[1:2])
    if command in ("validate", "plan"):  # they start no job that would inherit the variable
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # or it searches every installed package
    gc.disable()
    try:
        app = build_app(command)
        if command == "simulate":  # it keeps most of its objects too, but runs for longer
            gc.set_threshold(200_000)
        if command not in _WITHOUT_GC and not is_completing():
            gc.enable()
        app(prog_name="reconciler")
    except CommandFailed as failure:
        sys.exit(failure.status)
    except SystemExit as ending:
        if ending.code != _USAGE_ERROR:
            raise
        show_bad_usage(ending.__context__, sys.argv[1:])  # Typer exits while it handles the error
        sys.exit(1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        sys.exit(1)
    finally:
        if command == "--install-completion":
            fix_zsh_script()
        gc.freeze()  # or Python walks every object once more as it exits
