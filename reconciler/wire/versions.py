"""Reading JSON that says its format version, which is checked before anything else in it is trusted."""

from typing import TypeVar

import msgspec

from reconciler.model.errors import ReconcilerError

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    version: int = 0


def check_version(found: int, known: int, what: str) -> None:
    if found > known:
        raise ReconcilerError(
            f"{what} has format version {found}, and this release knows only up to {known}",
            "Upgrade reconciler.",
        )


def decode(data: bytes, kind: type[T], known: int, what: str) -> T:
    """Raises `msgspec.DecodeError` for a damaged body: only the caller knows what that means."""
    check_version(msgspec.json.decode(data, type=_Versioned).version, known, what)
    return msgspec.json.decode(data, type=kind)
