"""The jobs that should exist: those of the applied revision, and those that people have submitted with `run`.

This is the one place where the two are joined. A submitted job counts only while the repo has its project, so
deleting a project stops all its jobs, and a revert brings them all back. A clash of ids is refused before it is
stored. Should one slip through, the submitted job keeps its id, so that it is never stopped for a newcomer.
"""

from reconciler.model.desired import DesiredState
from reconciler.model.jobs import Job
from reconciler.model.records import Records


def wanted_job(desired: DesiredState, records: Records, job_id: str) -> Job | None:
    submission = records.submissions.get(job_id)
    if submission and submission.job.project in desired.projects:
        return submission.job
    return desired.jobs.get(job_id)


def wanted_jobs(desired: DesiredState, records: Records) -> dict[str, Job]:
    """By id, in a new dict."""
    submitted = records.submissions.items()
    return desired.jobs | {
        job_id: each.job for job_id, each in submitted if each.job.project in desired.projects
    }
