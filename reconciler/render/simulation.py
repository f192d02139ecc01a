"""The text and Markdown of `simulate`, and the notes of `history`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from reconciler.model.names import counted, first_few, natural_key
from reconciler.model.quantities import rounded_duration
from reconciler.model.simulation import Comparison, PlayedProject, RecordedWorkload, Simulation
from reconciler.render.markdown import MarkdownBlock, code, sentence, within
from reconciler.render.text import clean, gpus, grouped, number, section, table
from reconciler.render.times import date

_STATES = ("succeeded", "failed", "running", "pending", "suspended", "dropped")
_MOST_LINES = 10
_LIMIT = 8_000  # what a plan leaves of a comment
_MOST_ROWS = 50

_COLUMNS: dict[str, Callable[[PlayedProject], str]] = {
    "Jobs": lambda each: f"{each.jobs:,}",
    "Started": lambda each: f"{each.started:,}",
    "Mean wait": lambda each: _time(each.mean_wait),
    "P95 wait": lambda each: _time(each.p95_wait),
    "Max wait": lambda each: _time(each.max_wait),
    "Displaced": lambda each: f"{each.displaced:,}",
    "GPU-hours": lambda each: number(each.gpu_hours),
    "Lost": lambda each: number(each.lost_gpu_hours),
}


class _Summary(NamedTuple):
    """What both the text and the Markdown say."""

    sentences: list[str]
    projects: dict[str, dict[str, str]]  # their cells, by column
    pending: list[str]
    warnings: Sequence[str]


def simulation_text(result: Simulation | Comparison) -> Iterator[str]:
    summary = _summary(result, "->")
    yield from summary.sentences
    if rows := [(name, *cells.values()) for name, cells in summary.projects.items()]:
        yield from ("", *table(["PROJECT", *map(str.upper, _COLUMNS)], rows))
    yield from section("Still pending", _listed(summary.pending), "yellow")
    yield from section("Warnings", _listed(summary.warnings), "yellow")


def simulation_markdown(result: Simulation | Comparison) -> str:
    summary, in_full = _summary(result, "→"), "reconciler simulate -o json"
    rows = [{"Project": code(name)} | cells for name, cells in summary.projects.items()]
    pending, warnings = ([sentence(line) for line in each] for each in (summary.pending, summary.warnings))
    parts: list[str | MarkdownBlock] = [
        "## Simulation",
        "\n".join(f"- {each}" for each in summary.sentences),
        MarkdownBlock("By project; lost work is in GPU-hours", rows, "projects", lists_all=in_full),
        MarkdownBlock("Still pending", pending, "reasons", folded=True, lists_all=in_full),
        MarkdownBlock("Warnings", warnings, "warnings", lists_all=in_full),
    ]
    return within(_LIMIT, parts, _MOST_ROWS)


def _summary(result: Simulation | Comparison, arrow: str) -> _Summary:
    if isinstance(result, Simulation):
        mean, last = result.mean_gpu_allocation, result.gpu_allocation
        allocated = f"GPUs allocated: {mean:.2%} on average, {last:.2%} after the last arrival."
        sentences = [f"Played {_outcome(result)}.", allocated, *_dated(result)]
        return _Summary(sentences, _cells(result), _pending(result), result.warnings)
    before, after = result.before, result.after
    sentences = [
        f"The base, {result.base[:8]}, played {_outcome(before)}.",
        f"The change played {_outcome(after)}.",
        *(_dated(after) or _dated(before)),
    ]
    if (old := _cells(before)) == (new := _cells(after)):
        sentences.append("Every project fares the same under both.")
    warnings = [
        *result.warnings,
        *(f"under the base, {each}" for each in before.warnings if each not in after.warnings),
        *after.warnings,
    ]
    return _Summary(sentences, _side_by_side(old, new, arrow), _pending(after), warnings)


def _outcome(played: Simulation) -> str:
    states = Counter[str](job.state for job in played.jobs)
    outcomes = ", ".join(f"{states[state]:,} {state}" for state in _STATES if states[state])
    summary = f"{counted(len(played.jobs), 'job')} on {gpus(played.gpus)} over {_time(played.end)}"
    return f"{summary}: {outcomes}" if outcomes else summary


def _dated(played: Simulation) -> list[str]:
    return [] if played.start is None else [f"The clock began on {date(played.start, played.time_zone)}."]


def _cells(played: Simulation) -> dict[str, dict[str, str]]:
    return {each.name: {column: cell(each) for column, cell in _COLUMNS.items()} for each in played.projects}


def _side_by_side(
    before: dict[str, dict[str, str]], after: dict[str, dict[str, str]], arrow: str
) -> dict[str, dict[str, str]]:
    """The projects that fare otherwise come first."""

    def cell(name: str, column: str) -> str:
        old, new = (side.get(name, {}).get(column, "-") for side in (before, after))
        return new if old == new else f"{old} {arrow} {new}"

    names = sorted(before | after, key=lambda name: (before.get(name) == after.get(name), natural_key(name)))
    return {name: {column: cell(name, column) for column in _COLUMNS} for name in names}


def _pending(played: Simulation) -> list[str]:
    by_reason = grouped((job.reason, job.job) for job in played.jobs if job.state == "pending")
    return [f"{first_few(jobs)}: {reason}" for reason, jobs in by_reason.items()]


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
    if history.awaiting_parents:
        yield f"Left out, as they still wait for their parents: {counted(history.awaiting_parents, 'job')}."
    if history.orphaned:
        count, projects = sum(history.orphaned.values()), first_few(sorted(history.orphaned))
        yield clean(f"Left out, as their project is gone: {counted(count, 'job')} of {projects}.")
