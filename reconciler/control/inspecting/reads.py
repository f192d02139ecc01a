"""Answers the read commands from the state that was last applied, whatever has become of the repo since."""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from reconciler.backends.protocol import Backend
from reconciler.control.backend_choice import Place, backend_for, empty_cluster, find_backend
from reconciler.control.inspecting.logs import log_page
from reconciler.control.inspecting.snapshots import Snapshot, read_snapshot, snapshot_of
from reconciler.model import views as v
from reconciler.model.desired import Accepted, Attempted, Cluster, DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import LoggedEvent, NodeEvent
from reconciler.model.gpu_map import Overview
from reconciler.model.names import first_few
from reconciler.model.observed import Observed
from reconciler.model.plan import Blocked
from reconciler.model.records import Records
from reconciler.model.selector_syntax import parse_selector
from reconciler.model.selectors import selects
from reconciler.model.usage import Usage
from reconciler.planning.jobs.lifecycle import take_in_endings
from reconciler.planning.options import Options
from reconciler.planning.predict import with_machines
from reconciler.planning.step import advance, waits
from reconciler.planning.world import World
from reconciler.repo.suggest import closest, did_you_mean
from reconciler.reports import views
from reconciler.reports.event_text import narrate
from reconciler.reports.explain import explain_job, explain_node
from reconciler.reports.forecast import forecast, shares
from reconciler.reports.gpu_map import gpu_map
from reconciler.reports.plan_warnings import cautions_after, cautions_before
from reconciler.reports.timeline import Timeline
from reconciler.reports.usage import usage

_RECENT_EVENTS = 10


class Reading:
    """The cluster at one moment. Before the first `apply` it is the repo's, with nothing done yet."""

    def __init__(
        self, place: Place | None, snapshot: Path | None = None, backend: Backend | None = None
    ) -> None:
        """With no place there is no repo to fall back on, as in a server."""
        self._place = place
        self._snapshot = snapshot
        self.backend = backend or (find_backend(place) if place and not snapshot else None)
        self.accepted: Accepted | None = self.backend.accepted() if self.backend else None

    @cached_property
    def desired(self) -> DesiredState:
        return self.accepted.desired if self.accepted else self._repo()

    def _repo(self) -> DesiredState:
        from reconciler.repo.load import load

        if self._place is None:
            return DesiredState(Cluster(self.observed.target.cluster), "")
        return load(self._place.folder).require()

    @cached_property
    def observed(self) -> Observed:
        if self._snapshot:
            return with_machines(read_snapshot(self._snapshot, self.desired.cluster.name), self.desired)
        if self.backend and not self._place and not self.accepted and self.backend.target.backend == "local":
            return Observed(self.backend.target, time.time(), {}, Records())  # the repo will say which nodes
        if self.backend and (self.accepted or not self._place):
            return self.backend.observe()
        assert self._place
        return backend_for(self._place, self.desired).observe()

    @cached_property
    def world(self) -> World:
        return self._world(self.observed)

    @cached_property
    def _world_if_any(self) -> World:
        """For what the repo can answer alone, where this machine has no nodes to offer."""
        if self.accepted or self._snapshot or self.desired.machines:
            return self.world
        try:
            return self.world
        except ReconcilerError:
            return self._world(empty_cluster(self.desired))

    def _world(self, observed: Observed) -> World:
        world = World(self.desired, observed, observed.at)
        take_in_endings(world)
        return world

    @cached_property
    def _stepped(self) -> World:
        world = World(self.desired, self.observed, self.observed.at)
        advance(world, Options())
        return world

    def _waits(self) -> list[Blocked]:
        return waits(self._stepped) if self.accepted or self._snapshot else []

    def status(self) -> v.StatusView:
        world, accepted = self.world, self.accepted
        return v.StatusView(
            world.target,
            accepted.revision if accepted else None,
            accepted.at if accepted else None,
            tuple(views.pool_views(world)),
            tuple(shares(world)),
            views.count_states(world),
            tuple(self._waits()),
            (
                *([f"nothing starts yet: {world.paused}"] if world.paused else []),
                *cautions_before(world),
                *cautions_after(world),
            ),
            None,
            self._attempted(),
            None,
        )

    def _attempted(self) -> Attempted | None:
        """What `serve` last looked at, unless something has been applied since."""
        attempted = self.backend.attempted() if self.backend and self.accepted else None
        return attempted if attempted and self.accepted and attempted.at >= self.accepted.at else None

    def snapshot(self) -> Snapshot:
        return snapshot_of(self.observed)

    def job_events(self) -> list[LoggedEvent]:
        """Those that tell the history of jobs. A node's would hold its hooks."""
        log = self.backend.events() if self.backend and self.accepted else []
        return [each for each in log if not isinstance(each.event, NodeEvent)]

    def usage(self, seconds: float) -> Usage:
        """Of the last so many seconds."""
        timeline, now = Timeline(), self._world_if_any.now
        timeline.feed(self.log_after(0))
        return usage(timeline, now - seconds, now, self._world_if_any.events)

    def log_after(self, serial: int) -> list[LoggedEvent]:
        """Up to this reading's moment."""
        if not (self.backend and self.accepted):
            return []
        last = self.observed.records.counters.serial
        return [each for each in self.backend.events(after=serial) if each.serial <= last]

    def overview(self) -> Overview:
        if not self._stepped.events:  # at rest, one index serves as both
            self.world = self._stepped
        return Overview(self.status(), tuple(gpu_map(self.world)))

    def job_views(self, job_ids: Iterable[str]) -> Iterator[v.JobView]:
        return views.job_views(self.world, job_ids, self._stepped)

    def log_page(self, name: str, attempt: int | None, rank: int, offset: int) -> v.LogPage:
        job_id = self.job_id(name, known=False)
        if self.backend is None or self.accepted is None:
            raise ReconcilerError(
                f"{job_id} has not started: nothing has been applied", "Run `reconciler apply`."
            )
        page = log_page(self.backend, job_id, attempt, rank, offset)
        if not page.attempt:
            self.job_id(job_id)  # it may be a typing error
        return page

    def nodes(self, selector: str = "") -> list[v.NodeView]:
        wanted = parse_selector(selector, self.desired.label_types)
        found = (views.node_view(self.world, name) for name in self.world.reports)
        return [node for node in found if selects(wanted, node.labels)]

    def pools(self) -> list[v.PoolView]:
        return list(views.pool_views(self._world_if_any))

    def labels(self) -> list[v.LabelView]:
        return list(views.label_views(self._world_if_any))

    def jobs(self) -> list[v.JobView]:
        return list(self.job_views(views.listed_jobs(self.world)))

    def events(self, job: str = "", node: str = "", limit: int | None = None) -> list[v.EventView]:
        if not self.accepted or not self.backend:
            _ = self.desired  # a mistyped folder is an error, not an empty log
            return []
        told = list(narrate(self.backend.events(job and self.job_id(job, known=False), node)))
        return told[-limit:] if limit else told

    def job_id(self, name: str, *, known: bool = True) -> str:
        """A job's name alone will do where only one project has it."""
        ids = self.desired.jobs.keys() | self.observed.records.jobs.keys()
        matching = [name] if name in ids else sorted(each for each in ids if each.partition("/")[2] == name)
        if len(matching) > 1:
            raise ReconcilerError(f"several jobs are named {name!r}", f"Say which: {first_few(matching, 8)}.")
        if not matching and (known or "/" not in name):
            raise ReconcilerError(
                f"there is no job {name!r}", did_you_mean(name, ids, "`reconciler jobs` lists them.")
            )
        return matching[0] if matching else name

    def explain(self, name: str) -> v.JobExplanation | v.NodeExplanation:
        if name in self.observed.nodes:
            reason = next((each.reason for each in self._waits() if each.node == name), "")
            return explain_node(self.world, name, reason, tuple(self.events(node=name, limit=_RECENT_EVENTS)))
        ids = self.desired.jobs.keys() | self.observed.records.jobs.keys()
        if self.accepted and not any(name in (each, each.partition("/")[2]) for each in ids):
            self._look_at_repo()
        try:
            job_id = self.job_id(name)
        except ReconcilerError as error:
            if node := closest(name, self.observed.nodes):
                raise ReconcilerError(
                    f"there is no job or node {name!r}", f"Did you mean {node!r}?"
                ) from error
            raise
        events = tuple(self.events(job=job_id, limit=_RECENT_EVENTS))
        if self.observed.records.counters.content_hash == self.desired.content_hash:
            return explain_job(self.world, self._stepped, job_id, events, applied=True)
        observed = with_machines(self.observed, self.desired)
        world = forecast(self.desired, observed, observed.at).world
        if job_id not in views.listed_jobs(world):
            raise ReconcilerError(
                f"{job_id} is no longer in the repo", "`reconciler plan` shows what becomes of it."
            )
        return explain_job(world, world, job_id, events, applied=False)

    def _look_at_repo(self) -> None:
        """For a job that has been written but not applied."""
        from reconciler.repo.load import load

        if self._place:
            self.desired = load(self._place.folder).desired or self.desired
