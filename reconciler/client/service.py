"""How commands reach a cluster with `--server`: over HTTP, so that `reconciler serve` stays its only writer."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast
from urllib.parse import quote, urlencode

import httpx
import msgspec
from msgspec.structs import replace

from reconciler.client.connection import Refused, Unavailable, call, connect
from reconciler.client.login import OTHER_CLUSTER_HINT
from reconciler.model.diagnostics import InvalidInput
from reconciler.model.errors import ReconcilerError
from reconciler.wire import jobs
from reconciler.wire.api import PREFIX
from reconciler.wire.jobs import ChangeRequest, JobChange, RunReceipt, RunRequest
from reconciler.wire.uploads import UPLOAD_PATH, UploadReply, UploadRequest
from reconciler.wire.versions import check_version

if (
    TYPE_CHECKING
):  # these bring the model and the planner with them, and `run` has sent its job before it needs those
    from reconciler.control.inspecting.reads import Read
    from reconciler.control.service import LiveState, ReviewedRevision
    from reconciler.model.desired import AppliedRevision, DesiredState
    from reconciler.model.folders import FolderReport, JobFolder
    from reconciler.model.progress import ApplyResult, Progress
    from reconciler.wire.applying import ApplyReceipt, FolderRemoval
    from reconciler.wire.streams import Operation, Stream

P = ParamSpec("P")
T = TypeVar("T")

_POLL = 0.1
_LONGEST_CHECK = 600  # seconds, for the server to load and check a large repo
_LONGEST_RESEND = 60  # seconds, for a server that restarts while a job is sent
_LONGEST_GC = 3600  # seconds, for nodes to measure or remove millions of files
_FOLDERS_AT_ONCE = 200  # they fit the body of an ordinary request


class RemoteService:
    """The `Service` over HTTP, and also its `Reader` and `Applier`."""

    def __init__(self, url: str, token: str) -> None:
        self._client = connect(url, token)
        self._token = token
        self._url = str(self._client.base_url).rstrip("/")

    def _get(self, path: str, kind: Any, /, **query: object) -> Any:
        given = {key: value for key, value in query.items() if value is not None}
        return _decoded(call(self._client, "GET", f"{PREFIX}/{path}", params=given).content, kind)

    def reader(self) -> RemoteService:
        return self

    @cached_property
    def accepted(self) -> AppliedRevision | None:
        from reconciler.control.inspecting import reads

        return self.read(reads.applied)

    @property
    def desired(self) -> DesiredState:
        from reconciler.model.desired import Cluster, DesiredState

        return self.accepted.desired if self.accepted else DesiredState(Cluster(""), "")

    def read(self, read: Read[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        query = read.signature.bind(*args, **kwargs).arguments
        ask = partial(self._get, read.path, read.signature.return_annotation, **query)
        try:
            return cast(T, self._located(ask()))
        except Refused as refusal:
            if read.path != "logs" or refusal.status != 400 or query.get("attempt") is None:
                raise
            # The log of a running attempt is refused only while its node is silent, and the node may return.
            if self._runs(query["job"], query["attempt"]):
                raise Unavailable(refusal.message, refusal.hint) from refusal
            return cast(T, ask())  # the node may have returned just now, and reported the attempt's end

    def _located(self, result: object) -> object:
        """Gives the server's URL as the cluster's location, in place of the server's own state folder."""
        from reconciler.control.inspecting.snapshots import FORMAT, Snapshot
        from reconciler.model.gpu_map import Overview
        from reconciler.model.views import StatusView

        if isinstance(result, Snapshot):
            check_version(result.format_version, FORMAT.version, "the server's snapshot")
        if isinstance(result, Snapshot | StatusView):
            return replace(result, target=replace(result.target, location=self._url))
        if isinstance(result, Overview):
            return replace(result, status=self._located(result.status))
        return result

    def _runs(self, name: str, attempt: int) -> bool:
        from reconciler.control.inspecting import reads

        return any(
            name in (each.job, each.job.partition("/")[2]) and each.attempt == attempt
            for each in self.read(reads.jobs, state="running,stopping")
        )

    def state(self, desired: DesiredState) -> LiveState:
        from reconciler.control.inspecting import reads
        from reconciler.control.service import LiveState
        from reconciler.planning.predict import with_simulated_nodes

        accepted = self.read(reads.applied)
        observed, name = self.read(reads.snapshot).observed(), desired.cluster.name
        if observed.target.cluster not in ("", name):
            raise ReconcilerError(
                f"{self._url} runs the cluster {observed.target.cluster!r}, but the repo is for {name!r}",
                OTHER_CLUSTER_HINT,
            )
        named = replace(observed, target=replace(observed.target, cluster=name))
        return LiveState(with_simulated_nodes(named, desired), accepted)

    @contextmanager
    def applier(self, desired: DesiredState) -> Iterator[RemoteService]:
        yield self

    def apply(self, reviewed: ReviewedRevision, *, wait: bool) -> Iterator[Progress | ApplyResult]:
        from reconciler.wire.applying import ApplyReceipt, ApplyRequest

        loaded = reviewed.loaded
        sent = ApplyRequest(
            dict(loaded.files),
            loaded.revision,
            reviewed.replacing,
            reviewed.allow_mass_removal,
            reviewed.approval,
        )
        try:
            response = call(self._client, "POST", f"{PREFIX}/apply", message=sent, timeout=_LONGEST_CHECK)
        except Refused as refusal:
            if refusal.diagnostics:
                raise InvalidInput(
                    f"the server says that {refusal.message}", refusal.diagnostics
                ) from refusal
            raise
        return self._follow(_decoded(response.content, ApplyReceipt), wait)

    def _follow(self, receipt: ApplyReceipt, wait: bool) -> Iterator[Progress | ApplyResult]:
        from reconciler.wire.applying import ProgressPage

        cursor = receipt.cursor
        while True:
            try:
                page: ProgressPage = self._get("progress", ProgressPage, cursor=cursor)
            except Unavailable as outage:
                hint = "It has accepted the revision, and goes on with it once it is back. Run `apply` again to watch."
                raise Unavailable(outage.message, hint) from outage
            cursor = page.cursor
            yield from page.items
            if page.trouble:
                raise ReconcilerError(
                    f"the server can't act: {page.trouble}", "It has the revision, and keeps trying."
                )
            if page.content_hash != receipt.content_hash:
                raise ReconcilerError(
                    "another revision has been applied meanwhile", "`reconciler status` shows which."
                )
            if page.rest and page.rest.ends_apply(wait=wait):
                yield page.rest.result
                return
            time.sleep(_POLL)

    def upload(self, project: str, folder: Path) -> str:
        from reconciler.control.uploading import send_folder

        def send(sent: UploadRequest) -> UploadReply:
            path = UPLOAD_PATH.format(project=quote(project, safe=""))
            return cast(
                UploadReply, _decoded(call(self._client, "POST", path, message=sent).content, UploadReply)
            )

        return send_folder(folder, send)

    def open_stream(self, job: str, replica: int, operation: Operation) -> Stream:
        from reconciler.client.relay import open_stream
        from reconciler.wire.relay import OPEN_PATH, Opening

        return open_stream(self._url, self._token, OPEN_PATH, Opening(job, replica, operation))

    def check_job(self, request: RunRequest) -> RunReceipt:
        return self._post(jobs.CHECK_PATH, request, RunReceipt)

    def run_job(self, request: RunRequest) -> RunReceipt:
        """If the answer is lost it asks again, which makes no second job."""
        until = time.monotonic() + _LONGEST_RESEND
        may_be_stored = False
        while True:
            try:
                return self._post(jobs.RUN_PATH, request, RunReceipt)
            except Unavailable as outage:
                may_be_stored |= not isinstance(outage.__cause__, httpx.ConnectError | httpx.ConnectTimeout)
                if not may_be_stored:
                    raise
                if time.monotonic() > until:
                    hint = "It may have stored the job: see `reconciler jobs --mine` before you run it again."
                    raise Unavailable(outage.message, hint) from outage
            time.sleep(5 * _POLL)

    def cancel(self, request: ChangeRequest) -> JobChange:
        return self._post(jobs.CANCEL_PATH, request, JobChange)

    def retry(self, request: ChangeRequest) -> JobChange:
        return self._post(jobs.RETRY_PATH, request, JobChange)

    def take_due_steps(self) -> None:
        """The server takes them."""

    def _post(self, path: str, message: msgspec.Struct, kind: type[T]) -> T:
        try:
            return cast(T, _decoded(call(self._client, "POST", path, message=message).content, kind))
        except Refused as refusal:
            if refusal.diagnostics:
                raise InvalidInput(refusal.message, refusal.diagnostics) from refusal
            raise

    def set_cordon(self, node: str, *, cordoned: bool) -> None:
        call(self._client, "PUT" if cordoned else "DELETE", f"{PREFIX}/cordons/{quote(node, safe='')}")

    def clear_faults(self, node: str, gpus: Sequence[str]) -> list[str]:
        path = f"{PREFIX}/nodes/{quote(node, safe='')}/faults?{urlencode({'gpu': gpus}, doseq=True)}"
        return cast(list[str], _decoded(call(self._client, "DELETE", path).content, list[str]))

    def forget_node(self, node: str) -> None:
        call(self._client, "DELETE", f"{PREFIX}/nodes/{quote(node, safe='')}")

    def old_folders(self) -> FolderReport:
        return self._folders("GET", "old-folders")

    def remove_folders(self, folders: Sequence[JobFolder]) -> FolderReport:
        from reconciler.model.folders import FolderReport
        from reconciler.wire.applying import FolderRemoval

        removed: list[JobFolder] = []
        problems: dict[str, str] = {}
        for first in range(0, len(folders), _FOLDERS_AT_ONCE):
            batch = (replace(each, job="", paths=()) for each in folders[first : first + _FOLDERS_AT_ONCE])
            report = self._folders("POST", "old-folders/remove", FolderRemoval(tuple(batch)))
            removed += report.folders
            problems |= report.problems
        return FolderReport(tuple(removed), problems)

    def _folders(self, method: str, path: str, message: FolderRemoval | None = None) -> FolderReport:
        from reconciler.model.folders import FolderReport

        response = call(self._client, method, f"{PREFIX}/{path}", message=message, timeout=_LONGEST_GC)
        return cast(FolderReport, _decoded(response.content, FolderReport))


def _decoded(body: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = "Check that the address is that of `reconciler serve`, and that this release is as new as it."
        raise ReconcilerError(f"can't read the server's answer: {error}", hint) from None
