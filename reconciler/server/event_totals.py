"""The event log as a server keeps it in memory, for charts and metrics. Each event is read once."""

from collections import Counter, defaultdict

from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.control.serving.loop_metrics import Histogram
from reconciler.model.jobs import project_of
from reconciler.reports.timeline import HOUR, Timeline

KEPT = 30 * 24 * HOUR
WAIT_BOUNDS = (1, 10, 60, 600, HOUR, 6 * HOUR, 24 * HOUR)


class EventTotals:
    """The totals cover the whole log, so a restart doesn't reset them."""

    def __init__(self) -> None:
        self.timeline = Timeline()
        self.displaced: Counter[tuple[str, str]] = Counter()  # by project and reason
        self.waited: defaultdict[str, Histogram] = defaultdict(lambda: Histogram(WAIT_BOUNDS))
        self._tidied = 0.0

    def catch_up(self, view: ClusterView) -> "EventTotals":
        timeline, now = self.timeline, view.observed.at
        waits, displacements = len(timeline.waits), len(timeline.displacements)
        timeline.feed(view.events_after(timeline.serial))
        for wait in timeline.waits[waits:]:
            if wait.started:
                self.waited[wait.project].add(wait.end - wait.start)
        self.displaced.update((project_of(x.job), x.reason) for x in timeline.displacements[displacements:])
        if now > self._tidied + HOUR:
            timeline.forget(now - KEPT)
            self._tidied = now
        return self
