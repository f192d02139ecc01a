"""Makes the cluster's Nodes and Pods match the records, as a Kubernetes controller does.

Each pass compares the cached objects with the records and makes the writes that are missing. A write names the
version that it read, so it fails if the object has changed since, and the next pass decides again.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from reconciler.backends.kubernetes import deadlines, nodes, statuses
from reconciler.backends.kubernetes.annotations import node_annotation, pod_annotation
from reconciler.backends.kubernetes.checks import NodeChecks, is_stuck_check
from reconciler.backends.kubernetes.cluster_cache import ClusterCache, ClusterObjects
from reconciler.backends.kubernetes.names import COPY_ANNOTATION, FINALIZER
from reconciler.backends.kubernetes.objects import Pod
from reconciler.backends.kubernetes.record_copies import NodeCopies
from reconciler.backends.kubernetes.replicas import PodWrites, Write
from reconciler.backends.kubernetes.resets import PodResetExecutor
from reconciler.backends.kubernetes.state import ConfigMapStore, StoredState
from reconciler.model.errors import ReconcilerError

_AT_ONCE = 8


def run_all(writes: list[Write]) -> list[ReconcilerError]:
    """Several at a time. One that fails holds up no other."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return [error for error in pool.map(_failure_of, writes) if error]


def _failure_of(write: Write) -> ReconcilerError | None:
    try:
        write()
    except ReconcilerError as error:
        return error
    return None


class ClusterReconciler:
    """Compares Nodes and Pods with the records, and writes what is missing. Only the lease's holder may use it."""

    def __init__(self, cache: ClusterCache, state: ConfigMapStore) -> None:
        self._cache = cache
        self._state = state
        self._evictions = nodes.Evictions(cache)
        self._copies = NodeCopies(cache.api.namespace)
        self.checks = NodeChecks(cache)

    def match(self) -> float:
        """Returns when the next pass is due, even if nothing changes."""
        cache, state = self._cache, self._state.own()
        objects = cache.objects_of(state.head.store)
        replicas = PodWrites(cache, state, objects)
        # The order matters: tolerations are added before their taint, and a taint is lifted before a start.
        failures = run_all(replicas.changes)
        failures += run_all(list(self._node_writes(state, objects)))
        failures += run_all(replicas.starts)
        if replicas.launches or replicas.forgotten:
            self._state.note_launches(replicas.launches, replicas.forgotten)
            cache.news.set()
        failures += run_all(list(self.checks.writes(state, objects)))
        moves = list(self._transitions(state, cache.objects_of(state.head.store)))
        failures += run_all(moves)
        if failures:
            raise failures[0]
        if not moves:
            self._evictions.forget()
        next_eviction = cache.api.now() + nodes.EVICT_EVERY if moves else math.inf
        return min(replicas.wake_at, self.checks.wake_at, next_eviction)

    def _node_writes(self, state: StoredState, objects: ClusterObjects) -> Iterator[Write]:
        uncopied = {
            pod_annotation(pod).job
            for pod in objects.pods.values()
            if FINALIZER in pod.metadata.finalizers and COPY_ANNOTATION not in pod.metadata.annotations
        }
        managed = nodes.managed(self._cache, state, objects.nodes)
        copies = self._copies.texts(state.head, state.records, managed, uncopied)
        for name, node in objects.nodes.items():
            yield from nodes.configure(self._cache, state, node, copies.get(name))

    def _transitions(self, state: StoredState, objects: ClusterObjects) -> Iterator[Write]:
        pods: defaultdict[str, list[Pod]] = defaultdict(list)
        for pod in objects.pods.values():
            annotation = pod_annotation(pod)
            if not is_stuck_check(pod, self._cache.api.now()):
                pods[annotation.node].append(pod)
            record = state.records.nodes.get(annotation.node)
            wanted = record.order.serial if record and record.order and record.phase == "resetting" else 0
            is_newer_leaders = annotation.serial > state.records.counters.serial
            is_hook = not (annotation.job or annotation.check)
            is_old_hook = is_hook and annotation.serial != wanted and not is_newer_leaders
            if is_old_hook and not pod.metadata.deletion_timestamp:
                yield partial(self._cache.delete_pod, pod)
        for name, record in state.records.nodes.items():
            node = objects.nodes.get(name)
            if record.phase in ("steady", "failed") or node is None or not node.is_ready:
                continue
            if nodes.applied_serial(node_annotation(node), state) != record.serial:
                continue  # not cordoned yet
            if leaving := nodes.due_for_eviction(record, objects.guests.get(name, [])):
                yield partial(self._evictions.evict, node, leaving)
            if record.phase == "resetting":
                yield PodResetExecutor(self._cache, state, node, record, pods[name]).advance

    def leave(self) -> None:
        """Leaves timeouts to the kubelets, for when this process exits and no server takes over."""
        cache, state = self._cache, self._state.own()
        store = state.head.store
        until = time.monotonic() + deadlines.QUICK_START
        while time.monotonic() < until and deadlines.is_about_to_begin(state, cache.objects_of(store)):
            cache.news.wait(0.5)
            cache.news.clear()
        for _ in range(3):  # a Pod that has just been created changes under us
            if not (writes := list(deadlines.fix_deadlines(cache, state, cache.objects_of(store)))):
                return
            if failures := run_all(writes):
                raise failures[0]

    def remove_pods(self) -> bool:
        """Deletes all our Pods, and returns whether they are gone."""
        pods = self._cache.objects_of(self._state.own().head.store).pods.values()
        for pod in pods:
            if not pod.metadata.deletion_timestamp:
                self._cache.delete_pod(pod)
            elif statuses.has_ended(pod) and pod.metadata.finalizers:
                self._cache.patch_pod(pod, {"finalizers": []}, {})
        return not pods
