"""Remembers what each file declares, so that a load parses only the files that have changed.

The key is a hash of a file's name and bytes. The value holds only what those settle, and only for a file with
no problem of its own. Whatever depends on another file, and every diagnostic, is worked out at each load.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from reconciler.model.jobs import Job, Request, Terms
from reconciler.repo.cache_file import CacheFile
from reconciler.repo.documents.entries import Entry, FileEntries, JobEntry, check_spec, read_entries
from reconciler.repo.documents.job_conversion import Constraints
from reconciler.repo.reading.source_file import Null, SourceDocument, SourceFile

SMALLEST_REPO = 64 << 10  # bytes; a smaller one is parsed in less time than the cache takes to open


class _CachedEntry(msgspec.Struct, array_like=True, gc=False):
    kind: str
    name: str
    span: tuple[int, int]  # the document's start and end
    # A JobEntry's fields. Its terms and constraints are encoded apart, as many jobs have the same.
    job: tuple[Job, bytes, dict[str, list[str]] | None, int] | None
    spec: Any  # of the other kinds, as typed: they are few, and are checked again


# Null is the only value that msgpack has no type for.
_encode = msgspec.msgpack.Encoder(enc_hook=lambda null: msgspec.msgpack.Ext(1, null.encode())).encode
_decode = msgspec.msgpack.Decoder(list[_CachedEntry], ext_hook=lambda _, data: Null(data, "utf-8")).decode
_decode_terms = msgspec.msgpack.Decoder(tuple[Terms, Constraints]).decode
_NO_TERMS = Terms(Request())


def read_all(folder: str, contents: Mapping[str, bytes]) -> list[FileEntries]:
    if sum(map(len, contents.values())) >= SMALLEST_REPO and (cache := CacheFile.of(folder)):
        return list(_read_through(cache, contents))
    return [read_entries(*file) for file in contents.items()]


def _read_through(cache: CacheFile, contents: Mapping[str, bytes]) -> Iterator[FileEntries]:
    known, used, terms_of = cache.read(), {}, functools.cache(_decode_terms)
    for name, content in contents.items():
        key = hashlib.sha256(b"%s\0%s" % (name.encode(), content)).digest()
        if key in known:
            used[key] = known[key]
            yield _restored(SourceFile(name, content), known[key], terms_of)
        else:
            file = read_entries(name, content)
            if not file.problems and not file.unread:
                used[key] = _encode([_cached(entry) for entry in file.entries])
            yield file
    if not used.keys() <= known.keys():
        cache.write(used | _recent_unused(known, used))


def _recent_unused(known: Mapping[bytes, bytes], used: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """What to keep of the files that this load didn't use: the next may be of another branch, or of the base."""
    budget, spare = sum(map(len, used.values())) // 2, {}
    for key, value in known.items():
        if key not in used and (budget := budget - len(value)) >= 0:
            spare[key] = value
    return spare


def _cached(entry: Entry[Any]) -> _CachedEntry:
    document: Any = entry.document
    span = document.start, document.end
    if isinstance(entry, JobEntry):
        terms = _encode((entry.spec.terms, entry.constraints))
        job = replace(entry.spec, terms=_NO_TERMS), terms, entry.matrix, entry.run
        return _CachedEntry(entry.kind, entry.name, span, job, None)
    return _CachedEntry(entry.kind, entry.name, span, None, document.data.get("spec", {}))


def _restored(
    file: SourceFile, cached: bytes, terms_of: Callable[[bytes], tuple[Terms, Constraints]]
) -> FileEntries:
    result, no_fields = FileEntries(file.name, [], [], []), frozenset[str]()
    for each in _decode(cached):
        document = SourceDocument(file, *each.span, None)
        if each.job:
            job, encoded, matrix, run = each.job
            terms, constraints = terms_of(encoded)
            job = replace(job, terms=terms)
            result.entries.append(
                JobEntry("Job", job.name, job, document, no_fields, constraints, matrix, run)
            )
        else:
            result.entries.append(check_spec(each.kind, each.name, each.spec, document, result.problems))
    return result
