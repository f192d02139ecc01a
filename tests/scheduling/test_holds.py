"""Room is held for a large job, so that small ones can't starve it."""

import gc
import weakref

import pytest

from reconciler.calendars import CALENDAR
from reconciler.reports.forecast import forecast
from tests.support.clusters import DAY, Lab, reasons, starts, stops


def crowded(**spec):
    """Four jobs of `a`, within its quota, fill a node for which b/big then waits."""
    lab = Lab().pool(gpus=4).projects(a=4, b=4).jobs("a", 4, **spec)
    lab.apply()
    lab.job("b/big", 4).apply()
    return lab


def test_under_an_endless_stream_of_small_jobs_a_gang_starts_in_bounded_time():
    lab = Lab().pool(count=2, gpus=4).projects(a=8, b=8).jobs("a", 12)
    lab.apply()
    lab.job("b/gang", 4, replicas=2).apply()
    for ended in range(1, 13):  # the four that were waiting are older than the gang, and within quota
        assert "b/gang" not in lab.running()
        lab.now += 60
        lab.exit(f"a/a{ended}")
        lab.jobs("a", 1, first=12 + ended).apply()
    assert list(lab.running()) == ["b/gang"]


def test_a_job_that_waits_behind_a_hold_is_told_so():
    lab = crowded()
    lab.exit("a/a1")
    assert reasons(lab.job("a/next").plan()) == {
        "a/next": "the free room is held for b/big",
        "b/big": "no room for 4 GPUs on the 1 node that it can use; room is being held for it",
    }


@pytest.mark.parametrize(("timeout", "started"), [("10m", ["a/short"]), ("2h", []), (None, [])])
def test_held_room_is_lent_to_a_job_whose_timeout_ends_in_time(timeout, started):
    lab = crowded(timeout="1h")
    lab.exit("a/a1")
    assert starts(lab.job("a/short", timeout=timeout).plan()) == started


def test_a_gang_may_borrow_held_room_for_some_of_its_replicas():
    lab = Lab().pool(count=2, gpus=4).projects(a=8, b=8).jobs("a", 8, timeout="1h")
    lab.apply()
    lab.job("b/big", 4).apply()
    for job_id in {nodes[0]: job_id for job_id, nodes in lab.running().items()}.values():
        lab.exit(job_id)
    lab.job("a/gang", replicas=2, timeout="10m").apply()
    assert sorted(lab.running()["a/gang"]) == ["gpu-0", "gpu-1"]


def test_held_room_is_not_lent_where_nobody_knows_when_the_holder_could_start():
    lab = crowded()
    lab.exit("a/a1")
    assert not starts(lab.job("a/short", timeout="1s").plan())


def test_the_older_hold_is_served_first():
    lab = crowded()
    lab.projects(aa=100).job("aa/big", 4).apply()
    for number in range(1, 5):
        lab.exit(f"a/a{number}")
        lab.apply()
    assert list(lab.running()) == ["b/big"]


def beside_idle_gpus(gpus):
    """`a` and `b` fill a node each. GPUs that neither can use keep both below their fair share."""
    lab = Lab().pool(count=2, gpus=gpus, labels={"new": "yes"}).pool("old", gpus=8).projects(a=gpus, b=gpus)
    for project in "ab":
        lab.jobs(project, gpus, constraints=["new"]).apply()
    lab.now += 3600
    return lab


def test_a_held_job_doesnt_start_at_the_cost_of_a_running_one_like_it():
    lab = beside_idle_gpus(2)
    for project in "ab":
        lab.jobs(project, 4, first=3, constraints=["new"]).apply()
    for ended, started in (("b/b1", "b/b3"), ("b/b2", "b/b4"), ("a/a1", "a/a3"), ("a/a2", "a/a4")):
        lab.now += 60
        lab.exit(ended)
        plan = lab.apply()
        assert (stops(plan), starts(plan)) == ([], [started])


@pytest.mark.parametrize("priority", [0, -1])
def test_a_held_job_beyond_quota_leaves_the_room_to_jobs_within_quota(priority):
    lab = beside_idle_gpus(4)
    lab.job("a/big", 2, constraints=["new"], priority=priority).apply()
    lab.jobs("b", 2, first=5, constraints=["new"]).apply()
    lab.exit("b/b1")
    lab.exit("b/b2")
    plan = lab.apply()
    assert (sorted(job for job, _ in stops(plan)), sorted(starts(plan))) == ([], ["b/b5", "b/b6"])


def test_nothing_is_held_behind_a_service_that_cant_be_displaced():
    lab = crowded(restart="always")
    assert lab.records.jobs["b/big"].hold is None


def test_nothing_is_held_for_a_project_at_its_fair_share():
    lab = Lab().pool(gpus=4).projects(a=2, b=2).jobs("a", 3).jobs("b", 2)
    lab.apply()
    assert not any(job.hold for job in lab.job("b/big", 4).records.jobs.values())
    lab.apply()
    assert not any(job.hold for job in lab.records.jobs.values())


@pytest.mark.parametrize("how", ["cordoned", "silent", "deleted", "suspended"])
def test_a_hold_ends_with_its_job_or_its_node(how):
    lab = crowded()
    assert lab.records.jobs["b/big"].hold.nodes == ("gpu-0",)
    if how == "cordoned":
        lab.put("Node", "gpu-0", state="cordoned")
    elif how == "silent":
        lab.report("gpu-0", ready=False)
    elif how == "deleted":
        lab.delete("Job", "b/big")
    else:
        lab.put("Job", "b/big", suspend=True)
    lab.apply()
    assert not any(job.hold for job in lab.records.jobs.values())


def test_two_jobs_that_reclaim_memory_in_two_groups_start_and_come_to_rest():
    lab = Lab().pool("p", 1, 4, {"memory": "32Gi"}).pool("q", 3, 4, {"memory": "32Gi"}, quotaGroup="other")
    lab.projects(a={"default": 2, "other": 1}, b={"default": 4, "other": 1})
    large = {"memory": "20Gi"}
    for job_id, gpus, resources, spec in [
        ("a/low", 3, large, {}),
        ("a/gang", 3, large, {"replicas": 3, "priority": 1}),
        ("a/high", 3, large, {"priority": 2}),
        ("b/small", 1, {}, {"priority": 1}),
        ("b/first", 1, large, {}),
        ("b/second", 1, large, {}),
    ]:
        lab.now += 10
        lab.job(job_id, gpus, resources, **spec).settle()
    assert {"b/first", "b/second"} <= lab.running().keys()
    assert not lab.step().events


def test_a_hold_keeps_nothing_of_a_past_step_alive():
    lab = crowded()
    world = forecast(lab.desired, lab.observed, lab.now, CALENDAR).world
    node_type = weakref.ref(world.state.nodes.by_name["gpu-0"].type)
    del world
    gc.collect()
    assert node_type() is None


def test_a_job_is_told_only_of_the_holds_that_keep_it_out():
    lab = Lab().pool(count=2, gpus=2).projects(b=0, c=3).put("Project", "a", quota=0, minRuntime="5m")
    lab.jobs("c", 3, preemptible=False).after(10).job("b/big", 2).after(2 * DAY)
    found = reasons(lab.job("a/j2").job("a/j5", 2).job("a/j10").plan())
    assert found["a/j2"] == "the free room is held for b/big"
    assert found["a/j10"] == "the free room is held for a/j5, b/big"
