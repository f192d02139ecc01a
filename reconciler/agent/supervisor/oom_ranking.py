"""Makes the kernel, when memory runs out, kill a process of the job that is furthest beyond its booking.

No job has a limit, so none is killed while there is memory to spare. The kernel then kills the process with the
highest score: its own memory, plus its `oom_score_adj` in thousandths of the total. We set that so that every process
of a job scores `base + the job's use - the job's booking`. Between two rankings the kernel itself follows each
process's growth.

Lowering a score takes a privilege, so `base` is the least at which none has to be lowered. Any higher, and jobs would
be killed in place of a program that is no job and has taken the memory. For the same reason, a job
that is too far within its booking to pass it before the next ranking keeps the kernel's own scores.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reconciler.agent.supervisor.processes import PROC

_NAME = re.compile(r"reconciler-[0-9a-f]+-(\d+)")
_MOST = 1000
_LEAST_MARGIN = 2 << 30  # bytes that a job may take between two rankings


class _Job(NamedTuple):
    excess: int  # bytes beyond its booking; negative within it
    sizes: dict[str, int]  # of its processes, by id


def cgroup_name(token: str, booked: int) -> str:
    """It holds the booking, so that any supervisor can rank all jobs."""
    return f"reconciler-{token}-{booked}"


def any_booking(parent: Path) -> bool:
    """Without one `base` is zero, so a job that has only just begun changes no score, and needs none itself."""
    return any(int(named[1]) for name in os.listdir(parent) if (named := _NAME.fullmatch(name)))  # noqa: PTH208


def rank(parent: Path) -> None:
    """Ranks the jobs whose memory cgroups are below this one."""
    jobs, total = list(_jobs(parent)), _total(parent)
    margin = max(total // 20, _LEAST_MARGIN)
    base = max((_least_base(job, margin) for job in jobs), default=0)
    base = max(min(base, total - max((job.excess for job in jobs), default=0)), 0)
    least = max(int((PROC / "self/oom_score_adj").read_text()), 0)
    for job in jobs:
        for pid, size in job.sizes.items():
            adjustment = round((base + job.excess - size) * _MOST / total) if job.excess > -margin else 0
            with suppress(OSError):  # it has ended
                (PROC / pid / "oom_score_adj").write_text(str(min(least + max(adjustment, 0), _MOST)))


def _least_base(job: _Job, margin: int) -> int:
    """The cgroup of a container is empty, and one of its processes may be as large as its booking."""
    return max(job.sizes.values()) - max(job.excess, -margin) if job.sizes else -job.excess


def numbers_in(path: Path) -> dict[str, int]:
    """Of a file with lines like `rss 4096` or `RssAnon: 4 kB`. Empty where it is gone."""
    with suppress(OSError):
        rows = (line.split() for line in path.read_text(errors="replace").splitlines())
        return {
            row[0].rstrip(":"): int(row[1]) * (1024 if row[2:] == ["kB"] else 1)
            for row in rows
            if len(row) > 1 and row[1].isdecimal()
        }
    return {}


def _jobs(parent: Path) -> Iterator[_Job]:
    """Cached files don't count as use: the kernel drops them before it kills."""
    for cgroup in parent.iterdir():
        if named := _NAME.fullmatch(cgroup.name):
            with suppress(OSError):  # it has ended
                sizes = {pid: _size(pid) for pid in (cgroup / "cgroup.procs").read_text().split()}
                stat = numbers_in(cgroup / "memory.stat")
                anonymous = stat.get("anon", stat.get("total_rss", 0))  # as cgroup v2 and v1 name it
                used = anonymous + stat.get("total_shmem", stat.get("shmem", 0))
                yield _Job(max([used, *sizes.values()]) - int(named[1]), sizes)  # the counters may lag


def _size(pid: str) -> int:
    status = numbers_in(PROC / pid / "status")
    return status.get("RssAnon", 0) + status.get("RssShmem", 0)


def _total(parent: Path) -> int:
    """The machine's memory, or the limit that all jobs are under, with the swap that they may use."""
    machine, v1 = numbers_in(PROC / "meminfo"), numbers_in(parent / "memory.stat")
    memory = min(machine["MemTotal"], v1.get("hierarchical_memory_limit", machine["MemTotal"]))
    limits = [machine["MemTotal"] + machine["SwapTotal"], memory + machine["SwapTotal"]]
    limits += [v1["hierarchical_memsw_limit"]] if "hierarchical_memsw_limit" in v1 else []
    for cgroup in (parent, *parent.parents):
        if (limit := _v2_limit(cgroup / "memory.max")) is not None:
            swap = _v2_limit(cgroup / "memory.swap.max")
            limits.append(limit + (machine["SwapTotal"] if swap is None else min(swap, machine["SwapTotal"])))
    return max(min(limits), 1)


def _v2_limit(path: Path) -> int | None:
    with suppress(OSError, ValueError):  # `max` means none
        return int(path.read_text())
    return None
