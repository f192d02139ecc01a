"""Rough starts for the jobs that a playback didn't reach, as if GPUs could be divided freely.

Projects are served alike, each in the order of its own queue. So a job starts once the cluster has done the work that
is before it in its project, and as much of every other project's.
"""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from math import inf

from reconciler.model.jobs import Job
from reconciler.planning import queries
from reconciler.planning.world import World
from reconciler.reports.estimates.playback import RunTime


def _gpus(job: Job) -> int:
    return max(job.terms.request.gpus, 1) * job.terms.replicas


def rough_starts(world: World, run_time: RunTime, *, at_worst: bool = False) -> dict[str, float]:
    """`at_worst`: the longest job has to end first, and half of the GPUs are wasted on packing."""
    running = [world.jobs[each] for each in queries.placed_jobs(world) if each in world.jobs]
    ending = [(job, time) for job in running if job.restart != "always" and (time := run_time(job, 0)) < inf]
    if not (gpus := sum(_gpus(job) for job, _ in ending)) or (at_worst and len(ending) < len(running)):
        return {}
    work: defaultdict[str, float] = defaultdict(float)  # by project
    before, longest = {}, max(time for _, time in ending)
    for job in queries.queued_jobs(world):
        time = inf if job.restart == "always" else run_time(job, 0)
        before[job.id] = work[job.project]
        work[job.project] += _gpus(job) * time
        longest = max(longest, time)
    totals = sorted(work.values())
    sums = [0.0, *accumulate(totals)]

    def start(own: float) -> float:
        done = bisect_right(totals, own)
        seconds = (sums[done] + own * (len(totals) - done)) / gpus
        return world.now + (longest + 2 * seconds if at_worst else seconds)

    return {job_id: at for job_id, own in before.items() if own < inf and (at := start(own)) < inf}
