"""A plan as a pull request's comment: whose jobs it stops, and what it does to each team's share."""

from collections.abc import Iterator, Sequence

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.jobs import project_of
from reconciler.model.names import counted, first_few
from reconciler.model.plan import Share, Stop
from reconciler.model.records import where
from reconciler.model.review import MASS_REMOVAL_TRAILER, Review
from reconciler.render.markdown import MarkdownBlock, code, row, sentence, within
from reconciler.render.plan_summary import PlanSummary, describe_fields, describe_revision, describe_target
from reconciler.render.text import grouped, number

MARKER = "<!-- reconciler-plan -->"
"""The first line, by which a workflow finds its earlier comment."""

_LIMIT = 65_000  # GitHub takes 65,536 characters
_MOST_UNFOLDED = 50
_MOST_NAMES = 5


def plan_markdown(review: Review) -> str:
    summary, plan = PlanSummary(review), review.plan
    changes = [
        row(f"{each.kind} {code(each.name)}", each.change, "<br>".join(map(code, describe_fields(each)[:12])))
        for each in review.changes
    ]
    starts = [
        row(code(each.job), number(each.gpus), code(where(each.placements)))
        for starts in summary.starts_by_project.values()
        for each in starts
    ]
    nodes = [
        row(
            code(each.pool), _names(each.nodes), ", ".join(each.steps), " ".join(map(code, each.details[:12]))
        )
        for each in summary.node_groups
    ]
    parts: list[str | MarkdownBlock] = [
        f"{MARKER}\n## Plan for {code(plan.target.cluster)}",
        f"**{summary.total[:1].upper()}{summary.total[1:]}.**",
        *_disruptions(review, summary),
        MarkdownBlock(
            "Jobs that can no longer run anywhere",
            [f"- {sentence(each)}" for each in summary.stranded],
            "jobs",
        ),
        _shares(plan.projects),
        MarkdownBlock(
            "Blocked nodes",
            [f"- {code(each.node)}: {sentence(each.reason)}" for each in plan.blocked],
            "nodes",
            folded=len(plan.blocked) > _MOST_NAMES,
        ),
        MarkdownBlock("Warnings", [f"- {sentence(each)}" for each in plan.warnings], "warnings"),
        MarkdownBlock(
            "Changes in the repo", changes, "changes", ("What", "Change", "Fields"), folded=review.has_nodes
        ),
        MarkdownBlock(
            "Changes to nodes",
            nodes,
            "groups of nodes",
            ("Pool", "Nodes", "Steps", "Labels and taints"),
            True,
        ),
        MarkdownBlock("Jobs that start", starts, "jobs", ("Job", "GPUs", "On"), folded=True),
        MarkdownBlock(
            "Jobs that wait",
            [row(code(each.job), sentence(each.reason)) for each in plan.pending],
            "jobs",
            ("Job", "Why"),
            True,
        ),
        f"<sub>From {describe_revision(review)}. Target: {code(describe_target(review))}.</sub>",
    ]
    return within(_LIMIT, parts, _MOST_UNFOLDED)


def _names(names: Sequence[str]) -> str:
    return first_few([code(name) for name in names], _MOST_NAMES)


def _disruptions(review: Review, summary: PlanSummary) -> Iterator[str | MarkdownBlock]:
    yield "### Disruptions"
    if review.mass_removal:
        yield (
            f"> [!CAUTION]\n> **Mass removal:** {review.mass_removal}. It is not applied without the commit trailer"
            f" `{MASS_REMOVAL_TRAILER}`, or `--allow-mass-removal`."
        )
    if not review.has_nodes:
        found = [
            f"- {each.kind} {code(each.name)}: {sentence(each.disruption)}"
            for each in review.changes
            if each.disruption
        ]
        yield MarkdownBlock("What the change does to whatever runs", found, "changes")
        yield "No cluster was asked, so jobs that fair share would displace are not known."
        return
    stops, drained = summary.first_stops, sum(len(group.nodes) for group in summary.drained)
    if not stops and not drained:
        yield "No job is stopped and no node is drained."
        return
    hours = f"**{number(summary.gpu_hours, 1)} GPU-hours** of work at risk"
    yield f"**{counted(len(stops), 'job')}** stopped, {hours}, **{counted(drained, 'node')}** drained."
    if len(stops) > _MOST_UNFOLDED:
        yield _stops_by_project(stops)
    yield MarkdownBlock(
        "Jobs stopped",
        [
            row(
                code(each.job),
                number(each.gpus),
                number(each.gpu_hours, 1),
                code(summary.why(each)),
                code(summary.fate(each)),
            )
            for each in stops
        ],
        "jobs",
        ("Job", "GPUs", "GPU-hours", "Why", "Then"),
        folded=len(stops) > _MOST_UNFOLDED,
    )
    rows = [row(code(each.pool), _names(each.nodes), code(each.cause)) for each in summary.drained]
    yield MarkdownBlock("Nodes drained", rows, "groups of nodes", ("Pool", "Nodes", "Why"))


def _stops_by_project(stops: Sequence[Stop]) -> MarkdownBlock:
    by_project = grouped((project_of(stop.job), stop) for stop in stops)
    rows = [
        row(code(name), f"{len(own):,}", number(sum(each.gpu_hours for each in own), 1))
        for name, own in sorted(by_project.items(), key=lambda each: (-len(each[1]), each[0]))
    ]
    return MarkdownBlock("Jobs stopped, by project", rows, "projects", ("Project", "Jobs", "GPU-hours"))


def _shares(shares: Sequence[Share]) -> MarkdownBlock:
    rows = [
        row(
            code(each.name),
            code(each.group),
            *map(number, (each.quota, each.fair_share, each.before, each.after)),
        )
        for each in sorted(shares, key=lambda each: -abs(each.after - each.before))
    ]
    return MarkdownBlock(
        "GPUs by project", rows, "projects", ("Project", "Group", "Quota", "Fair share", "Before", "After")
    )


def failure_markdown(message: str, diagnostics: Sequence[Diagnostic]) -> str:
    """Takes the place of an earlier plan's comment, which would otherwise look current."""
    rows = [
        row(
            code(f"{each.file}:{each.line}" if each.file else ""), sentence(each.message), sentence(each.hint)
        )
        for each in diagnostics
        if each.severity == "error"
    ]
    parts = (
        f"{MARKER}\n## No plan",
        sentence(message),
        MarkdownBlock("Errors", rows, "errors", ("Where", "Problem", "Fix")),
    )
    return within(_LIMIT, parts, _MOST_UNFOLDED)
