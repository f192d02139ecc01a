"""How the agent names, reads and removes what it keeps on disk."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec

from reconciler.agent.supervisor import files
from reconciler.model.errors import ReconcilerError
from reconciler.model.value import digest
from reconciler.wire.versions import JsonFormat, additions_only

T = TypeVar("T")

# Migrations run at each read and rewrite nothing: a supervisor outlives an upgrade, and writes its own version.
FORMAT = JsonFormat(additions_only)

_LOW_SHARE, _LOW_BYTES, _LOW_FILES = (
    0.05,
    2 << 30,
    10_000,
)  # a disk is nearly full below the share and the amount


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Turns a failure of the disk under this state folder into a message."""
    try:
        yield
    except OSError as error:
        raise ReconcilerError(
            f"can't use {error.filename or folder}: {error.strerror or error}",
            f"Check the free space and the permissions of the state folder, {folder}.",
        ) from error


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def why_nearly_full(*folders: Path) -> str:
    """Empty where each has room for a new job. It gives no figure, or the node's report would keep changing."""
    for folder in folders:
        with suppress(OSError):
            disk = os.statvfs(folder)
            if disk.f_bavail * disk.f_frsize < min(disk.f_blocks * disk.f_frsize * _LOW_SHARE, _LOW_BYTES):
                return f"the disk of {folder} is nearly full"
            if disk.f_favail < min(disk.f_files * _LOW_SHARE, _LOW_FILES):
                return f"the disk of {folder} is nearly full: it has few inodes left"
    return ""


def working_folder(work: Path, job: str, serial: int) -> Path:
    project, _, name = job.partition("/")
    return work / safe_name(project) / f"{safe_name(name)}.{serial}"


def lock_of(working_folder: Path) -> Path:
    """Held during a checkout. It is beside the folder, where the job can't replace it."""
    return working_folder.with_name(f".{working_folder.name}.lock")


def upload_note_of(working_folder: Path) -> Path:
    """It names the upload that the folder was filled from."""
    return working_folder.with_name(f".{working_folder.name}.upload")


def set_aside(working_folder: Path, attempt_serial: int | str) -> Path:
    """Where the folder went when this attempt brought another one."""
    return working_folder.with_name(f"{working_folder.name}.before-{attempt_serial}")


def safe_name(name: str) -> str:
    """One path component for any text, different for different texts even where case is ignored."""
    quoted = quote(name, safe="=,+")
    if quoted == name == name.lower() and 0 < len(name) <= 200 and name[0] != ".":
        return name
    return f"{quoted[:160].lstrip('.')}@{digest(name)}"


def load(path: Path, kind: type[T]) -> T | None:
    """None where the file is missing, or was cut short by a loss of power."""
    try:
        return FORMAT.decode(path.read_bytes(), kind, str(path))
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def encode(value: msgspec.Struct) -> bytes:
    return files.encode(msgspec.to_builtins(value))


def entries(folder: Path) -> list[Path]:
    """Without drafts and half-deleted folders, which are hidden."""
    try:
        return [path for path in folder.iterdir() if not path.name.startswith(".")]
    except FileNotFoundError:
        return []


def remove(path: Path) -> None:
    """Never follows a link. Jobs leave read-only folders behind, as Go's module cache does."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        _make_writable(path)
        shutil.rmtree(path)


def _make_writable(folder: Path) -> None:
    with suppress(OSError):
        folder.chmod(stat.S_IRWXU)
        for path in folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                _make_writable(path)


def mount_points() -> list[Path]:
    """Removing a folder would also empty whatever is mounted inside it, such as a data set."""
    try:
        lines = Path("/proc/self/mounts").read_bytes().splitlines()
    except FileNotFoundError:
        return []
    unescaped = (
        re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split()[1]) for line in lines
    )
    return [Path(os.fsdecode(each)) for each in unescaped]


def first_within(mounts: Sequence[Path], folders: Sequence[Path]) -> Path | None:
    tops = tuple(f"{folder.parent.resolve() / folder.name}/" for folder in folders)
    return next((mount for mount in mounts if f"{mount}/".startswith(tops)), None)
