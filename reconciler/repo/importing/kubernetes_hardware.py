"""A Kubernetes node's hardware, from its capacity and from the labels of NVIDIA's and Alibaba's plugins."""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal

from reconciler.model import mig
from reconciler.model.errors import BadValue
from reconciler.model.hardware import GIB, Gpu, Hardware
from reconciler.model.quantities import parse_cpu, parse_size
from reconciler.repo import limits
from reconciler.repo.documents.fields import parse_whole
from reconciler.repo.importing.input_value import InputValue

DISCOVERED = ("nvidia.com/", "aliyun.accelerator/")
"""The labels that those plugins keep up to date."""

_MIG_RESOURCE = "nvidia.com/mig-"
_COUNT_LABELS = ("nvidia.com/gpu.count", "aliyun.accelerator/nvidia_count")
_COUNT_RESOURCES = ("aliyun.com/gpu-count", "aliyun.com/gpu", "nvidia.com/gpu")
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "aliyun.accelerator/nvidia_name",
    "cloud.google.com/gke-accelerator",
)
_EXPONENT = re.compile(r"[0-9.]{1,20}[eE][+-]?[0-9]{1,2}")


class NodeHardware:
    def __init__(self, node: InputValue) -> None:
        self._labels = node["metadata"]["labels"]
        status = node["status"]
        self._resources = status["allocatable" if status["capacity"].is_missing else "capacity"]

    def read(self) -> Hardware:
        """What isn't stated is zero, or `unknown`."""
        # The labels come first: a time-sliced GPU counts several times in the capacity.
        counts = [
            *(self._labels[key] for key in _COUNT_LABELS),
            *(self._resources[key] for key in _COUNT_RESOURCES),
        ]
        count = next(filter(None, (_amount(each, _count) for each in counts)), 0)
        model = next(filter(None, (self._labels[key].text() for key in _MODEL_LABELS)), "unknown")
        memory = (
            _amount(self._labels["nvidia.com/gpu.memory"], _count) << 20
            or _amount(self._labels["aliyun.accelerator/nvidia_mem"], parse_size)
            or _amount(self._resources["aliyun.com/gpu-mem"], _count) * GIB // max(count, 1)
        )
        if count > limits.GPUS_IN_NODE:
            raise self._resources.error(f"{count:,} GPUs are more than one node can have")
        return Hardware(
            _amount(self._resources["cpu"], parse_cpu),
            _amount(self._resources["memory"], _bytes),
            (Gpu("", model, memory),) * count,
            arch="arm64" if self._labels["kubernetes.io/arch"].text() == "arm64" else "x64",
        )

    @property
    def is_divided(self) -> bool:
        """Whether it offers parts of GPUs."""
        shared = any(
            _amount(self._resources[key], _count) for key in ("nvidia.com/gpu.shared", "aliyun.com/gpu-mem")
        )
        product = self._labels[_MODEL_LABELS[0]].text()
        return shared or bool(self._instances()) or "-MIG-" in product or product.endswith("-SHARED")

    def mig_profiles(self, hardware: Hardware) -> tuple[str, ...]:
        """The instances of each GPU; empty unless all GPUs can be seen to have the same."""
        instances, gpus = self._instances(), len(hardware.gpus)
        if not gpus or any(count % gpus or count > 8 * gpus for count in instances.values()):
            return ()
        names = [name for name in sorted(instances, reverse=True) for _ in range(instances[name] // gpus)]
        return () if mig.layout_problem(hardware.gpus[:1], names) else tuple(names)

    def _instances(self) -> Mapping[str, int]:
        return {
            key.removeprefix(_MIG_RESOURCE): count
            for key in self._resources.texts()
            if key.startswith(_MIG_RESOURCE) and (count := _amount(self._resources[key], _count))
        }


def _amount(given: InputValue, parse: Callable[[str], int]) -> int:
    text = given.text().strip()
    try:
        return parse(f"{Decimal(text):f}" if _EXPONENT.fullmatch(text) else text) if text else 0
    except (BadValue, ArithmeticError) as error:
        raise given.error(f"{text!r} is not a quantity") from error


def _count(text: str) -> int:
    """Kubernetes writes 1000 as `1k`."""
    return parse_whole(text.removesuffix("k"), 0, 2**31) * (1000 if text.endswith("k") else 1)


def _bytes(text: str) -> int:
    """To Kubernetes, `m` is thousandths."""
    return math.ceil(parse_size(text[:-1]) / 1000) if text.endswith("m") else parse_size(text)
