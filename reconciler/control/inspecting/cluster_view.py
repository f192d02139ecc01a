"""The cluster at one moment, which is what every read is computed from.

It is built from the revision that was last applied, so it works even where the repo no longer loads. Before
the first `apply` it shows the repo with nothing started yet. Each part is loaded when a read first asks for
it: `events` never pays for the planner's index.
"""

import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from reconciler.backends.protocol import Backend
from reconciler.calendars import CALENDAR
from reconciler.control.backend_choice import Location, backend_for, empty_cluster, find_backend
from reconciler.control.inspecting.estimates import Estimates
from reconciler.control.inspecting.real_use import RealUse, ServedUse
from reconciler.control.inspecting.snapshots import read_snapshot
from reconciler.control.job_names import find_jobs
from reconciler.control.local_caller import local_caller
from reconciler.model.desired import AppliedRevision, Cluster, DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import LoggedEvent
from reconciler.model.jobs import Job, project_of
from reconciler.model.names import first_few
from reconciler.model.observed import Observed
from reconciler.model.people import Caller
from reconciler.model.plan import Blocked
from reconciler.model.records import Records
from reconciler.model.views import JobView
from reconciler.model.wanted_jobs import wanted_job, wanted_jobs
from reconciler.planning.jobs.lifecycle import record_endings
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import with_simulated_nodes
from reconciler.planning.step import advance, waits
from reconciler.planning.world import World
from reconciler.repo.suggest import did_you_mean
from reconciler.reports import views
from reconciler.reports.timeline import Timeline

if TYPE_CHECKING:
    from reconciler.control.inspecting.reads import Read

P = ParamSpec("P")
T = TypeVar("T")


def after_one_step(desired: DesiredState, observed: Observed) -> World:
    world = World(desired, observed, observed.at, CALENDAR)
    advance(world, StepOptions())
    return world


class ClusterView:
    """The desired and the observed state of one moment, from a back end or from a snapshot file."""

    def __init__(
        self,
        location: Location | None,
        snapshot: Path | None = None,
        backend: Backend | None = None,
        caller: Caller | None = None,
        estimates: Estimates | None = None,
        served_use: ServedUse | None = None,
    ) -> None:
        """A server gives no location: it has no repo to fall back on."""
        self.caller = caller or local_caller()
        self.estimates = estimates or Estimates()
        self.is_served = location is None
        self._location = location
        self._snapshot = snapshot
        self._backend = backend or (find_backend(location) if location and not snapshot else None)
        self.accepted: AppliedRevision | None = self._backend.accepted() if self._backend else None
        self.backend = self._backend if self.accepted else None  # before that it has no events and no logs
        self.real_use = RealUse(self.backend, served_use)

    def read(self, read: "Read[P, T]", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return read.compute(self, *args, **kwargs)

    @cached_property
    def desired(self) -> DesiredState:
        if self.accepted:
            return self.accepted.desired
        if self._location is None:
            return DesiredState(Cluster(self.observed.target.cluster), "")
        from reconciler.repo.load import load

        loaded = load(self._location.folder)
        try:
            return loaded.require()
        except ReconcilerError as error:
            if not self._snapshot and any(each.code == "no-cluster" for each in loaded.diagnostics):
                error.hint = "For a server's cluster, use `reconciler login URL`."
            raise

    def switch_to_repo(self) -> None:
        """Takes the desired state from the repo's files, if they load, to find a job that isn't applied yet."""
        from reconciler.repo.load import load

        if self._location:
            self.desired = load(self._location.folder).desired or self.desired

    @cached_property
    def observed(self) -> Observed:
        if self._snapshot:
            saved = read_snapshot(self._snapshot, self.desired.cluster.name)
            return with_simulated_nodes(saved, self.desired)
        if self.backend:
            return self.backend.observe()
        if self._location:
            return backend_for(self._location, self.desired).observe()
        assert self._backend
        if self._backend.target.backend == "local":  # its nodes come from the first revision
            return Observed(self._backend.target, time.time(), {}, Records())
        return self._backend.observe()

    def leave_out_removed_jobs(self) -> None:
        """For a read that doesn't look at them. A server's view has them in memory, and serves other reads too."""
        if self.backend and self._location:
            self.observed = self.backend.observe(needs_removed_jobs=False)

    @cached_property
    def world(self) -> World:
        """The planner's index of the present. A job whose exit has been reported counts as ended."""
        return self._world_of(self.observed)

    @cached_property
    def world_or_empty(self) -> World:
        """For reads that the repo can answer alone: with no nodes where this machine can't act as one."""
        try:
            return self.world
        except ReconcilerError:
            if self.accepted or self._snapshot or self.desired.machines:
                raise
            return self._world_of(empty_cluster(self.desired))

    def _world_of(self, observed: Observed) -> World:
        world = World(self.desired, observed, observed.at, CALENDAR)
        record_endings(world)
        return world

    @cached_property
    def next_world(self) -> World:
        """The index after the planner's next step, which shows why a job or a node still waits."""
        return after_one_step(self.desired, self.observed)

    def share_index(self) -> None:
        """Saves building a second index where the next step changes nothing."""
        if not self.next_world.events:
            self.world = self.next_world

    def blocked_nodes(self) -> list[Blocked]:
        return waits(self.next_world) if self.accepted or self._snapshot else []

    def job_views(self, job_ids: Iterable[str]) -> list[JobView]:
        """Estimates are worked out only if one of them is pending."""
        found = list(views.job_views(self.world, job_ids, self.next_world))
        return self.estimates.in_jobs(found, self.next_world, self.observed)

    def events_after(self, serial: int) -> list[LoggedEvent]:
        """Leaves out what has been logged since this view's moment."""
        if not self.backend:
            return []
        last = self.observed.records.counters.serial
        return [each for each in self.backend.events(after=serial) if each.serial <= last]

    def timeline_since(self, at: float) -> Timeline:
        """It is complete from `at` on, and its cost doesn't grow with older history."""
        timeline = Timeline()
        if self.backend:
            window, last = self.backend.events_since(at), self.observed.records.counters.serial
            timeline.feed(each for each in window.events if each.serial <= last)
            timeline.truncated = window.truncated  # `feed` takes a late first event for a lost beginning
        return timeline

    def require_look_inside(self, project: str) -> None:
        """Before a read shows the output of the project's jobs."""
        if self.caller.role not in ("read", "admin"):
            self.caller.require_member(self.desired, project)

    def jobs_named(self, name: str) -> list[str]:
        """The ids that match a full id, or a name without its project."""
        if "/" in name:  # as in every poll, so it must not walk the jobs
            records = self.observed.records
            tables = (self.desired.jobs, records.jobs, records.submissions)
            return [name] if any(name in each for each in tables) else []
        return sorted(each for each in self._job_ids() if each.partition("/")[2] == name)

    def find_jobs(self, name: str) -> list[Job]:
        """The job, or those of the matrix. Unlike `job_id`, it knows no removed job."""
        records = self.observed.records
        if job := wanted_job(self.desired, records, name):
            return [job]
        return find_jobs(wanted_jobs(self.desired, records), name, self.caller.projects(self.desired))

    def job_id(self, name: str, *, may_be_gone: bool = False) -> str:
        """`may_be_gone` accepts any full id, since a job's events and logs outlive it."""
        matching = self.jobs_named(name)
        if len(matching) > 1 and self.caller.role == "user":  # they mean their own
            own = self.caller.projects(self.desired)
            matching = [each for each in matching if project_of(each) in own] or matching
        if len(matching) > 1:
            raise ReconcilerError(f"several jobs are named {name!r}", f"Say which: {first_few(matching, 8)}.")
        if not matching and not (may_be_gone and "/" in name):
            if members := self._matrix_named(name):
                raise ReconcilerError(f"{name!r} is a matrix", f"Name one of its jobs: {first_few(members)}.")
            hint = did_you_mean(name, self._job_ids(), "`reconciler jobs` lists them.")
            raise ReconcilerError(f"there is no job {name!r}", hint)
        return matching[0] if matching else name

    def _matrix_named(self, name: str) -> list[str]:
        try:
            return [each.id for each in self.find_jobs(name)]
        except ReconcilerError:
            return []

    def _job_ids(self) -> set[str]:
        records = self.observed.records
        return self.desired.jobs.keys() | records.jobs.keys() | records.submissions.keys()
