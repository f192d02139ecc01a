"""What a machine is made of, and the labels detected from that."""

import re
from functools import lru_cache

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

_MAKERS_WORDS = {"nvidia", "tesla", "geforce", "quadro"}
_SERIES_WORDS = {"rtx", "gtx", "titan"}


class Gpu(Value, frozen=True):
    """Its index is its position in `Hardware.gpus`."""

    uuid: str
    model: str
    memory: int  # bytes
    fault: str = ""  # why it takes no jobs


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

    def detected_labels(self) -> dict[str, str]:
        labels = {
            "gpu-count": str(len(self.gpus)),
            "cpu-cores": str(self.cpu // 1000),
            "mem-gb": str(_nearest_gib(self.memory)),
            "arch": self.arch,
        }
        if self.gpus:
            labels["gpu-brand"] = "nvidia"
            labels["gpu-model"] = short_model(self.gpus[0].model)
            labels["gpu-mem-gb"] = str(_nearest_gib(self.gpus[0].memory))
        if self.cuda_version:
            labels["cuda-version"] = self.cuda_version
        if self.driver_version:
            labels["driver-version"] = self.driver_version
        return labels


@lru_cache(1024)
def short_model(name: str) -> str:
    """`NVIDIA A100-SXM4-80GB` is `a100`; `NVIDIA GeForce RTX 4090` is `rtx4090`."""
    words: list[str] = [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _MAKERS_WORDS]
    if not words:
        return "unknown"
    if words[0] not in _SERIES_WORDS:
        return words[0]
    last = next((at for at, word in enumerate(words) if any(map(str.isdigit, word))), len(words))
    return "".join(words[: last + 1])


def _nearest_gib(size: int) -> int:
    return (size + GIB // 2) // GIB
