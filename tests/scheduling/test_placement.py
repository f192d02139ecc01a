"""Which node and which GPUs a job gets."""

import pytest

from reconciler.model.plan import Start
from tests.support.clusters import Lab, reasons, starts, stops

REQUESTS = {
    "whole": {"gpus": 1},
    "memory": {"gpuMemory": "8Gi"},
    "metered": {"gpuMemory": "8Gi", "gpuCompute": "10%"},
    "instance": {"migProfile": "1g.10gb"},
    "cpu": {"cpu": 1},
}


def under(schedule, gpus=2, machine=(), **policy):
    lab = Lab().put("GpuPolicy", "p", schedule=schedule, **policy).projects(a=0)
    return lab.pool(gpus=gpus, machine=machine, gpuPolicy="p")


def placed(plan):
    return {each.job: each for each in plan.actions if isinstance(each, Start)}


def gpus(plan):
    return [start.placements[0].gpus for start in placed(plan).values()]


@pytest.mark.parametrize(
    ("schedule", "taken"),
    [
        ("default", "whole"),
        ("topology", "whole"),
        ("share", "memory"),
        ("cgpu", "memory"),
        ("core_mem", "metered"),
        ("mig", "instance"),
    ],
)
def test_a_policy_takes_its_own_kind_of_job_and_those_with_no_gpu(schedule, taken):
    lab = under(schedule, migProfiles=["1g.10gb"] if schedule == "mig" else None)
    for name, resources in REQUESTS.items():
        lab.job(f"a/{name}", 0, resources)
    assert set(starts(lab.plan())) == {f"a/{taken}", "a/cpu"}


@pytest.mark.parametrize(("placement", "expected"), [("binpack", [0, 0, 1]), ("spread", [0, 1, 0])])
def test_binpack_fills_the_fullest_gpu_and_spread_the_emptiest(placement, expected):
    lab = under("share", placement=placement).jobs("a", 3, resources={"gpuMemory": "40%"})
    assert gpus(lab.plan()) == [(gpu,) for gpu in expected]


def test_fractions_add_up_exactly():
    lab = under("share", 1, {"gpuMemory": "24Gi"}).put("Project", "a", limit=1)
    assert list(reasons(lab.jobs("a", 4, resources={"gpuMemory": "8Gi"}).plan())) == ["a/a4"]


def test_with_a_fraction_gpus_counts_distinct_gpus():
    plan = under("share").job("a/two", 2, {"gpuMemory": "10%"}).job("a/three", 3, {"gpuMemory": "10%"}).plan()
    assert gpus(plan) == [(0, 1)]


def test_the_charge_is_the_larger_of_memory_and_compute():
    lab = under("core_mem").job("a/m", 1, {"gpuMemory": "40Gi", "gpuCompute": "10%"})
    plan = lab.job("a/c", 1, {"gpuMemory": "8Gi", "gpuCompute": "30%"}).plan()
    assert {job: start.gpus for job, start in placed(plan).items()} == {"a/m": 0.5, "a/c": 0.3}


def test_a_job_is_checked_at_its_real_charge():
    lab = (
        under("share", 1, {"gpuMemory": "20Gi"}).pool("large", gpuPolicy="p").put("Project", "a", limit=0.25)
    )
    lab.jobs("a", 1, resources={"gpuMemory": "20Gi"}).apply()
    assert lab.running() == {"a/a1": ["large-0"]}


def test_a_mig_instance_takes_one_replica_and_is_charged_by_compute_slices():
    lab = under("mig", 1, migProfiles=["3g.40gb", "2g.20gb", "2g.20gb"])
    started = placed(lab.jobs("a", 3, gpus=0, resources={"migProfile": "2g.20gb"}).plan()).values()
    assert [(each.placements[0].instance, each.gpus) for each in started] == [(1, 0.285714), (2, 0.285714)]


def test_topology_takes_the_set_whose_slowest_link_is_fastest_then_the_highest_total():
    links = [{"gpus": [0, 1], "bandwidth": 900}, {"gpus": [3, 4, 5], "bandwidth": 100}]
    assert gpus(under("topology", 6, {"gpuLinks": links}).job("a/three", 3).plan()) == [(3, 4, 5)]
    assert gpus(under("topology", 6, {"gpuLinks": links}).job("a/two", 2).plan()) == [(0, 1)]
    assert gpus(under("topology", 6, {"gpuLinks": links[1:]}).job("a/four", 4).plan())[0][1:] == (3, 4, 5)


def test_cpu_and_memory_must_fit_too():
    lab = under("default", 8, {"cpu": 8, "memory": "32Gi"})
    lab.jobs("a", 3, resources={"cpu": 3}).jobs("a", 2, first=4, resources={"memory": "20Gi"})
    assert list(reasons(lab.plan())) == ["a/a3", "a/a5"]


def test_small_jobs_leave_whole_nodes_for_large_ones():
    lab = Lab().pool(count=2, gpus=4).projects(a=8).jobs("a", 4)
    lab.apply()
    assert starts(lab.job("a/big", 4).plan()) == ["a/big"]


def test_a_job_with_no_gpu_does_not_take_the_cpu_that_feeds_one():
    lab = Lab().pool(gpus=1, machine={"cpu": 8}).pool("host", gpus=0).projects(a=1)
    lab.job("a/etl", 0, {"cpu": 8}, priority=1).job("a/train", 1, {"cpu": 8}).apply()
    assert lab.running() == {"a/etl": ["host-0"], "a/train": ["gpu-0"]}


def test_a_gang_starts_whole_or_not_at_all_and_within_one_group():
    lab = Lab().pool("x", count=2).pool("y", quotaGroup="y").projects(a=0).job("a/gang", replicas=3)
    assert "don't fit within one quota group" in reasons(lab.plan())["a/gang"]


def test_same_label_keeps_a_gang_on_one_value():
    lab = (
        Lab()
        .pool("none", count=2)
        .pool("x", labels={"fabric": "x"})
        .pool("y", count=2, labels={"fabric": "y"})
    )
    lab.projects(a=0).job("a/gang", replicas=2, sameLabel="fabric").apply()
    assert lab.running() == {"a/gang": ["y-0", "y-1"]}


def test_a_job_that_matches_no_node_runs_nowhere_else():
    lab = Lab().pool(labels={"zone": "x"}).projects(a=1).job("a/j", constraints="zone=y")
    assert reasons(lab.plan()) == {"a/j": "no node can take it: 1 not `zone=y`"}


def test_a_toleration_permits_and_a_required_label_does_not():
    lab = Lab().pool(gpus=2, labels={"spot": "true"}, taints=["spot=true:NoSchedule"]).projects(a=2)
    plan = lab.job("a/required", requiredLabels=["spot=true"]).job("a/tolerant", tolerations=["spot"]).plan()
    assert reasons(plan) == {"a/required": "no node can take it: 1 tainted `spot=true:NoSchedule`"}


def test_prefer_no_schedule_is_the_last_choice():
    lab = Lab().pool("a", taints=["slow:PreferNoSchedule"]).pool("b").projects(a=2).jobs("a", 2)
    lab.apply()
    assert lab.running() == {"a/a1": ["b-0"], "a/a2": ["a-0"]}


def test_job_defaults_are_added_to_every_job():
    lab = Lab().pool("a").pool("b", labels={"type": "job"}, taints=["type=job:NoSchedule"]).projects(a=2)
    lab.put("Cluster", "lab", jobDefaults={"constraints": ["type=job"], "tolerations": ["type=job"]})
    lab.jobs("a", 2).apply()
    assert lab.running() == {"a/a1": ["b-0"]}


@pytest.mark.parametrize(("effect", "stopped"), [("NoExecute", [("a/plain", "taint")]), ("NoSchedule", [])])
def test_only_no_execute_stops_running_jobs(effect, stopped):
    lab = Lab().pool(gpus=2).projects(a=2).job("a/plain").job("a/tolerant", tolerations=["broken"])
    lab.apply()
    assert stops(lab.put("Node", "gpu-0", taints=[f"broken:{effect}"]).plan()) == stopped
