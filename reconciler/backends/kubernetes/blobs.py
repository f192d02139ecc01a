"""Values of any size, compressed and cut into ConfigMaps that never change."""

import secrets
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from reconciler.backends.kubernetes.api import Api, ApiError
from reconciler.backends.kubernetes.names import BLOB_LABEL, HEAD
from reconciler.backends.kubernetes.objects import ConfigMap, Object
from reconciler.model.errors import ReconcilerError

T = TypeVar("T")
Blob = tuple[str, ...]
"""The names of its ConfigMaps, in order."""

SHARD_BYTES = 700_000


class Missing(ReconcilerError):
    pass


def damaged(api: Api, cause: str, kind: type[ReconcilerError] = ReconcilerError) -> ReconcilerError:
    return kind(
        f"the state in the namespace {api.namespace} is damaged: {cause}",
        f"Restore the ConfigMaps named {HEAD}* from a backup. Jobs keep running.",
    )


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 3)


def unpack(api: Api, data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(zlib.decompress(data), type=kind)
    except (zlib.error, msgspec.DecodeError) as error:
        raise damaged(api, str(error)) from error


class Blobs:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._known: dict[Blob, Any] = {}

    def write(self, value: object) -> Blob:
        data, stem, names = pack(value), f"{HEAD}-{secrets.token_hex(8)}", []
        for start in range(0, len(data), SHARD_BYTES):
            names.append(f"{stem}-{start // SHARD_BYTES}")
            body = {
                "metadata": {"name": names[-1], "labels": {BLOB_LABEL: "true"}},
                "immutable": True,
                "binaryData": {"data": data[start : start + SHARD_BYTES]},
            }
            try:
                self._api.send("POST", self._api.path("configmaps"), body)
            except ApiError as error:
                if error.code != 409:  # our own request, repeated
                    raise
        self._known[tuple(names)] = value
        return tuple(names)

    def read(self, blob: Blob, kind: type[T]) -> T:
        value: T | None = self._known.get(blob)
        if value is None:
            value = self._known[blob] = unpack(self._api, b"".join(map(self._shard, blob)), kind)
        return value

    def _shard(self, name: str) -> bytes:
        found = self._api.get(self._api.path("configmaps", name), ConfigMap)
        if found is None:
            raise damaged(self._api, f"the ConfigMap {name} is gone", Missing)
        return found.binary_data.get("data", b"")

    def remember_only(self, blobs: Collection[Blob]) -> None:
        self._known = {blob: value for blob, value in list(self._known.items()) if blob in blobs}

    def all_names(self) -> set[str]:
        found, _ = self._api.list(self._api.path("configmaps"), Object, {"labelSelector": BLOB_LABEL})
        return {each.name for each in found}

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(ReconcilerError):  # the next writer sweeps up
                self._api.delete(self._api.path("configmaps", name))
