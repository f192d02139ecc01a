"""Turns what NVIDIA's DCGM exporter says of one node into a sample.

The exporter has a line for each metric of each GPU, or of each MIG instance, with the Pod that holds it among its
labels. It leaves out a value that DCGM doesn't have, though some releases print DCGM's huge markers for that. The
figures of a GPU that Pods share are the whole GPU's, whichever of those Pods it names.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from reconciler.model.samples import GpuSample, ReplicaSample, plausible_gpu, within

_PERCENT = "DCGM_FI_DEV_GPU_UTIL"  # of one moment; a MIG instance has none, or always 0
_ACTIVE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"  # a ratio, and a mean since the last value; only data-centre cards have it
_MIB_USED = "DCGM_FI_DEV_FB_USED"
_WATTS = "DCGM_FI_DEV_POWER_USAGE"
_DEGREES = "DCGM_FI_DEV_GPU_TEMP"
_LINE = re.compile(
    rf"^((?:{_PERCENT}|{_ACTIVE}|{_MIB_USED}|{_WATTS}|{_DEGREES})\{{.{{0,4096}}\}}) +(\S+)", re.MULTILINE
)
_MOST_MIB = 1 << 26
_MOST_WATTS = 10_000


class PodReplica(NamedTuple):
    pod: str  # NAMESPACE/NAME
    serial: int
    rank: int
    gpus: tuple[int, ...]
    shares_gpus: bool


@dataclass
class Device:
    """A GPU, or one of its MIG instances."""

    gpu: int
    slices: int  # of compute; 0 for a whole GPU
    pods: set[str] = field(default_factory=set)
    values: dict[str, float] = field(default_factory=dict)

    def sample(self) -> GpuSample:
        value = self.values.get
        active, percent, mib = within(value(_ACTIVE), 1), within(value(_PERCENT), 100), value(_MIB_USED)
        active = active and round(active, 3)  # a few millionths are no work
        utilisation = active if active or percent is None or self.slices else percent / 100
        memory = None if (mib := within(mib, _MOST_MIB)) is None else round(mib * (1 << 20))
        return plausible_gpu(GpuSample(utilisation, memory, value(_WATTS), value(_DEGREES)))


class _Series(NamedTuple):
    metric: str
    gpu: int
    instance: str
    slices: int
    pod: str


def sensor_readings(devices: Sequence[Device]) -> str:
    """It keeps changing while the exporter works, as even an idle GPU's power does. Empty if it has no power."""
    values = [each.values for each in devices]
    return repr(values) if any(within(each.get(_WATTS), _MOST_WATTS) for each in values) else ""


def devices_in(text: str) -> list[Device]:
    found: dict[tuple[int, str], Device] = {}
    for name, value in _LINE.findall(text):
        with suppress(ValueError):
            if series := _series(name):
                device = found.setdefault((series.gpu, series.instance), Device(series.gpu, series.slices))
                device.pods.update([series.pod] if series.pod else ())
                # Where each Pod on a GPU has a line, the GPU's own is the highest.
                device.values[series.metric] = max(float(value), device.values.get(series.metric, -1e9))
    return [found[key] for key in sorted(found)]


@lru_cache(maxsize=1 << 16)  # the parser is slow, and only the values change between two readings
def _series(text: str) -> _Series | None:
    from prometheus_client.parser import text_string_to_metric_families

    with suppress(ValueError, LookupError):
        [[sample]] = (family.samples for family in text_string_to_metric_families(f"{text} 0"))
        label = sample.labels.get
        pod, namespace = label("pod") or label("pod_name"), label("namespace") or label("pod_namespace")
        instance, slices = label("GPU_I_ID", ""), re.search("([1-9])g", label("GPU_I_PROFILE", ""))
        size = int(slices[1]) if slices else int(bool(instance))
        return _Series(
            sample.name, int(sample.labels["gpu"]), instance, size, f"{namespace}/{pod}" if pod else ""
        )
    return None


def node_use(
    devices: Sequence[Device], gpu_count: int, replicas: Iterable[PodReplica]
) -> tuple[tuple[GpuSample, ...], tuple[ReplicaSample, ...]]:
    """The kubelet chooses a Pod's GPUs, so each is shown at the index that its replica has booked."""
    by_card: defaultdict[int, list[Device]] = defaultdict(list)
    for device in devices:
        by_card[device.gpu].append(device)
    # Under the device plugin's `single` strategy, each MIG instance counts as one of the node's GPUs.
    unplaced = [[each] for each in devices] if len(devices) == gpu_count else list(by_card.values())
    placed: dict[int, list[Device]] = {}
    samples = []
    for replica in replicas:
        held = [each for each in devices if replica.pod in each.pods][: len(replica.gpus)]
        for index, device in zip(replica.gpus, held, strict=False):
            if index not in placed and (card := next((each for each in unplaced if device in each), None)):
                placed[index] = card
                unplaced.remove(card)
        parts = [_part(device, replica) for device in held]
        parts += [GpuSample()] * (len(replica.gpus) - len(parts))
        samples.append(ReplicaSample(replica.serial, replica.rank, tuple(parts)))
    rest = iter(unplaced)
    return tuple(_whole(placed.get(index) or next(rest, [])) for index in range(gpu_count)), tuple(samples)


def _part(device: Device, replica: PodReplica) -> GpuSample:
    sample = device.sample()
    if replica.shares_gpus or len(device.pods) > 1:
        return GpuSample(0.0 if sample.utilisation == 0 else None)
    return GpuSample(sample.utilisation, sample.memory_used) if device.slices else sample


def _whole(devices: Sequence[Device]) -> GpuSample:
    """Of a GPU in MIG mode, the mean of its instances by their sizes. Each of them has the GPU's sensors."""
    devices = [each for each in devices if each.slices] or devices
    samples = [each.sample() for each in devices]
    if len(samples) < 2:
        return samples[0] if samples else GpuSample()
    pairs = zip(samples, devices, strict=True)
    busy = [each.utilisation * device.slices for each, device in pairs if each.utilisation is not None]
    sizes = [each.memory_used for each in samples if each.memory_used is not None]
    return GpuSample(
        round(sum(busy) / sum(each.slices for each in devices), 4) if len(busy) == len(samples) else None,
        sum(sizes) if len(sizes) == len(samples) else None,
        samples[0].power,
        samples[0].temperature,
    )
