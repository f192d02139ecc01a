"""A plan for the terminal: what is disrupted first, and a large one summarised."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from reconciler.model.jobs import project_of
from reconciler.model.names import counted, first_few
from reconciler.model.plan import Blocked, ComingWindow, MovedStart, Pending, ReservationView, Share, Stop
from reconciler.model.review import MASS_REMOVAL_TRAILER, RepoChange, Review
from reconciler.render import times
from reconciler.render.plan_summary import (
    OFFLINE_NOTICE,
    PlanSummary,
    describe_eviction,
    describe_fields,
    describe_rerun,
    describe_start,
)
from reconciler.render.text import clean, gpus, grouped, number, section, styled, table

_MOST_LINES = 25
_MOST_NAMES = 4
_SIGNS = {"added": styled("+", "green"), "removed": styled("-", "red"), "changed": styled("~", "yellow")}

_NOTICEABLE = 0.99  # past use is mentioned once it leaves no more than this part of a weight


def plan_text(review: Review, *, full: bool = False) -> Iterator[str]:
    summary, plan = PlanSummary(review), review.plan
    most = None if full else _MOST_LINES
    yield styled(f"Plan for {plan.target.cluster}", "bold") + clean(f" ({summary.target})")
    yield styled(f"from {summary.revision}", "dim")
    if review.source == "offline":
        yield styled(OFFLINE_NOTICE, "yellow")
    yield from section("Disruptions", _disruptions(review, summary, most), "red")
    yield from section("Jobs that can no longer run anywhere", bullets(summary.stranded, most), "red")
    yield from section("Reservations", reservations(plan.reservations, review.time_zone, most))
    yield from section("Changes in the repo", _changes(review.changes, most))
    yield from section("Nodes", _nodes(summary, most))
    yield from section("Jobs to start", _starts(summary, most))
    yield from section("GPUs by project", shares_table(plan.projects, most) if plan.actions else ())
    yield from section("Waiting", waiting(plan.pending, most))
    yield from section("Expected starts", _expected_starts(review, summary, most))
    yield from section("Expected starts that move", _moved_starts(review, summary, most))
    yield from section("Blocked", blocked(summary.blocked, most), "yellow")
    yield from section("Warnings", bullets(plan.warnings, most), "yellow")
    yield from ("", styled(f"Plan: {summary.total}.", "bold"))


def _more(total: int, most: int | None, noun: str, indent: str = "  ") -> Iterator[str]:
    if most is not None and total > most:
        yield styled(f"{indent}... and {counted(total - most, f'more {noun}')}; --full shows all", "dim")


def _names(names: Sequence[str], most: int | None) -> str:
    return first_few(names, _MOST_NAMES if most else len(names))


def _with_owner(job: Stop | Pending | MovedStart) -> str:
    return f"{job.job} ({job.owner})" if job.owner else job.job


def bullets(lines: Sequence[str], most: int | None) -> Iterator[str]:
    yield from (f"  ! {clean(line)}" for line in lines[:most])
    yield from _more(len(lines), most, "line")


def _disruptions(review: Review, summary: PlanSummary, most: int | None) -> Iterator[str]:
    if review.mass_removal:
        yield styled(f"  Mass removal: {review.mass_removal}.", "red")
        yield f"  It needs --allow-mass-removal, or the commit trailer `{MASS_REMOVAL_TRAILER}`."
    if stops := summary.first_stops:
        work = "work at risk" if any(each.checkpointed for each in stops) else "work so far"
        yield f"  {counted(len(stops), 'job')} stopped, with {number(summary.gpu_hours, 1)} GPU-hours of {work}"
        rows = (
            (_with_owner(each), gpus(each.gpus), summary.why(each), f"then {summary.fate(each)}")
            for each in stops[:most]
        )
        yield from table((), rows, f"  {_SIGNS['removed']} ")
        yield from _more(len(stops), most, "job", "    ")
        if most is not None and len(stops) > most:
            counts = Counter(project_of(each.job) for each in stops).most_common()
            yield clean(f"    by project: {first_few([f'{name} {count:,}' for name, count in counts], 12)}")
            if owners := summary.stops_by_owner:
                yield clean(f"    by owner: {', '.join(f'{name} {count:,}' for name, count in owners)}")
    if evictions := summary.evictions:
        yield f"  {counted(len(evictions), 'Pod')} of others evicted"
        described = ((each, *describe_eviction(each)) for each in evictions[:most])
        rows = ((each.pod, f"on {each.node}", why, f"then {fate}") for each, why, fate in described)
        yield from table((), rows, f"  {_SIGNS['removed']} ")
        yield from _more(len(evictions), most, "Pod", "    ")
    if reruns := review.plan.reruns:
        yield f"  {counted(len(reruns), 'finished job')} would run again"
        again = ((each.job, each.outcome, describe_rerun(each)) for each in reruns[:most])
        yield from table((), again, f"  {_SIGNS['changed']} ")
        yield from _more(len(reruns), most, "job", "    ")
    for group in summary.drained[:most]:
        nodes = f"{counted(len(group.nodes), 'node')} of {group.pool or 'no pool'}"
        cause = f": {group.cause}" if group.cause else ""
        yield clean(f"  {nodes} drained{cause} ({_names(group.nodes, most)})")
    yield from _more(len(summary.drained), most, "group")
    yield from windows(summary.windows, review.time_zone, most)
    if not review.has_nodes:
        lines = [f"{each.kind} {each.name}: {each.disruption}" for each in review.changes if each.disruption]
        yield from bullets(lines, most)


def windows(coming: Sequence[ComingWindow], zone: str, most: int | None) -> Iterator[str]:
    for each in coming:
        yield clean(f"  the window of {each.pool} opens {times.opening(each, zone)}")
        nodes = f"{counted(len(each.nodes), 'node')} drained then"
        yield clean(f"    {nodes}: {_names(each.causes, most)} ({_names(each.nodes, most)})")
        for effect, jobs in times.window_effects(each):
            yield clean(f"    {effect}: {first_few(jobs, most or len(jobs))}")


def reservations(listed: Sequence[ReservationView], zone: str, most: int | None) -> Iterator[str]:
    for each in listed[:most]:
        what = gpus(each.gpus) + f" ({', '.join(each.constraints)})" * bool(each.constraints)
        when = times.reserved_time(each, zone)
        yield clean(f"  {each.name}: {what} for {each.project}, {when}; {times.reserved_use(each)}")
        yield from (styled(f"    ! {cost}", "yellow") for cost in times.reservation_costs(each, most))
    yield from _more(len(listed), most, "reservation")


def _expected_starts(review: Review, summary: PlanSummary, most: int | None) -> Iterator[str]:
    when = partial(times.start_time, now=review.plan.at, zone=review.time_zone)
    rows = [
        (_with_owner(job), when(start.likely), when(start.latest)) for job, start in summary.expected[:most]
    ]
    yield from table(("JOB", "LIKELY", "AT THE LATEST"), rows, "  ")
    yield from _more(len(summary.expected), most, "job")


def _moved_starts(review: Review, summary: PlanSummary, most: int | None) -> Iterator[str]:
    when = partial(times.start_time, now=review.plan.at, zone=review.time_zone)
    rows = [
        (_with_owner(each), times.describe_shift(each), when(each.before), when(each.after))
        for each in summary.moved[:most]
    ]
    yield from table(("JOB", "MOVES", "BEFORE", "AFTER"), rows, "  ")
    yield from _more(len(summary.moved), most, "job")


def _changes(changes: Sequence[RepoChange], most: int | None) -> Iterator[str]:
    for kind, group in groupby(changes, key=lambda change: change.kind):
        listed = list(group)
        for change in listed[:most]:
            fields = "; ".join(describe_fields(change))
            name = f"{change.name}  ({fields})" if fields else change.name
            yield f"  {_SIGNS[change.change]} {kind} {clean(name)}"
        yield from _more(len(listed), most, kind)


def _nodes(summary: PlanSummary, most: int | None) -> Iterator[str]:
    for pool, groups in groupby(summary.node_groups[:most], key=lambda group: group.pool):
        yield f"  pool {pool}" if pool else "  in no pool"
        for group in groups:
            cause = f" ({group.cause})" if group.cause else ""
            sign = _SIGNS["added" if group.is_new else "changed"]
            yield f"    {sign} " + clean(f"{_names(group.nodes, most)}: {', '.join(group.steps)}{cause}")
            if group.details:
                yield styled(f"        {'  '.join(group.details)}", "dim")
    yield from _more(len(summary.node_groups), most, "group")


def _starts(summary: PlanSummary, most: int | None) -> Iterator[str]:
    projects = list(summary.starts_by_project.items())
    each_at_most = None if most is None or len(summary.started) <= 2 * most else 2 * most // len(projects)
    for project, starts in projects[:most]:
        yield f"  project {project}: {counted(len(starts), 'job')}, {gpus(sum(each.gpus for each in starts))}"
        rows = ((each.job, gpus(each.gpus), describe_start(each)) for each in starts[:each_at_most])
        yield from table((), rows, f"    {_SIGNS['added']} ")
        yield from _more(len(starts), each_at_most or None, "job", "      ")
    yield from _more(len(projects), most, "project")


def shares_table(shares: Sequence[Share], most: int | None) -> Iterator[str]:
    shown = shares
    if most is not None and len(shares) > most:
        shown = sorted(shares, key=lambda each: -abs(each.after - each.before))[:most]
    rows = [
        (
            f"{each.name} (in {each.parent})" if each.parent else each.name,
            each.group,
            number(each.quota),
            number(each.fair_share),
            number(each.in_use) + promised_note(each)
            if each.promised or each.stopping
            else _change(number(each.before), number(each.after)),
        )
        for each in shown
    ]
    yield from table(("PROJECT", "GROUP", "QUOTA", "FAIR SHARE", "IN USE"), rows, "  ")
    yield from _more(len(shares), most, "row")
    for each in shown:
        if each.past_use and each.weight_factor <= _NOTICEABLE:
            yield f"  {each.name} in {each.group}: {past_use_note(each.past_use, each.weight_factor)}"


def promised_note(share: Share) -> str:
    return f" (+{number(share.promised)} promised)" if share.promised else ""


def _change(before: str, after: str) -> str:
    return after if before == after else f"{before} -> {after}"


def past_use_note(gpu_hours: float, weight_factor: float) -> str:
    return f"past use of {number(gpu_hours, 1)} GPU-hours beyond quota leaves it {weight_factor:.0%} of its weight"


def waiting(jobs: Sequence[Pending], most: int | None) -> Iterator[str]:
    groups = grouped((each.reason, _with_owner(each)) for each in jobs)
    return _by_reason(sorted(groups.items(), key=lambda each: -len(each[1])), most)


def blocked(nodes: Sequence[Blocked], most: int | None) -> Iterator[str]:
    return _by_reason(list(grouped((each.reason, each.node) for each in nodes).items()), most)


def _by_reason(groups: Sequence[tuple[str, list[str]]], most: int | None) -> Iterator[str]:
    for reason, names in groups[:most]:
        yield clean(f"  {_names(names, most)}: {reason}")
    yield from _more(len(groups), most, "reason")
