"""What a Job asks of the scheduler. Thousands of jobs ask the same, so each way of asking is checked once."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec
from pydantic import ValidationError

from reconciler.model.jobs import Request, Terms
from reconciler.model.taints import Toleration
from reconciler.repo.documents.fields import Fault
from reconciler.repo.documents.job import JobSpec, Resources
from reconciler.repo.documents.placement import Clause
from reconciler.repo.reading.packing import pack, unpack

DEMAND_FIELDS = frozenset(
    (
        *("resources", "replicas", "sameLabel", "priority", "preemptible", "timeout", "checkpointEvery"),
        *("constraints", "matchLabels", "requiredLabels", "tolerations", "toleratedTaints"),
    )
)


class Demands(msgspec.Struct, frozen=True, array_like=True):
    terms: Terms  # without constraints, as their meaning depends on LabelSchemas
    clauses: dict[str, tuple[Clause, ...]]  # by the field that they were typed in


class Checked(NamedTuple):
    terms: Terms
    encoded: bytes  # the Demands: quick to store, and to compare
    faults: tuple[Fault, ...]


decode_demands = msgspec.json.Decoder(Demands).decode


def distinct_tolerations(tolerations: Iterable[Toleration]) -> tuple[Toleration, ...]:
    return tuple(sorted(set(tolerations), key=str))


def check_demands(spec: JobSpec) -> Checked:
    terms = Terms(
        request=_request(spec.resources) if spec.resources else Request(),
        replicas=spec.replicas,
        same_label=spec.same_label,
        tolerations=distinct_tolerations([*(spec.tolerations or ()), *(spec.tolerated_taints or ())]),
        priority=spec.priority,
        preemptible=spec.preemptible,
        timeout=spec.timeout,
        checkpoint_every=spec.checkpoint_every,
    )
    fields = {
        "constraints": spec.constraints,
        "matchLabels": spec.match_labels,
        "requiredLabels": spec.required_labels,
    }
    demands = Demands(terms, {field: clauses for field, clauses in fields.items() if clauses})
    return Checked(terms, msgspec.json.encode(demands), _conflicts(spec.resources) if spec.resources else ())


def check_typed_demands(fields: Mapping[str, object]) -> Checked | None:
    """From those fields of a spec, as they were typed. None where one of them doesn't parse."""
    return _check_packed(pack(fields))


@lru_cache(maxsize=1 << 14)
def _check_packed(fields: bytes) -> Checked | None:
    try:
        return check_demands(JobSpec.model_validate(unpack(fields) | JobSpec.stand_ins))
    except ValidationError:
        return None


def _request(spec: Resources) -> Request:
    gpus = spec.gpus or (1 if spec.gpu_memory or spec.mig_profile else 0)
    size, share = spec.gpu_memory or (0, 0)
    return Request(gpus, size, share, spec.gpu_compute, spec.mig_profile, spec.cpu, spec.memory)


def _conflicts(spec: Resources) -> tuple[Fault, ...]:
    if spec.mig_profile and (spec.gpu_memory or spec.gpu_compute or spec.gpus not in (None, 1)):
        message = "migProfile asks for exactly one instance for each replica"
        hint = "Remove gpus, gpuMemory and gpuCompute. For more instances, raise replicas."
        return (Fault(("resources", "migProfile"), "conflict", message, hint),)
    if spec.gpu_compute and not spec.gpu_memory:
        message = "gpuCompute has no effect without gpuMemory"
        return (Fault(("resources", "gpuCompute"), "no-effect", message, "Add gpuMemory."),)
    if spec.gpu_memory and spec.gpus == 0:
        message = "gpuMemory is a share of at least one GPU"
        return (Fault(("resources", "gpus"), "conflict", message, "Remove gpus, or gpuMemory."),)
    return ()
