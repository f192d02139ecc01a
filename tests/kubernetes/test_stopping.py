"""Nodes whose kubelet minds a deletion and nothing else."""

import pytest

from reconciler.backends.kubernetes.replicas import REPORT_SECONDS
from tests.support.cli import eventually
from tests.support.kube import NODES, job, node, pod_path

pytestmark = pytest.mark.xdist_group("kubernetes")
K = "--kubernetes"


@pytest.mark.parametrize("port", [0, 1], ids=["no endpoint", "deaf to deadlines"])
def test_a_pod_that_no_deadline_stops_is_deleted(lab, plane, kubelet, port):
    kubelet.frozen = {"gpu-0"}
    plane.post(NODES, node("gpu-0", port=port))
    lab.write("jobs", job("a", gracePeriod="1s"))
    lab.apply(K)
    path = pod_path(plane.job_pods()["team-a/a", 0])
    eventually(lambda: plane.get(path)["spec"].get("nodeName"))
    plane.patch(f"{path}/status", {"status": {"phase": "Running"}})
    lab.remove("jobs")
    with lab.start("apply", "--yes", K) as apply:
        try:
            eventually(lambda: "deletionTimestamp" in plane.get(path)["metadata"], REPORT_SECONDS + 60)
            pod = plane.get(path)
            assert ("activeDeadlineSeconds" in pod["spec"]) == bool(port)
            assert pod["metadata"]["deletionGracePeriodSeconds"] == 1
            plane.delete(path, gracePeriodSeconds=0)
            assert apply.wait(60) == 0
        finally:
            apply.kill()
    assert plane.get(path) is None
