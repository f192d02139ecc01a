"""Writes the files of a starter repo: all of them or none, and over no existing file."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from reconciler.model.errors import ReconcilerError
from reconciler.model.names import first_few
from reconciler.repo.reading.file_finder import FileFinder
from reconciler.repo.reading.trees import FolderTree


def write_new(folder: Path, contents: Mapping[Path, str]) -> None:
    if taken := [str(path) for path in contents if os.path.lexists(path)]:
        hint = "Choose a new folder, or move the files away."
        raise ReconcilerError(f"nothing was written, since that would overwrite {first_few(taken)}", hint)
    try:
        if folder.is_dir() and (others := sorted(FileFinder(FolderTree(folder)).paths)):
            raise ReconcilerError(
                f"nothing was written, since {first_few(others)} in {folder} would be read as part of the cluster",
                "Choose a new folder, or list other YAML in .reconcilerignore.",
            )
        with ExitStack() as undo:
            for path, text in contents.items():
                _create(path, text, undo)
            undo.pop_all()
    except OSError as error:
        raise ReconcilerError(
            f"nothing was written, since {error.filename or folder} can't be: {error.strerror}",
            "Check the path, its permissions and the free space.",
        ) from error


def _create(path: Path, text: str, undo: ExitStack) -> None:
    for parent in reversed(path.parents):
        if not parent.is_dir():
            parent.mkdir()
            undo.callback(_remove, parent)
    with path.open("x", encoding="utf-8", newline="\n") as file:
        undo.callback(_remove, path)
        file.write(text)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()
