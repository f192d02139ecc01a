"""Writes jobs and their arrival times as a workload: the JSON Lines that `repo.workload` reads."""

import json

from reconciler.model.jobs import Job, Request
from reconciler.model.quantities import format_cpu, format_duration, format_percent, format_size
from reconciler.model.selectors import as_texts
from reconciler.model.taints import Toleration
from reconciler.model.workload import Arrival


def workload_line(arrival: Arrival) -> str:
    return json.dumps(workload_entry(arrival))


def workload_entry(arrival: Arrival) -> dict[str, object]:
    line: dict[str, object] = {"name": arrival.job.name, "arrival": arrival.at}
    if arrival.duration is not None:
        line["duration"] = arrival.duration
    if arrival.job.owner:
        line["owner"] = arrival.job.owner
    if arrival.origin is not None:
        line["origin"] = round(arrival.origin)
    return line | {"spec": _spec(arrival.job)}


def _spec(job: Job) -> dict[str, object]:
    terms = job.terms
    spec: dict[str, object] = {
        "project": job.project,
        "command": job.launch.command,
        "workdir": job.launch.workdir or None,
        "resources": _resources(terms.request) or None,
        "replicas": terms.replicas if terms.replicas > 1 else None,
        "sameLabel": terms.same_label or None,
        "constraints": as_texts(terms.constraints) or None,
        "tolerations": [_toleration(each) for each in terms.tolerations] or None,
        "priority": terms.priority or None,
        "preemptible": None if terms.preemptible else False,
        "restart": None if job.restart == "never" else job.restart,
        "timeout": None if terms.timeout is None else format_duration(terms.timeout),
        "checkpointEvery": terms.checkpoint_every and format_duration(terms.checkpoint_every),
        "gracePeriod": None if job.grace_period == 30 else format_duration(job.grace_period),
    }
    return {field: value for field, value in spec.items() if value is not None}


def _resources(request: Request) -> dict[str, object]:
    share = request.gpu_memory_share
    resources: dict[str, object] = {
        "gpus": not request.mig_profile and request.gpus,
        "gpuMemory": format_percent(share) if share else request.gpu_memory and _size(request.gpu_memory),
        "gpuCompute": request.gpu_compute and format_percent(request.gpu_compute),
        "migProfile": request.mig_profile,
        "cpu": request.cpu and format_cpu(request.cpu),
        "memory": request.memory and _size(request.memory),
    }
    return {field: value for field, value in resources.items() if value}


def _size(size: int) -> str:
    """A small number with no unit would be refused as a slip."""
    text = format_size(size)
    return f"{text}B" if text.isdigit() else text


def _toleration(toleration: Toleration) -> object:
    """Only Kubernetes' object form can tolerate every key."""
    if toleration.key:
        return str(toleration)
    return {"operator": "Exists"} | ({"effect": toleration.effect} if toleration.effect else {})
