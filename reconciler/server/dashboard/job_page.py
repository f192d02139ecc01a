"""What a job's page shows."""

from typing import NamedTuple

from reconciler.control.inspecting import reads
from reconciler.model import events as e
from reconciler.model.people import Caller, Forbidden
from reconciler.model.records import Placement
from reconciler.reports.event_text import stop_cause
from reconciler.reports.happenings import Wanted
from reconciler.reports.views import job_state, listed_jobs
from reconciler.server.auth import HttpError
from reconciler.server.dashboard.events import read_page
from reconciler.server.dashboard.job_output import replaces_output
from reconciler.server.dashboard.job_use import attempt_use
from reconciler.server.dashboard.listings import QueryCount, children_of, is_marked_idle
from reconciler.server.dashboard.overview import palette_of
from reconciler.server.view_cache import CachedView

_LINES_OF_EVENTS = 20
_ENTRIES_FOR_ATTEMPTS = 300
_ATTEMPTS_OFFERED = 50


class ShownAttempt(NamedTuple):
    """What the log knows of an attempt. It has no message of a node's, so anyone may see it."""

    number: int
    started_at: float
    placements: tuple[Placement, ...]
    stopped_for: str = ""
    how: str = ""  # it ended
    duration: float | None = None
    exit_code: int | None = None
    failed_rank: int | None = None


def job(
    cached: CachedView,
    caller: Caller,
    project: str,
    name: str,
    attempt: QueryCount = 0,
    replica: int = -1,
) -> dict[str, object]:
    """A removed job still has its events and its output. It opens on the replica that failed, if one did."""
    view, job_id = cached.view, f"{project}/{name}"
    wanted, record = view.world.jobs.get(job_id), view.world.records.jobs.get(job_id)
    serial = view.observed.records.counters.serial
    log = view.backend.events(job_id, limit=_ENTRIES_FOR_ATTEMPTS, before=serial + 1) if view.backend else []
    is_listed = job_id in listed_jobs(view.world)
    if not (is_listed or log):
        raise HttpError(404, f"there is no job {job_id!r}")
    history = _attempts(log)
    latest = record.attempts if record else 0 if is_listed else max(history, default=0)
    chosen = attempt if attempt <= latest else 0
    shown = history.get(number := chosen or latest)
    replicas = len(shown.placements) if shown else wanted.terms.replicas if wanted else 1
    failed_rank = shown.failed_rank if shown else None
    children = children_of(cached)
    events = read_page(cached, Wanted(routine=True), _LINES_OF_EVENTS, job=job_id)
    return {
        "job": job_id,
        "serial": record.serial if record else 0,
        "why": cached.read(reads.explain, job_id) if is_listed else None,
        "is_idle": is_marked_idle(cached, job_id),
        "now": cached.at,
        "actions": _actions(cached, caller, job_id),
        "matrix": wanted.matrix if wanted else "",
        "children": [*children.get(job_id, ()), *children.get(wanted.matrix if wanted else "", ())],
        "states": lambda each: _state(cached, each),
        "jobs": view.world.jobs,
        "events": events.lines,
        "history": [history[each] for each in sorted(history, reverse=True) if each <= latest],
        "attempts": sorted({number, *range(latest, max(latest - _ATTEMPTS_OFFERED, 0), -1)}, reverse=True),
        "chosen": chosen,
        "attempt": number,
        "use": attempt_use(cached, job_id, number),
        "output_since": next(
            (each.serial for each in reversed(log) if replaces_output(each.event, number)),
            log[0].serial if log else 0,
        ),
        "replicas": replicas,
        "failed_rank": failed_rank,
        "replica": replica if 0 <= replica < replicas else failed_rank or 0,
        "palette": palette_of(cached),
    }


def _attempts(log: list[e.LoggedEvent]) -> dict[int, ShownAttempt]:
    """By number. Those of an earlier job of the same name are left out."""
    found: dict[int, ShownAttempt] = {}
    for entry in log:
        last = found.get(max(found, default=0))
        match entry.event:
            case e.Started(attempt=number, placements=placements):
                found = {each: known for each, known in found.items() if each < number}
                found[number] = ShownAttempt(number, entry.at, placements)
            case e.StopOrdered() as order if last:
                found[last.number] = last._replace(stopped_for=stop_cause(order))
            case e.Ended() as end if last:
                found[last.number] = last._replace(
                    how=end.how,
                    duration=max(end.at - last.started_at, 0),
                    exit_code=end.exit_code,
                    failed_rank=end.failed_rank,
                )
    return found


def _state(cached: CachedView, name: str) -> str:
    """Empty for a matrix, and for a job that is gone."""
    world = cached.view.world
    return job_state(world.jobs[name], world.records.jobs.get(name)) if name in world.jobs else ""


def _actions(cached: CachedView, caller: Caller, job_id: str) -> list[str]:
    """Those to offer. Each request is checked again, with the revision then in force."""
    world = cached.view.world
    wanted, record = world.jobs.get(job_id), world.records.jobs.get(job_id)
    if wanted is None or record is None:
        return []
    try:
        caller.require_control(world.desired, job_id, wanted)
    except Forbidden:
        return []
    may_cancel = not record.outcome or record.cron is not None
    may_retry = not record.attempt and (
        record.outcome is not None or record.next_run is not None or record.stopped_idle
    )
    return ["retry"] * may_retry + ["cancel"] * may_cancel
