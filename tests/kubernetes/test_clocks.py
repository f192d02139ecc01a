"""The server's clock is wrong, or is set; or the whole cluster's is."""

from contextlib import closing

import pytest

from reconciler.backends.kubernetes.cluster_time import ClusterTime
from reconciler.model import events as e
from tests.backends import harness
from tests.support.cli import doc
from tests.support.clocks import Clocks
from tests.support.fleet import LiveFleet
from tests.support.kube import job

pytestmark = pytest.mark.xdist_group("kubernetes")
HOUR = 3600


def test_the_servers_clock_stops_no_job(plane, kubelet, tmp_path, monkeypatch):
    kubelet.add_node("gpu-0")
    monkeypatch.setenv("KUBECONFIG", str(plane.config))
    clocks, waits = Clocks(tmp_path / "clocks"), f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    clocks.step(2 * HOUR)
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.write("projects", doc("Project", "team-a"))
        fleet.write("jobs", job("long", command=waits, timeout="1h"))
        fleet.serve(fleet.repo, "--kubernetes", command=clocks.command)
        fleet.until_states(long="running")
        clocks.step(2 * HOUR)
        fleet.write("more", job("new", command="true", timeout="1h"))
        fleet.until_states(new="succeeded")
        (tmp_path / "go").touch()
        assert [each["attempt"] for each in fleet.until_states(long="succeeded").values()] == [1, 1]


def test_a_step_of_the_clusters_clock_is_recorded_before_it_counts(connect, monkeypatch):
    backend = connect()
    with backend.lease():
        backend.accept(harness.accepted(), "")
        before, real = backend.observe().at, ClusterTime.__call__
        monkeypatch.setattr(ClusterTime, "note_date", lambda *_: None)
        monkeypatch.setattr(ClusterTime, "__call__", lambda self: real(self) + 2 * HOUR)
        assert backend.observe().at < before + HOUR
        backend.wait(0)
        assert backend.observe().at > before + HOUR
        assert backend.now() > before + HOUR
        assert isinstance(backend.events()[-1].event, e.ClockStepped)
