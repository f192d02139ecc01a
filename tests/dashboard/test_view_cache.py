"""Sharing one view. The clock is the test's."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.model.errors import ReconcilerError
from reconciler.server import view_cache
from tests.support.cli import eventually
from tests.support.clusters import Lab
from tests.support.dashboard import ReadOnlyBackend


class CacheUnderTest:
    def __init__(self):
        self.lab = Lab().projects(a=1).pool()
        self.lab.apply()
        self.now, self.cost, self.reads, self.error = 100.0, 0.0, 0, None
        self.gate = threading.Event()
        self.gate.set()
        self.cache = view_cache.ViewCache(self.read)

    def read(self):
        assert self.gate.wait(60)
        self.reads += 1
        self.now += self.cost
        if self.error:
            raise self.error
        return ClusterView(None, backend=ReadOnlyBackend(self.lab))

    def look(self):
        return asyncio.run(self.cache.use(lambda cached: cached))

    def running(self):
        return self.look().overview.status.jobs["running"]


@pytest.fixture
def watched(monkeypatch):
    watched = CacheUnderTest()
    monkeypatch.setattr(view_cache, "time", SimpleNamespace(monotonic=lambda: watched.now))
    return watched


def test_many_callers_share_a_view_until_the_cluster_changes(watched):
    async def crowd():
        return await asyncio.gather(*(watched.cache.use(lambda cached: cached) for _ in range(100)))

    (first,) = set(asyncio.run(crowd()))
    assert watched.reads == 1
    watched.now += 2
    assert watched.look() is first and watched.reads == 2
    watched.lab.job("a/one").apply()
    watched.now += 2
    assert watched.running() == 1


def test_a_slow_view_is_renewed_while_the_last_one_is_shown(watched):
    watched.cost = 2
    assert watched.running() == 0
    watched.lab.job("a/one").apply()
    watched.gate.clear()
    watched.now += 7
    assert [watched.running() for _ in range(3)] == [0, 0, 0]
    watched.gate.set()
    eventually(watched.running)
    assert watched.reads == 2

    watched.lab.delete("Job", "a/one")
    watched.lab.apply()
    watched.now += 3600
    assert watched.running() == 0  # an old one isn't shown, even meanwhile


def test_a_failure_in_the_background_reaches_the_callers(watched):
    watched.cost = 2
    watched.look()
    watched.error, watched.cost = ReconcilerError("the disk is gone"), 0
    watched.now += 7
    with pytest.raises(ReconcilerError, match="the disk is gone"):
        eventually(lambda: not watched.look())
    watched.error = None
    assert watched.running() == 0
