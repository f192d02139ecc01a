"""What the namespace tells of whether a Pod can start: its LimitRanges, and when secrets were set.

Both are small, and are polled. A watch would need rights that older roles lack, and the planner can do without
either: it then learns from the refusal of a Pod.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from reconciler.backends.kubernetes.api import Api, ApiError
from reconciler.backends.kubernetes.limit_ranges import bounds_of
from reconciler.backends.kubernetes.objects import LimitRange
from reconciler.backends.kubernetes.project_secrets import noted_times
from reconciler.model.errors import ReconcilerError
from reconciler.model.prerequisites import Prerequisites

POLL_SECONDS = 2.0


class PrerequisitesPoller:
    def __init__(self, api: Api, on_news: Callable[[], None]) -> None:
        self._api = api
        self._on_news = on_news
        self._limit_ranges: list[LimitRange] = []
        self._secret_times: dict[str, float] = {}
        self._closed = threading.Event()

    def current(self, scheme: str) -> Prerequisites:
        """A Secret can be made with kubectl too, which leaves no note."""
        bounds = bounds_of(self._limit_ranges, scheme)
        return Prerequisites(self._secret_times, has_unlisted_secrets=True, bounds=bounds)

    def load(self) -> None:
        """Through an outage it keeps what it last read."""
        with suppress(ReconcilerError):
            self._limit_ranges = self._list_limit_ranges()
        with suppress(ReconcilerError):
            self._secret_times = noted_times(self._api)

    def _list_limit_ranges(self) -> list[LimitRange]:
        try:
            return self._api.list(self._api.path("limitranges"), LimitRange, {})[0]
        except ApiError as error:
            if error.code != 403:
                raise
            return []

    def watch(self) -> None:
        """Until `close`."""
        threading.Thread(target=self._poll, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _poll(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            before = self._limit_ranges, self._secret_times
            self.load()
            if before != (self._limit_ranges, self._secret_times):
                self._on_news()
