"""The Pods that we create: a job's replica, and a hook."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from reconciler.backends.kubernetes import names
from reconciler.backends.kubernetes.marks import VERSION, PodMark, annotation, node_mark
from reconciler.backends.kubernetes.objects import Node, PodToleration
from reconciler.backends.kubernetes.resources import ACK_COUNT, ACK_MEMORY, cards_of, gpu_limits, parts_of
from reconciler.backends.kubernetes.statuses import MASTER_PORT
from reconciler.model.desired import Cluster, DesiredState, KubernetesSettings
from reconciler.model.jobs import Job
from reconciler.model.policy import Hook, Policy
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
    replicas, cards = len(attempt.placements), cards_of(node, node_mark(node).cards)
    ports = {port: _FIRST_PORT + at for at, port in enumerate(launch.ports)}
    first = f"{names.replica_pod(job.id, store, attempt.serial, 0)}.{names.GANG_SERVICE}.{namespace}.svc"
    gang = {
        "NODE_RANK": str(rank),
        "NNODES": str(replicas),
        "MASTER_ADDR": first if replicas > 1 else "127.0.0.1",
        "MASTER_PORT": str(MASTER_PORT),
    }
    defaults = {f"PET_{key}": value for key, value in gang.items()}
    defaults |= {"PET_NPROC_PER_NODE": str(request.gpus or 1), "PYTHONUNBUFFERED": "1"}
    trusted = gang | {
        f"PORT_{re.sub('[^A-Z0-9]', '_', key.upper())}": str(port) for key, port in ports.items()
    }
    trusted |= {
        "RECONCILER_JOB": job.id,
        "RECONCILER_NODE": node.name,
        "RECONCILER_ATTEMPT": str(record.attempts),
    }
    if not request.gpus:  # CUDA's images would otherwise be given every GPU
        trusted |= {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}
    secret = names.project_secret(job.project)
    secrets = [
        {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
        for variable, key in launch.secrets.items()
        if variable not in trusted
    ]
    plain = {
        key: value for key, value in (defaults | launch.env).items() if key not in launch.secrets
    } | trusted
    gpus = gpu_limits(request, settings_of(desired.cluster).resources, schedule, cards, parts_of(node, cards))
    labels = {names.NAMESPACE_LABEL: namespace, names.JOB_LABEL: names.job_label(job.id)}
    if ACK_MEMORY in gpus and request.gpus > 1:
        labels[ACK_COUNT] = str(request.gpus)
    program = launch.command[0] if launch.command else launch.image
    mark = PodMark(
        VERSION,
        store,
        node.name,
        attempt.serial,
        job.id,
        record.serial,
        record.attempts,
        rank,
        replicas,
        program,
        ports,
    )
    container = {
        "name": names.CONTAINER,
        "image": launch.image,
        "command": _literal(launch.command),
        "workingDir": launch.workdir,
        "env": _variables(plain) + secrets,
        "ports": [{"containerPort": port} for port in ports.values()],
        "resources": {
            "requests": {"cpu": f"{request.cpu}m", "memory": str(request.memory)},
            "limits": {key: str(amount) for key, amount in gpus.items()},
        },
        "volumeMounts": [
            {"name": f"mount-{at}", "mountPath": mount.target, "readOnly": mount.read_only}
            for at, mount in enumerate(launch.mounts)
        ],
    }
    volumes: list[dict[str, Any]] = [
        {"name": f"mount-{at}", "hostPath": {"path": mount.source}} for at, mount in enumerate(launch.mounts)
    ]
    if all(mount.target != "/dev/shm" for mount in launch.mounts):  # the usual 64 MiB starves data loaders
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        container["volumeMounts"] = [*container["volumeMounts"], {"name": "shm", "mountPath": "/dev/shm"}]
    only_there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    return {
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": annotation(mark),
            "finalizers": [names.FINALIZER],
        },
        "spec": {
            "containers": [container],
            "volumes": volumes,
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


def hook_pod(
    name: str, namespace: str, mark: PodMark, hook: Hook, policy: Policy, timeout: float | None, image: str
) -> dict[str, Any]:
    env = {
        "RECONCILER_NODE": mark.node,
        "RECONCILER_POLICY": policy.name,
        "RECONCILER_SCHEDULE": policy.schedule,
        "RECONCILER_COMPUTE_POLICY": "" if policy.compute_policy is None else str(policy.compute_policy),
    }
    container = {
        "name": names.CONTAINER,
        "image": image or HOOK_IMAGE,
        "command": _literal((*ON_THE_HOST, *hook)),
        "env": _variables(env),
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
            "activeDeadlineSeconds": None if timeout is None else max(math.ceil(timeout), 1),
            "terminationGracePeriodSeconds": 5,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "tolerations": [{"operator": "Exists"}],
        },
    }


def _literal(texts: Iterable[str]) -> list[str]:
    """The kubelet would expand `$(NAME)`, and halve `$$`."""
    return [text.replace("$", "$$") for text in texts]


def _variables(env: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"name": name, "value": value} for name, value in zip(env, _literal(env.values()), strict=True)]
