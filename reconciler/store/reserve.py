"""Disk space that a state folder holds back, so that jobs can still be stopped once the disk is full.

A stop must be stored before it takes effect, and what fills the disk may be the very job to stop. The reserve is in
pieces, which are given up one at a time: a job that is still writing takes whatever is freed and not used at once.
"""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

FOLDER = "reserve"
_PIECES = 16
_LEAST, _MOST = 2 << 20, 256 << 20  # between them, it is as large as the database
_LARGEST_SHARE = 1 / 16  # of the disk
_ENOUGH_TO_WRITE = 256 << 10
_TRUSTED_FOR = 1.0  # seconds


class Reserve:
    """The files in a state folder's `reserve`. Only the holder of its lease changes them."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._folder = state_dir / FOLDER
        self._trusted_until = 0.0

    def is_needed(self) -> bool:
        """Whether the disk is so full that it would have less than a second reserve free, with this one whole."""
        try:
            return self._measure()[1]
        except OSError:
            return False

    def refill(self) -> None:
        """It is called after every write, so one that was found whole isn't measured again at once."""
        if time.monotonic() < self._trusted_until:
            return
        with suppress(OSError):
            size, is_needed = self._measure()
            if self._held() >= size * 0.75:
                self._trusted_until = time.monotonic() + _TRUSTED_FOR
                return
            if not is_needed:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                for number in range(_PIECES):
                    _allocate(self._folder / str(number), size // _PIECES)

    def release(self) -> bool:
        """Gives up a piece, if one is left."""
        self._trusted_until = 0.0
        with suppress(OSError, IndexError):
            self._pieces()[0].unlink()
            return True
        return False

    def release_if_full(self) -> bool:
        """For a failure that may have had another cause."""
        with suppress(OSError):
            return shutil.disk_usage(self._state_dir).free < _ENOUGH_TO_WRITE and self.release()
        return False

    def _measure(self) -> tuple[int, bool]:
        """The size that it should have, and whether it is needed."""
        disk, database = shutil.disk_usage(self._state_dir), self._state_dir / "state.db"
        stored = database.stat().st_size if database.exists() else 0
        size = min(max(stored, _LEAST), _MOST, int(disk.total * _LARGEST_SHARE))
        return size, disk.free < 2 * size and disk.free + self._held() < 2 * size

    def _held(self) -> int:
        return sum(piece.stat().st_size for piece in self._pieces())

    def _pieces(self) -> list[Path]:
        return list(self._folder.iterdir()) if self._folder.exists() else []


def _allocate(path: Path, size: int) -> None:
    with path.open("ab") as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.write(bytes(max(size - file.tell(), 0)))
