"""Limits on shared GPUs: by Alibaba's cGPU kernel module where it is loaded, else by CUDA MPS."""

import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from reconciler.agent import disk
from reconciler.agent.devices import DeviceError
from reconciler.agent.gpus.nvml import Pynvml, optional
from reconciler.agent.launcher import inherited_environment
from reconciler.agent.supervisor import files, mps
from reconciler.model.hardware import GIB, Gpu
from reconciler.model.jobs import Request
from reconciler.model.value import MILLION, Value

CGPU_MODULE = Path("/proc/cgpu_km")
CGPU_UNINSTALL = Path("/usr/local/cgpu-installer/uninstall.sh")
CGPU_LIMIT = "ALIYUN_COM_GPU_MEM_CONTAINER"
_CGPU_TIME_SLICES = 20
_QUIT_SECONDS = 30


def has_cgpu() -> bool:
    return CGPU_MODULE.exists()


def cgpu_environment(gpus: Sequence[Gpu], request: Request) -> dict[str, str]:
    """cGPU counts in whole GiB."""
    env = {
        "ALIYUN_COM_GPU_MEM_DEV": str(round(gpus[0].memory / GIB)),
        CGPU_LIMIT: str(max(1, _stored(gpus[0], request) // GIB)),
    }
    if request.gpu_compute:
        env["ALIYUN_COM_GPU_SCHD_WEIGHT"] = str(max(1, request.gpu_compute * _CGPU_TIME_SLICES // MILLION))
    return env


def _stored(gpu: Gpu, request: Request) -> int:
    return request.gpu_memory or gpu.memory * request.gpu_memory_share // MILLION


class _OriginalModes(Value, frozen=True):
    compute_modes: dict[str, int]  # by UUID


class MpsDaemon:
    """The CUDA MPS control daemon that we run. Its folder holds its pipes, its logs and the GPUs' former modes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._original_modes = folder / "before.json"

    def answers(self) -> bool:
        return self._folder.exists() and mps.ask(str(self._folder), "get_server_list") is not None

    def was_started(self) -> bool:
        return self._original_modes.exists()

    def is_installed(self) -> bool:
        return shutil.which(mps.CONTROL) is not None

    def require(self) -> None:
        if not self.is_installed():
            raise DeviceError(
                f"nothing here can enforce limits: the cGPU module isn't loaded, and {mps.CONTROL} isn't "
                "installed; install one, or use `schedule: share`"
            )

    def start(self, api: Pynvml, gpus: Sequence[Gpu]) -> None:
        self.require()
        handles = {gpu.uuid: api.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in gpus}
        if not self._original_modes.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            modes = {uuid: optional(api, api.nvmlDeviceGetComputeMode, handles[uuid]) for uuid in handles}
            known = {uuid: mode for uuid, mode in modes.items() if mode is not None}
            files.replace(self._original_modes, disk.encode(_OriginalModes(known)), durable=True)
        for handle in handles.values():  # keeps other users out; only root may, and limits hold without it
            optional(api, api.nvmlDeviceSetComputeMode, handle, api.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
        if self.answers():
            return
        if os.geteuid() == 0:  # its jobs may be several users', and a server otherwise serves one at a time
            self._folder.chmod(0o711)
            with suppress(DeviceError):  # older drivers don't know the option
                self._start_daemon(gpus, "-multiuser-server")
                return
        self._start_daemon(gpus)

    def stop(self, api: Pynvml) -> None:
        before = disk.load(self._original_modes, _OriginalModes)
        mps.ask(str(self._folder), "quit")
        until = time.monotonic() + _QUIT_SECONDS
        while self.answers():
            if time.monotonic() > until:
                raise DeviceError("the MPS daemon didn't quit")
            time.sleep(0.1)
        for uuid, mode in before.compute_modes.items() if before else ():
            try:
                handle = api.nvmlDeviceGetHandleByUUID(uuid)
            except api.NVMLError_NotFound:
                continue
            if api.nvmlDeviceGetComputeMode(handle) != mode:
                api.nvmlDeviceSetComputeMode(handle, mode)
        self._original_modes.unlink(missing_ok=True)

    def environment(self, gpus: Sequence[Gpu], request: Request) -> dict[str, str]:
        limits = (f"{gpu.uuid}={max(1, _stored(gpu, request) >> 20)}M" for gpu in gpus)
        env = {mps.PIPES: str(self._folder), "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": ",".join(limits)}
        if request.gpu_compute:
            env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(max(1, request.gpu_compute * 100 // MILLION))
        return env

    def _start_daemon(self, gpus: Sequence[Gpu], *options: str) -> None:
        env = inherited_environment() | {
            mps.PIPES: str(self._folder),
            "CUDA_MPS_LOG_DIRECTORY": str(self._folder),
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus),
        }
        log = self._folder / "start.log"  # not a pipe, which the daemon would hold open
        try:
            with log.open("wb") as output:
                subprocess.run(
                    [mps.CONTROL, "-d", *options],
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd="/",
                    start_new_session=True,
                    timeout=60,
                )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise DeviceError(f"the MPS daemon is down, and didn't start: {error}") from error
        if not self.answers():
            cause = log.read_text(errors="replace").strip()[-500:] or f"its logs are in {self._folder}"
            raise DeviceError(f"the MPS daemon is down, and didn't start: {cause}")
