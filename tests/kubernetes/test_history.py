"""The event log in ConfigMaps: a reader fetches only the segments that its answer comes from."""

import pytest

from benchmarks.history import commits
from reconciler.backends.kubernetes import state
from reconciler.model import log_summary
from reconciler.model.events import LoggedEvent
from reconciler.model.log_summary import LogSummary
from tests.support.kube import OURS
from tests.upgrade.recordings import usage_from

pytestmark = pytest.mark.xdist_group("kubernetes")
NOW, HOUR = 1e9, 3600


@pytest.fixture
def writer(open_backend, monkeypatch):
    """Each hour of `commits` makes a segment."""
    monkeypatch.setattr(state, "HEAD_BYTES", 10_000)
    monkeypatch.setattr(log_summary, "INTERVAL", 500)
    writer = state.ConfigMapStore(open_backend().api)
    writer.take_over("the writer")
    return writer


def write(writer, batches):
    log = []
    for events, at in batches:
        serial = writer.read().records.counters.serial
        writer.commit(events, at, serial)
        log += [LoggedEvent(serial + offset, at, event) for offset, event in enumerate(events, 1)]
    return log


def test_a_reader_fetches_a_few_of_many_segments(writer, open_backend, monkeypatch):
    def fetched(read):
        """The answer, and how many ConfigMaps it took beyond the head."""
        backend, paths = open_backend(), []
        backend.accepted()
        get = backend.api.get
        monkeypatch.setattr(backend.api, "get", lambda path, kind: paths.append(path) or get(path, kind))
        return read(backend), sum(not path.endswith("/reconciler-state") for path in paths)

    log = write(writer, commits(2000, NOW))
    assert fetched(lambda backend: backend.events()) == (log, 41)
    assert fetched(lambda backend: backend.events(limit=20)) == (log[-20:], 1)
    assert fetched(lambda backend: backend.events(limit=1, before=20)) == ([log[18]], 1)
    assert fetched(lambda backend: backend.events(limit=300, before=2000))[0] == log[1699:1999]
    of_job = [each for each in log if getattr(each.event, "job", "") == "team/job-3-3"]
    assert fetched(lambda backend: backend.events("team/job-3-3")) == (of_job, 3)  # the index, and two hours
    assert fetched(lambda backend: backend.events(node="gpu-0")) == ([], 1)
    window, count = fetched(lambda backend: backend.events_since(NOW - 2 * HOUR))
    assert count <= 7
    assert usage_from(window, NOW - 2 * HOUR) == usage_from(LogSummary().window(log), NOW - 2 * HOUR)


@pytest.mark.parametrize("interval", [500, 10**6])
def test_what_is_under_way_outlives_the_segments_that_began_it(writer, open_backend, monkeypatch, interval):
    monkeypatch.setattr(state, "KEPT_SEGMENTS", 5)
    monkeypatch.setattr(log_summary, "INTERVAL", interval)
    whole, reader = LogSummary().window(write(writer, commits(1000, NOW))), open_backend()
    assert reader.events("team/patient") == []
    recent = usage_from(reader.events_since(NOW - HOUR), NOW - HOUR)
    assert recent == usage_from(whole, NOW - HOUR) and recent.waits[0].still_waiting == 1
    assert reader.events_since(0) == (reader.events(), True)


def test_a_lost_segment_stops_no_writer(writer, open_backend, plane):
    batches = list(commits(500, NOW))
    write(writer, batches[:3])
    plane.delete(f"{OURS}/configmaps/{writer.read().head.history[0].blob[0]}")
    successor = state.ConfigMapStore(open_backend().api)
    successor.take_over("its successor")
    log = write(successor, batches[3:])
    assert open_backend().events(limit=20) == log[-20:]
    assert open_backend().events_since(NOW).truncated
