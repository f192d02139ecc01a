"""Shows `apply` at work: plain lines everywhere, and under them a live line on a terminal."""

import sys
from collections.abc import Iterable

from reconciler.cli.output import is_terminal, show
from reconciler.model.plan import Action
from reconciler.model.progress import Progress, Tally
from reconciler.render.progress import progress_lines, tally_line
from reconciler.render.text import clean, styled


def follow(progress: Iterable[Progress], planned: int, *, on_stderr: bool) -> list[Action]:
    """Returns the actions that were taken."""
    if is_terminal(sys.stderr if on_stderr else sys.stdout):
        return _follow_live(progress, planned, on_stderr)
    done: list[Action] = []
    told: set[tuple[str, float | None]] = set()
    for each in progress:
        if isinstance(each, Tally):
            # A log should say why nothing happens, once for each wait that has a deadline.
            waits = [wait for wait in each.waits if wait.deadline and (wait.node, wait.deadline) not in told]
            told.update((wait.node, wait.deadline) for wait in waits)
            show(
                (f"{styled('waiting  ', 'dim')} {clean(f'{w.node}: {w.reason}')}" for w in waits),
                error=on_stderr,
            )
        else:
            show(progress_lines(each), error=on_stderr)
            done += [each] if isinstance(each, Action) else []
    return done


def _follow_live(progress: Iterable[Progress], planned: int, on_stderr: bool) -> list[Action]:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=on_stderr, highlight=False)
    done: list[Action] = []
    with console.status("starting") as status:
        for each in progress:
            if isinstance(each, Tally):
                steps = f"{len(done):,} of {planned:,} actions; " if len(done) < planned else ""
                status.update(Text(steps + tally_line(each), no_wrap=True, overflow="ellipsis"))
            else:
                for line in progress_lines(each):
                    console.print(Text.from_ansi(line), soft_wrap=True)
                done += [each] if isinstance(each, Action) else []
    return done
