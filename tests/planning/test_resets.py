"""Which hooks a reset runs, and the ways out of a failed one."""

import pytest

from reconciler.model.events import ResetOrdered
from tests.support.clusters import Lab, story

STAGES = ["reset", "setup", "verify"]


def changing(count=1):
    """From `old` to `new`, not yet begun."""
    lab = Lab().pool(count=count, gpuPolicy="old").projects(a=1)
    for name, schedule in (("old", "cgpu"), ("new", "core_mem"), ("third", "share")):
        lab.put(
            "GpuPolicy", name, schedule=schedule, hooks={"setup": [f"add-{name}"], "reset": [f"drop-{name}"]}
        )
    lab.apply()
    return lab.put("NodePool", "gpu", gpuPolicy="new")


def last_order(lab):
    order = [event.order for event in lab.log if isinstance(event, ResetOrdered)][-1]
    return [(each.policy.reset[0], each.must_succeed) for each in order.undo], order.target.name


def node(lab):
    return lab.records.nodes["gpu-0"]


def is_in_service_under(lab, name):
    policy, record = lab.desired.policies[name], node(lab)
    found = record.policy, record.labels["gpu.schedule"], record.dirty, record.cordoned, record.failure
    return found == (policy, policy.schedule, None, False, None)


def test_the_old_policy_is_undone_by_its_recorded_hook_though_git_has_lost_it():
    lab = changing()
    lab.delete("GpuPolicy", "old")
    lab.settle()
    assert last_order(lab) == ([("drop-old", True)], "new")


def test_a_policy_that_is_rewritten_in_place_is_undone_by_its_old_hook():
    lab = changing().put("NodePool", "gpu", gpuPolicy="old")
    lab.put("GpuPolicy", "old", schedule="share", hooks={"reset": ["drop-share"]}).settle()
    assert last_order(lab) == ([("drop-old", True)], "old")


def test_a_node_is_recorded_as_dirty_with_the_order_to_run_hooks():
    lab = changing()
    lab.step()
    lab.answer("gpu-0")
    assert story(lab.step())[-1] == "reset gpu-0"
    assert node(lab).dirty is not None


@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_leaves_the_node_cordoned_and_holds_the_rollout_until_the_next_apply(stage):
    lab = changing(2)
    rest = lab.settle({"gpu-0": stage})
    assert story(rest) == ["cordon gpu-0", "drain gpu-0", "reset gpu-0"]
    assert rest.waits[0].reason == f"failed: the {stage} hook exited 3"
    assert (node(lab).cordoned, node(lab).labels["gpu.schedule"]) == (True, "cgpu")
    assert "it is tried again" in lab.plan().warnings[0]
    assert story(lab.settle(retry_up_to=lab.records.counters.serial))[-1] == "uncordon gpu-1"
    assert is_in_service_under(lab, "new")


def test_one_apply_tries_a_failed_node_once():
    lab = changing()
    lab.settle({"gpu-0": "setup"})
    again = lab.settle({"gpu-0": "setup"}, retry_up_to=lab.records.counters.serial)
    assert story(again) == ["drain gpu-0", "reset gpu-0"]


@pytest.mark.parametrize("stage", STAGES)
def test_a_revert_gets_through_from_a_failure_and_passes_over_reset_hooks(stage):
    lab = changing()
    lab.settle({"gpu-0": stage})
    lab.put("NodePool", "gpu", gpuPolicy="old").settle()
    half_done = [] if stage == "reset" else [("drop-new", False)]
    assert last_order(lab) == ([*half_done, ("drop-old", False)], "old")
    assert is_in_service_under(lab, "old")


@pytest.mark.parametrize("last", ["old", "third"])
@pytest.mark.parametrize("steps", range(5))
@pytest.mark.parametrize("answered", [False, True])
def test_the_end_does_not_depend_on_the_path(last, steps, answered):
    lab = changing().job("a/j", 1, {"gpuMemory": "1Gi"})
    for _ in range(steps):
        lab.answer("gpu-0")
        lab.step()
    if answered:
        lab.answer("gpu-0")
    lab.put("NodePool", "gpu", gpuPolicy=last).settle()
    assert is_in_service_under(lab, last)
    assert list(lab.running()) == ["a/j"]


@pytest.mark.parametrize(
    ("stage", "policy", "hooks", "undo"),
    [
        ("reset", "old", {"setup": ["add-old"], "reset": ["mended"]}, [("mended", True)]),
        (
            "setup",
            "new",
            {"setup": ["mended"], "reset": ["drop-new"]},
            [("drop-new", False), ("drop-old", True)],
        ),
        ("verify", "new", {"setup": ["add-new"], "reset": ["drop-new"], "verify": ["mended"]}, None),
    ],
)
def test_a_mended_hook_gets_through(stage, policy, hooks, undo):
    lab = changing()
    lab.settle({"gpu-0": stage})
    lab.put("GpuPolicy", policy, hooks=hooks).settle()
    assert undo is None or last_order(lab) == (undo, "new")
    assert is_in_service_under(lab, "new")


def test_a_reset_hook_can_be_mended_in_a_policy_that_was_rewritten_in_place():
    lab = changing().put("NodePool", "gpu", gpuPolicy="old").put("GpuPolicy", "old", schedule="share")
    lab.settle({"gpu-0": "reset"})
    lab.put("GpuPolicy", "old", hooks={"reset": ["mended"]}).settle()
    assert last_order(lab) == ([("mended", True)], "old")


def test_a_failing_reset_hook_of_a_half_set_up_policy_can_be_mended():
    lab = changing()
    lab.settle({"gpu-0": "setup"})
    lab.put("NodePool", "gpu", gpuPolicy="third").settle({"gpu-0": "reset"})
    lab.put("GpuPolicy", "new", hooks={"setup": ["add-new"], "reset": ["mended"]}).settle()
    assert last_order(lab) == ([("mended", True), ("drop-old", True)], "third")


def test_a_retry_undoes_what_the_failed_set_up_left():
    lab = changing()
    lab.settle({"gpu-0": "setup"})
    lab.settle(retry_up_to=lab.records.counters.serial)
    assert last_order(lab) == ([("drop-new", False), ("drop-old", True)], "new")


def test_the_result_of_an_earlier_order_is_not_taken_for_this_ones():
    lab = changing()
    lab.settle()
    lab.put("NodePool", "gpu", gpuPolicy="third")
    for _ in range(4):
        lab.step()
        lab.answer("gpu-0", hooks=False)
    assert node(lab).phase == "resetting"
