"""Keeps the planner's index from one step to the next, so that a step costs what has changed.

Only everyday news is taken in: replicas that start or end, and commits that change only jobs. After anything
else the index is built afresh. A test holds the two ways equal.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from reconciler.model.desired import DesiredState
from reconciler.model.difference import changed_jobs
from reconciler.model.events import JobEvent, NodeEvent
from reconciler.model.observed import Observed
from reconciler.model.reports import NodeReport
from reconciler.model.views import JobState
from reconciler.planning.options import Options
from reconciler.planning.world import World
from reconciler.reports.views import job_state

_LONGEST_KEPT = 120.0  # seconds; its heaps and caches only grow


class WorldCache:
    def __init__(self) -> None:
        self._world: World | None = None
        self._options = Options()
        self._built_at = 0.0
        self._in_state: dict[JobState, set[str]] = {"running": set(), "stopping": set(), "pending": set()}

    def take(self, desired: DesiredState, observed: Observed, options: Options) -> World:
        """The world to step in. It is kept only if it is given back, so a step that fails leaves nothing."""
        world, self._world = self._world, None
        if (
            world
            and options == self._options
            and world.now <= observed.at
            and (
                observed.at < self._built_at + _LONGEST_KEPT or desired is not world.desired
            )  # a commit first
            and (changed := changed_jobs(world.desired, desired)) is not None
            and _take_in_nodes(world, observed)
        ):
            _take_in_jobs(world, desired, changed)
        else:
            del world  # or there would be two in memory
            self._options, self._built_at = options, observed.at
            world = World(desired, observed, observed.at)
            changed = desired.jobs.keys() | observed.records.jobs.keys()
            self._in_state = {state: set() for state in self._in_state}
        self._sort(world, changed)
        return world

    def give_back(self, world: World) -> None:
        """Once its step is committed."""
        self._sort(world, {event.job for event in world.events if isinstance(event, JobEvent)})
        if not any(isinstance(event, NodeEvent) for event in world.events):  # a node's goal may have moved
            self._world = world

    def counts(self) -> tuple[int, int, int]:
        """Of the jobs that are running, stopping and pending."""
        running, stopping, pending = map(len, self._in_state.values())
        return running, stopping, pending

    def _sort(self, world: World, job_ids: set[str]) -> None:
        for members in self._in_state.values():
            members -= job_ids
        for job_id in job_ids:
            job, record = world.jobs.get(job_id), world.records.jobs.get(job_id)
            if (job or (record and record.attempt)) and (state := job_state(job, record)) in self._in_state:
                self._in_state[state].add(job_id)


def _take_in_jobs(world: World, desired: DesiredState, changed: Iterable[str]) -> None:
    world.desired, changed = desired, sorted(changed)
    written = [desired.jobs[job_id] for job_id in changed if job_id in desired.jobs]
    world.change_jobs(written, [each for each in changed if each not in desired.jobs], desired.content_hash)
    for job_id in changed:
        if booking := world.state.bookings.get(job_id):  # it holds the job as it was
            world.nodes_with_news.update(node.name for node in booking.nodes())
            world.state.release(booking)
        world.sync.update(job_id)


def _take_in_nodes(world: World, observed: Observed) -> bool:
    """False where that can't be done, and the world is then spoilt."""
    if (
        (world.target, world.paused, world.prerequisites)
        != (observed.target, observed.paused, observed.prerequisites)
        or world.reports.keys() != observed.nodes.keys()
        or world.records != observed.records
    ):
        return False
    world.advance_to(observed.at)
    # What these wait for may depend on the time, or on jobs elsewhere.
    world.nodes_with_news.update(world.blocked, world.budgets.waiting)
    return all(
        _take_in_report(world, name, report)
        for name, report in observed.nodes.items()
        if report is not world.reports[name] and report != world.reports[name]
    )


def _take_in_report(world: World, name: str, report: NodeReport) -> bool:
    old = world.reports[name]
    if not report.ready or replace(report, replicas=old.replicas) != old:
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
    # All that may leave a report is a replica whose end has been recorded.
    return all(world.replica(name, *key) is None for key in before)
