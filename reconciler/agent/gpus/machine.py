"""The devices of the machine that an agent runs on, which may have no GPU, or a driver that has broken."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from reconciler.agent import disk
from reconciler.agent.devices import Inspection
from reconciler.agent.gpus.inventory import without_gpus
from reconciler.agent.gpus.real import RealDevices
from reconciler.agent.runs import Run
from reconciler.agent.supervisor import files
from reconciler.model.hardware import Hardware
from reconciler.model.value import Value


class _Seen(Value, frozen=True):
    hardware: Hardware


class MachineDevices(RealDevices):
    """It remembers the GPUs, so that a machine which starts without its driver isn't taken for a CPU node."""

    def __init__(self, state_dir: Path) -> None:
        self._file = state_dir / "gpus.json"
        self._seen = disk.load(self._file, _Seen)
        super().__init__(self._seen.hardware if self._seen else without_gpus(), state_dir / "mps")

    def inspect(self, ours: Sequence[Run]) -> Inspection:
        found = super().inspect(ours)
        seen = _Seen(
            replace(found.hardware, gpus=tuple(replace(gpu, fault="") for gpu in found.hardware.gpus))
        )
        if found.hardware.gpus and seen != self._seen:
            with suppress(OSError):  # a full disk must not silence the node
                files.replace(self._file, disk.encode(seen), durable=True)
                self._seen = seen
        return found
