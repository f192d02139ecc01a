"""This machine's real GPUs, and how each way of sharing them (shares, limits, MIG) is set up and undone."""

from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from reconciler.agent import disk
from reconciler.agent.devices import Card, DeviceError, Devices, GpuInspection, gpu_uuids
from reconciler.agent.gpus import limits, mig
from reconciler.agent.gpus.health import XidMonitor
from reconciler.agent.gpus.inventory import (
    NO_ANSWER,
    foreign_processes,
    read_card,
    read_hardware,
    without_gpus,
)
from reconciler.agent.gpus.nvml import NoDriver, Nvml
from reconciler.agent.gpus.use import NvmlMeter
from reconciler.agent.runs import SupervisedRun
from reconciler.agent.sampling.meter import GpuMeter
from reconciler.agent.supervisor import files
from reconciler.model.hardware import Gpu, Hardware
from reconciler.model.policy import LIMITED_SCHEDULES, Hook, Policy
from reconciler.model.value import Value
from reconciler.wire.assignment import StartSpec


def probe() -> GpuInspection:
    """This machine with nothing of ours on it. Raises DeviceError where NVML doesn't work."""
    with closing(Nvml()) as nvml, nvml.use("list the GPUs") as api:
        hardware = read_hardware(api, None)
        return GpuInspection(hardware, foreign_processes(api, hardware, ()))


class RealDevices(Devices):
    """GPUs driven through NVML. Faulty ones are noted in the folder `faults`, beside the MPS folder."""

    def __init__(self, last_seen: Hardware, mps_folder: Path) -> None:
        super().__init__(last_seen)
        self._health = XidMonitor(mps_folder.with_name("faults"))
        self._nvml = Nvml(self._health.stop_listening)
        self._mps = limits.MpsDaemon(mps_folder)

    def inspect(self, ours: Sequence[SupervisedRun]) -> GpuInspection:
        """With a broken driver the node is not ready; its jobs are still reported, and can be stopped."""
        try:
            self._read()
            if not self.hardware.gpus:
                return GpuInspection(self.hardware)
            with self._nvml.use("list the GPUs' processes") as api:
                return GpuInspection(self.hardware, foreign_processes(api, self.hardware, ours))
        except DeviceError:
            return GpuInspection(self.hardware, ready=False)

    def cards(self) -> list[Card]:
        if not self.hardware.gpus:
            return []
        with self._nvml.use("read the GPUs' addresses") as api:
            return [read_card(api, gpu.uuid) for gpu in self.hardware.gpus]

    def meter(self) -> GpuMeter:
        return NvmlMeter(self._nvml, self)

    def close_driver(self) -> None:
        self._nvml.close()

    def clear_faults(self, uuids: Collection[str]) -> None:
        self._health.clear(uuids)

    def default_reset_hook(self, policy: Policy) -> Hook:
        if policy.schedule in LIMITED_SCHEDULES and limits.CGPU_UNINSTALL.exists():
            return ("bash", str(limits.CGPU_UNINSTALL))
        return ()

    def tear_down(self, policy: Policy) -> None:
        if policy.schedule in LIMITED_SCHEDULES and (self._mps.was_started() or self._gpus()):
            with self._nvml.use("restore the compute mode") as api:
                self._mps.stop(api)
        elif policy.schedule == "mig":
            for gpu in self._gpus():
                with self._nvml.use(f"leave MIG mode on {gpu.uuid}") as api:
                    mig.clear(api, api.nvmlDeviceGetHandleByUUID(gpu.uuid))
                    mig.switch(api, gpu, on=False)

    def set_up(self, policy: Policy) -> None:
        if policy.schedule in LIMITED_SCHEDULES and not limits.has_cgpu() and self._mps.is_installed():
            self._start_mps()
        elif policy.schedule == "mig":
            for gpu in self._gpus():
                self._split(gpu, policy)

    def check(self, policy: Policy) -> None:
        gpus = self._gpus()
        if policy.schedule in LIMITED_SCHEDULES and not limits.has_cgpu():
            self._mps.require()
            if not self._mps.answers():
                raise DeviceError("the MPS daemon doesn't answer")
        elif policy.schedule == "mig":
            for gpu in gpus:
                if sorted(slot.profile for slot in self._instances(gpu)) != sorted(policy.mig_profiles):
                    raise DeviceError(f"{gpu.uuid} isn't split into {', '.join(policy.mig_profiles)}")

    def environment(self, policy: Policy, start: StartSpec) -> dict[str, str]:
        uuids = gpu_uuids(self.hardware, start)
        gpus = [self.hardware.gpus[index] for index in start.gpus]
        env = {}
        if start.instance is None and (split := [gpu.uuid for gpu in gpus if gpu.mig == "on"]):
            raise DeviceError(f"{split[0]} is in MIG mode")
        if start.instance is not None:
            uuids = [self._instance_uuid(gpu, policy, start.instance) for gpu in gpus]
        elif gpus and policy.schedule in LIMITED_SCHEDULES and limits.has_cgpu():
            if not start.launch.image:
                raise DeviceError(
                    "this node's limits are cGPU's, which hold only containers; give the job an image"
                )
            env = limits.cgpu_environment(gpus, start.request)
        elif gpus and policy.schedule in LIMITED_SCHEDULES:
            if not self._mps.answers():  # CUDA would run with no limits and no error
                self._start_mps()
            env = self._mps.environment(gpus, start.request)
        return env | {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}

    def _gpus(self) -> list[Gpu]:
        """Read afresh, since a hook may have changed the driver. Those that don't answer are left alone."""
        self._read()
        return [gpu for gpu in self.hardware.gpus if not gpu.fault.startswith(NO_ANSWER)]

    def _read(self) -> None:
        """Having no GPU is an error only on a machine that had some."""
        try:
            with self._nvml.use("list the GPUs") as api:
                found = read_hardware(api, self.hardware)
                self._health.listen(api, found)
        except NoDriver:
            if self.hardware.gpus:
                raise
            return
        if self.hardware.gpus and not found.gpus:
            self._nvml.close()  # it looks for GPUs only as it opens
            raise DeviceError("NVML no longer lists any GPU")
        self.hardware = self._health.with_faults(found)

    def _start_mps(self) -> None:
        gpus = self._gpus()
        with self._nvml.use("set the compute mode") as api:
            self._mps.start(api, gpus)

    def _split(self, gpu: Gpu, policy: Policy) -> None:
        with self._nvml.use(f"split {gpu.uuid} into MIG instances") as api:
            mig.split(api, gpu, policy.mig_profiles)

    def _instances(self, gpu: Gpu) -> dict[mig.MigPlacement, str]:
        with self._nvml.use(f"list the MIG instances of {gpu.uuid}") as api:
            return mig.uuids(api, api.nvmlDeviceGetHandleByUUID(gpu.uuid))

    def _instance_uuid(self, gpu: Gpu, policy: Policy, position: int) -> str:
        """The policy's instances of one profile are the card's, in the order in which they lie on it."""
        if not self._instances(gpu):  # a reboot removes them all
            self._split(gpu, policy)
        names, found = policy.mig_profiles, self._instances(gpu)
        for name in names[position : position + 1]:
            alike = [found[slot] for slot in sorted(found) if slot.profile == name]
            if len(alike) == names.count(name):  # with one missing, the rest can't be told apart
                return alike[names[:position].count(name)]
        raise DeviceError(f"MIG instance {position} of {gpu.uuid} is missing")


class _KnownHardware(Value, frozen=True):
    hardware: Hardware


class MachineDevices(RealDevices):
    """Real GPUs that are remembered on disk, so that a machine whose driver is broken isn't taken for a CPU node."""

    def __init__(self, state_dir: Path) -> None:
        self._file = state_dir / "gpus.json"
        self._seen = disk.load(self._file, _KnownHardware)
        super().__init__(self._seen.hardware if self._seen else without_gpus(), state_dir / "mps")

    def inspect(self, ours: Sequence[SupervisedRun]) -> GpuInspection:
        found = super().inspect(ours)
        faultless = tuple(replace(gpu, fault="", xid=0) for gpu in found.hardware.gpus)
        seen = _KnownHardware(replace(found.hardware, gpus=faultless))
        if found.hardware.gpus and seen != self._seen:
            with suppress(OSError):  # a full disk must not silence the node
                files.replace(self._file, disk.encode(seen), durable=True)
                self._seen = seen
        return found
