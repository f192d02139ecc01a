"""Where this process may make cgroups for its jobs, and so what it can enforce outside containers.

Under systemd a cgroup is ours only if it is delegated: systemd would move jobs out of any other. A service's own won't
do, since under cgroup v2 it can't be started again while its jobs have controllers. So jobs go below a unit of their
own, which is never restarted, or below the delegated scope that we run in. Without systemd they go below our own.
"""

import os
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from reconciler.agent.supervisor import device_filter
from reconciler.agent.supervisor.cgroup import JobCgroup, paths_for
from reconciler.agent.supervisor.files import Json
from reconciler.model.jobs import Request
from reconciler.model.node_reports import Enforced

JOBS_UNIT = "reconciler-jobs.service"
SYSTEMD = Path("/run/systemd/system")  # exists where systemd is running
SELF = Path("/proc/self")

_CONTROLLERS: dict[Enforced, str] = {"gpus": "devices", "cpu": "cpu", "memory": "memory"}
_V2 = ""  # its name among the controllers in /proc/self/cgroup
_LEAF = "reconciler-others"  # under v2, a cgroup that hands controllers down may hold no process itself
_FRESH_SECONDS = 30.0


class NodeCgroups:
    """The cgroups below which jobs get their own. Only `for_replica` changes anything."""

    def __init__(self) -> None:
        self._parents: dict[Enforced, Path] = {}
        self._failed: set[Enforced] = set()  # when last tried
        self._stale_at = float("-inf")

    def enforces(self, can_number_cards: bool) -> tuple[Enforced, ...]:
        usable = (kind for kind in self._found() if kind not in self._failed)
        return tuple(kind for kind in usable if kind != "gpus" or can_number_cards)

    def for_replica(self, request: Request, minors: Sequence[int] | None, in_container: bool) -> Json | None:
        """What its supervisor is to make. `minors` are those of its cards; with None, no card is hidden."""
        kinds: list[Enforced] = ["cpu", "memory"] if minors is None else ["gpus", "cpu", "memory"]
        if in_container:  # its runtime enforces. An empty cgroup tells the ranking of its booking
            kinds = ["memory"] if request.memory else []
        parents = {kind: path for kind, path in self._found().items() if kind in kinds}
        self._failed -= parents.keys()
        self._failed |= {kind for kind, path in parents.items() if not _prepare(kind, path)}
        usable = {kind: str(path) for kind, path in parents.items() if kind not in self._failed}
        return (
            {"parents": usable, "cpu": request.cpu, "memory": request.memory, "gpus": minors}
            if usable
            else None
        )

    def _found(self) -> dict[Enforced, Path]:
        if time.monotonic() >= self._stale_at:
            with suppress(OSError, subprocess.SubprocessError):  # no Linux, or no answer from systemd
                self._parents = find_parents()
            self._stale_at = time.monotonic() + _FRESH_SECONDS
        return self._parents


def find_parents() -> dict[Enforced, Path]:
    rows = (line.split(":", 2) for line in os.fsdecode((SELF / "cgroup").read_bytes()).splitlines())
    own = {
        name: PurePosixPath(path.removesuffix(_LEAF)) for _, names, path in rows for name in names.split(",")
    }
    if SYSTEMD.exists():
        delegated = _delegated(own.get("name=systemd") or own.get(_V2, PurePosixPath()))
        own = dict.fromkeys(own, delegated) if delegated else {}
    folders = dict(_folders(own))
    parents: dict[Enforced, Path] = {}
    for kind, controller in _CONTROLLERS.items():
        folder = folders.get(controller if controller in own else _V2)
        if folder is None or not os.access(folder, os.W_OK):
            continue
        if kind == "gpus":
            if device_filter.is_possible_below(folder):
                parents[kind] = folder
        elif controller in own or controller in (folder / "cgroup.controllers").read_text().split():
            parents[kind] = folder
    return parents


def folders_of(process: Path) -> dict[str, Path]:
    """The cgroups of the process with this folder in /proc, by controller. That of cgroup v2 is under ""."""
    rows = (line.split(":", 2) for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines())
    return dict(_folders({name: PurePosixPath(path) for _, names, path in rows for name in names.split(",")}))


def _folders(cgroups: dict[str, PurePosixPath]) -> Iterator[tuple[str, Path]]:
    """Where each is in the file system. In a container, a mount may show only a part of its hierarchy."""
    for line in (SELF / "mountinfo").read_bytes().split(b"\n")[:-1]:  # a path may hold other line breaks
        fields = os.fsdecode(line).split(" ")
        kind, options = fields[-3], fields[-1]
        for name in [_V2] if kind == "cgroup2" else options.split(",") if kind == "cgroup" else []:
            root, mounted_at = (
                re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), each) for each in fields[3:5]
            )
            if name in cgroups and cgroups[name].is_relative_to(root) and ".." not in cgroups[name].parts:
                yield name, Path(mounted_at, cgroups[name].relative_to(root))


def _delegated(own: PurePosixPath) -> PurePosixPath | None:
    units = [[JOBS_UNIT]] if os.geteuid() == 0 else []
    if own.suffix == ".scope":
        units.insert(0, ["--user", own.name] if "/user@" in str(own) else [own.name])
    for unit in units:
        command = ["systemctl", "show", "--property=ActiveState,ControlGroup,Delegate", *unit]
        said = subprocess.run(command, capture_output=True, text=True, timeout=5, check=False).stdout
        found = dict(line.partition("=")[::2] for line in said.splitlines())
        is_delegated = (found.get("ActiveState"), found.get("Delegate")) == ("active", "yes")
        if is_delegated and found.get("ControlGroup"):
            return PurePosixPath(found["ControlGroup"])
    return None


def _prepare(kind: Enforced, parent: Path) -> bool:
    if kind == "gpus":  # tried first, since a job's variables depend on it
        wanted = {"parents": {kind: parent}, "memory": 0, "gpus": ()}
        trial = JobCgroup(paths_for(wanted, os.urandom(16).hex()))
        failures = trial.create(wanted)
        trial.remove()
        return not failures
    handed_down = parent / "cgroup.subtree_control"
    try:
        if handed_down.exists() and kind not in handed_down.read_text().split():
            if (parent / "cgroup.type").exists():  # the root has none, and may keep its processes
                _move_to_leaf(parent)
            handed_down.write_text(f"+{kind}")
    except OSError:
        return False
    return True


def _move_to_leaf(parent: Path) -> None:
    """The processes stay under every limit that they had."""
    (parent / _LEAF).mkdir(exist_ok=True)
    for _ in range(3):  # they may be forking
        for pid in (parent / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (parent / _LEAF / "cgroup.procs").write_text(pid)
