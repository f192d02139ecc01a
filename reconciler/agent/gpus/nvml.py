"""Opening and closing NVML, and queries that a GPU or a user may not be able to make."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from reconciler.agent.devices import DeviceError

Pynvml = Any  # the pynvml module, which has no types
Handle = Any

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class NoDriver(DeviceError):
    """NVML isn't installed, or has nothing to drive."""


class Nvml:
    """A connection to NVML. It stays open between uses: without persistence mode, opening takes seconds."""

    def __init__(self, before_closing: Callable[[Pynvml], None] = lambda api: None) -> None:
        self._api: Pynvml = None
        self._before_closing = before_closing
        self._lent = threading.Lock()

    @contextmanager
    def use(self, purpose: str) -> Iterator[Pynvml]:
        import pynvml

        try:
            if self._api is None:
                pynvml.nvmlInit()
                self._api = pynvml
            yield pynvml
        except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError) as error:
            self.close()
            absent = isinstance(error, pynvml.NVMLError_LibraryNotFound) or (
                isinstance(error, pynvml.NVMLError_DriverNotLoaded) and not _has_a_card()
            )
            raise (NoDriver if absent else DeviceError)(f"NVML can't {purpose}: {error}") from error

    @contextmanager
    def if_open(self) -> Iterator[Pynvml | None]:
        """For another thread than the one that opens and closes it. It isn't closed meanwhile."""
        with self._lent:
            yield self._api

    def close(self) -> None:
        with self._lent:
            api, self._api = self._api, None
        if api is not None:
            self._before_closing(api)
            with suppress(api.NVMLError):
                api.nvmlShutdown()


def _has_a_card() -> bool:
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def optional(api: Pynvml, query: Callable[..., Any], *arguments: object) -> Any:
    """None where this GPU, driver or user can't answer."""
    try:
        return query(*arguments)
    except (
        api.NVMLError_NotSupported,
        api.NVMLError_NoPermission,
        api.NVMLError_FunctionNotFound,
        api.NVMLLibraryMismatchError,
    ):
        return None
