"""Folders to upload, and what arrives."""

import io
import tarfile


def write_files(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def files_in(pieces):
    """Of a tar, by path."""
    with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}
