"""Quota is delivered at once: through held room, and through borrowed CPU and memory."""

from statistics import mean

import pytest
from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.reports.forecast import forecast
from tests.support.clusters import DAY, HOUR, Lab, reasons, starts, stops
from tests.support.workloads import by_job, line, play

MACHINE = {"cpu": 64, "memory": "512Gi"}


def test_room_held_for_a_job_beyond_quota_doesnt_block_one_within_quota():
    lab = Lab().pool(count=4, gpus=8).projects(a=32, b=0)
    played = play(
        lab, line("a/long", 0, 30 * DAY), line("b/all", 10, 600, gpus=8, replicas=4), line("a/next", 20, 600)
    )
    assert by_job(played, "start") == {"a/long": 0, "a/next": 20, "b/all": 30 * DAY}


def test_room_held_for_an_older_job_within_quota_blocks_one_within_quota():
    lab = Lab().pool(count=4, gpus=8).projects(a=32, b=32).job("a/long").after(10)
    lab.job("b/all", 8, replicas=4).after(10)
    plan = lab.job("a/next").apply()
    assert (starts(plan), reasons(plan)["a/next"]) == ([], "the free room is held for b/all")
    lab.exit("a/long")
    assert starts(lab.apply()) == ["b/all"]


def test_a_job_within_quota_takes_held_room_only_if_there_is_no_other():
    lab = Lab().pool(count=2, gpus=8, labels={"fast": "yes"}).pool("slow").projects(a=16, b=0)
    lab.job("a/long", constraints="fast").after(10).job("b/all", 8, replicas=2).after(10)
    assert lab.records.jobs["b/all"].hold
    lab.job("a/next").after(10).job("a/last").apply()
    assert (lab.running()["a/next"], lab.running()["a/last"][0][:3]) == (["slow-0"], "gpu")


def test_a_job_that_fails_in_one_group_still_has_its_turn_in_another():
    lab = Lab().pool("p").pool("q", quotaGroup="other").projects(a={"default": 1}, b={"default": 1})
    played = play(lab, line("a/first", 0, 1000), line("b/second", 100, 10))
    assert by_job(played, "start") == {"a/first": 0, "b/second": 100}


def full_of_cpu_jobs(**spec):
    lab = Lab().pool(gpus=8, machine=MACHINE).projects(a=8, b=0)
    return lab.jobs("b", 4, gpus=0, resources={"cpu": 16}, **spec).after(HOUR)


@pytest.mark.parametrize(("cpu", "victims"), [(8, 1), (32, 2), (64, 4)])
def test_a_gpu_job_within_quota_reclaims_as_much_borrowed_cpu_as_it_needs(cpu, victims):
    plan = full_of_cpu_jobs().job("a/train", 8, {"cpu": cpu}).plan()
    assert ([reason for _, reason in stops(plan)], starts(plan)) == (["reclaim"] * victims, ["a/train"])


@pytest.mark.parametrize(
    ("quota", "gpus", "cpu"),
    [(4, 8, 8), (8, 1, 9), (8, 0, 8)],
    ids=["beyond quota", "beyond its own share", "with no GPU"],
)
def test_other_jobs_reclaim_no_cpu(quota, gpus, cpu):
    assert not full_of_cpu_jobs().projects(a=quota).job("a/train", gpus, {"cpu": cpu}).plan().actions


def test_cpu_is_not_reclaimed_from_a_job_that_isnt_preemptible():
    assert not full_of_cpu_jobs(preemptible=False).job("a/train", 8, {"cpu": 8}).plan().actions


def test_memory_beyond_a_jobs_share_is_borrowed_even_within_quota():
    lab = Lab().pool(gpus=8, machine=MACHINE).projects(a=7, b=1).job("b/hog", 1, {"memory": "512Gi"})
    plan = lab.after(HOUR).jobs("a", 7, resources={"memory": "64Gi"}).apply()
    assert (stops(plan), lab.counts()) == ([("b/hog", "reclaim")], {"a": 7})


def test_a_job_that_borrows_only_memory_is_not_stopped_for_its_gpus():
    lab = Lab().pool(gpus=8, machine=MACHINE).projects(a=8, b=1).job("b/hog", 1, {"memory": "512Gi"})
    assert not lab.after(HOUR).job("a/train", 8, {"memory": "64Gi"}).plan().actions


def test_a_job_within_its_share_keeps_its_cpu():
    lab = Lab().pool(gpus=8, machine=MACHINE).projects(a=4, b=4).job("b/modest", 4, {"cpu": 32})
    lab.job("b/hungry", 0, {"cpu": 32}).after(HOUR)
    assert stops(lab.job("a/train", 4, {"cpu": 32}).plan()) == [("b/hungry", "reclaim")]


def department(quota):
    lab = Lab().pool(gpus=8).put("Project", "x", quota=quota).projects(c=4)
    return lab.put("Project", "a", parent="x", quota=4).put("Project", "b", parent="x", quota=4)


def test_what_cant_be_displaced_fits_the_quota_of_every_department():
    lab = department(4).jobs("a", 4, preemptible=False).jobs("b", 4, preemptible=False).after(HOUR)
    assert lab.counts() == {"a": 2, "b": 2}
    assert starts(lab.job("c/new", 4).plan()) == ["c/new"]


def test_the_newest_excess_over_a_departments_lowered_quota_counts_as_preemptible():
    lab = department(8).job("a/old", 4, preemptible=False).after(HOUR).job("b/newer", 4, preemptible=False)
    plan = lab.after(HOUR).put("Project", "x", quota=4).job("c/new", 4).plan()
    assert stops(plan) == [("b/newer", "reclaim")]


def streams(days):
    """Four teams each keep about 6 GPUs busy, with jobs of six hours."""
    return [
        line(f"{team}/j{hour}", hour * HOUR + at * 900, 6 * HOUR)
        for hour in range(days * 24)
        for at, team in enumerate("abcd")
    ]


def test_a_hold_for_a_short_whole_cluster_gang_costs_the_others_little():
    lab = Lab().pool(count=4, gpus=8).projects(a=8, b=8, c=8, d=8, e=0)
    played = play(lab, *streams(2), line("e/gang", 12 * HOUR, 600, gpus=8, replicas=4))
    assert mean(job.start - job.arrival for job in played.jobs if job.job != "e/gang") < 600
    assert by_job(played, "state")["e/gang"] == "succeeded"


@pytest.mark.parametrize("quota", [0, 32])
def test_a_large_job_starts_in_bounded_time_among_jobs_beyond_quota(quota):
    lab = Lab().pool(count=4, gpus=8).projects(a=0, b=0, c=0, d=0, e=quota)
    played = play(lab, *streams(4), line("e/gang", 12 * HOUR, 600, gpus=8, replicas=4))
    start, attempts = by_job(played, "start", "attempts")["e/gang"]
    assert start <= 12 * HOUR + (60 if quota else DAY + 6 * HOUR)
    assert attempts == 1


@pytest.mark.parametrize("slices", [3, 4, 7, 11])
def test_all_the_slices_of_a_gpu_use_exactly_a_quota_of_one(slices):
    """As on Kubernetes, where a device plugin hands a shared GPU out in equal parts."""
    lab = (
        Lab().put("GpuPolicy", "shared", schedule="share").pool(gpus=2, gpuPolicy="shared").projects(a=1, b=1)
    )
    for project in "ab":
        lab.jobs(project, 2 * slices, resources={"gpuMemory": "1Gi"})
    report = lab.observed.nodes["gpu-0"]
    sliced = replace(report, hardware=replace(report.hardware, gpu_parts=slices, gpu_parts_per_replica=1))
    plan, world = forecast(lab.desired, replace(lab.observed, nodes={"gpu-0": sliced}), lab.now, CALENDAR)
    assert len(starts(plan)) == 2 * slices
    assert not world.records.counters.shares.below_since
