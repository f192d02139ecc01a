"""Replays a workload through the real planner, with a clock that jumps to the next time that anything happens.

Nodes behave as in a forecast: hooks succeed, and a job that is told to stop exits at once.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from math import inf

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.calendar import Calendar
from reconciler.model.desired import DesiredState
from reconciler.model.names import counted, first_few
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
from reconciler.reports.simulation_results import JobResult, by_project

_BACK_OFF_ALLOWANCE = 600.0


def simulate(
    desired: DesiredState,
    nodes: Mapping[str, NodeReport],
    arrivals: Sequence[Arrival],
    calendar: Calendar,
    *,
    queue: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Simulation:
    """The nodes start empty and set up, and the repo's own jobs are not played.

    Without `queue`, a job that can't start on arrival is dropped. `on_progress` is told how many arrivals and
    endings have been played, and how many there can be.
    """
    run = _Playback(_empty_cluster(desired, nodes, calendar), arrivals, queue)
    while run.play_next_instant():
        if on_progress:
            on_progress(*run.progress())
    return run.result()


def _empty_cluster(desired: DesiredState, nodes: Mapping[str, NodeReport], calendar: Calendar) -> World:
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
    observed = Observed(Target(desired.cluster.name, "local", ""), 0.0, reports, Records())
    world = World(replace(desired, jobs={}), observed, 0.0, calendar)
    run_to_rest(world, StepOptions())
    return world


class _Playback:
    """A simulation in progress."""

    def __init__(self, world: World, arrivals: Sequence[Arrival], queue: bool) -> None:
        self._world = world
        self._queue = queue
        self._folders_follow = any(each.working_folders == "shared" for each in world.reports.values())
        self._results = {each.job.id: JobResult(each) for each in arrivals}
        self._arrivals = deque(sorted(arrivals, key=lambda each: each.at))
        self._endings: list[tuple[float, str]] = []
        self._to_end = {each.job.id for each in arrivals if _can_end(each)}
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
        if self._is_stuck or not (arrivals or self._to_end or queries.queue_length(world)):
            return False
        now = min(arrivals[0].at if arrivals else inf, endings[0][0] if endings else inf, world.next_wake())
        if now == inf:
            return False
        world.advance_to(now)
        services = self._end_due_jobs()
        new = []
        while arrivals and arrivals[0].at <= now:
            new.append(arrivals.popleft().job)
        if new or services:
            self._commits += 1
            self._last_headway = now
            world.change_jobs(new, services, f"commit {self._commits}")
        unqueued = [] if self._queue else [job.id for job in new if not job.suspend]
        self._settle(StepOptions(no_hold_for=frozenset(unqueued)))
        if dropped := [job_id for job_id in unqueued if self._results[job_id].start is None]:
            for job_id in dropped:
                self._results[job_id].drop()
            self._to_end.difference_update(dropped)
            world.change_jobs((), dropped, world.content_hash)
            self._settle(StepOptions())
        if new:
            self._allocated = queries.gpus_allocated(world)
        return True

    def _end_due_jobs(self) -> list[str]:
        """Returns the services among them, which only their removal from the repo ends."""
        world, services = self._world, []
        while self._endings and self._endings[0][0] <= world.now:
            at, job_id = heappop(self._endings)
            result = self._results[job_id]
            if result.due != at:  # that attempt was cut short
                continue
            result.due = None
            if world.records.jobs[job_id].attempt:
                end_attempt(world, job_id, interrupted=False)
            if result.is_service:
                result.finish("succeeded", world.now)
                self._to_end.discard(job_id)
                services.append(job_id)
        return services

    def _settle(self, options: StepOptions) -> None:
        while events := advance(self._world, options)[0]:
            self._last_news = self._world.now
            for event in events:
                if isinstance(event, e.Started):
                    self._started(self._results[event.job], event)
                elif isinstance(event, e.StopOrdered):
                    self._stopped(self._results[event.job], event)
                elif isinstance(event, e.Ended):
                    self._ended(self._results[event.job], event)
            predict(self._world, events)

    def _started(self, result: JobResult, event: e.Started) -> None:
        now = self._world.now
        if result.start is None:
            self._last_headway = now
        result.begin_attempt(event, now, self._folders_follow)
        if (duration := result.remaining) is not None and result.due is None:
            result.due = now + duration
            heappush(self._endings, (result.due, event.job))

    def _stopped(self, result: JobResult, event: e.StopOrdered) -> None:
        now = self._world.now
        if event.claimant or not result.is_service:
            result.stop(event, now)
        if event.reason != "timeout" or not result.is_service:
            result.due = None
        elif not self._arrivals and self._has_stalled():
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
        jobs = tuple(result.played(end, reasons.get(job_id, "")) for job_id, result in self._results.items())
        gpus = round(sum(queries.gpus_in_service(world).values()), 6)
        allocation = self._allocated / gpus if gpus else 0.0
        gpu_seconds = sum(result.gpu_seconds(end) for result in self._results.values())
        mean = gpu_seconds / (gpus * end) if gpus and end else allocation
        return Simulation(
            jobs, by_project(jobs), round(allocation, 6), round(mean, 6), gpus, end, tuple(self._warnings())
        )

    def _warnings(self) -> Iterable[str]:
        world = self._world
        for blocked in waits(world):
            yield f"{blocked.node} took no jobs: {blocked.reason}"
        if outside := [name for name, goal in world.goals.items() if not (goal.pool or goal.problem)]:
            yield f"{counted(len(outside), 'node')} in no pool took no jobs: {first_few(outside)}"
        if self._is_stuck:
            since = format_duration(round(self._last_headway))
            yield f"the run was cut off: after {since}, services only timed out and restarted, and no job ended"


def _can_end(arrival: Arrival) -> bool:
    job = arrival.job
    times_out = job.terms.timeout is not None and job.restart != "always"
    return not job.suspend and (arrival.duration is not None or times_out)
