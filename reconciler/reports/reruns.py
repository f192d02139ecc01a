"""Finds the finished jobs that a revision would run again.

One runs again if its run hash changes, or if it gets a new id, as when its Project is renamed. The repo doesn't say
that a job was renamed, so a new job is taken for a finished one that leaves the repo with the same name or the same run
hash, or that left earlier with both. A matrix that gains a variable renames its jobs too. A job with a fresh uid was
submitted anew: it is meant to run, and isn't listed.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

from reconciler.model.job_identity import record_of
from reconciler.model.jobs import Job
from reconciler.model.names import natural_key
from reconciler.model.plan import Rerun
from reconciler.model.records import JobRecord, Records

_Finished = tuple[str, JobRecord]  # with the id that it had


def reruns(jobs: Mapping[str, Job], records: Records, among: Iterable[str] | None = None) -> list[Rerun]:
    """`among` limits the search to these of the jobs."""
    finished = [(job_id, record) for job_id, record in records.jobs.items() if record.outcome]
    if not finished and not records.removed_jobs:
        return []
    pairs: dict[str, _Finished] = {}
    new: dict[str, Job] = {}
    for job_id in jobs if among is None else among:
        if (record := record_of(job := jobs[job_id], records)) is None:
            new[job_id] = job
        elif record.outcome and record.run_hash != job.run_hash:
            pairs[job_id] = job_id, record
    if new:
        leaving = [each for each in finished if each[0] not in jobs]
        removed = records.removed_jobs.values()
        left = [(each.job, each.record) for each in removed if each.record.outcome and each.job not in jobs]
        pairs.update(_pair_off(new, leaving, by_name=True, by_hash=True))
        pairs.update(_pair_off(new, left, by_name=True, by_hash=True))
        pairs.update(_pair_off(new, leaving, by_name=False, by_hash=True))
        pairs.update(_pair_off(new, leaving, by_name=True, by_hash=False))
        pairs.update(_with_another_variable(new, leaving))
    found = (
        Rerun(job_id, was, record.outcome, record.run_hash != jobs[job_id].run_hash)
        for job_id, (was, record) in pairs.items()
        if record.outcome and not jobs[job_id].cron  # which runs again anyway
    )
    return sorted(found, key=lambda each: natural_key(each.job))


def _pair_off(
    new: dict[str, Job], gone: list[_Finished], *, by_name: bool, by_hash: bool
) -> Iterator[tuple[str, _Finished]]:
    """Pairs new jobs with finished ones that are alike, and takes both out of the arguments."""

    def likeness(job_id: str, job: Job | JobRecord) -> tuple[str, str, str]:
        return job.uid, job_id.partition("/")[2] if by_name else "", job.run_hash if by_hash else ""

    alike: dict[tuple[str, str, str], list[_Finished]] = {}
    for each in sorted(gone, key=lambda each: each[0], reverse=True):
        alike.setdefault(likeness(*each), []).append(each)
    for job_id in sorted(new) if alike else ():
        if candidates := alike.get(likeness(job_id, new[job_id])):
            del new[job_id]
            yield job_id, candidates.pop()
    gone[:] = [each for candidates in alike.values() for each in candidates]


def _with_another_variable(new: dict[str, Job], gone: list[_Finished]) -> Iterator[tuple[str, _Finished]]:
    """Pairs a job like `sweep-lr-1-seed-2` with a finished `sweep-lr-1` or `sweep-seed-2`."""
    left = dict(gone)
    for job_id, job in sorted(new.items()) if left else ():
        words = job_id.removeprefix(job.matrix).split("-")[1:] if job.matrix else []
        for start, end in combinations(range(len(words) + 1), 2):
            was = "-".join((job.matrix, *words[:start], *words[end:]))
            if was in left and left[was].uid == job.uid:
                yield job_id, (was, left.pop(was))
                break
