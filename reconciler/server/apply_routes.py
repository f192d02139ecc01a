"""The routes that change the cluster, and the one that reports their progress. They need an admin token."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from reconciler.control.local_service import commit_clear_faults, commit_cordon, commit_forget
from reconciler.control.service import ReviewedRevision
from reconciler.model.folders import FolderReport
from reconciler.repo.load import load_files
from reconciler.repo.reading.files import RepoFiles
from reconciler.server.auth import require
from reconciler.server.bodies import answer, read
from reconciler.server.context import CurrentServer
from reconciler.server.openapi import described
from reconciler.wire.api import PREFIX, VERSION
from reconciler.wire.applying import ApplyReceipt, ApplyRequest, FolderRemoval, ProgressPage

router = APIRouter(prefix=PREFIX, dependencies=[Depends(require("admin"))], tags=["admin"])


@router.post("/apply", openapi_extra=described(ApplyReceipt, ApplyRequest))
async def apply(server: CurrentServer, request: Request) -> Response:
    """Loads and checks the files, and accepts them. The work goes on after the answer: see /progress."""
    sent = await read(request, ApplyRequest, VERSION)

    def load_revision() -> ReviewedRevision:
        if server.follower:  # the change may have been pushed a moment ago
            server.follower.poll()
        loaded = load_files(RepoFiles(dict(sorted(sent.files.items())), [], sent.revision))
        return ReviewedRevision(loaded, sent.replacing, sent.allow_mass_removal, sent.approval)

    return answer(await run_in_threadpool(server.controller.apply, load_revision))


@router.get("/progress", openapi_extra=described(ProgressPage))
def progress(server: CurrentServer, cursor: Annotated[int, Query(ge=0, le=2**62)] = 0) -> Response:
    return answer(server.controller.progress(cursor))


@router.put("/cordons/{node}", status_code=204)
def cordon(server: CurrentServer, node: str) -> None:
    server.controller.change(partial(commit_cordon, node=node, cordoned=True))


@router.delete("/cordons/{node}", status_code=204)
def uncordon(server: CurrentServer, node: str) -> None:
    server.controller.change(partial(commit_cordon, node=node, cordoned=False))


@router.delete("/nodes/{node}/faults", openapi_extra=described(list[str]))
def clear_faults(
    server: CurrentServer, node: str, gpu: Annotated[list[str] | None, Query()] = None
) -> Response:
    """Clears the XID errors of these GPUs, by index or UUID, or else of all. Answers with their UUIDs."""
    return answer(server.controller.change(partial(commit_clear_faults, node=node, gpus=gpu or ())))


@router.delete("/nodes/{node}", status_code=204)
def forget(server: CurrentServer, node: str) -> None:
    """Drops a silent node, whose jobs queue again."""
    server.controller.change(partial(commit_forget, node=node))


@router.get("/old-folders", openapi_extra=described(FolderReport))
def old_folders(server: CurrentServer) -> Response:
    """What the jobs that are no longer remembered have left on the nodes."""
    return answer(server.backend().old_folders())


@router.post("/old-folders/remove", openapi_extra=described(FolderReport, FolderRemoval))
async def remove_folders(server: CurrentServer, request: Request) -> Response:
    """Removes these, except those of jobs that are remembered, and answers with what it removed."""
    sent = await read(request, FolderRemoval, VERSION)
    return answer(await run_in_threadpool(server.backend().remove_folders, sent.folders))
