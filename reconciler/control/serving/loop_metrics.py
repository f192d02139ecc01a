"""Counts and times the steps of a server's loop, for /metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import Histogram

_STEP_BOUNDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30)


class LoopMetrics:
    """Step times, failed steps and refused revisions since the server started."""

    def __init__(self) -> None:
        self.steps = Histogram(
            "reconciler_loop_seconds",
            "Time to observe, decide and commit once.",
            buckets=_STEP_BOUNDS,
            registry=None,
        )
        self.last_step = 0.0
        self.failures = 0
        self.refusals = 0

    @contextmanager
    def step(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.steps.observe(time.monotonic() - began)
        self.last_step = time.time()
