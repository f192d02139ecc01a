"""What our objects, labels and annotations are called. All of it is stored in clusters: none may change."""

import re

from reconciler.model.taints import Taint
from reconciler.model.value import digest

DEFAULT_NAMESPACE = "reconciler"
LEASE = "reconciler"
HEAD = "reconciler-state"
ACCESS = "reconciler-access"
SECRET_TIMES = "reconciler-secret-times"
NOTIFIER = "reconciler-notifier"
BUSY_TOTALS = "reconciler-busy-totals"
GANG_SERVICE = "reconciler-gangs"

PREFIX = "gpu-reconciler/"
NAMESPACE_LABEL = f"{PREFIX}namespace"  # on our Pods
JOB_LABEL = f"{PREFIX}job"
BLOB_LABEL = f"{PREFIX}blob"
PART_LABEL = f"{PREFIX}part"  # on a blob: what it holds
UPLOAD_LABEL = f"{PREFIX}upload"  # on the ConfigMaps of uploads: whose they are
LEADER_LABEL = f"{PREFIX}leader"
ANNOTATION = f"{PREFIX}mark"  # the annotation that says what of a Node or a Pod is ours
COPY_ANNOTATION = f"{PREFIX}records"  # on Nodes and Pods: a copy of their records
FINALIZER = f"{PREFIX}outcome"
CORDON = Taint(f"{PREFIX}cordon", "", "NoSchedule")

CONTAINER = "main"
FIND_USER = "find-user"
UNPACK = "unpack"  # of a job with an upload
PREPARE = "prepare"  # checks the mounts' sources, and gives the working folder to the job's user
CHECKOUT = "checkout"  # of a job with a `source`
INIT_CONTAINERS = (FIND_USER, UNPACK, PREPARE, CHECKOUT)  # in the order in which they run
NO_SUCH_PATH = "the node has no such path"
SERVER_ACCOUNT = "reconciler"  # as in deploy/kubernetes/rbac.yaml

_SECRET_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


def job_label(job: str) -> str:
    return f"{_slug(job, 50)}-{digest(job)[:10]}"


def replica_pod(job: str, store: str, serial: int, rank: int) -> str:
    """Always the same for one replica, so that two writers can't both start it. It is a host name too."""
    return f"{_slug(job, 32)}-{store[:5]}-{serial}-{rank}"


def folder_claim(job: str, store: str, serial: int, rank: int) -> str:
    """`serial` is of the first attempt that used it."""
    return f"work-{replica_pod(job, store, serial, rank)}"


def hook_pod(node: str, store: str, serial: int, step: int, tries: int) -> str:
    return f"hook-{_slug(node, 28)}-{store[:5]}-{serial}-{step}-{tries}"


def check_pod(node: str, store: str, check: str) -> str:
    """Always the same for one health check, so that it never runs twice at once."""
    return f"check-{_slug(node, 24)}-{_slug(check, 14)}-{store[:5]}-{digest((node, check))[:8]}"


def job_folders(namespace: str) -> str:
    """Where each node keeps jobs' working folders. On GKE, most of /var can't hold a program that is to be run."""
    return f"/var/lib/kubelet/gpu-reconciler/{namespace}"


def can_have_secrets(project: str) -> bool:
    return _SECRET_NAME.fullmatch(project) is not None


def project_secret(project: str) -> str:
    return f"reconciler-project-{project}"


def _slug(text: str, longest: int) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())[:longest].strip("-")
