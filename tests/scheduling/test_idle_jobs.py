"""What a mark means to the scheduler. Every plan also goes through the checker."""

import pytest

from reconciler.model import events as e
from reconciler.planning.jobs import requests
from tests.support.clusters import DAY, HOUR, Lab, starts, stops


def lab_with(gpus=1, count=1, quota=1, **project):
    lab = Lab().pool(count=count, gpus=gpus).projects(b=0)
    lab.now += 400 * DAY
    return lab.put("Project", "a", quota=quota, idleTimeout="1h", **project)


def mark(lab, *job_ids):
    lab.after(2 * HOUR).commit(e.MarkedIdle(each, HOUR) for each in job_ids)
    return lab


def test_it_is_stopped_within_quota_but_only_for_a_job_that_then_starts():
    lab = mark(lab_with(gpus=2, quota=2).job("a/idle").job("a/busy"), "a/idle")
    assert "idle for 1h, so it may be stopped" in lab.explain("a/idle").job.reason
    assert not lab.job("b/large", gpus=2).apply().actions
    lab.delete("Job", "b/large")
    plan = lab.job("b/small").apply()
    assert (stops(plan), starts(plan)) == ([("a/idle", "idle")], ["b/small"])


@pytest.mark.parametrize("way_back", ["retry", "edit"])
def test_it_stays_stopped_until_somebody_wants_it(way_back):
    lab = mark(lab_with().job("a/idle", restart="always"), "a/idle").job("b/next")
    lab.apply()
    lab.exit("b/next")
    assert not starts(lab.after(40 * DAY).apply())
    found = lab.explain("a/idle")
    assert (found.job.state, found.suggestions) == (
        "suspended",
        ("`reconciler retry a/idle` queues it again",),
    )
    if way_back == "retry":
        lab.commit(requests.retry(lab.desired.jobs["a/idle"], lab.records, "ann", failed_only=False))
    else:
        lab.put("Job", "a/idle", run=2)
    assert starts(lab.apply()) == ["a/idle"]
    assert not lab.job("b/later").apply().actions


def test_its_children_wait_and_its_schedule_goes_on():
    lab = (
        lab_with()
        .job("a/daily", cron="0 2 * * *")
        .job("a/child", 0, after=[{"job": "daily", "when": "ended"}])
    )
    mark(lab.after(DAY), "a/daily").job("b/next")
    assert starts(lab.apply()) == ["b/next"]
    assert "its next run is due" in lab.explain("a/daily").job.reason
    assert starts(lab.after(DAY).apply()) == ["a/daily"]


def test_it_goes_before_a_borrower_that_would_lose_less_and_before_a_lower_priority():
    lab = lab_with(count=3).projects(c=1).job("a/idle", priority=5).job("a/low")
    mark(lab, "a/idle").job("b/young").after(61)
    assert stops(lab.job("c/owed").apply()) == [("a/idle", "idle")]


def test_a_node_is_cleared_of_an_idle_job_and_a_borrower_together():
    lab = mark(lab_with(gpus=2).projects(c=2).job("a/idle").job("b/borrows"), "a/idle")
    assert sorted(stops(lab.job("c/large", gpus=2).apply())) == [("a/idle", "idle"), ("b/borrows", "reclaim")]


def test_it_makes_way_under_the_limit_of_its_own_project():
    lab = mark(lab_with(count=2, limit=1).job("a/idle", priority=1), "a/idle")
    assert stops(lab.job("a/next").apply()) == [("a/idle", "idle")]


@pytest.mark.parametrize(
    "change",
    [
        lambda lab: lab.put("Job", "a/idle", preemptible=False),
        lambda lab: lab.put("Project", "a", minRuntime="1d"),
        lambda lab: lab.put("Project", "a", idleTimeout="3h"),
        lambda lab: lab.put("Project", "a", idleTimeout=None),
        lambda lab: lab.put(
            "Reservation", "r", project="a", gpus=1, start="1971-01-01T00:00Z", end="1972-01-01T00:00Z"
        ),
        lambda lab: lab.commit([e.IdleMarkLifted("a/idle", "busy")]),
        lambda lab: lab.report("gpu-0", ready=False),
    ],
)
def test_what_protects_it(change):
    lab = mark(lab_with().job("a/idle"), "a/idle").job("b/next")
    assert stops(lab.plan()) == [("a/idle", "idle")]
    change(lab)
    assert not stops(lab.plan())


def test_a_department_hands_its_timeout_down():
    lab = lab_with().put("Project", "b", parent="a").put("Project", "c", parent="a", idleTimeout=0)
    assert [lab.desired.projects[name].idle_timeout for name in "abc"] == [HOUR, HOUR, None]
