"""Keeps the planner's index (a `World`) from one step to the next, so that a step costs what has changed.

Only the everyday kinds of change are applied in place: replicas that start or end, results of health checks, and
revisions that change only jobs. After any other, the index is built afresh. A test checks that both ways
decide the same.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.model.desired import DesiredState
from reconciler.model.events import (
    CheckCleared,
    CheckFailed,
    ClosedByChecks,
    Event,
    JobEvent,
    NodeEvent,
    Reopened,
)
from reconciler.model.job_diff import changed_jobs
from reconciler.model.node_reports import NodeReport
from reconciler.model.observed import Observed
from reconciler.model.views import JobState
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World
from reconciler.reports.views import job_state

_LONGEST_KEPT = 120.0  # seconds; its heaps and caches only grow
_HEALTH_EVENTS = (CheckFailed, CheckCleared, ClosedByChecks, Reopened)


class WorldCache:
    """Holds the `World` of the last committed step, and counts the jobs in each active state."""

    def __init__(self) -> None:
        self._world: World | None = None
        self._options = StepOptions()
        self._built_at = 0.0
        self._in_state: dict[JobState, set[str]] = {"running": set(), "stopping": set(), "pending": set()}

    @property
    def kept(self) -> World | None:
        """To look at between two steps. None if the next step has to build one."""
        return self._world

    def check_out(self, desired: DesiredState, observed: Observed, options: StepOptions) -> World:
        """The world for the next step. It is reused only after `check_in`, so a failed step leaves nothing."""
        world, self._world = self._world, None
        if (
            world
            and options == self._options
            and world.now <= observed.at
            # The routine rebuild is put off while a new revision's jobs wait to start.
            and (observed.at < self._built_at + _LONGEST_KEPT or desired is not world.desired)
            and (changed := changed_jobs(world.desired, desired)) is not None
            and _update_nodes(world, observed)
        ):
            world.change_repo(desired, changed)
        else:
            del world  # or there would be two in memory
            self._options, self._built_at = options, observed.at
            world = World(desired, observed, observed.at, CALENDAR)
            changed = world.jobs.keys() | observed.records.jobs.keys()
            self._in_state = {state: set() for state in self._in_state}
        self._recount(world, changed)
        return world

    def check_in(self, world: World) -> None:
        """Call it once the step's events are committed."""
        self._recount(world, {event.job for event in world.events if isinstance(event, JobEvent)})
        # After any other event of a node, its goal may have changed.
        if not any(
            isinstance(each, NodeEvent) and not isinstance(each, _HEALTH_EVENTS) for each in world.events
        ):
            self._world = world

    def take_in(self, events: Sequence[Event], at: float, based_on: int) -> None:
        """Events that were committed between two steps, as by `run`. Without this, the world would be rebuilt."""
        world, self._world = self._world, None
        if world and world.records.counters.serial == based_on and world.now <= at:
            world.advance_to(at)
            world.events = []
            for event in events:
                world.emit(event)
            world.weighed_in = world.records.counters.epoch  # as in a new one
            self.check_in(world)

    def counts(self) -> tuple[int, int, int]:
        """Of the jobs that are running, stopping and pending."""
        running, stopping, pending = map(len, self._in_state.values())
        return running, stopping, pending

    def _recount(self, world: World, job_ids: set[str]) -> None:
        for members in self._in_state.values():
            members -= job_ids
        for job_id in job_ids:
            job, record = world.jobs.get(job_id), world.records.jobs.get(job_id)
            if (job or (record and record.attempt)) and (state := job_state(job, record)) in self._in_state:
                self._in_state[state].add(job_id)


def _update_nodes(world: World, observed: Observed) -> bool:
    """False if the change can't be applied in place. The world is then half updated, and must be dropped."""
    # An event that changes no record, such as the opening of a shell, may have been logged since.
    world.records.counters = replace(world.records.counters, serial=observed.records.counters.serial)
    if (
        (world.target, world.paused, world.prerequisites)
        != (observed.target, observed.paused, observed.prerequisites)
        or world.reports.keys() != observed.nodes.keys()
        or world.records != observed.records
    ):
        return False
    world.advance_to(observed.at)
    world.heard_at = observed.at
    # What these nodes wait for may depend on the time, or on jobs elsewhere.
    world.nodes_with_news.update(world.blocked, world.budgets.waiting)
    return all(
        _update_report(world, name, report)
        for name, report in observed.nodes.items()
        if report is not world.reports[name] and report != world.reports[name]
    )


def _update_report(world: World, name: str, report: NodeReport) -> bool:
    old = world.reports[name]
    if not report.ready or replace(report, replicas=old.replicas, checks=old.checks) != old:
        return False
    job_of = {
        attempt.serial: job_id
        for job_id in world.attempts_on.get(name, ())
        if (attempt := world.records.jobs[job_id].attempt)
    }
    before = {(each.serial, each.rank): each for each in old.replicas}
    for status in report.replicas:
        if before.pop((status.serial, status.rank), None) != status:
            if status.serial not in job_of:
                return False
            world.report_replica(job_of[status.serial], name, status)
    world.report(name, report)
    # A replica may leave a report only once its end has been recorded.
    return all(world.replica(name, *key) is None for key in before)
