"""Whose job is next, and what keeps a GPU idle."""

import pytest

from reconciler.model.node_reports import ForeignProcess
from tests.support.clusters import Lab, reasons, starts, stops


def one_at_a_time(lab, count):
    order = []
    for _ in range(count):
        (job_id,) = lab.running()
        order.append(job_id)
        lab.now += 10
        lab.exit(job_id)
        lab.apply()
    return order


def test_two_equal_projects_take_turns_on_one_gpu_whoever_came_first():
    lab = Lab().pool().projects(a=0, b=0).jobs("a", 50)
    lab.apply()
    assert not stops(lab.jobs("b", 25).apply())
    assert [job_id[0] for job_id in one_at_a_time(lab, 60)] == ["a", "b"] * 25 + ["a"] * 10


def test_within_a_project_priority_then_first_seen_then_natural_order():
    lab = Lab().pool().projects(a=1).job("a/first", priority=9).job("a/z10").job("a/z2")
    lab.apply()
    lab.job("a/later").job("a/urgent", priority=1).apply()
    assert one_at_a_time(lab, 5) == ["a/first", "a/urgent", "a/z2", "a/z10", "a/later"]


def test_the_next_job_is_that_of_the_project_that_would_stand_lowest_with_it():
    lab = Lab().pool(gpus=8).projects(a=4, b=2).job("a/big", 3).job("b/small")
    assert starts(lab.plan()) == ["b/small", "a/big"]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ({"quota": 1, "weight": 1}, {"quota": 1, "weight": 2}, (3, 5)),
        ({"quota": 1}, {"quota": 3}, (2, 6)),
        ({"quota": 2, "weight": 0}, {"quota": 0}, (2, 6)),
        ({"quota": 0, "weight": 0}, {"quota": 0, "limit": 5}, (3, 5)),
    ],
)
def test_spare_gpus_go_by_weight(a, b, expected):
    lab = Lab().pool(gpus=8).put("Project", "a", **a).put("Project", "b", **b).jobs("a", 8).jobs("b", 8)
    lab.apply()
    assert (lab.counts()["a"], lab.counts()["b"]) == expected


def test_projects_are_compared_where_their_paths_part():
    lab = Lab().pool(gpus=8).projects(x=2, c=2).jobs("a", 8).jobs("b", 8).jobs("c", 8)
    lab.put("Project", "a", parent="x").put("Project", "b", parent="x").apply()
    assert lab.counts() == {"a": 2, "b": 2, "c": 4}


def test_a_limit_leaves_gpus_idle_and_counts_every_group():
    lab = Lab().pool("one", gpus=2).pool("two", gpus=2, quotaGroup="two").put("Project", "a", limit=3)
    assert reasons(lab.jobs("a", 4).plan()) == {
        "a/a4": "it would take a past its limit: 3 of 3 GPUs are in use"
    }
    lab.put("Project", "a", limit={"two": 1}).apply()
    assert sorted(lab.running().values()) == [["one-0"], ["one-0"], ["two-0"]]


def test_a_departments_limit_binds_its_projects_together():
    lab = Lab().pool(gpus=8).put("Project", "x", limit=4).jobs("a", 4).jobs("b", 4)
    lab.put("Project", "a", parent="x").put("Project", "b", parent="x").apply()
    assert lab.counts() == {"a": 2, "b": 2}


def test_lowering_a_limit_stops_nothing():
    lab = Lab().pool(gpus=4).projects(a=1).jobs("a", 4)
    lab.apply()
    assert not lab.put("Project", "a", limit=1).plan().actions


def test_a_job_that_can_never_fit_blocks_nobody():
    lab = Lab().pool(count=2, gpus=4).projects(a=8).job("a/huge", 5, priority=1).job("a/small")
    plan = lab.apply()
    assert starts(plan) == ["a/small"]
    assert [(each.reason, each.placeable) for each in plan.pending] == [
        ("no node can take it: 2 too small for 5 GPUs", False)
    ]
    assert lab.records.jobs["a/huge"].hold is None


def test_a_gpu_that_is_disabled_or_somebody_elses_is_taken():
    lab = Lab().pool(gpus=3).projects(a=3).jobs("a", 3).put("Node", "gpu-0", disabledGpus=[2])
    lab.report("gpu-0", foreign=(ForeignProcess(0, 77, "/usr/bin/Xorg"),))
    assert [each.placements[0].gpus for each in lab.apply().actions[1:]] == [(1,)]
    lab.put("NodePool", "gpu", rollout={"ignoreProcesses": ["Xorg"]})
    assert starts(lab.apply()) == ["a/a2"]


def test_a_job_that_fails_to_start_backs_off_and_the_next_gets_the_gpu():
    lab = Lab().pool().projects(a=1).jobs("a", 2)
    lab.apply()
    lab.exit("a/a1", None, state="refused", message="no such folder")
    plan = lab.apply()
    assert starts(plan) == ["a/a2"]
    assert reasons(plan) == {"a/a1": "backing off for 1s after its last attempt (no such folder)"}


def test_a_matrix_keeps_to_max_parallel():
    lab = Lab().pool(gpus=4).projects(a=4).job("a/sweep", matrix={"N": [1, 2, 3]}, maxParallel=2)
    assert reasons(lab.apply()) == {"a/sweep-n-3": "its matrix is at its maxParallel of 2"}
    lab.exit("a/sweep-n-1")
    assert starts(lab.apply()) == ["a/sweep-n-3"]


def test_jobs_that_arent_preemptible_start_only_within_quota():
    lab = Lab().pool(gpus=4).projects(a=2).jobs("a", 3, preemptible=False)
    assert "such jobs must stay within the quota: 2 of 2" in reasons(lab.plan())["a/a3"]
