"""What the charts and the counters load of a real store whose history is longer than the charts."""

import time

import pytest

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.control.inspecting import reads
from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.model import log_summary
from reconciler.model.desired import AppliedRevision, Revision
from reconciler.server.dashboard.charts import usage_page
from reconciler.server.event_totals import EventTotals
from reconciler.server.view_cache import CachedView
from tests.support.clusters import DAY, Lab


@pytest.fixture
def backend(tmp_path, monkeypatch):
    """In each of twelve weeks a job of b displaces a's, and then finishes."""
    monkeypatch.setattr(log_summary, "INTERVAL", 5)
    backend, cluster = AgentsBackend(tmp_path, "lab"), Lab().pool().projects(a=0, b=1).job("a/long")
    cluster.now = time.time() - 12 * 7 * DAY

    def settle():
        stored = len(cluster.log)
        cluster.settle()
        backend.commit(cluster.log[stored:], cluster.now, stored)

    with backend.lease():
        backend.accept(AppliedRevision(cluster.desired, Revision("/repo"), cluster.now), "")
        settle()
        for week in range(12):
            cluster.job(f"b/week-{week}")
            settle()
            cluster.now += DAY
            cluster.exit(f"b/week-{week}")
            settle()
            cluster.now += 6 * DAY
        yield backend


def test_the_charts_load_only_their_period_and_the_counters_still_cover_everything(backend, monkeypatch):
    totals, view = EventTotals(), ClusterView(None, backend=backend)
    starts, read_events = [], backend.events
    monkeypatch.setattr(backend, "events", lambda after: starts.append(after) or read_events(after=after))
    recent = totals.timeline(view)
    assert (len(recent.displacements), recent.truncated) == (4, False)
    assert starts == [view.observed.records.counters.serial]

    totals.count_all(view)
    totals.count_all(view)
    assert starts.count(0) == 1
    assert totals.displaced == {("a", "reclaim"): 12}
    (waits,) = totals.waited.collect()
    assert [x.value for x in waits.samples if x.name.endswith("_count") and x.labels["project"] == "b"] == [
        12
    ]
    whole = totals.timeline(view)
    assert (list(whole.gpu_spans()), whole.displacements) == (list(recent.gpu_spans()), recent.displacements)


def test_the_usage_page_takes_any_period_and_says_what_is_wrong_with_one(backend):
    cached = CachedView(ClusterView(None, backend=backend), EventTotals())
    date = time.strftime("%Y-%m-%d %H:%M", time.gmtime(cached.at - 43 * DAY))
    for since, until, weeks in (
        ("15d", "", 2),
        ("71d", "", 10),
        ("50d", "29d", 3),
        (date, "", 6),
        ("999d", "", 12),
    ):
        page = usage_page(cached, since, until)
        assert (len(page["displacements"]), page["is_shortened"]) == (weeks, since == "999d")
        totals = {each.name: each.gpu_hours for each in page["totals"]}
        assert totals["b"] == pytest.approx(24 * weeks) and totals[""] == pytest.approx(
            totals["a"] + totals["b"]
        )
    for since, until, says in (
        ("14", "", "no unit"),
        ("1d", "2d", "is empty"),
        ("2027-13-01", "", "not a date"),
    ):
        assert says in usage_page(cached, since, until)["problem"].message


def test_a_limit_gives_the_newest_events_that_are_shown(backend):
    view = ClusterView(None, backend=backend)
    everything = view.read(reads.events)
    assert len(everything) < len(backend.events())
    for limit in range(1, len(everything) + 2):
        assert view.read(reads.events, limit=limit) == everything[-limit:]
