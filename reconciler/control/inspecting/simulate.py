"""Gathers what `simulate` works on: the repo, its base, their nodes and a workload. It reads no live state."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.calendars import CALENDAR, timestamp
from reconciler.control.authoring.validate import load_change
from reconciler.control.backend_choice import empty_cluster
from reconciler.control.inspecting.snapshots import read_snapshot
from reconciler.model.desired import DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import counted, first_few
from reconciler.model.simulation import Comparison, Simulation
from reconciler.model.wanted_jobs import capped
from reconciler.model.workload import Arrival
from reconciler.repo.load import invalid, load
from reconciler.repo.workload import load_workload
from reconciler.reports.simulation import simulate
from reconciler.reports.simulation_clock import span_of

OnProgress = Callable[[int, int], None]


class Scenario(NamedTuple):
    """What is played, whatever the revision."""

    workload: Path
    snapshot: Path | None = None  # None: on the repo's simulated nodes
    start: datetime | None = None  # None: when the workload really began, or else now
    cron_until: float | None = None
    queue: bool = True


def play_workload(folder: Path, scenario: Scenario, on_progress: OnProgress | None = None) -> Simulation:
    desired = load(folder).require()
    return _Replay(scenario, desired).under(desired, None, on_progress)


def compare_with_base(
    folder: Path, base: str, scenario: Scenario, on_progress: OnProgress | None = None
) -> Comparison:
    change = load_change(folder, None, base, merged=True)
    if any(each.severity == "error" for each in change.diagnostics):
        raise invalid("the cluster repo", change.diagnostics)
    if change.base is None:
        raise ReconcilerError(change.notes[-1], "Name another commit, or leave out --base.")
    old, new = change.base, change.loaded.require()
    replay = _Replay(scenario, _either(old, new))
    before = replay.under(old, None, _half(on_progress, 0))
    after = replay.under(new, old, _half(on_progress, 1))
    warnings = [
        *_left_out(replay.arrivals, old, "the base"),
        *_left_out(replay.arrivals, new, "the change"),
    ]
    return Comparison(change.base_commit, before, after, tuple(warnings))


class _Replay:
    """A scenario whose workload has been read, and whose dates are fixed."""

    def __init__(self, scenario: Scenario, desired: DesiredState) -> None:
        self._scenario = scenario
        self._observed = scenario.snapshot and read_snapshot(scenario.snapshot, desired.cluster.name)
        self.arrivals = load_workload(scenario.workload, desired)
        origins = (each.origin for each in self.arrivals if each.origin is not None)
        zone = desired.cluster.time_zone
        self._start = timestamp(scenario.start, zone) if scenario.start else min(origins, default=time.time())
        self._cron_until = span_of(self.arrivals) if scenario.cron_until is None else scenario.cron_until

    def under(
        self, desired: DesiredState, set_up_by: DesiredState | None, on_progress: OnProgress | None
    ) -> Simulation:
        observed, snapshot = self._observed or empty_cluster(desired), self._scenario.snapshot
        if all(report.retired for report in observed.nodes.values()):
            raise ReconcilerError(
                f"{snapshot} has no nodes"
                if snapshot
                else "the repo has no SimulatedNode to play the workload on",
                "Declare a SimulatedNode, or give a real cluster's `reconciler snapshot` as --observed FILE.",
            )
        if observed.target.backend == "kubernetes":  # where no working folder outlives its job
            desired = replace(desired, cluster=replace(desired.cluster, backend="kubernetes"))
        arrivals = [
            replace(each, job=capped(desired, each.job))
            for each in self.arrivals
            if each.job.project in desired.projects
        ]
        return simulate(
            desired,
            observed.nodes,
            arrivals,
            CALENDAR,
            start=self._start,
            set_up_by=set_up_by,
            cron_until=self._cron_until,
            queue=self._scenario.queue,
            on_progress=on_progress,
        )


def _either(old: DesiredState, new: DesiredState) -> DesiredState:
    """To check a workload against: it has the projects and labels of both, and caps no priority."""
    projects = {
        name: replace(each, max_priority=None) for name, each in (old.projects | new.projects).items()
    }
    return replace(new, projects=projects, label_types=old.label_types | new.label_types)


def _left_out(arrivals: Sequence[Arrival], desired: DesiredState, side: str) -> list[str]:
    missing = Counter(each.job.project for each in arrivals if each.job.project not in desired.projects)
    jobs = counted(missing.total(), "job")
    return [f"{side} has no project {first_few(sorted(missing))}, so it plays {jobs} fewer"] * bool(missing)


def _half(on_progress: OnProgress | None, which: int) -> OnProgress | None:
    return on_progress and (lambda done, total: on_progress(which * total + done, 2 * total))
