"""Reads from NVML what the GPUs do, and works out each replica's part of that.

A replica that is alone on a GPU is given the whole GPU's figures. On a shared one it is given those of its processes.
NVML lists only the processes that did something, so one that is missing looks idle. But it is missing too where NVML
has other process ids than we do, as in a container, or credits its work to the MPS server. So a replica counts as
idle only if the GPU was, or if all the work that was listed is known to be another replica's.

Nor is a replica idle while it has a process on a busy GPU that isn't its own. It may have chosen that itself, or the
GPUs' indices may have shifted since it started.

In MIG mode NVML tells no utilisation at all, of the GPU or of a process.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from reconciler.agent.devices import Devices
from reconciler.agent.gpus import mig
from reconciler.agent.gpus.nvml import Handle, Nvml, Pynvml
from reconciler.agent.sampling.meter import GpuUse, PlacedReplica, ReplicaProcesses, mean
from reconciler.model.hardware import Gpu
from reconciler.model.samples import GpuSample


class _Reading(NamedTuple):
    card: GpuSample
    users: frozenset[PlacedReplica]
    is_shared: bool
    work: dict[int, float] | None  # utilisation by process id, of those that had any; read where it is shared


class NvmlMeter:
    """It never opens NVML, so while a reset has the driver closed, use is unknown."""

    is_simulated = False

    def __init__(self, nvml: Nvml, devices: Devices) -> None:
        self._nvml = nvml
        self._devices = devices
        self._readings: defaultdict[str, list[_Reading]] = defaultdict(list)  # by UUID
        self._seen: dict[tuple[str, str], int] = {}  # by UUID and buffer, the time of its last entry

    def read(self, running: Collection[PlacedReplica]) -> None:
        for index, gpu in enumerate(self._devices.hardware.gpus):
            users = frozenset(each for each in running if index in each.gpus)
            with self._nvml.if_open() as api:
                if handle := api and _ask(api, partial(api.nvmlDeviceGetHandleByUUID, gpu.uuid)):
                    self._readings[gpu.uuid].append(self._read(api, handle, gpu, users))

    def take(self, running: Mapping[PlacedReplica, ReplicaProcesses]) -> GpuUse:
        readings, self._readings = self._readings, defaultdict(list)
        gpus, parts = self._devices.hardware.gpus, {}
        for index, gpu in enumerate(gpus):
            users = {replica: each for replica, each in running.items() if index in replica.gpus}
            sizes = (
                self._memory_by_process(gpu) if any(each.is_shared for each in readings[gpu.uuid]) else None
            )
            for replica in users:
                own = [each for each in readings[gpu.uuid] if replica in each.users]
                parts[replica, index] = _part(replica, users, own, sizes)
        by_replica = {
            each: tuple(parts.get((each, index), GpuSample()) for index in each.gpus) for each in running
        }
        cards = tuple(_mean_of(readings[gpu.uuid]) for gpu in gpus)
        idle = [each for each, own in by_replica.items() if {part.utilisation for part in own} == {0}]
        for index, gpu in enumerate(gpus):
            if cards[index].utilisation and (outsiders := [each for each in idle if index not in each.gpus]):
                pids = (self._memory_by_process(gpu) or {}).keys()
                for stray in (each for each in outsiders if not pids.isdisjoint(running[each].pids)):
                    by_replica[stray] = tuple(replace(part, utilisation=None) for part in by_replica[stray])
        return GpuUse(cards, by_replica)

    def _read(self, api: Pynvml, handle: Handle, gpu: Gpu, users: frozenset[PlacedReplica]) -> _Reading:
        milliwatts = _ask(api, lambda: api.nvmlDeviceGetPowerUsage(handle))
        card = GpuSample(
            self._utilisation(api, handle, gpu),
            _memory_used(api, handle),
            None if milliwatts is None else milliwatts / 1000,
            _temperature(api, handle),
        )
        is_shared = len(users) > 1 or gpu.mig == "on"
        return _Reading(card, users, is_shared, self._work(api, handle, gpu) if is_shared else None)

    def _utilisation(self, api: Pynvml, handle: Handle, gpu: Gpu) -> float | None:
        """The driver's buffer has every period since we last asked. The plain rate may cover a sixth of a second."""
        kind, seen = api.NVML_GPU_UTILIZATION_SAMPLES, self._seen.get((gpu.uuid, "card"), 0)
        if entries := _ask(api, lambda: api.nvmlDeviceGetSamples(handle, kind, seen)[1]):
            self._seen[gpu.uuid, "card"] = max(each.timeStamp for each in entries)
        if entries and seen:  # the first time, they reach back to before we began
            return mean(_ratio(each.sampleValue.uiVal) for each in entries)
        return _ratio(_ask(api, lambda: api.nvmlDeviceGetUtilizationRates(handle).gpu))

    def _work(self, api: Pynvml, handle: Handle, gpu: Gpu) -> dict[int, float] | None:
        try:
            entries = api.nvmlDeviceGetProcessUtilization(handle, self._seen.get((gpu.uuid, "processes"), 0))
        except api.NVMLError_NotFound:
            return {}
        except (api.NVMLError, api.NVMLLibraryMismatchError):
            return None
        levels = defaultdict(list)
        for each in entries:
            levels[each.pid].append(_ratio(each.smUtil))
        if entries:
            self._seen[gpu.uuid, "processes"] = max(each.timeStamp for each in entries)
        return {pid: level for pid, each in levels.items() if (level := mean(each))}

    def _memory_by_process(self, gpu: Gpu) -> dict[int, int | None] | None:
        def listed(api: Pynvml) -> dict[int, int | None]:
            handle, found = api.nvmlDeviceGetHandleByUUID(gpu.uuid), []
            for device in mig.devices(api, handle) or [handle]:
                found += api.nvmlDeviceGetComputeRunningProcesses(device)
                found += _ask(api, partial(api.nvmlDeviceGetMPSComputeRunningProcesses, device)) or ()
            return {each.pid: each.usedGpuMemory for each in found}

        with self._nvml.if_open() as api:
            return _ask(api, lambda: listed(api)) if api else None


def _ask(api: Pynvml, query: Callable[[], Any]) -> Any:
    """None for any failure. It is the heartbeat that finds a faulty GPU."""
    try:
        return query()
    except (api.NVMLError, api.NVMLLibraryMismatchError):
        return None


def _ratio(percent: int | None) -> float | None:
    return percent / 100 if percent is not None and percent <= 100 else None


def _memory_used(api: Pynvml, handle: Handle) -> int | None:
    """The older call counts what the driver reserves for itself as used."""
    info = _ask(api, lambda: api.nvmlDeviceGetMemoryInfo(handle, api.nvmlMemory_v2))
    info = info or _ask(api, lambda: api.nvmlDeviceGetMemoryInfo(handle))
    return info.used if info else None


def _temperature(api: Pynvml, handle: Handle) -> float | None:
    """Older drivers and bindings lack the first call, and the second is deprecated."""
    for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
        query = getattr(api, name, None)
        if query and (degrees := _ask(api, partial(query, handle, api.NVML_TEMPERATURE_GPU))) is not None:
            return float(degrees)
    return None


def _mean_of(readings: Sequence[_Reading]) -> GpuSample:
    cards = [each.card for each in readings]
    memory = mean(each.memory_used for each in cards)
    return GpuSample(
        mean(each.utilisation for each in cards),
        None if memory is None else round(memory),
        mean(each.power for each in cards),
        mean(each.temperature for each in cards),
    )


def _part(
    replica: PlacedReplica,
    users: Mapping[PlacedReplica, ReplicaProcesses],
    readings: Sequence[_Reading],
    sizes: Mapping[int, int | None] | None,
) -> GpuSample:
    if not any(each.is_shared for each in readings):
        return _mean_of(readings)
    own, ours = users[replica], {pid for each in users.values() for pid in each.pids}
    if any(each.work for each in readings):  # the list of processes may lag by a reading
        readings = [each for each in readings if each.work != {} or each.card.utilisation == 0]
    levels = [_own_utilisation(each, own, ours) for each in readings]
    utilisation = mean(levels)
    if not utilisation and None in levels:  # it may have worked just then
        utilisation = None
    return GpuSample(utilisation, None if sizes is None else _own_memory(sizes, own, ours))


def _own_utilisation(reading: _Reading, own: ReplicaProcesses, ours: Collection[int]) -> float | None:
    if not reading.is_shared or (reading.card.utilisation == 0 and not reading.work):
        return reading.card.utilisation
    if own.uses_mps or not reading.work:
        return None
    if level := sum(each for pid, each in reading.work.items() if pid in own.pids):
        return min(level, 1.0)
    return 0.0 if all(pid in ours for pid in reading.work) else None


def _own_memory(sizes: Mapping[int, int | None], own: ReplicaProcesses, ours: Collection[int]) -> int | None:
    found = [size for pid, size in sizes.items() if pid in own.pids]
    if None in found or not (found or all(pid in ours for pid in sizes)):
        return None
    return sum(filter(None, found))
