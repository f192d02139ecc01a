"""Sends a folder, the same way to a server and to a back end: first its manifest, then the parts that are missing.

The last parts travel with the manifest again, so an edit of a few files takes two requests and one write.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from reconciler.model.errors import ReconcilerError
from reconciler.repo.uploading.scan import FileChanged, ScannedFolder
from reconciler.wire.uploads import UploadLimits, UploadReply, UploadRequest, batches, content_hash

_SCANS = 3


def send_folder(folder: Path, send: Callable[[UploadRequest], UploadReply]) -> str:
    """Returns the upload's digest. A folder that changes meanwhile is scanned again."""
    for _ in range(_SCANS - 1):
        with suppress(FileChanged):
            return _send(ScannedFolder(folder, UploadLimits()), send)
    return _send(ScannedFolder(folder, UploadLimits()), send)


def digest_of(folder: Path) -> str:
    """What `send_folder` would return. It sends nothing."""
    return content_hash(ScannedFolder(folder, UploadLimits()).manifest.encoded())


def _send(scanned: ScannedFolder, send: Callable[[UploadRequest], UploadReply]) -> str:
    manifest = scanned.manifest
    reply = send(UploadRequest(manifest))
    missing = set(reply.missing)
    groups = list(batches(each for each in manifest.part_sizes().items() if each[0] in missing))
    for group in groups:
        reply = send(
            UploadRequest(manifest if group is groups[-1] else None, tuple(map(scanned.part, group)))
        )
    if not reply.digest:
        raise ReconcilerError("parts of the folder were lost while it was sent", "Try again.")
    return reply.digest
