"""Transitions on a shared cluster, and servers that come and go."""

import re
import signal
import threading
from contextlib import closing

import httpx
import pytest

from reconciler.backends.kubernetes.busy_totals import TotalsCopy
from reconciler.backends.kubernetes.names import BUSY_TOTALS, COPY_ANNOTATION, CORDON, LEADER_LABEL
from reconciler.model.use_history import Account
from reconciler.store.use_history import BusyTotals, Reading
from tests.support.cli import doc, eventually
from tests.support.kube import BUDGETS, LEASE, NODES, OURS, THEIRS, ack_repo, guest, job, owned_by
from tests.support.receivers import Webhook

pytestmark = pytest.mark.xdist_group("kubernetes")
K = "--kubernetes"
NAMES = ("gpu-0", "gpu-1")


def schedules(plane):
    return [plane.node(name)["metadata"]["labels"]["ack.node.gpu.schedule"] for name in NAMES]


def evictions(plan):
    return sorted(each["pod"] for each in plan["actions"] if each["type"] == "evict")


def untouched(plane):
    pods = (pod["metadata"] for pod in plane.items(f"{THEIRS}/pods"))
    return [each["name"] for each in pods if "deletionTimestamp" not in each]


def test_nothing_is_evicted_while_our_job_or_a_bare_pod_holds_the_drain(lab, plane, kubelet):
    kubelet.add_ack_node("gpu-0")
    ack_repo(lab, "default")
    lab.write("jobs", job("train", preemptible=False))
    lab.apply(K)
    plane.post(f"{THEIRS}/pods", guest("web", "gpu-0", **owned_by("ReplicaSet")))
    ack_repo(lab, "topology")
    [held] = lab.apply(K)["blocked"]
    assert "team-a/train" in held["reason"] and untouched(plane) == ["web"]

    bare = plane.post(f"{THEIRS}/pods", guest("notebook", "gpu-0"))
    lab.remove("jobs")
    [held] = lab.apply(K)["blocked"]
    assert "nothing would recreate (default/notebook)" in held["reason"]
    assert untouched(plane) == ["notebook", "web"]

    plane.remove_pod(bare)
    assert "default/web" in lab.run("plan", K, "-o", "markdown").stdout
    done = lab.apply(K)
    assert (evictions(done), done["blocked"], untouched(plane)) == (["default/web"], [], [])
    assert "default/web" in lab.run("events", K).stdout


def test_a_rollout_is_held_up_by_a_disruption_budget_and_then_finished(lab, plane, kubelet, tmp_path):
    for name in NAMES:
        kubelet.add_ack_node(name, "cgpu")
    ack_repo(lab, "cgpu", reset=["sh", "-c", f"echo $RECONCILER_NODE >>{tmp_path}/resets"])
    lab.apply(K)
    plane.post(f"{THEIRS}/pods", guest("exporter", "gpu-1", **owned_by("DaemonSet")))
    web = guest("web", "gpu-1", {"aliyun.com/gpu-mem": "8"}, labels={"app": "web"}, **owned_by("ReplicaSet"))
    plane.post(f"{THEIRS}/pods", web)
    plane.post(f"{THEIRS}/pods", guest("cache", "gpu-1", **owned_by("ReplicaSet", "cache")))
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}}
    plane.post(BUDGETS, {"metadata": {"name": "keep-web"}, "spec": budget})
    eventually(lambda: plane.get(f"{BUDGETS}/keep-web")["status"]["currentHealthy"])
    ack_repo(lab, "default")
    lab.write("jobs", job("train", replicas=2, resources={"gpus": 2}))
    assert evictions(lab.json("plan", K)) == ["default/cache", "default/web"]

    [held] = lab.apply(K)["blocked"]
    assert held["node"] == "gpu-1" and "default/web: The disruption budget keep-web" in held["reason"]
    assert (schedules(plane), plane.taints("gpu-1")) == (["default", "cgpu"], {CORDON.key})
    assert "keep-web" in lab.run("status", K).stdout
    assert untouched(plane) == ["cache", "exporter", "web"]  # its neighbour would leave in vain
    assert (tmp_path / "resets").read_text() == "gpu-0\n"

    plane.patch(f"{NODES}/gpu-0", {"metadata": {"labels": {"theirs": "kept"}}})
    plane.patch(f"{BUDGETS}/keep-web", {"spec": {"minAvailable": 0}})
    eventually(lambda: plane.get(f"{BUDGETS}/keep-web")["status"]["disruptionsAllowed"])
    assert lab.apply(K)["blocked"] == []
    assert (schedules(plane), plane.taints("gpu-1")) == (["default", "default"], set())
    assert (tmp_path / "resets").read_text() == "gpu-0\ngpu-1\n"
    assert [pod["metadata"]["name"] for pod in plane.items(f"{THEIRS}/pods")] == ["exporter"]
    labels = plane.node("gpu-0")["metadata"]["labels"]
    assert labels["theirs"] == "kept" and "ack.node.gpu.placement" not in labels
    eventually(lambda: len(plane.job_pods("Running")) == len(plane.items(f"{OURS}/pods")) == 2)


def test_nothing_is_drained_for_a_hook_that_the_cluster_forbids(lab, plane, kubelet, request):
    def enforce(level):
        plane.patch(OURS, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}})

    request.addfinalizer(lambda: enforce("privileged"))
    enforce("baseline")
    kubelet.add_ack_node("gpu-0", "cgpu")
    plane.post(f"{THEIRS}/pods", guest("web", "gpu-0", **owned_by("ReplicaSet")))
    for _ in ("new to us", "recorded"):
        ack_repo(lab, "default")
        assert "gpu-0 needs a privileged Pod" in lab.run("apply", "--yes", K, status=1).stderr
        assert not plane.taints("gpu-0")
        assert "deletionTimestamp" not in plane.get(f"{THEIRS}/pods/web")["metadata"]
        ack_repo(lab, "cgpu", reset=["true"])
        lab.apply(K)
    lab.write("more", doc("NodePool", "more", nodes=["new-*"], healthChecks=[{"name": "a", "run": ["true"]}]))
    assert "each health check of more needs a privileged Pod" in lab.run("apply", "--yes", K, status=1).stderr
    enforce("privileged")
    ack_repo(lab, "default")
    assert lab.apply(K)["blocked"] == []
    assert plane.node("gpu-0")["metadata"]["labels"]["ack.node.gpu.schedule"] == "default"


def test_a_plan_shows_the_pods_that_a_taint_evicts(lab, plane, kubelet):
    kubelet.add_node("gpu-0")
    plane.post(f"{THEIRS}/pods", guest("web", "gpu-0", **owned_by("ReplicaSet")))
    tolerant = guest("tolerant", "gpu-0")
    tolerant["spec"]["tolerations"] = [{"key": "ours", "operator": "Exists"}]
    plane.post(f"{THEIRS}/pods", tolerant)
    assert evictions(lab.json("plan", K)) == []
    lab.write("pools", doc("NodePool", "main", nodes=["gpu-*"], taints=["ours:NoExecute"]))
    assert evictions(lab.json("plan", K)) == ["default/web"]


def test_a_node_that_leaves_gets_back_what_it_had_with_no_drain(lab, plane, kubelet):
    taint = {"key": "tier", "value": "theirs", "effect": "NoSchedule"}
    kubelet.add_node("gpu-0", labels={"zone": "a"}, taints=[taint])
    before = plane.node("gpu-0")["metadata"]["labels"]
    ours = {"labels": {"zone": "b", "new": "x"}, "taints": ["tier=ours:NoSchedule"]}
    lab.write("pools", doc("NodePool", "main", selector="zone=a", **ours))
    lab.apply(K)
    node = plane.node("gpu-0")
    assert (node["metadata"]["labels"]["zone"], node["spec"]["taints"][0]["value"]) == ("b", "ours")
    plane.patch(f"{NODES}/gpu-0", {"spec": {"unschedulable": True}})
    plane.post(f"{THEIRS}/pods", guest("web", "gpu-0", **owned_by("ReplicaSet")))
    lab.remove("pools")
    assert {each["type"] for each in lab.apply(K)["actions"]} == {"relabel"}
    node = plane.node("gpu-0")
    assert untouched(plane) == ["web"] and COPY_ANNOTATION not in node["metadata"]["annotations"]
    assert node["metadata"]["labels"] == before | {"gpu.schedule": "default"}
    assert node["spec"] == {"taints": [taint], "unschedulable": True}


class ServeProcess:
    def __init__(self, lab, plane, pod):
        plane.post(f"{OURS}/pods", guest(pod, "elsewhere"))
        lab.env["RECONCILER_POD"] = pod
        self.process, self.output = lab.start("serve", ".", K, "--tls", "--listen", "127.0.0.1:0"), []
        threading.Thread(target=lambda: self.output.extend(self.process.stdout), daemon=True).start()

    def says(self, pattern):
        def found():
            assert self.process.poll() is None, "".join(self.output)
            return re.search(pattern, "".join(self.output))

        return eventually(found)


@pytest.fixture
def serve(lab, plane, kubelet):
    servers, kubelet.frozen = [], {"elsewhere"}

    def serve(pod):
        servers.append(ServeProcess(lab, plane, pod))
        return servers[-1]

    yield serve
    for server in servers:
        server.process.kill()
        server.process.wait()
        print("".join(server.output))


def leaders(plane):
    return [pod["metadata"]["name"] for pod in plane.items(f"{OURS}/pods?labelSelector={LEADER_LABEL}")]


def test_another_replica_finishes_the_rollout_of_a_killed_leader(lab, plane, kubelet, serve, tmp_path):
    trace = tmp_path / "trace"
    for name in NAMES:
        kubelet.add_ack_node(name, "cgpu")
    hook = f"echo $RECONCILER_NODE >>{trace}; until [ -e {tmp_path}/go ]; do sleep 0.02; done"
    ack_repo(lab, "cgpu", reset=["sh", "-c", hook])
    first = serve("first")
    first.says("listening on")
    second = serve("second")
    token = lab.run("token", "create", "--role", "read", K).stdout.strip()
    url = f"https://127.0.0.1:{second.says(r'standing by .https, port ([0-9]+)')[1]}"
    assert httpx.get(f"{url}/healthz", verify=False, trust_env=False).json() == {"status": "standby"}
    assert leaders(plane) == ["first"]
    eventually(
        lambda: all("ack.node.gpu.placement" in plane.node(name)["metadata"]["labels"] for name in NAMES)
    )

    lists = plane.lists_served().count("nodes")
    ack_repo(lab, "default")
    eventually(trace.exists)
    assert plane.lists_served().count("nodes") == lists > 0  # it watches
    first.process.kill()
    first.process.wait()
    plane.patch(LEASE, {"spec": {"leaseDurationSeconds": 1}})  # to spare the test its wait
    second.says("listening on")
    (tmp_path / "go").touch()
    eventually(lambda: schedules(plane) == ["default"] * 2 and not any(map(plane.taints, NAMES)))
    assert trace.read_text() == "gpu-0\ngpu-1\n"
    assert leaders(plane) == ["second"]
    assert len(lab.json("nodes", "--server", url, "--token", token)) == 2

    plane.patch(LEASE, {"spec": {"holderIdentity": "a usurper"}})
    assert second.process.wait(60) == 1
    eventually(lambda: "has lost the lease" in "".join(second.output))


def test_a_server_that_is_stopped_hands_the_lease_on_and_leaves_deadlines_open(lab, plane, kubelet, serve):
    kubelet.add_node("gpu-0")
    lab.write("jobs", job("a", timeout="1h"))
    server = serve("only")
    eventually(lambda: plane.job_pods("Running"))
    server.says("listening on")
    assert "holds the lease" in lab.run("apply", "--yes", K, status=1).stderr
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    assert not plane.get(LEASE)["spec"]["holderIdentity"]
    assert "activeDeadlineSeconds" not in plane.job_pods("Running")["team-a/a", 0]["spec"]


def test_the_next_leader_sends_what_a_killed_one_could_not(lab, plane, kubelet, serve):
    kubelet.add_node("gpu-0")
    with closing(Webhook()) as hook:
        hook.refusing.add("chat")
        secret = {"metadata": {"name": "reconciler-project-team-a"}, "stringData": {"chat": hook.url("chat")}}
        plane.post(f"{OURS}/secrets", secret)
        lab.write("jobs", job("a", command="true", notify="chat"))
        first = serve("first")
        first.says("didn't take the last notification")
        first.process.kill()
        first.process.wait()
        plane.patch(LEASE, {"spec": {"holderIdentity": ""}})  # sooner than it would lapse
        hook.refusing.clear()
        hook.posts.clear()
        serve("second")
        assert eventually(lambda: hook.lines("chat")) == ["team-a/a: attempt 1 succeeded"]


def test_busy_totals_outlast_the_servers_disk(lab, plane, kubelet, serve, open_backend):
    kubelet.add_node("gpu-0")
    lab.write("jobs", job("a"))
    lab.apply(K)
    began, copy = lab.json("usage", K)["since"], TotalsCopy.of(open_backend().api)
    readings = [Reading(began, [0, 0]), Reading(began + 0.01, [4000, 1000])]
    copy.write(BusyTotals([Account("team-a", "", "default", False)], readings))
    token = lab.run("token", "create", "--role", "read", K).stdout.strip()
    server = serve("only")
    served = ["--server", server.says(r"listening on (\S+)")[1], "--token", token]
    found = [eventually(lambda: (x := lab.json("usage", *served)["projects"][0])["busyHours"] and x)]
    plane.patch(f"{OURS}/configmaps/{BUSY_TOTALS}", {"binaryData": None})
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    found.append(lab.json("usage", K)["projects"][0])
    assert [each["busyHours"] / each["measuredHours"] for each in found] == pytest.approx(
        [0.25] * 2, rel=1e-3
    )


def test_a_first_revision_is_checked_too_and_a_state_folders_token_works(lab, kubelet):
    kubelet.add_node("gpu-0")
    lab.write("jobs", job("bare", image=None))
    token = lab.run("token", "create", "--role", "read").stdout.strip()
    with lab.start("serve", ".", K, "--listen", "127.0.0.1:0") as server:
        try:
            url = next(line for line in server.stdout if line.startswith("listening on")).split()[-1]
            status = ["status", "--server", url, "--token", token]
            assert "image" in eventually(lambda: lab.json(*status)["attempted"])["refusal"]
            assert lab.json(*status)["applied"] is None
        finally:
            server.terminate()
