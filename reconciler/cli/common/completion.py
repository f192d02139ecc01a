"""Helps Typer's tab completion: finds the one command to import, and fixes the script for zsh."""

import os
from contextlib import suppress
from pathlib import Path

_ZSH_CALL = '[[ $funcstack[1] != _reconciler ]] || _reconciler_completion "$@"'


def is_completing() -> bool:
    return "_RECONCILER_COMPLETE" in os.environ


def command_being_completed() -> str:
    """The command whose arguments are to be completed; empty where it is the command's name that is."""
    line = os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")
    finished = f"{line}.".split()[1:-1]
    return finished[0] if finished else ""


def fix_zsh_script() -> None:
    """zsh loads it at the first Tab, which does nothing unless the script also calls what it defines."""
    with suppress(OSError, RuntimeError):  # it was installed for another shell
        path = Path.home() / ".zfunc" / "_reconciler"
        script = path.read_text()
        if "_reconciler_completion()" in script and _ZSH_CALL not in script:
            path.write_text(f"{script}\n{_ZSH_CALL}\n")
