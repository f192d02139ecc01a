"""Works on a back end from the command's own process, which holds the lease while it writes."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from reconciler.control.applying.guards import refuse_wrong_backend
from reconciler.control.backend_choice import Location, backend_for, find_backend, observe_for
from reconciler.control.local_caller import local_caller
from reconciler.control.service import LiveState, ReviewedRevision
from reconciler.model.desired import AppliedRevision, DesiredState
from reconciler.model.errors import ReconcilerError
from reconciler.model.folders import FolderReport, JobFolder
from reconciler.model.progress import ApplyResult, Progress
from reconciler.model.project_marks import with_marks
from reconciler.planning.nodes.cordons import set_cordon
from reconciler.planning.nodes.faults import clear_faults
from reconciler.planning.nodes.forgetting import forget_node
from reconciler.planning.options import StepOptions

if TYPE_CHECKING:  # `plan` needs neither the reads nor the loop
    from reconciler.backends.protocol import Backend
    from reconciler.control.inside.session_log import SessionLog
    from reconciler.control.inspecting.cluster_view import ClusterView
    from reconciler.control.submitting.submit import JobSubmission
    from reconciler.wire.jobs import ChangeRequest, JobChange, RunReceipt, RunRequest
    from reconciler.wire.streams import Operation, Stream


class LocalService:
    """The `Service` of a command that runs without a server."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._of_this_thread = threading.local()

    def _find_backend(self) -> "Backend | None":
        """On Kubernetes it is kept, or a command that polls would log in and list every Pod at each poll."""
        backend: Backend | None = getattr(self._of_this_thread, "backend", None)
        backend = backend or find_backend(self._location)
        if self._location.kubernetes:
            self._of_this_thread.backend = backend
        return backend

    def reader(self) -> "ClusterView":
        from reconciler.control.inspecting.cluster_view import ClusterView

        return ClusterView(
            self._location, backend=self._find_backend() if self._location.kubernetes else None
        )

    def state(self, desired: DesiredState) -> LiveState:
        return _LocalApplier(backend_for(self._location, desired)).state(desired)

    @contextmanager
    def applier(self, desired: DesiredState) -> Iterator["_LocalApplier"]:
        backend = backend_for(self._location, desired)
        refuse_wrong_backend(desired, backend.target)
        with backend.lease():
            yield _LocalApplier(backend)

    def upload(self, project: str, folder: Path) -> str:
        from reconciler.control.uploading import send_folder

        backend = self._applied("project to run a job in")
        observed = backend.observe(needs_removed_jobs=False)
        backend.uploads.collect(observed.records, observed.at)  # no server does it
        return send_folder(folder, partial(backend.uploads.add, project))

    def open_stream(self, job: str, replica: int, operation: "Operation") -> "Stream":
        from reconciler.control.inside.targets import find_target
        from reconciler.control.inspecting.cluster_view import ClusterView

        backend = self._applied("job to look into")
        target = find_target(ClusterView(self._location, backend=backend), job, replica, operation)
        self._sessions.add(target)
        return backend.open_stream(target.request)

    @cached_property
    def _sessions(self) -> "SessionLog":
        from reconciler.control.inside.session_log import SessionLog, record_without_a_server

        return SessionLog(partial(record_without_a_server, self._applied("job to look into")))

    def check_job(self, request: "RunRequest") -> "RunReceipt":
        return self._submission(self._applied("project to run a job in"), request).receipt

    def run_job(self, request: "RunRequest") -> "RunReceipt":
        from reconciler.control.submitting.serverless import run_and_step

        backend = self._applied("project to run a job in")
        return run_and_step(backend, self._submission(backend, request).decide)

    def _submission(self, backend: "Backend", request: "RunRequest") -> "JobSubmission":
        from reconciler.control.submitting.submit import JobSubmission

        return JobSubmission(backend, local_caller(), request, is_served=False)

    def cancel(self, request: "ChangeRequest") -> "JobChange":
        from reconciler.control.submitting.changes import cancelling
        from reconciler.control.submitting.serverless import decide_and_step

        return decide_and_step(self._applied("job to cancel"), cancelling(local_caller(), request))

    def retry(self, request: "ChangeRequest") -> "JobChange":
        from reconciler.control.submitting.changes import retrying
        from reconciler.control.submitting.serverless import decide_and_step

        return decide_and_step(self._applied("job to retry"), retrying(local_caller(), request))

    def take_due_steps(self) -> None:
        from reconciler.control.submitting.serverless import take_due_steps

        take_due_steps(self._applied("job to wait for"))

    def set_cordon(self, node: str, *, cordoned: bool) -> None:
        with (backend := self._applied("node to cordon")).lease():
            commit_cordon(backend, node, cordoned=cordoned)

    def clear_faults(self, node: str, gpus: Sequence[str]) -> list[str]:
        with (backend := self._applied("fault to clear")).lease():
            return commit_clear_faults(backend, node, gpus)

    def forget_node(self, node: str) -> None:
        with (backend := self._applied("node to forget")).lease():
            commit_forget(backend, node)

    def old_folders(self) -> FolderReport:
        return self._applied("job's folder").old_folders()

    def remove_folders(self, folders: Sequence[JobFolder]) -> FolderReport:
        return self._applied("job's folder").remove_folders(folders)

    def _applied(self, wanted: str) -> "Backend":
        backend = self._find_backend()
        if backend is None:
            hint = "Apply the repo first, or name it with -C. For a server's cluster, use `reconciler login URL`."
            raise ReconcilerError(f"nothing has been applied, so there is no {wanted}", hint)
        return backend


def commit_forget(backend: "Backend", node: str) -> None:
    observed = backend.observe()
    if observed.target.backend == "local" and node in observed.nodes:
        hint = (
            "A SimulatedNode leaves once it is taken out of the repo, and `reconciler down` forgets them all."
        )
        raise ReconcilerError(f"{node} is on this machine, so it is never silent", hint)
    backend.commit(forget_node(observed, node), observed.at, observed.records.counters.serial)


def commit_cordon(backend: "Backend", node: str, *, cordoned: bool) -> None:
    observed = backend.observe()
    backend.commit(set_cordon(observed, node, cordoned), observed.at, observed.records.counters.serial)


def commit_clear_faults(backend: "Backend", node: str, gpus: Sequence[str]) -> list[str]:
    observed = backend.observe()
    event = clear_faults(observed, node, gpus)
    backend.commit([event], observed.at, observed.records.counters.serial)
    return list(event.gpus)


class _LocalApplier:
    def __init__(self, backend: "Backend") -> None:
        self._backend = backend
        self._retry_up_to: int | None = None

    def state(self, desired: DesiredState) -> LiveState:
        return LiveState(observe_for(self._backend, desired), self._backend.accepted())

    def apply(self, reviewed: ReviewedRevision, *, wait: bool) -> Iterator[Progress | ApplyResult]:
        from reconciler.control.applying.loop import run_to_rest

        backend, desired = self._backend, reviewed.loaded.require()
        loaded = reviewed.loaded
        applied = AppliedRevision(desired, loaded.revision, time.time(), label_schemas=loaded.label_schemas)
        backend.accept(with_marks(applied, backend.accepted()), reviewed.replacing)
        if self._retry_up_to is None:  # what fails in this run is left for the next
            self._retry_up_to = backend.observe().records.counters.serial
        options = StepOptions(self._retry_up_to, reviewed.approval)
        return run_to_rest(backend, desired, options, wait=wait, for_checks=True)
