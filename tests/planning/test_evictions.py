"""Other people's Pods: when a drain or a taint evicts them, and what a plan, an approval and the guard make of it."""

import pytest
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.model.node_reports import ForeignProcess, Guest
from reconciler.model.taints import Toleration
from reconciler.planning.nodes.drains import MOST_EVICTIONS
from reconciler.reports.forecast import forecast
from reconciler.reports.mass_removal import find_mass_removal
from tests.support.clusters import Lab, story

WEB = Guest("shop/web-1", owner="ReplicaSet shop/web")
BARE = Guest("shop/notebook", bare=True)


def shared(*guests, **job):
    lab = Lab().pool().projects(a=1).job("a/j", **job)
    lab.apply()
    lab.report("gpu-0", guests=guests)
    return lab


def roll_out(lab):
    return lab.put("NodePool", "gpu", maintenance={"id": "m", "run": ["true"]})


def plan_of(lab):
    return forecast(lab.desired, lab.observed, lab.now, CALENDAR).plan


def evicting(lab):
    return lab.records.nodes["gpu-0"].evicting


def test_pods_are_evicted_before_our_jobs_are_stopped():
    lab = roll_out(shared(WEB))
    assert story(plan_of(lab))[:4] == ["cordon gpu-0", "evict gpu-0", "stop a/j", "drain gpu-0"]
    lab.settle()
    assert (evicting(lab), list(lab.running())) == ((WEB.name,), ["a/j"])


@pytest.mark.parametrize(
    ("report", "preemptible", "cause"),
    [
        ({}, False, "jobs that aren't preemptible (a/j)"),
        ({"guests": (WEB, BARE)}, True, "Pods that nothing would recreate (shop/notebook)"),
        ({"foreign": (ForeignProcess(0, 0, "system/monitor"),)}, True, "GPU processes that aren't ours"),
    ],
)
def test_nothing_is_evicted_while_something_else_holds_the_drain(report, preemptible, cause):
    lab = roll_out(shared(WEB, preemptible=preemptible))
    lab.report("gpu-0", **report)
    assert story(plan_of(lab)) == ["cordon gpu-0"]
    assert cause in lab.settle().waits[0].reason
    assert not evicting(lab)


def test_evictions_are_called_off_when_the_drain_can_no_longer_finish():
    lab = roll_out(shared(WEB))
    lab.settle()
    lab.report("gpu-0", guests=(WEB, BARE))
    lab.settle()
    assert not evicting(lab)
    lab.report("gpu-0", guests=(WEB, replace(BARE, terminating=True)))
    lab.settle()
    assert evicting(lab) == (WEB.name,)


def test_a_pod_that_turns_up_before_the_reset_is_evicted_too():
    lab = roll_out(Lab().pool())
    while not (lab.records.nodes and lab.records.nodes["gpu-0"].phase == "resetting"):
        lab.step()
        lab.answer("gpu-0", hooks=False)
    lab.report("gpu-0", guests=(WEB,))
    assert story(lab.step()) == ["evict gpu-0"]


def test_a_pod_that_keeps_coming_back_is_not_evicted_for_ever():
    lab = roll_out(shared(*(replace(WEB, name=f"shop/old-{at}") for at in range(MOST_EVICTIONS))))
    lab.settle()
    lab.report("gpu-0", guests=(WEB,))
    assert "keep coming back" in lab.settle().waits[0].reason
    assert WEB.name not in evicting(lab)


def test_an_approval_covers_a_pods_replacement_and_no_other_pod():
    lab = roll_out(shared(WEB))
    approval = plan_of(lab).disruption()
    lab.report("gpu-0", guests=(Guest("shop/db-0", owner="StatefulSet shop/db"),))
    assert not lab.settle(approval=approval).actions
    assert approval.lacks(plan_of(lab).disruption()) == ["evict StatefulSet shop/db"]
    lab.report("gpu-0", guests=(replace(WEB, name="shop/web-2"),))
    lab.settle(approval=approval)
    assert evicting(lab) == ("shop/web-2",)


def test_a_no_execute_taint_evicts_the_pods_that_do_not_tolerate_it_and_needs_approval():
    lab = shared(BARE, replace(WEB, tolerations=(Toleration("broken"),)), tolerations=["broken"])
    lab.put("NodePool", "gpu", taints=["broken:NoExecute"])
    approval = plan_of(lab).disruption()
    assert approval.evictions == {BARE.name}
    assert not lab.settle(approval=replace(approval, evictions=frozenset())).actions
    assert story(lab.settle(approval=approval)) == ["relabel gpu-0", "evict gpu-0"]


def test_evicting_most_pods_trips_the_guard():
    lab = shared(*(replace(WEB, name=f"shop/web-{at}") for at in range(6)))
    last = lab.desired
    assert (
        "evicts 6 of the 6 Pods of others"
        in find_mass_removal(roll_out(lab).desired, last, lab.observed, CALENDAR).message
    )


def test_new_nodes_with_pods_on_them_take_turns():
    lab = roll_out(Lab().pool(count=2))
    for node in ("gpu-0", "gpu-1"):
        lab.report(node, guests=(WEB,))
    assert story(lab.settle()) == ["cordon gpu-0", "evict gpu-0"]


@pytest.mark.parametrize(
    ("is_job_removed", "steps"),
    [(True, ["stop", "relabel"]), (False, ["cordon", "stop", "drain", "relabel", "uncordon"])],
)
def test_a_node_with_nothing_to_undo_is_released_with_its_pods_left_alone(is_job_removed, steps):
    lab = shared(WEB, BARE)
    lab.report("gpu-0", foreign=(ForeignProcess(0, 0, "system/monitor"),))
    lab.delete("NodePool", "gpu")
    lab.delete("Job", *["a/j"] * is_job_removed)
    plan, world = forecast(lab.desired, lab.observed, lab.now, CALENDAR)
    assert [line.split()[0] for line in story(plan)] == steps
    assert (world.records.nodes, world.reports["gpu-0"].guests) == ({}, (WEB, BARE))
