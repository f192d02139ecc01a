"""Lets `logs -f` catch up with a push, so that it doesn't show the attempt that the push replaces.

A server that follows the repo is asked to fetch at once. Where CI applies, or the command goes straight to the back
end, only the user's clone knows of the push. So if a pushed commit there changes the job, this waits for it.
"""

import logging
import time
from pathlib import Path

from reconciler.control.inspecting import reads
from reconciler.control.inspecting.logs import retry_outages
from reconciler.control.service import Service
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import project_of
from reconciler.model.views import StatusView
from reconciler.repo.git import GitError, is_ancestor, repository_of

_POLL = 1.0
_log = logging.getLogger("reconciler")


def wait_for_push(service: Service, folder: Path, job: str) -> None:
    """Until no pushed change of the job is left to apply. It fails if that change has been refused."""
    status = service.reader().read(reads.status, fetch=True)
    commit = _pushed_commit(folder)
    hint = f"`reconciler logs {job}` prints the attempt from before it, and with `-f --attempt N` follows it."
    while commit and (changed := _changed_job(service, folder, commit, job, status)):
        if refusal := _refusal(status, commit, changed):
            raise ReconcilerError(f"commit {commit[:8]} is not applied: {refusal}", hint)
        _log.warning(f"waiting for commit {commit[:8]} to be applied, as it changes {changed}. {hint}")
        status = _next_verdict(service, status)
    held = [each.notice for each in status.held_back if "/" not in job or each.project == project_of(job)]
    obstacle = status.trouble or (status.attempted and status.attempted.refusal) or "; ".join(held[:3])
    if obstacle and not _is_from_run(service, job):
        _log.warning(f"the repo's latest changes may not be in force: {obstacle}")


def _is_from_run(service: Service, job: str) -> bool:
    try:
        return bool(service.reader().read(reads.job_progress, job)[0].owner)
    except ReconcilerError:
        return False


def _next_verdict(service: Service, last: StatusView) -> StatusView:
    while True:
        time.sleep(_POLL)
        status = retry_outages(lambda: service.reader().read(reads.status))
        if (status.applied, status.attempted) != (last.applied, last.attempted):
            return status


def _pushed_commit(folder: Path) -> str:
    """HEAD, if a remote has it."""
    try:
        repository = repository_of(folder)
        head = repository.resolve("HEAD") or ""
        return (
            head if head and repository.run("for-each-ref", "--contains", head, "refs/remotes").text else ""
        )
    except GitError:
        return ""


def _changed_job(service: Service, folder: Path, commit: str, job: str, status: StatusView) -> str:
    """The job's id, if the commit is not yet in force for it, and may run it anew."""
    applied = status.applied.commit if status.applied else ""
    if (
        not applied
        or (applied == commit and not status.held_back)
        or not is_ancestor(folder, applied, commit)
    ):
        return ""
    from reconciler.repo.load import load

    pushed, accepted = load(folder, commit).desired, service.reader().read(reads.applied)
    if accepted is None or (pushed and pushed.cluster.name != accepted.desired.cluster.name):
        return ""
    in_force = accepted.desired.jobs
    for job_id, each in (pushed.jobs if pushed else in_force).items():
        if job in (job_id, each.name):
            if pushed is None:  # nobody can tell what it changes
                return job_id if _refusal(status, commit, job_id) else ""
            old = in_force.get(job_id)
            return "" if old and (old.run_hash, old.uid) == (each.run_hash, each.uid) else job_id
    return ""


def _refusal(status: StatusView, commit: str, job_id: str) -> str:
    if (seen := status.attempted) and seen.revision.commit == commit and seen.refusal:
        return seen.refusal + " The server's folder has uncommitted edits." * seen.revision.modified
    held = status.held_back if status.applied and status.applied.commit == commit else ()
    return next((each.notice for each in held if each.project == project_of(job_id)), "")
