"""The `reconciler` command. It imports and builds only the command that is run, to keep start-up short."""

import gc
import io
import os
import sys
from contextlib import suppress
from pathlib import Path

from reconciler.cli.commands import build_app
from reconciler.cli.common.errors import show_bad_usage
from reconciler.cli.common.output import CommandFailed

_USAGE_ERROR = 2  # Typer's; ours is 1, since `plan --detailed-exitcode` means something else by 2
# These keep nearly every object until they exit, so the garbage collector would only waste time.
_WITHOUT_GC = ("validate", "plan")
_ZSH_CALL = '[[ $funcstack[1] != _reconciler ]] || _reconciler_completion "$@"'


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    is_completing = "_RECONCILER_COMPLETE" in os.environ
    command = _command_being_completed() if is_completing else "".join(sys.argv[1:2])
    if command in ("validate", "plan"):  # they start no job that would inherit the variable
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # or it searches every installed package
    # httpx has a command of its own, for which it would import click, rich and pygments. It does without.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    gc.disable()
    try:
        app = build_app(command)
        if command == "simulate":  # it keeps most of its objects too, but runs for longer
            gc.set_threshold(1_000_000)
        if command not in _WITHOUT_GC and not is_completing:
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
            _fix_zsh_script()
        gc.freeze()  # or Python walks every object once more as it exits


def _command_being_completed() -> str:
    """The command whose arguments are to be completed; empty where it is the command's name that is."""
    line = os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")
    finished = f"{line}.".split()[1:-1]
    return finished[0] if finished else ""


def _fix_zsh_script() -> None:
    """zsh loads it at the first Tab, which does nothing unless the script also calls what it defines."""
    with suppress(OSError, RuntimeError):  # it was installed for another shell
        path = Path.home() / ".zfunc" / "_reconciler"
        script = path.read_text()
        if "_reconciler_completion()" in script and _ZSH_CALL not in script:
            path.write_text(f"{script}\n{_ZSH_CALL}\n")
