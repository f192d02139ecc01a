"""The service for a command that works through `reconciler serve`, which is then the only writer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from reconciler.client.connection import Refused, Unavailable, call, connect
from reconciler.control.inspecting.snapshots import FORMAT_VERSION, Snapshot
from reconciler.control.service import Offer, State
from reconciler.model import views as v
from reconciler.model.desired import Accepted, Cluster, DesiredState
from reconciler.model.diagnostics import InvalidInput
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import LoggedEvent
from reconciler.model.gpu_map import Overview
from reconciler.model.observed import Target
from reconciler.model.progress import Progress, Result
from reconciler.model.usage import Usage
from reconciler.planning.predict import with_machines
from reconciler.wire.api import PREFIX, Failure, ProgressPage, Receipt, Submission
from reconciler.wire.versions import check_version

_POLL = 0.1
_LONGEST_CHECK = 600  # of a large repo


class RemoteService:
    """It is its own readings and its own writer."""

    def __init__(self, url: str, token: str) -> None:
        self._client = connect(url, token)
        self._url = str(self._client.base_url).rstrip("/")

    def _get(self, path: str, kind: Any, **query: object) -> Any:
        given = {key: value for key, value in query.items() if value not in (None, "")}
        return _decoded(call(self._client, "GET", f"{PREFIX}/{path}", params=given).content, kind)

    def _here(self, target: Target) -> Target:
        return replace(target, location=self._url)

    def reading(self) -> "RemoteService":
        return self

    @cached_property
    def accepted(self) -> Accepted | None:
        accepted: Accepted | None = self._get("applied", Accepted | None)
        return accepted

    @property
    def desired(self) -> DesiredState:
        return self.accepted.desired if self.accepted else DesiredState(Cluster(""), "")

    def status(self) -> v.StatusView:
        status: v.StatusView = self._get("status", v.StatusView)
        return replace(status, target=self._here(status.target))

    def nodes(self, selector: str = "") -> list[v.NodeView]:
        return list(self._get("nodes", list[v.NodeView], selector=selector))

    def pools(self) -> list[v.PoolView]:
        return list(self._get("pools", list[v.PoolView]))

    def labels(self) -> list[v.LabelView]:
        return list(self._get("labels", list[v.LabelView]))

    def jobs(self) -> list[v.JobView]:
        return list(self._get("jobs", list[v.JobView]))

    def events(self, job: str = "", node: str = "", limit: int | None = None) -> list[v.EventView]:
        return list(self._get("events", list[v.EventView], job=job, node=node, limit=limit))

    def job_events(self) -> list[LoggedEvent]:
        return list(self._get("job-events", list[LoggedEvent]))

    def usage(self, seconds: float) -> Usage:
        found: Usage = self._get("usage", Usage, seconds=seconds)
        return found

    def overview(self) -> Overview:
        found: Overview = self._get("overview", Overview)
        return replace(found, status=replace(found.status, target=self._here(found.status.target)))

    def explain(self, name: str) -> v.JobExplanation | v.NodeExplanation:
        found: v.JobExplanation | v.NodeExplanation = self._get(
            "explain", v.JobExplanation | v.NodeExplanation, name=name
        )
        return found

    def snapshot(self) -> Snapshot:
        snapshot: Snapshot = self._get("snapshot", Snapshot)
        check_version(snapshot.format_version, FORMAT_VERSION, "the server's snapshot")
        return replace(snapshot, target=self._here(snapshot.target))

    def log_page(self, name: str, attempt: int | None, rank: int, offset: int) -> v.LogPage:
        query = {"job": name, "attempt": attempt, "replica": rank, "offset": offset}
        try:
            page: v.LogPage = self._get("logs", v.LogPage, **query)
        except Refused as refusal:
            if refusal.status != 400 or attempt is None:
                raise
            if self._runs(name, attempt):  # so its node is silent, and may be back
                raise Unavailable(refusal.message, refusal.hint) from refusal
            page = self._get("logs", v.LogPage, **query)  # it may have come back just now, with the end
        return page

    def _runs(self, name: str, attempt: int) -> bool:
        return any(
            name in (each.job, each.job.partition("/")[2]) and each.attempt == attempt
            for each in self.jobs()
            if each.state in ("running", "stopping")
        )

    def state(self, desired: DesiredState) -> State:
        accepted: Accepted | None = self._get("applied", Accepted | None)
        observed, name = self.snapshot().observed(), desired.cluster.name
        if observed.target.cluster not in ("", name):
            raise ReconcilerError(
                f"{self._url} runs the cluster {observed.target.cluster!r}, but the repo is for {name!r}",
                "Check --server and RECONCILER_SERVER.",
            )
        return State(
            with_machines(replace(observed, target=replace(observed.target, cluster=name)), desired), accepted
        )

    @contextmanager
    def writer(self, desired: DesiredState) -> Iterator["RemoteService"]:
        yield self

    def apply(self, offer: Offer, *, wait: bool) -> Iterator[Progress | Result]:
        loaded = offer.loaded
        sent = Submission(
            dict(loaded.files), loaded.revision, offer.replacing, offer.allow_mass_removal, offer.approval
        )
        try:
            response = call(self._client, "POST", f"{PREFIX}/apply", message=sent, timeout=_LONGEST_CHECK)
        except Refused as refusal:
            if refusal.status == 400 and (diagnostics := _decoded(refusal.body, Failure).diagnostics):
                raise InvalidInput(f"the server says that {refusal.message}", diagnostics) from refusal
            raise
        return self._follow(_decoded(response.content, Receipt), wait)

    def _follow(self, receipt: Receipt, wait: bool) -> Iterator[Progress | Result]:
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

    def set_cordon(self, node: str, *, cordoned: bool) -> None:
        call(self._client, "PUT" if cordoned else "DELETE", f"{PREFIX}/cordons/{quote(node, safe='')}")


def _decoded(body: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = "Check that the address is that of `reconciler serve`, and that this release is as new as it."
        raise ReconcilerError(f"can't read the server's answer: {error}", hint) from None
