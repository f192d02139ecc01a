"""A replica's own cgroups, which give it its share of CPU, count its memory, and hide the other jobs' GPUs.

There is one for each of `cpu`, `memory` and `gpus` that the node can enforce; under cgroup v2 they are the same. Only
the command joins them, so its supervisor isn't killed with it. They need no process to hold them up, so they outlive
the agent and the supervisor.
"""

import fcntl
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from reconciler.agent.supervisor import device_filter, oom_ranking
from reconciler.agent.supervisor.files import Json

_RANKING_SECONDS = 0.25
_CORE = 1000


def paths_for(wanted: Json | None, token: str) -> dict[str, str]:
    if not wanted:
        return {}
    name = oom_ranking.cgroup_name(token, wanted["memory"])
    return {kind: f"{parent}/{name}" for kind, parent in wanted["parents"].items()}


class JobCgroup:
    """With no paths, it does nothing."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._paths = {kind: Path(path) for kind, path in paths.items()}
        self._lock: int | None = None  # held by the one supervisor that ranks all of the node's jobs
        self._next_ranking = 0.0

    def create(self, wanted: Json) -> dict[str, OSError]:
        """Returns what can't be enforced after all, and why."""
        failures = {}
        self._next_ranking = time.monotonic() + _RANKING_SECONDS  # joining it ranks once
        for kind, path in self._paths.items():
            try:
                path.mkdir(exist_ok=True)
                if kind == "gpus":
                    device_filter.allow_only(path, wanted["gpus"])
                elif kind == "cpu":
                    _share_cpu(path, wanted["cpu"] or _CORE)
                else:
                    _protect_memory(path, wanted["memory"])
            except OSError as error:
                failures[kind] = error
        return failures

    def join(self) -> None:
        """Between fork and exec. A job that wasn't kept from the other GPUs would take them for its own."""
        for path in set(self._paths.values()):
            try:
                (path / "cgroup.procs").write_text("0")
            except OSError as error:
                os.write(2, f"reconciler: can't join {path}: {error.strerror}\n".encode(errors="replace"))
                if path == self._paths.get("gpus"):
                    raise
        with suppress(OSError):
            if "memory" in self._paths and oom_ranking.any_booking(self._paths["memory"].parent):
                self._rank()

    def keep_ranking(self) -> float:
        """Returns the seconds until it should be called again."""
        if "memory" not in self._paths or not self._is_the_ranker():
            return float("inf")
        if (began := time.monotonic()) >= self._next_ranking:
            self._rank()
            # With thousands of processes, it takes no more than a twentieth of a core.
            self._next_ranking = began + max(_RANKING_SECONDS, min((time.monotonic() - began) * 20, 5))
        return self._next_ranking - time.monotonic()

    def was_killed_for_memory(self) -> bool:
        """Whether the kernel has killed any of its processes for that."""
        path, counters = self._paths.get("memory"), ("memory.events", "memory.oom_control")
        return path is not None and any(
            oom_ranking.numbers_in(path / each).get("oom_kill") for each in counters
        )

    def remove(self) -> None:
        """The kernel refuses while a process is left."""
        for path in set(self._paths.values()):
            for folder, _, _ in os.walk(path, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()

    def _rank(self) -> None:
        if path := self._paths.get("memory"):
            with suppress(OSError, KeyError, ValueError):  # nothing here is worth a job's supervisor
                oom_ranking.rank(path.parent)

    def _is_the_ranker(self) -> bool:
        try:
            if self._lock is None:
                self._lock = os.open(self._paths["memory"].parent, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True


def _share_cpu(cgroup: Path, thousandths: int) -> None:
    """A weight, and no limit: a job may use the cores that others leave idle."""
    if (cgroup / "cpu.shares").exists():
        (cgroup / "cpu.shares").write_text(str(min(max(thousandths * 1024 // _CORE, 2), 1 << 18)))
    else:
        (cgroup / "cpu.weight").write_text(str(min(max(thousandths * 10 // _CORE, 1), 10_000)))


def _protect_memory(cgroup: Path, booked: int) -> None:
    """Pages are reclaimed first from the jobs that are beyond their bookings."""
    settings = {"memory.low": booked, "memory.oom.group": 1, "memory.soft_limit_in_bytes": booked}
    for name, value in settings.items():
        if (cgroup / name).exists():
            with suppress(OSError):  # real-time kernels have the soft limit's file, and refuse it
                (cgroup / name).write_text(str(value))
