"""Shows `apply` at work: plain lines everywhere, and under them a live line on a terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from reconciler.cli.common.output import is_terminal, show
from reconciler.model.plan import Action, Plan
from reconciler.model.progress import ApplyResult, Progress, StepSummary
from reconciler.render.progress import progress_lines, tally_line, wait_lines

Display = Callable[[Progress, str], None]
"""Shows a piece of progress, given how far the plan has come."""


def follow(
    progress: Iterable[Progress | ApplyResult], plan: Plan, *, on_stderr: bool
) -> tuple[list[Action], ApplyResult]:
    """Returns the actions that were taken, and the result."""
    done: list[Action] = []
    planned, is_live = len(plan.actions), is_terminal(sys.stderr if on_stderr else sys.stdout)
    with (_live_display if is_live else plain_display)(on_stderr) as display:
        for each in progress:
            if isinstance(each, ApplyResult):
                return done, each
            if isinstance(each, Action):
                done.append(each)
            display(each, f"{len(done):,} of {planned:,} actions; " if len(done) < planned else "")
    raise AssertionError("progress ends with a result")


@contextmanager
def plain_display(on_stderr: bool) -> Iterator[Display]:
    shown: set[object] = set()

    def display(progress: Progress, _: str) -> None:
        nonlocal shown
        if isinstance(progress, StepSummary):  # a log should say why nothing happens, once for each wait
            waits = wait_lines(progress)
            show((line for key, line in waits.items() if key not in shown), error=on_stderr)
            shown = set(waits)
        else:
            show(progress_lines(progress), error=on_stderr)

    yield display


@contextmanager
def _live_display(on_stderr: bool) -> Iterator[Display]:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=on_stderr, highlight=False)

    def display(progress: Progress, so_far: str) -> None:
        if isinstance(progress, StepSummary):
            status.update(Text(so_far + tally_line(progress), no_wrap=True, overflow="ellipsis"))
        else:
            for line in progress_lines(progress):
                console.print(Text.from_ansi(line), soft_wrap=True)

    with console.status("starting") as status:
        yield display
