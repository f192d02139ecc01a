"""Reads each node's DCGM exporter, on threads of its own. One that is dead or slow only makes its node's use unknown.

In the cluster it connects to the exporter's Pod, which spares the API server. From outside it goes through the API
server's proxy.
"""

import logging
import threading
import time
from collections import defaultdict
from concurrent import futures
from contextlib import suppress

from reconciler.backends.kubernetes import resources
from reconciler.backends.kubernetes.annotations import node_annotation
from reconciler.backends.kubernetes.api import ApiError
from reconciler.backends.kubernetes.cluster_cache import ClusterCache
from reconciler.backends.kubernetes.dcgm_metrics import PodReplica, devices_in, node_use, sensor_readings
from reconciler.backends.kubernetes.objects import KubeNode, Pod
from reconciler.backends.kubernetes.pod_specs import settings_of
from reconciler.backends.kubernetes.replicas import replicas_of
from reconciler.backends.kubernetes.state import ConfigMapStore, StoredState
from reconciler.model.desired import DcgmExporter
from reconciler.model.errors import ReconcilerError
from reconciler.model.samples import SAMPLE_LIFETIME, SAMPLE_SECONDS, NodeSample

_TIMEOUT = 3.0
_AT_ONCE = 16
_MOST_BYTES = 4 << 20
_STUCK_AFTER = 300.0  # seconds with the very same figures

_log = logging.getLogger("reconciler")


class DcgmExporters:
    def __init__(self, cache: ClusterCache, state: ConfigMapStore) -> None:
        self._api = cache.api
        self._cache = cache
        self._state = state
        self._lock = threading.Lock()
        self._latest: dict[str, tuple[float, NodeSample]] = {}  # by node, with when it was read
        self._unchanged: dict[str, tuple[str, float]] = {}  # by node, its figures and since when
        self._reading: dict[str, futures.Future[None]] = {}
        self._failing: set[str] = set()  # nodes, and "" for the list of exporters
        self._workers = futures.ThreadPoolExecutor(_AT_ONCE, "dcgm")
        self._retriers = futures.ThreadPoolExecutor(
            _AT_ONCE, "dcgm-retry"
        )  # so that the dead keep no other waiting
        self._polling: threading.Event | None = None  # set to end it

    def latest(self) -> dict[str, NodeSample]:
        oldest = time.monotonic() - SAMPLE_LIFETIME
        with self._lock:
            return {node: sample for node, (at, sample) in self._latest.items() if at > oldest}

    def read_now(self) -> dict[str, NodeSample]:
        """For a single command: those that answer in time."""
        for late in futures.wait(self._begin_round(), 2 * _TIMEOUT).not_done:
            late.cancel()
        return self.latest()

    def keep_reading(self) -> None:
        """Until `stop`. Safe to repeat."""
        with self._lock:
            if self._polling is None:
                self._polling = threading.Event()
                threading.Thread(target=self._poll, args=(self._polling,), daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            if self._polling:
                self._polling.set()
            self._polling = None
            for each in self._reading.values():
                each.cancel()

    def _poll(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            began = time.monotonic()
            self._begin_round()
            stopped.wait(max(began + SAMPLE_SECONDS - time.monotonic(), 1))

    def _begin_round(self) -> list[futures.Future[None]]:
        try:
            state = self._state.read()
            settings = settings_of(state.accepted.desired.cluster).dcgm_exporter if state.accepted else None
            if settings is None:
                return []
            self._cache.refresh(watch=False)
            exporters, nodes = self._exporters(settings), self._cache.nodes.items()
        except ReconcilerError as error:
            self._note_failure("", f"can't find the DCGM exporters: {error.message}")
            return []
        self._failing.discard("")
        replicas = _replicas_by_node(state, self._api.namespace)
        with self._lock, suppress(RuntimeError):  # the process is exiting
            self._reading = {node: each for node, each in self._reading.items() if not each.done()}
            for node in nodes:
                if (pod := exporters.get(node.name)) and node.is_ready and node.name not in self._reading:
                    workers = self._retriers if node.name in self._failing else self._workers
                    self._reading[node.name] = workers.submit(
                        self._read, settings, pod, node, replicas[node.name]
                    )
            return list(self._reading.values())
        return []

    def _exporters(self, settings: DcgmExporter) -> dict[str, Pod]:
        """By node. Version 0 lets the API server answer from its cache."""
        query = {
            "labelSelector": settings.selector,
            "fieldSelector": "status.phase=Running",
            "resourceVersion": "0",
        }
        pods = self._api.list(f"/api/v1/namespaces/{settings.namespace}/pods", Pod, query)[0]
        if not pods:
            raise ReconcilerError(
                f"no running Pod in {settings.namespace} has the labels {settings.selector}"
            )
        return {each.spec.node_name: each for each in pods if not each.metadata.deletion_timestamp}

    def _read(self, settings: DcgmExporter, pod: Pod, node: KubeNode, replicas: list[PodReplica]) -> None:
        import urllib3

        try:
            if not (devices := devices_in(self._fetch(settings, pod))):
                raise ReconcilerError("it has none of the metrics of GPUs' use")
            if self._is_stuck(node.name, sensor_readings(devices)):
                raise ReconcilerError("its figures have stopped changing; restart its Pod")
        except (ReconcilerError, urllib3.exceptions.HTTPError, OSError) as error:
            cause = error.message if isinstance(error, ReconcilerError) else error
            self._note_failure(node.name, f"can't read the DCGM exporter of {node.name}: {cause}")
            return
        gpus, parts = node_use(devices, resources.gpus_of(node, node_annotation(node).cards).count, replicas)
        sample = NodeSample(round(self._api.now(), 3), SAMPLE_SECONDS, gpus, parts)
        with self._lock:
            self._latest[node.name] = time.monotonic(), sample
            self._failing.discard(node.name)

    def _is_stuck(self, node: str, readings: str) -> bool:
        """An exporter that has lost DCGM goes on serving its last figures, which may be those of idle GPUs."""
        now = time.monotonic()
        last, since = self._unchanged.get(node, ("", now))
        if not readings or readings != last:
            self._unchanged[node] = readings, now
            return False
        return now - since > _STUCK_AFTER

    def _fetch(self, settings: DcgmExporter, pod: Pod) -> str:
        """Not through `KubeApi`, which would retry, and would take the exporter's clock for the cluster's."""
        import urllib3

        credentials, address = self._api.credentials, pod.status.pod_ip
        if not address:
            raise ReconcilerError("its Pod has no address")
        if credentials.is_in_cluster:
            host = f"[{address}]" if ":" in address else address
            pool, url, headers = urllib3.PoolManager(), f"http://{host}:{settings.port}/metrics", {}
        else:
            path = f"/api/v1/namespaces/{settings.namespace}/pods/{pod.name}:{settings.port}/proxy/metrics"
            pool, url, headers = credentials.pool, self._api.server + path, credentials.headers()
        until, body = time.monotonic() + _TIMEOUT, b""
        response = pool.request(
            "GET",
            url,
            headers=headers,
            timeout=_TIMEOUT,
            retries=False,
            redirect=False,
            preload_content=False,
        )
        try:
            while more := response.read1(1 << 16):
                body += more
                if len(body) > _MOST_BYTES or time.monotonic() > until:
                    response.close()
                    raise ReconcilerError("its answer is too long, or too slow")
        finally:
            response.release_conn()
        if response.status != 200:
            raise ReconcilerError(ApiError("", response.status, body).reason)
        return body.decode(errors="replace")

    def _note_failure(self, node: str, text: str) -> None:
        with self._lock:
            self._latest.pop(node, None)
            is_new = node not in self._failing
            self._failing.add(node)
        if is_new:
            _log.warning(text)


def _replicas_by_node(state: StoredState, namespace: str) -> defaultdict[str, list[PodReplica]]:
    found = defaultdict(list)
    for each in replicas_of(state):
        gpus, shares = each.attempt.placements[each.rank].gpus, each.attempt.request.mode.startswith("memory")
        found[each.node].append(PodReplica(f"{namespace}/{each.name}", *each.key, gpus, shares))
    return found
