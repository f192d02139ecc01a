"""Cancel and retry from a job's page, by the same decisions as the API's.

A browser also sends our cookie with a request from a page on another port or a sibling host. But it lets no such page
add a header without our leave, which we never give. So a request has to have `Job-Serial`. That also says which job the
page showed, so that a click never stops another that has taken its name.
"""

from collections.abc import Callable, Sequence

from fastapi import APIRouter, Request, Response

from reconciler.control.submitting.changes import cancelling, retrying
from reconciler.control.submitting.decisions import Decision
from reconciler.model.desired import DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Event
from reconciler.model.observed import Observed
from reconciler.model.people import Caller
from reconciler.server.auth import HttpError
from reconciler.server.bodies import answer
from reconciler.server.context import ServerContext
from reconciler.wire.jobs import ChangeRequest, JobChange

router = APIRouter(include_in_schema=False)


@router.post("/jobs/{project}/{name}/cancel")
def cancel(request: Request, project: str, name: str) -> Response:
    return _change(request, f"{project}/{name}", cancelling)


@router.post("/jobs/{project}/{name}/retry")
def retry(request: Request, project: str, name: str) -> Response:
    return _change(request, f"{project}/{name}", retrying)


def _change(
    request: Request, job_id: str, decision: Callable[[Caller, ChangeRequest], Decision[JobChange]]
) -> Response:
    serial = request.headers.get("job-serial")
    if serial is None or request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HttpError(403, "this request didn't come from the job's page", "Use the button there.")
    decide = decision(request.app.state.sessions.check(request), ChangeRequest((job_id,)))

    def for_the_job_shown(desired: DesiredState, observed: Observed) -> tuple[Sequence[Event], JobChange]:
        decided, record = decide(desired, observed), observed.records.jobs.get(job_id)
        if record is None or str(record.serial) != serial:
            raise ReconcilerError(f"{job_id} is no longer the job that the page showed", "Reload the page.")
        return decided

    server: ServerContext = request.app.state.server
    return answer(server.controller.change_jobs(for_the_job_shown))
