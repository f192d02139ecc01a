"""`rollout.window`: a transition begins only inside it. The lab's clock begins on a Thursday."""

from reconciler.calendars import CALENDAR, SystemCalendar
from reconciler.reports.estimates.estimator import Estimator
from reconciler.reports.forecast import forecast
from reconciler.reports.mass_removal import find_mass_removal
from tests.support.clusters import DAY, HOUR, Lab, stops, story

WINDOW = {"window": {"cron": "0 22 * * 6", "duration": "6h"}}
OPENS = 2 * DAY + 22 * HOUR
UPGRADE = {"id": "driver", "run": ["upgrade"]}


def upgrading(count=2, **job):
    lab = Lab().pool(count=count, rollout=WINDOW).projects(a=count).job("a/long", **job)
    lab.settle()
    return lab.put("NodePool", "gpu", maintenance=UPGRADE)


def test_a_transition_waits_and_the_plan_says_what_it_will_stop():
    lab = upgrading()
    plan = lab.apply()
    assert plan.actions == ()
    assert (
        plan.blocked[0].reason
        == "maintenance driver: waits for its window, which opens Sat 1970-01-03 22:00 UTC"
    )
    (window,) = plan.windows
    assert (window.opens, window.closes, window.stops) == (OPENS, OPENS + 6 * HOUR, ("a/long",))
    assert lab.step().wake_at == OPENS
    lab.now = OPENS
    assert stops(lab.settle()) == [("a/long", "drain")]
    assert {each.maintenance_id for each in lab.records.nodes.values()} == {"driver"}


def test_a_job_that_ends_before_the_window_is_not_listed():
    assert upgrading(timeout="1d").plan().windows[0].stops == ()


def test_estimates_end_before_the_calendar_does():
    lab = upgrading(count=1).job("a/next", gpus=0, after="long").after(60)
    lab.put("NodePool", "gpu", maintenance=None)
    lab.put("Reservation", "far", project="a", gpus=1, start="2900-01-01", end="2999-01-01")
    lab.job("a/later", cron="0 0 1 1 *", gpus=0, after="long").apply()
    world, asked = forecast(lab.desired, lab.observed, lab.now, CALENDAR).world, []

    class Watched(SystemCalendar):
        def next_time(self, cron, zone, after):
            asked.append(after)
            return super().next_time(cron, zone, after)

    world.calendar = Watched()
    assert Estimator(world).starts(["a/next"])["a/next"].likely is None
    assert 0 < max(asked) < 20 * 365 * DAY


def test_a_new_node_is_set_up_at_once():
    lab = Lab().pool(rollout=WINDOW, maintenance=UPGRADE).projects(a=1).job("a/one")
    lab.settle()
    assert list(lab.running()) == ["a/one"]


def test_one_that_has_begun_is_finished_and_the_next_waits_a_week():
    lab = upgrading()
    lab.now = OPENS + 6 * HOUR - 1
    assert story(lab.step()) == ["cordon gpu-1"]
    lab.now += HOUR
    assert story(lab.settle()) == ["drain gpu-1", "reset gpu-1", "uncordon gpu-1"]
    assert lab.step().wake_at == OPENS + 7 * DAY


def test_a_failed_node_is_retried_outside_the_window():
    lab = upgrading(count=1)
    lab.now = OPENS
    lab.settle(failing={"gpu-0": "maintenance"})
    lab.now += DAY
    lab.settle(back_off=True)
    assert lab.records.nodes["gpu-0"].maintenance_id == "driver"


def test_until_then_nodes_take_any_job():
    lab = upgrading().job("a/firm", preemptible=False)
    assert lab.apply().windows[0].waits_for == ("a/firm",)


def test_drained_and_taints_do_not_wait():
    lab = upgrading().put("NodePool", "gpu", taints=["hot:NoSchedule"])
    assert story(lab.apply()) == ["relabel gpu-0", "relabel gpu-1"]
    assert story(lab.put("NodePool", "gpu", taints=None).apply()) == ["relabel gpu-0", "relabel gpu-1"]
    assert stops(lab.put("Node", "gpu-0", state="drained").apply()) == [("a/long", "drain")]


def test_a_cordon_stops_no_job_outside_the_window():
    lab = upgrading()
    assert story(lab.put("Node", "gpu-0", state="cordoned").settle()) == ["cordon gpu-0"]
    assert story(lab.put("Node", "gpu-0", state="active").settle()) == ["uncordon gpu-0"]


def test_a_job_that_will_not_end_in_time_prefers_other_nodes():
    lab = upgrading(count=3).pool("other", count=3).job("a/brief", timeout="1h").job("a/week", timeout="7d")
    lab.apply()
    assert (lab.running()["a/brief"], lab.running()["a/week"]) == (["gpu-1"], ["other-0"])


def test_a_window_does_not_hide_a_mass_removal():
    lab = Lab().pool(count=8, rollout=WINDOW).projects(a=8).jobs("a", 8).after(60)
    last = lab.desired
    lab.put("GpuPolicy", "shared", schedule="share").put("NodePool", "gpu", gpuPolicy="shared")
    assert "stops 8 of the 8" in find_mass_removal(lab.desired, last, lab.observed, CALENDAR).message
