"""`backup` and `restore`: a state folder as one archive.

A backup is consistent even while the server writes. A restored state is older than what the agents have seen, and
they refuse older assignments. So a restore raises its serials and generation above any that can have been used.
"""

import gzip
import io
import os
import re
import shutil
import sqlite3
import tarfile
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from reconciler.agent.supervisor.files import sync_folder
from reconciler.backends.local.folder import StateFolder
from reconciler.backends.local.lease import hold_lease
from reconciler.model.errors import ReconcilerError
from reconciler.model.value import Value
from reconciler.store import use_history
from reconciler.store.access import AccessStore
from reconciler.store.store import SqliteStore, read_header
from reconciler.wire.versions import JsonFormat

FORMAT = JsonFormat()
"""Of the manifest. The databases in a backup have their own versions, and are migrated once restored."""

_MANIFEST = "reconciler-backup.json"
_MEMBER = re.compile(r"[^/]+\.db|tls/[^/]+")
# A restored store's serials continue from the time multiplied by this, which no earlier restore can have reached.
_SERIALS_A_SECOND = 100_000


class BackupManifest(Value, frozen=True):
    """The first file in a backup: what it is of, and which files follow."""

    version: int
    cluster: str
    at: float
    files: tuple[str, ...]


def backup(state_dir: Path, dest_file: Path) -> BackupManifest:
    """The file appears whole or not at all, and only its owner can read it: it holds every secret."""
    folder = state_dir.resolve()
    databases = sorted(path for path in folder.glob("*.db") if path.is_file())
    if not databases:
        raise ReconcilerError(
            f"{folder} holds no state", "Run this on the server's machine, and give the server's --state-dir."
        )
    keys = sorted(path for path in folder.glob("tls/*") if path.is_file())
    dest_file = dest_file.resolve()
    if dest_file.is_relative_to(folder) or (dest_file.exists() and not _is_backup(dest_file)):
        raise ReconcilerError(
            f"a backup can't be written to {dest_file}",
            "Name a new file or an older backup, outside the state folder.",
        )
    header = read_header(StateFolder(folder).database)
    with _explained(f"back up {folder} to {dest_file}"), _scratch(dest_file.parent) as scratch:
        began, copies = time.time(), list(_copies(databases, scratch))
        names = (*(path.name for path in copies), *(f"tls/{path.name}" for path in keys))
        manifest = BackupManifest(FORMAT.version, header.cluster if header else "", began, names)
        draft = scratch / "archive"
        with open(draft, "wb", opener=_private) as file:
            with tarfile.open(fileobj=file, mode="w:gz", compresslevel=3, dereference=True) as archive:
                _add_manifest(archive, manifest)
                for path in copies:
                    archive.add(path, path.name)
                for path in keys:
                    archive.add(path, f"tls/{path.name}")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(dest_file)
        sync_folder(dest_file.parent)
    return manifest


def restore(
    file: Path, state_dir: Path, clock: Callable[[], float] = time.time, *, keep_tokens: bool = False
) -> BackupManifest:
    """Into a folder that holds no state: it overwrites nothing.

    A backup can't know which tokens were revoked after it, so all are. Nodes' credentials stay, or no agent could
    report the jobs that it runs.
    """
    folder = StateFolder(state_dir.resolve())
    with hold_lease(folder), _explained(f"restore {file}"), _scratch(folder.path) as scratch:
        taken = sorted(
            path.name for pattern in ("*.db", "*.db-*", "tls") for path in folder.path.glob(pattern)
        )
        if taken:
            raise ReconcilerError(
                f"{folder.path} already holds state ({', '.join(taken)})",
                "Move that out of the folder, or restore into a new one.",
            )
        manifest = _unpack(file, scratch)
        database = StateFolder(scratch).database
        if header := read_header(database):
            store = SqliteStore(database, header.cluster, header.backend)
            with closing(store.database):
                store.contents()
                store.mark_restored(int(clock() * _SERIALS_A_SECOND))
        if not keep_tokens and (access := AccessStore(scratch, clock)).path.exists():
            access.revoke_tokens()
        for path in sorted(scratch.iterdir(), key=lambda path: path == database):  # the records come last
            path.rename(folder.path / path.name)
        sync_folder(folder.path)
    return manifest


def _copies(databases: list[Path], scratch: Path) -> Iterator[Path]:
    """A history of use that can't be copied is left out: it must not cost the state its backup."""
    for path in databases:
        try:
            yield _copy_database(path, scratch / path.name)
        except (ReconcilerError, sqlite3.Error):
            if path.name != use_history.FILE:
                raise
            (scratch / path.name).unlink()


def _copy_database(source: Path, target: Path) -> Path:
    """Copies in a single step, which gives a consistent view and doesn't block the state's writer."""
    target.touch(0o600)
    with (
        closing(sqlite3.connect(f"{source.as_uri()}?mode=rw", uri=True, timeout=30)) as original,
        closing(sqlite3.connect(target)) as copy,
    ):
        original.backup(copy)
        if (verdict := copy.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
            raise ReconcilerError(f"{source} is damaged: {verdict}", "Keep your last backup.")
    return target


def _add_manifest(archive: tarfile.TarFile, manifest: BackupManifest) -> None:
    body, member = msgspec.json.encode(manifest), tarfile.TarInfo(_MANIFEST)
    member.size, member.mode, member.mtime = len(body), 0o600, int(manifest.at)
    archive.addfile(member, io.BytesIO(body))


def _is_backup(file: Path) -> bool:
    try:
        with tarfile.open(file, "r:gz") as archive:
            first = archive.next()
            return first is not None and first.name == _MANIFEST
    except (OSError, tarfile.TarError, EOFError, zlib.error):
        return False


def _unpack(file: Path, into: Path) -> BackupManifest:
    with tarfile.open(file, "r:gz") as archive:
        manifest = FORMAT.decode(_member(archive, _MANIFEST).read(), BackupManifest, str(file))
        for name in manifest.files:
            if not _MEMBER.fullmatch(name):
                raise tarfile.TarError(f"it lists {name!r}")
            (into / name).parent.mkdir(mode=0o700, exist_ok=True)
            with open(into / name, "xb", opener=_private) as target:
                shutil.copyfileobj(_member(archive, name), target)
                target.flush()
                os.fsync(target.fileno())
        while archive.fileobj.read(1 << 20):  # gzip checks its sum only at the very end
            pass
    return manifest


def _member(archive: tarfile.TarFile, name: str) -> io.BufferedReader:
    member = next((each for each in archive.getmembers() if each.name == name and each.isfile()), None)
    if member is None:
        raise tarfile.TarError(f"it has no {name}")
    return tarfile.ExFileObject(archive, member)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".reconciler-", dir=parent) as name:
        yield Path(name)


@contextmanager
def _explained(task: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise ReconcilerError(
            f"can't {task}: it is damaged, or not a backup ({error})", "`reconciler backup FILE` writes one."
        ) from error
    except (OSError, sqlite3.Error) as error:
        raise ReconcilerError(
            f"can't {task}: {getattr(error, 'strerror', None) or error}",
            "Check the path, the free space and the permissions.",
        ) from error
