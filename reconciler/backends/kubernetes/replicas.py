"""Makes our Pods match the records' attempts. Each replica is started at most once.

A finalizer keeps a Pod, and so its exit status, until its end is in the records. After that it stays only for
its log.
"""

import math
import threading
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from reconciler.agent.settings import OWN_FOLDER
from reconciler.backends.kubernetes import names, pod_settings, pod_specs, record_copies, statuses, volumes
from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation, encoded, pod_annotation
from reconciler.backends.kubernetes.api import ApiError
from reconciler.backends.kubernetes.cluster_cache import ClusterCache, ClusterObjects
from reconciler.backends.kubernetes.folder_claims import FolderPlaces, claim_manifest
from reconciler.backends.kubernetes.objects import Pod, seconds
from reconciler.backends.kubernetes.state import Launches, StoredState
from reconciler.backends.kubernetes.upload_volumes import upload_volume
from reconciler.model.jobs import Job, project_of
from reconciler.model.node_reports import ReplicaStatus
from reconciler.model.records import JobAttempt, JobRecord
from reconciler.wire.versions import Json

KEPT_ATTEMPTS = 3
KEPT_ATTEMPTS_WITH_CRON = 20  # each may be the only log of a run
REPORT_SECONDS = 10.0  # for a kubelet to say that a Pod has ended, once its grace period is over
_READER_KEPT = 60.0

Write = Callable[[], object]


class AssignedReplica(NamedTuple):
    """A replica that the records have placed on a node. Its Pod may not exist yet."""

    name: str  # of its Pod
    job: Job | None  # as it is wanted now
    record: JobRecord
    attempt: JobAttempt
    rank: int

    @property
    def key(self) -> tuple[int, int]:
        return self.attempt.serial, self.rank

    @property
    def node(self) -> str:
        return self.attempt.placements[self.rank].node

    @property
    def may_start(self) -> bool:
        """Rank 0 resolves the `source`, and the others wait for its commit."""
        if self.job is None or self.job.run_hash != self.attempt.run_hash:
            return False
        return bool(self.rank == 0 or self.record.commit or not self.job.launch.source)


def replicas_of(state: StoredState) -> Iterator[AssignedReplica]:
    for job_id, record in state.records.jobs.items():
        if attempt := record.attempt:
            for rank in range(len(attempt.placements)):
                name = names.replica_pod(job_id, state.head.store, attempt.serial, rank)
                yield AssignedReplica(name, state.job(job_id), record, attempt, rank)


def replica_status(
    cache: ClusterCache, state: StoredState, objects: ClusterObjects, replica: AssignedReplica
) -> ReplicaStatus | None:
    if end := state.launches.get(replica.name):
        return end
    pod, was_created = objects.pods.get(replica.name), replica.name in state.launches
    if pod is None and was_created:
        pod = cache.fetch_pod(replica.name)  # the cache may lag, so ask the API server
    if pod:
        status = statuses.status_of(pod, deleted_live=cache.was_deleted_live(pod))
        if statuses.failed_checkout(pod):  # the message quotes its output, cut to some length
            mask = cache.secret_masks.mask(project_of(pod_annotation(pod).job))
            return replace(status, message=mask.cover_text(status.message, cut_end=len(status.message) > 500))
        return status
    return ReplicaStatus(*replica.key, "vanished", message="its Pod was deleted") if was_created else None


def loses_folders(state: StoredState, objects: ClusterObjects) -> bool:
    """Whether an unfinished job saves its work in a folder that ends with its Pod.

    Such a Pod was made by an earlier release, or where the cluster forbids host paths.
    """
    for about in map(pod_annotation, objects.pods.values()):
        job = None if about.keeps_folder else state.job(about.job)
        if job and job.terms.checkpoint_every and not job.launch.has_outside_storage:
            record = state.records.jobs.get(about.job)
            if (
                record
                and not record.outcome
                and (record.serial, record.attempts) == (about.job_serial, about.attempt)
            ):
                return True
    return False


class PodWrites:
    """The writes that would make our Pods match the records now. The caller runs them, in order with the Nodes'."""

    def __init__(self, cache: ClusterCache, state: StoredState, objects: ClusterObjects) -> None:
        self._cache, self._state, self._objects = cache, state, objects
        self._now = cache.api.now()
        self.launches: Launches = {}
        self.changes: list[Write] = []
        self.starts: list[Write] = []
        self.wake_at = math.inf
        self._lock = threading.Lock()
        self._upload_volumes: dict[tuple[str, str], Json] = {}
        self._current = {each.name: each for each in replicas_of(state)}
        self.forgotten = state.launches.keys() - self._current.keys()
        for replica in self._current.values():
            self._follow(replica)
        self._clean_up()

    def _follow(self, replica: AssignedReplica) -> None:
        name, attempt, job = replica.name, replica.attempt, replica.job
        if self._state.launches.get(name):
            return
        status = replica_status(self._cache, self._state, self._objects, replica)
        if status is None:
            if attempt.stop:
                self.changes.append(partial(self._cancel, replica))
            elif job and replica.may_start and replica.node in self._objects.nodes:
                self.starts.append(partial(self._start, replica, job))
        elif status.state != "running":
            self.launches[name] = status
        elif pod := self._objects.pods.get(name):
            if name not in self._state.launches:
                self.launches[name] = None
            self._update_running(replica, pod)

    def _cancel(self, replica: AssignedReplica) -> None:
        if not self._cache.fetch_pod(replica.name):  # its creation may have got through with no answer
            self.launches[replica.name] = ReplicaStatus(*replica.key, "exited", interrupted=True)
        self._cache.news.set()

    def _start(self, replica: AssignedReplica, job: Job) -> None:
        namespace, facts = self._cache.api.namespace, self._facts
        try:
            if len(replica.attempt.placements) > 1:
                self._cache.ensure_service(pod_specs.gang_service(namespace))
            if job.launch.secrets:
                self._cache.secret_masks.note(job.project)
            self._create(replica, job, facts, self._claim(replica, job))
            self.launches[replica.name] = None
        except ApiError as error:
            may_pass = error.code in (401, 429) or error.code >= 500
            if may_pass and self._now < replica.attempt.started_at + statuses.STUCK_SECONDS:
                raise
            if not self._cache.fetch_pod(replica.name):
                message = f"Kubernetes refused its Pod: {error.reason}"
                self.launches[replica.name] = ReplicaStatus(*replica.key, "refused", message=message)

    @cached_property
    def _facts(self) -> pod_specs.ClusterFacts:
        api, ours = self._cache.api, ((pod_annotation(pod), pod) for pod in self._objects.pods.values())
        bare = {about.image for about, pod in ours if about.borrowed_image or statuses.lacks_shell(pod)}
        defaulted = self._cache.prerequisites.defaulted()
        return pod_specs.ClusterFacts(api.namespace, pod_settings.runtime_classes(api), bare, defaulted)

    @cached_property
    def _places(self) -> FolderPlaces:
        assert self._state.accepted
        return self._cache.folder_places(
            self._state.accepted.desired.cluster, self._state.head.store, self._objects
        )

    def _claim(self, replica: AssignedReplica, job: Job) -> str:
        """The one for its working folder, which is made if need be. Empty where it uses none."""
        places, record, rank = self._places, replica.record, replica.rank
        if not (volumes.is_free(OWN_FOLDER, job.launch) and places.uses_claims(record, rank)):
            return ""
        existing = places.claim_for(record, rank, self._objects.nodes[replica.node])
        if existing or places.settings is None:
            return existing
        store, serial = self._state.head.store, replica.attempt.serial
        name = names.folder_claim(job.id, store, serial, rank)
        about = PodAnnotation(
            VERSION, store, replica.node, serial, job.id, record.serial, rank=rank, claim=name
        )
        self._cache.create_claim(claim_manifest(self._cache.api.namespace, about, places.settings))
        return name

    def _create(self, replica: AssignedReplica, job: Job, facts: pod_specs.ClusterFacts, claim: str) -> None:
        """Where a policy forbids what we add to its Pod, the job runs without: first its folder, then the checks."""
        node, upload = self._objects.nodes[replica.node], self._upload_volume(job)
        body = pod_specs.replica_pod(self._state, job, replica.rank, node, facts, upload, claim)
        body["metadata"]["annotations"] |= self._record_copy(job.id)
        try:
            self._cache.create_pod(body)
        except ApiError as error:
            if not (error.is_by_policy and facts.allows_checks):
                raise
            if facts.allows_folders:
                self._create(replica, job, facts._replace(allows_folders=False), claim)
            else:
                self._create(replica, job, facts._replace(allows_checks=False), claim)

    def _upload_volume(self, job: Job) -> Json | None:
        """Looked up once in a pass, as a sweep's Pods all have the same."""
        if not job.launch.upload:
            return None
        key = job.project, job.launch.upload
        with self._lock:
            if key not in self._upload_volumes:
                self._upload_volumes[key] = upload_volume(self._cache.api, *key)
            return self._upload_volumes[key]

    def _record_copy(self, job: str) -> dict[str, str]:
        return record_copies.for_pod(self._cache.api.namespace, self._state.head, job, self._state.records)

    def _update_running(self, replica: AssignedReplica, pod: Pod) -> None:
        attempt, grace = replica.attempt, pod_specs.grace_seconds(replica.attempt.grace_period)
        start_deadline = statuses.start_deadline(pod) if statuses.is_starting(pod) else math.inf
        stop = partial(self._stop, pod, grace)
        if pod_annotation(pod).stop:
            self._finish_stopping(pod, grace)
        elif attempt.stop:
            self.changes.append(partial(stop, "timeout" if attempt.stop == "timeout" else "ordered"))
        elif self._now >= start_deadline:
            self.changes.append(partial(stop, "refused", statuses.why_not_started(pod)))
        else:
            self.wake_at = min(self.wake_at, start_deadline)
            noted, spec = statuses.noted_obstacle(pod, self._now), self._new_tolerations(pod, replica.job)
            if noted or spec:
                metadata = {"annotations": encoded(noted)} if noted else {}
                self.changes.append(partial(self._cache.patch_pod, pod, metadata, spec))

    def _new_tolerations(self, pod: Pod, job: Job | None) -> Json:
        """Without this, a commit that adds a NoExecute taint together with its toleration would evict the job."""
        accepted = self._state.accepted
        wanted = pod_specs.tolerations_of(job, accepted.desired.cluster) if job and accepted else []
        added = [each for each in wanted if each not in pod.spec.tolerations]
        return {"tolerations": [*pod.spec.tolerations, *added]} if added else {}

    def _stop(
        self, pod: Pod, grace: int, why: Literal["ordered", "timeout", "refused"], cause: str = ""
    ) -> None:
        """Sets a deadline in the past: the kubelet then stops the Pod as a deletion would, but its log is kept."""
        annotation = replace(pod_annotation(pod), stop=why, cause=cause, stopped_at=self._now)
        metadata, by_deadline = {"annotations": encoded(annotation)}, not self._needs_deletion(pod, grace)
        marked = self._cache.patch_pod(pod, metadata, {"activeDeadlineSeconds": 1} if by_deadline else {})
        if marked and not by_deadline:
            self._cache.delete_pod(marked, grace)

    def _finish_stopping(self, pod: Pod, grace: int) -> None:
        """Deletes a Pod that its deadline didn't stop: not every kubelet obeys one."""
        if pod.metadata.deletion_timestamp:
            return
        overdue = pod_annotation(pod).stopped_at + grace + REPORT_SECONDS
        if self._needs_deletion(pod, grace) or pod.spec.active_deadline_seconds != 1 or self._now >= overdue:
            self.changes.append(partial(self._cache.delete_pod, pod, grace))
        else:
            self.wake_at = min(self.wake_at, overdue)

    def _needs_deletion(self, pod: Pod, grace: int) -> bool:
        """Whether to stop it by deletion: it has no log to keep, or it needs a new grace period."""
        node = self._objects.nodes.get(pod.spec.node_name)
        has_log = node is not None and node.serves_logs and pod.status.phase != "Pending"
        return not has_log or pod.spec.termination_grace_period_seconds != grace

    def _clean_up(self) -> None:
        """Stops, releases and in time deletes the Pods of attempts that are over."""
        records = self._state.records
        for pod in self._objects.pods.values():
            annotation = pod_annotation(pod)
            # A later serial is the work of a newer leader.
            if pod.name in self._current or not annotation.job or annotation.serial > records.counters.serial:
                continue
            grace = pod.spec.termination_grace_period_seconds
            if statuses.has_ended(pod):
                record, job = records.jobs.get(annotation.job), self._state.job(annotation.job)
                self._release(pod, keep=not _is_superseded(annotation, record, job))
            elif annotation.stop:
                self._finish_stopping(pod, pod.metadata.deletion_grace_period_seconds or grace)
            else:
                self.changes.append(partial(self._stop, pod, grace, "ordered"))
        for pod in self._objects.orphans:
            self._release(pod, keep=True)
        for pod in self._objects.readers:  # whoever opened it has died, or is about to read why it failed
            if statuses.has_ended(pod) and not pod.metadata.deletion_timestamp:
                due = (seconds(pod.metadata.creation_timestamp) or 0) + _READER_KEPT
                if self._now >= due:
                    self.changes.append(partial(self._cache.delete_pod, pod))
                else:
                    self.wake_at = min(self.wake_at, due)

    def _release(self, pod: Pod, keep: bool) -> None:
        self._cache.deleted_live.discard(pod.metadata.uid)
        about = pod_annotation(pod)
        is_ours = about.store == self._state.head.store
        outcome = self._outcome_to_copy(about) if is_ours else about.outcome
        if names.FINALIZER in pod.metadata.finalizers or outcome != about.outcome:
            others = [each for each in pod.metadata.finalizers if each != names.FINALIZER]
            copy = self._record_copy(about.job) if is_ours else {}
            if outcome != about.outcome:
                copy |= encoded(replace(about, outcome=outcome))
            metadata = {"finalizers": others, "annotations": copy}
            self.changes.append(partial(self._cache.patch_pod, pod, metadata, {}))
        elif not keep and not pod.metadata.deletion_timestamp:
            self.changes.append(partial(self._cache.delete_pod, pod))

    def _outcome_to_copy(self, about: PodAnnotation) -> str:
        """A job may be cancelled between attempts. If its last Pod's copy missed that, a rebuild could run it again."""
        records = self._state.records
        record = records.jobs.get(about.job) if about.job in records.submissions else None
        if record and (record.serial, record.attempts) == (about.job_serial, about.attempt):
            return record.outcome or ""
        return about.outcome


def kept_attempts(job: Job | None) -> int:
    return KEPT_ATTEMPTS_WITH_CRON if job and job.cron else KEPT_ATTEMPTS


def _is_superseded(annotation: PodAnnotation, record: JobRecord | None, job: Job | None) -> bool:
    """Only a job's later attempts push its Pods out. Those of a removed job stay until `gc`."""
    if record is None or record.serial != annotation.job_serial:
        return False
    return annotation.attempt <= record.attempts - kept_attempts(job)
