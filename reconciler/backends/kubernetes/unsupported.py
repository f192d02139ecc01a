"""Refuses what a repo may ask for but Kubernetes can't do. It needs no connection to the cluster."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from reconciler.agent.settings import OWN_FOLDER
from reconciler.backends.kubernetes.names import SERVER_ACCOUNT, can_have_secrets
from reconciler.backends.kubernetes.record_copies import fits_on_a_pod
from reconciler.model.desired import DesiredState, KubernetesSettings
from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.model.jobs import Job
from reconciler.model.names import first_few, natural_key
from reconciler.model.observed import Observed
from reconciler.model.selector_syntax import check_value
from reconciler.model.value import MILLION

_ONLY_ACK = (
    "NVIDIA's device plugin can't limit compute; on ACK, give the Cluster `kubernetes: {resources: ack}`"
)
_PICKS_GPUS = "the cluster picks the GPUs, so `disabledGpus` can't hold; cordon the node"
_FIXED_DEADLINE = "a running Pod's deadline can't be put off; keep `timeout`, or raise `run` to start anew"
_OUR_ACCOUNT = (
    f"the service account {SERVER_ACCOUNT} is the server's, and would give jobs the cluster; make another"
)
_ROUNDING = 2.0  # a Pod's times are whole seconds


def refuse_unsupported(desired: DesiredState, observed: Observed) -> None:
    subjects: defaultdict[str, list[str]] = defaultdict(list)
    for subject, problem in _problems(desired, observed):
        subjects[problem].append(subject)
    if subjects:
        lines = (
            f"  {first_few(sorted(each, key=natural_key))}: {problem}" for problem, each in subjects.items()
        )
        raise ReconcilerError(
            "\n".join(["Kubernetes can't do what the repo asks", *lines]), "Nothing was changed."
        )


def _problems(desired: DesiredState, observed: Observed) -> Iterator[tuple[str, str]]:
    is_ack = (desired.cluster.kubernetes or KubernetesSettings()).resources == "ack"
    labelled = [("the Cluster", desired.cluster.labels)]
    owners = {f"the pool {name}": pool for name, pool in desired.pools.items()}
    for subject, owner in {"the Cluster": desired.cluster.kubernetes, **owners}.items():
        if owner and owner.pods and owner.pods.service_account == SERVER_ACCOUNT:
            yield subject, _OUR_ACCOUNT
    for name, pool in desired.pools.items():
        labelled.append((f"the pool {name}", pool.labels))
        if pool.policy.schedule == "core_mem" and not is_ack:
            yield f"the pool {name}", _ONLY_ACK
    for name, node in desired.nodes.items():
        labelled.append((f"the node {name}", node.labels))
        if node.disabled_gpus:
            yield f"the node {name}", _PICKS_GPUS
    for subject, labels in labelled:
        for key, value in labels.items():
            try:
                check_value(value)
            except BadValue as error:
                yield subject, f"the label {key} can't be {value!r}. {error.hint}".removesuffix(".")
    for name, project in desired.projects.items():
        if project.run_as:
            yield f"the project {name}", "a Pod runs as its image's user, so `runAs` can't hold; set it there"
    for job in desired.jobs.values():
        yield from ((job.id, problem) for problem in _of_job(job, is_ack))
        if _outlasts_its_pod(job, observed):
            yield job.id, _FIXED_DEADLINE


def _of_job(job: Job, is_ack: bool) -> Iterator[str]:
    launch, request = job.launch, job.terms.request
    if not launch.image:
        yield "a Pod needs an `image`"
    if launch.source and any(mount.target == OWN_FOLDER for mount in launch.mounts):
        yield f"`source` is checked out at {OWN_FOLDER}, so no mount can be there"
    if launch.upload and any(mount.target == OWN_FOLDER for mount in launch.mounts):
        yield f"the folder is unpacked at {OWN_FOLDER}, so no mount can be there"
    if job.owner and not fits_on_a_pod(job):
        yield "its `command` and `env` are too long to be noted on a Pod; put them in a file of the folder"
    if launch.secrets and not can_have_secrets(job.project):
        yield "`secrets` need a project whose name a Secret can have: lower-case letters, digits and '-'"
    if request.gpu_compute and not is_ack:
        yield _ONLY_ACK
    elif request.gpu_compute % (MILLION // 20):
        yield "ACK takes `gpuCompute` in steps of 5%"
    elif request.mode == "memory" and request.gpus > 1 and not is_ack:
        yield "NVIDIA's device plugin can't promise slices of distinct GPUs; with `gpuMemory`, ask for one"


def _outlasts_its_pod(job: Job, observed: Observed) -> bool:
    record = observed.records.jobs.get(job.id)
    attempt = record.attempt if record else None
    if attempt is None or attempt.stop or attempt.run_hash != job.run_hash or job.suspend:
        return False
    statuses = [
        status
        for placement in attempt.placements
        if placement.node in observed.nodes
        for status in observed.nodes[placement.node].replicas
        if status.serial == attempt.serial
    ]
    began = max([attempt.started_at, *(each.began_at or 0 for each in statuses)])
    wanted = inf if job.terms.timeout is None else began + job.terms.timeout
    return any(wanted > (each.fixed_deadline or inf) + _ROUNDING for each in statuses)
