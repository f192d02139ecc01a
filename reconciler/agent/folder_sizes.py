"""Measures running jobs' working folders now and then, so that the planner knows which are too large to move."""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from reconciler.agent.sparse_files import data_size_of
from reconciler.model.folders import MOST_MOVED_BYTES, MOST_MOVED_FILES, TOO_LARGE, TOO_MANY_FILES

_EVERY = 10.0  # seconds; so a short job is never measured
_MOST_OF_THE_TIME = 0.01  # that measuring may take


class FolderSizes:
    def __init__(self, run: Callable[[Callable[[], None]], None]) -> None:
        """`run` does its work on another thread."""
        self._run = run
        self._due: dict[Path, float] = {}
        self._found: dict[Path, str] = {}
        self._is_measuring = False

    def why_too_large(self, folder: Path) -> str | None:
        """Empty if it isn't; None until it has been measured."""
        return self._found.get(folder)

    def follow(self, folders: Collection[Path]) -> None:
        """Measures those of these whose turn has come, and forgets all others."""
        if self._is_measuring:
            return
        now = time.monotonic()
        self._due = {folder: self._due.get(folder, now + _EVERY) for folder in folders}
        self._found = {folder: found for folder, found in self._found.items() if folder in self._due}
        if due := [folder for folder, at in self._due.items() if at <= now]:
            self._is_measuring = True
            self._run(partial(self._measure, due))

    def _measure(self, folders: list[Path]) -> None:
        try:
            for folder in folders:
                began = time.monotonic()
                self._found[folder] = why_too_large(folder)
                now = time.monotonic()
                self._due[folder] = now + max(_EVERY, (now - began) / _MOST_OF_THE_TIME)
        finally:
            self._is_measuring = False


def why_too_large(top: Path) -> str:
    """It counts as an archive would, follows no link, and leaves out what it can't read."""
    size, count, unseen = 0, 0, [os.fspath(top)]
    linked = set[tuple[int, int]]()  # the files that have several names
    while unseen:
        with suppress(OSError), os.scandir(unseen.pop()) as entries:
            for entry in entries:
                count += 1
                if entry.is_dir(follow_symlinks=False):
                    unseen.append(entry.path)
                else:
                    with suppress(OSError):
                        found = entry.stat(follow_symlinks=False)
                        size += 0 if (found.st_dev, found.st_ino) in linked else data_size_of(found)
                        if found.st_nlink > 1:
                            linked.add((found.st_dev, found.st_ino))
                if size > MOST_MOVED_BYTES:
                    return TOO_LARGE
                if count > MOST_MOVED_FILES:
                    return TOO_MANY_FILES
    return ""
