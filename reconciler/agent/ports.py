"""Free ports for replicas. A job may load data for an hour before it listens, so a port is also reserved."""

import random
import socket
from collections.abc import Iterable

_RANGE = range(10_000, 32_768)  # below the ports that the kernel hands to outgoing connections
_TRIES = 50


class Ports:
    def __init__(self) -> None:
        self._reserved: set[int] = set()
        self._random = random.SystemRandom()

    def pick(self) -> int:
        for port in self._random.sample(_RANGE, _TRIES):
            if port not in self._reserved and _is_free(port):
                self._reserved.add(port)
                return port
        raise OSError(f"found no free port from {_RANGE[0]} to {_RANGE[-1]}")

    def reserve(self, ports: Iterable[int]) -> None:
        self._reserved.update(ports)

    def release(self, ports: Iterable[int]) -> None:
        self._reserved.difference_update(ports)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
