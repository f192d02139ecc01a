"""The route by which members send folders, and the one by which nodes fetch them."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Forbidden
from reconciler.server import bodies
from reconciler.server.auth import require
from reconciler.server.context import CurrentServer
from reconciler.server.limits import SizeLimit
from reconciler.server.openapi import described
from reconciler.wire import uploads
from reconciler.wire.access import Grant
from reconciler.wire.api import PREFIX, VERSION
from reconciler.wire.uploads import UploadReply, UploadRequest

BODY_LIMITS = {f"{PREFIX}/uploads": SizeLimit(uploads.LARGEST_MANIFEST + 2 * uploads.PARTS_AT_ONCE, "user")}
"""For `BodyLimit`. A folder comes in many requests, so the server never holds much of it."""

router = APIRouter(tags=["uploads"])
agent_router = APIRouter(tags=["agents"])


@router.post(uploads.UPLOAD_PATH, openapi_extra=described(UploadReply, UploadRequest))
async def upload(
    server: CurrentServer, request: Request, project: str, grant: Annotated[Grant, Depends(require("user"))]
) -> Response:
    """Stores parts of files, and says which of the manifest's are missing. Once none is, answers with its digest."""
    sent = await bodies.read(request, UploadRequest, VERSION)

    def store() -> UploadReply:
        backend = server.backend()
        if (accepted := backend.accepted()) is None:
            raise ReconcilerError("nothing has been applied, so there is no project", "Apply the repo first.")
        grant.caller.require_member(accepted.desired, project)
        if project not in accepted.desired.projects:
            raise ReconcilerError(
                f"there is no project {project!r}", "The cluster repo declares the projects."
            )
        return backend.uploads.add(project, sent)

    return bodies.answer(await run_in_threadpool(store))


@agent_router.get(uploads.ARCHIVE_PATH, response_class=StreamingResponse)
def archive(
    request: Request, project: str, digest: str, grant: Annotated[Grant, Depends(require("node"))]
) -> Response:
    """An upload as a tar, for a node on which a job that has it is placed."""
    agents: AgentsBackend = request.app.state.agents
    if not any((job.project, job.launch.upload) == (project, digest) for job in agents.jobs_on(grant.name)):
        raise Forbidden(f"no job on {grant.name} has this upload")
    return StreamingResponse(agents.uploads.archive(project, digest), media_type="application/x-tar")
