"""Prints the log of `serve` and `agent run`. Warnings and errors go to standard error."""

import logging
from contextlib import suppress

from reconciler.cli.common.output import show
from reconciler.render.text import clean


def log_to_terminal(*, keep_line_breaks: bool) -> None:
    class TerminalHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines = self.format(record).splitlines() if keep_line_breaks else [record.getMessage()]
            with suppress(OSError):  # a closed terminal or a full disk must not end the process
                show(map(clean, lines), error=record.levelno >= logging.WARNING)

    log = logging.getLogger("reconciler")
    log.addHandler(TerminalHandler())
    log.setLevel(logging.INFO)
