"""The back-end protocol on Kubernetes: it ties together the stored state, the lease, and the Nodes and Pods."""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from reconciler.backends.clock import WriterClock
from reconciler.backends.kubernetes import deleted_namespace, old_folders
from reconciler.backends.kubernetes.annotations import pod_annotation
from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.cluster_cache import ClusterCache
from reconciler.backends.kubernetes.cluster_reconciler import ClusterReconciler
from reconciler.backends.kubernetes.dcgm_exporters import DcgmExporters
from reconciler.backends.kubernetes.lease import LeaderElection
from reconciler.backends.kubernetes.logs import PodLogs
from reconciler.backends.kubernetes.names import HEAD, NAMESPACE_LABEL
from reconciler.backends.kubernetes.node_reports import reports
from reconciler.backends.kubernetes.objects import Pod
from reconciler.backends.kubernetes.pod_specs import settings_of
from reconciler.backends.kubernetes.privileged_pods import refuse_forbidden_hooks
from reconciler.backends.kubernetes.replicas import loses_folders
from reconciler.backends.kubernetes.state import ConfigMapStore, FencedOut, StoredState
from reconciler.backends.kubernetes.upload_packs import upload_store
from reconciler.backends.uploads import UploadStore
from reconciler.model.desired import AppliedRevision, Cluster, LastSeenRevision
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import ClockStepped, Event, LoggedEvent, NodeForgotten
from reconciler.model.folders import FolderReport, JobFolder
from reconciler.model.log_summary import LogWindow
from reconciler.model.observed import Observed, Target
from reconciler.model.samples import NodeSample
from reconciler.model.secret_mask import SecretMask
from reconciler.model.wanted_jobs import wanted_jobs
from reconciler.wire.logs import LogChunk
from reconciler.wire.streams import ReadFolder, Stream, StreamRequest

_CHECK_EVERY = 2.0  # that our namespace and our ConfigMaps are still there


class KubernetesBackend:
    """Runs jobs as Pods, with its state in ConfigMaps. One thread writes; any may read."""

    def __init__(
        self, api: KubeApi, cluster: str = "", planned: Cluster | None = None, *, standing: bool = False
    ) -> None:
        """`planned` is the Cluster about to be accepted. `standing` is for a server, which has a successor."""
        self.api = api
        self._cluster = cluster
        self._planned = planned
        self._standing = standing
        self._state = ConfigMapStore(api)
        news = threading.Event()
        self.election = LeaderElection(api, news.set)
        self._cache = ClusterCache(api, self.election.check, news)
        weakref.finalize(self, self._cache.close).atexit = False  # its watches would otherwise run on
        self._reconciler = ClusterReconciler(self._cache, self._state)
        self._logs = PodLogs(api)
        self._exporters = DcgmExporters(self._cache, self._state)
        weakref.finalize(self, self._exporters.stop).atexit = False
        self._has_matched = False
        self._lease_is_deferred = False
        self._next_check = 0.0
        self._clock: WriterClock | None = None  # while it writes

    @property
    def target(self) -> Target:
        name = self._cluster or self._contents().head.cluster
        return Target(name, "kubernetes", f"{self.api.server}, namespace {self.api.namespace}")

    @property
    def uploads(self) -> UploadStore:
        return upload_store(self.api)

    def _contents(self) -> StoredState:
        contents = self._state.read()
        self._refuse_another(contents.head.cluster, self._cluster)
        return contents

    def _refuse_another(self, ours: str, asked: str) -> None:
        if ours and asked and ours != asked:
            raise ReconcilerError(
                f"the state in the namespace {self.api.namespace} belongs to the cluster {ours!r}, not {asked!r}",
                "Check the context, or give another --namespace.",
            )

    @contextmanager
    def lease(self) -> Iterator[None]:
        """Taking it would create a missing namespace. That waits for `accept`, so a refused `apply` leaves nothing."""
        self.refuse_deleted_namespace()
        is_new = not self._contents().version
        self._lease_is_deferred = is_new and not self._standing and self.api.lacks_namespace()
        self._has_matched = False
        if not self._lease_is_deferred:
            self.election.acquire(keeps_trying=self._standing)
        try:
            if not self._lease_is_deferred:
                self._take_over()
            yield
        finally:
            self._lease_is_deferred = False
            try:
                if self.election.is_held:  # a server that runs in the namespace is stopped by its deletion
                    self.refuse_deleted_namespace()
                has_no_successor = self._has_matched and not self._standing
                if has_no_successor and self.election.is_held and self._state.is_own():
                    self._reconciler.leave()
            finally:
                self._clock = None
                self._exporters.stop()
                self._reconciler.checks.forget()
                self._state.step_down()
                self.election.release()

    def _take_over(self) -> None:
        self._refuse_lost_state_without_copies()
        self._state.take_over(self.election.identity)
        self._clock = WriterClock(self.api.now)
        self._cache.refresh(watch=True)
        self._state.catch_up(self._cache.nodes.items(), self._cache.pods.items())
        self._next_check = time.monotonic() + _CHECK_EVERY

    def _refuse_lost_state_without_copies(self) -> None:
        """Release 0.1 left no copies of its records, so every job would run again, and wait behind its own Pod."""
        if self._state.read().head.store:
            return
        ours = {"labelSelector": f"{NAMESPACE_LABEL}={self.api.namespace}"}
        if any(pod_annotation(pod).job for pod in self.api.list(self.api.path("pods"), Pod, ours)[0]):
            raise ReconcilerError(
                f"the namespace {self.api.namespace} has Pods of jobs, but has lost the ConfigMap {HEAD}",
                "They keep running. Restore the ConfigMaps from a backup."
                " To start afresh, which runs every job again, delete the namespace and apply.",
            )

    def now(self) -> float:
        clock = self._clock
        return clock.now() if clock else self.api.now()

    def _follow_clock(self) -> bool:
        """Records a step of the cluster's clock, and says whether there was one."""
        if not (self._clock and (step := self._clock.pending_step())):
            return False
        self._state.commit([ClockStepped(step)], self.api.now(), self._contents().records.counters.serial)
        self._clock.follow(step)
        return True

    def refuse_deleted_namespace(self) -> None:
        """Lets go of everything in a namespace that is being deleted, and then fails."""
        if self._cache.namespaces.deleted_at(fresh=True):
            deleted_namespace.let_go(self.api, self._state.read())
            self.election.give_up(error := deleted_namespace.namespace_deleted(self.api))
            raise error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A writer that has been fenced out, as by a restored backup, must not keep the Lease from the next."""
        self.election.check()
        try:
            yield
        except FencedOut as error:
            self.election.give_up(error)
            raise

    def close(self) -> None:
        """Ends its watches."""
        self._exporters.stop()
        self._cache.close()

    def accepted(self) -> AppliedRevision | None:
        return self._contents().accepted

    def accept(self, accepted: AppliedRevision, replacing: str) -> None:
        if self._lease_is_deferred:
            self._lease_is_deferred = False
            self.election.acquire(keeps_trying=False)
            self._take_over()
        self.election.check()
        self._refuse_another(self.target.cluster, accepted.desired.cluster.name)
        last = self.accepted()
        refuse_forbidden_hooks(self.api, accepted.desired, last.desired if last else None, self.observe())
        with self._writing():
            self._state.accept(accepted, replacing)

    def attempted(self) -> LastSeenRevision | None:
        self._contents()
        return self._state.attempted()

    def save_last_seen(self, attempted: LastSeenRevision) -> None:
        with self._writing():
            self._state.save_last_seen(attempted)

    def observe(self, *, needs_removed_jobs: bool = True) -> Observed:
        state = self._contents()  # first, so that every Pod that it knows of is in the list
        self._cache.refresh(watch=False)
        cluster = self._planned or (state.accepted.desired.cluster if state.accepted else Cluster(""))
        now = self.now()
        objects = self._cache.objects_of(state.head.store)
        being_deleted = (pod.metadata.deletion_timestamp for pod in objects.pods.values())
        if not self.election.is_held and any(being_deleted):
            self._cache.namespaces.warn_of_deletion()
        nodes = reports(self._cache, state, objects, cluster, now, self._reconciler.checks)
        prerequisites = self._cache.prerequisites.current(settings_of(cluster).resources)
        places = self._cache.folder_places(cluster, state.head.store, objects)
        staying = places.staying(state.records, objects.nodes)
        prerequisites = replace(
            prerequisites, loses_folders=loses_folders(state, objects), staying_folders=staying
        )
        if places.settings:
            nodes = {name: replace(report, working_folders="shared") for name, report in nodes.items()}
        return Observed(self.target, now, nodes, state.records.copy(), prerequisites=prerequisites)

    def samples(self) -> dict[str, NodeSample]:
        if not (self._standing or self._clock):
            return self._exporters.read_now()
        self._exporters.keep_reading()
        return self._exporters.latest()

    def commit(self, events: Sequence[Event], now: float, based_on: int) -> None:
        self._refuse_to_forget_others(events)
        with self._writing():
            self._state.commit(events, now, based_on)
        self._try_to_match()

    def _refuse_to_forget_others(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, NodeForgotten) and event.node not in self._contents().records.nodes:
                raise ReconcilerError(
                    f"{event.node} is in no pool, and is listed only because Kubernetes has it",
                    f"Remove it with `kubectl delete node {event.node}`.",
                )

    def wait(self, timeout: float) -> None:
        with self._writing():
            self._check_for_deletions()
            # A write that keeps failing mustn't keep the caller from the step that fixes it.
            if self._follow_clock() or timeout <= 0:
                timeout = 0
                self._try_to_match()
            else:
                timeout = min(timeout, self._match() - self.api.now())
            until = time.monotonic() + timeout
            while (left := until - time.monotonic()) > 0:
                if self._cache.news.wait(min(left, _CHECK_EVERY)):
                    break
                self._check_for_deletions()
            self._cache.news.clear()

    def _check_for_deletions(self) -> None:
        if time.monotonic() >= self._next_check and self.election.is_held:
            self._next_check = time.monotonic() + _CHECK_EVERY
            self.refuse_deleted_namespace()
            self._state.put_back_deleted()

    def _try_to_match(self) -> None:
        with suppress(ReconcilerError):  # the next `wait` tries again, and says what is wrong
            self._match()

    def _match(self) -> float:
        self._has_matched = True
        return self._reconciler.match()

    def interrupt(self) -> None:
        self._cache.news.set()

    def events(
        self, job: str = "", node: str = "", after: int = 0, limit: int | None = None, before: int = 0
    ) -> list[LoggedEvent]:
        self._contents()
        return self._state.events(job, node, after, limit, before)

    def events_since(self, at: float) -> LogWindow:
        self._contents()
        return self._state.events_since(at)

    def read_log(self, job: str, attempt: int, rank: int, offset: int) -> LogChunk:
        return self._logs.read(self._contents(), job, attempt, rank, offset)

    def open_stream(self, request: StreamRequest) -> Stream:
        from reconciler.backends.kubernetes.folder_readers import FolderReading
        from reconciler.backends.kubernetes.streams import open_in_pod

        state, operation = self._contents(), request.operation
        if isinstance(operation, ReadFolder):
            return FolderReading(self.api, state, request, operation.path).open()
        return open_in_pod(self.api, state, request, operation)

    def old_folders(self) -> FolderReport:
        return old_folders.old_folders(self.api, self._contents())

    def remove_folders(self, folders: Sequence[JobFolder]) -> FolderReport:
        return old_folders.remove_folders(self.api, self._contents(), folders)

    def secret_mask(self, project: str) -> SecretMask:
        state = None if project else self._contents()
        jobs = wanted_jobs(state.accepted.desired, state.records) if state and state.accepted else {}
        users = {job.project for job in jobs.values() if job.launch.secrets}
        return self._cache.secret_masks.mask(project, users)

    def forget(self) -> None:
        self.election.check()
        if self._standing:
            raise ReconcilerError(
                "a server doesn't forget its cluster", "Remove the jobs and pools from the repo."
            )
        while not self._reconciler.remove_pods():
            self._cache.news.wait(1)
            self._cache.news.clear()
        self._state.clear()
