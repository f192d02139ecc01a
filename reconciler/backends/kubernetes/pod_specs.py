"""The Pods that we create: a job's replica, and a hook."""

import math
from typing import Any

from reconciler.agent.reset_sequence import ResetStep
from reconciler.backends.kubernetes import names
from reconciler.backends.kubernetes.containers import containers_of, literal, variables
from reconciler.backends.kubernetes.marks import VERSION, PodMark, annotation, node_mark
from reconciler.backends.kubernetes.objects import Node, PodToleration
from reconciler.backends.kubernetes.resources import ACK_COUNT, ACK_MEMORY, cards_of, gpu_limits, parts_of
from reconciler.model.desired import Cluster, DesiredState, KubernetesSettings
from reconciler.model.job_variables import hook_variables
from reconciler.model.jobs import Job
from reconciler.model.records import JobRecord

HOOK_IMAGE = "busybox:1.37"
ON_THE_HOST = ("nsenter", "-t", "1", "-m", "-u", "-i", "-n", "-p", "--")
_FIRST_PORT = 8000
_ALWAYS_TOLERATED = (
    PodToleration(names.CORDON.key, "Exists"),  # a start and a cordon may come in one step
    # It is for `lostAfter` to say when a silent node's jobs move.
    PodToleration("node.kubernetes.io/not-ready", "Exists", effect="NoExecute"),
    PodToleration("node.kubernetes.io/unreachable", "Exists", effect="NoExecute"),
)


def settings_of(cluster: Cluster) -> KubernetesSettings:
    return cluster.kubernetes or KubernetesSettings()


def grace_seconds(grace_period: float) -> int:
    """With none, Kubernetes wouldn't wait for the kubelet's word that it has ended."""
    return max(math.ceil(grace_period), 1)


def tolerations_of(job: Job, cluster: Cluster) -> list[PodToleration]:
    own = (
        PodToleration(
            each.key, "Exists" if each.value is None else "Equal", each.value or "", each.effect or ""
        )
        for each in job.terms.tolerations + cluster.default_tolerations
    )
    return list(dict.fromkeys((*_ALWAYS_TOLERATED, *own)))


def replica_pod(
    desired: DesiredState,
    job: Job,
    record: JobRecord,
    rank: int,
    node: Node,
    schedule: str,
    home: tuple[str, str],
) -> dict[str, Any]:
    """`home` is the namespace and the store's id."""
    attempt, launch, (namespace, store) = record.attempt, job.launch, home
    assert attempt
    name, request = names.replica_pod(job.id, store, attempt.serial, rank), attempt.request
    cards = cards_of(node, node_mark(node).cards)
    gpus = gpu_limits(request, settings_of(desired.cluster).resources, schedule, cards, parts_of(node, cards))
    labels = {names.NAMESPACE_LABEL: namespace, names.JOB_LABEL: names.job_label(job.id)}
    if ACK_MEMORY in gpus and request.gpus > 1:
        labels[ACK_COUNT] = str(request.gpus)
    mark = PodMark(
        VERSION,
        store,
        node.name,
        attempt.serial,
        job.id,
        record.serial,
        record.attempts,
        rank,
        len(attempt.placements),
        launch.command[0] if launch.command else launch.image,
        {port: _FIRST_PORT + at for at, port in enumerate(launch.ports)},
    )
    only_there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    return {
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": annotation(mark),
            "finalizers": [names.FINALIZER],
        },
        "spec": {
            **containers_of(job, request, gpus, mark, namespace, record.commit),
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": grace_seconds(attempt.grace_period),
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "hostname": name,
            "subdomain": names.GANG_SERVICE,
            "tolerations": tolerations_of(job, desired.cluster),
            "affinity": {
                "nodeAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [only_there]}
                }
            },
        },
    }


def gang_service(namespace: str) -> dict[str, Any]:
    """It gives each Pod a name in the cluster's DNS, so that a gang can be created all at once."""
    selector = {names.NAMESPACE_LABEL: namespace}
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    return {"metadata": {"name": names.GANG_SERVICE}, "spec": spec}


def hook_pod(name: str, namespace: str, mark: PodMark, step: ResetStep, image: str) -> dict[str, Any]:
    container = {
        "name": names.CONTAINER,
        "image": image or HOOK_IMAGE,
        "command": literal((*ON_THE_HOST, *step.hook)),
        "env": variables(hook_variables(mark.node, step.policy)),
        "securityContext": {"privileged": True, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "metadata": {
            "name": name,
            "labels": {names.NAMESPACE_LABEL: namespace},
            "annotations": annotation(mark),
        },
        "spec": {
            "containers": [container],
            "nodeName": mark.node,  # it needs no GPU, and has to get past every cordon
            "hostPID": True,
            "hostNetwork": True,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": None if step.timeout is None else max(math.ceil(step.timeout), 1),
            "terminationGracePeriodSeconds": 5,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "tolerations": [{"operator": "Exists"}],
        },
    }
