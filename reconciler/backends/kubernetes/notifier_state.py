"""A value such as the notifier's state in a ConfigMap, where the next leader finds it."""

import zlib
from contextlib import suppress

from reconciler.backends.kubernetes.api import KubeApi, ignoring
from reconciler.backends.kubernetes.names import NOTIFIER
from reconciler.backends.kubernetes.objects import ConfigMap

_KEY = "state"


class ConfigMapSlot:
    """A `StateSlot`."""

    def __init__(self, api: KubeApi, name: str = NOTIFIER) -> None:
        self._api, self._name = api, name
        self._path = api.path("configmaps", name)

    def read(self) -> bytes:
        if found := self._api.get(self._path, ConfigMap):
            with suppress(KeyError, zlib.error):
                return zlib.decompress(found.binary_data[_KEY])
        return b""

    def write(self, value: bytes) -> None:
        body = {"metadata": {"name": self._name}, "binaryData": {_KEY: zlib.compress(value)}}
        with ignoring(404):
            self._api.send("PATCH", self._path, body)
            return
        self._api.send("POST", self._api.path("configmaps"), body)
