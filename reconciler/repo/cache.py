"""Remembers what each file declares, so that a load parses only the files that have changed.

It holds only what a file's own name and bytes settle, and only for a file with no problem of its own.
Whatever depends on another file, and every diagnostic, is worked out at each load.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from reconciler.repo.cache_folder import Shelf
from reconciler.repo.documents.entries import Entry, FileEntries, check_spec, read_entries
from reconciler.repo.documents.job_draft import JobDraft
from reconciler.repo.reading.packing import decode_null, pack
from reconciler.repo.reading.source import Document, SourceFile
from reconciler.repo.reading.yaml_fields import forget_fields

SMALLEST_REPO = 64 << 10  # bytes; a smaller one is parsed in less time than the cache takes to open


class _Stored(msgspec.Struct, array_like=True):
    kind: str
    name: str
    index: int
    start: int
    end: int
    job: JobDraft | None
    spec: Any  # of the other kinds, as typed: they are few, and are checked again


_decode = msgspec.msgpack.Decoder(list[_Stored], ext_hook=decode_null).decode


def read_all(folder: str, contents: Mapping[str, bytes]) -> list[FileEntries]:
    shelf = Shelf.of(folder) if sum(map(len, contents.values())) >= SMALLEST_REPO else None
    try:
        if shelf is None:
            return [read_entries(*file) for file in contents.items()]
        return list(_through(shelf, contents))
    finally:
        forget_fields()


def _through(shelf: Shelf, contents: Mapping[str, bytes]) -> Iterator[FileEntries]:
    known, used = shelf.read(), {}
    for name, content in contents.items():
        key = hashlib.sha256(b"%s\0%s" % (name.encode(), content)).digest()
        if key in known:
            used[key] = known[key]
            yield _restored(SourceFile(name, content), known[key])
        else:
            file = read_entries(name, content)
            if not file.problems and not file.unread:
                used[key] = pack([_stored(entry) for entry in file.entries])
            yield file
    if not used.keys() <= known.keys():
        shelf.write(used | _spare(known, used))


def _spare(known: Mapping[bytes, bytes], used: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """The latest of what this load didn't use: the next may be of another branch, or of the base."""
    room, spare = sum(map(len, used.values())) // 2, {}
    for key, value in known.items():
        if key not in used and (room := room - len(value)) >= 0:
            spare[key] = value
    return spare


def _stored(entry: Entry[Any]) -> _Stored:
    document: Any = entry.document
    job, spec = (entry.spec, None) if entry.kind == "Job" else (None, document.data.get("spec", {}))
    return _Stored(entry.kind, entry.name, document.index, document.start, document.end, job, spec)


def _restored(file: SourceFile, stored: bytes) -> FileEntries:
    result = FileEntries([], [], [])
    for each in _decode(stored):
        document = Document(file, each.index, each.start, each.end, None)
        result.entries.append(
            Entry(each.kind, each.name, each.job, document)
            if each.job
            else check_spec(each.kind, each.name, each.spec, document, result.problems)
        )
    return result
