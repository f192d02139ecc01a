"""The read commands' tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from reconciler.model import views as v
from reconciler.model.names import counted, first_few
from reconciler.model.quantities import rounded_duration
from reconciler.model.records import where
from reconciler.render.diagnostics import diagnostics_text
from reconciler.render.plan_summary import not_in_windows
from reconciler.render.plan_text import blocked, bullets, reservations, shares_table, windows
from reconciler.render.text import clean, moment, number, section, styled, table
from reconciler.render.times import moment_in
from reconciler.reports.estimates.words import NOW


def status_text(status: v.StatusView) -> Iterator[str]:
    target, applied = status.target, status.applied
    place = clean(f"{target.backend} back end, {target.location}")
    yield styled(f"Cluster {target.cluster or 'with no name yet'}", "bold") + f" ({place})"
    if applied is None or status.applied_at is None:
        yield "Nothing has been applied yet."
    else:
        commit = f"commit {applied.commit[:8]}{', with edits,' * applied.modified}"
        at = moment_in(status.applied_at, status.time_zone)
        yield clean(f"Applied {commit if applied.commit else applied.folder} at {at}.")
    if status.follows:
        yield clean(f"It follows {status.follows}.")
    if status.trouble:
        yield styled(status.trouble, "red")
    if (attempted := status.attempted) and attempted.refusal:
        change = attempted.revision.describe().capitalize()
        yield styled(f"{change} was not applied: {attempted.refusal}", "red")
    for held in status.held_back:
        yield styled(f"The project {held.project} is held back at its last good jobs: {held.reason}", "red")
    if attempted:
        yield from diagnostics_text([each for each in attempted.diagnostics if each.severity == "error"][:20])
    yield f"Jobs: {job_counts(status.jobs)}."
    yield from section("Pools", (f"  {line}" for line in _pools(status.pools, labels=False)))
    yield from section("GPUs by project", shares_table(status.projects, None))
    yield from section("Reservations", reservations(status.reservations, status.time_zone, None))
    yield from section("Coming windows", windows(status.windows, status.time_zone, None), "yellow")
    in_transition = not_in_windows(status.blocked, status.windows)
    yield from section("Nodes in transition", blocked(in_transition, None), "yellow")
    yield from section("Warnings", bullets(status.warnings, None), "yellow")


def job_counts(counts: dict[v.JobState, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count) or "none"


def pools_text(pools: Sequence[v.PoolView]) -> Iterator[str]:
    yield from _pools(pools, labels=True) if pools else ["No pools."]


def _pools(pools: Sequence[v.PoolView], *, labels: bool) -> Iterator[str]:
    columns = None if labels else -2
    rows = [
        (
            each.name,
            each.describe_schedule(),
            each.quota_group,
            f"{each.nodes - each.nodes_out_of_service}/{each.nodes}",
            f"{number(each.gpus_used)}/{each.gpus:,}",
            ",".join(each.labels),
            ",".join(each.taints),
        )[:columns]
        for each in pools
    ]
    return table(("POOL", "SCHEDULE", "GROUP", "NODES UP", "GPUS USED", "LABELS", "TAINTS")[:columns], rows)


def node_state(node: v.NodeView) -> str:
    states = ["ready" if node.ready else "not ready"] + ["cordoned"] * node.cordoned
    states += ["disk nearly full"] * bool(node.low_disk)
    states += ["closed"] * node.closed_by_checks
    states += [f"failing {first_few(node.failed_checks)}"] * bool(node.failed_checks)
    states += ["suspect"] * bool(node.suspect)
    return ", ".join(states + [node.phase] * (node.phase != "steady"))


def nodes_text(nodes: Sequence[v.NodeView]) -> Iterator[str]:
    has_agents = any(each.agent_version for each in nodes)
    any_enforces = any(each.enforces is not None for each in nodes)
    rows = [
        (
            each.name,
            each.pool or "-",
            node_state(each),
            each.schedule,
            each.labels.get("gpu-model", "-"),
            f"{number(each.gpus_used)}/{each.gpus}"
            + (f" ({len(each.gpus_unusable)} unusable)" if each.gpus_unusable else ""),
            len(each.jobs),
            *[each.agent_version or "-"] * has_agents,
            *["-" if each.enforces is None else ",".join(each.enforces) or "nothing"] * any_enforces,
            ",".join(each.taints),
        )
        for each in nodes
    ]
    header = ("NODE", "POOL", "STATE", "SCHEDULE", "GPU", "GPUS USED", "JOBS", *["AGENT"] * has_agents)
    yield from table((*header, *["ENFORCES"] * any_enforces, "TAINTS"), rows) if rows else ["No nodes."]
    if shared := [
        each.name for each in nodes if each.agent_version and "projects" not in (each.enforces or ())
    ]:
        yield ""
        names = first_few(shared, 8)
        yield f"Projects that share a Unix user can read each other's folders and environment on {names}."


def job_note(job: v.JobView) -> str:
    ports = [f"{name} at {address}" for name, address in job.addresses]
    return "; ".join(filter(None, (job.failure, job.reason, first_few(ports))))


def jobs_text(jobs: Sequence[v.JobView]) -> Iterator[str]:
    has_owners = any(each.owner for each in jobs)
    starts = {
        each.job: each.estimate for each in jobs if each.estimated_start and each.estimated_start.likely
    }
    has_durations = any(each.duration is not None for each in jobs)
    has_starts = any(each != NOW for each in starts.values())
    rows = [
        (
            each.job,
            *[each.owner or "-"] * has_owners,
            each.state,
            each.attempt,
            each.request,
            where(each.placements) or "-",
            *[starts.get(each.job, "-")] * has_starts,
            *["-" if each.duration is None else rounded_duration(each.duration)] * has_durations,
            job_note(each),
        )
        for each in jobs
    ]
    header = ("JOB", *["OWNER"] * has_owners, "STATE", "ATTEMPT", "ASKS FOR", "ON")
    yield from (
        table((*header, *["STARTS"] * has_starts, *["RAN FOR"] * has_durations, "NOTE"), rows)
        if rows
        else ["No jobs."]
    )
    unknown = defaultdict(list)
    for each in jobs:
        if each.estimate and each.job not in starts:
            unknown[each.estimate].append(each.job)
    yield from [""] * bool(unknown)
    yield from (clean(f"Expected start of {first_few(ids)}: {why}.") for why, ids in unknown.items())


def labels_text(labels: Sequence[v.LabelView]) -> Iterator[str]:
    rows = [
        (
            each.key,
            (each.type or "undeclared") + ", detected" * each.detected,
            first_few([f"{one.value} ({counted(len(one.nodes), 'node')})" for one in each.values], 6) or "-",
            first_few(each.users) or "unused",
        )
        for each in labels
    ]
    yield from table(("KEY", "TYPE", "VALUES", "USED BY"), rows) if rows else ["No labels."]


def events_text(events: Sequence[v.EventView]) -> Iterator[str]:
    rows = [(moment(each.at), each.job or each.node or "cluster", each.message) for each in events]
    yield from table(("TIME", "SUBJECT", "EVENT"), rows) if rows else ["No events."]
