"""The cache on disk: a private file for each repo and each version of the code, replaced whole.

It never makes a command fail. A file that can't be read or trusted counts as empty, and a failed write is dropped.
"""

import hashlib
import os
import sys
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import ClassVar

import msgspec
import pydantic
import yaml

from reconciler.repo.git import work_tree_of

MOST_BYTES = 256 << 20
LONGEST_UNUSED = 30 * 86_400
CODE = ("model", "repo")  # the layers whose code decides what is stored

_SUFFIX = ".parsed"
_PACKAGE = Path(__file__).parents[1]
_IMPORTED_AT = time.time()


class CacheFile:
    """One repo's cache: a map from bytes to bytes, with a checksum."""

    # What this process last failed to write, so that a server with nowhere to write is quick too.
    _unwritten: ClassVar[dict[Path, Mapping[bytes, bytes]]] = {}

    def __init__(self, path: Path) -> None:
        self._path = path

    @classmethod
    def of(cls, repo: str) -> "CacheFile | None":
        """None where the cache is off."""
        chosen = os.environ.get("RECONCILER_CACHE_DIR", "")
        if chosen.lower() == "off" or not (code := _code_version()):
            return None
        folder = Path(chosen or _default_folder())
        # CI often keeps caches in the checkout, where a pull request could bring one that no reviewer can read.
        if Path(os.path.realpath(folder)).is_relative_to(work_tree_of(Path(repo)) or repo):
            return None
        name = hashlib.sha256(f"{code} {repo}".encode(errors="replace")).hexdigest()[:32]
        return cls(folder / f"{name}{_SUFFIX}")

    def read(self) -> Mapping[bytes, bytes]:
        if unwritten := CacheFile._unwritten.get(self._path):
            return unwritten
        with (
            suppress(OSError, msgspec.DecodeError),
            os.fdopen(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file,
        ):
            # Whoever could write it would choose what jobs run.
            status = os.fstat(file.fileno())
            if status.st_uid == os.geteuid() and not status.st_mode & 0o077 and status.st_size <= MOST_BYTES:
                checksum, body = file.read(4), file.read()
                if checksum == self._checksum(body):
                    with suppress(OSError):
                        os.utime(file.fileno())
                    return msgspec.msgpack.decode(body, type=dict[bytes, bytes])
        return {}

    def write(self, values: Mapping[bytes, bytes]) -> None:
        body, folder = msgspec.msgpack.encode(values), self._path.parent
        CacheFile._unwritten = {self._path: values}
        if len(body) > MOST_BYTES // 2:
            return
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _evict(folder, len(body))
            temporary = folder / f"temporary-{os.urandom(8).hex()}{_SUFFIX}"
            try:
                with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.writelines((self._checksum(body), body))
                temporary.replace(self._path)
                CacheFile._unwritten = {}
            finally:
                temporary.unlink(missing_ok=True)

    def _checksum(self, body: bytes) -> bytes:
        return zlib.crc32(body, zlib.crc32(self._path.name.encode())).to_bytes(4)


def _default_folder() -> str:
    given = os.environ.get("XDG_CACHE_HOME", "")
    home = os.path.expanduser("~")  # noqa: PTH111  # Path's raises for a user with no home
    if not given.startswith("/") and not home.startswith("/"):
        return os.devnull
    return f"{given if given.startswith('/') else f'{home}/.cache'}/reconciler"


def _evict(folder: Path, needed: int) -> None:
    """Removes the least recently used, and with them what a killed command left half written."""
    found = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(OSError):  # another command has just removed it
            status = path.lstat()
            found.append((status.st_mtime, status.st_size, path))
    for used_at, size, path in sorted(found, reverse=True):
        needed += size
        if needed > MOST_BYTES or used_at < time.time() - LONGEST_UNUSED:
            with suppress(OSError):
                path.unlink()


@cache
def _code_version() -> str:
    """Empty where the source on disk may not be what is running, as after an upgrade under a server."""
    versions = (sys.version, msgspec.__version__, pydantic.VERSION, yaml.__version__, yaml.__with_libyaml__)
    version = hashlib.sha256(repr(versions).encode())
    sources = sorted(path for layer in CODE for path in (_PACKAGE / layer).rglob("*.py"))
    try:
        for path in sources:
            version.update(path.read_bytes())
            if path.stat().st_ctime > _IMPORTED_AT:
                return ""
    except OSError:
        return ""
    return version.hexdigest() if sources else ""
