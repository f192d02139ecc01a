"""Makes Nodes match their records: labels, taints, our cordon and drains. What others set there stays."""

import time
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from reconciler.backends.kubernetes import names
from reconciler.backends.kubernetes.annotations import VERSION, NodeAnnotation, node_annotation
from reconciler.backends.kubernetes.cluster_cache import ClusterCache
from reconciler.backends.kubernetes.objects import GuestPod, KubeNode, NodeTaint, Pod
from reconciler.backends.kubernetes.replicas import Write
from reconciler.backends.kubernetes.resources import gpus_of
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model.records import NodeRecord

EVICT_EVERY = 3.0


def survives_drain(pod: GuestPod | Pod) -> bool:
    """Static and DaemonSet Pods aren't evicted, since they would come straight back."""
    about = pod.metadata
    return "kubernetes.io/config.mirror" in about.annotations or any(
        owner.kind == "DaemonSet" for owner in about.owner_references
    )


def is_foreign(annotation: NodeAnnotation, namespace: str) -> bool:
    return annotation.namespace not in ("", namespace)


def applied_serial(annotation: NodeAnnotation, state: StoredState) -> int:
    return annotation.serial if annotation.store == state.head.store else 0


def configure(cache: ClusterCache, state: StoredState, node: KubeNode) -> Iterator[Write]:
    """Yields the one write, if any, that gives the Node its record's labels and taints."""
    annotation, record = node_annotation(node), state.records.nodes.get(node.name)
    applied = applied_serial(annotation, state)
    # A later serial is the work of a newer leader.
    if is_foreign(annotation, cache.api.namespace) or applied > state.records.counters.serial:
        return
    if record is None:
        if annotation.namespace and annotation.store == state.head.store:
            left = {key: node.metadata.labels.get(key) for key in annotation.labels}
            released = NodeAnnotation(VERSION, "", annotation.store, annotation.serial, left)
            yield partial(cache.patch_node, node, released)
        return
    if not record.serial:
        return
    taints, new = _taints(node, annotation, record)
    labels: dict[str, str | None] = {}
    if applied < record.serial:  # otherwise a label that differs is drift, which the planner has to see
        labels, new = _labels(node, new, record, state)
    reset = annotation.reset if applied and record.phase == "resetting" else None
    new = replace(
        new,
        namespace=cache.api.namespace,
        store=state.head.store,
        serial=record.serial,
        cards=gpus_of(node, annotation.cards),
        reset=reset,
        obstacles=annotation.obstacles if record.phase in ("draining", "drained", "resetting") else {},
    )
    if new != annotation or set(taints) != set(node.spec.taints):
        yield partial(cache.patch_node, node, new, labels, taints=taints)


def _labels(
    node: KubeNode, annotation: NodeAnnotation, record: NodeRecord, state: StoredState
) -> tuple[dict[str, str | None], NodeAnnotation]:
    """A label that we stop setting gets its original value back, except for the policy's two labels."""
    found = {key: annotation.labels.get(key, node.metadata.labels.get(key)) for key in record.labels}
    dropped = {key: value for key, value in annotation.labels.items() if key not in record.labels}
    if state.accepted:
        cluster = state.accepted.desired.cluster
        dropped |= dict.fromkeys(dropped.keys() & {cluster.placement_label})
        dropped.pop(cluster.schedule_label, None)  # deleting it wouldn't bring back the default
    return dropped | record.labels, replace(annotation, labels=found)


def _taints(
    node: KubeNode, annotation: NodeAnnotation, record: NodeRecord
) -> tuple[list[NodeTaint], NodeAnnotation]:
    wanted = {(each.key, each.effect): each for each in (*record.taints, *[names.CORDON] * record.cordoned)}
    present = {(each.key, each.effect): each for each in node.spec.taints}
    ours = {*annotation.taints, (names.CORDON.key, names.CORDON.effect)}
    theirs = {(each.key, each.effect): each for each in annotation.found_taints}
    theirs |= {key: each for key, each in present.items() if key not in ours}
    taints = dict(theirs)
    for key, each in wanted.items():
        same = key in present and present[key].value == each.value
        taints[key] = present[key] if same else NodeTaint(each.key, each.effect, each.value)
    covered = tuple(theirs[key] for key in sorted(theirs) if key in wanted)
    return list(taints.values()), replace(annotation, taints=tuple(sorted(wanted)), found_taints=covered)


class Evictions:
    """Asks other people's Pods to leave draining nodes, again and again where a disruption budget says no."""

    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache
        self._asked: dict[str, tuple[float, str]] = {}  # by UID: when, and the refusal

    def evict(self, node: KubeNode, guests: list[GuestPod | Pod]) -> None:
        now, obstacles = time.monotonic(), {}
        for pod in guests:
            uid = pod.metadata.uid
            if survives_drain(pod) or pod.metadata.deletion_timestamp:
                continue
            if uid not in self._asked or now >= self._asked[uid][0] + EVICT_EVERY:
                self._asked[uid] = (now, self._cache.evict(pod))
            if refusal := self._asked[uid][1]:
                obstacles[uid] = refusal
        annotation = node_annotation(node)
        if obstacles != annotation.obstacles:  # kept on the Node, where `status` and `plan` find them too
            self._cache.patch_node(node, replace(annotation, obstacles=obstacles))

    def forget(self) -> None:
        self._asked.clear()
