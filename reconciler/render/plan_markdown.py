"""A plan as a pull request's comment: whose jobs it stops, and what it does to each team's share."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.jobs import project_of
from reconciler.model.names import counted, first_few
from reconciler.model.plan import (
    ComingWindow,
    Evict,
    MovedStart,
    Pending,
    Rerun,
    ReservationView,
    Share,
    Stop,
)
from reconciler.model.records import where
from reconciler.model.review import MASS_REMOVAL_TRAILER, RepoChange, Review
from reconciler.render import times
from reconciler.render.markdown import MarkdownBlock, code, sentence, within
from reconciler.render.plan_summary import (
    OFFLINE_NOTICE,
    NodeGroup,
    PlanSummary,
    describe_eviction,
    describe_fields,
    describe_move,
    describe_rerun,
)
from reconciler.render.text import grouped, number

MARKER = "<!-- reconciler-plan -->"
"""The first line, by which a workflow finds its earlier comment."""

NO_PLAN = f"{MARKER}\n## No plan"
"""Heads what takes the place of an earlier plan's comment, which would otherwise look current."""

SIMULATE_MARKER = "<!-- reconciler-simulate -->"
"""A line by which a workflow knows that quotas, pools or fair-share settings change."""

_LIMIT = 57_000  # GitHub takes 65,536 characters, and a simulation may follow
_MOST_UNFOLDED = 50
_MOST_NAMES = 5
_MOST_OWNERS = 200  # so that they fit the limit beside the rest

_Listed = TypeVar("_Listed", Stop, Pending, MovedStart)


def _most_fields(change: RepoChange) -> int | None:
    """A reviewer has to see everyone who gains or loses access to a project."""
    return None if change.kind == "project" else 12


def plan_markdown(review: Review) -> str:
    summary, plan = PlanSummary(review), review.plan
    stranded = [sentence(each) for each in summary.stranded]
    blocked = [f"{code(each.node)}: {sentence(each.reason)}" for each in summary.blocked]
    changes = [
        {
            "What": f"{each.kind} {code(each.name)}",
            "Change": each.change,
            "Fields": "<br>".join(map(code, describe_fields(each)[: _most_fields(each)])),
        }
        for each in review.changes
    ]
    nodes = [
        _nodes(each)
        | {"Steps": ", ".join(each.steps), "Labels and taints": " ".join(map(code, each.details[:12]))}
        for each in summary.node_groups
    ]
    starts = [
        {
            "Job": code(each.job),
            "GPUs": number(each.gpus),
            "On": code(where(each.placements)) + describe_move(each),
        }
        for starts in summary.starts_by_project.values()
        for each in starts
    ]
    parts: list[str | MarkdownBlock] = [
        f"{MARKER}\n## Plan for {code(plan.target.cluster)}",
        *[f"> [!NOTE]\n> {OFFLINE_NOTICE}"] * (review.source == "offline"),
        f"**{summary.total[:1].upper()}{summary.total[1:]}.**",
        *_disruptions(review, summary),
        *_windows(summary.windows, review.time_zone),
        *_evictions(summary.evictions),
        *_reruns(plan.reruns),
        MarkdownBlock("Jobs that can no longer run anywhere", stranded, "jobs"),
        _reservations(plan.reservations, review.time_zone),
        _moved_starts(review, summary),
        _shares(plan.projects),
        MarkdownBlock("Blocked nodes", blocked, "nodes", folded=len(blocked) > _MOST_NAMES),
        MarkdownBlock("Warnings", [sentence(each) for each in plan.warnings], "warnings"),
        MarkdownBlock("Changes in the repo", changes, "changes", folded=review.has_nodes),
        MarkdownBlock("Changes to nodes", nodes, "groups of nodes", folded=True),
        MarkdownBlock("Jobs that start", starts, "jobs", folded=True),
        MarkdownBlock("Jobs that wait", list(_waits(review, summary)), "jobs", folded=True),
        f"<sub>From {summary.revision}. Target: {code(summary.target)}.</sub>",
        *[SIMULATE_MARKER] * review.changes_sharing,
    ]
    return within(_LIMIT, parts, _MOST_UNFOLDED)


def _with_owners(jobs: Sequence[_Listed]) -> Iterator[tuple[_Listed, dict[str, str]]]:
    """Each with its first columns. The owner's is there only if one of them was submitted."""
    has_owners = any(each.owner for each in jobs)
    for each in jobs:
        yield each, {"Job": code(each.job)} | ({"Owner": code(each.owner)} if has_owners else {})


def _nodes(group: NodeGroup) -> dict[str, str]:
    return {"Pool": code(group.pool), "Nodes": first_few([code(name) for name in group.nodes], _MOST_NAMES)}


def _disruptions(review: Review, summary: PlanSummary) -> Iterator[str | MarkdownBlock]:
    yield "### Disruptions"
    if review.mass_removal:
        yield (
            f"> [!CAUTION]\n> **Mass removal:** {review.mass_removal}. It is not applied without the commit trailer"
            f" `{MASS_REMOVAL_TRAILER}`, or `--allow-mass-removal`."
        )
    if not review.has_nodes:
        found = [
            f"{each.kind} {code(each.name)}: {sentence(each.disruption)}"
            for each in review.changes
            if each.disruption
        ]
        yield MarkdownBlock("What the change does to whatever runs", found, "changes")
        yield "No cluster was asked, so jobs that fair share would displace are not known."
        return
    stops, drained = summary.first_stops, summary.nodes_drained
    if not stops and not drained:
        if summary.held_drains:
            nodes = first_few([code(name) for name in summary.held_drains], _MOST_NAMES)
            yield f"No job is stopped yet. A drain is held up on {nodes}, and goes on once it can."
        elif summary.evictions:
            yield "No job of ours is stopped."
        elif summary.windows:
            yield "No job is stopped and no node is drained until a window opens."
        else:
            yield "No job is stopped and no node is drained."
        return
    hours = f"**{number(summary.gpu_hours, 1)} GPU-hours** of work at risk"
    yield f"**{counted(len(stops), 'job')}** stopped, {hours}, **{counted(drained, 'node')}** drained."
    if len(stops) > _MOST_UNFOLDED:
        yield _stops_by_project(stops)
    if owners := summary.stops_by_owner:
        named = [f"{code(owner)} ({count:,})" for owner, count in owners]
        yield f"Submitted jobs stopped, by owner: {first_few(named, _MOST_OWNERS)}."
    rows = [
        {
            **job,
            "GPUs": number(each.gpus),
            "GPU-hours": number(each.gpu_hours, 1),
            "Why": code(summary.why(each)),
            "Then": code(summary.fate(each)),
        }
        for each, job in _with_owners(stops)
    ]
    yield MarkdownBlock("Jobs stopped", rows, "jobs", folded=len(stops) > _MOST_UNFOLDED)
    rows = [_nodes(each) | {"Why": code(each.cause)} for each in summary.drained]
    yield MarkdownBlock("Nodes drained", rows, "groups of nodes")


def _windows(windows: Sequence[ComingWindow], zone: str) -> Iterator[str | MarkdownBlock]:
    rows = [
        {
            "Pool": code(each.pool),
            "Opens": times.opening(each, zone),
            "Nodes": first_few([code(name) for name in each.nodes], _MOST_NAMES),
            "Why": first_few([code(cause) for cause in each.causes]),
        }
        for each in windows
    ]
    jobs = [
        {"Job": code(job), "Pool": code(each.pool), "Then": fate}
        for each in windows
        for fate, listed in (("is stopped", each.stops), ("the drain waits for it", each.waits_for))
        for job in listed
    ]
    if windows:
        stops = counted(len({job for each in windows for job in each.stops}), "job")
        nodes = counted(sum(len(each.nodes) for each in windows), "node")
        yield f"Once a window opens: **{stops}** stopped, of those that run now, and **{nodes}** drained."
    yield MarkdownBlock("Nodes drained in a window", rows, "pools")
    yield MarkdownBlock("Jobs that may still run there", jobs, "jobs", folded=len(jobs) > _MOST_UNFOLDED)


def _reservations(reservations: Sequence[ReservationView], zone: str) -> MarkdownBlock:
    rows = [
        {
            "Reservation": code(each.name),
            "Project": code(each.project),
            "GPUs": " ".join([f"{each.gpus:,}", *map(code, each.constraints[:_MOST_NAMES])]),
            "When": times.reserved_time(each, zone),
            "Now": times.reserved_use(each),
            "Effect": "<br>".join(map(sentence, times.reservation_costs(each, _MOST_NAMES))),
        }
        for each in reservations
    ]
    return MarkdownBlock("Reservations", rows, "reservations")


def _waits(review: Review, summary: PlanSummary) -> Iterator[dict[str, str]]:
    when = partial(times.start_time, now=review.plan.at, zone=review.time_zone)
    for job, row in _with_owners(review.plan.pending):
        row["Why"] = sentence(job.reason)
        if summary.expected and (start := job.estimated_start):
            row |= {"Likely start": when(start.likely), "At the latest": when(start.latest)}
        yield row


def _moved_starts(review: Review, summary: PlanSummary) -> MarkdownBlock:
    when = partial(times.start_time, now=review.plan.at, zone=review.time_zone)
    rows = [
        job | {"Moves": times.describe_shift(each), "Before": when(each.before), "After": when(each.after)}
        for each, job in _with_owners(summary.moved)
    ]
    return MarkdownBlock("Expected starts that move", rows, "jobs", folded=len(rows) > _MOST_UNFOLDED)


def _evictions(evictions: Sequence[Evict]) -> Iterator[str | MarkdownBlock]:
    if evictions:
        yield f"**{counted(len(evictions), 'Pod')}** of others evicted."
    described = ((each, *describe_eviction(each)) for each in evictions)
    rows = [
        {"Pod": code(each.pod), "Node": code(each.node), "Why": why, "Then": code(fate)}
        for each, why, fate in described
    ]
    yield MarkdownBlock("Pods evicted", rows, "Pods", folded=len(rows) > _MOST_UNFOLDED)


def _reruns(reruns: Sequence[Rerun]) -> Iterator[str | MarkdownBlock]:
    if reruns:
        yield f"**{counted(len(reruns), 'finished job')}** would run again."
    rows = [
        {"Job": code(each.job), "Outcome": each.outcome, "Why": code(describe_rerun(each))} for each in reruns
    ]
    yield MarkdownBlock("Finished jobs that would run again", rows, "jobs", folded=len(rows) > _MOST_UNFOLDED)


def _stops_by_project(stops: Sequence[Stop]) -> MarkdownBlock:
    by_project = grouped((project_of(stop.job), stop.gpu_hours) for stop in stops)
    rows = [
        {"Project": code(name), "Jobs": f"{len(hours):,}", "GPU-hours": number(sum(hours), 1)}
        for name, hours in sorted(by_project.items(), key=lambda each: (-len(each[1]), each[0]))
    ]
    return MarkdownBlock("Jobs stopped, by project", rows, "projects")


def _shares(shares: Sequence[Share]) -> MarkdownBlock:
    rows = [
        {
            "Project": code(each.name),
            "Group": code(each.group),
            "Quota": number(each.quota),
            "Fair share": number(each.fair_share),
            "Before": number(each.before),
            "After": number(each.after),
        }
        for each in sorted(shares, key=lambda each: -abs(each.after - each.before))
    ]
    return MarkdownBlock("GPUs by project", rows, "projects")


def failure_markdown(heading: str, message: str, diagnostics: Sequence[Diagnostic]) -> str:
    rows = [
        {
            "Where": code(f"{each.file}:{each.line}" if each.file else ""),
            "Problem": sentence(each.message),
            "Fix": sentence(each.hint),
        }
        for each in diagnostics
        if each.severity == "error"
    ]
    parts = (heading, sentence(message), MarkdownBlock("Errors", rows, "errors"))
    return within(_LIMIT, parts, _MOST_UNFOLDED)
