"""Outcomes that show only as time passes, played through the simulation."""

import pytest

from tests.support.clusters import DAY, HOUR, Lab
from tests.support.workloads import line, play

MACHINE = {"cpu": 64, "memory": "512Gi"}


def waits(played):
    return {each.job: each.start - each.arrival for each in played.jobs}


def departments(lab, **projects):
    """Each is (quota, parent)."""
    for name, (quota, parent) in projects.items():
        lab.put("Project", name, quota=quota, parent=parent)
    return lab


def test_room_held_for_a_memory_hog_blocks_no_job_that_could_reclaim_that_memory():
    lab = Lab().pool(gpus=8, machine=MACHINE).projects(a=7, b=1)
    modest = [line(f"a/j{n}", 600 * (n + 1), 30 * DAY, resources={"memory": "8Gi"}) for n in range(3)]
    waited = waits(play(lab, line("b/hog", 0, DAY, resources={"memory": "512Gi"}), *modest))
    assert set(waited.values()) == {0}


def test_room_held_on_a_departments_quota_blocks_no_job_within_its_own():
    lab = departments(
        Lab().pool(count=4, gpus=8), x=(8, None), a=(8, "x"), y=(24, None), b=(0, "y"), c=(24, "y")
    )
    jobs = line("a/long", 0, 30 * DAY, gpus=3), line("b/all", 10, 600, gpus=6, replicas=4)
    assert waits(play(lab, *jobs, line("a/next", HOUR, 600, gpus=4)))["a/next"] == 0


@pytest.mark.parametrize(("sibling_quota", "wait"), [(8, 0), (12, DAY)])
def test_a_quota_holds_while_a_sibling_borrows_unless_the_department_is_oversubscribed(sibling_quota, wait):
    lab = departments(Lab().pool(count=4, gpus=8), x=(24, None), a=(16, "x"), s=(sibling_quota, "x"))
    running = [line(f"{team}/j{n}", 0, 30 * DAY, gpus=8) for team in "sb" for n in range(2)]
    gang = line("a/gang", 2 * HOUR, 600, gpus=8, replicas=2)
    assert waits(play(lab.projects(b=0, c=8), *running, gang))["a/gang"] == wait


def test_a_stream_of_small_jobs_starves_no_large_job_that_has_no_gpu():
    lab = Lab().pool(gpus=8, machine=MACHINE).projects(a=0, b=0)
    stream = [line(f"a/j{n}", n * HOUR, 4 * HOUR + 1, gpus=0, resources={"cpu": 8}) for n in range(48)]
    large = line("b/large", 5 * HOUR, 600, gpus=0, resources={"cpu": 64})
    assert waits(play(lab, *stream, large))["b/large"] <= 4 * HOUR + 1


def test_a_job_that_lost_to_priority_reclaims_its_quota_with_no_news():
    lab = Lab().pool("p", 1, 8, labels={"t": "p"}).pool("q", 1, 8).projects(b=16, c=0)
    lab.put("Project", "b", minRuntime="1h")
    jobs = line("b/low", 0, DAY, gpus=8), line("c/borrower", 600, 30 * DAY, gpus=8)
    played = play(lab, *jobs, line("b/high", 600, 30 * DAY, gpus=8, priority=1, constraints="t=p"))
    assert {each.job: each.end for each in played.jobs}["b/low"] == HOUR + DAY


@pytest.mark.parametrize("half_life", ["1d", "7d"])
def test_past_use_makes_no_two_teams_take_turns_though_there_is_news_every_day(half_life):
    lab = Lab().fair_share(halfLife=half_life).pool(count=3, gpus=8).projects(a=0, b=0, z=0)
    jobs = [line(f"{team}/j{n}", at, None, gpus=8) for team, at in (("a", 0), ("b", DAY)) for n in range(3)]
    news = [line(f"z/n{day}", day * DAY, 60, gpus=0) for day in range(91)]
    displaced = {each.name: each.displaced for each in play(lab, *jobs, *news).projects}
    assert (displaced["a"], displaced["b"]) in ((1, 0), (2, 0))


@pytest.mark.parametrize("has_slots", [False, True])
def test_racks_of_mixed_nodes_stay_whole_for_a_gang_that_comes_later(has_slots):
    lab = Lab().pool(count=32, gpus=8, machine=MACHINE).pool("old", 4, 8, {"cpu": 48, "memory": "384Gi"})
    for at, name in enumerate([f"gpu-{n}" for n in range(32)] + [f"old-{n}" for n in range(4)]):
        lab.put("Node", name, labels={"rack": f"r{at % 4}"} | ({"slot": f"u{at // 4}"} if has_slots else {}))
    small = [line(f"a/j{n}", 100 + n, resources={"cpu": 20}) for n in range(16)]
    gang = line("b/gang", 200, 600, gpus=8, replicas=9, sameLabel="rack")
    assert waits(play(lab.projects(a=216, b=72), *small, gang))["b/gang"] == 0
