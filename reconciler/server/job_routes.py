"""The routes with which people run, cancel and retry jobs. What each may do is decided by the applied revision."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from starlette.concurrency import run_in_threadpool

from reconciler.control.submitting.changes import cancelling, retrying
from reconciler.control.submitting.submit import JobSubmission
from reconciler.server.auth import require
from reconciler.server.bodies import answer, read
from reconciler.server.context import CurrentServer
from reconciler.server.limits import SizeLimit
from reconciler.server.openapi import described
from reconciler.wire import jobs as wire
from reconciler.wire.access import Grant
from reconciler.wire.api import VERSION
from reconciler.wire.jobs import ChangeRequest, JobChange, RunReceipt, RunRequest

LARGER = {wire.RUN_PATH: SizeLimit(wire.LARGEST_REQUEST, "user")}
"""For `BodyLimit`."""

router = APIRouter(tags=["user"])

_User = Annotated[Grant, Depends(require("user"))]


async def _checked(server: CurrentServer, grant: _User, request: Request) -> JobSubmission:
    sent = await read(request, RunRequest, VERSION)
    return await run_in_threadpool(JobSubmission, server.backend(), grant.caller, sent, is_served=True)


async def _change(request: Request) -> ChangeRequest:
    return await read(request, ChangeRequest, VERSION)


_Submission = Annotated[JobSubmission, Depends(_checked)]
_Change = Annotated[ChangeRequest, Depends(_change)]


@router.post(wire.CHECK_PATH, openapi_extra=described(RunReceipt, RunRequest))
async def check_job(submission: _Submission) -> Response:
    """Checks a job, and stores nothing."""
    return answer(submission.receipt)


@router.post(wire.RUN_PATH, openapi_extra=described(RunReceipt, RunRequest))
def run_job(server: CurrentServer, submission: _Submission) -> Response:
    """Checks a job, and answers once it is stored. A request with the same `uid` makes no second job."""
    return answer(server.controller.run_job(submission.decide))


@router.post(wire.CANCEL_PATH, openapi_extra=described(JobChange, ChangeRequest))
def cancel_jobs(server: CurrentServer, grant: _User, asked: _Change) -> Response:
    """Running jobs stop after the answer."""
    return answer(server.controller.change_jobs(cancelling(grant.caller, asked)))


@router.post(wire.RETRY_PATH, openapi_extra=described(JobChange, ChangeRequest))
def retry_jobs(server: CurrentServer, grant: _User, asked: _Change) -> Response:
    """Queues finished jobs again."""
    return answer(server.controller.change_jobs(retrying(grant.caller, asked)))
