"""A local copy of one kind of Kubernetes object: listed once, then kept current by a watch."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from reconciler.backends.kubernetes.api import ApiError, KubeApi, Query
from reconciler.backends.kubernetes.objects import ApiObject
from reconciler.model.errors import ReconcilerError

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

T = TypeVar("T", bound=ApiObject)

_WATCH_SECONDS = 240
_TOLERATED_FAILURES = 2


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


def _version(item: ApiObject) -> int:
    return int(item.metadata.resource_version)


class Informer(Generic[T]):
    def __init__(
        self, api: KubeApi, path: str, kind: type[T], query: Query, on_news: Callable[[T | None], None]
    ) -> None:
        self._api = api
        self._path = path
        self._kind = kind
        self._query = query
        self._on_news = on_news
        self._lock = threading.Lock()
        self._items: dict[tuple[str, str], T] = {}
        self._position = 0  # everything up to this version has been seen
        self._closed = threading.Event()
        self._response: BaseHTTPResponse | None = None
        self._failure: ReconcilerError | None = None

    def items(self) -> list[T]:
        """Raises if the watch keeps failing, rather than return a stale copy."""
        if failure := self._failure:
            raise ReconcilerError(failure.message, failure.hint)
        with self._lock:
            return list(self._items.values())

    def load(self) -> None:
        items, version = self._api.list(self._path, self._kind, self._query)
        with self._lock:
            self._position = int(version)
            newer = [each for each in self._items.values() if _version(each) > self._position]
            self._items = {(each.metadata.namespace, each.name): each for each in items + newer}

    def put(self, item: T) -> T:
        """Stores the answer to one of our requests, which the watch may not have delivered yet."""
        with self._lock:
            if _version(item) > self._position:
                self._store(item)
        return item

    def _store(self, item: T) -> bool:
        """Whether anything that we read has changed."""
        key = (item.metadata.namespace, item.name)
        old = self._items.get(key)
        if old and _version(old) >= _version(item):
            return False
        self._items[key] = item
        return not old or item != replace(
            old, metadata=replace(old.metadata, resource_version=item.metadata.resource_version)
        )

    def watch(self) -> None:
        """From the last `load` on, until `close`."""
        threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if response := self._response:
            with suppress(OSError, ValueError, RuntimeError):  # it has just ended by itself
                response.shutdown()

    def _follow(self) -> None:
        failures, expired = 0, False
        while not self._closed.is_set():
            try:
                if expired:
                    self.load()
                    expired, self._failure = False, None
                    self._on_news(None)
                expired = self._watch_once()
                failures = 0
                self._closed.wait(0.05)
            except ReconcilerError as error:
                failures += 1
                expired |= isinstance(error, ApiError) and error.code == 410
                if failures > _TOLERATED_FAILURES:
                    # After a longer gap the server may be another, restored to an earlier version.
                    expired, self._failure = True, error
                    self._on_news(None)
                self._closed.wait(min(0.2 * failures, 5))

    def _watch_once(self) -> bool:
        """Returns whether the watch has expired, so that a new list is needed."""
        query = {
            **self._query,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._position,
            "timeoutSeconds": _WATCH_SECONDS,
        }
        self._response = response = self._api.open("GET", self._path, None, query, _WATCH_SECONDS + 30, True)
        with self._api.explained(), response:
            if self._closed.is_set():
                return False
            for line in response:
                event = msgspec.json.decode(line, type=_WatchEvent)
                if event.type == "ERROR":
                    return True
                self._apply(event)
        return False

    def _apply(self, event: _WatchEvent) -> None:
        if event.type == "BOOKMARK":
            self._position = _version(msgspec.json.decode(event.object, type=ApiObject))
            return
        item = msgspec.json.decode(event.object, type=self._kind)
        with self._lock:
            self._position, key = _version(item), (item.metadata.namespace, item.name)
            if event.type != "DELETED":
                is_news = self._store(item)
            elif is_news := key in self._items and _version(self._items[key]) <= self._position:
                del self._items[key]
        if is_news:
            self._on_news(item)
