"""`simulate` and `history`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from reconciler.cli.common.options import HERE, OUTPUT_FLAG, Folder, Output, flag, seconds_of
from reconciler.cli.common.output import is_terminal, show, show_bytes, show_json, show_result
from reconciler.cli.common.target_flags import TargetFlags
from reconciler.model.errors import ReconcilerError

if TYPE_CHECKING:
    from datetime import datetime


def simulate(
    workload: Annotated[Path, flag("--workload FILE", "Jobs and their arrivals, as `history` writes them.")],
    folder: Folder = HERE,
    no_queue: Annotated[bool, flag("--no-queue", "Drop a job that can't start on arrival.")] = False,
    snapshot: Annotated[
        Path | None, flag("--observed FILE", "Use this snapshot's nodes instead of the SimulatedNodes.")
    ] = None,
    base: Annotated[
        str | None, flag("--base REV", "Play it under this commit too, and compare the two by project.")
    ] = None,
    start: Annotated[
        str | None,
        flag(
            "--start TIME",
            "The date of the start, like '2027-01-04 09:00'. By default a history's own, or now.",
        ),
    ] = None,
    cron_until: Annotated[
        str | None,
        flag(
            "--cron-until DURATION",
            "How long jobs with cron get runs. By default, as long as the other jobs last.",
        ),
    ] = None,
    output: Annotated[Literal["text", "json", "markdown"], OUTPUT_FLAG] = "text",
) -> None:
    """Play a workload through the real planner, in virtual time. It runs and changes nothing.

    The nodes start empty and set up. The repo's own Jobs are not played.
    """
    from reconciler.control.inspecting.simulate import Scenario, compare_with_base, play_workload
    from reconciler.render.simulation import simulation_markdown, simulation_text

    until = None if cron_until is None else seconds_of("--cron-until", cron_until)
    scenario = Scenario(
        workload, snapshot, None if start is None else _start_time(start), until, not no_queue
    )
    with _progress_bar() as on_progress:
        played = (
            play_workload(folder, scenario, on_progress)
            if base is None
            else compare_with_base(folder, base, scenario, on_progress)
        )
    if output == "markdown":
        show_bytes(f"{simulation_markdown(played)}\n".encode())
    else:
        show_result(played, output, simulation_text)


def _start_time(text: str) -> "datetime":
    from reconciler.calendars import parse_time

    try:
        return parse_time(text)
    except ReconcilerError as error:
        raise ReconcilerError(f"--start: {error.message}", error.hint) from error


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
    from reconciler.control.inspecting import reads
    from reconciler.render.simulation import history_notes
    from reconciler.render.workload import workload_entry, workload_line

    seconds = None if since is None else seconds_of("--since", since)
    found = target.reader(folder).read(reads.history, seconds)
    if output == "json":
        show_json([workload_entry(each) for each in found.arrivals])
    else:
        show(map(workload_line, found.arrivals))
    show(history_notes(found), error=True)
