"""Keeps the planner's index from one step to the next, so that a step costs what has changed.

Only everyday news is taken in: replicas that start or end, and commits that add jobs or remove idle ones. After
anything else the index is built afresh. A test holds the two ways equal.
"""

from msgspec.structs import replace

from reconciler.model.desired import DesiredState
from reconciler.model.difference import changed_jobs
from reconciler.model.events import NodeEvent
from reconciler.model.observed import Observed
from reconciler.model.reports import NodeReport
from reconciler.planning.options import Options
from reconciler.planning.world import World

_LONGEST_KEPT = 120.0  # seconds; its heaps and caches only grow


class Keeper:
    def __init__(self) -> None:
        self._world: World | None = None
        self._options = Options()
        self._built_at = 0.0

    def take(self, desired: DesiredState, observed: Observed, options: Options) -> World:
        """The world to step in. It is kept only if it is given back, so a step that fails leaves nothing."""
        world, self._world = self._world, None
        if (
            world
            and options == self._options
            and world.now <= observed.at < self._built_at + _LONGEST_KEPT
            and _catch_up(world, desired, observed)
        ):
            return world
        self._options, self._built_at = options, observed.at
        return World(desired, observed, observed.at)

    def give_back(self, world: World) -> None:
        """Once its step is committed."""
        if not any(isinstance(event, NodeEvent) for event in world.events):  # a node's goal may have moved
            self._world = world


def _catch_up(world: World, desired: DesiredState, observed: Observed) -> bool:
    """False where that can't be done, and the world is then spoilt."""
    if (
        (world.target, world.paused) != (observed.target, observed.paused)
        or world.reports.keys() != observed.nodes.keys()
        or world.records != observed.records
        or not _take_in_repo(world, desired)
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


def _take_in_repo(world: World, desired: DesiredState) -> bool:
    changed = changed_jobs(world.desired, desired)
    if changed is None:
        return False
    added, removed = [], []
    for job_id in sorted(changed):
        job, record = desired.jobs.get(job_id), world.records.jobs.get(job_id)
        if job and record is None:
            added.append(job)
        elif job is None and not (record and (record.attempt or record.claim or record.hold)):
            removed.append(job_id)
        else:
            return False
    world.desired = desired
    world.change_jobs(added, removed, desired.content_hash)
    return True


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
