"""Missing images, a node's Pod limit, rotated logs, and nodes that go silent."""

import time

import pytest

from reconciler.backends.kubernetes import statuses
from reconciler.model import events as e
from tests.support.cli import doc, eventually, read_up_to
from tests.support.kube import OURS, THEIRS, guest, job, owned_by, pod_path

pytestmark = pytest.mark.xdist_group("kubernetes")
K = "--kubernetes"


def views(lab):
    return {each["job"].partition("/")[2]: each for each in lab.json("jobs", K)}


def test_a_timeout_counts_from_when_the_command_begins(lab, plane, kubelet):
    def pod(name):
        return plane.job_pods()[f"team-a/{name}", 0]

    kubelet.add_node("gpu-0")
    lab.write("jobs", *(job(name, image="missing", timeout="1s") for name in ("late", "cut")))
    lab.apply(K)
    assert pod("late")["spec"]["activeDeadlineSeconds"] >= statuses.START_SECONDS - 60
    plane.patch(pod_path(pod("cut")), {"spec": {"activeDeadlineSeconds": 1}})  # as an earlier release set it
    eventually(lambda: pod("cut")["status"]["phase"] == "Failed")
    assert "timeout" not in {each.get("reason") for each in lab.apply(K)["actions"]}
    assert "failed" not in {each["state"] for each in views(lab).values()}

    plane.patch(
        pod_path(pod("late")),
        {"spec": {"containers": [pod("late")["spec"]["containers"][0] | {"image": "job"}]}},
    )
    eventually(lambda: pod("late")["status"]["phase"] == "Running")
    lab.write("jobs", job("late", image="missing", timeout="1s"))
    lab.apply(K, "--wait", status=None)
    assert (views(lab)["late"]["state"], len(kubelet.started)) == ("failed", 1)


def test_a_node_gets_no_more_replicas_than_its_pod_limit_leaves(lab, plane, kubelet):
    kubelet.add_node("gpu-0", resources={"nvidia.com/gpu": "2", "pods": "4"})
    plane.post(f"{THEIRS}/pods", guest("exporter", "gpu-0", **owned_by("DaemonSet")))
    plane.post(f"{THEIRS}/pods", guest("web", "gpu-0"))
    lab.write("jobs", *(job(f"j{at}", resources={"cpu": "100m"}) for at in range(5)))
    pending = lab.apply(K)["pending"]
    assert len(pending) == 3 and len(plane.job_pods()) == 2
    eventually(lambda: len(plane.job_pods("Running")) == 2)
    assert "Pod limit" in lab.run("explain", pending[0]["job"], K).stdout


def test_logs_says_what_the_kubelet_has_rotated_away(lab, plane, kubelet, tmp_path):
    kubelet.add_node("gpu-0")
    command = f"echo old; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo a longer new line; sleep 600"
    lab.write("jobs", job("a", command=command))
    lab.apply(K)
    [pod] = eventually(lambda: plane.job_pods("Running")).values()
    with lab.start("logs", "a", "-f", K) as follower:
        try:
            assert follower.stdout.readline() == "old\n"
            kubelet.rotate_log(pod)
            (tmp_path / "go").touch()
            said = read_up_to(follower.stdout, "a longer new line\n")
            assert "the kubelet has rotated this log" in said
        finally:
            follower.kill()
    later = lab.run("logs", "a", K)
    assert later.stdout == "a longer new line\n" and "the kubelet has rotated the log" in later.stderr


@pytest.mark.parametrize("level", ["privileged", "baseline"])
def test_a_removed_job_keeps_its_logs_until_gc(lab, plane, kubelet, open_backend, request, level):
    def enforce(level):
        plane.patch(OURS, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}})

    request.addfinalizer(lambda: enforce("privileged"))
    enforce(level)
    kubelet.add_node("gpu-0")
    lab.write("jobs", job("a", command="echo once"))
    lab.apply(K, "--wait")
    lab.remove("jobs")
    lab.apply(K)
    assert lab.json("gc", K)["folders"] == []
    assert lab.run("logs", "team-a/a", K).stdout == "once\n"

    with (backend := open_backend()).lease():
        serial = backend.observe().records.counters.serial
        backend.commit([e.RemovalsExpired(time.time())], time.time(), serial)
    [pod] = plane.items(f"{OURS}/pods")
    hard = {"hard": {"requests.cpu": "8"}}
    request.addfinalizer(lambda: plane.delete(f"{OURS}/resourcequotas"))
    plane.post(f"{OURS}/resourcequotas", {"metadata": {"name": "cpu"}, "spec": hard})
    plane.patch(f"{OURS}/resourcequotas/cpu/status", {"status": hard | {"used": {"requests.cpu": "0"}}})
    [folder] = lab.json("gc", K, "--yes")["folders"]
    assert (folder["job"], folder["paths"][-1]) == ("team-a/a", f"pod/{pod['metadata']['name']}")
    assert len(folder["paths"]) == 1 + (level == "privileged")
    assert plane.items(f"{OURS}/pods") == []


def test_a_lost_nodes_pods_are_adopted_and_a_forgotten_node_is_left_out(lab, plane, kubelet, tmp_path):
    kubelet.add_node("gpu-0")
    lab.write("pools", doc("NodePool", "main", nodes=["gpu-*"], taints=["ours:PreferNoSchedule"]))
    lab.write("jobs", job("long"), job("short", command=f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"))
    lab.apply(K)
    eventually(lambda: len(plane.job_pods("Running")) == 2)
    kubelet.frozen = {"gpu-0"}
    plane.set_ready("gpu-0", "Unknown")
    assert len(lab.apply(K)["pending"]) == 2
    (tmp_path / "go").touch()
    kubelet.frozen = set()
    plane.set_ready("gpu-0", "True")
    eventually(lambda: plane.job_pods("Succeeded"))
    lab.apply(K)
    found = {name: (each["state"], each["attempt"]) for name, each in views(lab).items()}
    assert (found, len(kubelet.started)) == ({"long": ("running", 1), "short": ("succeeded", 1)}, 2)

    kubelet.frozen = {"gpu-0"}
    plane.set_ready("gpu-0", "Unknown")
    kubelet.add_node("gpu-1")
    lab.run("forget", "gpu-0", K)
    lab.apply(K)
    assert [each["name"] for each in lab.json("nodes", K)] == ["gpu-1"]
    assert (views(lab)["long"]["placements"][0]["node"], plane.taints("gpu-0")) == ("gpu-1", set())
