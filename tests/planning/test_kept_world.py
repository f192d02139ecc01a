"""Cases where a world that is kept between steps could miss what a new one sees."""

import pytest

from reconciler.calendars import CALENDAR
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import end_attempt, predict
from reconciler.planning.step import advance
from reconciler.planning.world import World
from reconciler.reports.forecast import run_to_rest
from reconciler.scheduling import openings
from tests.support.clusters import Lab


def test_news_exposes_a_job_whose_claim_came_good_with_the_news_before():
    lab = Lab().pool(gpus=2).projects(a=0, b=0, c=2).jobs("a", 2).after(100).job("b/j")
    world = World(lab.desired, lab.observed, lab.now, CALENDAR)
    predict(world, advance(world, StepOptions())[0])
    world.change_jobs([lab.job("c/owed", 2).desired.jobs["c/owed"]], (), "second")
    run_to_rest(world, StepOptions())
    world.advance_to(world.now + 1)
    world.change_jobs((), (), "third")
    run_to_rest(world, StepOptions())
    assert world.records.jobs["c/owed"].attempt


def test_a_plan_rests_where_a_hold_is_made_anew_over_a_loan_from_the_old_one():
    lab = Lab().pool(gpus=2).projects(a=1, b=2, c=1).job("a/long").after(100).job("b/big", 2).after(100)
    lab.job("c/saves", checkpointEvery="30m").after(100).put("Job", "b/big", suspend=True).after(100)
    lab.exit("a/long")
    lab.put("Job", "b/big", suspend=None).apply()
    assert not lab.plan().actions


@pytest.mark.parametrize("few", [1, openings.FEW])
def test_a_holder_takes_room_that_is_held_for_a_younger_job_in_another_group(few, monkeypatch):
    monkeypatch.setattr(openings, "FEW", few)
    lab = Lab().pool("x", 1, 4).pool("y", 2, 4, quotaGroup="other", labels={"y": "1"}).projects(a=0, b=0, c=0)
    lab.job("c/x", 4, constraints="!y").job("c/y0", 4, constraints="y").job("c/y1", 4, constraints="y")
    lab.after(7200).job("a/older", 4).after(10).job("b/gang", 4, replicas=2, constraints="y").after(10)
    lab.job("b/teammates", 4, replicas=2, constraints="y", owner="bo").after(10)
    world = World(lab.desired, lab.observed, lab.now, CALENDAR)
    run_to_rest(world, StepOptions())
    assert [world.records.jobs[each].hold.group for each in ("a/older", "b/gang")] == ["default", "other"]
    world.advance_to(world.now + 100)
    run_to_rest(world, StepOptions())
    end_attempt(world, "c/y0", interrupted=False)
    run_to_rest(world, StepOptions())
    assert world.records.jobs["a/older"].attempt


def test_a_department_moves_up_when_a_job_ends_in_a_project_with_none_waiting():
    lab = Lab().pool(gpus=3).projects(x=0, y=0)
    for project, department in ("ax", "bx", "cy", "dy"):
        lab.put("Project", project, parent=department)
    lab.job("a/ends", 2).job("d/stays").after(7200).job("b/j").job("c/j").after(10)
    world = World(lab.desired, lab.observed, lab.now, CALENDAR)
    assert not run_to_rest(world, StepOptions())
    end_attempt(world, "a/ends", interrupted=False)
    assert [each.job for each in run_to_rest(world, StepOptions())] == ["b/j", "c/j"]
