"""The jobs that should exist: those of the applied revision, and those that people have submitted with `run`.

This is the one place where the two are joined. A submitted job counts only while the repo has its project, so
deleting a project stops all its jobs, and a revert brings them all back. A clash of ids is refused before it is
stored. Should one slip through, the submitted job keeps its id, so that it is never stopped for a newcomer.

A priority above `maxPriority` is refused too. But the cap may be lowered later, and a job that was there before it,
submitted or held back, then counts as at the cap.
"""

from msgspec.structs import replace

from reconciler.model.desired import DesiredState
from reconciler.model.jobs import Job
from reconciler.model.records import Records


def wanted_job(desired: DesiredState, records: Records, job_id: str) -> Job | None:
    submission = records.submissions.get(job_id)
    if submission and submission.job.project in desired.projects:
        return capped(desired, submission.job)
    job = desired.jobs.get(job_id)
    return job and capped(desired, job)


def wanted_jobs(desired: DesiredState, records: Records) -> dict[str, Job]:
    """By id, in a new dict."""
    submitted = records.submissions.items()
    jobs = desired.jobs | {
        job_id: each.job for job_id, each in submitted if each.job.project in desired.projects
    }
    if any(each.max_priority is not None for each in desired.projects.values()):
        jobs |= {job_id: capped(desired, job) for job_id, job in jobs.items() if job.terms.priority > 0}
    return jobs


def clashing_submissions(desired: DesiredState, records: Records) -> list[str]:
    """The submitted jobs whose id, or whose matrix's, is also that of a job or a matrix of the repo."""
    if not records.submissions:
        return []
    own = {job_id: job.matrix for job_id, job in desired.jobs.items() if not job.owner}
    names = own.keys() | filter(None, own.values())
    submitted = records.submissions.items()
    return [job_id for job_id, each in submitted if job_id in names or each.job.matrix in names]


def capped(desired: DesiredState, job: Job) -> Job:
    """With no higher a priority than its project allows."""
    project = desired.projects.get(job.project)
    if project is None or project.max_priority is None or job.terms.priority <= project.max_priority:
        return job
    return replace(job, terms=replace(job.terms, priority=project.max_priority))
