"""The back end, where the cluster or another writer gets in its way."""

import time

import pytest
from msgspec.structs import replace

from reconciler.backends.kubernetes import api, blobs, state, statuses
from reconciler.backends.kubernetes.informer import Informer
from reconciler.backends.kubernetes.names import ANNOTATION, CORDON
from reconciler.backends.kubernetes.objects import KubeNode
from reconciler.control.applying.loop import take_step
from reconciler.model import events as e
from reconciler.model.desired import AppliedRevision, Cluster, DesiredState, Pool, Project, Revision
from reconciler.model.errors import ReconcilerError
from reconciler.model.policy import Maintenance, Policy
from reconciler.model.records import Placement, Records
from reconciler.model.taints import Taint, Toleration
from reconciler.planning.apply_event import record
from reconciler.planning.options import StepOptions
from reconciler.wire.outage import Outage
from tests.backends.harness import BackendDriver, blocked_until, job
from tests.backends.test_contract_replicas import SAVES_ON_TERM
from tests.support.cli import eventually
from tests.support.kube import LEASE, NODES, OURS, pod_path

pytestmark = pytest.mark.xdist_group("kubernetes")


def planner(driver, *jobs):
    """Takes a step of the real planner, and returns the job's record."""
    pools, projects = {"main": Pool("main", ("n*",))}, {"p": Project("p")}
    desired = DesiredState(
        Cluster("lab"), "1", pools=pools, projects=projects, jobs={each.id: each for each in jobs}
    )
    driver.backend.accept(AppliedRevision(desired, Revision("/repo"), 1.0), "")
    return lambda: take_step(driver.backend, desired, StepOptions())[0].records.jobs[jobs[0].id]


def test_a_taint_added_between_our_read_and_our_write_survives(driver, plane, monkeypatch):
    send, raced = driver.backend.api.send, []

    def race(method, path, *arguments, **options):
        if (method, path) == ("PATCH", f"{NODES}/n0") and not raced:
            raced.append(plane.patch(path, {"spec": {"taints": [{"key": "theirs", "effect": "NoSchedule"}]}}))
        return send(method, path, *arguments, **options)

    monkeypatch.setattr(driver.backend.api, "send", race)
    driver.commit(
        e.Relabelled("n0", "main", {}, (Taint("ours", "", "NoSchedule"),)), e.Cordoned("n0", "test")
    )
    driver.until(lambda: driver.report().serial == 2)
    assert raced and plane.taints("n0") == {"theirs", "ours", CORDON.key}
    driver.commit(e.Uncordoned("n0"))
    driver.until(lambda: driver.report().serial == 3)
    assert plane.taints("n0") == {"theirs", "ours"}


@pytest.mark.parametrize("obstacle", ["refused", "never starts"])
def test_a_half_created_gang_is_rolled_back(driver, plane, kubelet, monkeypatch, request, obstacle):
    gang = job("a", "sleep 600", replicas=2, request=replace(job("a", "true").terms.request, gpus=2))
    if obstacle == "refused":
        quota = {"hard": {"pods": "1"}}
        plane.post(f"{OURS}/resourcequotas", {"metadata": {"name": "one"}, "spec": quota})
        plane.patch(f"{OURS}/resourcequotas/one/status", {"status": quota | {"used": {"pods": "0"}}})
        request.addfinalizer(lambda: plane.delete(f"{OURS}/resourcequotas/one"))
    else:
        kubelet.frozen = {"n1"}
    step = planner(driver, gang)
    if obstacle == "never starts":
        driver.until(lambda: step() and plane.job_pods("Running"))
        monkeypatch.setattr(statuses, "START_SECONDS", 0)
        driver.until(lambda: any("deletionTimestamp" in pod["metadata"] for pod in plane.job_pods().values()))
        kubelet.frozen = set()
    ended = driver.until(lambda: (found := step()).refusals and found)
    assert (ended.attempt, ended.outcome, ended.retries) == (None, None, 0)
    assert ("exceeded quota" if obstacle == "refused" else "didn't start within") in ended.message
    assert ended.not_before and not plane.job_pods("Pending", "Running")


def test_an_image_that_cannot_be_pulled_is_a_refusal_with_its_cause(driver, plane, monkeypatch):
    a = job("a", "true", image="missing")
    driver.accept(a)
    driver.start(a)
    driver.until(lambda: "ImagePullBackOff" in driver.statuses(a)[0].message)
    monkeypatch.setattr(statuses, "STUCK_SECONDS", 0)
    [end] = driver.ends(a)
    assert (end.state, end.message) == ("refused", "ImagePullBackOff: not found")


@pytest.mark.parametrize("how", ["deleted", "evicted", "torn out"])
def test_a_job_that_somebody_else_stops_has_not_succeeded(driver, plane, kubelet, how):
    a = job("a", SAVES_ON_TERM)
    driver.accept(a)
    driver.start(a)
    driver.until_logged(a, "up")
    [pod] = plane.job_pods().values()
    if how == "evicted":
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod["metadata"]["name"]},
        }
        plane.post(f"{pod_path(pod)}/eviction", eviction)
    else:
        plane.delete(pod_path(pod)) if how == "deleted" else plane.remove_pod(pod)
    assert driver.ends(a)[0].state == "vanished"
    driver.backend.wait(0)
    assert len(kubelet.started) == 1 and not plane.job_pods("Pending", "Running")


def test_a_running_pod_gets_a_new_toleration_before_the_node_gets_the_taint(driver, plane):
    a = job("a", "sleep 600")
    driver.accept(a)
    driver.start(a)
    driver.until(lambda: plane.job_pods("Running"))
    driver.accept(replace(a, terms=replace(a.terms, tolerations=(Toleration("spot"),))))
    driver.commit(e.Relabelled("n0", "main", {}, (Taint("spot", "", "NoExecute"),)))
    driver.until(lambda: plane.taints("n0"))
    [pod] = plane.job_pods().values()
    assert {"key": "spot", "operator": "Exists"} in pod["spec"]["tolerations"]
    assert int(pod["metadata"]["resourceVersion"]) < int(plane.node("n0")["metadata"]["resourceVersion"])


def test_a_device_plugin_that_restarts_stops_no_job(driver, plane):
    step = planner(driver, job("a", "sleep 600"))
    driver.until(lambda: step() and plane.job_pods("Running"))
    for name in ("n0", "n1"):
        plane.patch(f"{NODES}/{name}", {"metadata": {"labels": {"nvidia.com/gpu.count": None}}})
        gone = {"nvidia.com/gpu": "0"}
        plane.patch(f"{NODES}/{name}/status", {"status": {"capacity": gone, "allocatable": gone}})
    driver.until(lambda: "nvidia.com/gpu.count" not in driver.report("n1").labels)
    assert step().attempt.stop is None
    assert len(driver.report().hardware.gpus) == 2


def test_gpus_that_the_node_does_not_offer_take_no_jobs(connect, plane):
    plane.patch(f"{NODES}/n0/status", {"status": {"allocatable": {"nvidia.com/gpu": "1"}}})
    faults = [gpu.fault for gpu in connect().observe().nodes["n0"].hardware.gpus]
    assert faults == ["", "the node doesn't offer it as nvidia.com/gpu"]


def test_time_slices_are_not_taken_for_limited_memory(connect, kubelet):
    for strategy in ("mps", "time-slicing"):
        labels = {"gpu.schedule": "cgpu", "nvidia.com/gpu.sharing-strategy": strategy}
        kubelet.add_node(strategy, resources={"nvidia.com/gpu.shared": "8"}, labels=labels)
    nodes = connect().observe().nodes
    assert (nodes["mps"].hardware.gpu_parts, nodes["mps"].hardware.gpus[0].fault) == (4, "")
    assert "under MPS" in nodes["time-slicing"].hardware.gpus[0].fault


def test_a_silent_nodes_job_moves_and_its_old_copy_ends_when_the_node_is_back(driver, plane, kubelet):
    def running_on():
        pods = plane.items(f"{OURS}/pods?fieldSelector=status.phase=Running")
        return sorted(pod["spec"]["nodeName"] for pod in pods)

    step = planner(driver, job("a", "sleep 600"))
    driver.until(lambda: step() and running_on() == ["n0"])
    kubelet.frozen = {"n0"}
    plane.set_ready("n0", "Unknown")
    driver.until(lambda: step() and running_on() == ["n0", "n1"])
    assert driver.records().nodes["n0"].lost
    kubelet.frozen = set()
    plane.set_ready("n0", "True")
    driver.until(lambda: step() and not driver.records().nodes["n0"].lost)
    assert (running_on(), step().retries) == (["n1"], 0)


def test_a_node_that_another_namespace_manages_is_left_alone(driver, plane):
    annotation = '{"version": 1, "namespace": "default", "store": "x", "serial": 9}'
    before = plane.patch(f"{NODES}/n0", {"metadata": {"annotations": {ANNOTATION: annotation}}})
    driver.until(lambda: driver.report().problem == "it is managed from the namespace default")
    step = planner(driver, job("a", "sleep 600"))
    driver.until(lambda: step() and plane.job_pods("Running"))
    assert (plane.node("n0"), list(driver.records().nodes)) == (before, ["n1"])


def test_no_hook_runs_beside_a_gpu_process_outside_any_pod(driver, kubelet, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '41, /usr/bin/python'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    kubelet.path = f"{tmp_path}:{kubelet.path}"
    driver.accept()
    status = driver.reset_end(driver.reset(Policy("p", setup=("touch", f"{tmp_path}/ran"))))
    assert (status.state, (tmp_path / "ran").exists()) == ("failed", False)
    assert "/usr/bin/python, pid 41" in status.message


def test_maintenance_may_reboot_the_node(driver, plane, tmp_path):
    driver.accept()
    run = ("sh", "-c", f"touch {tmp_path}/began; {blocked_until(tmp_path / 'down')}; kill -9 $$")
    order = driver.reset(maintenance=Maintenance("m", run))
    driver.until((tmp_path / "began").exists)
    (tmp_path / "down").touch()
    driver.until(lambda: plane.items(f"{OURS}/pods?fieldSelector=status.phase=Failed"))
    driver.backend.wait(0.1)
    assert driver.report().reset.state == "running"
    plane.patch(f"{NODES}/n0/status", {"status": {"nodeInfo": {"bootID": "second"}}})
    assert driver.reset_end(order).state == "done"


def test_a_deposed_leader_cannot_write_even_before_it_knows(connect, plane, monkeypatch):
    a, old, new = job("a", "sleep 600"), BackendDriver(connect()), BackendDriver(connect())
    monkeypatch.setattr(type(old.backend.election), "_renew", lambda self: None)  # as if it were frozen
    monkeypatch.setattr("reconciler.backends.kubernetes.lease._TRUSTED_FOR", 600)
    with old.backend.lease():
        old.accept(a)
        plane.patch(LEASE, {"spec": {"renewTime": "2000-01-01T00:00:00.000000Z"}})
        with new.backend.lease():
            new.commit(e.Cordoned("n1", "test"), *new.start_events(a, Placement("n0", (0,))))
            new.until(lambda: plane.job_pods("Running") and plane.taints("n1"))
            eventually(lambda: old.report().replicas and old.report("n1").serial)
            old.backend.wait(0)  # to it the Pod and the cordon are nobody's
            with pytest.raises(ReconcilerError, match="the lease has passed"):
                old.backend.commit([e.RepoChanged("stale")], 0.0, 0)
            assert "activeDeadlineSeconds" not in plane.job_pods("Running")[a.id, 0]["spec"]
            assert plane.taints("n1") == {CORDON.key}
            assert connect().observe().records == new.records()


def test_a_commit_whose_answer_is_lost_is_stored_once(driver, connect, monkeypatch):
    send, lost = driver.backend.api.open, []

    def lose(method, path, *arguments):
        response = send(method, path, *arguments)
        if method == "PUT" and "configmaps" in path and not lost:
            lost.append(response)
            raise Outage("the answer was lost")
        return response

    monkeypatch.setattr(driver.backend.api, "open", lose)
    driver.commit(e.RepoChanged("x"))
    driver.commit(e.RepoChanged("y"))
    assert lost and [each.event.content_hash for each in connect().events()] == ["x", "y"]


def test_an_expired_watch_lists_again_and_misses_nothing(connect, plane, kubelet):
    informer = Informer(connect().api, NODES, KubeNode, {}, lambda _: None)
    informer.load()
    plane.delete(f"{NODES}/n0")
    kubelet.add_node("n2")
    plane.patch(f"{NODES}/n2", {"metadata": {"labels": {"a": "b"}}})
    plane.forget_history()
    lists = plane.lists_served().count("nodes")
    informer.watch()
    try:
        eventually(lambda: {each.name for each in informer.items()} == {"n1", "n2"})
        kubelet.add_node("n3")
        eventually(lambda: len(informer.items()) == 3)
        assert plane.lists_served().count("nodes") == lists + 1
    finally:
        informer.close()


def test_a_list_whose_token_expires_starts_again(connect, monkeypatch):
    client, pages = connect().api, []
    send = client.send

    def expire(method, path, query):
        pages.append(query["continue"])
        if len(pages) == 2:
            raise api.ApiError("list", 410, b"")
        return send(method, path, query=query)

    monkeypatch.setattr(api, "PAGE", 1)
    monkeypatch.setattr(client, "send", expire)
    assert [each.name for each in client.list(NODES, KubeNode, {})[0]] == ["n0", "n1"]
    assert list(map(bool, pages)) == [False, True, False, True]


def test_a_large_state_is_sharded_and_its_history_bounded(driver, connect, plane, monkeypatch):
    monkeypatch.setattr(state, "HEAD_BYTES", 3000)
    monkeypatch.setattr(state, "KEPT_SEGMENTS", 2)
    monkeypatch.setattr(blobs, "SHARD_BYTES", 400)
    expected, terms = Records(), job("a", "true").terms
    for batch in range(12):
        events = [e.Submitted(f"p/{batch}-{n}", str(hash((batch, n))), terms) for n in range(10)]
        events += [e.Forgotten(f"p/{batch - 1}-0")] if batch else []
        driver.backend.commit(events, now := time.time(), expected.counters.serial)
        for event in events:
            record(expected, event, now)
        assert connect().observe().records == driver.records() == expected
    serials = [each.serial for each in connect().events()]
    assert serials[0] > 1 and serials == list(range(serials[0], expected.counters.serial + 1))
    head = state.ConfigMapStore(driver.backend.api).read().head
    assert len(head.base) > 1
    assert {each["metadata"]["name"] for each in plane.items(f"{OURS}/configmaps")} == {
        "reconciler-state",
        *head.shards(),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [({"data": {"version": "99"}}, "format version 99"), ({"binaryData": {"head": "AAAA"}}, "is damaged")],
)
def test_a_newer_or_damaged_state_is_refused(connect, plane, change, message):
    with connect().lease():
        pass
    plane.patch(f"{OURS}/configmaps/reconciler-state", change)
    with pytest.raises(ReconcilerError, match=message), connect().lease():
        pass


def test_a_state_of_version_1_is_read_as_it_is_and_the_first_write_upgrades_it(connect, plane):
    head, a, driver = f"{OURS}/configmaps/reconciler-state", job("a", "true"), BackendDriver(connect())
    with driver.backend.lease():
        driver.run(a)
        records = driver.records()
    plane.patch(head, {"data": {"version": "1"}})
    assert (connect().observe().records, plane.get(head)["data"]) == (records, {"version": "1"})
    with connect().lease():
        assert (connect().observe().records, plane.get(head)["data"]) == (records, {"version": "4"})
