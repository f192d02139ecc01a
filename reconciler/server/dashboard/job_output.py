"""A replica's output for a browser: piece by piece for the job's page, or whole as a download."""

import re
from collections.abc import AsyncIterator
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from reconciler.control.inspecting.masking import masked_log
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Event, Restored, Started
from reconciler.server.auth import HttpError
from reconciler.server.context import ServerContext
from reconciler.server.dashboard.listings import QueryCount
from reconciler.server.dashboard.rendering import HEADERS
from reconciler.wire.logs import LogChunk

# A running job's log has no end. A download has caught up with it after so many small pieces in a row.
_SMALL_PIECE, _MOST_SMALL_PIECES = 64 << 10, 4

router = APIRouter(include_in_schema=False)


def replaces_output(event: Event, attempt: int) -> bool:
    """A new job with an old one's name counts its attempts from 1 again, and a restored job brings its own back."""
    return isinstance(event, Restored) or (isinstance(event, Started) and event.attempt == attempt)


async def _piece(
    request: Request, project: str, name: str, attempt: int, replica: int, offset: int, since: int
) -> LogChunk:
    """It is refused if the output has been replaced after the serial `since`, unless that is 0."""
    state, job_id = request.app.state, f"{project}/{name}"
    server: ServerContext = state.server

    def check_access() -> None:
        if (caller := state.sessions.check(request)).role == "user":
            server.view(caller).require_look_inside(project)

    def read() -> LogChunk:
        chunk = masked_log(backend := server.backend(), job_id, attempt, replica, offset)
        later = backend.events(job_id, after=since) if since and chunk else ()
        if any(replaces_output(each.event, attempt) for each in later):
            raise HttpError(409, f"another job has taken the name {job_id}", "Reload the page.")
        return chunk

    await run_in_threadpool(check_access)
    async with state.log_turns:
        return await run_in_threadpool(read)


@router.get("/jobs/{project}/{name}/output")
async def output(
    request: Request,
    project: str,
    name: str,
    attempt: QueryCount = 1,
    replica: QueryCount = 0,
    offset: QueryCount = 0,
    since: QueryCount = 0,
) -> Response:
    """A piece, as plain text that no browser will take for a page."""
    chunk = await _piece(request, project, name, attempt, replica, offset, since)
    about = {"Next-Offset": str(chunk.next_offset), "Log-Warning": quote(chunk.warning)}
    return Response(bytes(chunk), 200, HEADERS | about, "text/plain")


@router.get("/jobs/{project}/{name}/download")
async def download(
    request: Request,
    project: str,
    name: str,
    attempt: QueryCount = 1,
    replica: QueryCount = 0,
    since: QueryCount = 0,
) -> Response:
    """What `reconciler logs` prints, after its warning, if any. Access is checked for every piece."""

    async def pieces(chunk: LogChunk) -> AsyncIterator[bytes]:
        if chunk.warning:
            yield f"[reconciler: {chunk.warning}]\n".encode()
        small = 0
        while chunk and small < _MOST_SMALL_PIECES:
            yield bytes(chunk)
            small = small + 1 if len(chunk) < _SMALL_PIECE else 0
            try:
                chunk = await _piece(request, project, name, attempt, replica, chunk.next_offset, since)
            except (HttpError, ReconcilerError) as error:  # the status has been sent
                yield f"\n[reconciler: the rest is missing: {error.message or 'you are signed out'}]\n".encode()
                return

    first = await _piece(request, project, name, attempt, replica, 0, since)
    file = re.sub(
        r"[^\w.-]", "_", f"{project}-{name}-attempt-{attempt}-replica-{replica}.log", flags=re.ASCII
    )
    headers = HEADERS | {"Content-Disposition": f'attachment; filename="{file}"'}
    return StreamingResponse(pieces(first), 200, headers, "text/plain")
