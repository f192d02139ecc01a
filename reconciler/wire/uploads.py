"""The folder that `run` sends: its manifest, its limits, the messages that carry it, and the tar that a node gets.

A file is cut into *parts*, each named by its SHA-256. A *manifest* lists the files with their parts, and the SHA-256
of the manifest is the upload's *digest*. So a part is sent only once, and no message has to hold a whole file.

In a valid manifest, no path leaves the folder, and nothing lies below a link. So unpacking it into an empty folder
writes nothing outside. A link is only text, and may point anywhere, as `data -> /mnt/datasets` does.
"""

import hashlib
import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from reconciler.model.errors import ReconcilerError
from reconciler.model.quantities import rounded_size
from reconciler.model.value import Value
from reconciler.wire.api import PREFIX
from reconciler.wire.tokens import SHA256_PATTERN
from reconciler.wire.versions import JsonFormat

FORMAT = JsonFormat()
"""Of a manifest."""

UPLOAD_PATH = PREFIX + "/uploads/{project}"
ARCHIVE_PATH = PREFIX + "/agent/uploads/{project}/{digest}"

PART_SIZE = 512 << 10
PARTS_AT_ONCE = 2 << 20  # bytes, in one request
LARGEST_MANIFEST = 16 << 20
IGNORE_HINT = "List it in .reconcilerignore to leave it out."

_SHA256 = re.compile(SHA256_PATTERN)
_LONGEST_NAME, _LONGEST_PATH = 255, 2048  # bytes; a node puts its own folder in front, and Linux takes 4096
_NAMED = 5  # of the largest files or folders
_MODIFIED_AT = 946_684_800  # 2000. A file older than 1980 can't go into a zip, and so into no Python wheel.
_TAR_BLOCK = 512


class UploadLimits(NamedTuple):
    """The most that one upload may hold."""

    size: int = 256 << 20
    entries: int = 50_000  # files, links and folders


class File(Value, frozen=True):
    """A regular file. Of its mode, only whether it is executable is kept."""

    size: int = 0
    parts: tuple[str, ...] = ()
    executable: bool = False

    def part_sizes(self) -> Iterator[tuple[str, int]]:
        for number, part in enumerate(self.parts):
            yield part, min(PART_SIZE, self.size - number * PART_SIZE)


class Manifest(Value, frozen=True):
    """A folder's contents, by relative path."""

    version: int
    files: dict[str, File] = {}
    links: dict[str, str] = {}  # what each points to
    folders: tuple[str, ...] = ()  # every one, so also those that are empty

    def encoded(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")

    def part_sizes(self) -> dict[str, int]:
        return {part: size for file in self.files.values() for part, size in file.part_sizes()}


class UploadRequest(Value, frozen=True):
    """The body of `POST /uploads/{project}`. The manifest is stored once none of its parts is missing."""

    manifest: Manifest | None = None
    parts: tuple[bytes, ...] = ()


class UploadReply(Value, frozen=True):
    """It has the digest once the upload is whole and on disk."""

    digest: str = ""
    missing: tuple[str, ...] = ()


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def batches(parts: Iterable[tuple[str, int]]) -> Iterator[list[str]]:
    """From hashes and sizes, groups of hashes that are few enough to send or to hold at once."""
    batch: list[str] = []
    total = 0
    for part, size in parts:
        if total + size > PARTS_AT_ONCE:
            yield batch
            batch, total = [], 0
        batch.append(part)
        total += size
    if batch:
        yield batch


def check_limits(sizes: Mapping[str, int], limits: UploadLimits) -> None:
    """`sizes` has every entry, by path."""
    hint = "List them in .reconcilerignore. A data set belongs on storage that the nodes can reach."
    if (total := sum(sizes.values())) > limits.size:
        largest = heapq.nlargest(_NAMED, filter(sizes.get, sizes), key=sizes.__getitem__)
        named = ", ".join(f"{path!r} ({rounded_size(sizes[path])})" for path in largest)
        for top, size in _by_top_folder(sizes.items())[:1]:
            named += f"; {top!r} holds {rounded_size(size)}" if size > total / 2 else ""
        at_least = "at least " if len(sizes) > limits.entries else ""  # the scan has stopped early
        raise ReconcilerError(
            f"the folder holds {at_least}{rounded_size(total)}, and the limit is {rounded_size(limits.size)}."
            f" The largest files are {named}",
            hint,
        )
    if len(sizes) > limits.entries:
        counts = _by_top_folder((path, 1) for path in sizes)
        named = ", ".join(f"{top!r} ({count:,})" for top, count in counts)
        raise ReconcilerError(
            f"the folder holds more than the limit of {limits.entries:,} files"
            + (f". Of those counted, most are in {named}" if named else ""),
            hint,
        )


def _by_top_folder(amounts: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    totals: Counter[str] = Counter()
    for path, amount in amounts:
        if "/" in path:
            totals[path[: path.index("/") + 1]] += amount
    return totals.most_common(_NAMED)


def check_manifest(manifest: Manifest, limits: UploadLimits) -> None:
    """Refuses one that is over the limits, or can't be unpacked safely."""
    FORMAT.is_outdated(manifest.version, "the upload")
    sizes = {path: max(file.size, 0) for path, file in manifest.files.items()}
    check_limits(dict.fromkeys((*manifest.links, *manifest.folders), 0) | sizes, limits)
    folders, seen = {"", *manifest.folders}, set()
    for path in (*manifest.folders, *manifest.links, *manifest.files):
        check_path(path)
        if path in seen or path.rpartition("/")[0] not in folders:
            raise _invalid(path, "is listed twice, or is in none of the listed folders")
        seen.add(path)
    for path, target in manifest.links.items():
        if "\0" in target or not 0 < _length(target, path) <= _LONGEST_PATH:
            raise _invalid(path, "is a link whose target is empty or too long")
    for path, file in manifest.files.items():
        is_covered = file.size >= 0 and len(file.parts) == -(-file.size // PART_SIZE)
        if not (is_covered and all(map(_SHA256.fullmatch, file.parts))):
            raise _invalid(path, "doesn't list a hash for each of its parts")
    part_sizes = manifest.part_sizes()
    for path, file in manifest.files.items():
        if any(part_sizes[part] != size for part, size in file.part_sizes()):
            raise _invalid(path, "has a part that is listed with two sizes")


def check_path(path: str) -> None:
    names = path.split("/")
    if "\0" in path or not {"", ".", ".."}.isdisjoint(names):
        raise _invalid(path, "isn't a plain path inside the folder")
    length = _length(path, path)
    if length > _LONGEST_NAME and (
        length > _LONGEST_PATH or any(len(name.encode()) > _LONGEST_NAME for name in names)
    ):
        raise _invalid(path, "is too long a path")


def _length(text: str, path: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise _invalid(path, "has a name that isn't UTF-8") from None


def _invalid(path: str, problem: str) -> ReconcilerError:
    return ReconcilerError(f"can't send the folder: {path[:300]!r} {problem}", IGNORE_HINT)


def tar_pieces(manifest: Manifest, parts: Iterator[bytes]) -> Iterator[bytes]:
    """A tar of the folder, the same bytes each time. `parts` has the files' parts, in the manifest's order.

    `TarFile` can only write to a file, so its headers are joined here.
    """
    import tarfile

    def header(path: str, kind: bytes, mode: int, size: int = 0, target: str = "") -> bytes:
        member = tarfile.TarInfo(path)
        member.type, member.mode, member.size, member.linkname = kind, mode, size, target
        member.mtime = _MODIFIED_AT
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8")

    for path in sorted(manifest.folders):
        yield header(path, tarfile.DIRTYPE, 0o755)
    for path, file in manifest.files.items():
        yield header(path, tarfile.REGTYPE, 0o755 if file.executable else 0o644, file.size)
        for _ in file.parts:
            yield next(parts)
        yield bytes(-file.size % _TAR_BLOCK)
    for path, target in manifest.links.items():
        yield header(path, tarfile.SYMTYPE, 0o777, target=target)
    yield bytes(2 * _TAR_BLOCK)
