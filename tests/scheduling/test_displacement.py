"""Reclaim and priority, and that no stop is wasted."""

import pytest

from reconciler.model.approval import Approval
from reconciler.model.plan import Stop
from tests.support.clusters import DAY, Lab, starts, stops, story


def applied(lab):
    lab.apply()
    lab.now += 100
    return lab


def test_the_defining_case():
    lab = applied(Lab().pool(count=2, gpus=2).projects(a=1, b=1).jobs("a", 4))
    assert lab.counts() == {"a": 4}
    plan = lab.jobs("b", 4).apply()
    assert story(plan) == ["stop a/a4", "stop a/a3", "start b/b1", "start b/b2"]
    assert [(each.reason, each.claimant) for each in plan.actions[:2]] == [
        ("reclaim", "b/b1"),
        ("reclaim", "b/b2"),
    ]
    lab.delete("Job", "b/b2")
    assert story(lab.apply()) == ["stop b/b2", "start b/b3"]
    lab.delete("Job", "a/a1")
    assert story(lab.apply()) == ["stop a/a1", "start a/a3"]


def test_idle_gpus_that_neither_can_use_hide_no_unfair_split():
    lab = (
        Lab().pool("wanted", gpus=8, labels={"fast": "yes"}).pool("idle", count=12, gpus=8).projects(a=1, b=1)
    )
    applied(lab.jobs("a", 8, constraints="fast")).jobs("b", 8, constraints="fast").apply()
    assert lab.counts() == {"a": 4, "b": 4}


def test_a_project_within_quota_is_never_reclaimed_from():
    lab = applied(Lab().pool(gpus=2).projects(a=2, b=2).jobs("a", 2))
    assert not lab.jobs("b", 1).plan().actions


@pytest.mark.parametrize(("quota", "stopped"), [(1, [("a/big", "reclaim")]), (0, [])])
def test_only_a_claimant_within_quota_takes_a_project_below_quota(quota, stopped):
    lab = applied(Lab().pool(gpus=4).projects(a=1, b=quota).job("a/big", 4))
    assert stops(lab.job("b/small").plan()) == stopped


def test_victims_come_from_the_project_of_highest_standing():
    lab = applied(Lab().pool(gpus=6).projects(a=1, b=1, c=1).jobs("a", 2).jobs("b", 4))
    assert [job_id[0] for job_id, _ in stops(lab.job("c/new").plan())] == ["b"]


def test_the_victim_has_the_lowest_priority_and_then_the_least_work():
    lab = applied(Lab().pool(count=3).projects(a=0, b=1).job("a/old"))
    applied(applied(lab.job("a/young")).job("a/youngest", priority=1))
    assert stops(lab.job("b/new").plan()) == [("a/young", "reclaim")]


def test_victims_come_from_nodes_that_the_claimant_can_use():
    lab = Lab().pool("x", labels={"zone": "x"}).pool("y").projects(a=0, b=1)
    applied(applied(lab.job("a/old", constraints="zone=x")).job("a/young"))
    assert stops(lab.job("b/new", constraints="zone=x").plan()) == [("a/old", "reclaim")]


def test_a_job_that_is_no_help_is_spared():
    lab = applied(Lab().pool(gpus=4).projects(a=0, b=3).job("a/big", 3, priority=1).job("a/small"))
    assert stops(lab.job("b/new", 3).plan()) == [("a/big", "reclaim")]


def test_an_attempt_that_fails_stops_nothing():
    lab = Lab().pool(count=4, gpus=3).projects(a=0, b=3, c=4)
    for node in range(4):
        lab.put("Node", f"gpu-{node}", labels={"at": str(node)}).job(f"c/c{node}", constraints=f"at={node}")
    applied(applied(lab).jobs("a", 8))
    assert not lab.job("b/whole", 3).plan().actions


def test_the_victim_does_not_get_the_freed_gpu_back():
    lab = applied(Lab().pool(gpus=8).projects(a=3, b=5).jobs("a", 4).job("b/one"))
    lab.job("b/four", 4)
    assert story(lab.step()) == ["stop a/a4"]
    assert not lab.job("a/eager", priority=0).step().actions
    assert story(lab.settle()) == ["start b/four"]


def test_room_frees_only_on_a_confirmed_exit():
    half = {"gpuMemory": "50%"}
    lab = Lab().put("GpuPolicy", "p", schedule="share").pool(gpuPolicy="p").projects(a=0, b=1)
    applied(lab.jobs("a", 2, resources=half)).jobs("b", 2, resources=half)
    assert story(lab.step()) == ["stop a/a2", "stop a/a1"]
    lab.now += 3600
    assert not lab.step().actions
    lab.exit("a/a1", 143, interrupted=True)
    assert story(lab.step()) == ["start b/b1"]


def test_a_gang_is_displaced_and_restarted_as_one():
    lab = applied(Lab().pool(count=2).projects(a=0, b=1).job("a/gang", replicas=2))
    (stop,) = [each for each in lab.job("b/new").apply().actions if isinstance(each, Stop)]
    assert stop.nodes == ("gpu-0", "gpu-1")
    lab.exit("b/new")
    lab.apply()
    assert lab.running() == {"a/gang": ["gpu-0", "gpu-1"]}


def test_a_gang_with_a_replica_on_a_silent_node_is_not_displaced():
    lab = applied(Lab().pool(count=2).projects(a=0, b=1).job("a/gang", replicas=2))
    lab.report("gpu-1", ready=False)
    assert not lab.job("b/new").plan().actions


def test_nothing_is_displaced_for_want_of_a_node_whose_label_is_being_put_back():
    lab = applied(Lab().pool(count=2).projects(a=0, b=1).job("a/running"))
    lab.report("gpu-1", carried_labels={"gpu.schedule": "cgpu"})
    assert story(lab.job("b/new").plan()) == ["relabel gpu-1", "start b/new"]


def test_a_sibling_reclaims_within_its_department():
    lab = Lab().pool(gpus=4).put("Project", "x").projects(c=2).jobs("a", 2).jobs("c", 2)
    applied(lab.put("Project", "a", parent="x", quota=1).put("Project", "b", parent="x", quota=1))
    assert stops(lab.jobs("b", 2).plan()) == [("a/a2", "reclaim")]


@pytest.mark.parametrize(("priority", "stopped"), [(1, [("a/old", "priority")]), (0, [])])
def test_only_a_strictly_higher_priority_displaces(priority, stopped):
    lab = applied(Lab().pool().projects(a=1).job("a/old"))
    assert stops(lab.job("a/new", priority=priority).plan()) == stopped


def test_priority_means_nothing_between_projects():
    lab = applied(Lab().pool().projects(a=1, b=1).job("a/old", priority=-5))
    assert not lab.job("b/new", priority=100).plan().actions


def test_priority_makes_way_under_a_limit():
    lab = applied(Lab().pool(count=2).put("Project", "a", limit=1).job("a/old"))
    assert story(lab.job("a/new", priority=1).plan()) == ["stop a/old", "start a/new"]


def test_priority_never_displaces_a_job_that_isnt_preemptible():
    lab = applied(Lab().pool().projects(a=1).job("a/old", preemptible=False))
    assert not lab.job("a/new", priority=9).plan().actions


@pytest.mark.parametrize("rival", [False, True])
def test_priority_may_grow_a_project_whoever_else_waits(rival):
    lab = Lab().pool("x", gpus=2, labels={"zone": "x"}).pool("y").projects(a=1, b=1, c=1)
    applied(lab.job("a/old", constraints="zone=x").job("c/firm", constraints="!zone"))
    if rival:
        lab.job("b/waiting", constraints="!zone")
    assert stops(lab.job("a/new", 2, priority=1).plan()) == [("a/old", "priority")]


def test_min_runtime_puts_off_a_reclaim_and_says_when_to_look_again():
    lab = applied(Lab().pool().put("Project", "a", minRuntime="10m").projects(b=1).job("a/old"))
    rest = lab.job("b/new").settle()
    assert (rest.actions, rest.wake_at) == ([], 1600)
    lab.now = 1600
    assert story(lab.plan()) == ["stop a/old", "start b/new"]


def test_the_newest_excess_over_a_lowered_quota_counts_as_preemptible():
    lab = applied(Lab().pool(gpus=2).projects(a=2, b=2).job("a/old", preemptible=False))
    applied(lab.job("a/newer", preemptible=False))
    (warning,) = lab.projects(a=1).apply().warnings
    assert warning.startswith("a/newer counts as preemptible")
    plan = lab.jobs("b", 2).plan()
    assert (stops(plan), plan.warnings) == ([("a/newer", "reclaim")], (warning,))


def test_jobs_that_arrive_together_are_not_started_and_then_displaced():
    """`a` ranks first by its small job, and starts the big one. b/one, within quota, takes that back."""
    lab = Lab().pool(gpus=4).projects(a=3, b=1).job("a/big", 4, priority=1).job("a/small").job("b/one")
    plan = lab.plan()
    assert (sorted(starts(plan)), stops(plan)) == (["a/small", "b/one"], [])


def test_a_stop_that_nobody_approved_is_not_made():
    lab = applied(applied(Lab().pool(count=2).projects(a=0, b=1).job("a/old")).job("a/young")).job("b/new")
    assert not lab.step(approval=Approval(frozenset(), frozenset())).actions
    assert story(lab.settle(approval=Approval(frozenset({"a/old"}), frozenset()))) == [
        "stop a/old",
        "start b/new",
    ]


def test_a_gang_that_stops_with_a_silent_replica_still_gives_up_its_other_room():
    lab = applied(applied(Lab().pool(count=3).projects(a=3).job("a/gang", replicas=2)).job("a/low"))
    lab.report("gpu-1", ready=False)
    lab.delete("Job", "a/gang")
    assert story(lab.job("a/high", priority=1).plan()) == ["stop a/gang", "start a/high"]


def test_no_job_is_displaced_where_sparing_another_frees_room_in_another_group():
    """b/first displaces a/one, which moves to `other`; b/second displaces a/two, which makes room for both."""
    lab = Lab().pool(gpus=3).put("Project", "a", quota=0).put("Project", "b", quota={"default": 2})
    applied(applied(lab.job("a/two", 2, priority=1)).job("a/one")).pool("other", quotaGroup="other")
    lab.put("Project", "a", quota={"other": 1}).job("b/first", preemptible=False).job("b/second")
    assert stops(lab.plan()) == [("a/one", "reclaim")]


@pytest.mark.parametrize("count", [4, 5, 7])
def test_jobs_that_fill_what_a_victim_leaves_do_not_undo_the_reclaim(count):
    lab = Lab().pool(gpus=8).projects(a=4, b=4).job("a/big", gpus=8)
    lab.apply()
    lab.jobs("b", count).apply()
    assert {job for job, record in lab.records.jobs.items() if record.attempt} == {
        f"b/b{n}" for n in range(1, count + 1)
    }


def test_no_job_is_stopped_beside_room_that_is_only_held():
    lab = Lab().pool(gpus=4).projects(a=2, b=1).jobs("b", 2)
    lab.apply()
    plan = lab.job("a/1big", gpus=4).job("a/2small").apply()
    assert [(type(each).__name__, each.job) for each in plan.actions] == [("Start", "a/2small")]
    assert lab.records.jobs["a/1big"].hold


def test_a_gang_of_gpu_shares_displaces_beside_a_job_that_is_still_exiting():
    """Both replicas need the GPU of the exiting job. One that avoids it leaves no room for the other."""
    lab = Lab().put("GpuPolicy", "p", schedule="share", placement="spread").projects(a=4, b=0)
    lab.pool(gpus=3, machine={"cpu": 12}, gpuPolicy="p").job("b/cpu", 0, {"cpu": 12})
    for name, share in enumerate(("75%", "75%", "50%", "50%")):
        applied(lab.job(f"a/j{name}", 1, {"gpuMemory": share}))
    lab.delete("Job", "a/j3")
    lab.job("a/gang", 2, {"gpuMemory": "25%", "cpu": 1}, replicas=2).apply()
    assert "a/gang" in lab.running()


def test_a_claim_that_rests_on_its_projects_loss_doesnt_outlive_the_sparing_of_that_job():
    """b/new takes a/big, so that a/new is within quota and takes c/big. That leaves room for b/new too."""
    lab = Lab().pool("x", gpus=3, labels={"zone": "x"}).pool("y", gpus=3).projects(a=1, b=1, c=0)
    lab.job("c/big", 3, constraints="zone=x").after(9 * DAY).job("a/big", 3).after(100)
    stopped = dict(stops(lab.job("b/new").job("a/new", constraints="zone=x").plan()))
    assert "a/big" in stopped
