"""Puts a Node, and the Pods on it, in the terms that the planner knows."""

import math
from collections import defaultdict
from fractions import Fraction
from typing import cast

from msgspec.structs import replace

from reconciler.backends.kubernetes import names, resources, statuses
from reconciler.backends.kubernetes.marks import NodeMark, node_mark, pod_mark
from reconciler.backends.kubernetes.nodes import applied_serial, is_anothers, stays
from reconciler.backends.kubernetes.objects import GuestPod, Node, Pod, quantity, seconds
from reconciler.backends.kubernetes.pod_specs import settings_of
from reconciler.backends.kubernetes.replicas import replica_status, replicas_of
from reconciler.backends.kubernetes.state import Contents
from reconciler.backends.kubernetes.view import Scene, View
from reconciler.model.desired import Cluster
from reconciler.model.hardware import Hardware
from reconciler.model.records import NodeRecord
from reconciler.model.reports import ForeignProcess, Guest, NodeReport, ReplicaStatus
from reconciler.model.taints import Effect, Taint

PLUGIN_SECONDS = 120.0  # how long a device plugin may take to follow a new policy label
_OVERDUE = 60.0
_SAID_OTHERWISE = (names.CORDON.key, "node.kubernetes.io/unschedulable")


def reports(view: View, state: Contents, scene: Scene, cluster: Cluster, now: float) -> dict[str, NodeReport]:
    replicas: defaultdict[str, list[ReplicaStatus]] = defaultdict(list)
    booked: defaultdict[str, set[int]] = defaultdict(set)
    current = set()
    for replica in replicas_of(state):
        current.add(replica.name)
        status = replica_status(view, state, scene, replica)
        if status:
            replicas[replica.node].append(status)
        if status is None or status.state == "running":
            booked[replica.node].update(replica.attempt.placements[replica.rank].gpus)
    for pod in scene.pods.values():
        if pod.name not in current and (left_over := pod_mark(pod)).job and not statuses.has_ended(pod):
            replicas[left_over.node].append(statuses.status_of(pod, disturbed=False))
    found = {}
    for name, node in scene.nodes.items():
        mark, record = node_mark(node), state.records.nodes.get(name)
        hardware = _hardware(node, mark, record, cluster, booked[name], now)
        report = _report(
            node, mark, hardware, view.api.namespace, applied_serial(mark, state), replicas[name]
        )
        found[name] = _with_guests(report, node, mark, scene.guests.get(name, []), booked[name], now)
    return found


def _hardware(
    node: Node, mark: NodeMark, record: NodeRecord | None, cluster: Cluster, booked: set[int], now: float
) -> Hardware:
    cards = resources.cards_of(node, mark.cards)
    usable, resource = cards.count, ""
    if record is None or (record.pool and not record.cordoned and now > record.since + PLUGIN_SECONDS):
        schedule = (
            record.policy.schedule if record else node.metadata.labels.get(cluster.schedule_label, "default")
        )
        profiles = record.policy.mig_profiles if record else ()
        usable, resource = resources.offered(node, cards, settings_of(cluster).resources, schedule, profiles)
    missing = _unbooked(cards.count, booked)[: max(cards.count - usable, 0)]
    faults = (
        f"the node doesn't offer it as {resource}" if at in missing else "" for at in range(cards.count)
    )
    return resources.hardware_of(node, cards, tuple(faults))


def _unbooked(count: int, booked: set[int]) -> list[int]:
    """Kubernetes doesn't say which GPU is which, so what isn't free is shown on those that no job of ours has."""
    return sorted(range(count), key=lambda at: (at in booked, -at))


def _report(
    node: Node, mark: NodeMark, hardware: Hardware, namespace: str, serial: int, replicas: list[ReplicaStatus]
) -> NodeReport:
    labels, ready = node.metadata.labels, node.readiness
    # A pool's selector sees the labels as we found them, so that nothing we set moves a node between pools.
    found = {key: value for key, value in (labels | mark.labels).items() if value is not None}
    theirs = [each for each in node.spec.taints if (each.key, each.effect) not in mark.taints]
    problem = "" if ready.status == "True" else ready.message or ready.reason or "its kubelet isn't ready"
    if is_anothers(mark, namespace):
        problem = f"it is managed from the namespace {mark.namespace}"
    return NodeReport(
        hardware,
        found,
        address=node.name,
        serial=serial,
        replicas=tuple(replicas),
        reset=mark.reset.status if mark.reset and serial else None,
        ready=not problem,
        problem=problem,
        silent_since=seconds(ready.last_transition_time) if ready.status == "Unknown" else None,
        carried_labels={key: labels[key] for key in mark.labels if key in labels},
        taints=tuple(
            Taint(each.key, each.value, cast(Effect, each.effect))
            for each in theirs
            if each.key not in _SAID_OTHERWISE
        ),
        cordoned=node.spec.unschedulable,
    )


def _with_guests(
    report: NodeReport, node: Node, mark: NodeMark, pods: list[GuestPod | Pod], booked: set[int], now: float
) -> NodeReport:
    hardware, allocatable = report.hardware, node.status.allocatable
    cpu = hardware.cpu - quantity(allocatable.get("cpu", ""), 1000)
    memory = hardware.memory - quantity(allocatable.get("memory", ""))
    free = [at for at in _unbooked(len(hardware.gpus), booked) if not hardware.gpus[at].fault] if pods else []
    taken: Fraction | int = 0
    guests, foreign = [], list[ForeignProcess]()
    for pod in sorted(pods, key=lambda each: (each.metadata.namespace, each.name)):
        amounts, name = resources.requested(pod.spec), f"{pod.metadata.namespace}/{pod.name}"
        share = resources.gpus_in(amounts, hardware)
        gpus = tuple(free[math.floor(taken) : math.ceil(taken + share)]) if share else ()
        taken += share
        if stays(pod):
            cpu, memory = cpu + amounts.get("cpu", 0), memory + amounts.get("memory", 0)
            foreign += (ForeignProcess(gpu, 0, name) for gpu in gpus)
            continue
        obstacle = mark.obstacles.get(pod.metadata.uid, "")
        if due := seconds(pod.metadata.deletion_timestamp):
            obstacle = "it is still terminating" if now > due + _OVERDUE else ""
        guests.append(Guest(name, gpus, amounts.get("cpu", 0), amounts.get("memory", 0), obstacle))
    return replace(
        report, guests=tuple(guests), foreign=tuple(foreign), reserved_cpu=cpu, reserved_memory=memory
    )
