"""Turns the event log into a workload, so that what the cluster really ran can be played against another repo.

A run is one job from its submission until it finishes, or is changed, suspended, cancelled or removed. A
simulation starts a displaced job again from its last checkpoint, or else from nothing. So a duration here is the
running time that no displacement threw away.

A run arrives when it joins the queue: with `cron` each time that it is due, and with `after` once its parents let it.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.desired import DesiredState
from reconciler.model.jobs import LONGEST_MATRIX_NAME, Job, Launch, Terms, project_of, run_hash
from reconciler.model.simulation import RecordedWorkload
from reconciler.model.workload import Arrival

_STAND_IN = ("true",)

Span = tuple[float, float]


@dataclass(slots=True)
class _JobRun:
    job: str
    run_hash: str
    terms: Terms
    arrived: float
    owner: str
    grace_period: float = 30.0
    stretches: list[list[Span]] = field(default_factory=lambda: [[]])  # of attempts, between displacements
    running_since: float | None = None
    stop: tuple[float, e.StopOrdered] | None = None  # of the attempt that runs, with its time
    closed: float = inf
    finished: bool = False
    has_started: bool = False
    awaits: Literal["", "time", "parents"] = ""  # before it joins the queue

    @property
    def is_unstarted(self) -> bool:
        return self.closed == inf and not self.has_started

    def join_queue(self, at: float) -> None:
        self.arrived, self.awaits = at, ""


def history(events: Iterable[e.LoggedEvent], desired: DesiredState, since: float = -inf) -> RecordedWorkload:
    """`desired` is the accepted state. A run that was under way at `since` arrives then, with what was left."""
    kept: list[tuple[_JobRun, Job | None, list[Span] | None]] = []
    withdrawn, awaiting_parents, orphaned = 0, 0, Counter[str]()
    for run in sorted(_runs(events), key=lambda each: each.arrived):
        current = desired.jobs.get(run.job)
        current = current if current and current.run_hash == run.run_hash else None
        is_open = run.closed == inf and not (current and current.suspend)
        if run.closed <= since or run.awaits == "time":
            continue
        spans = None if is_open else _spans(run, since)
        if project_of(run.job) not in desired.projects:
            orphaned[project_of(run.job)] += 1
        elif spans == []:
            withdrawn += 1
        elif run.awaits:
            awaiting_parents += 1
        else:
            kept.append((run, current, spans))
    origin = max(min((run.arrived for run, _, _ in kept), default=0.0), since)
    ids = _distinct([run.job for run, _, _ in kept])
    arrivals = [
        replace(_arrival(job_id, run, current, spans, max(run.arrived - origin, 0.0)), origin=round(origin))
        for job_id, (run, current, spans) in zip(ids, kept, strict=True)
    ]
    return RecordedWorkload(arrivals, withdrawn, dict(orphaned), awaiting_parents)


def _runs(events: Iterable[e.LoggedEvent]) -> list[_JobRun]:
    runs: list[_JobRun] = []
    latest: dict[str, _JobRun] = {}
    running: dict[str, _JobRun] = {}  # a changed job's old attempt ends after its new run has arrived
    owners: dict[str, str] = {}  # the log has them long after the submissions have expired
    between_runs: set[str] = set()  # jobs with `cron`
    for logged in events:
        event, at = logged.event, logged.at
        if not isinstance(event, e.JobEvent):
            continue
        run = latest.get(event.job)
        if isinstance(event, e.StopOrdered) and (stopping := running.get(event.job)):
            stopping.stop = stopping.stop or (at, event)
        match event:
            case e.Received():
                owners[event.job] = event.owner
            case e.Submitted():
                if run:
                    run.closed = min(run.closed, at)
                owner = owners.pop(event.job, "")
                run = latest[event.job] = _JobRun(event.job, event.run_hash, event.terms, at, owner)
                run.awaits = "time" if event.job in between_runs else ""
                runs.append(run)
            case e.Scheduled():
                (between_runs.discard if event.next_run is None else between_runs.add)(event.job)
                if run and run.is_unstarted and event.next_run is not None:
                    run.awaits = "time"
                elif run and run.is_unstarted and run.awaits == "time":
                    run.join_queue(at)
            case e.RunDue() if run:
                between_runs.discard(event.job)
                if not run.is_unstarted:
                    run = latest[event.job] = _JobRun(event.job, run.run_hash, run.terms, at, run.owner)
                    runs.append(run)
                run.join_queue(at)
            case e.ParentsChecked() if run and run.is_unstarted and run.awaits != "time":
                if event.unmet:
                    run.awaits = "parents"
                elif run.awaits:
                    run.join_queue(at)
            case e.Retried() if run:
                run = latest[event.job] = _JobRun(event.job, run.run_hash, run.terms, at, run.owner)
                runs.append(run)
            case e.Started():
                if run is None or run.closed < inf:  # it was resumed, or the log begins after its submission
                    hashed = run.run_hash if run else ""
                    run = latest[event.job] = _JobRun(event.job, hashed, event.terms, at, event.owner)
                    runs.append(run)
                run.terms, run.grace_period, run.running_since = event.terms, event.grace_period, at
                running[event.job], run.owner = run, event.owner
                run.has_started, run.awaits = True, ""
            case (
                e.StopOrdered(reason="removed" | "suspended" | "idle")
                | e.Forgotten()
                | e.EditUndone()
                | e.Cancelled()
            ) if run:
                run.closed = min(run.closed, at)
                if isinstance(event, (e.Forgotten, e.Cancelled)):
                    between_runs.discard(event.job)
            case e.Ended() if event.job in running:
                _end_attempt(running.pop(event.job), event)
    return runs


def _end_attempt(run: _JobRun, event: e.Ended) -> None:
    assert run.running_since is not None
    span = run.running_since, max(event.at, run.running_since)
    stop, run.stop, run.running_since = run.stop, None, None
    if event.how != "refused":
        run.stretches[-1].append(span)
    if event.then == "finish" and event.how != "stopped":  # a cancelled job was stopped, and finishes
        run.closed, run.finished = span[1], True
    elif event.how in ("stopped", "vanished"):
        # A job that vanished was never judged to have lost its checkpoints.
        until, every = (stop[0], stop[1].checkpoint_every) if stop else (span[1], run.terms.checkpoint_every)
        run.stretches.append(_checkpointed(run.stretches[-1], until, every) if every else [])


def _checkpointed(spans: list[Span], until: float, every: float) -> list[Span]:
    """The same attempts, with the last one cut back to its last checkpoint before `until`."""
    *earlier, (start, end) = spans
    kept = (min(until, end) - start) // every * every
    return [*earlier, (start, start + kept)] if kept > 0 else earlier


def _spans(run: _JobRun, since: float) -> list[Span]:
    """The attempts that make up a closed run's duration. If it never finished, those of its longest stretch."""
    stretches = [list(each) for each in run.stretches]
    if run.running_since is not None and run.closed < inf:  # it is still stopping
        stretches[-1].append((run.running_since, max(run.closed, run.running_since)))
    stretches = [[(max(start, since), end) for start, end in each if end >= since] for each in stretches]
    return stretches[-1] if run.finished else max(stretches, key=lambda each: (_length(each), len(each)))


def _length(spans: list[Span]) -> float:
    return round(sum(end - start for start, end in spans), 3)


def _arrival(job_id: str, run: _JobRun, current: Job | None, spans: list[Span] | None, at: float) -> Arrival:
    """The log doesn't say which jobs are services; the accepted state does, of the repo's that it still has."""
    is_service = current is not None and current.restart == "always"
    terms, duration = run.terms, None if spans is None else _length(spans)
    if spans and len(spans) > 1 and not is_service and _length(spans) > (terms.timeout or inf):
        terms = replace(terms, timeout=None)  # its retries are played as one attempt
    project, _, name = job_id.partition("/")
    launch = replace(current.launch.redacted(), command=_STAND_IN) if current else Launch(_STAND_IN)
    hashed = run_hash(launch, terms.request, terms.replicas, 1)
    job = Job(project, name, terms, launch, hashed, "always" if is_service else "never")
    return Arrival(replace(job, grace_period=run.grace_period, owner=run.owner), round(at, 3), duration)


def _distinct(job_ids: list[str]) -> list[str]:
    """A job's second run is `NAME.2`, or the next number that no other job has."""
    taken, runs, found = set(job_ids), Counter[str](), []
    for job_id in job_ids:
        project, _, name = job_id.partition("/")
        runs[job_id] += 1
        free = job_id
        while runs[job_id] > 1 and free in taken:
            runs[job_id] += free != job_id
            suffix = f".{runs[job_id]}"
            free = f"{project}/{name[: LONGEST_MATRIX_NAME - len(suffix)]}{suffix}"
        taken.add(free)
        found.append(free)
    return found
