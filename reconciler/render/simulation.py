"""The text of `simulate`, and the notes of `history`."""

from collections import Counter
from collections.abc import Iterator

from reconciler.model.names import counted, first_few
from reconciler.model.quantities import rounded_duration
from reconciler.model.simulation import PlayedProject, RecordedWorkload, Simulation
from reconciler.render.text import clean, gpus, grouped, number, section, table

_STATES = ("succeeded", "failed", "running", "pending", "suspended", "dropped")
_HEADER = (
    "PROJECT",
    "JOBS",
    "STARTED",
    "MEAN WAIT",
    "P95 WAIT",
    "MAX WAIT",
    "DISPLACED",
    "GPU-HOURS",
    "LOST",
)
_MOST_LINES = 10


def simulation_text(played: Simulation) -> Iterator[str]:
    states = Counter[str](job.state for job in played.jobs)
    outcomes = ", ".join(f"{states[state]:,} {state}" for state in _STATES if states[state])
    summary = f"Played {counted(len(played.jobs), 'job')} on {gpus(played.gpus)} over {_time(played.end)}"
    yield f"{summary}: {outcomes}." if outcomes else f"{summary}."
    mean, last = played.mean_gpu_allocation, played.gpu_allocation
    yield f"GPUs allocated: {mean:.2%} on average, {last:.2%} after the last arrival."
    if played.projects:
        yield ""
        yield from table(_HEADER, map(_row, played.projects))
    yield from section("Still pending", _listed(_pending(played)), "yellow")
    yield from section("Warnings", _listed(list(played.warnings)), "yellow")


def _row(project: PlayedProject) -> tuple[str, ...]:
    return (
        project.name,
        f"{project.jobs:,}",
        f"{project.started:,}",
        *map(_time, (project.mean_wait, project.p95_wait, project.max_wait)),
        f"{project.displaced:,}",
        number(project.gpu_hours),
        number(project.lost_gpu_hours),
    )


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else rounded_duration(seconds)


def _pending(played: Simulation) -> list[str]:
    by_reason = grouped((job.reason, job.job) for job in played.jobs if job.state == "pending")
    return [f"{first_few(jobs)}: {reason}" for reason, jobs in by_reason.items()]


def _listed(lines: list[str]) -> Iterator[str]:
    yield from (f"  {clean(line)}" for line in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        yield f"  and {len(lines) - _MOST_LINES:,} more; -o json lists them"


def history_notes(history: RecordedWorkload) -> Iterator[str]:
    """What a reader of the workload alone would not know."""
    if not history.arrivals:
        yield "There are no jobs to export."
    if endless := sum(each.duration is None for each in history.arrivals):
        yield f"With no duration, as they have not ended: {counted(endless, 'job')}."
    if history.withdrawn:
        jobs = counted(history.withdrawn, "job")
        yield f"Left out, as they were removed, changed or suspended before they ran: {jobs}."
    if history.orphaned:
        count, projects = sum(history.orphaned.values()), first_few(sorted(history.orphaned))
        yield clean(f"Left out, as their project is gone: {counted(count, 'job')} of {projects}.")
