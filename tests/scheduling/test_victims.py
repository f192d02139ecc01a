"""Of the jobs that may be displaced, those go that lose the least work."""

import random

import pytest

from benchmarks.victim_cases import random_case
from benchmarks.victims import compare
from reconciler.model.plan import Stop
from tests.support.clusters import DAY, HOUR, Lab, starts, stops


def test_a_minute_old_job_goes_before_a_nine_day_gang_of_a_project_that_stands_higher():
    lab = Lab().pool(count=3, gpus=8).projects(a=1, b=7, c=1).job("a/gang", 8, replicas=2)
    lab.job("b/old", 7).after(9 * DAY - 60).job("b/young").after(60)
    (stop,) = (each for each in lab.job("c/new").plan().actions if isinstance(each, Stop))
    assert (stop.job, stop.gpu_hours) == ("b/young", 0.017)
    stop = lab.put("Project", "b", quota=8).plan().actions[0]
    assert (stop.job, stop.gpu_hours) == ("a/gang", 3456)


def test_victims_of_several_projects_go_together_where_that_loses_less():
    lab = Lab().pool(gpus=4).projects(a=0, b=0, c=0, d=2).job("a/old", 2).after(DAY)
    lab.job("b/young").job("c/young").after(HOUR)
    assert sorted(stops(lab.job("d/new", 2).plan())) == [("b/young", "reclaim"), ("c/young", "reclaim")]


def test_one_older_job_goes_where_several_younger_would_lose_more():
    lab = Lab().pool(count=2, gpus=4).projects(a=0, b=4, c=3).job("a/old").job("c/own", 3).after(HOUR)
    lab.jobs("a", 4).after(2 * HOUR).delete("Job", "c/own")
    assert stops(lab.after(0).job("b/new", 4).plan()) == [("a/old", "reclaim")]


def test_a_projects_priorities_order_its_own_jobs_and_no_others():
    lab = Lab().pool(gpus=3).projects(a=0, b=0, c=1).job("a/low").after(HOUR).job("b/high", priority=9)
    lab.after(HOUR).job("a/high", priority=1).after(HOUR)
    assert stops(lab.job("c/new").plan()) == [("b/high", "reclaim")]


def test_borrowers_are_placed_so_that_a_whole_node_is_cheap_to_reclaim():
    lab = Lab().pool(count=2, gpus=4).projects(a=4, b=0, c=4)
    for number in (1, 2):
        lab.job(f"a/a{number}").after(HOUR).job(f"b/b{number}").after(HOUR)
    plan = lab.job("c/whole", 4).apply()
    assert "c/whole" in lab.running()
    assert len(stops(plan)) <= 2


@pytest.mark.parametrize("first", [0, 100])
def test_the_victims_are_those_that_an_exhaustive_search_finds(first):
    cases = {seed: random_case(seed) for seed in range(first, first + 100)}
    results = {seed: compare(case) for seed, case in cases.items()}
    assert not {seed: each.fault for seed, each in results.items() if each.fault}
    assert sum(bool(each.cheapest) for each in results.values()) > 30
    misses = [seed for seed, each in results.items() if each.is_miss]
    assert not [seed for seed in misses if cases[seed].claimant.replicas == 1]
    assert len(misses) <= 5


def test_a_node_is_cleared_by_priority_and_reclaim_together_only_within_quota():
    def stopped(quota):
        lab = Lab().pool(gpus=4).projects(a=quota, b=0).jobs("a", 2).job("b/borrowed", 2).after(DAY)
        return {job_id for job_id, _ in stops(lab.job("a/urgent", 4, priority=1).apply())}

    assert stopped(quota=4) == {"a/a1", "a/a2", "b/borrowed"}
    assert stopped(quota=1) == set()


def half_changes_hands(seed):
    """The GPUs stopped, where two projects fill 8 nodes and two more arrive that are owed 32. The plan is checked."""
    chance, lab = random.Random(seed), Lab().pool(count=8, gpus=8).projects(a=16, b=16, c=16, d=16)
    for projects in ("ab", "cd"):
        if projects == "cd":
            lab.after(HOUR)
        for n in range(40):
            lab.job(
                f"{chance.choice(projects)}/j{n}",
                chance.choice((1, 1, 1, 2, 4, 8)),
                priority=chance.randrange(3),
            )
    return sum(each.gpus for each in lab.plan().actions if isinstance(each, Stop))


def test_a_job_that_was_spared_again_and_again_still_goes_before_one_of_higher_priority():
    assert half_changes_hands(2) == 34


@pytest.mark.parametrize(("seed", "stopped"), [(8, 36), (9, 46), (16, 37)])
def test_a_large_reclaim_stops_no_job_that_the_room_left_at_its_end_would_spare(seed, stopped):
    assert half_changes_hands(seed) == stopped


@pytest.mark.parametrize(("seed", "stopped"), [(7, 37), (22, 38), (31, 36), (57, 35)])
def test_a_stop_is_taken_back_where_its_projects_later_claims_stay_within_quota(seed, stopped):
    assert half_changes_hands(seed) == stopped


def test_a_victim_whose_room_the_claimant_leaves_free_is_not_stopped():
    """The search counts on the GPU of b/low, as a/cpu goes only for its CPU. But that frees GPUs too."""
    lab = Lab().projects(a=8, b=6).pool(gpus=4, machine={"cpu": 16})
    lab.job("a/cpu", 2, resources={"cpu": 12}).job("a/other", resources={"cpu": 2})
    lab.job("b/low", resources={"cpu": 1}).after(HOUR)
    plan = lab.job("b/high", resources={"cpu": 4}, priority=1).plan()
    assert (stops(plan), starts(plan)) == ([("a/cpu", "reclaim")], ["b/high"])
