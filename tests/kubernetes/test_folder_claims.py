"""Working folders that can't follow their jobs: on a node, or on a volume that only one node reaches."""

import time

import pytest

from reconciler.model import events as e
from tests.backends.harness import BackendDriver
from tests.support.cli import doc, eventually
from tests.support.kube import OURS, job

pytestmark = pytest.mark.xdist_group("kubernetes")
K = "--kubernetes"
CLAIMS, VOLUMES = f"{OURS}/persistentvolumeclaims", "/api/v1/persistentvolumes"
WITH_CLAIMS = doc("Cluster", "lab", kubernetes={"folderClaims": {"size": "1Gi"}})


@pytest.fixture(autouse=True)
def two_nodes(plane, kubelet):
    for name in ("gpu-0", "gpu-1"):
        kubelet.add_node(name, labels={"zone": name})
        add_volume(plane, name)
    yield
    for path in (CLAIMS, VOLUMES):  # no controller lets go of them here
        plane.delete(path)
        for each in plane.items(path):
            plane.patch(
                f"{path}/{each['metadata']['name']}", {"metadata": {"finalizers": None}}, may_fail=[404]
            )


def node_of(plane):
    return eventually(lambda: plane.job_pods("Running"))["team-a/a", 0]["spec"]["nodeName"]


def warnings_of_a_drain(lab, node):
    lab.write("nodes", doc("Node", node, state="drained"))
    return [each for each in lab.json("plan", K)["warnings"] if "working folder" in each]


def add_volume(plane, zone):
    in_zone = {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]}
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "hostPath": {"path": "/unused"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [in_zone]}},
    }
    plane.post(VOLUMES, {"metadata": {"name": zone}, "spec": spec})


def bind(plane, claim, volume):
    """As Kubernetes' binder would."""
    bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    plane.patch(f"{CLAIMS}/{claim}", {"metadata": bound, "spec": {"volumeName": volume}})
    plane.patch(
        f"{VOLUMES}/{volume}", {"spec": {"claimRef": {"name": claim, "namespace": OURS.rpartition("/")[2]}}}
    )


def test_a_plan_says_that_a_folder_stays_on_its_node_even_once_claims_are_on(lab, plane):
    lab.write("jobs", job("a"))
    lab.apply(K)
    node = node_of(plane)
    [warning] = warnings_of_a_drain(lab, node)
    assert warning.endswith(f"it stays on {node}, as the Cluster has no `kubernetes.folderClaims`")
    lab.write("cluster", WITH_CLAIMS)
    assert warnings_of_a_drain(lab, node) == [
        f"team-a/a starts without its working folder: only {node} can reach it"
    ]
    lab.remove("nodes")
    assert lab.apply(K)["actions"] == []


def test_a_claim_that_was_never_used_does_not_take_the_place_of_a_folder_on_a_node(lab, plane):
    lab.write("cluster", WITH_CLAIMS)
    lab.write("jobs", job("a"))
    lab.apply(K)
    [unused] = [each["metadata"]["name"] for each in plane.items(CLAIMS)]
    lab.write("cluster", doc("Cluster", "lab"))
    lab.write("jobs", job("a", run=2))
    lab.apply(K)
    node = node_of(plane)
    bind(plane, unused, node)  # its volume comes late
    [warning] = warnings_of_a_drain(lab, node)
    assert warning.endswith(f"only {node} can reach it")
    lab.remove("nodes")
    lab.write("cluster", WITH_CLAIMS)
    lab.write("jobs", job("a", run=3))
    assert "start" in [each["type"] for each in lab.apply(K)["actions"]]
    assert "persistentVolumeClaim" not in str(plane.job_pods()["team-a/a", 0]["spec"]["volumes"])


def test_a_job_out_of_reach_of_its_volume_gets_another_and_gc_deletes_all(lab, plane, open_backend):
    def claims():
        return [
            each["metadata"]["name"]
            for each in plane.items(CLAIMS)
            if "deletionTimestamp" not in each["metadata"]
        ]

    lab.write("cluster", WITH_CLAIMS)
    lab.write("jobs", job("a"))
    [start] = [each for each in lab.apply(K)["actions"] if each["type"] == "start"]
    [first], home = claims(), start["placements"][0]["node"]
    bind(plane, first, home)
    assert node_of(plane) == home
    [warning] = warnings_of_a_drain(lab, home)
    assert warning.endswith("can't reach its volume")
    lab.apply(K)
    [second] = set(claims()) - {first}
    assert second in str(plane.job_pods()["team-a/a", 0]["spec"]["volumes"])
    lab.write("nodes", doc("Node", ({"gpu-0", "gpu-1"} - {home}).pop(), state="drained"))
    lab.apply(K)
    assert first in str(plane.job_pods()["team-a/a", 0]["spec"]["volumes"])  # not the newer, empty one

    lab.write("nodes", doc("Node", home, state="drained"))
    lab.write("cluster", doc("Cluster", "lab", kubernetes={"folderClaims": {"size": "2Gi"}}))
    lab.write("jobs", job("a", run=2))
    lab.apply(K)
    [third] = set(claims()) - {first, second}  # since the second has found no volume

    lab.remove("jobs")
    lab.apply(K)
    driver = BackendDriver(open_backend())
    assert driver.backend.old_folders().folders == ()  # a revert would still find them
    with driver.backend.lease():
        driver.commit(e.RemovalsExpired(time.time() + 60))
    found = driver.backend.old_folders().folders
    assert {f"persistentvolumeclaim/{each}" for each in (first, second, third)} < {
        p for each in found for p in each.paths
    }
    driver.backend.remove_folders(found)
    assert claims() == []
