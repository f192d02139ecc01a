"""Translates between GPUs and the resource names of NVIDIA's device plugin and of Alibaba Cloud's ACK."""

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

from reconciler.backends.kubernetes.objects import GuestSpec, KubeNode, quantity
from reconciler.model import mig
from reconciler.model.hardware import GIB, Gpu, Hardware
from reconciler.model.jobs import Request
from reconciler.model.value import MILLION, Value

WHOLE = "nvidia.com/gpu"
SLICE = "nvidia.com/gpu.shared"
MIG = "nvidia.com/mig-"
ACK_WHOLE = "aliyun.com/gpu"
ACK_MEMORY = "aliyun.com/gpu-mem"
ACK_COMPUTE = "aliyun.com/gpu-core.percentage"
ACK_COUNT = "aliyun.com/gpu-count"  # a resource of a Node, and a label of a Pod

_MOST_GPUS = 256
_SHARING = "nvidia.com/gpu.sharing-strategy"
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "aliyun.accelerator/nvidia_name",
    "cloud.google.com/gke-accelerator",
)


class NodeGpus(Value, frozen=True):
    count: int = 0
    model: str = ""
    memory: int = 0


def gpus_of(node: KubeNode, known: NodeGpus) -> NodeGpus:
    """Falls back on the `known` ones, since a restarting device plugin briefly drops its labels and resources."""
    labels, capacity = node.metadata.labels, node.status.capacity
    # The labels come first: a time-sliced GPU counts several times in the capacity.
    counts = [labels.get("nvidia.com/gpu.count"), labels.get("aliyun.accelerator/nvidia_count")]
    counts += (capacity.get(key) for key in (ACK_COUNT, ACK_WHOLE, WHOLE))
    count = max(next(filter(None, map(quantity, filter(None, counts))), 0), known.count)
    if any(quantity(capacity.get(key, "")) for key in (ACK_MEMORY, SLICE)):
        count = max(count, 1)
    memory = (
        quantity(labels.get("nvidia.com/gpu.memory", "")) << 20
        or quantity(labels.get("aliyun.accelerator/nvidia_mem", "").removesuffix("B"))
        or quantity(capacity.get(ACK_MEMORY, "")) * GIB // max(count, 1)
    )
    model = next(filter(None, map(labels.get, _MODEL_LABELS)), known.model)
    return NodeGpus(min(count, _MOST_GPUS), model, max(memory, 0) or known.memory)


def parts_of(node: KubeNode, cards: NodeGpus) -> int:
    """How many units of a sharing resource make one GPU."""
    capacity = node.status.capacity
    units = quantity(capacity.get(ACK_MEMORY, "")) or quantity(capacity.get(SLICE, ""))
    return units // max(cards.count, 1)


def hardware_of(node: KubeNode, cards: NodeGpus, faults: tuple[str, ...]) -> Hardware:
    capacity, labels = node.status.capacity, node.metadata.labels
    return Hardware(
        quantity(capacity.get("cpu", ""), 1000),
        quantity(capacity.get("memory", "")),
        _gpus(cards, faults),
        arch="arm64" if labels.get("kubernetes.io/arch") == "arm64" else "x64",
        cuda_version=labels.get("nvidia.com/cuda.runtime-version.full", ""),
        driver_version=labels.get("nvidia.com/cuda.driver-version.full", ""),
        gpu_parts=parts_of(node, cards),
    )


@lru_cache(maxsize=1024)
def _gpus(cards: NodeGpus, faults: tuple[str, ...]) -> tuple[Gpu, ...]:
    return tuple(Gpu("", cards.model or "unknown", cards.memory, fault) for fault in faults)


def resource_of(scheme: str, schedule: str) -> str:
    """The one that a node offers under this schedule. MIG has one for each profile."""
    if schedule in ("share", "cgpu", "core_mem"):
        return ACK_MEMORY if scheme == "ack" else SLICE
    return ACK_WHOLE if (scheme, schedule) == ("ack", "topology") else WHOLE


def offered(
    node: KubeNode, cards: NodeGpus, scheme: str, schedule: str, profiles: tuple[str, ...]
) -> tuple[int, str]:
    """How many of its GPUs the node's plugin offers under this schedule, and as which resource."""
    allocatable = node.status.allocatable
    if schedule == "mig":
        units = {name: quantity(allocatable.get(MIG + name, "")) for name in profiles}
        each = [(units[name] // profiles.count(name), MIG + name) for name in profiles]
        return min(each, default=(cards.count, ""))
    name = resource_of(scheme, schedule)
    if (name, schedule) == (SLICE, "cgpu") and node.metadata.labels.get(_SHARING) == "time-slicing":
        return 0, f"{name} under MPS, which limits memory"
    size = max(parts_of(node, cards), 1) if name in (ACK_MEMORY, SLICE) else 1
    return quantity(allocatable.get(name, "")) // size, name


def gpu_limits(request: Request, scheme: str, schedule: str, cards: NodeGpus, parts: int) -> dict[str, int]:
    """Memory is rounded up to whole parts, just as the scheduler books it."""
    if request.mode == "none":
        return {}
    if request.mode == "mig":
        return {MIG + request.mig_profile: 1}
    if request.mode == "whole":
        return {resource_of(scheme, schedule): request.gpus}
    share = Fraction(request.gpu_memory_share, MILLION) or Fraction(request.gpu_memory, cards.memory or 1)
    parts = parts or (cards.memory // GIB if scheme == "ack" else 1)
    limits = {resource_of(scheme, "share"): max(math.ceil(share * parts), 1) * request.gpus}
    if request.gpu_compute:
        limits[ACK_COMPUTE] = request.gpu_compute * 100 // MILLION * request.gpus
    return limits


def requested(spec: GuestSpec) -> dict[str, int]:
    """What Kubernetes' scheduler counts for a Pod, with CPU in thousandths."""
    total: dict[str, int] = {}
    peak: dict[str, int] = {}
    for container in spec.init_containers:
        if container.restart_policy == "Always":  # a sidecar, which runs on beside all that follow
            total = _plus(total, container.resources.requests)
        else:
            during = _plus(total, container.resources.requests)
            peak |= {name: amount for name, amount in during.items() if amount > peak.get(name, 0)}
    for container in spec.containers:
        total = _plus(total, container.resources.requests)
    total |= {name: amount for name, amount in peak.items() if amount > total.get(name, 0)}
    if spec.resources:
        total |= _plus({}, spec.resources.requests)
    return _plus(total, spec.overhead)


def _plus(total: dict[str, int], requests: Mapping[str, str]) -> dict[str, int]:
    return total | {
        name: total.get(name, 0) + quantity(text, 1000 if name == "cpu" else 1)
        for name, text in requests.items()
    }


def gpus_in(amounts: Mapping[str, int], hardware: Hardware) -> Fraction | int:
    found: Fraction | int = amounts.get(WHOLE, 0) + amounts.get(ACK_WHOLE, 0)
    if shared := amounts.get(ACK_MEMORY, 0) + amounts.get(SLICE, 0):
        found += Fraction(shared, hardware.gpu_parts or shared)
    for name, count in amounts.items():
        if name.startswith(MIG) and hardware.gpus:
            family = mig.family_of(hardware.gpus[0])
            profile = family.profiles.get(name.removeprefix(MIG)) if family else None
            found += Fraction(count * profile.compute, family.compute) if family and profile else count
    return found
