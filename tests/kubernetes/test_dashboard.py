"""The dashboard in a browser, on Kubernetes."""

from contextlib import closing

import pytest

from tests.support.dashboard import chromium
from tests.support.everyday_tasks import OTHER_LOOPBACK, everyday_tasks
from tests.support.fleet import LiveFleet

pytestmark = pytest.mark.xdist_group("kubernetes")


def test_everyday_tasks(plane, kubelet, tmp_path, monkeypatch):
    kubelet.pod_address = OTHER_LOOPBACK
    kubelet.add_node("gpu-0"), kubelet.add_node("gpu-1")
    monkeypatch.setenv("KUBECONFIG", str(plane.config))
    with chromium() as browser, closing(LiveFleet(tmp_path)) as fleet:
        fleet.serve(fleet.repo, "--kubernetes")
        everyday_tasks(browser, fleet, OTHER_LOOPBACK, image="job")
