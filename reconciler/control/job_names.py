"""Which jobs a name that somebody typed stands for."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import Job, project_of
from reconciler.model.names import first_few, natural_key
from reconciler.repo.suggest import did_you_mean


def find_jobs(jobs: Mapping[str, Job], name: str, own_projects: Collection[str]) -> list[Job]:
    """One job, or those of a matrix. The project may be left out where that is unique, if only among one's own."""
    if name in jobs:
        return [jobs[name]]
    found: defaultdict[str, list[Job]] = defaultdict(list)
    for job_id, job in jobs.items():
        if name == job.name:
            found[job_id].append(job)
        elif job.matrix and name in (job.matrix, job.matrix.partition("/")[2]):
            found[job.matrix].append(job)
    ids = sorted([each for each in found if project_of(each) in own_projects] or found)
    if len(ids) > 1:
        raise ReconcilerError(f"several jobs are named {name!r}", f"Say which: {first_few(ids, 8)}.")
    if not ids:
        known = {job.matrix or job_id for job_id, job in jobs.items()}
        raise ReconcilerError(
            f"there is no job {name!r}", did_you_mean(name, known, "`reconciler jobs` lists them.")
        )
    return sorted(found[ids[0]], key=lambda job: natural_key(job.id))
