"""Silent and lost nodes, an administrator's cordon, a paused cluster, and resets that are tried again."""

import pytest
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.model import events as e
from reconciler.model.errors import ReconcilerError
from reconciler.model.node_reports import ReplicaStatus
from reconciler.planning.apply_event import record
from reconciler.planning.nodes.cordons import set_cordon
from reconciler.planning.world import World
from reconciler.reports.event_text import event_views
from reconciler.reports.explain import explain_node
from reconciler.reports.forecast import forecast
from tests.support.clusters import Lab, story


def cluster(count=2, **pool):
    return Lab().pool(count=count, **pool).projects(a=1, b=1)


def silence(lab, name):
    lab.report(name, ready=False, silent_since=lab.now)


def waiting(taken):
    return {each.node: each.reason for each in taken.waits}


def cordon(lab, name, on):
    records, events = lab.records.copy(), set_cordon(lab.observed, name, on)
    for event in events:
        record(records, event, lab.now)
    lab.observed = replace(lab.observed, records=records)
    return events


def test_a_gang_keeps_its_room_until_lost_after_and_then_moves_whole_at_no_cost():
    lab = cluster(3, lostAfter="2m").job("a/gang", replicas=2, restart="never")
    lab.settle()
    silence(lab, "gpu-0")
    lab.now += 119
    taken = lab.settle()
    assert (taken.actions, taken.wake_at, taken.waits[0].deadline) == ([], lab.now + 1, lab.now + 1)
    lab.now += 1
    taken = lab.settle()
    assert (story(taken), taken.actions[0].reason) == (["stop a/gang", "start a/gang"], "lost")
    job = lab.records.jobs["a/gang"]
    assert (sorted(lab.running()["a/gang"]), job.retries, job.refusals) == (["gpu-1", "gpu-2"], 0, 0)


def test_a_gang_whose_other_ranks_crash_before_the_node_is_lost_runs_again():
    lab = cluster(3).job("a/gang", replicas=2)
    lab.settle()
    silence(lab, "gpu-0")
    lab.exit("a/gang", 1)
    lab.settle()
    lab.now += 300
    lab.settle()
    assert (sorted(lab.running()["a/gang"]), lab.records.jobs["a/gang"].retries) == (["gpu-1", "gpu-2"], 0)


def test_never_keeps_the_one_copy_even_once_the_pool_is_deleted():
    lab = cluster(1, lostAfter="never").job("a/one")
    lab.settle()
    silence(lab, "gpu-0")
    lab.pool("other").now += 10**7
    assert "never" in waiting(lab.settle())["gpu-0"]
    lab.delete("NodePool", "gpu")
    lab.settle()
    assert lab.running() == {"a/one": ["gpu-0"]}


def test_a_node_that_is_heard_but_not_ready_is_never_lost():
    lab = cluster().job("a/one")
    lab.settle()
    lab.report("gpu-0", ready=False, problem="its disk is full")
    lab.now += 10**7
    assert waiting(lab.settle()) == {"gpu-0": "not ready: its disk is full"}
    assert lab.running() == {"a/one": ["gpu-0"]}


def test_a_node_that_returns_takes_no_job_until_its_old_copy_is_gone():
    lab = cluster(1).job("a/one")
    lab.settle()
    old = ReplicaStatus(lab.records.jobs["a/one"].attempt.serial, 0, "running")
    silence(lab, "gpu-0")
    lab.now += 300
    lab.put("Job", "a/one", run=2).settle()
    epoch = lab.records.counters.epoch
    lab.report("gpu-0", ready=True, silent_since=None)
    assert lab.step().events == []  # a report from before it knew that it was lost
    lab.report("gpu-0", replicas=(old,))
    assert "old jobs" in waiting(lab.settle())["gpu-0"] and lab.running() == {}
    lab.report("gpu-0", replicas=())
    lab.settle()
    assert (lab.running(), lab.records.counters.epoch) == ({"a/one": ["gpu-0"]}, epoch + 1)


def test_a_silent_node_counts_in_the_budget_until_it_is_lost():
    lab = cluster()
    lab.settle()
    silence(lab, "gpu-0")
    lab.put("GpuPolicy", "p", schedule="share").put("NodePool", "gpu", gpuPolicy="p")
    assert lab.settle().actions == []
    lab.now += 300
    assert "reset gpu-1" in story(lab.settle())


def test_maintenance_that_a_machine_doesnt_come_back_from_stops_the_rollout_until_it_is_cordoned():
    lab = cluster()
    lab.settle()
    lab.put("NodePool", "gpu", maintenance={"id": "1", "run": ["reboot"]})
    while lab.records.nodes["gpu-0"].phase != "resetting":
        lab.step()
        lab.answer("gpu-0", hooks=False)
    silence(lab, "gpu-0")
    lab.now += 3600
    taken = lab.settle()
    assert taken.actions == [] and "reconciler cordon gpu-0" in waiting(taken)["gpu-0"]
    cordon(lab, "gpu-0", True)
    assert "reset gpu-1" in story(lab.settle())


def test_an_administrators_cordon_outlives_a_transition_and_spends_no_budget():
    lab = cluster().job("a/one")
    lab.settle()
    log = [e.LoggedEvent(1, 0, event) for event in cordon(lab, "gpu-0", True)]
    assert [each.message for each in event_views(log)] == ["cordoned by an administrator"]
    assert cordon(lab, "gpu-0", True) == [] and lab.settle().actions == []
    lab.put("GpuPolicy", "p", schedule="topology").put("NodePool", "gpu", gpuPolicy="p").job("a/two")
    assert {"cordon gpu-0", "cordon gpu-1"} <= set(story(lab.step()))
    lab.settle()
    explained = explain_node(World(lab.desired, lab.observed, lab.now, CALENDAR), "gpu-0", "", ())
    assert (explained.node.cordoned, explained.node.schedule) == (True, "topology")
    assert "reconciler uncordon gpu-0" in explained.reason and list(lab.running().values()) == [["gpu-1"]]
    cordon(lab, "gpu-0", False)
    lab.settle()
    assert len(lab.running()) == 2


def test_a_node_can_be_cordoned_before_it_is_ours_and_an_unknown_one_cant():
    lab = cluster(1).job("a/one")
    cordon(lab, "gpu-0", True)
    lab.settle()
    assert (lab.records.nodes["gpu-0"].pool, lab.running()) == ("gpu", {})
    with pytest.raises(ReconcilerError, match="no node 'gpu0'") as error:
        cordon(lab, "gpu0", True)
    assert "gpu-0" in error.value.hint


def test_nothing_is_displaced_while_the_back_end_waits_for_a_node():
    lab = cluster(1, gpus=2).jobs("a", 2).pool("late")
    lab.report("late-0", ready=False)
    lab.settle()
    lab.job("b/one").observed = replace(lab.observed, paused="it waits for late-0")
    assert lab.settle().actions == []
    plan = forecast(lab.desired, lab.observed, lab.now, CALENDAR).plan
    assert "stop a/a2" in story(plan) and "it waits for late-0" in plan.warnings[0]
    lab.report("late-0", ready=True)
    lab.observed = replace(lab.observed, paused="")
    lab.settle()
    assert lab.counts() == {"a": 2, "b": 1} and all(each.attempts == 1 for each in lab.records.jobs.values())


def test_a_failed_reset_is_tried_again_at_ever_longer_intervals():
    lab = cluster(1)
    lab.settle()
    lab.put("GpuPolicy", "p", schedule="share").put("NodePool", "gpu", gpuPolicy="p")
    delays = []
    for _ in range(8):
        taken = lab.settle({"gpu-0": "setup"}, back_off=True)
        assert story(taken).count("reset gpu-0") == 1 and taken.waits[0].deadline == taken.wake_at
        delays.append(taken.wake_at - lab.now)
        lab.now = taken.wake_at
    assert delays == [30, 60, 120, 240, 480, 960, 1800, 1800]
    assert lab.step().events == []
    assert "uncordon gpu-0" in story(lab.settle(back_off=True)) and lab.records.nodes["gpu-0"].failures == 0
