"""Splits GPUs into MIG instances, starting from what the hardware has now, since a reboot clears some of it."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from reconciler.agent.devices import DeviceError
from reconciler.agent.gpus.nvml import Handle, Pynvml, optional
from reconciler.model.hardware import Gpu
from reconciler.model.mig import family_of, layout_problem


class MigPlacement(NamedTuple):
    profile: str
    start: int
    size: int


def layout(gpu: Gpu, profiles: Sequence[str]) -> list[MigPlacement]:
    """In the order of the policy's profiles."""
    family = family_of(gpu)
    starts = family.layout(profiles) if family else None
    if family is None or starts is None:
        raise DeviceError(layout_problem([gpu], profiles))
    sizes = [family.profiles[name].memory for name in profiles]
    return list(map(MigPlacement, profiles, starts, sizes))


def is_on(api: Pynvml, handle: Handle) -> bool:
    current, _ = optional(api, api.nvmlDeviceGetMigMode, handle) or (None, None)
    return bool(current == api.NVML_DEVICE_MIG_ENABLE)


def switch(api: Pynvml, gpu: Gpu, on: bool) -> None:
    handle = api.nvmlDeviceGetHandleByUUID(gpu.uuid)
    mode = api.NVML_DEVICE_MIG_ENABLE if on else api.NVML_DEVICE_MIG_DISABLE
    off = [api.NVML_DEVICE_MIG_DISABLE] * 2
    if list(optional(api, api.nvmlDeviceGetMigMode, handle) or off) == [mode, mode]:
        return
    activation = api.nvmlDeviceSetMigMode(handle, mode)  # a failure to activate is returned, not raised
    if activation != api.NVML_SUCCESS:
        raise DeviceError(
            f"MIG mode is pending on {gpu.uuid} ({api.NVMLError(activation)}); reset the GPU or reboot"
        )


def clear(api: Pynvml, handle: Handle) -> None:
    for _, instance in _instances(api, handle):
        for part in _compute_instances(api, instance):
            api.nvmlComputeInstanceDestroy(part)
        api.nvmlGpuInstanceDestroy(instance)


def split(api: Pynvml, gpu: Gpu, slots: Sequence[MigPlacement]) -> None:
    handle = api.nvmlDeviceGetHandleByUUID(gpu.uuid)
    if set(uuids(api, handle)) == set(slots):
        return
    clear(api, handle)
    offered = {_profile_name(each): each for each in _gpu_profiles(api, handle)}
    for slot in slots:
        if slot.profile not in offered:
            raise DeviceError(f"{gpu.uuid} has no MIG profile {slot.profile}, only {', '.join(offered)}")
        profile = offered[slot.profile]
        placement = api.c_nvmlGpuInstancePlacement_t(slot.start, slot.size)
        instance = api.nvmlDeviceCreateGpuInstanceWithPlacement(handle, profile.id, ctypes.pointer(placement))
        whole = [each for each in _compute_profiles(api, instance) if each.sliceCount == profile.sliceCount]
        if not whole:
            raise DeviceError(f"{gpu.uuid} has no compute instance that fills a {slot.profile}")
        api.nvmlGpuInstanceCreateComputeInstance(instance, whole[0].id)


def uuids(api: Pynvml, handle: Handle) -> dict[MigPlacement, str]:
    """Of the instances that are ready for use."""
    by_id = {
        api.nvmlDeviceGetGpuInstanceId(each): api.nvmlDeviceGetUUID(each) for each in devices(api, handle)
    }
    infos = ((name, api.nvmlGpuInstanceGetInfo(instance)) for name, instance in _instances(api, handle))
    return {
        MigPlacement(name, info.placement.start, info.placement.size): by_id[info.id]
        for name, info in infos
        if info.id in by_id
    }


def devices(api: Pynvml, handle: Handle) -> list[Handle]:
    found = []
    for index in range(api.nvmlDeviceGetMaxMigDeviceCount(handle) if is_on(api, handle) else 0):
        with suppress(api.NVMLError_NotFound):  # an empty slot
            found.append(api.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    return found


def _instances(api: Pynvml, handle: Handle) -> list[tuple[str, Handle]]:
    return [
        (_profile_name(profile), instance)
        for profile in (_gpu_profiles(api, handle) if is_on(api, handle) else ())
        for instance in _listed(api.nvmlDeviceGetGpuInstances, handle, profile, api.c_nvmlGpuInstance_t)
    ]


def _compute_instances(api: Pynvml, instance: Handle) -> list[Handle]:
    query, kind = api.nvmlGpuInstanceGetComputeInstances, api.c_nvmlComputeInstance_t
    return [
        part for each in _compute_profiles(api, instance) for part in _listed(query, instance, each, kind)
    ]


def _listed(query: Callable[..., Any], owner: Handle, profile: Any, kind: Any) -> list[Handle]:
    found, count = (kind * profile.instanceCount)(), ctypes.c_uint()
    query(owner, profile.id, found, ctypes.pointer(count))
    return list(found[: count.value])


def _gpu_profiles(api: Pynvml, handle: Handle) -> Iterator[Any]:
    count = api.NVML_GPU_INSTANCE_PROFILE_COUNT
    return _profiles(api, count, lambda index: api.nvmlDeviceGetGpuInstanceProfileInfo(handle, index))


def _compute_profiles(api: Pynvml, instance: Handle) -> Iterator[Any]:
    count, shared = api.NVML_COMPUTE_INSTANCE_PROFILE_COUNT, api.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    query = api.nvmlGpuInstanceGetComputeInstanceProfileInfo
    return _profiles(api, count, lambda index: query(instance, index, shared))


def _profiles(api: Pynvml, count: int, query: Callable[[int], Any]) -> Iterator[Any]:
    for index in range(count):
        try:
            yield query(index)
        except api.NVMLError_NotSupported:
            continue
        except api.NVMLError_InvalidArgument:  # a driver that is older than the library
            return


def _profile_name(profile: Any) -> str:
    name = profile.name.decode() if isinstance(profile.name, bytes) else str(profile.name)
    return name.removeprefix("MIG ")
