"""A stand-in for `pynvml`, with NVML's awkward habits. Errors, constants and structs are the real ones."""

import ctypes
import itertools
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml as real

GIB = 1 << 30
# By index: the id that later calls take, name, compute slices, memory slices, allowed starts.
PROFILES = {
    0: (19, "1g.10gb", 1, 1, range(7)),
    1: (14, "2g.20gb", 2, 2, (0, 2, 4)),
    2: (9, "3g.40gb", 3, 4, (0, 4)),
    3: (5, "4g.40gb", 4, 4, (0,)),
    4: (0, "7g.80gb", 7, 8, (0,)),
    9: (15, "1g.20gb", 1, 2, (0, 2, 4, 6)),
}
COMPUTE_SLICES = (1, 2, 3, 4, 7)
_ids = itertools.count(1)


def fail(name):
    raise real.NVMLError(getattr(real, f"NVML_ERROR_{name}"))


@dataclass(eq=False)
class Instance:
    """A GPU instance. Once it has a compute instance, it also stands for the MIG device."""

    gpu: "FakeGpu"
    profile: tuple
    start: int
    compute: int = 0  # slices of its compute instance
    processes: list = field(default_factory=list)
    mps_processes: list = field(default_factory=list)
    id: int = field(default_factory=lambda: next(_ids))

    @property
    def uuid(self):
        return f"MIG-{self.id}"


@dataclass(eq=False)
class FakeGpu:
    uuid: str
    name: str = "NVIDIA A100-SXM4-80GB"
    memory: int = 80 * GIB
    compute_mode: int = real.NVML_COMPUTEMODE_DEFAULT
    mig: list | None = field(default_factory=lambda: [0, 0])  # current and pending; None: unsupported
    can_reset: bool = True
    instances: list = field(default_factory=list)
    processes: list = field(default_factory=list)
    mps_processes: list = field(default_factory=list)
    remapped_rows: tuple = (0, 0, 0, 0)
    nvlinks: list = field(default_factory=list)  # each a peer's index, "switch", or None where it is down
    pcie_switch: int | None = None
    lost: bool = False
    event_types: int = real.nvmlEventTypeXidCriticalError | real.nvmlEventTypeClock
    listeners: list = field(default_factory=list)

    def raise_xid(self, xid):
        """Only those who have registered by now hear of it."""
        for listener in self.listeners:
            listener.append(
                real.c_nvmlEventData_t(eventType=real.nvmlEventTypeXidCriticalError, eventData=xid)
            )

    def layout(self):
        return sorted((each.profile[1], each.start, each.compute) for each in self.instances)

    def state(self):
        return self.compute_mode, list(self.mig or ()), self.layout()


def install(monkeypatch, count=2):
    fake = FakeNvml([FakeGpu(f"GPU-{index}") for index in range(count)])
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    return fake


class FakeNvml:
    def __init__(self, gpus):
        self.gpus = gpus
        self.opened = 0
        self.event_sets = 0
        self.broken = ""  # the error that opening it gives
        self.root = True
        self.driver = "580.65.06"

    def __getattr__(self, name):
        if name.startswith(("NVML", "c_nvml", "nvmlEventType")):
            return getattr(real, name)
        raise AttributeError(name)

    def _open(self, device=None):
        if not self.opened:
            fail("UNINITIALIZED")
        if getattr(device, "lost", False):
            fail("GPU_IS_LOST")
        return device

    def _as_root(self, device):
        return self._open(device) if self.root else fail("NO_PERMISSION")

    def _split(self, device):
        return isinstance(device, FakeGpu) and bool(device.mig and device.mig[0])

    def _instance(self, pointer):
        self._open()
        address = ctypes.cast(pointer, ctypes.c_void_p).value
        found = [each for gpu in self.gpus for each in gpu.instances if each.id == address]
        return found[0] if found else fail("INVALID_ARGUMENT")

    def _fill(self, instances, kind, array, count):
        for at, instance in enumerate(instances):
            array[at] = ctypes.cast(instance.id, kind)
        count.contents.value = len(instances)
        return real.NVML_SUCCESS

    def _link(self, device, link):
        if not self._open(device).nvlinks:
            fail("NOT_SUPPORTED")
        return device.nvlinks[link] if link < len(device.nvlinks) else fail("INVALID_ARGUMENT")

    def _running(self, device, kind):
        owners = self._as_root(device).instances if self._split(device) else [self._open(device)]
        return [
            SimpleNamespace(pid=pid, usedGpuMemory=None) for each in owners for pid in getattr(each, kind)
        ]

    def nvmlInit(self):
        if self.broken:
            fail(self.broken)
        self.opened += 1

    def nvmlShutdown(self):
        self._open()
        self.opened -= 1
        for gpu in () if self.opened else self.gpus:
            gpu.listeners.clear()

    def nvmlDeviceGetSupportedEventTypes(self, handle):
        return self._open(handle).event_types

    def nvmlEventSetCreate(self):
        self._open()
        self.event_sets += 1
        return []

    def nvmlEventSetFree(self, eventSet):
        self._open()
        self.event_sets -= 1

    def nvmlDeviceRegisterEvents(self, handle, eventTypes, eventSet):
        if eventTypes & ~self._open(handle).event_types:
            fail("NOT_SUPPORTED")
        if eventTypes & real.nvmlEventTypeXidCriticalError:
            handle.listeners.append(eventSet)

    def nvmlEventSetWait_v2(self, eventSet, timeoutms):
        self._open()
        return eventSet.pop(0) if eventSet else fail("TIMEOUT")

    def nvmlSystemGetDriverVersion(self):
        self._open()
        return self.driver

    def nvmlSystemGetCudaDriverVersion(self):
        self._open()
        return 12080

    def nvmlDeviceGetCount(self):
        self._open()
        return len(self.gpus)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self._open(self.gpus[index])

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return self._open(next((gpu for gpu in self.gpus if gpu.uuid == uuid), None) or fail("NOT_FOUND"))

    def nvmlDeviceGetUUID(self, handle):
        return self._open(handle).uuid

    def nvmlDeviceGetName(self, handle):
        return self._open(handle).name

    def nvmlDeviceGetMemoryInfo(self, handle, version=None):
        return SimpleNamespace(total=(self._as_root if self._split(handle) else self._open)(handle).memory)

    def nvmlDeviceGetPciInfo(self, handle):
        return real.nvmlPciInfo_t(bus=self.gpus.index(self._open(handle)) + 1)

    def nvmlDeviceGetRemappedRows(self, device):
        return fail("NOT_SUPPORTED") if self._split(device) else self._open(device).remapped_rows

    def nvmlDeviceGetRetiredPagesPendingStatus(self, device):
        fail("NOT_SUPPORTED")

    def nvmlDeviceGetNvLinkState(self, device, link):
        return int(self._link(device, link) is not None)

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, handle, link):
        switched = self._link(handle, link) == "switch"
        return real.NVML_NVLINK_DEVICE_TYPE_SWITCH if switched else real.NVML_NVLINK_DEVICE_TYPE_GPU

    def nvmlDeviceGetNvLinkRemotePciInfo(self, device, link):
        peer = self._link(device, link)
        return fail("NOT_SUPPORTED") if peer == "switch" else real.nvmlPciInfo_t(bus=peer + 1)

    def nvmlDeviceGetTopologyCommonAncestor(self, device1, device2):
        shared = device1.pcie_switch is not None and device1.pcie_switch == device2.pcie_switch
        return real.NVML_TOPOLOGY_SINGLE if shared else real.NVML_TOPOLOGY_SYSTEM

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        return self._running(handle, "processes")

    def nvmlDeviceGetMPSComputeRunningProcesses(self, handle):
        return self._running(handle, "mps_processes")

    def nvmlDeviceGetComputeMode(self, handle):
        return self._open(handle).compute_mode

    def nvmlDeviceSetComputeMode(self, handle, mode):
        self._as_root(handle).compute_mode = mode

    def nvmlDeviceGetMigMode(self, device):
        return list(self._open(device).mig or fail("NOT_SUPPORTED"))

    def nvmlDeviceSetMigMode(self, device, mode):
        self.nvmlDeviceGetMigMode(self._as_root(device))
        device.mig[1] = mode
        if device.mig[0] != mode and (device.instances or device.processes or not device.can_reset):
            return real.NVML_ERROR_IN_USE
        device.mig[0] = mode
        return real.NVML_SUCCESS

    def nvmlDeviceGetGpuInstanceProfileInfo(self, device, profile, version=2):
        if profile > max(PROFILES):
            fail("INVALID_ARGUMENT")
        if profile not in PROFILES or not self._split(self._open(device)):
            fail("NOT_SUPPORTED")
        info = real.c_nvmlGpuInstanceProfileInfo_v2_t()
        info.id, name, info.sliceCount, _, starts = PROFILES[profile]
        info.name, info.instanceCount = f"MIG {name}", len(starts)
        return info

    def nvmlDeviceGetGpuInstances(self, device, profileId, gpuInstancesRef, countRef):
        found = [each for each in self._as_root(device).instances if each.profile[0] == profileId]
        return self._fill(found, real.c_nvmlGpuInstance_t, gpuInstancesRef, countRef)

    def nvmlDeviceCreateGpuInstanceWithPlacement(self, device, profileId, placement):
        profile = next((each for each in PROFILES.values() if each[0] == profileId), None)
        start, size = placement.contents.start, placement.contents.size
        if not self._split(self._as_root(device)):
            fail("NOT_SUPPORTED")
        if profile is None or size != profile[3] or start not in profile[4]:
            fail("INVALID_ARGUMENT")
        if any(
            each.start < start + size and start < each.start + each.profile[3] for each in device.instances
        ):
            fail("INSUFFICIENT_RESOURCES")
        device.instances.append(Instance(device, profile, start))
        return ctypes.cast(device.instances[-1].id, real.c_nvmlGpuInstance_t)

    def nvmlGpuInstanceGetInfo(self, gpuInstance):
        instance = self._instance(gpuInstance)
        placement = real.c_nvmlGpuInstancePlacement_t(instance.start, instance.profile[3])
        return real.c_nvmlGpuInstanceInfo_t(
            id=instance.id, profileId=instance.profile[0], placement=placement
        )

    def nvmlGpuInstanceDestroy(self, gpuInstance):
        instance = self._instance(gpuInstance)
        if instance.compute:
            fail("IN_USE")
        instance.gpu.instances.remove(instance)

    def nvmlGpuInstanceGetComputeInstanceProfileInfo(self, device, profile, engProfile, version=2):
        if profile >= len(COMPUTE_SLICES):
            fail("INVALID_ARGUMENT")
        if COMPUTE_SLICES[profile] > self._instance(device).profile[2]:
            fail("NOT_SUPPORTED")
        info = real.c_nvmlComputeInstanceProfileInfo_v2_t()
        info.id, info.sliceCount, info.instanceCount = profile, COMPUTE_SLICES[profile], 1
        return info

    def nvmlGpuInstanceCreateComputeInstance(self, gpuInstance, profileId):
        instance = self._instance(gpuInstance)
        instance.compute = fail("INSUFFICIENT_RESOURCES") if instance.compute else COMPUTE_SLICES[profileId]
        return ctypes.cast(instance.id, real.c_nvmlComputeInstance_t)

    def nvmlGpuInstanceGetComputeInstances(self, gpuInstance, profileId, computeInstancesRef, countRef):
        instance = self._instance(gpuInstance)
        found = [instance] if instance.compute == COMPUTE_SLICES[profileId] else []
        return self._fill(found, real.c_nvmlComputeInstance_t, computeInstancesRef, countRef)

    def nvmlComputeInstanceDestroy(self, computeInstance):
        instance = self._instance(computeInstance)
        instance.compute = fail("IN_USE") if instance.processes else 0

    def nvmlDeviceGetMaxMigDeviceCount(self, device):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, device, index):
        found = [each for each in self._open(device).instances if each.start == index and each.compute]
        return found[0] if found else fail("NOT_FOUND")

    def nvmlDeviceGetGpuInstanceId(self, device):
        return self._open(device).id


MPS_CONTROL = """#!/bin/sh
# The daemon is a file in the pipe folder. Each command is noted beside this script.
here=$(dirname "$0")
daemon="$CUDA_MPS_PIPE_DIRECTORY/control"
if [ "$1" = -d ]; then
    [ -e "$here/broken" ] && { echo "no driver" >&2; exit 1; }
    exec touch "$daemon"
fi
[ -e "$daemon" ] || { echo "Cannot find MPS control daemon process"; exit 1; }
read -r command
echo "$command" >>"$here/commands"
case $command in
    quit) rm "$daemon" ;;
    get_server_list) echo 4242 ;;
    get_client_list*) cat "$here/clients" ;;
esac
"""


def install_mps(monkeypatch, folder):
    """Puts a stand-in for `nvidia-cuda-mps-control` on the path, and returns its folder."""
    folder.mkdir()
    script = folder / "nvidia-cuda-mps-control"
    script.write_text(MPS_CONTROL)
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    return folder
