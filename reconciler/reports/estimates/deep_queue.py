"""Rough starts for the jobs that a playback didn't reach: GPUs are counted, and not placed.

A *line* is the jobs that may use the same nodes, under the same limits. Each line keeps the GPUs that it had when the
playback ended, and gets some of those that no line wants back. Its projects go on sharing them in the same
proportions, each in the order of its own queue, and a job that fits passes one that doesn't.
"""

from collections import Counter, defaultdict
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from reconciler.model.jobs import Job
from reconciler.planning import queries
from reconciler.planning.world import World
from reconciler.reports.estimates.deferred_jobs import deferred_starts
from reconciler.reports.estimates.playback import RunTime, remaining_of


def _gpus(job: Job) -> int:
    return max(job.terms.request.gpus, 1) * job.terms.replicas


class _Kind(NamedTuple):
    """What the jobs of a line have in common."""

    nodes: int
    mode: str
    limited_by: str  # a matrix or a project

    def meets(self, nodes: int, mode: str) -> bool:
        return bool(self.nodes & nodes) and self.mode == mode


def _kind(world: World, job: Job) -> _Kind:
    project = world.desired.projects.get(job.project)
    has_limit = not job.terms.preemptible or (project and (project.limit is not None or project.group_limits))
    limited_by = job.matrix if job.max_parallel else job.project if has_limit else ""
    return _Kind(queries.usable_node_set(world, job.terms), job.terms.request.mode, limited_by)


class _Queued(NamedTuple):
    turn: float
    job: str
    gpus: int
    run_time: float


class _Line:
    def __init__(self) -> None:
        self.gpus = 0
        self.jobs: list[Job] = []  # that wait, in order within each project
        self._endings: list[tuple[float, int]] = []  # with the GPUs that come free
        self._shares = Counter[str]()  # by project

    def add_running(self, job: Job, ends_at: float) -> None:
        self._endings.append((ends_at, _gpus(job)))
        self._shares[job.project] += _gpus(job)
        self.gpus += _gpus(job)

    def _queues(self, run_time: RunTime) -> dict[int, list[_Queued]]:
        """By size, with the first at the end. A job's turn follows from the work before it in its project."""
        work, queues = defaultdict[str, float](float), defaultdict(list)
        for job in self.jobs:
            gpus, seconds = _gpus(job), run_time(job, 0)
            work[job.project] += 1  # so that jobs which end at once keep their order
            turn = work[job.project] / max(self._shares[job.project], 1)
            queues[gpus].append(_Queued(turn, job.id, gpus, seconds))
            work[job.project] += gpus * seconds
        return {gpus: sorted(queue, reverse=True) for gpus, queue in queues.items() if gpus <= self.gpus}

    def play(self, now: float, run_time: RunTime) -> tuple[dict[str, float], float]:
        """The starts, and when the last job ends."""
        endings, queues, starts, free = sorted(self._endings), self._queues(run_time), dict[str, float](), 0
        while queues:
            if first := min((queue[-1] for gpus, queue in queues.items() if gpus <= free), default=None):
                starts[first.job], free = now, free - first.gpus
                heappush(endings, (now + first.run_time, first.gpus))
                queues[first.gpus].pop()
                if not queues[first.gpus]:
                    del queues[first.gpus]
            elif (now := max(now, endings[0][0])) == inf:
                break
            while endings and endings[0][0] <= now:
                free += heappop(endings)[1]
        return starts, max([now, *(at for at, _ in endings)])


def _lines(world: World, run_time: RunTime) -> list[_Line]:
    lines: defaultdict[_Kind, _Line] = defaultdict(_Line)
    for job in queries.queued_jobs(world):
        lines[_kind(world, job)].jobs.append(job)
    unwanted = []
    for job in filter(None, map(world.jobs.get, queries.placed_jobs(world))):
        attempt = world.records.jobs[job.id].attempt
        ends_at = world.now + run_time(job, max(world.now - attempt.started_at, 0) if attempt else 0)
        if line := lines.get(_kind(world, job)):
            line.add_running(job, ends_at)
        else:
            unwanted.append((job, ends_at))
    largest = {kind: max(map(_gpus, line.jobs)) for kind, line in lines.items()}
    for job, ends_at in unwanted:
        nodes, mode = queries.node_set_of(world, job.id), job.terms.request.mode
        takers = [
            line
            for kind, line in lines.items()
            if kind.meets(nodes, mode) and (not kind.limited_by or line.gpus < largest[kind])
        ]
        if takers:
            min(takers, key=lambda line: line.gpus / len(line.jobs)).add_running(job, ends_at)
    for kind, line in lines.items():
        if line.gpus < largest[kind]:  # its large jobs have to get their GPUs from another line
            others = (each for other, each in lines.items() if other.meets(kind.nodes, kind.mode))
            if (other := max(others, key=lambda each: each.gpus, default=line)).gpus > line.gpus:
                other.jobs += [job for job in line.jobs if _gpus(job) > line.gpus]
    return list(lines.values())


def rough_starts(world: World, run_time: RunTime, *, at_worst: bool = False) -> dict[str, float]:
    """`at_worst`: a job is passed over until the rest of its line has ended, and one that is deferred has no bound."""

    def remaining(job: Job, elapsed: float) -> float:
        return remaining_of(job, run_time, elapsed)

    found: dict[str, float] = {}
    for line in _lines(world, remaining):
        starts, end = line.play(world.now, remaining)
        found |= dict.fromkeys([*starts] if end < inf else (), end) if at_worst else starts
    attempts = (each.attempt for each in world.records.jobs.values() if at_worst)
    grace = max((each.grace_period for each in attempts if each and each.stop), default=0)
    found |= dict.fromkeys(world.claims & world.jobs.keys(), world.now + grace)
    return found if at_worst else found | deferred_starts(world, run_time, found)
