"""Makes Nodes match their records: labels, taints, our cordon and drains. What others set there stays."""

import time
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from reconciler.backends.kubernetes import names
from reconciler.backends.kubernetes.marks import VERSION, NodeMark, annotation, node_mark
from reconciler.backends.kubernetes.objects import GuestPod, Node, NodeTaint, Pod
from reconciler.backends.kubernetes.replicas import Write
from reconciler.backends.kubernetes.resources import cards_of
from reconciler.backends.kubernetes.state import Contents
from reconciler.backends.kubernetes.view import View
from reconciler.model.records import NodeRecord

EVICT_EVERY = 3.0


def stays(pod: GuestPod | Pod) -> bool:
    """A drain leaves the Pods that would only come straight back."""
    about = pod.metadata
    return "kubernetes.io/config.mirror" in about.annotations or any(
        owner.kind == "DaemonSet" for owner in about.owner_references
    )


def is_anothers(mark: NodeMark, namespace: str) -> bool:
    return mark.namespace not in ("", namespace)


def applied_serial(mark: NodeMark, state: Contents) -> int:
    return mark.serial if mark.store == state.head.store else 0


def configure(view: View, state: Contents, node: Node) -> Iterator[Write]:
    """At most one write."""
    mark, record = node_mark(node), state.records.nodes.get(node.name)
    applied = applied_serial(mark, state)
    # A later serial is the work of a writer that has deposed us.
    if is_anothers(mark, view.api.namespace) or applied > state.records.counters.serial:
        return
    if record is None:
        if mark.namespace and mark.store == state.head.store:
            left = {key: node.metadata.labels.get(key) for key in mark.labels}
            released = NodeMark(VERSION, "", mark.store, mark.serial, left)
            yield partial(view.patch_node, node, {"annotations": annotation(released)}, {})
        return
    if not record.serial:
        return
    taints, new = _taints(node, mark, record)
    labels: dict[str, str | None] = {}
    if applied < record.serial:  # otherwise a label that differs is drift, which the planner has to see
        labels, new = _labels(node, new, record, state)
    reset = mark.reset if applied and record.phase == "resetting" else None
    new = replace(
        new,
        namespace=view.api.namespace,
        store=state.head.store,
        serial=record.serial,
        cards=cards_of(node, mark.cards),
        reset=reset,
        obstacles=mark.obstacles if record.phase in ("draining", "drained", "resetting") else {},
    )
    if new != mark or set(taints) != set(node.spec.taints):
        yield partial(
            view.patch_node, node, {"labels": labels, "annotations": annotation(new)}, {"taints": taints}
        )


def _labels(
    node: Node, mark: NodeMark, record: NodeRecord, state: Contents
) -> tuple[dict[str, str | None], NodeMark]:
    """A label that we stop setting gets back the value that we found, except that of a policy that is gone."""
    found = {key: mark.labels.get(key, node.metadata.labels.get(key)) for key in record.labels}
    dropped = {key: value for key, value in mark.labels.items() if key not in record.labels}
    if state.accepted:
        cluster = state.accepted.desired.cluster
        dropped |= dict.fromkeys(dropped.keys() & {cluster.placement_label})
        dropped.pop(cluster.schedule_label, None)  # deleting it wouldn't bring back the default
    return dropped | record.labels, replace(mark, labels=found)


def _taints(node: Node, mark: NodeMark, record: NodeRecord) -> tuple[list[NodeTaint], NodeMark]:
    wanted = {(each.key, each.effect): each for each in (*record.taints, *[names.CORDON] * record.cordoned)}
    present = {(each.key, each.effect): each for each in node.spec.taints}
    ours = {*mark.taints, (names.CORDON.key, names.CORDON.effect)}
    theirs = {(each.key, each.effect): each for each in mark.found_taints}
    theirs |= {key: each for key, each in present.items() if key not in ours}
    taints = dict(theirs)
    for key, each in wanted.items():
        same = key in present and present[key].value == each.value
        taints[key] = present[key] if same else NodeTaint(each.key, each.effect, each.value)
    covered = tuple(theirs[key] for key in sorted(theirs) if key in wanted)
    return list(taints.values()), replace(mark, taints=tuple(sorted(wanted)), found_taints=covered)


class Evictions:
    """Asks other people's Pods to leave draining nodes, again and again where a disruption budget says no."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._asked: dict[str, tuple[float, str]] = {}  # by UID: when, and the refusal

    def press(self, node: Node, guests: list[GuestPod | Pod]) -> None:
        now, obstacles = time.monotonic(), {}
        for pod in guests:
            uid = pod.metadata.uid
            if stays(pod) or pod.metadata.deletion_timestamp:
                continue
            if uid not in self._asked or now >= self._asked[uid][0] + EVICT_EVERY:
                self._asked[uid] = (now, self._view.evict(pod))
            if refusal := self._asked[uid][1]:
                obstacles[uid] = refusal
        mark = node_mark(node)
        if obstacles != mark.obstacles:  # kept on the Node, where `status` and `plan` find them too
            self._view.patch_node(node, {"annotations": annotation(replace(mark, obstacles=obstacles))}, {})

    def forget(self) -> None:
        self._asked.clear()
