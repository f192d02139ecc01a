"""The folders that `run` has sent, kept by content. `wire/uploads.py` has the format and defines the words.

Each project has its own contents, so knowing a hash neither gives another project's file nor tells that it exists.
A manifest is stored like a part, under its own hash, and only with or after its parts.

Collection must not race a submit, which comes a moment after the upload. So `collect` first only marks what no job
names, and deletes what has stayed marked for a day. Asking whether a content is there takes its mark away.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Protocol

import msgspec

from reconciler.model.errors import ReconcilerError
from reconciler.model.quantities import rounded_size
from reconciler.model.records import Records
from reconciler.wire import uploads
from reconciler.wire.uploads import Manifest, UploadLimits, UploadReply, UploadRequest, content_hash

KEPT_UNUSED_FOR = 24 * 3600.0
_PIECE = 256 << 10  # of an archive


class ContentStore(Protocol):
    """All that depends on where uploads are kept: bytes, by project and SHA-256. Any thread may call it."""

    def claim(self, project: str, hashes: Collection[str]) -> dict[str, int]:
        """The sizes of those that are there. It takes their marks away."""

    def read(self, project: str, hashes: Collection[str]) -> dict[str, bytes]:
        """Those that are there, and undamaged."""

    def write(self, project: str, contents: Mapping[str, bytes]) -> None:
        """Durable when it returns, and unmarked. Each content is stored whole or not at all."""

    def sweep(self, keep: Collection[tuple[str, str]], now: float, marked_before: float) -> None:
        """Unmarks `keep`. Of the others, marks those with no mark at `now`, and deletes those with an old one."""


class UploadStore:
    """A back end's uploads. It needs no lease, and any thread may call it."""

    def __init__(self, contents: ContentStore, limits: UploadLimits) -> None:
        self._contents = contents
        self.limits = limits

    def add(self, project: str, sent: UploadRequest) -> UploadReply:
        """Stores the parts, and the manifest too if that leaves none of its parts missing."""
        if any(len(part) > uploads.PART_SIZE for part in sent.parts):
            raise ReconcilerError(f"a part of an upload can have at most {rounded_size(uploads.PART_SIZE)}")
        new, reply = {content_hash(part): part for part in sent.parts}, UploadReply()
        if sent.manifest is not None:
            uploads.check_manifest(sent.manifest, self.limits)
            if len(encoded := sent.manifest.encoded()) > uploads.LARGEST_MANIFEST:
                hint = "List what the job doesn't need in .reconcilerignore."
                raise ReconcilerError("the folder has too many long paths", hint)
            digest, wanted = content_hash(encoded), sent.manifest.part_sizes()
            sizes = self._contents.claim(project, [digest, *wanted])
            sizes |= {part: len(content) for part, content in new.items()}
            if any(sizes.get(part, size) != size for part, size in wanted.items()):
                raise ReconcilerError("the upload's manifest gives a wrong size for a file")
            missing = tuple(part for part in wanted if part not in sizes)
            reply = UploadReply(missing=missing) if missing else UploadReply(digest)
            if not missing and digest not in sizes:
                new[digest] = encoded
        if new:
            self._contents.write(project, new)
        return reply

    def has(self, project: str, digest: str) -> bool:
        """Whether the upload is whole. If so, it stays for `KEPT_UNUSED_FOR` even if no job names it."""
        manifest = self.manifest(project, digest)
        return manifest is not None and self._is_whole(project, digest, manifest)

    def _is_whole(self, project: str, digest: str, manifest: Manifest) -> bool:
        wanted = manifest.part_sizes()
        sizes = self._contents.claim(project, [digest, *wanted])
        return digest in sizes and wanted.items() <= sizes.items()

    def archive(self, project: str, digest: str) -> Iterator[bytes]:
        """A tar, the same bytes each time. An upload that isn't there is refused at the call."""
        manifest = self.manifest(project, digest)
        if manifest is None or not self._is_whole(project, digest, manifest):
            raise _lost()
        return _joined(uploads.tar_pieces(manifest, self._parts(project, manifest)))

    def collect(self, records: Records, now: float) -> None:
        """Deletes what no submitted job has named for `KEPT_UNUSED_FOR`, counted from the call that first saw that."""
        jobs = (each.job for each in records.submissions.values())
        keep = {(job.project, job.launch.upload) for job in jobs if job.launch.upload}
        for project, digest in list(keep):
            if manifest := self.manifest(project, digest):
                keep.update((project, part) for part in manifest.part_sizes())
        self._contents.sweep(keep, now, now - KEPT_UNUSED_FOR)

    def manifest(self, project: str, digest: str) -> Manifest | None:
        """It is checked again, since a part, which can hold anything, has a hash too."""
        if stored := self._contents.read(project, [digest]).get(digest):
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                manifest = uploads.FORMAT.decode(stored, Manifest, "the upload")
                uploads.check_manifest(manifest, self.limits)
                return manifest
        return None

    def _parts(self, project: str, manifest: Manifest) -> Iterator[bytes]:
        listed = (each for file in manifest.files.values() for each in file.part_sizes())
        for batch in uploads.batches(listed):
            found = self._contents.read(project, set(batch))
            for part in batch:
                if part not in found:
                    raise _lost()
                yield found[part]


def _joined(pieces: Iterable[bytes]) -> Iterator[bytes]:
    gathered = bytearray()
    for piece in pieces:
        gathered += piece
        if len(gathered) >= _PIECE:
            yield bytes(gathered)
            gathered.clear()
    if gathered:
        yield bytes(gathered)


def _lost() -> ReconcilerError:
    return ReconcilerError(
        "the job's uploaded folder is missing or damaged", "Run the job again from its folder."
    )
