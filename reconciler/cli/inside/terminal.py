"""Connects this process's standard streams, or its terminal, to a command in a job."""

import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from reconciler.cli.common.output import show_bytes, show_error_bytes
from reconciler.control.inside.commands import RunningCommand
from reconciler.wire.streams import FRAME_BYTES, TerminalSize

_INPUT, _OUTPUT = 0, 1
_USUAL_SIZE = TerminalSize(24, 80)


def is_at_a_terminal() -> bool:
    return os.isatty(_INPUT) and os.isatty(_OUTPUT)


def is_input_typed() -> bool:
    return os.isatty(_INPUT)


def terminal_size() -> TerminalSize:
    for descriptor in (_OUTPUT, _INPUT):
        with suppress(OSError):
            if all(size := os.get_terminal_size(descriptor)):
                return TerminalSize(size.lines, size.columns)
    return _USUAL_SIZE


def terminal_type() -> str:
    return os.environ.get("TERM") or "xterm"


def attach(command: RunningCommand) -> int:
    """For a command that has a terminal: every key goes to it, Ctrl-C too. Returns its exit code."""
    with ExitStack() as undo:
        if os.isatty(_INPUT):
            undo.callback(_restore, termios.tcgetattr(_INPUT))
            tty.setraw(_INPUT, termios.TCSANOW)  # what was typed ahead is kept
            for number, handler in (
                (signal.SIGWINCH, lambda *_: command.resize(terminal_size())),
                (signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM)),
            ):
                undo.callback(signal.signal, number, signal.signal(number, handler))
        return command.finish(standard_input(), show_bytes, show_error_bytes)


def standard_input() -> Iterator[bytes]:
    """Not through `sys.stdin`, whose lock a blocked thread would hold while Python exits."""
    with suppress(OSError):  # it is closed, or its terminal has gone
        while select.select([_INPUT], [], []) and (data := os.read(_INPUT, FRAME_BYTES)):
            yield data


def _restore(settings: list[object]) -> None:
    with suppress(termios.error):
        termios.tcsetattr(_INPUT, termios.TCSADRAIN, settings)  # type: ignore[arg-type]
