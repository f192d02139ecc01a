"""How long jobs run, going by the cluster's own finished jobs.

Like jobs are those of the same project with the same number of GPUs and the same first word in their name. Where there
are none, the name is let go, and then the size. A job that has run for a while is compared only with those that ran
for longer. The history is in the records, so a snapshot gives the same estimates as its cluster.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable
from heapq import nlargest
from itertools import chain
from math import inf

from reconciler.model.jobs import Job
from reconciler.model.records import Records

RECENT_RUNS = 500  # of each kind
_ENOUGH_TO_EXTRAPOLATE = 20  # runs of a project, before anything is said of a job that has outlasted them all
_first_word = re.compile("[A-Za-z]*").match


def _likenesses(job_id: str, gpus: int) -> tuple[Hashable, ...]:
    """The closest first."""
    project, _, name = job_id.partition("/")
    word = _first_word(name)
    return (project, gpus, word and word[0]), (project, gpus), project


class RunTimes:
    """The run times of the jobs that are listed or remembered. It is false where there are none."""

    def __init__(self, records: Records) -> None:
        removed = {each.record.serial: (each.job, each.record) for each in records.removed_jobs.values()}
        runs: defaultdict[Hashable, list[tuple[float, float]]] = defaultdict(list)
        for job_id, record in chain(records.jobs.items(), removed.values()):
            if record.ran_for is not None:
                gpus = sum(len(each.gpus) for each in record.last_placements)
                for key in _likenesses(job_id, gpus):
                    runs[key].append((record.ended_at or 0, record.ran_for))
        self._seconds = {
            key: sorted(each for _, each in nlargest(RECENT_RUNS, found)) for key, found in runs.items()
        }

    def __bool__(self) -> bool:
        return bool(self._seconds)

    def remaining(self, job: Job, elapsed: float, quantile: float) -> float:
        """How much longer it runs, if it is at this quantile of like jobs. Infinite where they don't say."""
        for key in _likenesses(job.id, job.terms.request.gpus * job.terms.replicas):
            seconds = self._seconds.get(key, [])
            shorter = bisect_right(seconds, elapsed) if elapsed else 0
            if shorter < len(seconds):
                return seconds[shorter + int(quantile * (len(seconds) - shorter))] - elapsed
        # Run times have a long tail: a job is then as likely as not to run for as long again.
        return elapsed * quantile / (1 - quantile) if len(seconds) >= _ENOUGH_TO_EXTRAPOLATE else inf
