"""What a machine is made of, and the labels detected from that."""

from functools import lru_cache
from typing import Literal

from reconciler.model.gpu_models import short_model
from reconciler.model.label_types import LabelType
from reconciler.model.value import Value

GIB = 1 << 30
UNLINKED_BANDWIDTH = 32

DETECTED_LABELS = {
    "gpu-brand": LabelType(),
    "gpu-model": LabelType(),
    "gpu-count": LabelType("integer"),
    "gpu-mem-gb": LabelType("integer"),
    "cpu-cores": LabelType("integer"),
    "mem-gb": LabelType("integer"),
    "arch": LabelType(),
    "cuda-version": LabelType("version"),
    "driver-version": LabelType("version"),
}


class MigProfile(Value, frozen=True):
    """A size of MIG instance that a GPU offers."""

    name: str  # like 1g.10gb+me
    compute: int  # slices
    memory: int  # slices
    starts: tuple[int, ...]  # the memory slices that it may begin at
    most: int  # instances on one GPU


class Gpu(Value, frozen=True):
    """Its index is its position in `Hardware.gpus`."""

    uuid: str
    model: str
    memory: int  # bytes; the machine's, for a GPU that has none of its own
    fault: str = ""  # why it takes no jobs
    xid: int = 0  # the error that keeps it faulty until an administrator clears it
    mig: Literal["", "unsupported", "off", "on"] = ""  # its MIG mode; empty where that isn't known
    mig_profiles: tuple[MigProfile, ...] = ()  # where the card itself has stated them


class GpuLink(Value, frozen=True):
    """GPUs of one machine that are connected to each other, by NVLink or PCIe."""

    gpus: tuple[int, ...]
    bandwidth: int  # GB/s between any two of them


class Hardware(Value, frozen=True):
    """A machine's CPU, memory and GPUs, the links between those GPUs, and its driver's version."""

    cpu: int  # thousandths of a core
    memory: int  # bytes
    gpus: tuple[Gpu, ...] = ()
    links: tuple[GpuLink, ...] = ()
    arch: str = "x64"
    cuda_version: str = ""
    driver_version: str = ""
    simulated: bool = False
    gpu_parts: int = 0  # a shared GPU's memory is handed out in so many equal parts; 0: in any amount
    gpu_parts_per_replica: int = 0  # the most of those parts that one replica can be given; 0: all

    def detected_labels(self) -> dict[str, str]:
        card = (self.gpus[0].model, self.gpus[0].memory) if self.gpus else None
        versions = self.cuda_version, self.driver_version
        return _labels(len(self.gpus), card, self.cpu, self.memory, self.arch, *versions).copy()


@lru_cache(256)
def _labels(
    gpus: int, card: tuple[str, int] | None, cpu: int, memory: int, arch: str, cuda: str, driver: str
) -> dict[str, str]:
    labels = {
        "gpu-count": str(gpus),
        "cpu-cores": str(cpu // 1000),
        "mem-gb": str(_nearest_gib(memory)),
        "arch": arch,
    }
    if card:
        labels["gpu-brand"] = "nvidia"
        labels["gpu-model"] = short_model(card[0])
        labels["gpu-mem-gb"] = str(_nearest_gib(card[1]))
    if cuda:
        labels["cuda-version"] = cuda
    if driver:
        labels["driver-version"] = driver
    return labels


def _nearest_gib(size: int) -> int:
    return (size + GIB // 2) // GIB
