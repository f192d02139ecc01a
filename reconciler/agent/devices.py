"""The agent's interface to its machine's GPUs, and the simulated GPUs that stand in for real ones."""

import uuid
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

from reconciler.agent.runs import SupervisedRun
from reconciler.agent.sampling.meter import GpuMeter
from reconciler.agent.sampling.simulated import SimulatedMeter
from reconciler.model.hardware import Hardware
from reconciler.model.node_reports import ForeignProcess
from reconciler.model.policy import Hook, Policy
from reconciler.model.simulated_load import JobLoad
from reconciler.wire.assignment import StartSpec


class DeviceError(Exception):
    """The GPUs can't do what was asked. Its text goes into the node's report."""


class GpuInspection(NamedTuple):
    hardware: Hardware
    foreign: tuple[ForeignProcess, ...] = ()
    ready: bool = True


class Card(NamedTuple):
    """How the machine itself numbers a GPU. None where the driver doesn't say, or the card doesn't answer."""

    uuid: str
    pci_address: tuple[int, int, int] | None  # domain, bus, device
    minor: int | None  # the N of /dev/nvidiaN
    in_mig_mode: bool = False


class Devices:
    """A node's GPUs. The defaults suit GPUs that need no setting up. Every method is safe to repeat."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware  # as last seen

    def inspect(self, ours: Sequence[SupervisedRun]) -> GpuInspection:
        return GpuInspection(self.hardware)

    def cards(self) -> list[Card]:
        """One for each of `hardware.gpus`, in that order."""
        return [Card(gpu.uuid, (0, at, 0), None) for at, gpu in enumerate(self.hardware.gpus)]

    def meter(self) -> GpuMeter | None:
        """A new one. None where the node's use is unknown."""
        return None

    def close_driver(self) -> None:
        """Closes the driver, which a hook may want to unload."""

    def clear_faults(self, uuids: Collection[str]) -> None:
        """Forgets the errors that these GPUs have reported."""

    def default_reset_hook(self, policy: Policy) -> Hook:
        """For a policy that has none of its own."""
        return ()

    def tear_down(self, policy: Policy) -> None: ...

    def set_up(self, policy: Policy) -> None: ...

    def check(self, policy: Policy) -> None: ...

    @abstractmethod
    def environment(self, policy: Policy, start: StartSpec) -> dict[str, str]:
        """The variables that give a replica its GPUs and its limits."""


def gpu_uuids(hardware: Hardware, start: StartSpec) -> list[str]:
    if missing := [index for index in start.gpus if index >= len(hardware.gpus)]:
        raise DeviceError(f"the node has no GPU {missing[0]}")
    return [hardware.gpus[index].uuid for index in start.gpus]


class SimulatedDevices(Devices):
    def __init__(self, hardware: Hardware, load: Sequence[JobLoad] = ()) -> None:
        super().__init__(hardware)
        self._load = load

    def meter(self) -> GpuMeter | None:
        return SimulatedMeter(self.hardware, self._load) if self._load else None

    def environment(self, policy: Policy, start: StartSpec) -> dict[str, str]:
        uuids = gpu_uuids(self.hardware, start)
        if start.instance is not None:
            uuids = [f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, f'{gpu}/{start.instance}')}" for gpu in uuids]
        return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}
