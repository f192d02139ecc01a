"""Blobs: values of any size, compressed and cut into shards, each a ConfigMap that never changes."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from reconciler.backends.kubernetes.api import KubeApi, ignoring
from reconciler.backends.kubernetes.head import FORMAT, Blob, Part, damaged, pack, unpack
from reconciler.backends.kubernetes.names import BLOB_LABEL, HEAD, PART_LABEL, UPLOAD_LABEL
from reconciler.backends.kubernetes.objects import ApiObject, ConfigMap
from reconciler.model.desired import AppliedRevision
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import natural_key

T = TypeVar("T")
SHARD_BYTES = 700_000


class MissingBlob(ReconcilerError):
    """The head that named it has probably been replaced since."""


class Blobs:
    """Writes, reads and deletes blobs, and caches their values until `remember_only` drops them."""

    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._known: dict[Blob, Any] = {}

    def write(self, value: object) -> Blob:
        labels = {BLOB_LABEL: "true"} | ({PART_LABEL: "accepted"} if type(value) is AppliedRevision else {})
        data, stem, names = pack(value), f"{HEAD}-{secrets.token_hex(8)}", []
        for start in range(0, len(data), SHARD_BYTES):
            names.append(f"{stem}-{start // SHARD_BYTES}")
            body = {
                "metadata": {"name": names[-1], "labels": labels},
                "immutable": True,
                "data": {"version": str(FORMAT.version)},
                "binaryData": {"data": data[start : start + SHARD_BYTES]},
            }
            with ignoring(409):  # our own request, repeated
                self._api.send("POST", self._api.path("configmaps"), body)
        self._known[tuple(names)] = value
        return tuple(names)

    def read(self, blob: Blob, part: Part, kind: type[T]) -> T:
        value: T | None = self._known.get(blob)
        if value is None:
            shards = [self._shard(name) for name in blob]
            data = b"".join(each.binary_data.get("data", b"") for each in shards)
            version = shards[0].data.get("version", "1")  # version 1 marked only the head
            value = self._known[blob] = unpack(self._api, data, version, part, kind)
        return value

    def _shard(self, name: str) -> ConfigMap:
        found = self._api.get(self._api.path("configmaps", name), ConfigMap)
        if found is None:
            raise damaged(self._api, f"the ConfigMap {name} is gone", MissingBlob)
        return found

    def remember_only(self, blobs: Collection[Blob]) -> None:
        self._known = {blob: value for blob, value in list(self._known.items()) if blob in blobs}

    def config_maps(self) -> list[ApiObject]:
        """The metadata of all but those of uploads, which is large."""
        return self._api.metadata_of("configmaps", f"!{UPLOAD_LABEL}")

    def all_names(self) -> set[str]:
        return {each.name for each in self.config_maps() if BLOB_LABEL in each.metadata.labels}

    def if_readable(self, blob: Blob) -> Blob:
        """Else an empty one. It asks for each shard, as a reader may not have the right to list them."""
        shards = (self._api.get(self._api.path("configmaps", name), ConfigMap) for name in blob)
        return blob if blob in self._known or all(shards) else ()

    def written_again(self, blob: Blob) -> Blob:
        """For one that somebody has deleted. Empty if its value isn't cached."""
        return self.write(self._known[blob]) if blob in self._known else ()

    def last_accepted(self) -> Blob:
        """The applied revision that a deleted head has left behind, if there is one."""
        shards, revisions = defaultdict(list), []
        with ignoring(403):
            for each in self.config_maps():
                if each.metadata.labels.get(PART_LABEL) == "accepted":
                    shards[each.name.rpartition("-")[0]].append(each.name)
        for found in shards.values():
            with suppress(ReconcilerError):
                blob = tuple(sorted(found, key=natural_key))
                revisions.append((self.read(blob, "accepted", AppliedRevision).at, blob))
        return max(revisions)[1] if revisions else ()

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(ReconcilerError):  # the next writer deletes what is left
                self._api.delete(self._api.path("configmaps", name))
