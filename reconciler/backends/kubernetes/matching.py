"""One pass of the writer over the cluster: every write that brings Nodes and Pods nearer to the records."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from reconciler.backends.kubernetes import nodes, statuses
from reconciler.backends.kubernetes.marks import node_mark, pod_mark
from reconciler.backends.kubernetes.objects import Pod
from reconciler.backends.kubernetes.replicas import Replicas, Write, fix_deadlines
from reconciler.backends.kubernetes.resets import PodResetExecutor
from reconciler.backends.kubernetes.state import Contents, State
from reconciler.backends.kubernetes.view import Scene, View
from reconciler.model.errors import ReconcilerError

_AT_ONCE = 8


def _do(writes: list[Write]) -> list[ReconcilerError]:
    """Several at a time. One that fails holds up no other."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return [error for error in pool.map(_failure_of, writes) if error]


def _failure_of(write: Write) -> ReconcilerError | None:
    try:
        write()
    except ReconcilerError as error:
        return error
    return None


class Matcher:
    def __init__(self, view: View, state: State) -> None:
        self._view = view
        self._state = state
        self._evictions = nodes.Evictions(view)

    def match(self) -> float:
        """Returns when it should be done again, even if there is no news."""
        view, state = self._view, self._state.own()
        scene = view.scene(state.head.store)
        replicas = Replicas(view, state, scene)
        # In this order a Pod has its tolerations before a taint comes, and a taint is gone before a Pod comes.
        failures = _do(replicas.changes)
        failures += _do(
            [write for node in scene.nodes.values() for write in nodes.configure(view, state, node)]
        )
        failures += _do(replicas.starts)
        if replicas.launches or replicas.forgotten:
            self._state.note_launches(replicas.launches, replicas.forgotten)
            view.news.set()
        moves = list(self._transitions(state, view.scene(state.head.store)))
        failures += _do(moves)
        if failures:
            raise failures[0]
        if not moves:
            self._evictions.forget()
        return min(replicas.wake_at, time.time() + nodes.EVICT_EVERY if moves else math.inf)

    def _transitions(self, state: Contents, scene: Scene) -> Iterator[Write]:
        pods: defaultdict[str, list[Pod]] = defaultdict(list)
        for pod in scene.pods.values():
            mark = pod_mark(pod)
            pods[mark.node].append(pod)
            record = state.records.nodes.get(mark.node)
            wanted = record.order.serial if record and record.order and record.phase == "resetting" else 0
            is_spent = not mark.job and mark.serial != wanted and mark.serial <= state.records.counters.serial
            if is_spent and not pod.metadata.deletion_timestamp:
                yield partial(self._view.delete_pod, pod)
        for name, record in state.records.nodes.items():
            node = scene.nodes.get(name)
            if record.phase in ("steady", "failed") or node is None or not node.is_ready:
                continue
            if nodes.applied_serial(node_mark(node), state) != record.serial:
                continue  # not cordoned yet
            guests = scene.guests.get(name, [])
            if not all(map(nodes.stays, guests)):
                yield partial(self._evictions.press, node, guests)
            if record.phase == "resetting":
                yield PodResetExecutor(self._view, state, node, record, pods[name]).advance

    def leave(self) -> None:
        """For a writer that nobody is known to follow."""
        view, state = self._view, self._state.own()
        for _ in range(3):  # a Pod that has just been created changes under us
            if not (writes := list(fix_deadlines(view, state, view.scene(state.head.store)))):
                return
            if failures := _do(writes):
                raise failures[0]

    def remove_pods(self) -> bool:
        """Says whether all are gone."""
        pods = self._view.scene(self._state.own().head.store).pods.values()
        for pod in pods:
            if not pod.metadata.deletion_timestamp:
                self._view.delete_pod(pod)
            elif statuses.has_ended(pod) and pod.metadata.finalizers:
                self._view.patch_pod(pod, {"finalizers": []}, {})
        return not pods
