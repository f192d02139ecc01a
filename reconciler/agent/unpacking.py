"""Unpacks a tar stream into a private folder, and merges such a folder into a job's own.

Both may run as root, on names and links that a job chose. So neither follows a link. `unpack` writes only into
folders that it has made itself, and creates each name once. That is stricter than `tarfile`'s filters, which follow
links that stay inside, and it lets links that lead outside, such as a virtual environment's, stay as they are.
`merge` goes from one open folder to the next, so that a link planted meanwhile leads it nowhere.
"""

import errno
import io
import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reconciler.agent.sparse_files import layout_in_archive
from reconciler.model.folders import MOST_MOVED_BYTES, MOST_MOVED_FILES, TOO_LARGE, TOO_MANY_FILES
from reconciler.model.quantities import rounded_size

Owner = tuple[int, int]  # a user and a group
_PIECE = 256 << 10
_LEFT_FREE = 256 << 20  # for the agent's own files, and other jobs' checkpoints
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class BadArchive(Exception):
    """No node could unpack it. The text says why."""


class PieceReader(io.RawIOBase):
    """Pieces of bytes as a file, for `tarfile`."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._left:
            if (piece := next(self._pieces, None)) is None:
                return 0
            self._left = memoryview(piece)
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


def unpack(pieces: Iterable[bytes], top: Path, owner: Owner | None) -> None:
    """Into an empty folder that nobody else can reach. Modes and times are kept, but for set-user-id and the like."""
    rest = iter(pieces)
    tree = _NewTree(top, owner)
    try:
        with tarfile.open(fileobj=PieceReader(rest), mode="r|", bufsize=32 << 10) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it would keep them all
                tree.add(member, archive)
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise BadArchive(f"its archive is damaged: {error}") from error
    for _ in rest:  # a tar that is cut between two files looks whole: only its source can tell
        pass
    tree.finish()


class _NewTree:
    def __init__(self, top: Path, owner: Owner | None) -> None:
        self._top = os.fspath(top)
        self._owner = owner
        self._folders: dict[str, tarfile.TarInfo | None] = {self._top: None}  # parents come first
        self._files = self._bytes = 0
        self._room = 0  # what may be written before the next look at the disk

    def add(self, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        self._count(member)
        path = self._path_of(member.name)
        try:
            if member.isdir():
                self._make_folder(path)
                self._folders[path] = member if path != self._top else None
                return
            self._make_folder(path.rpartition("/")[0] if path != self._top else path)
            if member.isreg():
                self._write(path, member, archive)
            elif member.issym():
                os.symlink(member.linkname, path)  # noqa: PTH211
                self._hand_over(path, member)
            elif member.islnk():
                self._link(path, member)
        except FileExistsError:
            raise BadArchive(f"its archive has {member.name!r} twice, or below a file or a link") from None
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:  # or every node would refuse the job, for ever
                raise BadArchive("it has a path that is too long") from None
            raise

    def finish(self) -> None:
        """A folder's mode may forbid writing, and its time changes with every entry, so those come last."""
        for path, member in reversed(self._folders.items()):
            self._hand_over(path, member)
            if member:
                os.chmod(path, member.mode & 0o777)  # noqa: PTH101

    def _count(self, member: tarfile.TarInfo) -> None:
        self._files += 1
        self._bytes += member.size
        if self._bytes > MOST_MOVED_BYTES:
            raise BadArchive(TOO_LARGE)
        if self._files > MOST_MOVED_FILES + 1:  # the folder itself is one
            raise BadArchive(TOO_MANY_FILES)
        self._room -= member.size + 4096
        if self._room < 0:
            free = shutil.disk_usage(self._top).free
            self._room = min(free - _LEFT_FREE - member.size, 16 << 20)
            if self._room < 0 and member.size > min(free, _PIECE):
                needed = rounded_size(self._bytes)
                raise OSError(errno.ENOSPC, f"it takes at least {needed}, and the node's disk has no room")

    def _path_of(self, name: str) -> str:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.startswith("/") or ".." in parts:
            raise BadArchive(f"its archive has {name!r}, which is outside the folder")
        return "/".join([self._top, *parts])

    def _make_folder(self, path: str) -> None:
        missing = []
        while path not in self._folders:
            missing.append(path)
            path = path.rpartition("/")[0]
        for each in reversed(missing):
            os.mkdir(each)  # noqa: PTH102
            self._folders[each] = None

    def _write(self, path: str, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        """The stream stands at the file's first byte. File objects would double the time for a small file."""
        layout = layout_in_archive(member)
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            for offset, length in layout.extents:
                end = offset + length
                while offset < end:
                    if member.issparse() or not (data := archive.fileobj.read(min(end - offset, _PIECE))):
                        raise BadArchive(f"its archive has only a part of {member.name!r}")
                    while data:
                        written = os.pwrite(file, data, offset)
                        data, offset = data[written:], offset + written
            if layout.size != member.size:
                os.ftruncate(file, layout.size)
            os.fchmod(file, member.mode & 0o777)
        finally:
            os.close(file)
        self._hand_over(path, member)

    def _link(self, path: str, member: tarfile.TarInfo) -> None:
        first = self._path_of(member.linkname)
        if first.rpartition("/")[0] not in self._folders or not os.path.lexists(first):
            raise BadArchive(f"its archive links {member.name!r} to a file that isn't in it")
        os.link(first, path, follow_symlinks=False)

    def _hand_over(self, path: str, member: tarfile.TarInfo | None) -> None:
        if self._owner:
            os.chown(path, *self._owner, follow_symlinks=False)
        if member and member.mtime > 0:
            os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


Replaces = Callable[[os.stat_result, os.stat_result], bool]
"""Whether a new file, the first, takes the place of the old one."""


def merge(source: Path, target: Path, replaces: Replaces) -> None:
    """Moves what is in the private folder `source` into `target`. No folder of the target is ever replaced."""
    with _opened(target) as folder:
        _merge(source, folder, replaces)


def _merge(source: Path, target: int, replaces: Replaces) -> None:
    source.chmod(0o700)
    for path in list(source.iterdir()):
        new = path.lstat()
        try:
            old = os.stat(path.name, dir_fd=target, follow_symlinks=False)
        except FileNotFoundError:
            old = None
        if old and stat.S_ISDIR(old.st_mode):
            if stat.S_ISDIR(new.st_mode):
                with _opened(path.name, target) as inner:
                    _merge(path, inner, replaces)
        elif old is None or replaces(new, old):
            if stat.S_ISDIR(new.st_mode):
                if old:
                    os.unlink(path.name, dir_fd=target)
                with _opened(path):
                    os.rename(path, path.name, dst_dir_fd=target)
            else:
                os.rename(path, path.name, dst_dir_fd=target)


@contextmanager
def _opened(folder: str | Path, parent: int | None = None) -> Iterator[int]:
    """Writable meanwhile: jobs leave read-only folders, and an agent need not be root."""
    descriptor = os.open(folder, _FOLDER, dir_fd=parent)
    mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
    try:
        os.fchmod(descriptor, mode | 0o700)
        yield descriptor
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)
