"""Unpacks the tar of `cp` into a destination that may already hold files, as `cp -r` would.

A job chose the archive's names and links. So only the destination that the user typed is followed if it is a link.
Below it, each folder is opened from its parent, and no link is ever followed, whether it came in the archive or was
there before. Links themselves are copied as they are. Each file gets its name only once it is whole.
"""

import errno
import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from reconciler.agent.unpacking import PieceReader
from reconciler.model.errors import ReconcilerError

_PIECE = 256 << 10
_FOLDER = os.O_RDONLY | os.O_DIRECTORY


def extract(
    pieces: Generator[bytes, None, None],
    source: str,
    destination: str,
    *,
    is_new_folder: bool = False,
    is_torn: Callable[[str], bool] = lambda _: False,
) -> Path:
    """Unpacks the archive of the path `source`, and returns where that now is. A refusal leaves nothing behind.

    With `is_new_folder`, the destination is no name that the user typed, but a folder to make and copy into.
    `is_torn` is asked about each name once its content has been read, and such a file is dropped.
    """
    top = PurePosixPath(source).name
    is_contents = not top or source.rstrip("/").endswith("/.")  # what the folder holds, without the folder
    tree = None
    try:
        with (
            closing(pieces),
            tarfile.open(fileobj=PieceReader(pieces), mode="r|", bufsize=64 << 10) as archive,
        ):
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it would keep them all
                if tree is None and not is_new_folder and _is_a_device(Path(destination)):
                    return _write_to_device(Path(destination), member, archive)
                tree = tree or _Tree(top, *_place(member, top, destination, is_contents, is_new_folder))
                tree.add(member, archive, is_torn)
            for _ in pieces:  # a tar that is cut between two files looks whole: only its source can tell
                pass
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise ReconcilerError(f"what the node sent isn't a whole archive: {error}") from error
    except OSError as error:
        where = tree.writing if tree else destination
        raise ReconcilerError(f"can't write {where}: {error.strerror or error}") from error
    if tree is None:
        raise ReconcilerError(f"{top!r} can't be read, or is neither a file, a folder nor a link")
    return tree.path


def _place(
    first: tarfile.TarInfo, top: str, destination: str, is_contents: bool, is_new_folder: bool
) -> tuple[Path, tuple[str, ...]]:
    """A folder that the user named, and the names below it that lead to the top entry's copy."""
    path, own_name = Path(destination), () if is_contents else (top,)
    if is_contents and not first.isdir():
        raise ReconcilerError(f"{top!r} isn't a folder", "Leave out the `/.` at its end.")
    if is_new_folder:
        path.parent.mkdir(exist_ok=True)
        return path.parent, (path.name, *own_name)
    if path.is_dir():
        return path, own_name
    if destination.endswith(("/", "/.")) and not first.isdir():
        raise NotADirectoryError(errno.ENOTDIR, "there is no such folder")
    if first.isreg() and path.is_file():
        path = path.resolve()
    return path.parent, (path.name,)


class _Tree:
    def __init__(self, top: str, base: Path, names: tuple[str, ...]) -> None:
        self._top = (top,) if top else ()
        self._base = base
        self._names = names
        self.path = self.writing = base.joinpath(*names)

    def add(self, member: tarfile.TarInfo, archive: tarfile.TarFile, is_torn: Callable[[str], bool]) -> None:
        names = self._names_of(member.name)
        self.writing = self._base.joinpath(*names)
        if member.isdir():
            with self._folder(names, member.mode):
                return
        if not names:
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        with self._folder(names[:-1]) as parent, _draft(parent) as draft:
            if member.isreg():
                _write(parent, draft, names[-1], member, archive)
                if is_torn(member.name):
                    return
            elif member.issym():
                os.symlink(member.linkname, draft, dir_fd=parent)
            elif member.islnk():
                *above, first = self._names_of(member.linkname)
                with self._folder(above) as other:
                    os.link(first, draft, src_dir_fd=other, dst_dir_fd=parent, follow_symlinks=False)
            else:
                return
            os.replace(draft, names[-1], src_dir_fd=parent, dst_dir_fd=parent)

    def _names_of(self, name: str) -> tuple[str, ...]:
        parts = PurePosixPath(name).parts
        if name.startswith("/") or ".." in parts or parts[: len(self._top)] != self._top:
            raise ReconcilerError(f"the node sent {name[:200]!r}, which is outside what was asked for")
        return self._names + parts[len(self._top) :]

    @contextmanager
    def _folder(self, names: Sequence[str], mode: int = 0o777) -> Iterator[int]:
        """Open, and made where it is missing. The mode is for the last name."""
        descriptor = os.open(self._base, _FOLDER)
        try:
            for left, name in zip(range(len(names), 0, -1), names, strict=True):
                with suppress(FileExistsError):
                    os.mkdir(name, mode & 0o777 | 0o700 if left == 1 else 0o777, dir_fd=descriptor)
                if not stat.S_ISDIR(os.lstat(name, dir_fd=descriptor).st_mode):
                    raise NotADirectoryError(errno.ENOTDIR, f"{name!r} is a file or a link, not a folder")
                parent, descriptor = descriptor, os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=descriptor)
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)


@contextmanager
def _draft(parent: int) -> Iterator[str]:
    """A name for a file that is gone afterwards, unless it has been renamed."""
    name = f".reconciler-{os.urandom(6).hex()}.partial"
    try:
        yield name
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=parent)


def _write(parent: int, draft: str, name: str, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
    """A file that it will replace keeps its mode."""
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777, dir_fd=parent)
    with os.fdopen(descriptor, "wb") as file:
        with suppress(FileNotFoundError):
            if stat.S_ISREG(mode := os.lstat(name, dir_fd=parent).st_mode):
                os.fchmod(descriptor, mode & 0o777)
        shutil.copyfileobj(_content(member, archive), file, _PIECE)


def _is_a_device(path: Path) -> bool:
    """Such as /dev/stdout, which must not be replaced."""
    return path.exists() and not (path.is_dir() or path.is_file())


def _write_to_device(path: Path, member: tarfile.TarInfo, archive: tarfile.TarFile) -> Path:
    if not member.isreg():
        raise NotADirectoryError(errno.ENOTDIR, "only a file can be written there")
    with path.open("wb") as device:
        shutil.copyfileobj(_content(member, archive), device, _PIECE)
    return path


def _content(member: tarfile.TarInfo, archive: tarfile.TarFile) -> IO[bytes]:
    content = archive.extractfile(member)
    assert content
    return content
