"""Rough starts for the jobs that a playback left waiting for a time or a parent.

Each joins its project's queue at the back once it is ready. Those of one matrix, and those that may use the same nodes
otherwise, then take turns on all of those nodes' GPUs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from math import inf

from reconciler.model.jobs import Job
from reconciler.planning import queries
from reconciler.planning.world import World
from reconciler.reports.estimates.playback import RunTime, remaining_of


class _Room:
    def __init__(self, gpus: float) -> None:
        self._free = gpus
        self._endings: list[tuple[float, int]] = []

    def start(self, ready: float, gpus: int, run_time: float) -> float:
        while self._free < gpus and self._endings:
            ended_at, freed = heappop(self._endings)
            ready, self._free = max(ready, ended_at), self._free + freed
        self._free -= gpus
        heappush(self._endings, (ready + run_time, gpus))
        return ready


def _parents_first(waits_for: Mapping[str, list[str]]) -> Iterator[str]:
    """It leaves out a cycle, which jobs from the repo and from `run` might form together."""
    order = TopologicalSorter(waits_for)
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


def deferred_starts(world: World, run_time: RunTime, others: Mapping[str, float]) -> dict[str, float]:
    """`others` has the starts of the queued jobs."""
    records = world.records.jobs
    deferred = {
        job_id: job
        for job_id, job in world.jobs.items()
        if (record := records.get(job_id)) and (record.is_deferred or record.not_before) and not job.suspend
    }
    if not deferred:
        return {}
    emptied: defaultdict[str, float] = defaultdict(float)  # by project
    for job_id, at in others.items():
        emptied[world.jobs[job_id].project] = max(emptied[world.jobs[job_id].project], at)
    members: defaultdict[str, list[Job]] = defaultdict(list)  # of each parent
    for job in world.jobs.values():
        for name in filter(world.parents.names().__contains__, (job.id, job.matrix)):
            members[name].append(job)
    starts, ends, rooms = dict(others), dict[str, float](), dict[object, _Room]()

    def end_of(job: Job) -> float:
        if (record := records.get(job.id)) is None or record.is_over:
            return world.now
        if (attempt := record.attempt) and not attempt.stop:
            return world.now + remaining_of(job, run_time, max(world.now - attempt.started_at, 0))
        return starts.get(job.id, inf) + remaining_of(job, run_time, 0)

    def times_to_wait_for(job: Job) -> Iterator[float]:
        record = records[job.id]
        yield from (world.now, emptied[job.project], record.next_run or record.not_before or 0)
        for parent in (each for each in job.after if each.job not in record.parents_met):
            if parent.job not in ends:
                ends[parent.job] = max(map(end_of, members[parent.job]), default=inf)
            has_failed = parent.when == "succeeded" and world.parents.verdict(parent.job) == "ended"
            yield inf if has_failed else ends[parent.job]

    waits_for = {job_id: [each.job for each in job.after] for job_id, job in deferred.items()}
    waits_for |= {name: [job.id for job in jobs] for name, jobs in members.items() if name not in world.jobs}
    for job in filter(None, map(deferred.get, _parents_first(waits_for))):
        nodes, gpus = queries.usable_node_set(world, job.terms), job.terms.request.gpus * job.terms.replicas
        if nodes and (ready := max(times_to_wait_for(job))) < inf:
            if (room := rooms.get((nodes, job.matrix))) is None:
                names = queries.usable_nodes(world, job.terms)
                size = sum(len(world.reports[name].hardware.gpus) for name in names)
                room = rooms[nodes, job.matrix] = _Room(min(size, (job.max_parallel or inf) * (gpus or 1)))
            starts[job.id] = room.start(ready, gpus, remaining_of(job, run_time, 0))
    return {job_id: at for job_id in deferred if (at := starts.get(job_id, inf)) < inf}
