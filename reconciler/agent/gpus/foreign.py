"""GPU processes that aren't ours. They take a GPU out of use and hold up a drain, and are never signalled."""

from collections.abc import Sequence

from reconciler.agent.gpus import mig
from reconciler.agent.gpus.nvml import Api, optional
from reconciler.agent.runs import Run
from reconciler.agent.supervisor import processes
from reconciler.model.hardware import Hardware
from reconciler.model.reports import ForeignProcess

_MPS_SERVER = "nvidia-cuda-mps-server"  # it is listed in place of its clients


def foreign_processes(api: Api, hardware: Hardware, ours: Sequence[Run]) -> tuple[ForeignProcess, ...]:
    users = _users(api, hardware)
    if not users:
        return ()
    roots = [root for run in ours for root in run.roots()]
    tokens = [claim.token for run in ours if (claim := run.claim()) and claim.token]
    own = {process.pid for process in processes.family(roots, tokens)}
    # Asked twice, so that a process of ours that ended meanwhile isn't taken for a stranger.
    others = sorted((gpu, pid) for gpu, pid in users & _users(api, hardware) if pid not in own)
    found = (ForeignProcess(gpu, pid, _name(pid)) for gpu, pid in others)
    return tuple(process for process in found if process.name != _MPS_SERVER)


def _users(api: Api, hardware: Hardware) -> set[tuple[int, int]]:
    users = set()
    for index, gpu in enumerate(hardware.gpus):
        try:
            handle = api.nvmlDeviceGetHandleByIndex(index)
            for device in (handle, *mig.devices(api, handle)):  # only root sees instances through their GPU
                for query in (
                    api.nvmlDeviceGetComputeRunningProcesses,
                    api.nvmlDeviceGetMPSComputeRunningProcesses,
                ):
                    users |= {(index, process.pid) for process in optional(api, query, device) or ()}
        except api.NVMLError:
            if not gpu.fault:
                raise
    return users


def _name(pid: int) -> str:
    import psutil

    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return "unknown"
