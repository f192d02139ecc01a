"""Where uploads are kept on Kubernetes: in immutable ConfigMaps, so they survive a failover and Pods can mount them.

A ConfigMap for each file would be thousands of requests. So the contents that arrive together go into one *pack*, each
gzipped, with its hash as the key. A pack's annotation lists its hashes, so one list of metadata tells what a project
has. A pack is marked and deleted as a whole: it stays while any of its contents is in use.

All of it is in etcd, which also holds the rest of the cluster, and stops taking writes at 2 GiB by default. Hence the
low limits.
"""

import gzip
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import msgspec

from reconciler.backends.kubernetes.api import KubeApi, ignoring
from reconciler.backends.kubernetes.names import PREFIX, UPLOAD_LABEL, job_label
from reconciler.backends.kubernetes.objects import ApiObject, ConfigMap
from reconciler.backends.uploads import UploadStore
from reconciler.model.errors import ReconcilerError
from reconciler.model.quantities import rounded_size
from reconciler.model.value import Value, digest
from reconciler.wire.uploads import UploadLimits
from reconciler.wire.versions import JsonFormat

LIMITS = UploadLimits(size=32 << 20, entries=10_000)
MOST_OF_A_PROJECT = 128 << 20  # bytes, after compression
MOST_OF_ALL = 256 << 20

FORMAT = JsonFormat()
"""Of a pack and its annotation."""

_PACK_BYTES = 850_000
_PACK_ENTRIES = 1000  # so that the annotation fits
_INDEX = f"{PREFIX}contents"
_MARK = f"{PREFIX}unused-since"


class _Index(Value, frozen=True):
    version: int
    project: str
    stored: int  # bytes
    sizes: dict[str, int] = {}  # by hash, before compression
    made_from: str = ""  # for a pack that isn't part of an upload, the content that it lives as long as


class _Pack(NamedTuple):
    name: str
    version: str
    contents: _Index
    marked_at: float | None


def upload_store(api: KubeApi) -> UploadStore:
    return UploadStore(PackedContents(api), LIMITS)


def compressed(content: bytes) -> bytes:
    return gzip.compress(content, 6, mtime=0)


class PackedContents:
    """The `ContentStore` of a namespace. It keeps nothing in memory, so any process may use it."""

    def __init__(self, api: KubeApi) -> None:
        self._api = api

    def claim(self, project: str, hashes: Collection[str]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for pack in self._holding(project, hashes):
            if pack.marked_at is None or self._set_mark(pack.name, None):
                sizes |= pack.contents.sizes
        return {each: sizes[each] for each in hashes if each in sizes}

    def read(self, project: str, hashes: Collection[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for name in self.packs_with(project, hashes):
            if pack := self._api.get(self._api.path("configmaps", name), ConfigMap):
                found |= pack.binary_data
        return {each: gzip.decompress(found[each]) for each in hashes if each in found}

    def packs_with(self, project: str, hashes: Collection[str]) -> list[str]:
        """The names of ConfigMaps that together have those of them that are there."""
        return [pack.name for pack in self._holding(project, hashes)]

    def write(self, project: str, contents: Mapping[str, bytes]) -> None:
        present = self.claim(project, contents)
        new = {each: compressed(content) for each, content in contents.items() if each not in present}
        if any(len(data) > _PACK_BYTES for data in new.values()):  # only a manifest can be
            hint = "List what the job doesn't need in .reconcilerignore."
            raise ReconcilerError("the folder has too many long paths for a ConfigMap", hint)
        self._check_room(project, sum(map(len, new.values())))
        for pack in _in_packs(new):
            sizes = {each: len(contents[each]) for each in pack}
            self._create(_Index(FORMAT.version, project, sum(map(len, pack.values())), sizes), pack)

    def write_derived(self, project: str, made_from: str, key: str, content: bytes) -> str:
        """Stores a file that is kept for as long as the content `made_from` is. Returns its ConfigMap's name."""
        data = compressed(content)
        return self._create(_Index(FORMAT.version, project, len(data), made_from=made_from), {key: data})

    def sweep(self, keep: Collection[tuple[str, str]], now: float, marked_before: float) -> None:
        for pack in self._packs(UPLOAD_LABEL):
            index = pack.contents
            if any((index.project, each) in keep for each in (*index.sizes, index.made_from)):
                if pack.marked_at is not None:
                    self._set_mark(pack.name, None)
            elif pack.marked_at is None:
                self._set_mark(pack.name, now)
            elif pack.marked_at < marked_before:
                with ignoring(404, 409):  # it has just been claimed
                    unchanged = {"preconditions": {"resourceVersion": pack.version}}
                    self._api.send("DELETE", self._api.path("configmaps", pack.name), unchanged)

    def _packs(self, selector: str) -> list[_Pack]:
        return list(filter(None, map(_pack_of, self._api.metadata_of("configmaps", selector))))

    def _holding(self, project: str, hashes: Collection[str]) -> Iterator[_Pack]:
        """Two people who send one file at once store it twice. Only one of those packs is given."""
        left = set(hashes)
        for pack in self._packs(f"{UPLOAD_LABEL}={job_label(project)}"):
            if pack.contents.project == project and not left.isdisjoint(pack.contents.sizes):
                left.difference_update(pack.contents.sizes)
                yield pack

    def _create(self, index: _Index, data: Mapping[str, bytes]) -> str:
        name = f"reconciler-upload-{digest((index, sorted(data)))}"
        metadata = {
            "name": name,
            "labels": {UPLOAD_LABEL: job_label(index.project)},
            "annotations": {_INDEX: msgspec.json.encode(index).decode()},
        }
        with ignoring(409):
            body = {"metadata": metadata, "immutable": True, "binaryData": data}
            self._api.send("POST", self._api.path("configmaps"), body)
        return name

    def _set_mark(self, name: str, at: float | None) -> bool:
        """False where the pack is gone."""
        with ignoring(404):
            metadata = {"annotations": {_MARK: None if at is None else str(int(at))}}
            self._api.send("PATCH", self._api.path("configmaps", name), {"metadata": metadata})
            return True
        return False

    def _check_room(self, project: str, size: int) -> None:
        stored = [pack.contents for pack in self._packs(UPLOAD_LABEL)] if size else []
        own = [each for each in stored if each.project == project]
        for whose, packs, most in ((project, own, MOST_OF_A_PROJECT), ("all projects", stored, MOST_OF_ALL)):
            if size + sum(each.stored for each in packs) > most:
                raise ReconcilerError(
                    f"can't store the folder: on Kubernetes, the uploads of {whose} may take {rounded_size(most)}",
                    "List large files in .reconcilerignore. An upload is deleted a day after its last job has expired.",
                )


def _pack_of(item: ApiObject) -> _Pack | None:
    """None where somebody has garbled it."""
    notes = item.metadata.annotations
    try:
        index = FORMAT.decode(notes.get(_INDEX, ""), _Index, f"the ConfigMap {item.name}")
    except msgspec.DecodeError:
        return None
    marked_at = float(mark) if (mark := notes.get(_MARK, "")).isdecimal() else None
    return _Pack(item.name, item.metadata.resource_version, index, marked_at)


def _in_packs(contents: Mapping[str, bytes]) -> Iterator[dict[str, bytes]]:
    """In their order, so that a manifest is stored last."""
    pack: dict[str, bytes] = {}
    size = 0
    for each, data in contents.items():
        if size + len(data) > _PACK_BYTES or len(pack) == _PACK_ENTRIES:
            yield pack
            pack, size = {}, 0
        pack[each] = data
        size += len(data)
    if pack:
        yield pack
