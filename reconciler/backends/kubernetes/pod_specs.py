"""The manifests of our Pods: a job's replica, with the checkout of its source; a hook; `cp`'s and `gc`'s."""

import math
import shlex
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from pathlib import PurePosixPath
from typing import NamedTuple

from reconciler.agent.reset_sequence import ResetStep
from reconciler.agent.settings import OWN_FOLDER
from reconciler.agent.supervisor.source import SCRIPT, checkout_environment
from reconciler.backends.kubernetes import names, pod_settings, volumes
from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation, encoded, node_annotation
from reconciler.backends.kubernetes.commands import command_and_env, job_command, literal, variables
from reconciler.backends.kubernetes.objects import KubeNode, PodToleration, RuntimeClass, quantity
from reconciler.backends.kubernetes.resources import gpu_limits, gpus_of, parts_of, reading_of
from reconciler.backends.kubernetes.state import StoredState
from reconciler.backends.kubernetes.statuses import MASTER_PORT
from reconciler.model.desired import Cluster, KubernetesSettings, PodSettings
from reconciler.model.job_variables import hook_variables, torchrun_defaults, trusted_variables
from reconciler.model.jobs import Job, Request
from reconciler.model.kube_hardware import ACK_COUNT, ACK_MEMORY, MIG, SLICE
from reconciler.wire.versions import Json

HOOK_IMAGE = "busybox:1.37"
# `hostPID` gives the node's processes. With `-p`, nsenter would fork, and the hook would get no SIGTERM.
ON_THE_HOST = ("nsenter", "-t", "1", "-m", "-u", "-i", "-n", "--")
# A failed hook's log has to end with its error. A runtime logs two streams in no fixed order, so they are made one.
# containerd drops what it hasn't yet read when a container exits, so the hook's parent stays for a moment.
# The hook comes in a variable: among the parent's arguments, its own `pgrep -f` or `pkill -f` would find it.
_HOOK = "RECONCILER_HOOK_COMMAND"
PAUSE_AFTER_FAILURE = "sleep 1"
_HOOKS_PARENT = f"""
trap 'again=1; kill $!' TERM
eval "unset {_HOOK}; exec ${_HOOK}" 2>&1 &
exec 2>/dev/null
while again=; wait $!; code=$?; [ "$again" ] && [ $code -gt 128 ]; do :; done
trap '' TERM
[ $code = 0 ] || {PAUSE_AFTER_FAILURE}
exit $code"""
_FIRST_PORT = 8000
_LONGEST_READ = 12 * 3600  # seconds
_EVERY_POD = {"restartPolicy": "Never", "automountServiceAccountToken": False, "enableServiceLinks": False}
_ALWAYS_TOLERATED = (
    PodToleration(names.CORDON.key, "Exists"),  # a start and a cordon may come in one step
    # It is for `lostAfter` to say when a silent node's jobs move.
    PodToleration("node.kubernetes.io/not-ready", "Exists", effect="NoExecute"),
    PodToleration("node.kubernetes.io/unreachable", "Exists", effect="NoExecute"),
)
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}  # CUDA's images would get every GPU
_GIVEN_GPUS = "NVIDIA_VISIBLE_DEVICES"  # a Pod's own value would override the device plugin's
_REPORT = "/dev/termination-log"
_CHECKOUT = f"""
command -v git >/dev/null || {{ echo "its image has no git" >&2; exit 127; }}
if command -v flock >/dev/null; then exec 9<.; flock 9; fi  # a gang's replicas on one node share the folder
exec >"$3"{SCRIPT}"""
# It runs in the job's own image, so that the files are its user's. Its termination message is the commit.
_CHECKOUT_CONTAINER = {
    "name": names.CHECKOUT,
    "workingDir": OWN_FOLDER,
    "terminationMessagePath": _REPORT,
    "terminationMessagePolicy": "FallbackToLogsOnError",
}


class ClusterFacts(NamedTuple):
    """What a replica's Pod depends on, besides the state and its Node."""

    namespace: str
    runtime_classes: Sequence[RuntimeClass]
    images_without_shell: Collection[str]
    defaulted: Collection[str]  # the resources that a LimitRange has a default for
    allows_folders: bool = True  # working folders that outlive their Pods
    allows_checks: bool = True  # of mounts' sources


def settings_of(cluster: Cluster) -> KubernetesSettings:
    return cluster.kubernetes or KubernetesSettings()


def hook_image(cluster: Cluster) -> str:
    return settings_of(cluster).hook_image or HOOK_IMAGE


def grace_seconds(grace_period: float) -> int:
    """At least 1: with 0, Kubernetes wouldn't wait for the kubelet to confirm that the Pod has ended."""
    return max(math.ceil(grace_period), 1)


def tolerations_of(job: Job, cluster: Cluster) -> list[PodToleration]:
    wanted = list(_ALWAYS_TOLERATED)
    for each in job.terms.tolerations + cluster.default_tolerations:
        operator = "Exists" if each.value is None else "Equal"
        wanted.append(PodToleration(each.key, operator, each.value or "", each.effect or ""))
    return list(dict.fromkeys(wanted))


def replica_pod(
    state: StoredState,
    job: Job,
    rank: int,
    node: KubeNode,
    facts: ClusterFacts,
    upload: Json | None,
    claim: str,
) -> Json:
    """`upload` is the volume that has its upload. With a `claim`, its working folder is there."""
    record, known = state.records.jobs[job.id], state.records.nodes.get(node.name)
    assert state.accepted and record.attempt
    cluster, store = state.accepted.desired.cluster, state.head.store
    attempt, launch, namespace = record.attempt, job.launch, facts.namespace
    settings = pod_settings.settings_in(state.accepted.desired, known.pool if known else "")
    schedule = known.policy.schedule if known else "default"
    name, request = names.replica_pod(job.id, store, attempt.serial, rank), attempt.request
    cards = gpus_of(node, node_annotation(node).cards)
    scheme, single_profile = settings_of(cluster).resources, reading_of(node).single_profile
    gpus = gpu_limits(request, scheme, schedule, cards, parts_of(node, cards), single_profile)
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
        folder=volumes.folder_on_the_node(namespace, job.id, store, record.serial)
        if facts.allows_folders and not claim
        else "",
        claim=claim if facts.allows_folders else "",
        sources=volumes.sources_of(launch) if facts.allows_checks else (),
        image=launch.image,
        borrowed_image=hook_image(cluster) if launch.image in facts.images_without_shell else "",
        check_image=settings_of(cluster).hook_image,
    )
    only_there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [only_there]}}
    metadata = {"name": name, "labels": labels, "finalizers": [names.FINALIZER]}
    share = _share_of_node(node, request, gpus, has_gpus=bool(cards.count))
    extra = pod_settings.extra_limits(settings.extra_resources or {}, node, share, required=bool(gpus))
    spec = containers_of(
        job,
        request,
        gpus | extra,
        annotation,
        namespace,
        record.commit,
        with_shm=not _may_use_mps(node, gpus),
        defaulted=facts.defaulted,
        upload=upload,
    )
    found = pod_settings.nvidia_class(facts.runtime_classes, node)
    if chosen := pod_settings.runtime_class(
        settings, found, job_has_gpus=bool(gpus), node_has_gpus=bool(cards.count)
    ):
        spec["runtimeClassName"] = chosen
    spec |= pod_settings.pull_secrets(settings) | pod_settings.service_account(settings)
    spec |= {
        "terminationGracePeriodSeconds": grace_seconds(attempt.grace_period),
        # As process 1, a command with no handler would ignore SIGTERM. An image's own entry point may be an init.
        "shareProcessNamespace": bool(launch.command),
        "hostname": name,
        "subdomain": names.GANG_SERVICE,
        "tolerations": tolerations_of(job, cluster),
        "affinity": {"nodeAffinity": required},
    }
    return {"metadata": metadata | {"annotations": encoded(annotation)}, "spec": _EVERY_POD | spec}


def _share_of_node(node: KubeNode, request: Request, gpus: Mapping[str, int], *, has_gpus: bool) -> Fraction:
    """Of its GPUs, in the units that it offers them in. On a node with none, of its CPU."""
    capacity = node.status.capacity
    if not has_gpus:
        return Fraction(request.cpu, max(quantity(capacity.get("cpu", ""), 1000), request.cpu, 1))
    name, units = next(iter(gpus.items()), ("", 0))
    alike = [each for each in capacity if each.startswith(MIG)] if name.startswith(MIG) else [name]
    return Fraction(units, max(sum(quantity(capacity.get(each, "")) for each in alike), units, 1))


def _may_use_mps(node: KubeNode, gpus: Mapping[str, int]) -> bool:
    """NVIDIA's plugin then mounts its MPS daemon's /dev/shm, and a kubelet would lay ours over that."""
    labels = node.metadata.labels
    if strategy := labels.get("nvidia.com/gpu.sharing-strategy"):
        is_mps = strategy == "mps" or (SLICE in gpus and strategy != "time-slicing")
    else:
        is_mps = labels.get("nvidia.com/mps.capable", "true" if SLICE in gpus else "") == "true"
    return is_mps and bool(gpus)


def gang_service(namespace: str) -> Json:
    """It gives each Pod a name in the cluster's DNS, so that a gang can be created all at once."""
    selector = {names.NAMESPACE_LABEL: namespace}
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    return {"metadata": {"name": names.GANG_SERVICE}, "spec": spec}


def hook_pod(
    name: str, namespace: str, annotation: PodAnnotation, step: ResetStep, image: str, settings: PodSettings
) -> Json:
    container = {
        "name": names.CONTAINER,
        "image": image,
        "command": literal((*ON_THE_HOST, "sh", "-c", _HOOKS_PARENT, "hook")),
        "env": variables(hook_variables(annotation.node, step.policy) | {_HOOK: shlex.join(step.hook)}),
        "securityContext": {"privileged": True, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    metadata = {"name": name, "labels": {names.NAMESPACE_LABEL: namespace}}
    spec = {
        "containers": [container],
        "hostPID": True,
        "hostNetwork": True,
        "activeDeadlineSeconds": None if step.timeout is None else max(math.ceil(step.timeout), 1),
        "terminationGracePeriodSeconds": 5,
        **_bound_to(annotation.node, settings),
    }
    return {"metadata": metadata | {"annotations": encoded(annotation)}, "spec": _EVERY_POD | spec}


def folders_pod(
    node: str, top: str, command: Sequence[str], image: str, settings: PodSettings, deadline: int
) -> Json:
    """It runs the command as root in the folder that has the node's working folders."""
    container = {
        "name": names.CONTAINER,
        "image": image,
        "command": literal(command),
        "workingDir": "/folders",
        "volumeMounts": [{"name": "folders", "mountPath": "/folders"}],
        "securityContext": {"runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "folders", "hostPath": {"path": top, "type": "DirectoryOrCreate"}}],
        "activeDeadlineSeconds": deadline,
        "terminationGracePeriodSeconds": 1,
        **_bound_to(node, settings),
    }
    return {"metadata": {"generateName": "reconciler-gc-"}, "spec": _EVERY_POD | spec}


def reader_pod(
    namespace: str,
    about: PodAnnotation,
    image: str,
    command: Sequence[str],
    settings: PodSettings,
    *,
    as_root: bool,
) -> Json:
    """It has one working folder, and nothing else of the job's."""
    container = {
        "name": names.CONTAINER,
        "image": image,
        "command": literal(command),
        "env": variables(_NO_GPU),
        "workingDir": "/",
        "volumeMounts": [{"name": "folder", "mountPath": volumes.OUTER, "readOnly": True}],
        "securityContext": {"runAsUser": 0} if as_root else {},
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "folder"} | volumes.outer_volume(about)],
        "activeDeadlineSeconds": _LONGEST_READ,
        "terminationGracePeriodSeconds": 1,
        **_bound_to(about.node, settings),
    }
    metadata = {"generateName": "reconciler-cp-", "labels": {names.NAMESPACE_LABEL: namespace}}
    return {"metadata": metadata | {"annotations": encoded(about)}, "spec": _EVERY_POD | spec}


def _bound_to(node: str, settings: PodSettings) -> Json:
    """For a Pod that works on the node itself: it needs no GPU, and has to get past every cordon."""
    return {"nodeName": node, "tolerations": [{"operator": "Exists"}], **pod_settings.pull_secrets(settings)}


def containers_of(
    job: Job,
    request: Request,
    limits: Mapping[str, int],
    annotation: PodAnnotation,
    namespace: str,
    commit: str,
    *,
    with_shm: bool = True,
    defaulted: Collection[str] = (),
    upload: Json | None = None,
) -> Json:
    """The containers and volumes of a Pod's spec. `commit` is empty until the job's `source` is pinned.

    `upload` is the volume that has the job's upload.
    """
    launch, trusted = job.launch, _trusted(request, annotation, namespace)
    plain, secrets = _environment(job, request, trusted)
    requests = {"cpu": f"{request.cpu}m", "memory": str(request.memory)}
    pod_volumes = volumes.PodVolumes(launch, annotation, upload)
    mounts = pod_volumes.of_the_job(with_shm=with_shm)
    main: Json = {
        "name": names.CONTAINER,
        "image": launch.image,
        **job_command(job, annotation.rank, plain, secrets),
        "ports": [{"containerPort": port} for port in annotation.ports.values()],
        "resources": {"requests": requests, "limits": {key: str(amount) for key, amount in limits.items()}},
        "volumeMounts": mounts,
    }
    if launch.command or launch.workdir or launch.source:
        main["workingDir"] = str(PurePosixPath(OWN_FOLDER, launch.workdir))
    if any("rdma" in name for name in limits):  # RDMA pins more memory than a container may lock
        main["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    first = [
        each | {"command": literal(each["command"]), "env": variables(_NO_GPU)}
        for each in pod_volumes.init_containers()
    ]
    if source := launch.source:
        env = checkout_environment(plain) | _NO_GPU
        command = ("/bin/sh", "-c", _CHECKOUT, "checkout", source.repo, commit or source.ref, _REPORT)
        checkout = command_and_env(command, job, env, [each for each in secrets if each["name"] not in env])
        checkout |= {"image": launch.image, "volumeMounts": mounts + pod_volumes.of_the_repo()}
        first.append(_CHECKOUT_CONTAINER | checkout)
    # A Pod takes the most that any of its containers has, and a LimitRange's default may be more than the job's.
    stated = {key: str(amount) for key, amount in limits.items() if key in defaulted}
    first = [each | {"resources": {"requests": requests, "limits": stated}} for each in first]
    return {"initContainers": first, "containers": [main], "volumes": pod_volumes.all}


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
    left_out = {*launch.secrets, _GIVEN_GPUS}
    plain = {key: value for key, value in (defaults | launch.env).items() if key not in left_out}
    secrets: list[Json] = [
        {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
        for variable, key in launch.secrets.items()
        if variable not in trusted and variable != _GIVEN_GPUS
    ]
    return plain | trusted, secrets
