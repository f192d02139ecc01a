"""A repo imported from a snapshot disrupts nothing, and its placeholders are never run or recorded."""

import msgspec
import pytest

from reconciler.calendars import CALENDAR
from reconciler.control.authoring.import_cluster import import_repo
from reconciler.control.inspecting.snapshots import read_snapshot, snapshot_of
from reconciler.model.errors import ReconcilerError
from reconciler.model.hardware import Hardware
from reconciler.model.policy import redact
from reconciler.planning.apply_event import record
from reconciler.planning.guards import refuse_mig_change
from reconciler.planning.nodes.cordons import set_cordon
from reconciler.planning.predict import with_simulated_nodes
from reconciler.repo.load import load
from reconciler.reports.forecast import forecast
from tests.support.clusters import Lab, reasons, starts, story
from tests.support.clusters_random import RandomLab, seeds

HOOKS = {"setup": ["install"], "reset": ["uninstall"], "verify": ["check"]}


def imported(observed, folder):
    import_repo("snapshot.json", msgspec.json.encode(snapshot_of(observed)), folder)
    loaded = load(folder)
    assert {each.code for each in loaded.diagnostics} <= {"placeholder"}
    return loaded.require()


def planned(desired, observed):
    refuse_mig_change(desired, observed)
    return forecast(desired, with_simulated_nodes(observed, desired), observed.at, CALENDAR)


def disruptions(plan):
    """Stops that follow from a failure or a timeout happen whatever the repo says."""
    chosen = [each for each in plan.actions if getattr(each, "is_chosen", True)]
    told = story(msgspec.structs.replace(plan, actions=chosen))
    return [each for each in told if each.startswith(("stop", "cordon", "drain", "reset", "start"))]


@pytest.fixture
def cluster():
    lab = Lab().projects(a=4, b=0)
    lab.put(
        "Cluster", "lab", labels={"site": "007"}, policyLabels={"schedule": "x/mode", "placement": "x/fill"}
    )
    lab.put("LabelSchema", "types", unknownKeys="allow", keys={"speed": {"type": "quantity", "unit": "gbps"}})
    lab.put("GpuPolicy", "iso", schedule="cgpu", placement="spread", computePolicy=2, hooks=HOOKS)
    lab.put("GpuPolicy", "sliced", schedule="mig", migProfiles=["3g.40gb", "1g.10gb"])
    lab.pool("iso", 2, 2, gpuPolicy="iso", quotaGroup="small", taints=["evict=no:NoExecute"])
    lab.pool("mig", 1, 1, gpuPolicy="sliced", rollout={"maxUnavailable": "50%", "ignoreProcesses": ["x*"]})
    lab.pool(
        "big", 3, 2, labels={"tier": "default", "speed": "200gbps"}, maintenance={"id": "1.10", "run": ["up"]}
    )
    lab.put("NodePool", "big", lostAfter="never").put("NodePool", "iso", lostAfter="1h")
    lab.put("Node", "big-2", labels={"tier": "no"}, taints=["slow:PreferNoSchedule"], state="drained")
    lab.job("a/gang", 2, replicas=2, constraints=["speed gt 10gbps", "site=007"], gracePeriod="5m")
    lab.job("b/part", 1, {"gpuMemory": "30Gi", "cpu": "0.5"}, tolerations=["evict"])
    lab.job("b/slice", 0, {"migProfile": "1g.10gb"})
    lab.apply()
    assert len(lab.running()) == 3
    return lab


def test_a_cluster_at_rest_is_left_exactly_as_it_is(cluster, tmp_path):
    cluster.put("NodePool", "iso", rollout={"window": {"cron": "0 22 * * 6", "duration": "6h"}}).apply()
    desired = imported(cluster.observed, tmp_path / "out")
    (path := tmp_path / "snapshot.json").write_bytes(msgspec.json.encode(snapshot_of(cluster.observed)))
    for observed in (cluster.observed, read_snapshot(path)):
        plan, world = planned(desired, observed)
        assert (plan.actions, plan.blocked, plan.warnings) == ((), (), ())
        assert world.records.nodes == observed.records.nodes
    assert desired.machines == cluster.desired.machines
    assert (desired.pools["big"].maintenance.id, desired.pools["iso"].quota_group) == ("1.10", "small")
    assert desired.policies["iso"].setup == redact(("install",))
    assert desired.nodes["big-2"] == cluster.desired.nodes["big-2"]
    for name, job in cluster.desired.jobs.items():
        assert desired.jobs[name].launch.command == ("<redacted>", job.run_hash)
        assert (desired.jobs[name].terms.request, desired.jobs[name].grace_period) == (
            job.terms.request,
            job.grace_period,
        )


def test_a_cordon_by_hand_is_neither_lifted_nor_written(cluster, tmp_path):
    for event in set_cordon(cluster.observed, "big-0", True):
        record(cluster.records, event, cluster.now)
    cluster.settle()
    desired = imported(cluster.observed, tmp_path)
    plan, world = planned(desired, cluster.observed)
    assert ("big-0" in desired.nodes, plan.actions) == (False, ())
    assert world.records.counters.operator_cordons == ("big-0",)


def test_going_back_to_the_originals_restarts_nothing(cluster, tmp_path):
    after = planned(imported(cluster.observed, tmp_path), cluster.observed).world.observed()
    assert planned(cluster.desired, after).plan.actions == ()


def test_a_finished_job_is_left_out_and_stays_finished_when_it_is_put_back(cluster, tmp_path):
    cluster.exit("b/slice")
    cluster.settle()
    result = import_repo("snapshot.json", msgspec.json.encode(snapshot_of(cluster.observed)), tmp_path)
    assert any("stay finished" in each and "b/slice" in each for each in result.warnings)
    after = planned(load(tmp_path).require(), cluster.observed).world.observed()
    assert "b/slice" not in after.records.jobs
    plan, world = planned(cluster.desired, after)
    assert (plan.actions, world.records.jobs["b/slice"].outcome) == ((), "succeeded")


@pytest.mark.parametrize("stage", [None, "reset", "setup"])
def test_a_rollout_under_way_goes_no_further(cluster, tmp_path, stage):
    cluster.put("GpuPolicy", "iso", schedule="core_mem", hooks=HOOKS | {"setup": ["install-2"]})
    cluster.put("NodePool", "big", maintenance={"id": "2", "run": ["up"]})
    if stage:
        cluster.settle(failing={"iso-0": stage, "iso-1": stage, "big-1": stage})
    else:
        cluster.step()
    assert any(each.cordoned for name, each in cluster.records.nodes.items() if name.startswith("iso"))
    assert disruptions(planned(imported(cluster.observed, tmp_path), cluster.observed).plan) == []


@pytest.mark.parametrize("seed", seeds(25))
def test_no_random_cluster_is_disrupted(seed, tmp_path):
    lab = RandomLab(seed)
    for number, _ in enumerate(lab.rounds(4)):
        if lab.chance.random() < 0.5:
            lab.settle()
        for _ in range(lab.chance.randrange(4)):
            lab.step()
            for name in lab.records.nodes:
                lab.answer(name, lab.chance.choice((None, None, "setup")), hooks=lab.chance.random() < 0.5)
        desired = imported(lab.observed, tmp_path / str(number))
        assert disruptions(planned(desired, lab.observed).plan) == []


def test_a_snapshot_from_before_the_first_apply_gives_pools_of_like_nodes(tmp_path):
    lab = Lab().pool("x", 2, 4).pool("y", 1, 1, {"gpuModel": "T4", "labels": {"gpu.schedule": "share"}})
    desired = imported(lab.observed, tmp_path)
    assert {name: pool.nodes for name, pool in desired.pools.items()} == {
        "a100": ("x-0", "x-1"),
        "t4-share": ("y-0",),
    }
    assert story(planned(desired, lab.observed).plan) == ["relabel x-0", "relabel x-1", "relabel y-0"]


def test_a_real_local_machine_is_not_replaced_by_a_simulated_one(tmp_path):
    lab = Lab().pool("x")
    lab.apply()
    real = msgspec.structs.replace(lab.observed.nodes["x-0"], hardware=Hardware(8000, 1 << 34))
    desired = imported(msgspec.structs.replace(lab.observed, nodes={"x-0": real}), tmp_path)
    assert (desired.machines, desired.pools["x"].nodes) == ({}, ("x-0",))


def test_a_newer_snapshot_is_refused(tmp_path):
    with pytest.raises(ReconcilerError, match=r"^standard input has format version 99"):
        import_repo("standard input", b'{"kind": "snapshot", "formatVersion": 99}', tmp_path)


def test_a_placeholder_job_never_starts():
    lab = Lab().pool().projects(a=1).job("a/x").put("Job", "a/x", command=["<redacted>", "f00d"])
    assert lab.desired.jobs["a/x"].run_hash == "f00d"
    assert [each.code for each in lab.load().diagnostics] == ["placeholder"]
    plan = planned(lab.desired, lab.observed).plan
    assert starts(plan) == []
    assert "placeholder" in reasons(plan)["a/x"]


def with_placeholders(lab):
    return lab.put("GpuPolicy", "iso", hooks={name: redact(tuple(hook)) for name, hook in HOOKS.items()})


def test_the_recorded_hook_undoes_a_policy_whose_hooks_are_placeholders(cluster):
    with_placeholders(cluster).settle()
    cluster.put("NodePool", "iso", gpuPolicy=None).settle()
    orders = [event.order for event in cluster.log if hasattr(event, "order")]
    assert [order.undo[-1].policy.reset for order in orders] == [("uninstall",)] * 2


@pytest.mark.parametrize(
    ("change", "blocked"),
    [
        (lambda lab: lab.put("GpuPolicy", "iso", computePolicy=3), ["iso-0", "iso-1"]),
        (
            lambda lab: lab.put("NodePool", "iso", maintenance={"id": "new", "run": ["up"]}),
            ["iso-0", "iso-1"],
        ),
        (lambda lab: lab.put("NodePool", "mig", maintenance={"id": "new", "run": ["<redacted>"]}), ["mig-0"]),
        (lambda lab: lab.put("SimulatedNode", "iso-9", gpus=1, labels={"x/mode": "cgpu"}), ["iso-9"]),
    ],
)
def test_no_transition_or_adoption_begins_with_a_placeholder(cluster, change, blocked):
    change(with_placeholders(cluster))
    plan, world = planned(cluster.desired, cluster.observed)
    assert (plan.actions, world.records.nodes) == ((), cluster.records.nodes)
    assert [each.node for each in plan.blocked if "placeholder" in each.reason] == blocked
