"""A replica's output, from the log of its Pod.

A kubelet rotates a log that has grown large, serves only the newest file, and doesn't say so. The time of a file's
first line tells the files apart, and each gets a range of offsets of its own. So a reader who is under way learns of
a rotation. For a new reader, a late first line may as well mean that the job was silent until then.
"""

from contextlib import suppress
from datetime import datetime

from reconciler.backends.attempt_logs import check_rank, no_such_attempt
from reconciler.backends.kubernetes import names, statuses
from reconciler.backends.kubernetes.annotations import pod_annotation
from reconciler.backends.kubernetes.api import KubeApi, Query, ignoring
from reconciler.backends.kubernetes.objects import Pod, seconds
from reconciler.backends.kubernetes.replicas import kept_attempts
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model.errors import ReconcilerError
from reconciler.wire.logs import LogChunk

_PIECE = 16 << 20  # more than a kubelet keeps by default
_FILE = 1 << 32  # the range of offsets that each log file gets
_PROMPT = 3  # seconds; a file whose first line is that close to the container's start is taken for its first
_SKIPPED = b"\n[reconciler: the kubelet has rotated this log, so some output may be missing here]\n"
_DOUBT = (
    "this log has no output from the job's first seconds: either there was none,"
    " or the kubelet has rotated the log and the earlier output is missing"
)


class PodLogs:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._at_end: tuple[str, int, bytes] | None = None  # a Pod's UID, its log's end and its last line
        self._seen_silent = (
            "",
            0,
        )  # a Pod's UID, and for how many seconds it is known to have printed nothing

    def read(self, state: StoredState, job: str, attempt: int, rank: int, offset: int) -> LogChunk:
        pod = self._find(state, job, attempt, rank)
        if pod is None or pod.status.phase == "Pending":
            return LogChunk(b"", offset)
        if cause := statuses.failed_init_container(pod) or statuses.cannot_run(pod):
            data = f"{cause}\n".encode()[offset:]
            return LogChunk(data, offset + len(data))
        # A log can't be read from an offset, so whoever follows one first asks whether it has grown.
        last_line = self._log(pod, {"tailLines": 1, "timestamps": "true"})
        if offset and self._at_end == (pod.metadata.uid, offset, last_line):
            return LogChunk(b"", offset)
        chunk, is_all = self._read_file(pod, offset)
        if is_all:
            self._at_end = (pod.metadata.uid, chunk.next_offset, last_line)
        return chunk

    def _read_file(self, pod: Pod, offset: int) -> tuple[LogChunk, bool]:
        """Also returns whether that reached the file's end."""
        number, position = divmod(offset, _FILE)
        delay = self._delay_of_first_line(pod)
        data = self._log(pod, {"limitBytes": position + _PIECE})
        if delay != self._delay_of_first_line(pod):  # it was rotated, or begun, just now
            return self._read_file(pod, offset)
        current = number if delay is None else 0 if delay < _PROMPT else delay
        if position and (current != number or len(data) < position):
            return LogChunk(_SKIPPED, (number + 1) * _FILE), False
        warning = _DOUBT if not offset and self._may_lack_beginning(pod, delay) else ""
        next_offset = current * _FILE + len(data) if data else offset
        return LogChunk(data[position:], next_offset, warning), len(data) < position + _PIECE

    def _delay_of_first_line(self, pod: Pod) -> int | None:
        """In whole seconds from the container's start. None if the file is empty."""
        stamp = self._log(pod, {"limitBytes": 64, "timestamps": "true"}).partition(b" ")[0]
        if not stamp:
            return None
        with suppress(ValueError):
            if began := statuses.began_at(pod):
                return max(int(datetime.fromisoformat(stamp.decode()).timestamp() - began), 0)
        return 0

    def _may_lack_beginning(self, pod: Pod, delay: int | None) -> bool:
        """Not if the file began soon after the container did, or after we last saw that it had printed nothing."""
        end, began, uid = statuses.exit_of(pod), statuses.began_at(pod), pod.metadata.uid
        if began is None:
            return False
        age = int(((end and seconds(end.finished_at)) or self._api.now()) - began)
        silence = age if delay is None else delay
        seen_uid, seen_for = self._seen_silent
        if silence >= _PROMPT + (seen_for if seen_uid == uid else 0):
            return True
        self._seen_silent = (uid, silence)
        return False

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
            kept = kept_attempts(state.job(job))
            raise ReconcilerError(
                f"attempt {attempt} of {job} has no output: its Pod is gone, or never started",
                f"The Pods of a job's last {kept} attempts are kept, unless somebody deletes them.",
            )
        return found
