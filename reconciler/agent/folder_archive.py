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

from reconciler.agent import sparse_files
from reconciler.agent.sparse_files import Layout
from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import FRAME_BYTES, Channel, Frame, NothingThere, StreamCut, StreamEnd, torn_line

_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_DEEPEST = 200  # folders within folders; each holds a descriptor
# Beside files. A socket, a pipe or a device means nothing elsewhere.
_KINDS = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}


class FolderArchive:
    """The `Stream` of a `ReadFolder`. It reads only as fast as its frames are taken."""

    def __init__(self, folder: Path, path: str, whose: str, *, is_move: bool = False) -> None:
        self._whose = whose
        self._is_move = is_move
        self._first_names: dict[tuple[int, int], str] = {}  # in a move, of the files that have several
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
            if stat.S_ISREG(found.st_mode):
                yield from self._file(descriptor, found, shown, is_alone=depth == 0)
            elif kind := _KINDS.get(stat.S_IFMT(found.st_mode)):
                yield _member(shown, found, kind, target).tobuf(tarfile.PAX_FORMAT)
            for each in names:
                yield from self._entry(descriptor, each, f"{shown}/{each}", depth + 1)

    def _file(
        self, descriptor: int, found: os.stat_result, shown: str, *, is_alone: bool
    ) -> Iterator[bytes | Frame]:
        if self._is_move and found.st_nlink > 1:
            first = self._first_names.setdefault((found.st_dev, found.st_ino), shown)
            if first != shown:
                yield _member(shown, found, tarfile.LNKTYPE, first).tobuf(tarfile.PAX_FORMAT)
                return
        layout = (
            sparse_files.layout_on_disk(descriptor, found) if self._is_move else Layout.whole(found.st_size)
        )
        sparse_files.describe(member := _member(shown, found, tarfile.REGTYPE), layout)
        yield member.tobuf(tarfile.PAX_FORMAT)
        left = member.size
        for data in _data(descriptor, layout):
            left -= len(data)
            yield data
        if left and is_alone:
            raise ReconcilerError(
                f"{shown!r} of {self._whose} became shorter while it was read",
                "The job is writing it anew. Try again.",
            )
        if left:  # its header has promised more, and the other files are still wanted
            self._left_out += 1
            yield Frame(Channel.ERRORS, f"{torn_line(shown)}\n".encode())
            yield from (bytes(min(left - start, FRAME_BYTES)) for start in range(0, left, FRAME_BYTES))
        yield bytes(-member.size % tarfile.BLOCKSIZE)

    def _check_owner(self, found: os.stat_result) -> None:
        is_foreign = os.geteuid() == 0 and self._owner not in (0, found.st_uid)
        needed = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(found.st_mode) else 0)
        if is_foreign and found.st_mode & needed != needed:
            raise PermissionError(errno.EACCES, "it belongs to another user than the job's")


def _member(name: str, found: os.stat_result, kind: bytes, target: str = "") -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    member.mode, member.mtime = stat.S_IMODE(found.st_mode), found.st_mtime
    return member


def _data(descriptor: int, layout: Layout) -> Iterator[bytes]:
    """It ends early where the file does."""
    for offset, length in layout.extents:
        end = offset + length
        while offset < end:
            if not (data := os.pread(descriptor, min(end - offset, FRAME_BYTES), offset)):
                return
            offset += len(data)
            yield data


@contextmanager
def _opened(name: str, parent: int | None, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(name, _OPEN | flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
