"""Replays a workload through the real planner, with a clock that jumps to the next time that anything happens.

Nodes behave as in a forecast: hooks succeed, and a job that is told to stop exits at once. A job with `cron` has
runs until a set time, and at least one. It then loses its `cron`, and so stays finished.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from math import inf

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.calendar import Calendar
from reconciler.model.desired import DesiredState
from reconciler.model.names import counted, first_few, natural_key
from reconciler.model.node_reports import NodeReport
from reconciler.model.observed import Observed, Target
from reconciler.model.quantities import format_duration
from reconciler.model.records import Records
from reconciler.model.simulation import Simulation
from reconciler.model.workload import Arrival
from reconciler.planning import queries
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import end_attempt, predict
from reconciler.planning.step import advance, waits
from reconciler.planning.world import World
from reconciler.reports.forecast import pending, run_to_rest
from reconciler.reports.simulation_clock import ShiftedCalendar, on_the_clock, span_of
from reconciler.reports.simulation_results import JobResult, by_project, displaces

_BACK_OFF_ALLOWANCE = 600.0
_MOST_CRON_RUNS = 100_000
_PLAIN_STEP = StepOptions()
_MOST_IDLE_INSTANTS = 200  # a window opens for ever, even if a drain that is held up lets nothing happen


def simulate(
    desired: DesiredState,
    nodes: Mapping[str, NodeReport],
    arrivals: Sequence[Arrival],
    calendar: Calendar,
    *,
    start: float = 0.0,
    set_up_by: DesiredState | None = None,
    cron_until: float | None = None,
    queue: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Simulation:
    """The nodes start empty and set up, and the repo's own jobs are not played.

    `start` is the date of the clock's 0. With `set_up_by`, the nodes start as that revision left them, so a
    transition may wait for its window.

    Without `queue`, a job that can't start on arrival is dropped. `on_progress` is told how many arrivals and
    endings have been played, and how many there can be.
    """
    start = float(round(start))  # so that shifting a time loses nothing
    calendar = ShiftedCalendar(calendar, start)
    empty = _empty_nodes(desired, nodes)
    if set_up_by:
        empty = _set_up(set_up_by, empty, calendar, start).observed()
    world = _set_up(desired, empty, calendar, start)
    goes_by_date = bool(world.awaiting_window or desired.reservations) or any(
        each.job.cron for each in arrivals
    )
    run = _Playback(world, arrivals, queue, span_of(arrivals) if cron_until is None else cron_until)
    while run.play_next_instant():
        if on_progress:
            on_progress(*run.progress())
    return replace(run.result(), start=start if goes_by_date else None, time_zone=desired.cluster.time_zone)


def _empty_nodes(desired: DesiredState, nodes: Mapping[str, NodeReport]) -> Observed:
    """Of a node, only its hardware and own labels count: an outage at one moment says nothing of a month.

    Working folders that can move do so at once, as if they were shared.
    """
    folders_follow = any(report.working_folders != "stay" for report in nodes.values())
    policy_label = desired.cluster.schedule_label
    reports = {
        name: NodeReport(
            report.hardware,
            {key: text for key, text in report.labels.items() if key != policy_label},
            working_folders="shared" if folders_follow else "stay",
        )
        for name, report in nodes.items()
        if not report.retired
    }
    return Observed(Target(desired.cluster.name, "local", ""), 0.0, reports, Records())


def _set_up(desired: DesiredState, observed: Observed, calendar: Calendar, start: float) -> World:
    world = World(replace(on_the_clock(desired, start), jobs={}), observed, 0.0, calendar)
    run_to_rest(world, StepOptions())
    return world


class _Playback:
    """A simulation in progress."""

    def __init__(self, world: World, arrivals: Sequence[Arrival], queue: bool, cron_until: float) -> None:
        self._world = world
        self._queue = queue
        self._cron_until = cron_until
        self._folders_follow = any(each.working_folders == "shared" for each in world.reports.values())
        self._results = {each.job.id: JobResult(each) for each in arrivals}
        self._past_runs: defaultdict[str, list[JobResult]] = defaultdict(list)
        self._cron_runs = 0
        self._between_runs: set[str] = set()
        self._parents = {parent.job for each in arrivals for parent in each.job.after}
        self._untried: set[str] = set()  # without a queue: those that have yet to get their one chance
        self._idle_instants = 0
        self._arrivals = deque(sorted(arrivals, key=lambda each: each.at))
        self._endings: list[tuple[float, str]] = []
        self._to_end = {job_id for job_id, each in self._results.items() if _can_end(each.arrival)}
        self._most_progress = len(arrivals) + len(self._to_end)
        self._commits = 0
        self._last_news = 0.0
        self._last_headway = 0.0  # an arrival, a first start, or an ending that can't recur for ever
        self._is_stuck = False
        self._allocated = 0.0  # GPUs, once the latest arrival was planned

    def progress(self) -> tuple[int, int]:
        return self._most_progress - len(self._arrivals) - len(self._to_end), self._most_progress

    def play_next_instant(self) -> bool:
        world, arrivals, endings = self._world, self._arrivals, self._endings
        if self._is_stuck or not self._goes_on():
            return False
        now = min(arrivals[0].at if arrivals else inf, endings[0][0] if endings else inf, world.next_wake())
        if now == inf:
            return False
        world.advance_to(now)
        self._idle_instants += 1
        services = self._end_due_jobs()
        new = []
        while arrivals and arrivals[0].at <= now:
            new.append(arrivals.popleft().job)
        if new or services:
            self._commits += 1
            self._last_headway = now
            world.change_jobs(new, services, f"commit {self._commits}")
        if not self._queue:
            self._untried.update(job.id for job in new if not job.suspend)
        self._settle()
        while dropped := sorted(each for each in self._untried if not world.records.jobs[each].is_deferred):
            self._drop(dropped)
        if new:
            self._allocated = queries.gpus_allocated(world)
        return True

    def _goes_on(self) -> bool:
        world = self._world
        if self._arrivals or self._between_runs:
            return True
        placed = queries.placed_jobs(world)
        if self._idle_instants > _MOST_IDLE_INSTANTS:
            return any(_can_end(self._results[job_id].arrival) for job_id in placed)
        return bool(self._to_end or queries.queue_length(world) or (world.awaiting_window and placed))

    def _drop(self, job_ids: list[str]) -> None:
        """A job with `cron` loses only this run, so it is taken out and put back."""
        world, zone = self._world, self._world.desired.cluster.time_zone
        again = [
            job
            for job in map(world.jobs.__getitem__, job_ids)
            if job.cron and self._has_run_at(world.calendar.next_time(job.cron, zone, world.now))
        ]
        for job_id in job_ids:
            self._results[job_id].drop()
        self._to_end.difference_update(job_ids)
        self._untried.difference_update(job_ids)
        world.change_jobs((), job_ids, world.content_hash)
        self._settle()
        if again:
            world.change_jobs(again, (), world.content_hash)
            self._settle()

    def _end_due_jobs(self) -> list[str]:
        """Returns the services among them, which only their removal from the repo ends."""
        world, services = self._world, []
        while self._endings and self._endings[0][0] <= world.now:
            at, job_id = heappop(self._endings)
            result = self._results[job_id]
            if result.due != at:  # that attempt was cut short
                continue
            result.due = None
            if is_running := world.records.jobs[job_id].attempt is not None:
                end_attempt(world, job_id, interrupted=False)
            job = result.arrival.job
            if result.is_service and is_running and self._parents & {job_id, job.matrix}:
                # It ends like any other job, so that its children see that.
                world.change_jobs([replace(job, restart="never")], (), world.content_hash)
            elif result.is_service:
                result.finish("succeeded", world.now)
                self._to_end.discard(job_id)
                services.append(job_id)
        return services

    def _settle(self) -> None:
        while events := advance(self._world, self._options())[0]:
            self._idle_instants = 0
            for event in events:
                if isinstance(event, e.JobEvent):
                    self._last_news = self._world.now
                    self._follow(event)
            predict(self._world, events)

    def _options(self) -> StepOptions:
        return StepOptions(no_hold_for=frozenset(self._untried)) if self._untried else _PLAIN_STEP

    def _follow(self, event: e.JobEvent) -> None:
        if type(event) is e.Started:
            self._started(self._results[event.job], event)
        elif type(event) is e.StopOrdered:
            self._stopped(self._results[event.job], event)
        elif type(event) is e.Ended:
            self._ended(self._results[event.job], event)
        elif type(event) is e.ParentsChecked:
            self._results[event.job].check_parents(self._world.now, are_unmet=bool(event.unmet))
        elif type(event) is e.Scheduled and event.next_run is not None:
            self._scheduled(self._results[event.job], event.next_run)
        elif type(event) is e.RunDue:
            self._run_due(self._results[event.job])

    def _has_run_at(self, at: float) -> bool:
        return at <= self._cron_until and self._cron_runs < _MOST_CRON_RUNS

    def _scheduled(self, result: JobResult, next_run: float) -> None:
        job = result.arrival.job
        if result.run and not self._has_run_at(next_run):
            self._world.change_jobs([replace(job, cron="")], (), self._world.content_hash)
            return
        self._between_runs.add(job.id)
        if not self._queue:
            self._untried.add(job.id)

    def _run_due(self, result: JobResult) -> None:
        job_id = result.arrival.job.id
        if result.run:
            self._past_runs[job_id].append(result)
        self._results[job_id] = result.next_run(self._world.now)
        self._between_runs.discard(job_id)
        self._cron_runs += 1
        if _can_end(result.arrival):
            self._to_end.add(job_id)

    def _started(self, result: JobResult, event: e.Started) -> None:
        now = self._world.now
        if result.start is None:
            self._last_headway = now
        self._untried.discard(event.job)
        result.begin_attempt(event, now, self._folders_follow)
        if (duration := result.remaining) is not None and result.due is None:
            result.due = now + duration
            heappush(self._endings, (result.due, event.job))

    def _stopped(self, result: JobResult, event: e.StopOrdered) -> None:
        now = self._world.now
        if displaces(event) or not result.is_service:
            result.stop(event, now)
        if event.reason != "timeout" or not result.is_service:
            result.due = None
        elif not (self._arrivals or self._between_runs) and self._has_stalled():
            self._is_stuck = True

    def _ended(self, result: JobResult, event: e.Ended) -> None:
        now = self._world.now
        result.end_attempt(now)
        if event.how != "stopped" and not result.is_service:
            self._last_headway = now
        if event.then == "finish":
            result.finish("succeeded" if event.how == "succeeded" else "failed", now)
            self._to_end.discard(event.job)

    def _has_stalled(self) -> bool:
        """Only a service with a timeout makes news for ever. Has every other clock had ample time to run out?"""
        world = self._world
        idle = (world.now - self._last_headway - _BACK_OFF_ALLOWANCE) / 2
        idle -= max(project.min_runtime for project in world.desired.projects.values())
        idle -= world.desired.cluster.fair_share.patience
        live = (self._results[job_id].arrival for job_id in (*self._to_end, *queries.placed_jobs(world)))
        return idle > 0 and all(idle > (each.duration or 0) + (each.job.terms.timeout or 0) for each in live)

    def result(self) -> Simulation:
        world, end = self._world, self._last_news
        reasons = {each.job: each.reason for each in pending(world)}
        runs = [
            run for job_id, last in self._results.items() for run in (*self._past_runs.get(job_id, ()), last)
        ]
        jobs = tuple(run.played(end, reasons.get(run.arrival.job.id, "")) for run in runs)
        gpus = round(sum(queries.gpus_in_service(world).values()), 6)
        allocation = self._allocated / gpus if gpus else 0.0
        gpu_seconds = sum(run.gpu_seconds(end) for run in runs)
        mean = gpu_seconds / (gpus * end) if gpus and end else allocation
        return Simulation(
            jobs, by_project(jobs), round(allocation, 6), round(mean, 6), gpus, end, tuple(self._warnings())
        )

    def _warnings(self) -> Iterable[str]:
        world = self._world
        for blocked in waits(world):
            record = world.records.nodes.get(blocked.node)
            if blocked.node not in world.awaiting_window:
                how = "was still in transition" if record and record.pool else "took no jobs"
                yield f"{blocked.node} {how}: {blocked.reason}"
        if later := sorted(world.awaiting_window, key=natural_key):
            yield f"the transition of {first_few(later)} still waited for its window when the run ended"
        if self._cron_runs >= _MOST_CRON_RUNS:
            yield f"jobs with cron got no more runs once they had had {_MOST_CRON_RUNS:,}"
        if outside := [name for name, goal in world.goals.items() if not (goal.pool or goal.problem)]:
            yield f"{counted(len(outside), 'node')} in no pool took no jobs: {first_few(outside)}"
        if self._is_stuck:
            since = format_duration(round(self._last_headway))
            yield f"the run was cut off: after {since}, services only timed out and restarted, and no job ended"


def _can_end(arrival: Arrival) -> bool:
    job = arrival.job
    times_out = job.terms.timeout is not None and job.restart != "always"
    return not job.suspend and (arrival.duration is not None or times_out)
