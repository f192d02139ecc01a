"""Reads the folder that `run` sends. The limits are checked on names and sizes, before any file is opened."""

import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reconciler.model.errors import ReconcilerError
from reconciler.repo.reading.ignore_rules import SlowLine
from reconciler.repo.uploading.ignoring import rules_from_above, with_slash
from reconciler.wire import uploads
from reconciler.wire.uploads import PART_SIZE, File, Manifest, UploadLimits, content_hash

_STATE_MARK = "reconciler.lock"  # a state folder has secrets and the jobs' own folders


class FileChanged(ReconcilerError):
    """The folder is no longer as it was scanned. Another scan may succeed."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path!r} keeps changing while the folder is sent", uploads.IGNORE_HINT)


class ScannedFolder:
    """A folder's manifest, and its parts on demand."""

    def __init__(self, folder: Path, limits: UploadLimits) -> None:
        with _explained(str(folder)):
            self._root = folder.resolve()
            _check_choice(self._root)
        entries = _walk(self._root, limits.entries)
        sizes = {path: each.st_size if stat.S_ISREG(each.st_mode) else 0 for path, each in entries.items()}
        uploads.check_limits(sizes, limits)
        self._places: dict[str, tuple[str, int, int]] = {}  # by hash: a path, an offset and a size
        files, links, folders = {}, {}, []
        for path, status in sorted(entries.items()):
            if stat.S_ISDIR(status.st_mode):
                folders.append(path)
            elif stat.S_ISREG(status.st_mode):
                files[path] = self._hash(path)
            else:
                with _explained(path):
                    links[path] = os.readlink(self._root / path)  # noqa: PTH115 (a Path would normalize it)
        self.manifest = Manifest(uploads.FORMAT.version, files, links, tuple(folders))
        uploads.check_manifest(self.manifest, limits)

    def part(self, wanted: str) -> bytes:
        path, offset, size = self._places[wanted]
        with self._opened(path) as (descriptor, _):
            content = os.pread(descriptor, size, offset)
        if content_hash(content) != wanted:
            raise FileChanged(path)
        return content

    def _hash(self, path: str) -> File:
        """A file that only grows meanwhile, as a log does, goes as far as it had got."""
        parts = []
        with self._opened(path) as (descriptor, before):
            for offset in range(0, before.st_size, PART_SIZE):
                size = min(PART_SIZE, before.st_size - offset)
                if len(content := os.pread(descriptor, size, offset)) < size:
                    raise FileChanged(path)
                parts.append(content_hash(content))
                self._places[parts[-1]] = path, offset, size
            after = os.fstat(descriptor)
        if after.st_mtime_ns != before.st_mtime_ns and after.st_size <= before.st_size:
            raise FileChanged(path)
        return File(before.st_size, tuple(parts), bool(before.st_mode & stat.S_IXUSR))

    @contextmanager
    def _opened(self, path: str) -> Iterator[tuple[int, os.stat_result]]:
        with _explained(path):
            descriptor = os.open(f"{self._root}/{path}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                    raise FileChanged(path)
                yield descriptor, status
            finally:
                os.close(descriptor)


def _check_choice(folder: Path) -> None:
    if not folder.is_dir():
        raise ReconcilerError(f"{folder} is not a folder", "Run this in the folder that has the job's code.")
    with suppress(RuntimeError):  # there is no home folder
        if Path.home().resolve().is_relative_to(folder):
            raise ReconcilerError(
                f"sending {folder} would send your whole home folder, with its keys and tokens",
                "Run this in the folder that has the job's code, or in an empty one.",
            )


def _walk(root: Path, most: int) -> dict[str, os.stat_result]:
    """The files, links and folders to send, or a few more than `most`. Sockets, pipes and devices are left out."""
    top, found = with_slash(root), dict[str, os.stat_result]()
    waiting = deque([(top, rules_from_above(root))])
    while waiting:
        folder, rules = waiting.popleft()
        with _explained(folder[len(top) :] or "."), os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
        if _STATE_MARK in entries and folder != top:
            del found[folder[len(top) : -1]]
            continue
        rules = rules.inside(folder, entries)
        for name, entry in entries.items():
            path = entry.path[len(top) :]
            with _explained(path), suppress(FileNotFoundError):
                is_folder = entry.is_dir(follow_symlinks=False)
                if rules.ignores(entry.path + "/" * is_folder, name):
                    continue
                if is_folder or entry.is_symlink() or entry.is_file():
                    uploads.check_path(path)
                    found[path] = entry.stat(follow_symlinks=False)
                if is_folder:
                    waiting.append((f"{entry.path}/", rules))
            if len(found) > most:
                return found
    return found


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise FileChanged(path) from None
    except OSError as error:
        hint = "Make it readable, or list it in .reconcilerignore to leave it out."
        raise ReconcilerError(f"can't read {path!r}: {error.strerror}", hint) from None
    except SlowLine as slow:
        message = f"line {slow.line} of an ignore file takes too long to match {path!r}"
        raise ReconcilerError(message, "Use fewer wildcards in it.") from None
