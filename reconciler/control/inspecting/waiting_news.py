"""What a command that waits for a job says meanwhile: why it waits and until when, but not each tick of a countdown."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress

from reconciler.control.inspecting import reads
from reconciler.control.service import Service
from reconciler.model.views import JobView
from reconciler.reports.estimates import words
from reconciler.reports.views import STARTS_NEXT
from reconciler.wire.outage import Outage

_ASK_EVERY = 2.0
_REST_PER_COST = 10  # with no server, the command works out the estimate itself
_ESTIMATE_EVERY = 60.0
_SMALLEST_MOVE, _SMALLEST_PART = 300.0, 0.25  # in seconds, and of the wait that is left


class WaitingNews:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._ask_at = time.monotonic() + 0.5
        self.forget()

    def forget(self) -> None:
        """Once the job runs, so that a later wait is told of anew."""
        self._reason = ""
        self._told: JobView | None = None  # whose estimate was the last to be given
        self._told_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._ask_at

    def of(self, job_id: str) -> Iterator[str]:
        """It may be called often."""
        if not self.is_due:
            return
        began, found = time.monotonic(), []
        with suppress(Outage):
            found = self._service.reader().read(reads.waiting, job_id)
        self._ask_at = began + max(_ASK_EVERY, _REST_PER_COST * min(time.monotonic() - began, _ASK_EVERY))
        for job in found:
            if (reason := job.reason or job.state) == STARTS_NEXT:
                continue
            if has_new_reason := (gist := re.sub(r"(\d+[smhd])+", "", reason)) != self._reason:
                self._reason = gist
                yield f"waiting: {reason}"
            if self._is_new_estimate(job) and (has_new_reason or self._has_been_quiet()):
                self._told, self._told_at = job, time.monotonic()
                yield f"expected start: {job.estimate}"

    def _has_been_quiet(self) -> bool:
        return self._told is None or time.monotonic() > self._told_at + _ESTIMATE_EVERY

    def _is_new_estimate(self, job: JobView) -> bool:
        if job.estimate in ("", words.NOW, words.SOON, words.NOT_READY):
            return False
        if self._told is None:
            return True
        old, new = (
            each.estimated_start.likely if each.estimated_start else None for each in (self._told, job)
        )
        if old is None or new is None:
            return job.estimate != self._told.estimate
        return abs(new - old) > max(_SMALLEST_MOVE, _SMALLEST_PART * (old - time.time()))
