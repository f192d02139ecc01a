"""Format versions and migrations: how a release opens what an earlier one stored, and refuses a later one's.

Every stored format declares a `StoredFormat`: its migrations, oldest first. Its version follows from their
number, so it can't be raised without one. A migration changes raw data in place (parsed JSON, or a SQLite
connection) and uses none of today's types, because those will change again. Reading never writes: a reader
migrates a copy. Storing the result atomically is up to the format's owner.

Messages between processes carry a version too, but have no migrations: see `decode`.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from reconciler.model.errors import ReconcilerError

T = TypeVar("T")
Data = TypeVar("Data")
Json = dict[str, Any]


class StoredFormat(Generic[Data]):
    """A format's migrations. The first turns version 1 into version 2."""

    def __init__(self, *migrations: Callable[[Data], None]) -> None:
        self.migrations = migrations

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def is_outdated(self, found: int, what: str) -> bool:
        """Refuses a version that is newer than this release's. `what` names the data in that message."""
        check_version(found, self.version, what)
        return max(found, 1) < self.version

    def migrate(self, data: Data, found: int) -> None:
        for migration in self.migrations[max(found, 1) - 1 :]:
            migration(data)


class JsonFormat(StoredFormat[Json]):
    """A JSON object that holds its own version."""

    def __init__(self, *migrations: Callable[[Json], None], version_field: str = "version") -> None:
        super().__init__(*migrations)
        self._version_field = version_field
        self._header = msgspec.defstruct("Version", [(version_field, int, 0)])

    def decode(self, data: bytes | str, kind: type[T], what: str) -> T:
        """Raises `msgspec.DecodeError` for damaged data: only the caller knows what that means."""
        found = getattr(msgspec.json.decode(data, type=self._header), self._version_field)
        if self.is_outdated(found, what):
            document = msgspec.json.decode(data)
            self.migrate(document, found)
            data = msgspec.json.encode(document | {self._version_field: self.version})
        return msgspec.json.decode(data, type=kind)

    def migrate(self, data: Json, found: int) -> None:
        try:
            super().migrate(data, found)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise msgspec.DecodeError(f"it is not laid out as version {found} was: {error!r}") from error


def additions_only(data: object) -> None:
    """The migration to a version that only adds events, or fields with defaults.

    Older data needs no change, but the version must rise: an earlier release would drop what it doesn't know.
    """


class _Versioned(msgspec.Struct):
    version: int = 0


def check_version(found: int, known: int, what: str) -> None:
    if found > known:
        raise ReconcilerError(
            f"{what} has format version {found}, and this release knows only up to {known}",
            "Upgrade reconciler.",
        )


def decode(data: bytes, kind: type[T], known: int, what: str) -> T:
    """A message, whose version is checked before anything else in it. Raises `msgspec.DecodeError` if damaged."""
    check_version(msgspec.json.decode(data, type=_Versioned).version, known, what)
    return msgspec.json.decode(data, type=kind)
