"""A change of policy: its order, its budget and its drains."""

import itertools

import pytest

from reconciler.model.approval import Approval
from reconciler.model.node_reports import ForeignProcess, ReplicaStatus
from reconciler.model.plan import Cordon
from tests.support.clusters import Lab, starts, stops, story

SCHEDULES = ["default", "topology", "share", "cgpu", "core_mem"]
UPGRADE = {"id": "driver-580", "run": ["upgrade"]}


def applied(lab):
    lab.apply()
    lab.now += 100
    return lab


def pool(count=1, **spec):
    return Lab().pool(count=count, gpus=2, **spec).projects(a=8)


def upgrading(lab):
    return applied(lab).put("NodePool", "gpu", maintenance=UPGRADE)


def cordons(plan):
    return [each.node for each in plan.actions if isinstance(each, Cordon)]


def passage(node):
    return [f"{verb} {node}" for verb in ("cordon", "drain", "reset", "relabel", "uncordon")]


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(SCHEDULES, 2)))
def test_any_mode_may_follow_any_other_one_node_at_a_time(old, new):
    lab = applied(pool(2, gpuPolicy="p").put("GpuPolicy", "p", schedule=old))
    before = {name: (node.policy, node.labels) for name, node in lab.records.nodes.items()}
    plan = lab.put("GpuPolicy", "p", schedule=new).apply()
    assert story(plan) == passage("gpu-0") + passage("gpu-1")
    assert (plan.actions[2].old, plan.actions[2].new) == (old, new)
    lab.put("GpuPolicy", "p", schedule=old).apply()
    assert {name: (node.policy, node.labels) for name, node in lab.records.nodes.items()} == before


def test_removing_the_policy_from_a_busy_pool_writes_default():
    lab = pool(gpuPolicy="p").put("GpuPolicy", "p", schedule="cgpu").job("a/j", 0, {"cpu": 1})
    plan = applied(lab).put("NodePool", "gpu", gpuPolicy=None).plan()
    assert story(plan) == ["cordon gpu-0", "stop a/j", *passage("gpu-0")[1:], "start a/j"]
    assert (plan.actions[4].set, plan.actions[4].remove) == ({"gpu.schedule": "default"}, ("gpu.placement",))


@pytest.mark.parametrize(
    ("change", "verbs"),
    [
        ({"computePolicy": 1}, ["cordon", "drain", "reset", "uncordon"]),
        ({"hooks": {"setup": ["new"]}}, ["cordon", "drain", "reset", "uncordon"]),
        ({"placement": "spread"}, ["relabel"]),
        ({"hooks": {"reset": ["new"], "verify": ["new"]}}, []),
    ],
)
def test_which_changes_are_transitions(change, verbs):
    lab = applied(pool(gpuPolicy="p").put("GpuPolicy", "p", schedule="cgpu"))
    assert story(lab.put("GpuPolicy", "p", **change).apply()) == [f"{verb} gpu-0" for verb in verbs]
    assert lab.records.nodes["gpu-0"].policy == lab.desired.policies["p"]


def test_maintenance_runs_once_for_each_id():
    lab = upgrading(pool())
    assert lab.apply().actions[2].maintenance == "driver-580"
    assert not lab.put("NodePool", "gpu", maintenance=UPGRADE | {"run": ["other"]}).apply().actions
    assert not lab.put("NodePool", "gpu", maintenance=None).apply().actions


@pytest.mark.parametrize(("budget", "at_once"), [(1, 1), (2, 2), ("50%", 2), ("10%", 1)])
def test_the_budget(budget, at_once):
    taken = upgrading(pool(5, rollout={"maxUnavailable": budget})).step()
    assert len(cordons(taken)) == at_once
    assert sum("waits for its turn" in each.reason for each in taken.waits) == 5 - at_once


def test_a_silent_node_spends_the_budget_and_is_not_cordoned():
    lab = upgrading(pool(2))
    lab.report("gpu-0", ready=False)
    plan = lab.plan()
    assert not plan.actions
    assert [each.reason for each in plan.blocked] == [
        "the node is not ready",
        "waits for its turn: maxUnavailable of gpu is 1, and out of service is gpu-0",
    ]


def test_a_node_that_is_already_out_goes_ahead_spends_nothing_and_stays_out():
    lab = upgrading(pool(2).put("Node", "gpu-1", state="cordoned"))
    assert cordons(lab.step()) == ["gpu-0"]
    assert lab.records.nodes["gpu-1"].phase == "draining"
    lab.apply()
    assert [(node.maintenance_id, node.cordoned) for node in lab.records.nodes.values()] == [
        ("driver-580", False),
        ("driver-580", True),
    ]


def test_new_idle_nodes_go_ahead_together():
    assert len(cordons(pool(3, gpuPolicy="p").put("GpuPolicy", "p", schedule="share").step())) == 3


def test_idle_nodes_go_first_then_those_that_lose_the_least_work():
    lab = Lab().pool(count=3).projects(a=3)
    for number in range(3):
        lab.put("Node", f"gpu-{number}", labels={"at": str(number)})
    applied(lab.job("a/old", constraints="at=0")).job("a/young", constraints="at=1")
    assert cordons(upgrading(lab).plan()) == ["gpu-2", "gpu-1", "gpu-0"]


def test_nodes_still_waiting_rank_last_and_take_only_preemptible_jobs():
    lab = upgrading(Lab().pool(count=3).pool("other").projects(a=8))
    lab.job("a/first", priority=2).job("a/firm", priority=1, preemptible=False).job("a/loose").step()
    assert lab.running() == {"a/first": ["other-0"], "a/loose": ["gpu-1"]}


def test_a_drained_job_queues_in_its_old_place():
    lab = upgrading(applied(Lab().pool().projects(a=1).job("a/old")).job("a/a-later"))
    assert starts(lab.plan()) == ["a/old"]


def test_a_drained_job_displaces_nobody_while_its_node_is_on_its_way_back():
    lab = applied(Lab().pool().pool("other").projects(a=1, b=0).job("a/j")).job("b/j")
    assert stops(upgrading(lab).plan()) == [("a/j", "drain")]


def test_a_drain_waits_for_jobs_that_arent_preemptible_and_stops_no_other_meanwhile():
    lab = upgrading(pool().job("a/firm", preemptible=False).job("a/loose"))
    rest = lab.settle()
    assert story(rest) == ["cordon gpu-0"]
    (wait,) = rest.waits
    assert "(a/firm); in 1h it times out" in wait.reason
    assert wait.deadline == rest.wake_at == lab.now + 3600
    lab.now += 3600
    rest = lab.settle()
    assert (rest.actions, "has timed out" in rest.waits[0].reason) == ([], True)
    lab.exit("a/firm")
    assert stops(lab.plan()) == [("a/loose", "drain")]


def test_evict_stops_them_at_the_timeout():
    lab = upgrading(
        pool(rollout={"onTimeout": "evict", "drainTimeout": "5m"}).job("a/firm", preemptible=False)
    )
    assert not stops(lab.apply())
    lab.now += 300
    plan = lab.plan()
    assert (stops(plan), starts(plan)) == ([("a/firm", "drain")], ["a/firm"])


def test_no_reset_follows_a_drain_that_timed_out_on_somebody_elses_process():
    lab = upgrading(pool(rollout={"onTimeout": "evict"}).job("a/loose"))
    lab.report("gpu-0", foreign=(ForeignProcess(1, 42, "python"),))
    lab.apply()
    lab.now += 7200
    plan = lab.plan()
    assert not plan.actions
    assert "timed out on GPU processes that aren't ours (python, pid 42)" in plan.blocked[0].reason


def test_only_the_nodes_own_report_from_after_the_cordon_ends_a_drain():
    lab = upgrading(pool())
    lab.step()
    assert not lab.step().actions
    lab.answer("gpu-0")
    lab.report("gpu-0", replicas=(ReplicaStatus(999, 0, "running"),))
    assert not lab.step().actions
    lab.report("gpu-0", replicas=())
    assert story(lab.step()) == ["drain gpu-0", "reset gpu-0"]


def test_node_states():
    lab = applied(pool().job("a/j"))
    assert story(lab.put("Node", "gpu-0", state="cordoned").job("a/next").apply()) == ["cordon gpu-0"]
    assert story(lab.put("Node", "gpu-0", state="drained").apply()) == ["stop a/j", "drain gpu-0"]
    assert story(lab.put("Node", "gpu-0", state="active").apply()) == [
        "uncordon gpu-0",
        "start a/j",
        "start a/next",
    ]


def test_a_cordon_set_in_mid_transition_survives_it():
    lab = upgrading(pool())
    lab.step()
    assert story(lab.put("Node", "gpu-0", state="cordoned").apply()) == ["drain gpu-0", "reset gpu-0"]
    assert lab.records.nodes["gpu-0"].cordoned


def test_a_waiting_node_gets_new_taints_at_once_and_labels_at_its_turn():
    lab = upgrading(pool(2)).put("NodePool", "gpu", labels={"driver": "580"}, taints=["old:NoSchedule"])
    lab.step()
    waiting = lab.records.nodes["gpu-1"]
    assert (len(waiting.taints), "driver" in waiting.labels) == (1, False)


def test_a_node_that_moves_needs_the_budget_of_both_pools():
    lab = pool(3, rollout={"maxUnavailable": 3}).put("GpuPolicy", "p", schedule="core_mem")
    applied(lab).put("NodePool", "gpu", nodes=None).put("NodePool", "new", nodes=["gpu-*"], gpuPolicy="p")
    assert story(lab.plan()) == passage("gpu-0") + passage("gpu-1") + passage("gpu-2")


def test_a_move_within_one_policy_is_a_relabel():
    lab = applied(pool().job("a/j")).put("NodePool", "gpu", nodes=None)
    plan = lab.put("NodePool", "new", nodes=["gpu-*"], quotaGroup="other").apply()
    assert [(each.old_pool, each.pool) for each in plan.actions] == [("gpu", "new")]
    assert {each.group: each.after for each in plan.projects} == {"default": 0, "other": 1}


def test_a_drain_in_progress_stops_only_approved_jobs():
    lab = upgrading(pool().job("a/firm", preemptible=False).job("a/loose"))
    lab.apply()
    lab.exit("a/firm")
    rest = lab.settle(approval=Approval(frozenset(), frozenset()))
    assert (rest.actions, rest.waits[0].reason) == ([], "draining: stopping a/loose has not been approved")


def test_a_node_keeps_its_promise_to_a_claimant_before_it_takes_its_turn():
    lab = Lab().pool(count=2).projects(a=0, b=1).put("Node", "gpu-1", labels={"fast": "yes"})
    upgrading(lab.job("a/j", constraints="fast")).job("b/j", constraints="fast")
    assert story(lab.step()) == ["cordon gpu-0", "stop a/j"]
    for _ in range(3):
        lab.answer("gpu-0")
        taken = lab.step()
    assert "waits for b/j to start" in taken.waits[0].reason
    assert story(lab.settle())[:2] == ["start b/j", "cordon gpu-1"]


def test_only_approved_nodes_are_cordoned_and_only_approved_jobs_stopped():
    lab = upgrading(Lab().pool(count=2).projects(a=2).jobs("a", 2))
    rest = lab.settle(approval=Approval(frozenset({"a/a1"}), frozenset({"gpu-1"})))
    assert not rest.actions
    assert [each.reason for each in rest.waits] == ["cordoning it has not been approved"] * 2
    lab.settle(approval=Approval(frozenset({"a/a2"}), frozenset({"gpu-1"})))
    assert [node.maintenance_id for node in lab.records.nodes.values()] == ["", "driver-580"]
    assert not any(node.cordoned for node in lab.records.nodes.values())
