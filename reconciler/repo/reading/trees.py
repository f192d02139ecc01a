"""A folder, a commit and pending edits behind one interface, so that the same rules pick files from each.

Paths are relative, with forward slashes; the top is "". What can't be read raises OSError.
"""

import errno
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Literal

from reconciler.repo import limits
from reconciler.repo.git import Blob, Repository

EntryType = Literal["file", "folder", "link", "submodule", "special"]

_GIT_MODES: dict[str, EntryType] = {"120000": "link", "160000": "submodule"}


class FileTooLarge(OSError):
    """A file beyond the size limit."""


class FolderTree:
    """A folder on disk."""

    def __init__(self, top: Path) -> None:
        self._top = top

    def entries(self, folder: str) -> dict[str, EntryType]:
        with os.scandir(self._top / folder) as listing:
            return {entry.name: _type_of(entry) for entry in listing}

    def prefetch(self, paths: Iterable[str]) -> None:
        pass

    def read(self, path: str) -> bytes:
        with io.FileIO(f"{self._top}/{path}") as file:
            if os.fstat(file.fileno()).st_size > limits.FILE_BYTES:
                raise FileTooLarge
            return file.readall()

    def link_target(self, path: str) -> str:
        return str((self._top / path).readlink())


def _type_of(entry: os.DirEntry[str]) -> EntryType:
    if entry.is_symlink():
        return "link"
    if entry.is_dir():
        return "folder"
    return "file" if entry.is_file() else "special"


class CommitTree:
    """A folder as of a commit, read from git with no checkout."""

    # The files of the last commit that this process read, by blob id. A server's next one has nearly the same.
    _last_read: ClassVar[Mapping[str, bytes]] = {}

    def __init__(self, repository: Repository, blobs: Mapping[str, Blob]) -> None:
        self._repository = repository
        self._blobs = blobs
        self._contents: dict[str, bytes] = {}
        self._too_large: set[str] = set()
        self._folders: dict[str, dict[str, EntryType]] = {"": {}}
        for path, blob in blobs.items():
            for folder, name, entry_type in _steps(path, _GIT_MODES.get(blob.mode, "file")):
                if folder in self._folders:
                    self._folders[folder][name] = entry_type
                    break
                self._folders[folder] = {name: entry_type}

    def entries(self, folder: str) -> dict[str, EntryType]:
        return self._folders[folder]

    def prefetch(self, paths: Iterable[str]) -> None:
        """Announces the files that will be read, so that git can fetch them in one request."""
        wanted, known = {self._blobs[path].id for path in paths}, CommitTree._last_read
        self._contents |= {each: known[each] for each in wanted if each in known}
        self._fetch(wanted - self._contents.keys())
        CommitTree._last_read = self._contents

    def read(self, path: str) -> bytes:
        blob_id = self._blobs[path].id
        if blob_id not in self._contents:
            self._fetch({blob_id})
        if blob_id not in self._contents:
            raise FileTooLarge if blob_id in self._too_large else OSError(0, f"git has no object {blob_id}")
        return self._contents[blob_id]

    def _fetch(self, blob_ids: set[str]) -> None:
        sizes = self._repository.sizes(blob_ids)
        self._too_large |= {each for each, size in sizes.items() if size > limits.FILE_BYTES}
        self._contents |= self._repository.contents(sizes.keys() - self._too_large)

    def link_target(self, path: str) -> str:
        return os.fsdecode(self.read(path))

    def has_content(self, path: str, content: bytes) -> bool:
        """Whether the file has this content, but for the line ends that a checkout may have changed."""
        blob_id = self._blobs[path].id
        algorithm = hashlib.sha1 if len(blob_id) == 40 else hashlib.sha256

        def is_the_blob(form: bytes) -> bool:
            return algorithm(b"blob %d\0%s" % (len(form), form), usedforsecurity=False).hexdigest() == blob_id

        return is_the_blob(content) or is_the_blob(content.replace(b"\r\n", b"\n"))


class OverlaidTree:
    """A tree as it would be after some files are written or (None) deleted."""

    def __init__(self, base: FolderTree | CommitTree, overlay: Mapping[str, bytes | None]) -> None:
        self._base = base
        self._overlay = {Path(path).as_posix(): content for path, content in overlay.items()}
        self._added: dict[str, dict[str, EntryType]] = {}
        for path, content in self._overlay.items():
            if content is not None:
                for folder, name, entry_type in _steps(path, "file"):
                    self._added.setdefault(folder, {})[name] = entry_type

    def entries(self, folder: str) -> dict[str, EntryType]:
        try:
            existing = self._base.entries(folder)
        except (FileNotFoundError, KeyError):
            if folder not in self._added:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
            existing = {}
        kept = {name: each for name, each in existing.items() if join(folder, name) not in self._overlay}
        return self._added.get(folder, {}) | kept

    def prefetch(self, paths: Iterable[str]) -> None:
        self._base.prefetch(path for path in paths if path not in self._overlay)

    def read(self, path: str) -> bytes:
        content = self._overlay.get(path)
        if content is not None and len(content) > limits.FILE_BYTES:
            raise FileTooLarge
        return self._base.read(path) if content is None else content

    def link_target(self, path: str) -> str:
        return self._base.link_target(path)


FileTree = FolderTree | CommitTree | OverlaidTree


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _steps(path: str, last: EntryType) -> Iterator[tuple[str, str, EntryType]]:
    """Each folder on the way to a path, with the entry that it holds."""
    while path:
        path, _, name = path.rpartition("/")
        yield path, name, last
        last = "folder"
