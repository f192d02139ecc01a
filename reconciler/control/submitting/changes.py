"""`cancel` and `retry`, each as a `Decision`. If any name is unknown or not the caller's, nothing changes."""

from collections.abc import Callable, Iterable

from reconciler.control.job_names import find_jobs
from reconciler.control.submitting.decisions import Decision
from reconciler.model.desired import DesiredState
from reconciler.model.events import Event
from reconciler.model.jobs import Job
from reconciler.model.observed import Observed
from reconciler.model.people import Caller
from reconciler.model.records import Records
from reconciler.model.wanted_jobs import wanted_jobs
from reconciler.planning.jobs import requests
from reconciler.reports.views import job_state
from reconciler.wire.jobs import ChangeRequest, JobChange


def cancelling(caller: Caller, request: ChangeRequest) -> Decision[JobChange]:
    return _for_each_job(caller, request, lambda job, records: requests.cancel(job, records, caller.name))


def retrying(caller: Caller, request: ChangeRequest) -> Decision[JobChange]:
    def retry(job: Job, records: Records) -> Iterable[Event]:
        return requests.retry(job, records, caller.name, failed_only=request.failed_only)

    return _for_each_job(caller, request, retry)


def _for_each_job(
    caller: Caller, request: ChangeRequest, events_for: Callable[[Job, Records], Iterable[Event]]
) -> Decision[JobChange]:
    def decide(desired: DesiredState, observed: Observed) -> tuple[list[Event], JobChange]:
        records, own = observed.records, caller.projects(desired)
        wanted = wanted_jobs(desired, records)
        jobs = {job.id: job for name in request.names for job in find_jobs(wanted, name, own)}
        for job_id, job in jobs.items():
            caller.require_control(desired, job_id, job)
        events = {job_id: list(events_for(job, records)) for job_id, job in jobs.items()}
        unchanged = {
            job_id: str(job_state(job, records.jobs.get(job_id)))
            for job_id, job in jobs.items()
            if not events[job_id]
        }
        changed = tuple(job_id for job_id in jobs if events[job_id])
        return [event for each in events.values() for event in each], JobChange(changed, unchanged)

    return decide
