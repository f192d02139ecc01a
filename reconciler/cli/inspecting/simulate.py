"""`simulate` and `history`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from reconciler.cli.common.options import HERE, Folder, Output, flag, seconds_of
from reconciler.cli.common.output import is_terminal, show, show_json, show_result
from reconciler.cli.common.target_flags import TargetFlags


def simulate(
    workload: Annotated[Path, flag("--workload FILE", "Jobs and their arrivals, as `history` writes them.")],
    folder: Folder = HERE,
    no_queue: Annotated[bool, flag("--no-queue", "Drop a job that can't start on arrival.")] = False,
    snapshot: Annotated[
        Path | None, flag("--observed FILE", "Use this snapshot's nodes instead of the SimulatedNodes.")
    ] = None,
    output: Output = "text",
) -> None:
    """Play a workload through the real planner, in virtual time. It runs and changes nothing.

    The nodes start empty and set up. The repo's own Jobs are not played.
    """
    from reconciler.control.inspecting.simulate import play_workload
    from reconciler.render.simulation import simulation_text

    with _progress_bar() as on_progress:
        played = play_workload(folder, workload, snapshot, queue=not no_queue, on_progress=on_progress)
    show_result(played, output, simulation_text)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    if not is_terminal(sys.stderr):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Simulating", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def history(
    folder: Folder = HERE,
    since: Annotated[
        str | None, flag("--since DURATION", "How far back to go, like 30d. By default, all the way.")
    ] = None,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Print the cluster's jobs as a workload for `simulate`. It holds no commands, env or secrets."""
    from reconciler.control.inspecting.simulate import read_history
    from reconciler.render.simulation import history_notes
    from reconciler.render.workload import workload_entry, workload_line

    seconds = None if since is None else seconds_of("--since", since)
    found = read_history(target.reader(folder), seconds)
    if output == "json":
        show_json([workload_entry(each) for each in found.arrivals])
    else:
        show(map(workload_line, found.arrivals))
    show(history_notes(found), error=True)
