"""Reads a path in a job's working folder as a tar archive, piece by piece.

The reader may be root, and the job may change its folder meanwhile. So every name is opened from its open parent,
without following a link, and judged by what was really opened. A hard link could still bring in a file from elsewhere,
so root leaves out whatever is neither the folder's owner's nor open to all.
"""

import errno
import os
import stat
import tarfile
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import FRAME_BYTES, Channel, Frame, NothingThere, StreamCut, StreamEnd

_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_DEEPEST = 200  # folders within folders; each holds a descriptor


class FolderArchive:
    """The `Stream` of a `ReadFolder`. It reads only as fast as its frames are taken."""

    def __init__(self, folder: Path, path: str, whose: str) -> None:
        self._whose = whose
        self._owner = 0
        self._left_out = 0
        self._frames = self._archive(folder, path)
        self._lock = threading.Lock()
        self._is_closed = False

    def send(self, frame: Frame) -> None:
        """It takes no input."""

    def receive(self) -> Frame:
        with self._lock:
            frame = None if self._is_closed else next(self._frames, None)
        if frame is None:
            raise StreamCut
        return frame

    def close(self) -> None:
        """It doesn't wait for a read that hangs. The files are then closed when it is dropped."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            self._frames.close()
            self._lock.release()

    def _archive(self, folder: Path, path: str) -> Generator[Frame, None, None]:
        waiting = bytearray()
        try:
            with self._parent_of(folder, path) as (parent, name):
                for piece in self._entry(parent, name, name, 0):
                    if isinstance(piece, Frame):
                        yield piece
                        continue
                    waiting += piece
                    while len(waiting) >= FRAME_BYTES:
                        yield Frame(Channel.OUTPUT, bytes(waiting[:FRAME_BYTES]))
                        del waiting[:FRAME_BYTES]
        except OSError as error:
            yield StreamEnd(1, f"can't read {path!r} of {self._whose}: {error.strerror}").frame()
        except ReconcilerError as error:
            yield StreamEnd.of(error).frame()
        else:
            waiting += bytes(2 * tarfile.BLOCKSIZE)
            for start in range(0, len(waiting), FRAME_BYTES):
                yield Frame(Channel.OUTPUT, bytes(waiting[start : start + FRAME_BYTES]))
            yield StreamEnd(int(self._left_out > 0)).frame()

    @contextmanager
    def _parent_of(self, folder: Path, path: str) -> Iterator[tuple[int, str]]:
        """The open folder that holds the path's last name, and that name."""
        parts = PurePosixPath(path).parts
        if path.startswith("/") or ".." in parts or "\0" in path:
            raise ReconcilerError(f"{path!r} isn't a path within the job's working folder")
        *above, last = parts or (".",)
        with ExitStack() as opened:
            try:
                parent = opened.enter_context(_opened(str(folder), None, os.O_DIRECTORY))
                self._owner = os.fstat(parent).st_uid
                for name in above:
                    if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
                        raise ReconcilerError(
                            f"{name!r} in the folder of {self._whose} is a link, and no link is followed",
                            "Name the path that it leads to.",
                        )
                    parent = opened.enter_context(_opened(name, parent, os.O_DIRECTORY))
                    self._check_owner(os.fstat(parent))
                os.lstat(last, dir_fd=parent)
            except (FileNotFoundError, NotADirectoryError):
                what = repr(path) if parts else "working folder"
                raise NothingThere(f"{self._whose} has no {what}") from None
            yield parent, last

    def _entry(self, parent: int, name: str, shown: str, depth: int) -> Iterator[bytes | Frame]:
        """The archive's bytes for one name and all below it, and a frame for each name that is left out."""
        with ExitStack() as opened:
            try:
                found, target, names = os.lstat(name, dir_fd=parent), "", []
                if stat.S_ISLNK(found.st_mode):
                    target = os.readlink(name, dir_fd=parent)
                elif stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
                    descriptor = opened.enter_context(_opened(name, parent))
                    self._check_owner(found := os.fstat(descriptor))
                if stat.S_ISDIR(found.st_mode):
                    if depth > _DEEPEST:
                        raise OSError(errno.ELOOP, "it is nested too deeply")
                    names = sorted(os.listdir(descriptor))  # noqa: PTH208
            except FileNotFoundError:  # the job has removed it just now
                return
            except OSError as error:
                self._left_out += 1
                yield Frame(Channel.ERRORS, f"left out {shown[:1000]!r}: {error.strerror}\n".encode())
                return
            if header := _header(shown, found, target):
                yield header
            if stat.S_ISREG(found.st_mode):
                yield from self._content(descriptor, found.st_size, shown)
            for each in names:
                yield from self._entry(descriptor, each, f"{shown}/{each}", depth + 1)

    def _content(self, descriptor: int, size: int, shown: str) -> Iterator[bytes]:
        left = size
        while left:
            if not (data := os.read(descriptor, min(left, FRAME_BYTES))):
                raise ReconcilerError(
                    f"{shown!r} of {self._whose} became shorter while it was read",
                    "The job is writing it anew. Try again.",
                )
            left -= len(data)
            yield data
        yield bytes(-size % tarfile.BLOCKSIZE)

    def _check_owner(self, found: os.stat_result) -> None:
        is_foreign = os.geteuid() == 0 and self._owner not in (0, found.st_uid)
        needed = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(found.st_mode) else 0)
        if is_foreign and found.st_mode & needed != needed:
            raise PermissionError(errno.EACCES, "it belongs to another user than the job's")


def _header(name: str, found: os.stat_result, target: str) -> bytes:
    """Empty for a socket, a pipe or a device, which mean nothing elsewhere."""
    kinds = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}
    if (kind := kinds.get(stat.S_IFMT(found.st_mode))) is None:
        return b""
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, target
    entry.mode, entry.mtime = stat.S_IMODE(found.st_mode), found.st_mtime
    entry.size = found.st_size if kind == tarfile.REGTYPE else 0
    return entry.tobuf(tarfile.PAX_FORMAT)


@contextmanager
def _opened(name: str, parent: int | None, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(name, _OPEN | flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
