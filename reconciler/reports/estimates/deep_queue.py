"""Rough starts for the jobs that a playback didn't reach: GPUs are counted, and not placed.

A *line* is the jobs that may use the same nodes, under the same limits. Each line keeps the GPUs that it had when the
playback ended, and its projects go on sharing them in the same proportions, each in the order of its own queue.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from math import inf

from reconciler.model.jobs import Job
from reconciler.planning import queries
from reconciler.planning.world import World
from reconciler.reports.estimates.playback import RunTime


def _gpus(job: Job) -> int:
    return max(job.terms.request.gpus, 1) * job.terms.replicas


class _Line:
    def __init__(self) -> None:
        self._endings: list[tuple[float, int]] = []  # with the GPUs that come free
        self._shares = Counter[str]()  # by project
        self._work: defaultdict[str, float] = defaultdict(float)
        self._queue: list[tuple[float, str, int, float]] = []

    def add_running(self, job: Job, ends_at: float) -> None:
        self._endings.append((ends_at, _gpus(job)))
        self._shares[job.project] += _gpus(job)

    def add_queued(self, job: Job, run_time: float) -> None:
        """After all that run. Its turn follows from the work before it in its project."""
        self._work[job.project] += 1  # so that jobs which end at once keep their order
        turn = self._work[job.project] / max(self._shares[job.project], 1)
        self._queue.append((turn, job.id, _gpus(job), run_time))
        self._work[job.project] += _gpus(job) * run_time

    def play(self, now: float) -> tuple[dict[str, float], float]:
        """The starts, and when the last job ends."""
        endings, starts, free, size = self._endings, dict[str, float](), 0, self._shares.total()
        heapify(endings)
        for _, job_id, gpus, run_time in sorted(self._queue):
            if gpus > size:
                continue
            while free < gpus:
                ended_at, freed = heappop(endings)
                now, free = max(now, ended_at), free + freed
            if now == inf:
                return starts, inf
            starts[job_id], free = now, free - gpus
            heappush(endings, (now + run_time, gpus))
        return starts, max((at for at, _ in endings), default=now)


def _line_of(world: World, job: Job) -> Hashable:
    project = world.desired.projects.get(job.project)
    is_limited = not job.terms.preemptible or (
        project and (project.limit is not None or project.group_limits)
    )
    return (
        queries.usable_node_set(world, job.terms),
        job.terms.request.mode,
        job.project if is_limited else "",
        job.matrix if job.max_parallel else "",
    )


def rough_starts(world: World, run_time: RunTime, *, at_worst: bool = False) -> dict[str, float]:
    """`at_worst`: a job may be passed over until all the others of its line have ended."""
    lines: defaultdict[Hashable, _Line] = defaultdict(_Line)

    def remaining(job: Job, elapsed: float) -> float:
        return inf if job.restart == "always" else run_time(job, elapsed)

    for job_id in queries.placed_jobs(world):
        if job := world.jobs.get(job_id):
            attempt = world.records.jobs[job_id].attempt
            elapsed = max(world.now - attempt.started_at, 0) if attempt else 0
            lines[_line_of(world, job)].add_running(job, world.now + remaining(job, elapsed))
    for job in queries.queued_jobs(world):
        lines[_line_of(world, job)].add_queued(job, remaining(job, 0))
    found = {job_id: world.now for job_id in world.claims if not at_worst}
    for line in lines.values():
        starts, end = line.play(world.now)
        found |= dict.fromkeys([*starts] if end < inf else (), end) if at_worst else starts
    return found
