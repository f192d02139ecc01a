"""The API behind the commands. Its answers are what they print with `-o json`."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from reconciler.control.inspecting.snapshots import Snapshot, shareable_state
from reconciler.control.service import Offer
from reconciler.model import views as v
from reconciler.model.desired import Accepted
from reconciler.model.events import LoggedEvent
from reconciler.model.usage import Usage
from reconciler.repo.load import load_files
from reconciler.repo.reading.files import Files
from reconciler.server.auth import require
from reconciler.server.bodies import answer, read
from reconciler.server.openapi import described
from reconciler.server.parts import Served
from reconciler.wire.api import PREFIX, VERSION, ProgressPage, Receipt, Submission

Count = Annotated[int, Query(ge=0, le=2**62)]
Positive = Annotated[int | None, Query(ge=1, le=2**62)]

reading = APIRouter(prefix=PREFIX, dependencies=[Depends(require("read"))], tags=["read"])
writing = APIRouter(prefix=PREFIX, dependencies=[Depends(require("admin"))], tags=["admin"])


@reading.get("/status", openapi_extra=described(v.StatusView))
def status(parts: Served) -> Response:
    return answer(parts.status(parts.reading()))


@reading.get("/nodes", openapi_extra=described(list[v.NodeView]))
def nodes(parts: Served, selector: str = "") -> Response:
    return answer(parts.reading().nodes(selector))


@reading.get("/pools", openapi_extra=described(list[v.PoolView]))
def pools(parts: Served) -> Response:
    return answer(parts.reading().pools())


@reading.get("/labels", openapi_extra=described(list[v.LabelView]))
def labels(parts: Served) -> Response:
    return answer(parts.reading().labels())


@reading.get("/jobs", openapi_extra=described(list[v.JobView]))
def jobs(parts: Served) -> Response:
    return answer(parts.reading().jobs())


@reading.get("/events", openapi_extra=described(list[v.EventView]))
def events(parts: Served, job: str = "", node: str = "", limit: Positive = None) -> Response:
    return answer(parts.reading().events(job, node, limit))


@reading.get("/job-events", openapi_extra=described(list[LoggedEvent]))
def job_events(parts: Served) -> Response:
    """The jobs' event log as it is stored."""
    return answer(parts.reading().job_events())


@reading.get("/usage", openapi_extra=described(Usage))
def usage(parts: Served, seconds: Annotated[float, Query(ge=0, le=2**62)] = 30 * 86400) -> Response:
    """Of the last so many seconds."""
    return answer(parts.reading().usage(seconds))


@reading.get("/explain", openapi_extra=described(v.JobExplanation | v.NodeExplanation))
def explain(parts: Served, name: str) -> Response:
    return answer(parts.reading().explain(name))


@reading.get("/logs", openapi_extra=described(v.LogPage))
def logs(
    parts: Served, job: str, attempt: Positive = None, replica: Count = 0, offset: Count = 0
) -> Response:
    """A piece of a replica's output. Ask again from `nextOffset`."""
    return answer(parts.reading().log_page(job, attempt, replica, offset))


@reading.get("/snapshot", openapi_extra=described(Snapshot))
def snapshot(parts: Served) -> Response:
    return answer(parts.reading().snapshot())


@reading.get("/applied", openapi_extra=described(Accepted | None))
def applied(parts: Served) -> Response:
    """The applied repo, with no command or env."""
    accepted = parts.controller.accepted
    return answer(accepted and shareable_state(accepted))


@writing.post("/apply", openapi_extra=described(Receipt, Submission))
async def apply(parts: Served, request: Request) -> Response:
    """Loads and checks the files, and accepts them. The work goes on after the answer: see /progress."""
    sent = await read(request, Submission, VERSION)

    def make_offer() -> Offer:
        if parts.follower:  # the change may have been pushed a moment ago
            parts.follower.look()
        loaded = load_files(Files(dict(sorted(sent.files.items())), [], sent.revision))
        return Offer(loaded, sent.replacing, sent.allow_mass_removal, sent.approval)

    return answer(await run_in_threadpool(parts.controller.apply, make_offer))


@writing.get("/progress", openapi_extra=described(ProgressPage))
def progress(parts: Served, cursor: Count = 0) -> Response:
    return answer(parts.controller.progress(cursor))


@writing.put("/cordons/{node}", status_code=204)
def cordon(parts: Served, node: str) -> None:
    parts.controller.set_cordon(node, cordoned=True)


@writing.delete("/cordons/{node}", status_code=204)
def uncordon(parts: Served, node: str) -> None:
    parts.controller.set_cordon(node, cordoned=False)
