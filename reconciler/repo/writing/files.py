"""Puts checked changes on disk: whole files or none, and never through a link or outside the repo."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from reconciler.model.errors import ReconcilerError


class FileChange(NamedTuple):
    before: bytes | None  # None: there is no such file
    after: bytes | None


Changes = Mapping[str, FileChange]
"""By the file's name in the repo."""


def overlay_of(changes: Changes) -> dict[str, bytes | None]:
    return {name: change.after for name, change in changes.items()}


def path_in(folder: Path, name: str) -> Path:
    path = folder
    for part in name.split("/"):
        if part in ("", ".", "..") or "\0" in part:
            raise ReconcilerError(f"{name!r} is not a path inside the repo", "Write it like jobs/train.yaml.")
        path /= part
        with _explained(name):
            if path.is_symlink():
                raise ReconcilerError(
                    f"{path.relative_to(folder)} is a symbolic link, and nothing is written through one",
                    "Replace the link with what it points to, or make the edit by hand.",
                )
    return path


def content_of(folder: Path, name: str) -> bytes | None:
    path = path_in(folder, name)
    with _explained(name):
        if path.exists() and not path.is_file():
            raise OSError(0, "it is not a regular file")
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None


def changed_meanwhile(name: str) -> ReconcilerError:
    return ReconcilerError(f"{name} changed while this command ran", "Nothing was changed. Run it again.")


def write_changes(folder: Path, changes: Changes) -> None:
    done: dict[str, FileChange] = {}
    try:
        for name, change in changes.items():
            _write(folder, name, change)
            done[name] = change
    except BaseException:
        undo_changes(folder, done)
        raise


def undo_changes(folder: Path, changes: Changes) -> None:
    for name, change in changes.items():
        with suppress(ReconcilerError):  # a later edit by somebody else wins
            _write(folder, name, FileChange(change.after, change.before))


def _write(folder: Path, name: str, change: FileChange) -> None:
    if content_of(folder, name) != change.before:
        raise changed_meanwhile(name)
    path = folder / name
    with _explained(name):
        if change.after is None:
            path.unlink()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".reconciler-{os.urandom(8).hex()}")  # hidden, so that no load reads it
        try:
            with temporary.open("xb") as file:
                file.write(change.after)
                file.flush()
                os.fsync(file.fileno())
            if change.before is None:
                _create(temporary, path, name)
            else:
                shutil.copymode(path, temporary)
                temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _create(temporary: Path, path: Path, name: str) -> None:
    """Unlike a rename, a link fails where another command has just made the file."""
    try:
        path.hardlink_to(temporary)
    except FileExistsError as error:
        raise changed_meanwhile(name) from error
    except OSError:  # a file system with no hard links
        temporary.replace(path)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "Check the path, its permissions and the free space."
        raise ReconcilerError(f"can't write {name}: {error.strerror}", hint) from error
