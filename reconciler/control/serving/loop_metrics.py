"""Counts and times the steps of a server's loop, for /metrics."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class Histogram:
    """Counts values by bucket. The last bucket holds those above every bound."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class LoopMetrics:
    """Step times, failed steps and refused revisions since the server started."""

    def __init__(self) -> None:
        self.steps = Histogram((0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30))
        self.last_step = 0.0
        self.failures = 0
        self.refusals = 0

    @contextmanager
    def step(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.steps.add(time.monotonic() - began)
        self.last_step = time.time()
