"""What a server keeps of the event log in memory, for the dashboard's charts and the metrics' counters.

The charts mostly go back 30 days at most, so only that much is kept. The counters must not fall when the server
restarts, so the first scrape loads the whole log. After that, only new events are read.
"""

from collections import Counter

from prometheus_client import Histogram

from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.model.jobs import project_of
from reconciler.reports.timeline import HOUR, Timeline

KEPT = 30 * 24 * HOUR
_LONGER_IS_KEPT = 600
_WAITS = (1, 10, 60, 600, HOUR, 6 * HOUR, 24 * HOUR)


class EventTotals:
    """A recent `Timeline` for charts and, once `count_all` is called, each project's waits and displacements."""

    def __init__(self) -> None:
        self._timeline = Timeline()
        self.displaced: Counter[tuple[str, str]] = Counter()  # by project and reason
        meaning = "Time in the queue before each start."
        self.waited = Histogram(
            "reconciler_wait_seconds", meaning, ["project"], buckets=_WAITS, registry=None
        )
        self._is_counting = False
        self._trimmed_at = 0.0
        self._longer: tuple[float, Timeline] | None = None  # and from when on it is complete
        self._longer_used_at = 0.0

    def timeline_since(self, view: ClusterView, at: float) -> Timeline:
        """One that goes further back than `KEPT` stays in memory while a page keeps asking for it."""
        if at >= view.observed.at - KEPT:
            return self.timeline(view)
        if self._longer is None or at < self._longer[0]:
            self._longer = at, view.timeline_since(at)
        timeline, self._longer_used_at = self._longer[1], view.observed.at
        timeline.feed(view.events_after(timeline.serial))
        return timeline

    def timeline(self, view: ClusterView) -> Timeline:
        """Brought up to the view's moment."""
        now = view.observed.at
        if not (self._timeline.serial or self._is_counting):
            self._timeline = view.timeline_since(now - KEPT)
        timeline = self._timeline
        waits, displacements = len(timeline.waits), len(timeline.displacements)
        timeline.feed(view.events_after(timeline.serial))
        if self._is_counting:
            for wait in timeline.waits[waits:]:
                if wait.started:
                    self.waited.labels(wait.project).observe(wait.end - wait.start)
            self.displaced.update(
                (project_of(x.job), x.reason) for x in timeline.displacements[displacements:]
            )
        if now > self._trimmed_at + HOUR:
            timeline.forget(now - KEPT)
            self._trimmed_at = now
        if now > self._longer_used_at + _LONGER_IS_KEPT:
            self._longer = None
        return timeline

    def count_all(self, view: ClusterView) -> None:
        """Brings `waited` and `displaced` up to the view's moment."""
        if not self._is_counting:
            self._timeline, self._is_counting, self._trimmed_at = Timeline(), True, 0.0
        self.timeline(view)
