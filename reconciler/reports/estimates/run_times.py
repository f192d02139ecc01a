"""How long jobs run, going by the cluster's own jobs.

Like jobs are those of the same project with the same number of GPUs and the same first word in their name. Where there
are none, the name is let go, and then the size. A job that has run for a while is compared only with those that ran
for longer. Short jobs finish first, so those that still run count too, as lasting at least so long (Kaplan and Meier's
estimate). The history is in the records, so a snapshot gives the same estimates as its cluster.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from heapq import nlargest
from itertools import chain
from math import inf
from typing import NamedTuple

from reconciler.model.jobs import Job, project_of
from reconciler.model.records import JobRecord, Placement, Records

RECENT_RUNS = 2000  # of each project, by when they started
_ENOUGH_TO_EXTRAPOLATE = 20  # runs of a project, before anything is said of a job that has outlasted them all
_first_word = re.compile("[A-Za-z]*").match


class _Run(NamedTuple):
    seconds: float
    is_going_on: bool


class _Lengths:
    """The run times of some jobs, each with the part of all jobs that have ended by then."""

    def __init__(self, runs: list[_Run]) -> None:
        self.seconds: list[float] = []
        self._ended, self._longest = [0.0], max(runs).seconds
        for at, run in enumerate(sorted(runs)):
            if not run.is_going_on:
                self.seconds.append(run.seconds)
                self._ended.append(self._ended[-1] + (1 - self._ended[-1]) / (len(runs) - at))

    def remaining(self, elapsed: float, quantile: float) -> float | None:
        """None if no job that ran for longer has ended."""
        shorter = bisect_right(self.seconds, elapsed) if elapsed else 0
        if shorter == len(self.seconds):
            return None
        before = self._ended[shorter]
        reached = bisect_left(self._ended, part := before + quantile * (1 - before), shorter + 1) - 1
        if reached < len(self.seconds):
            return self.seconds[reached] - elapsed
        return _outlasting(self._longest, (part - self._ended[-1]) / (1 - self._ended[-1])) - elapsed


def _outlasting(seconds: float, quantile: float) -> float:
    """Run times have a long tail: beyond all that is known, a job is as likely as not to run for as long again."""
    return seconds / (1 - quantile)


def _likenesses(job_id: str, gpus: int) -> tuple[Hashable, ...]:
    """Within its project, the closest first."""
    word = _first_word(job_id.partition("/")[2])
    return (gpus, word and word[0]), gpus, None


def _gpus(placements: Iterable[Placement]) -> int:
    return sum(len(each.gpus) for each in placements)


class RunTimes:
    """The run times of the jobs that are listed or remembered. It is false where none has finished."""

    def __init__(self, records: Records, now: float) -> None:
        removed = {each.record.serial: (each.job, each.record) for each in records.removed_jobs.values()}
        self._now = now
        self._records: defaultdict[str, list[tuple[str, JobRecord]]] = defaultdict(list)  # by project
        self._lengths: dict[str, dict[Hashable, _Lengths]] = {}
        self._has_finished = False
        for job_id, record in chain(records.jobs.items(), removed.values()):
            if record.ran_for is not None or record.attempt:
                self._records[project_of(job_id)].append((job_id, record))
                self._has_finished |= record.ran_for is not None

    def __bool__(self) -> bool:
        return self._has_finished

    def remaining(self, job: Job, elapsed: float, quantile: float) -> float:
        """How much longer it runs, if it is at this quantile of like jobs. Infinite where they don't say."""
        if (known := self._lengths.get(job.project)) is None:
            known = self._lengths[job.project] = self._of_project(job.project)
        for key in _likenesses(job.id, job.terms.request.gpus * job.terms.replicas):
            if (lengths := known.get(key)) and (left := lengths.remaining(elapsed, quantile)) is not None:
                return left
        is_enough = lengths is not None and len(lengths.seconds) >= _ENOUGH_TO_EXTRAPOLATE
        return _outlasting(elapsed, quantile) - elapsed if is_enough else inf

    def _of_project(self, project: str) -> dict[Hashable, _Lengths]:
        finished, running = [], []
        for job_id, record in self._records.get(project, ()):
            if record.ran_for is not None:
                last = record if record.last_placements else record.before_edit or record
                finished.append(((last.ended_at or 0) - record.ran_for, job_id, record.ran_for, last))
            if record.attempt:
                running.append((job_id, record.attempt))
        recent = nlargest(RECENT_RUNS, finished, key=lambda each: each[:3])
        since = recent[-1][0] if len(recent) < len(finished) else -inf
        runs: defaultdict[Hashable, list[_Run]] = defaultdict(list)
        for _, job_id, seconds, record in recent:
            for key in _likenesses(job_id, _gpus(record.last_placements)):
                runs[key].append(_Run(seconds, False))
        for job_id, attempt in running:
            for key in _likenesses(job_id, _gpus(attempt.placements)) if attempt.started_at >= since else ():
                runs[key].append(_Run(self._now - attempt.started_at, True))
        return {key: _Lengths(found) for key, found in runs.items()}
