"""A replica's output, from the log of its Pod."""

from reconciler.backends.attempt_logs import check_rank, no_such_attempt
from reconciler.backends.kubernetes import names, statuses
from reconciler.backends.kubernetes.annotations import pod_annotation
from reconciler.backends.kubernetes.api import KubeApi, Query, ignoring
from reconciler.backends.kubernetes.objects import Pod
from reconciler.backends.kubernetes.replicas import KEPT_ATTEMPTS
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model.errors import ReconcilerError
from reconciler.wire.logs import LogChunk

_PIECE = 16 << 20  # more than a kubelet keeps by default
_LARGEST_LIMIT = (1 << 63) - 1


class PodLogs:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._at_end: tuple[str, int, bytes] | None = None  # a Pod's UID, its log's length and its last line

    def read(self, state: StoredState, job: str, attempt: int, rank: int, offset: int) -> LogChunk:
        pod = self._find(state, job, attempt, rank)
        if pod is None or pod.status.phase == "Pending":
            return LogChunk(b"", offset)
        if cause := statuses.failed_checkout(pod) or statuses.cannot_run(pod):
            data = f"{cause}\n".encode()[offset:]
            return LogChunk(data, offset + len(data))
        # A log can't be read from an offset, so whoever follows one first asks whether it has grown.
        last_line = self._log(pod, {"tailLines": 1, "timestamps": "true"})
        if self._at_end == (pod.metadata.uid, offset, last_line):
            return LogChunk(b"", offset)
        data = self._log(pod, {"limitBytes": min(offset + _PIECE, _LARGEST_LIMIT)})
        if len(data) < offset + _PIECE:
            self._at_end = (pod.metadata.uid, len(data), last_line)
        is_rotated = len(data) < offset
        return LogChunk(data if is_rotated else data[offset:], len(data))

    def _log(self, pod: Pod, query: Query) -> bytes:
        with ignoring(400):  # its container never started
            return self._api.pod_log(pod.name, query)
        return b""

    def _find(self, state: StoredState, job: str, attempt: int, rank: int) -> Pod | None:
        """None for a replica of the current attempt that has no Pod."""
        selector = {"labelSelector": f"{names.JOB_LABEL}={names.job_label(job)}"}
        listed, _ = self._api.list(self._api.path("pods"), Pod, selector)
        of_job = [(each, pod) for pod in listed if (each := pod_annotation(pod)).store == state.head.store]
        of_job = [(each, pod) for each, pod in of_job if each.job == job]
        record = state.records.jobs.get(job)
        serial = record.serial if record else max((each.job_serial for each, _ in of_job), default=0)
        pods = [(each, pod) for each, pod in of_job if (each.job_serial, each.attempt) == (serial, attempt)]
        current = record.attempt if record and record.attempts == attempt else None
        replicas = len(current.placements) if current else pods[0][0].replicas if pods else 0
        if not replicas and not (record and 0 < attempt <= record.attempts):
            raise no_such_attempt(job, attempt)
        if replicas:
            check_rank(job, attempt, rank, replicas)
        found = next((pod for annotation, pod in pods if annotation.rank == rank), None)
        if found is None and not current:
            raise ReconcilerError(
                f"attempt {attempt} of {job} has no output: its Pod is gone, or never started",
                f"The Pods of a job's last {KEPT_ATTEMPTS} attempts are kept, unless somebody deletes them.",
            )
        return found
