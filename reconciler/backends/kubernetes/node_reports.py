"""Builds each node's `NodeReport` from its Kubernetes Node and the Pods on it."""

import math
from collections import Counter, defaultdict
from fractions import Fraction
from typing import cast

from msgspec.structs import replace

from reconciler.backends.kubernetes import names, resources, statuses
from reconciler.backends.kubernetes.annotations import node_annotation, pod_annotation
from reconciler.backends.kubernetes.checks import NodeChecks
from reconciler.backends.kubernetes.cluster_cache import ClusterCache, ClusterObjects
from reconciler.backends.kubernetes.device_claims import ClaimedCard
from reconciler.backends.kubernetes.nodes import (
    applied_serial,
    guest_name,
    is_foreign,
    is_forgotten,
    owner_of,
    survives_drain,
)
from reconciler.backends.kubernetes.objects import GuestPod, KubeNode, Pod, quantity, seconds
from reconciler.backends.kubernetes.pod_specs import settings_of
from reconciler.backends.kubernetes.replicas import replica_status, replicas_of
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model.desired import Cluster
from reconciler.model.hardware import Hardware
from reconciler.model.health_checks import checks_of
from reconciler.model.node_reports import ForeignProcess, Guest, NodeReport, ReplicaStatus
from reconciler.model.records import NodeRecord
from reconciler.model.taints import Effect, Taint, Toleration

PLUGIN_SECONDS = 120.0  # how long a device plugin may take to follow a new policy label
_OVERDUE = 60.0
_CORDON_TAINTS = (names.CORDON.key, "node.kubernetes.io/unschedulable")


def reports(
    cache: ClusterCache,
    state: StoredState,
    objects: ClusterObjects,
    cluster: Cluster,
    now: float,
    checks: NodeChecks | None = None,
) -> dict[str, NodeReport]:
    replicas: defaultdict[str, list[ReplicaStatus]] = defaultdict(list)
    booked: defaultdict[str, set[int]] = defaultdict(set)
    current, left_overs = set(), Counter[str]()
    for replica in replicas_of(state):
        current.add(replica.name)
        status = replica_status(cache, state, objects, replica)
        if status:
            replicas[replica.node].append(status)
        if status is None or status.state == "running":
            booked[replica.node].update(replica.attempt.placements[replica.rank].gpus)
    for pod in objects.pods.values():
        if pod.name not in current and (left_over := pod_annotation(pod)).job and not statuses.has_ended(pod):
            replicas[left_over.node].append(statuses.status_of(pod, deleted_live=False))
            left_overs[left_over.node] += 1
    claiming = {
        pod.metadata.uid: name
        for name, pods in objects.guests.items()
        for pod in pods
        if pod.spec.resource_claims
    }
    claims = cache.claims.by_node(claiming.get)
    found = {}
    for name, node in objects.nodes.items():
        if is_forgotten(node, state):
            continue
        hardware = _hardware(node, state.records.nodes.get(name), cluster, booked[name], now)
        report = _report(node, state, hardware, cache, replicas[name])
        guests = objects.guests.get(name, [])
        for_checks = (
            checks_of(state.accepted.desired, state.records.nodes.get(name)) if state.accepted else ()
        )
        pods_left = _pods_left(node, len(guests) + left_overs[name] + len(for_checks))
        report = replace(report, max_replicas=pods_left, checks=checks and checks.results(name))
        claimed = None if claims is None else claims.get(name, [])
        found[name] = _with_guests(report, node, guests, claimed, booked[name], now)
    return found


def _pods_left(node: KubeNode, taken: int) -> int | None:
    limit = node.status.allocatable.get("pods")
    return None if limit is None else max(quantity(limit) - taken, 0)


def _hardware(
    node: KubeNode, record: NodeRecord | None, cluster: Cluster, booked: set[int], now: float
) -> Hardware:
    cards = resources.gpus_of(node, node_annotation(node).cards)
    usable, resource = cards.count, ""
    if record is None or (record.pool and not record.cordoned and now > record.since + PLUGIN_SECONDS):
        labelled = node.metadata.labels.get(cluster.schedule_label, "default")
        schedule = record.policy.schedule if record else labelled
        profiles = record.policy.mig_profiles if record else ()
        usable, resource = resources.offered(node, cards, settings_of(cluster).resources, schedule, profiles)
    # A node that has fewer than before keeps those that jobs of ours have booked, until these end.
    listed = max(cards.count, max(booked, default=-1) + 1)
    missing = _unbooked(listed, booked)[: listed - max(min(usable, cards.count), 0)]
    fault = (
        f"the node doesn't offer it as {resource}" if usable < cards.count else "the node no longer has it"
    )
    faults = tuple(fault if at in missing else "" for at in range(listed))
    return resources.hardware_of(node, cards, faults)


def _unbooked(count: int, booked: set[int]) -> list[int]:
    """Kubernetes doesn't say which GPU is which, so what isn't free is shown on those that no job of ours has."""
    return sorted(range(count), key=lambda at: (at in booked, -at))


def _report(
    node: KubeNode, state: StoredState, hardware: Hardware, cache: ClusterCache, replicas: list[ReplicaStatus]
) -> NodeReport:
    labels, ready, annotation = node.metadata.labels, node.readiness, node_annotation(node)
    serial = applied_serial(annotation, state)
    # A pool's selector sees the labels as we found them, so that nothing we set moves a node between pools.
    found = {key: value for key, value in (labels | annotation.labels).items() if value is not None}
    theirs = [each for each in node.spec.taints if (each.key, each.effect) not in annotation.taints]
    problem = "" if ready.status == "True" else ready.message or ready.reason or "its kubelet isn't ready"
    if is_foreign(annotation, cache):
        problem = f"it is managed from the namespace {annotation.namespace}"
    return NodeReport(
        hardware,
        found,
        address=node.name,
        serial=serial,
        replicas=tuple(replicas),
        reset=annotation.reset.status if annotation.reset and serial else None,
        ready=not problem,
        problem=problem,
        silent_since=seconds(ready.last_transition_time) if ready.status == "Unknown" else None,
        carried_labels={key: labels[key] for key in annotation.labels if key in labels},
        taints=tuple(
            Taint(each.key, each.value, cast(Effect, each.effect))
            for each in theirs
            if each.key not in _CORDON_TAINTS
        ),
        cordoned=node.spec.unschedulable,
    )


def _with_guests(
    report: NodeReport,
    node: KubeNode,
    pods: list[GuestPod | Pod],
    claims: list[ClaimedCard] | None,
    booked: set[int],
    now: float,
) -> NodeReport:
    """`claims` is None where they can't be read. A Pod that has one may then hold any GPU."""
    hardware, allocatable = report.hardware, node.status.allocatable
    cpu = hardware.cpu - quantity(allocatable.get("cpu", ""), 1000)
    memory = hardware.memory - quantity(allocatable.get("memory", ""))
    free = (
        [at for at in _unbooked(len(hardware.gpus), booked) if not hardware.gpus[at].fault]
        if pods or claims
        else []
    )
    claimed = dict(zip(dict.fromkeys(each.card for each in claims or ()), free, strict=False))
    held = [(each, claimed[each.card]) for each in claims or () if each.card in claimed]
    taken: Fraction | int = len(claimed)
    uids = {pod.metadata.uid for pod in pods} if held else set()
    guests = []
    foreign = [ForeignProcess(gpu, 0, each.claim) for each, gpu in held if uids.isdisjoint(each.pods)]
    single_profile = resources.reading_of(node).single_profile if pods else ""
    for pod in sorted(pods, key=lambda each: (each.metadata.namespace, each.name)):
        amounts, name = resources.requested(pod.spec), guest_name(pod)
        share = resources.gpus_in(amounts, hardware, single_profile)
        gpus = tuple(free[math.floor(taken) : math.ceil(taken + share)]) if share else ()
        taken += share
        if claims is None and pod.spec.resource_claims:
            gpus = tuple(free)
        elif held:
            gpus += tuple(dict.fromkeys(gpu for each, gpu in held if pod.metadata.uid in each.pods))
        if survives_drain(pod):
            cpu, memory = cpu + amounts.get("cpu", 0), memory + amounts.get("memory", 0)
            foreign += (ForeignProcess(gpu, 0, name) for gpu in gpus)
            continue
        guest = Guest(name, gpus, amounts.get("cpu", 0), amounts.get("memory", 0))
        guests.append(_with_eviction_facts(guest, pod, node, now))
    return replace(
        report, guests=tuple(guests), foreign=tuple(foreign), reserved_cpu=cpu, reserved_memory=memory
    )


def _with_eviction_facts(guest: Guest, pod: GuestPod | Pod, node: KubeNode, now: float) -> Guest:
    about = pod.metadata
    obstacle = node_annotation(node).obstacles.get(about.uid, "")
    if due := seconds(about.deletion_timestamp):
        obstacle = "it is still terminating" if now > due + _OVERDUE else ""
    owner = owner_of(pod)
    tolerations = tuple(
        Toleration(each.key, None if each.operator == "Exists" else each.value, "NoExecute")
        for each in pod.spec.tolerations
        if each.effect in ("", "NoExecute") and each.toleration_seconds is None
    )
    return replace(
        guest, obstacle=obstacle, owner=owner, bare=not owner, terminating=bool(due), tolerations=tolerations
    )
