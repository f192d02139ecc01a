"""What a kubelet does to our Pods while nobody watches: it rotates their logs, and ends them with their namespace."""

import json

import pytest

from reconciler.backends.kubernetes.names import ANNOTATION
from tests.backends.harness import blocked_until
from tests.support.cli import doc, eventually, read_up_to
from tests.support.kube_cluster.cluster import job

pytestmark = pytest.mark.xdist_group("kubelet")
K = "--kubernetes"


@pytest.fixture
def mounts(tmp_path):
    return [{"source": str(tmp_path), "target": str(tmp_path)}]


def test_logs_says_what_the_kubelet_has_rotated_away(lab, plane, tmp_path, mounts):
    def was_rotated():
        rotated = plane.nodes["n0"].host.path("/var/log/pods").glob("*_team-a-chatty-*/*/0.log.*")
        return any(each.with_name("0.log").exists() for each in rotated)

    # A log whose first line is within 3 seconds of the job's start is taken for whole.
    command = f"""
        echo old; sleep 3 &
        {blocked_until(tmp_path / "flood")}
        wait; yes $(seq -s - 100) | head -n 5000
        {blocked_until(tmp_path / "go")}
        echo new; sleep 600
    """
    lab.write("pools", doc("NodePool", "main", nodes=["n0"]))
    lab.write("jobs", job("chatty", command=command, mounts=mounts))
    lab.apply(K)
    with lab.start("logs", "chatty", "-f", K) as follower:
        try:
            assert follower.stdout.readline() == "old\n"
            (tmp_path / "flood").touch()
            eventually(was_rotated)
            (tmp_path / "go").touch()
            assert "the kubelet has rotated this log" in read_up_to(follower.stdout, "new\n")
        finally:
            follower.kill()
    later = lab.run("logs", "chatty", K)
    assert later.stdout.endswith("new\n") and "old" not in later.stdout
    assert "the kubelet has rotated the log" in later.stderr


def test_deleting_the_namespace_ends_and_frees_the_nodes(lab, plane, tmp_path, mounts):
    def claimed_by():
        return json.loads(plane.node("n0")["metadata"]["annotations"][ANNOTATION]).get("namespace")

    def have_ended():
        return {pod["metadata"].get("deletionGracePeriodSeconds") for pod in plane.items(f"{path}/pods")} == {
            0
        }

    there, path = "--namespace=doomed", "/api/v1/namespaces/doomed"
    lab.env["KUBECONFIG"] = str(plane.admin_config)
    plane.nodes["n0"].label({"zone": "theirs"})
    ours = {"labels": {"zone": "ours"}, "taints": ["ours:PreferNoSchedule"]}
    lab.write("pools", doc("NodePool", "main", nodes=["n0"], **ours))
    saves = f"trap 'exit 0' TERM; touch {tmp_path}/up; sleep 600 & wait"
    commands = {"saves": saves, "done": blocked_until(tmp_path / "go")}
    lab.write(
        "jobs", *(job(name, command=each, mounts=mounts, gracePeriod="2s") for name, each in commands.items())
    )
    lab.apply(K, there)
    (tmp_path / "go").touch()
    eventually(lambda: plane.job_pods("Succeeded", namespace="doomed") and (tmp_path / "up").exists())

    plane.delete(path)
    eventually(have_ended)
    listing = lab.run("jobs", K, there, "-o", "json")
    assert [each["job"] for each in json.loads(listing.stdout) if each["state"] == "succeeded"] == [
        "team-a/done"
    ]
    assert "`reconciler apply --kubernetes` lets that finish" in listing.stderr
    assert "doomed is being deleted" in lab.apply(K, there, status=1)["error"]
    assert (claimed_by(), plane.taints("n0")) == (None, set())
    assert plane.node("n0")["metadata"]["labels"]["zone"] == "theirs"
    eventually(lambda: plane.get(path) is None)

    assert [each["job"] for each in lab.apply(K, there)["actions"] if "job" in each] == ["team-a/saves"]
    assert (claimed_by(), plane.node("n0")["metadata"]["labels"]["zone"]) == ("doomed", "ours")
