"""A replica's processes, and their CPU time and memory: from its cgroup where it has one, else from each of them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from reconciler.agent import cgroups
from reconciler.agent.runs import RunClaim, SupervisedRun
from reconciler.agent.supervisor import processes
from reconciler.agent.supervisor.oom_ranking import numbers_in

_CONTAINER_ID = re.compile("[0-9a-f]{64}")


class HostUse(NamedTuple):
    pids: frozenset[int]
    cpu_seconds: float | None  # so far
    cpu_source: Path | None  # a cgroup; times from different sources can't be compared
    memory: int | None


class ProcessTable:
    """The machine's processes at one moment, read once for all of its replicas."""

    def __init__(self) -> None:
        self._started = {}
        self._children = defaultdict(list)
        for process in processes.everything():
            self._started[process.pid] = process.started
            self._children[process.parent].append(process.pid)

    def use_of(self, run: SupervisedRun, claim: RunClaim) -> HostUse:
        if claim.runtime:  # a container's processes aren't below its supervisor
            marked = self._by_token.get(claim.token, [])
            pids = self._with_descendants(marked)
            cpu_cgroup, memory_cgroup = _container_cgroups(marked)
        else:
            pids = self._with_descendants(pid for pid, at in run.roots() if self._started.get(pid) == at)
            cpu_cgroup, memory_cgroup = (_if_joined(claim.cgroups.get(kind)) for kind in ("cpu", "memory"))
        cpu, memory = _cgroup_cpu(cpu_cgroup), _cgroup_memory(memory_cgroup)
        if cpu is not None and memory is not None:
            return HostUse(pids, cpu, cpu_cgroup, memory)
        summed = _summed(pids, claim.pid)
        if cpu is not None:
            summed = summed._replace(cpu_seconds=cpu, cpu_source=cpu_cgroup)
        return summed if memory is None else summed._replace(memory=memory)

    @cached_property
    def _by_token(self) -> dict[str, list[int]]:
        import psutil

        found = defaultdict(list)
        for pid in self._started:
            with suppress(psutil.Error, OSError):
                if token := psutil.Process(pid).environ().get(processes.MARKER):
                    found[token].append(pid)
        return found

    def _with_descendants(self, pids: Iterable[int]) -> frozenset[int]:
        found, queue = set(), list(pids)
        while queue:
            if (pid := queue.pop()) not in found:
                found.add(pid)
                queue += self._children.get(pid, ())
        return frozenset(found)


def _summed(pids: frozenset[int], supervisor: int) -> HostUse:
    """The time of a process that has ended is in its parent's. The supervisor's own use isn't the job's."""
    import psutil

    seconds, sizes = 0.0, []
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            times = process.cpu_times()
            seconds += times.children_user + times.children_system
            if pid != supervisor:
                seconds += times.user + times.system
                sizes.append(process.memory_info().rss)
    return HostUse(pids, seconds, None, sum(sizes)) if sizes else HostUse(pids, None, None, None)


def _if_joined(cgroup: str | None) -> Path | None:
    with suppress(OSError):
        if cgroup and Path(cgroup, "cgroup.procs").read_text():
            return Path(cgroup)
    return None


def _container_cgroups(pids: Iterable[int]) -> tuple[Path | None, Path | None]:
    """For CPU and memory. A runtime that can make none leaves the container in a cgroup that others are in too."""
    for pid in pids:
        with suppress(OSError):
            ours = cgroups.folders_of(cgroups.SELF).values()
            own = {
                name: folder
                for name, folder in cgroups.folders_of(processes.PROC / str(pid)).items()
                if folder not in ours and _CONTAINER_ID.search("/".join(folder.parts[-2:]))
            }
            if own:
                return own.get("cpuacct", own.get("")), own.get("memory", own.get(""))
    return None, None


def _cgroup_cpu(cgroup: Path | None) -> float | None:
    if cgroup:
        if (microseconds := numbers_in(cgroup / "cpu.stat").get("usage_usec")) is not None:
            return microseconds / 1e6
        with suppress(OSError, ValueError):
            return int((cgroup / "cpuacct.usage").read_text()) / 1e9
    return None


def _cgroup_memory(cgroup: Path | None) -> int | None:
    """Less the cached files that the kernel would drop first, as Kubernetes and Docker count it."""
    if cgroup:
        stat = numbers_in(cgroup / "memory.stat")
        cached = stat.get("total_inactive_file", stat.get("inactive_file", 0))
        for name in ("memory.current", "memory.usage_in_bytes"):
            with suppress(OSError, ValueError):
                return max(int((cgroup / name).read_text()) - cached, 0)
    return None
