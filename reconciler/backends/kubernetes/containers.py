"""What is inside a replica's Pod: its container, the checkout that comes before it, and their volumes."""

from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from reconciler.agent.settings import OWN_FOLDER
from reconciler.agent.supervisor.source import SCRIPT, checkout_environment
from reconciler.backends.kubernetes import names
from reconciler.backends.kubernetes.marks import PodMark
from reconciler.backends.kubernetes.statuses import MASTER_PORT
from reconciler.model.job_variables import torchrun_defaults, trusted_variables
from reconciler.model.jobs import Job, Launch, Mount, Request, Source

_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}  # CUDA's images would get every GPU
_OWN_VOLUME = "own"
_REPORT = "/dev/termination-log"
# The volume belongs to root, and git works only in a folder of its user's, so it makes one below.
_SUBFOLDER = "source"
_CHECKOUT = f"""
command -v git >/dev/null || {{ echo "its image has no git" >&2; exit 127; }}
mkdir -p {_SUBFOLDER} && cd {_SUBFOLDER} || exit
exec >"$3"{SCRIPT}"""


def containers_of(
    job: Job, request: Request, gpus: Mapping[str, int], mark: PodMark, namespace: str, commit: str
) -> dict[str, Any]:
    """Those fields of a Pod's spec. `commit` is empty until the job's `source` is pinned."""
    launch, trusted = job.launch, _trusted(request, mark, namespace)
    plain, secrets = _environment(job, request, trusted)
    requests = {"cpu": f"{request.cpu}m", "memory": str(request.memory)}
    volumes, mounts = _host_paths("mount", launch.mounts)
    if _is_free("/dev/shm", launch):  # the usual 64 MiB starves data loaders
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    main: dict[str, Any] = {
        "name": names.CONTAINER,
        "image": launch.image,
        "command": literal(launch.command),
        "workingDir": launch.workdir,
        "env": variables(plain) + secrets,
        "ports": [{"containerPort": port} for port in mark.ports.values()],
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


def _checkout(repo: str, ref: str) -> dict[str, Any]:
    """It runs in the job's own image, so that the files are its user's. Its last word is the commit."""
    return {
        "name": names.CHECKOUT,
        "command": literal(("/bin/sh", "-c", _CHECKOUT, "checkout", repo, ref, _REPORT)),
        "workingDir": OWN_FOLDER,
        "volumeMounts": [{"name": _OWN_VOLUME, "mountPath": OWN_FOLDER}],
        "terminationMessagePath": _REPORT,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _repo_on_the_node(source: Source, launch: Launch) -> list[Mount]:
    path = unquote(urlsplit(source.repo).path) if source.repo.startswith("file://") else source.repo
    return [Mount(path, path, read_only=True)] if path.startswith("/") and _is_free(path, launch) else []


def _is_free(path: str, launch: Launch) -> bool:
    return all(mount.target != path for mount in launch.mounts)


def _host_paths(prefix: str, mounts: Iterable[Mount]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The volumes, and a container's mounts of them."""
    named = {f"{prefix}-{at}": mount for at, mount in enumerate(mounts)}
    return (
        [{"name": name, "hostPath": {"path": each.source}} for name, each in named.items()],
        [
            {"name": name, "mountPath": each.target, "readOnly": each.read_only}
            for name, each in named.items()
        ],
    )


def _trusted(request: Request, mark: PodMark, namespace: str) -> dict[str, str]:
    first = f"{names.replica_pod(mark.job, mark.store, mark.serial, 0)}.{names.GANG_SERVICE}.{namespace}.svc"
    trusted = trusted_variables(
        job=mark.job,
        node=mark.node,
        attempt=mark.attempt,
        rank=mark.rank,
        replicas=mark.replicas,
        master=(first if mark.replicas > 1 else "127.0.0.1", MASTER_PORT),
        ports=mark.ports,
    )
    return trusted if request.gpus else trusted | _NO_GPU


def _environment(
    job: Job, request: Request, trusted: dict[str, str]
) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """The plain values, and the references to secrets."""
    launch, secret = job.launch, names.project_secret(job.project)
    defaults = torchrun_defaults(trusted, request.gpus) | {"PYTHONUNBUFFERED": "1"}
    plain = {key: value for key, value in (defaults | launch.env).items() if key not in launch.secrets}
    secrets: list[dict[str, Any]] = [
        {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
        for variable, key in launch.secrets.items()
        if variable not in trusted
    ]
    return plain | trusted, secrets


def literal(texts: Iterable[str]) -> list[str]:
    """The kubelet would expand `$(NAME)`, and halve `$$`."""
    return [text.replace("$", "$$") for text in texts]


def variables(env: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"name": name, "value": value} for name, value in zip(env, literal(env.values()), strict=True)]
