"""The table of reads: every question that can be asked of a cluster, each declared once.

A read is a function of a `ClusterView`, marked `@read`. The rest follows from its signature. The server
answers `GET /api/v1/NAME` to a read token, takes the parameters from the query, checks their bounds, and
describes them, the result and the docstring in /openapi.json. Any `Reader` (a local view, the HTTP client, or
the dashboard's cached view) answers `reader.read(reads.NAME, ...)` with the result's type.

A `user` token is refused a read unless it is also marked `@for_users`, with what to hide of other projects.

So a read's name, parameters and result are public API: renaming one changes a URL or a JSON field.
"""

import inspect
import time
from collections.abc import Callable
from math import inf
from typing import Annotated, Any, Concatenate, Generic, ParamSpec, TypeVar, get_args

from msgspec import Meta
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.control.inspecting import hiding
from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.control.inspecting.masking import masked_explanation, masked_log
from reconciler.control.inspecting.snapshots import Snapshot, shareable_state, snapshot_of
from reconciler.model import views as v
from reconciler.model.desired import AppliedRevision
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Ended, LoggedEvent, NodeEvent, Started
from reconciler.model.gpu_map import Overview
from reconciler.model.job_identity import is_record_of
from reconciler.model.jobs import project_of
from reconciler.model.names import natural_key
from reconciler.model.records import Records
from reconciler.model.selector_syntax import parse_selector
from reconciler.model.selectors import selects
from reconciler.model.simulation import RecordedWorkload
from reconciler.model.top import Top
from reconciler.model.usage import Usage
from reconciler.model.wanted_jobs import wanted_job
from reconciler.planning.predict import with_simulated_nodes
from reconciler.repo.suggest import closest, did_you_mean
from reconciler.reports import views
from reconciler.reports.calendar_views import coming_windows, reservation_views
from reconciler.reports.cron_runs import finished_runs
from reconciler.reports.event_text import RUNS_AGAIN, describe_attempt, event_views, has_every_cause
from reconciler.reports.explain import explain_job, explain_node
from reconciler.reports.forecast import forecast, shares
from reconciler.reports.gpu_map import gpu_map
from reconciler.reports.history import history as recorded_workload
from reconciler.reports.isolation import isolation_warnings
from reconciler.reports.plan_warnings import node_warnings, remaining_warnings
from reconciler.reports.suspect_nodes import suspect_nodes, suspect_warnings
from reconciler.reports.top import job_uses
from reconciler.reports.usage import usage as usage_report
from reconciler.wire.tokens import Role

P = ParamSpec("P")
T = TypeVar("T")

Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[int | None, Meta(ge=1, le=2**62)]
Seconds = Annotated[float, Meta(ge=0, le=2**62)]
Period = Annotated[float | None, Meta(ge=0, le=2**62)]

_EVENTS_IN_EXPLAIN = 10
_EVENTS_OF_AN_ENDING = 200
_RUNS_IN_EXPLAIN, _EVENTS_OF_RECENT_RUNS = 10, 500


class Read(Generic[P, T]):
    """One row of the table: a function that takes the parameters `P` after the view, and returns `T`."""

    def __init__(self, compute: Callable[Concatenate[ClusterView, P], T]) -> None:
        self.compute = compute
        self.path = compute.__name__.replace("_", "-")
        self.cached = False
        self.shows_estimates = False
        self.roles: tuple[Role, ...] = ("read",)
        self.hide: Callable[[T, hiding.Projects], T] = hiding.nothing  # from a user
        signature = inspect.signature(compute, eval_str=True)
        self.signature = signature.replace(parameters=list(signature.parameters.values())[1:])


READS: dict[str, Read[..., Any]] = {}
"""By path."""


def read(compute: Callable[Concatenate[ClusterView, P], T]) -> Read[P, T]:
    """Adds a function to the table. A server computes it from a fresh view for each request."""
    added = Read(compute)
    READS[added.path] = added
    return added


def cached_read(compute: Callable[Concatenate[ClusterView, P], T]) -> Read[P, T]:
    """For a read that clients poll. A server answers it from the dashboard's view, which may be seconds old.

    That view is shared, so the read can't use its `caller`.
    """
    added = read(compute)
    added.cached = True
    return added


def plan_read(compute: Callable[Concatenate[ClusterView, P], T]) -> Read[P, T]:
    """For a read that a `plan` token may ask for too. Its result must hold no command, env or output."""
    added = read(compute)
    added.roles = ("plan",)
    return added


def shows_estimates(added: Read[P, T]) -> Read[P, T]:
    """For a read that a cached view has to answer anew when estimates have come in."""
    added.shows_estimates = True
    return added


def for_users(hide: Callable[[Any, hiding.Projects], Any]) -> Callable[[Read[P, T]], Read[P, T]]:
    """Opens a read to `user` tokens. The server passes their result through `hide`, with their projects."""

    def opened(added: Read[P, T]) -> Read[P, T]:
        added.roles += ("user",)
        added.hide = hide
        return added

    return opened


@for_users(hiding.nothing)
@plan_read
def whoami(view: ClusterView) -> v.CallerView:
    """The caller's name and role, and the projects of which they are a member."""
    caller = view.caller
    projects = caller.projects(view.desired) if caller.role in ("user", "admin") else []
    return v.CallerView(caller.name, caller.role, tuple(projects), view.desired.cluster.name)


@for_users(hiding.in_status)
@read
def status(view: ClusterView, fetch: bool = False) -> v.StatusView:
    """The applied revision, the pools, each project's share, and rollouts in progress.

    With `fetch`, a server that follows a repo looks for a new revision first.
    """
    world, accepted = view.world, view.accepted
    attempted = view.backend.attempted() if view.backend else None
    paused = [f"nothing starts yet: {world.paused}"] if world.paused else []
    exposed = isolation_warnings(world) if view.is_served else ()
    return v.StatusView(
        target=world.target,
        applied=accepted.revision if accepted else None,
        applied_at=accepted.at if accepted else None,
        pools=tuple(views.pool_views(world)),
        projects=tuple(shares(world)),
        jobs=views.count_states(world),
        blocked=tuple(view.blocked_nodes()),
        warnings=(
            *paused,
            *node_warnings(world),
            *remaining_warnings(world),
            *suspect_warnings(world),
            *exposed,
        ),
        follows=None,
        attempted=attempted if attempted and accepted and attempted.at >= accepted.at else None,
        trouble=None,
        held_back=accepted.held_back if accepted else (),
        windows=tuple(coming_windows(view.next_world)) if accepted else (),
        reservations=tuple(reservation_views(world)),
        time_zone=world.desired.cluster.time_zone,
    )


@for_users(hiding.in_overview)
@cached_read
def overview(view: ClusterView) -> Overview:
    """The status, and who has each GPU."""
    view.share_index()
    marks = view.accepted.marks if view.accepted else {}
    return Overview(view.read(status), tuple(gpu_map(view.world)), marks)


@for_users(hiding.nothing)
@read
def nodes(view: ClusterView, selector: str = "") -> list[v.NodeView]:
    """The nodes whose labels match the selector."""
    wanted = parse_selector(selector, view.desired.label_types)
    found = (views.node_view(view.world, name) for name in view.world.reports)
    suspects = suspect_nodes(view.world)
    return [replace(node, suspect=suspects.get(node.name)) for node in found if selects(wanted, node.labels)]


@for_users(hiding.nothing)
@read
def pools(view: ClusterView) -> list[v.PoolView]:
    """The node pools, with their labels and taints."""
    return list(views.pool_views(view.world_or_empty))


@for_users(hiding.nothing)
@read
def labels(view: ClusterView) -> list[v.LabelView]:
    """Each label key with its values, its nodes and who uses it."""
    return list(views.label_views(view.world_or_empty))


@for_users(hiding.in_jobs)
@shows_estimates
@read
def jobs(view: ClusterView, project: str = "", mine: bool = False, state: str = "") -> list[v.JobView]:
    """The jobs, where they run, why they wait and until when. `state` may name several, with commas between."""
    states, known = {each.strip() for each in state.split(",")} - {""}, get_args(v.JobState)
    if unknown := states.difference(known):
        raise ReconcilerError(f"there is no state {min(unknown)!r}", f"Use {', '.join(known)}.")
    ids = [each for each in views.listed_jobs(view.world) if project in ("", project_of(each))]
    if project and not ids and project not in view.desired.projects:
        hint = did_you_mean(project, view.desired.projects, "`reconciler status` lists them.")
        raise ReconcilerError(f"there is no project {project!r}", hint)
    world = view.world
    return view.job_views(
        each
        for each in ids
        if (not states or views.job_state(world.jobs.get(each), world.records.jobs.get(each)) in states)
        and (not mine or world.owner_of(each) == view.caller.name)
    )


@for_users(hiding.nothing)
@read
def job_progress(view: ClusterView, name: str) -> list[v.JobProgress]:
    """The state of a job, or of each job of a matrix. It costs little, so it can be polled."""
    return [views.job_progress(job, view.observed.records) for job in view.find_jobs(name)]


@for_users(hiding.in_jobs)
@shows_estimates
@cached_read
def waiting(view: ClusterView, job: str) -> list[v.JobView]:
    """The job with this id, if it is pending or suspended. The answer may be seconds old."""
    found = view.job_views({job} & view.world.jobs.keys())
    return [each for each in found if each.state in ("pending", "suspended")]


@for_users(hiding.nothing)
@read
def ending(view: ClusterView, job: str, attempt: Count) -> str:
    """How an attempt ended, in words."""
    job_id = view.job_id(job, may_be_gone=True)
    view.require_look_inside(project_of(job_id))
    record = view.observed.records.jobs.get(job_id)
    cancelled = record.message if record and record.outcome == "cancelled" else ""
    if record and cancelled and attempt > record.attempts:
        return f"{cancelled} before attempt {attempt} began"
    log = (
        [each.event for each in view.backend.events(job_id, limit=_EVENTS_OF_AN_ENDING)]
        if view.backend
        else []
    )
    is_under_way = record is not None and record.attempt is not None and record.attempts == attempt
    if is_under_way:  # its end may have been reported, and not yet recorded
        log += [each for each in view.world.events if isinstance(each, Ended) and each.job == job_id]
    described = describe_attempt(log, attempt)
    if record and cancelled and attempt == record.attempts:
        described = described.replace(RUNS_AGAIN, f"; then {cancelled}")
    return described or (
        f"attempt {attempt} goes on, with its other replicas" if is_under_way else f"attempt {attempt} ended"
    )


@for_users(hiding.in_events)
@read
def events(view: ClusterView, job: str = "", node: str = "", limit: Positive = None) -> list[v.EventView]:
    """What has happened, oldest first. With a limit, only the newest events."""
    if not view.backend:
        _ = view.desired  # a mistyped folder is an error, not an empty log
        return []
    job_id = job and view.job_id(job, may_be_gone=True)
    if not limit:
        return list(event_views(view.backend.events(job_id, node)))
    asked = limit
    while True:  # the planner's bookkeeping isn't shown, so `limit` stored events may be too few
        log = view.backend.events(job_id, node, limit=asked)
        shown = list(event_views(log))[-limit:]
        if len(log) < asked or (len(shown) == limit and has_every_cause(log, shown[0].serial)):
            return shown
        asked *= 4


@for_users(hiding.in_log)
@read
def job_events(view: ClusterView) -> list[LoggedEvent]:
    """The event log as it is stored, without the nodes' events, which would show their hooks."""
    log = view.backend.events() if view.backend else []
    return [each for each in log if not isinstance(each.event, NodeEvent)]


@for_users(hiding.nothing)
@plan_read
def history(view: ClusterView, seconds: Period = None) -> RecordedWorkload:
    """The jobs of the last so many seconds, or of all time, as a workload with no command, env or output."""
    log, now = (view.backend.events(), view.backend.now()) if view.backend else ([], time.time())
    return recorded_workload(log, view.desired, -inf if seconds is None else now - seconds)


@for_users(hiding.nothing)
@read
def usage(view: ClusterView, seconds: Seconds = 30 * 86400) -> Usage:
    """Each project's GPU-hours, booked and busy, and its waits and displacements in the last so many seconds."""
    view.leave_out_removed_jobs()
    world = view.world_or_empty
    since = world.now - seconds
    timeline = view.timeline_since(since)
    return view.real_use.with_busy_hours(usage_report(timeline, since, world.now, world.events), timeline)


@for_users(hiding.nothing)
@read
def top(view: ClusterView, job: str = "") -> Top:
    """What the running jobs really use. With `job`, that job and its history, or each job of that matrix."""
    view.leave_out_removed_jobs()
    world = view.world_or_empty
    records = world.records.jobs
    ids = [each.id for each in view.find_jobs(job)] if job else [x for x in records if records[x].attempt]
    uses = list(job_uses(world, sorted(ids, key=natural_key), view.real_use.samples))
    if job and len(uses) == 1 and (record := records.get(ids[0])):
        uses = [replace(uses[0], history=view.real_use.attempt(ids[0], record.attempts, record.serial))]
    return Top(world.now, tuple(uses))


@for_users(hiding.in_explanation)
@shows_estimates
@read
def explain(view: ClusterView, name: str) -> v.JobExplanation | v.NodeExplanation:
    """Why a job or a node is where it is, and the smallest change that would help."""
    accepted = view.accepted
    if not accepted or not accepted.held_back:
        return _explanation(view, name)
    try:
        found = _explanation(view, name)
    except ReconcilerError as error:  # the job may be one that is not applied yet
        held = [each for each in accepted.held_back if "/" not in name or each.project == project_of(name)]
        held = [each for each in held if view.caller.may_look_inside(accepted.desired, each.project)]
        message = "; ".join([error.message, *(each.notice for each in held[:3])])
        raise ReconcilerError(message.removesuffix("."), error.hint) from error
    if isinstance(found, v.JobExplanation):
        return replace(found, held_back=accepted.held_back_notice(project_of(found.job.job)))
    return found


def _explanation(view: ClusterView, name: str) -> v.JobExplanation | v.NodeExplanation:
    if name in view.observed.nodes:
        reason = next((each.reason for each in view.blocked_nodes() if each.node == name), "")
        recent = view.read(events, node=name, limit=_EVENTS_IN_EXPLAIN)
        why = explain_node(view.world, name, reason, tuple(recent))
        return masked_explanation(view.backend, why) if view.backend else why
    if view.accepted and not view.jobs_named(name):
        view.switch_to_repo()
    try:
        job_id = view.job_id(name)
    except ReconcilerError as error:
        if node := closest(name, view.observed.nodes):
            raise ReconcilerError(f"there is no job or node {name!r}", f"Did you mean {node!r}?") from error
        raise
    recent = view.read(events, job=job_id, limit=_EVENTS_IN_EXPLAIN)
    if view.observed.records.counters.content_hash == view.desired.content_hash:
        found = explain_job(view.world, view.next_world, job_id, tuple(recent), applied=True)
        return view.estimates.in_explanation(_with_runs(view, found), view.next_world, view.observed)
    observed = with_simulated_nodes(view.observed, view.desired)
    world = forecast(view.desired, observed, observed.at, CALENDAR).world
    if job_id not in views.listed_jobs(world):
        if view.accepted and job_id in views.listed_jobs(view.world):  # the next step will stop it
            return explain_job(view.world, view.next_world, job_id, tuple(recent), applied=True)
        raise ReconcilerError(
            f"{job_id} is no longer in the repo", "`reconciler plan` shows what becomes of it."
        )
    found = explain_job(world, world, job_id, tuple(recent), applied=False)
    return view.estimates.in_explanation(found, world, world.observed())


def _with_runs(view: ClusterView, found: v.JobExplanation) -> v.JobExplanation:
    job, record = view.world.jobs.get(found.job.job), view.world.records.jobs.get(found.job.job)
    if not (view.backend and job and job.cron and record):
        return found
    log = view.backend.events(job.id, limit=_EVENTS_OF_RECENT_RUNS)
    own = (each for each in log if each.serial >= record.serial)  # not those of an earlier job of its name
    return replace(found, runs=tuple(finished_runs(own))[-_RUNS_IN_EXPLAIN:])


@for_users(hiding.nothing)
@read
def logs(
    view: ClusterView,
    job: str,
    attempt: Positive = None,
    replica: Count = 0,
    offset: Count = 0,
    follow: bool = False,
) -> v.LogPage:
    """A piece of a replica's output. Ask again from `nextOffset`.

    With `follow`, a job that is due to run again has its coming attempt as its latest, with no output yet.
    """
    job_id = view.job_id(job, may_be_gone=True)
    view.require_look_inside(project_of(job_id))
    if not view.backend:
        raise ReconcilerError(
            f"{job_id} has not started: nothing has been applied", "Run `reconciler apply`."
        )
    observed = view.backend.observe()  # first, so that a replica seen to have ended has written all it will
    record = observed.records.jobs.get(job_id)
    if follow and (not attempt or not record or attempt > record.attempts):
        coming = _coming_attempt(view.backend.accepted(), observed.records, job_id)
        if coming is not None and attempt in (None, coming):
            return v.LogPage(coming, b"", 0, True)
        if record and record.outcome == "cancelled" and (attempt or 1) == record.attempts + 1:
            return v.LogPage(record.attempts + 1, b"", 0, False)
        if record and attempt == record.attempts + 1:
            raise ReconcilerError(
                f"{job_id} has no attempt {attempt}, and isn't due to start one",
                f"`reconciler explain {job_id}` shows its state.",
            )
    number = attempt or (record.attempts if record else _last_attempt(view.backend.events(job_id)))
    if not number:
        view.job_id(job_id)  # it has never run, so the id may be mistyped
        return v.LogPage(0, b"", 0, record is not None)
    chunk = masked_log(view.backend, job_id, number, replica, offset)
    may_grow = observed.is_running(job_id, number, replica)
    return v.LogPage(number, bytes(chunk), chunk.next_offset, may_grow, chunk.warning)


def _last_attempt(log: list[LoggedEvent]) -> int:
    """Of a job that has been removed."""
    return next((each.event.attempt for each in reversed(log) if isinstance(each.event, Started)), 0)


def _coming_attempt(accepted: AppliedRevision | None, records: Records, job_id: str) -> int | None:
    """The number of the attempt that a waiting or changed job is due; 0 until a new job is in the records."""
    job, record = (
        wanted_job(accepted.desired, records, job_id) if accepted else None,
        records.jobs.get(job_id),
    )
    if job is None or job.suspend:
        return None
    if record is None or not is_record_of(job, record, records):
        return 0
    is_changed = job.run_hash != (record.attempt or record).run_hash
    return (
        record.attempts + 1
        if is_changed or not (record.attempt or record.outcome or record.stopped_idle)
        else None
    )


@for_users(hiding.nothing)
@plan_read
def snapshot(view: ClusterView) -> Snapshot:
    """The observed state, with no command, env or secret."""
    return snapshot_of(view.observed)


@for_users(hiding.nothing)
@plan_read
def applied(view: ClusterView) -> AppliedRevision | None:
    """The applied repo, with no command or env."""
    return view.accepted and shareable_state(view.accepted)
