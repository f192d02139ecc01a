"""Gathers what `simulate` and `history` work on: the repo, its nodes, a workload and the event log."""

import time
from collections.abc import Callable
from math import inf
from pathlib import Path

from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.control.backend_choice import empty_cluster
from reconciler.control.inspecting import reads
from reconciler.control.inspecting.snapshots import read_snapshot
from reconciler.control.service import Reader
from reconciler.model.errors import ReconcilerError
from reconciler.model.simulation import RecordedWorkload, Simulation
from reconciler.repo.load import load
from reconciler.repo.workload import load_workload
from reconciler.reports.history import history
from reconciler.reports.simulation import simulate


def play_workload(
    folder: Path,
    workload: Path,
    snapshot: Path | None = None,
    *,
    queue: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Simulation:
    """Plays it on the repo's simulated nodes or a snapshot's. It reads no live state, and runs nothing."""
    desired = load(folder).require()
    observed = read_snapshot(snapshot, desired.cluster.name) if snapshot else empty_cluster(desired)
    if all(report.retired for report in observed.nodes.values()):
        raise ReconcilerError(
            f"{snapshot} has no nodes"
            if snapshot
            else "the repo has no SimulatedNode to play the workload on",
            "Declare a SimulatedNode, or give a real cluster's `reconciler snapshot` as --observed FILE.",
        )
    if observed.target.backend == "kubernetes":  # where no working folder outlives its job
        desired = replace(desired, cluster=replace(desired.cluster, backend="kubernetes"))
    return simulate(
        desired,
        observed.nodes,
        load_workload(workload, desired),
        CALENDAR,
        queue=queue,
        on_progress=on_progress,
    )


def read_history(reader: Reader, seconds: float | None = None) -> RecordedWorkload:
    """Of the last so many seconds, or of all time."""
    since = -inf if seconds is None else time.time() - seconds
    return history(reader.read(reads.job_events), reader.desired, since)
