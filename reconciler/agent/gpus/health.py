"""Watches for XID errors. The driver reports each only once, so one that marks a GPU as bad is kept on disk."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from reconciler.agent import disk
from reconciler.agent.gpus.nvml import Handle, Pynvml
from reconciler.agent.supervisor import files
from reconciler.model.hardware import Gpu, Hardware
from reconciler.model.value import Value

_APPLICATION_FAULTS = frozenset((13, 31, 43, 45, 68, 109))
_EVENTS_AT_ONCE = 100  # a failing GPU may never run out of them


class _Fault(Value, frozen=True):
    xid: int


class XidMonitor:
    """Listens for XID errors, and keeps a file for each GPU that they show to be faulty."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listeners: dict[str, Handle] = {}  # one for each GPU, since a lost one can't say its UUID
        self._unsaved: dict[str, _Fault] = {}

    def listen(self, api: Pynvml, hardware: Hardware) -> None:
        for gpu in hardware.gpus:
            if gpu.uuid not in self._listeners:
                with suppress(api.NVMLError):
                    self._register(api, gpu.uuid)
        self._collect(api)

    def stop_listening(self, api: Pynvml) -> None:
        self._collect(api)
        while self._listeners:
            with suppress(api.NVMLError):
                api.nvmlEventSetFree(self._listeners.popitem()[1])

    def with_faults(self, hardware: Hardware) -> Hardware:
        gpus = tuple(replace(gpu, fault=gpu.fault or self._fault(gpu)) for gpu in hardware.gpus)
        return replace(hardware, gpus=gpus)

    def _register(self, api: Pynvml, uuid: str) -> None:
        handle = api.nvmlDeviceGetHandleByUUID(uuid)
        if kinds := api.nvmlDeviceGetSupportedEventTypes(handle) & api.nvmlEventTypeXidCriticalError:
            listener = api.nvmlEventSetCreate()
            try:
                api.nvmlDeviceRegisterEvents(handle, kinds, listener)
            except api.NVMLError:
                api.nvmlEventSetFree(listener)
                raise
            self._listeners[uuid] = listener

    def _collect(self, api: Pynvml) -> None:
        for uuid, listener in self._listeners.items():
            with suppress(api.NVMLError):  # a time-out, once there are no more
                for _ in range(_EVENTS_AT_ONCE):
                    xid = api.nvmlEventSetWait_v2(listener, 0).eventData
                    if xid not in _APPLICATION_FAULTS and not self._file(uuid).exists():
                        self._unsaved.setdefault(uuid, _Fault(xid))
        for uuid, fault in list(self._unsaved.items()):
            with suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                files.replace(self._file(uuid), disk.encode(fault), durable=True)
                del self._unsaved[uuid]

    def _fault(self, gpu: Gpu) -> str:
        path = self._file(gpu.uuid)
        fault = self._unsaved.get(gpu.uuid) or disk.load(path, _Fault)
        return f"it reported XID {fault.xid}; once it is repaired, delete {path}" if fault else ""

    def _file(self, uuid: str) -> Path:
        return self._folder / f"{uuid}.json"
