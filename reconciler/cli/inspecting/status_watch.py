"""`status --watch`: redraws the GPU map and the projects' shares on the terminal."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from reconciler.cli.common.output import is_terminal
from reconciler.model.errors import ReconcilerError
from reconciler.model.gpu_map import Overview
from reconciler.render.gpu_map import watch_text
from reconciler.render.text import styled

_INTERVAL = 1.0


def watch(read: Callable[[], Overview]) -> None:
    """Until Ctrl-C. If a later read fails, the error is shown above the last good screen."""
    if not is_terminal(sys.stdout):
        raise ReconcilerError("--watch needs a terminal", "In a script, repeat `reconciler status -o json`.")
    overview, console, problem, took = read(), Console(), list[str](), 0.0
    with suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            lines = problem + watch_text(overview, console.width, console.height - len(problem))
            live.update(Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)
            time.sleep(max(_INTERVAL, 2 * took) if not problem else _INTERVAL)
            began = time.monotonic()
            try:
                overview, problem = read(), []
            except ReconcilerError as error:
                problem = [styled(f"Not up to date: {error.message}", "red")]
            took = time.monotonic() - began
