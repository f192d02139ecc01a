"""The text of `simulate`, and the notes of `history`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from reconciler.model.names import counted, first_few
from reconciler.model.quantities import rounded_duration
from reconciler.model.simulation import PlayedProject, RecordedWorkload, Simulation
from reconciler.render.text import clean, gpus, grouped, number, section, table

_STATES = ("succeeded", "failed", "running", "pending", "suspended", "dropped")
_MOST_LINES = 10


def simulation_text(played: Simulation) -> Iterator[str]:
    states = Counter[str](job.state for job in played.jobs)
    outcomes = ", ".join(f"{states[state]:,} {state}" for state in _STATES if states[state])
    summary = f"Played {counted(len(played.jobs), 'job')} on {gpus(played.gpus)} over {_time(played.end)}"
    yield f"{summary}: {outcomes}." if outcomes else f"{summary}."
    mean, last = played.mean_gpu_allocation, played.gpu_allocation
    yield f"GPUs allocated: {mean:.2%} on average, {last:.2%} after the last arrival."
    if rows := [_row(each) for each in played.projects]:
        yield from ("", *table(list(rows[0]), (each.values() for each in rows)))
    by_reason = grouped((job.reason, job.job) for job in played.jobs if job.state == "pending")
    pending = [f"{first_few(jobs)}: {reason}" for reason, jobs in by_reason.items()]
    yield from section("Still pending", _listed(pending), "yellow")
    yield from section("Warnings", _listed(played.warnings), "yellow")


def _row(project: PlayedProject) -> dict[str, str]:
    return {
        "PROJECT": project.name,
        "JOBS": f"{project.jobs:,}",
        "STARTED": f"{project.started:,}",
        "MEAN WAIT": _time(project.mean_wait),
        "P95 WAIT": _time(project.p95_wait),
        "MAX WAIT": _time(project.max_wait),
        "DISPLACED": f"{project.displaced:,}",
        "GPU-HOURS": number(project.gpu_hours),
        "LOST": number(project.lost_gpu_hours),
    }


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else rounded_duration(seconds)


def _listed(lines: Sequence[str]) -> Iterator[str]:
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
        yield f"Left out, as they were removed, changed, suspended or cancelled before they ran: {jobs}."
    if history.orphaned:
        count, projects = sum(history.orphaned.values()), first_few(sorted(history.orphaned))
        yield clean(f"Left out, as their project is gone: {counted(count, 'job')} of {projects}.")
