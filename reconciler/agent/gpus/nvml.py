"""Opening and closing NVML, and queries that a GPU or a user may not be able to make."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from reconciler.agent.devices import DeviceError

Api = Any  # the pynvml module, which has no types
Handle = Any


class Nvml:
    """It stays open between uses: without persistence mode, opening it takes seconds."""

    def __init__(self) -> None:
        self._api: Api = None

    @contextmanager
    def use(self, purpose: str) -> Iterator[Api]:
        import pynvml

        try:
            if self._api is None:
                pynvml.nvmlInit()
                self._api = pynvml
            yield pynvml
        except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError) as error:
            self.close()
            raise DeviceError(f"NVML can't {purpose}: {error}") from error

    def close(self) -> None:
        api, self._api = self._api, None
        if api is not None:
            with suppress(api.NVMLError):
                api.nvmlShutdown()


def optional(api: Api, query: Callable[..., Any], *arguments: object) -> Any:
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
