"""The manifests of the Pods that we create: a job's replica, with the checkout of its source, and a hook."""

import math
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from reconciler.agent.reset_sequence import ResetStep
from reconciler.agent.settings import OWN_FOLDER
from reconciler.agent.supervisor.source import SCRIPT, checkout_environment
from reconciler.backends.kubernetes import names
from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation, encoded, node_annotation
from reconciler.backends.kubernetes.objects import KubeNode, PodToleration
from reconciler.backends.kubernetes.resources import ACK_COUNT, ACK_MEMORY, gpu_limits, gpus_of, parts_of
from reconciler.backends.kubernetes.state import StoredState
from reconciler.backends.kubernetes.statuses import MASTER_PORT
from reconciler.model.desired import Cluster, KubernetesSettings
from reconciler.model.job_variables import hook_variables, torchrun_defaults, trusted_variables
from reconciler.model.jobs import GitSource, Job, Launch, Mount, Request
from reconciler.wire.versions import Json

HOOK_IMAGE = "busybox:1.37"
ON_THE_HOST = ("nsenter", "-t", "1", "-m", "-u", "-i", "-n", "-p", "--")
_FIRST_PORT = 8000
_EVERY_POD = {"restartPolicy": "Never", "automountServiceAccountToken": False, "enableServiceLinks": False}
_ALWAYS_TOLERATED = (
    PodToleration(names.CORDON.key, "Exists"),  # a start and a cordon may come in one step
    # It is for `lostAfter` to say when a silent node's jobs move.
    PodToleration("node.kubernetes.io/not-ready", "Exists", effect="NoExecute"),
    PodToleration("node.kubernetes.io/unreachable", "Exists", effect="NoExecute"),
)
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}  # CUDA's images would get every GPU
_OWN_VOLUME = "own"
_REPORT = "/dev/termination-log"
# The volume belongs to root, and git works only in a folder of its user's, so it makes one below.
_SUBFOLDER = "source"
_CHECKOUT = f"""
command -v git >/dev/null || {{ echo "its image has no git" >&2; exit 127; }}
mkdir -p {_SUBFOLDER} && cd {_SUBFOLDER} || exit
exec >"$3"{SCRIPT}"""


def settings_of(cluster: Cluster) -> KubernetesSettings:
    return cluster.kubernetes or KubernetesSettings()


def grace_seconds(grace_period: float) -> int:
    """At least 1: with 0, Kubernetes wouldn't wait for the kubelet to confirm that the Pod has ended."""
    return max(math.ceil(grace_period), 1)


def tolerations_of(job: Job, cluster: Cluster) -> list[PodToleration]:
    wanted = list(_ALWAYS_TOLERATED)
    for each in job.terms.tolerations + cluster.default_tolerations:
        operator = "Exists" if each.value is None else "Equal"
        wanted.append(PodToleration(each.key, operator, each.value or "", each.effect or ""))
    return list(dict.fromkeys(wanted))


def replica_pod(state: StoredState, job: Job, rank: int, node: KubeNode, namespace: str) -> Json:
    record, known = state.records.jobs[job.id], state.records.nodes.get(node.name)
    assert state.accepted and record.attempt
    cluster, store = state.accepted.desired.cluster, state.head.store
    attempt, launch = record.attempt, job.launch
    schedule = known.policy.schedule if known else "default"
    name, request = names.replica_pod(job.id, store, attempt.serial, rank), attempt.request
    cards = gpus_of(node, node_annotation(node).cards)
    gpus = gpu_limits(request, settings_of(cluster).resources, schedule, cards, parts_of(node, cards))
    labels = {names.NAMESPACE_LABEL: namespace, names.JOB_LABEL: names.job_label(job.id)}
    if ACK_MEMORY in gpus and request.gpus > 1:
        labels[ACK_COUNT] = str(request.gpus)
    annotation = PodAnnotation(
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
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [only_there]}}
    metadata = {"name": name, "labels": labels, "finalizers": [names.FINALIZER]}
    spec = containers_of(job, request, gpus, annotation, namespace, record.commit) | {
        "terminationGracePeriodSeconds": grace_seconds(attempt.grace_period),
        "hostname": name,
        "subdomain": names.GANG_SERVICE,
        "tolerations": tolerations_of(job, cluster),
        "affinity": {"nodeAffinity": required},
    }
    return {"metadata": metadata | {"annotations": encoded(annotation)}, "spec": _EVERY_POD | spec}


def gang_service(namespace: str) -> Json:
    """It gives each Pod a name in the cluster's DNS, so that a gang can be created all at once."""
    selector = {names.NAMESPACE_LABEL: namespace}
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    return {"metadata": {"name": names.GANG_SERVICE}, "spec": spec}


def hook_pod(name: str, namespace: str, annotation: PodAnnotation, step: ResetStep, image: str) -> Json:
    container = {
        "name": names.CONTAINER,
        "image": image or HOOK_IMAGE,
        "command": literal((*ON_THE_HOST, *step.hook)),
        "env": variables(hook_variables(annotation.node, step.policy)),
        "securityContext": {"privileged": True, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    metadata = {"name": name, "labels": {names.NAMESPACE_LABEL: namespace}}
    spec = {
        "containers": [container],
        "nodeName": annotation.node,  # it needs no GPU, and has to get past every cordon
        "hostPID": True,
        "hostNetwork": True,
        "activeDeadlineSeconds": None if step.timeout is None else max(math.ceil(step.timeout), 1),
        "terminationGracePeriodSeconds": 5,
        "tolerations": [{"operator": "Exists"}],
    }
    return {"metadata": metadata | {"annotations": encoded(annotation)}, "spec": _EVERY_POD | spec}


def containers_of(
    job: Job,
    request: Request,
    gpus: Mapping[str, int],
    annotation: PodAnnotation,
    namespace: str,
    commit: str,
) -> Json:
    """The containers and volumes of a Pod's spec. `commit` is empty until the job's `source` is pinned."""
    launch, trusted = job.launch, _trusted(request, annotation, namespace)
    plain, secrets = _environment(job, request, trusted)
    requests = {"cpu": f"{request.cpu}m", "memory": str(request.memory)}
    volumes, mounts = _host_paths("mount", launch.mounts)
    if _is_free("/dev/shm", launch):  # the usual 64 MiB starves data loaders
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    main: Json = {
        "name": names.CONTAINER,
        "image": launch.image,
        "command": literal(launch.command),
        "workingDir": launch.workdir,
        "env": variables(plain) + secrets,
        "ports": [{"containerPort": port} for port in annotation.ports.values()],
        "resources": {"requests": requests, "limits": {key: str(amount) for key, amount in gpus.items()}},
        "volumeMounts": mounts,
    }
    spec = {"containers": [main], "volumes": volumes}
    if launch.source or (launch.workdir and not launch.workdir.startswith("/")):
        main["workingDir"] = str(PurePosixPath(OWN_FOLDER, launch.workdir))
        if _is_free(OWN_FOLDER, launch):
            volumes.append({"name": _OWN_VOLUME, "emptyDir": {}})
            own = {"name": _OWN_VOLUME, "mountPath": OWN_FOLDER}
            main["volumeMounts"] = [own | {"subPath": _SUBFOLDER} if launch.source else own, *mounts]
    if source := launch.source:
        repo_volumes, repo_mounts = _host_paths("repo", _repo_on_the_node(source, launch))
        volumes += repo_volumes
        checkout = _checkout(source.repo, commit or source.ref)
        checkout["volumeMounts"] += mounts + repo_mounts
        env = checkout_environment(plain) | _NO_GPU
        checkout["env"] = variables(env) + [each for each in secrets if each["name"] not in env]
        spec["initContainers"] = [checkout | {"image": launch.image, "resources": {"requests": requests}}]
    return spec


def _checkout(repo: str, ref: str) -> Json:
    """It runs in the job's own image, so that the files are its user's. Its termination message is the commit."""
    return {
        "name": names.CHECKOUT,
        "command": literal(("/bin/sh", "-c", _CHECKOUT, "checkout", repo, ref, _REPORT)),
        "workingDir": OWN_FOLDER,
        "volumeMounts": [{"name": _OWN_VOLUME, "mountPath": OWN_FOLDER}],
        "terminationMessagePath": _REPORT,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _repo_on_the_node(source: GitSource, launch: Launch) -> list[Mount]:
    path = unquote(urlsplit(source.repo).path) if source.repo.startswith("file://") else source.repo
    return [Mount(path, path, read_only=True)] if path.startswith("/") and _is_free(path, launch) else []


def _is_free(path: str, launch: Launch) -> bool:
    return all(mount.target != path for mount in launch.mounts)


def _host_paths(prefix: str, mounts: Iterable[Mount]) -> tuple[list[Json], list[Json]]:
    """The volumes, and a container's mounts of them."""
    volumes, mounted = [], []
    for at, mount in enumerate(mounts):
        volumes.append({"name": f"{prefix}-{at}", "hostPath": {"path": mount.source}})
        mounted.append({"name": f"{prefix}-{at}", "mountPath": mount.target, "readOnly": mount.read_only})
    return volumes, mounted


def _trusted(request: Request, annotation: PodAnnotation, namespace: str) -> dict[str, str]:
    first = names.replica_pod(annotation.job, annotation.store, annotation.serial, 0)
    address = f"{first}.{names.GANG_SERVICE}.{namespace}.svc" if annotation.replicas > 1 else "127.0.0.1"
    trusted = trusted_variables(
        job=annotation.job,
        node=annotation.node,
        attempt=annotation.attempt,
        rank=annotation.rank,
        replicas=annotation.replicas,
        master=(address, MASTER_PORT),
        ports=annotation.ports,
    )
    return trusted if request.gpus else trusted | _NO_GPU


def _environment(job: Job, request: Request, trusted: dict[str, str]) -> tuple[dict[str, str], list[Json]]:
    """The plain values, and the references to secrets."""
    launch, secret = job.launch, names.project_secret(job.project)
    defaults = torchrun_defaults(trusted, request.gpus) | {"PYTHONUNBUFFERED": "1"}
    plain = {key: value for key, value in (defaults | launch.env).items() if key not in launch.secrets}
    secrets: list[Json] = [
        {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
        for variable, key in launch.secrets.items()
        if variable not in trusted
    ]
    return plain | trusted, secrets


def literal(texts: Iterable[str]) -> list[str]:
    """The kubelet would expand `$(NAME)`, and halve `$$`."""
    return [text.replace("$", "$$") for text in texts]


def variables(env: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in zip(env, literal(env.values()), strict=True)]
