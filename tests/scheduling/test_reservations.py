"""A Reservation guarantees GPUs for a time, and lends them otherwise."""

import pytest

from tests.support.clusters import DAY, HOUR, Lab, reasons, stops


def reserve(lab, name="paper", project="a", gpus=4, **spec):
    times = {"start": "1971-01-02", "end": "1971-01-03"}
    return lab.put("Reservation", name, project=project, gpus=gpus, **(times | spec))


BEFORE = 365 * DAY
START, END = BEFORE + DAY, BEFORE + 2 * DAY


def cluster(**quotas):
    lab = Lab().pool(count=2, gpus=4).projects(**({"a": 0, "b": 8} | quotas))
    lab.now = BEFORE
    return lab


def at(lab, now):
    lab.now = now
    return lab.apply()


def test_it_is_lent_until_it_starts_and_then_comes_ahead_of_quotas():
    lab = reserve(cluster()).jobs("b", 8)
    lab.apply()
    lab.jobs("a", 6)
    lab.apply()
    assert lab.step().wake_at == START
    assert lab.counts() == {"b": 8}
    assert len(stops(at(lab, START))) == 4
    assert lab.counts() == {"a": 4, "b": 4}
    assert not stops(at(lab, START + HOUR))


def test_what_is_unused_is_lent_and_taken_back_at_once():
    lab = reserve(cluster()).jobs("b", 8)
    at(lab, START)
    assert lab.counts() == {"b": 8}
    at(lab.job("a/late", gpus=2), START + HOUR)
    assert lab.counts() == {"a": 1, "b": 6}


def test_its_end_stops_nothing_by_itself():
    lab = reserve(cluster()).job("a/run", gpus=4, preemptible=False).jobs("b", 4)
    at(lab, START)
    assert not stops(at(lab, END + HOUR))
    assert lab.counts() == {"a": 1, "b": 4}
    assert stops(lab.jobs("b", 5).apply()) == [("a/run", "reclaim")]


def test_borrowers_go_before_jobs_within_quota():
    lab = reserve(cluster(b=4, c=0)).job("c/old", gpus=4)
    lab.apply()
    at(lab.job("b/new", gpus=4), START - 120)
    assert stops(at(lab.job("a/run", gpus=4), START)) == [("c/old", "reclaim")]


def test_it_is_never_lent_to_a_job_that_could_not_be_displaced_in_time():
    lab = reserve(cluster(), gpus=6).jobs("b", 4, preemptible=False)
    lab.job("b/brief", preemptible=False, timeout="1h").job("b/usual").apply()
    assert list(lab.running()) == ["b/b1", "b/b2", "b/brief", "b/usual"]
    assert "may not borrow the GPUs of the reservation paper" in lab.explain("b/b3").job.reason
    at(lab, END)
    assert "b/b4" in lab.running()


def test_min_runtime_counts_only_once_it_would_outlast_the_start():
    lab = reserve(cluster(), gpus=8).put("Project", "b", minRuntime="2h").job("b/early")
    lab.apply()
    at(lab.job("b/late"), START - HOUR)
    assert list(lab.running()) == ["b/early"]


def test_constraints_confine_it():
    lab = cluster(b=12).pool("fast", gpus=4, labels={"tier": "fast"}).jobs("b", 12)
    reserve(lab, constraints=["tier=fast"]).apply()
    at(lab.jobs("a", 6), START)
    assert [nodes for job, nodes in lab.running().items() if job.startswith("a/")] == [["fast-0"]] * 4


def test_it_adds_to_the_quota():
    lab = reserve(cluster(a=4, b=4)).jobs("b", 8)
    lab.apply()
    at(lab.job("a/gang", gpus=4, replicas=2), START)
    assert lab.counts() == {"a": 1}


def test_two_reservations_share_a_cluster():
    lab = reserve(reserve(cluster(b=0, c=8), gpus=2), "other", "b", gpus=6).jobs("c", 2, preemptible=False)
    at(lab.jobs("a", 8, preemptible=False).jobs("b", 8, preemptible=False), START)
    assert lab.counts() == {"a": 2, "b": 6}


def test_a_departments_projects_use_its_reservation():
    lab = cluster().put("Project", "team", parent="a").jobs("b", 8)
    reserve(lab).apply()
    at(lab.jobs("team", 8), START)
    assert lab.counts() == {"b": 4, "team": 4}


def test_the_plan_shows_whose_guarantee_it_cuts_into():
    (view,) = reserve(cluster(b=4, c=2)).plan().reservations
    assert [(each.group, each.short_by, each.quotas) for each in view.cuts] == [
        ("default", 2, {"b": 4, "c": 2})
    ]
    assert reserve(cluster(b=4)).plan().reservations[0].cuts == ()


def test_the_plan_shows_what_running_jobs_keep_from_it():
    lab = cluster().jobs("b", 6, preemptible=False).after(60)
    assert reserve(lab).plan().reservations[0].missing == 2


def test_it_makes_no_more_gpus_safe_than_it_names():
    lab = cluster(b=0, c=12).pool("fast", count=2, gpus=4, labels={"tier": "fast"})
    at(reserve(lab, constraints=["tier=fast"]).job("a/filler", gpus=4), START)
    lab.job("a/away", gpus=4, preemptible=False, constraints=["tier!=fast"])
    assert "quota" in reasons(at(lab, START + HOUR))["a/away"]
    at(lab.job("a/run", gpus=4, preemptible=False), START + 2 * HOUR)
    assert lab.running()["a/run"][0].startswith("fast")
    assert stops(at(lab.jobs("c", 3, gpus=4), START + 3 * HOUR)) == [("a/filler", "reclaim")]


def test_reservations_that_follow_each_other_keep_the_same_gpus():
    lab = cluster(b=0, c=4).job("a/one", gpus=3).job("b/one", gpus=3).after(60)
    reserve(reserve(lab), "later", "b", start="1971-02-01", end="1971-02-02")
    lab.job("c/run", gpus=4, preemptible=False).apply()
    assert "c/run" in lab.running()


def test_the_loop_wakes_when_a_min_runtime_no_longer_stands_in_the_way():
    lab = cluster(b=4, c=4).put("Project", "b", minRuntime="2h").job("b/first", gpus=2)
    at(lab, START - HOUR)
    at(reserve(lab).job("c/run", gpus=4, preemptible=False), START)
    assert "c/run" not in lab.running()
    at(lab, lab.step().wake_at)
    assert (lab.now, "c/run" in lab.running()) == (START + HOUR, True)


def test_a_job_that_is_not_preemptible_takes_the_place_of_its_projects_other_jobs():
    lab = reserve(cluster()).job("a/notebook")
    at(lab, START)
    at(lab.job("a/run", gpus=4, preemptible=False), START + HOUR)
    assert list(lab.running()) == ["a/notebook", "a/run"]

    lab = reserve(cluster()).job("a/filler", gpus=3).job("b/one", gpus=4).job("b/two")
    at(lab, START)
    lab.job("a/run", gpus=3, preemptible=False)
    assert "no room" in reasons(at(lab, START + HOUR))["a/run"]
    assert stops(lab.put("Job", "a/run", priority=1).apply()) == [("a/filler", "priority")]


def stops_in_an_hour(lab):
    """With news all the time, as on a busy cluster."""
    return [
        each
        for minutes in range(0, 60, 10)
        for each in stops(at(lab.job("b/news", 0, run=minutes), START + 60 * minutes))
        if each[0] != "b/news"
    ]


@pytest.mark.parametrize(("gpus", "stopped"), [(4, []), (1, [("a/run", "reclaim")])])
def test_jobs_that_need_quota_and_reservation_together_do_not_take_turns(gpus, stopped):
    lab = Lab().pool(gpus=4).projects(a=3, b=3).job("a/run", gpus=4)
    at(reserve(reserve(lab, "first", gpus=1), "second", "b", gpus=1), BEFORE)
    assert stops_in_an_hour(lab.job("b/run", gpus=gpus)) == stopped


def test_nor_does_such_a_job_with_one_that_reclaims_its_cpu():
    lab = Lab().pool(gpus=4, machine={"cpu": 8}).projects(a=1, b=2).job("a/run", 2, {"cpu": 8})
    at(reserve(lab, gpus=1), START - HOUR)
    assert stops_in_an_hour(lab.job("b/run", 2, {"cpu": 2})) == []


def test_nor_with_one_that_reclaims_from_its_department():
    lab = Lab().pool(gpus=4).projects(x=1, b=3).put("Project", "a", quota=3, parent="x").job("a/run", gpus=4)
    at(reserve(lab, gpus=1), START - HOUR)
    assert stops_in_an_hour(lab.job("b/run", gpus=3)) == [("a/run", "reclaim")]


def test_a_promise_is_taken_back_once_the_job_would_no_longer_end_in_time():
    lab = reserve(cluster(c=0), gpus=8).job("c/slow", gpus=4, replicas=2)
    at(lab, START - 2 * HOUR)
    lab.job("b/brief", gpus=4, preemptible=False, timeout="110m").step()
    assert lab.records.jobs["b/brief"].claim
    at(lab, START - HOUR)
    assert "b/brief" not in lab.running()


def test_free_room_in_another_group_comes_before_a_stop():
    lab = cluster(b={"default": 8}).jobs("b", 8).after(60).pool("spare", gpus=4, quotaGroup="other")
    assert not stops(at(reserve(lab).job("a/run", gpus=4), START))
    assert lab.running()["a/run"] == ["spare-0"]


def test_the_unused_part_of_it_does_not_make_up_for_an_overfull_quota():
    """A claim that rested on that was made and dropped for ever."""
    lab = Lab().pool(gpus=8).put("Project", "dept", quota=3).put("Project", "a", quota=3, parent="dept")
    lab.now = 400 * 86400
    lab.put("Project", "b", parent="dept").job("a/firm", 3, preemptible=False).after(100)
    lab.put("Reservation", "r", project="b", gpus=4, start="1971-01-01T00:00Z", end="1972-01-01T00:00Z")
    lab.put("Project", "dept", quota=2).put("Project", "a", quota=2).job("b/firm", preemptible=False)
    assert not lab.settle().actions


def test_a_stop_is_not_taken_back_where_a_claim_rests_on_the_reservation_that_it_freed():
    """Or the project would keep its whole reservation, and have another project's quota besides."""
    lab = reserve(Lab().projects(a=8, b=4))
    lab.now = START
    for name in "xy":
        lab.pool(name, gpus=4, labels={name: "1"})
    lab.job("a/fills-it", 4, constraints="x").job("b/within-quota", 4, constraints="y").after(HOUR)
    plan, _, violations = lab.job("a/j", 3, constraints="y").job("a/urgent", priority=1).checked_forecast()
    assert {each.name: each.after for each in plan.projects}["a"] == 4
    assert {each.rule for each in violations} <= {"wasted stop"}  # the checker doesn't see what rests on it
