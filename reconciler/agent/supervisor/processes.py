"""Which processes exist, and which belong to a run. It reads /proc, or asks `ps` where there is none.

A process id alone names nothing, because ids are used again: a process is its id and its start time.
"""

import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

MARKER = "RECONCILER_RUN"  # in the environment of a run's processes; finds those that have lost their parent
PROC = Path("/proc")


class Process(NamedTuple):
    pid: int
    started: str
    parent: int
    group: int


@cache
def boot_id() -> str:
    try:
        return (PROC / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return _output("/usr/sbin/sysctl", "-n", "kern.bootsessionuuid").strip()


@cache
def libc() -> Any:
    """Raises ImportError where Python was built without ctypes."""
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def find(pid: int) -> Process | None:
    """None for a zombie too."""
    if not _has_proc():
        return next(iter(_ask_ps("-p", str(pid))), None)
    try:
        with FileIO(f"{PROC}/{pid}/stat") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):  # a zombie's other threads may still run
        return None
    return Process(pid, fields[19].decode(), int(fields[1]), int(fields[2]))


def identity(pid: int) -> dict[str, Any]:
    process = find(pid)
    return {"pid": pid, "started": process.started if process else "", "boot": boot_id()}


def init_started() -> str:
    """When process 1 did. It changes when the container that we run in is restarted, as the boot id doesn't."""
    process = find(1)
    return process.started if process else ""


def is_alive(pid: int, started: str) -> bool:
    process = find(pid)
    return process is not None and process.started == started


def everything() -> list[Process]:
    if not _has_proc():
        return _ask_ps("-A")
    found = (find(int(entry.name)) for entry in PROC.iterdir() if entry.name.isdigit())
    return [process for process in found if process]


def family(known: Iterable[tuple[int, str]], tokens: Iterable[str] = ()) -> list[Process]:
    """The known processes, those marked with one of the tokens, and all of their descendants."""
    table, wanted = everything(), set(known)
    marked = _marked(table, [f"{MARKER}={token}" for token in tokens])
    children: dict[int, list[Process]] = {}
    for process in table:
        children.setdefault(process.parent, []).append(process)
    queue = [each for each in table if each.pid in marked or (each.pid, each.started) in wanted]
    members = {}
    while queue:
        process = queue.pop()
        members[process.pid] = process
        queue += children.pop(process.pid, ())
    return list(members.values())


def marked(mark: str) -> list[Process]:
    """Those with this `NAME=VALUE` in their environment."""
    table = everything()
    found = _marked(table, [mark])
    return [each for each in table if each.pid in found]


def _marked(table: list[Process], marks: list[str]) -> set[int]:
    if not marks:
        return set()
    if not _has_proc():
        with_environment = "-E" if os.uname().sysname == "Darwin" else "e"
        lines = _output("/bin/ps", "-A", "-ww", "-o", "pid=", "-o", "command=", with_environment).splitlines()
        marked = (words for words in map(str.split, lines) if any(mark in words for mark in marks))
        return {int(words[0]) for words in marked if words[0].isdigit()}
    wanted, found = {mark.encode() for mark in marks}, set()
    for process in table:
        with suppress(OSError):
            if not wanted.isdisjoint((PROC / f"{process.pid}/environ").read_bytes().split(b"\0")):
                found.add(process.pid)
    return found


@cache
def _has_proc() -> bool:
    return (PROC / "self/stat").exists()


def _ask_ps(*selection: str) -> list[Process]:
    columns = [word for name in ("pid", "ppid", "pgid", "stat", "lstart") for word in ("-o", f"{name}=")]
    rows = (line.split() for line in _output("/bin/ps", *selection, *columns).splitlines())
    return [
        Process(int(pid), " ".join(started), int(parent), int(group))
        for pid, parent, group, state, *started in rows
        if not state.startswith("Z")
    ]


def _output(*command: str) -> str:
    same_for_every_caller = {"LC_ALL": "C", "TZ": "UTC"}
    done = subprocess.run(command, capture_output=True, env=same_for_every_caller, check=False)
    return done.stdout.decode(errors="replace")
