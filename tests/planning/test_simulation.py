import random

import pytest
from msgspec.structs import replace

from reconciler.model.node_reports import ForeignProcess
from tests.support.clusters import Lab
from tests.support.workloads import by_job, line, play


def cluster(gpus=1, count=1, **quotas):
    return Lab().pool(count=count, gpus=gpus).projects(**(quotas or {"a": gpus * count}))


def test_jobs_wait_their_turn_and_are_summed_by_project():
    played = play(cluster(2), line("a/one", 0, 3600, gpus=2), line("a/two", 600, 3600))
    assert by_job(played, "state", "start", "end") == {
        "a/one": ("succeeded", 0, 3600),
        "a/two": ("succeeded", 3600, 7200),
    }
    (project,) = played.projects
    assert (project.mean_wait, project.p95_wait, project.max_wait, project.gpu_hours) == (1500, 3000, 3000, 3)
    assert (played.end, played.gpus, played.gpu_allocation, played.mean_gpu_allocation) == (7200, 2, 1, 0.75)


def test_the_file_need_not_be_in_order_and_the_result_keeps_its_order():
    played = play(cluster(), line("a/late", 5, 10), line("a/early", 0, 10))
    assert [(job.job, job.start) for job in played.jobs] == [("a/late", 10), ("a/early", 0)]


def test_equal_arrivals_are_planned_together():
    jobs = [line(f"{project}/j{n}") for project in "ab" for n in range(4)]
    played = play(cluster(2, 2, a=1, b=1), *jobs)
    assert [(each.started, each.pending, each.displaced) for each in played.projects] == [(2, 2, 0)] * 2


def test_an_ending_frees_its_room_for_the_arrivals_of_that_instant():
    played = play(cluster(), line("a/one", 0, 10), line("a/two", 10, 10), queue=False)
    assert by_job(played, "start") == {"a/one": 0, "a/two": 10}


def test_a_waiting_job_is_not_started_just_to_be_displaced_in_the_same_instant():
    played = play(cluster(), line("a/one", 0, 10), line("a/low", 1, 10), line("a/high", 10, 10, priority=1))
    assert by_job(played, "start", "displaced") == {"a/one": (0, 0), "a/low": (20, 0), "a/high": (10, 0)}


def test_a_displaced_job_starts_its_duration_again():
    played = play(cluster(a=0, b=1), line("a/long", 0, 7200), line("b/short", 3600, 1800))
    assert by_job(played, "start", "end", "displaced", "attempts", "gpu_hours", "lost_gpu_hours") == {
        "a/long": (0, 12600, 1, 2, 3, 1),
        "b/short": (3600, 5400, 0, 1, 0.5, 0),
    }


def test_min_runtime_delays_a_displacement():
    lab = cluster(a=0, b=1).put("Project", "a", minRuntime="10m")
    played = play(lab, line("a/endless"), line("b/short", 60, 60))
    assert by_job(played, "state", "start", "end") == {
        "a/endless": ("running", 0, None),
        "b/short": ("succeeded", 600, 660),
    }


def test_a_job_with_no_duration_never_ends_and_what_it_blocks_says_why():
    played = play(
        cluster(2), line("a/endless"), line("a/wide", 5, 10, gpus=2), line("a/odd", 5, constraints="x=y")
    )
    assert by_job(played, "state", "start", "end") == {
        "a/endless": ("running", 0, None),
        "a/wide": ("pending", None, None),
        "a/odd": ("pending", None, None),
    }
    assert "x=y" in by_job(played, "reason")["a/odd"]
    assert played.gpu_allocation == 0.5


def test_a_job_of_no_length_starts_and_ends():
    assert by_job(play(cluster(), line("a/one", 0, 0), line("a/two", 0, 0)), "end") == {
        "a/one": 0,
        "a/two": 0,
    }


def test_a_service_with_a_duration_ends_for_good():
    played = play(cluster(), line("a/service", 0, 100, restart="always"), line("a/next", 1, 500))
    assert by_job(played, "state", "end", "attempts") == {
        "a/service": ("succeeded", 100, 1),
        "a/next": ("succeeded", 600, 1),
    }


def test_timeouts_and_retries_with_back_off():
    played = play(
        cluster(4),
        line("a/in-time", 0, 30, timeout="30s"),
        line("a/too-long", 0, 100, timeout="30s"),
        line("a/endless", timeout="45s"),
        line("a/retried", 0, 100, timeout="30s", restart="on-failure", maxRetries=2),
    )
    assert by_job(played, "state", "end", "attempts") == {
        "a/in-time": ("succeeded", 30, 1),
        "a/too-long": ("failed", 30, 1),
        "a/endless": ("failed", 45, 1),
        "a/retried": ("failed", 30 + 1 + 30 + 2 + 30, 3),
    }


def test_an_unspent_timeout_does_not_lengthen_the_run():
    assert play(cluster(), line("a/quick", 0, 10, timeout="1d"), line("a/never", gpus=2)).end == 10


@pytest.mark.parametrize("duration", [3600, 3601, 5000])
def test_a_service_that_keeps_timing_out_still_ends_after_its_duration(duration):
    played = play(cluster(), line("a/service", 0, duration, restart="always", timeout="10s"))
    assert by_job(played, "state", "end") == {"a/service": ("succeeded", duration)}
    assert played.jobs[0].attempts > 10
    assert not played.warnings


def test_an_endless_service_with_a_timeout_does_not_keep_the_run_going():
    played = play(cluster(2), line("a/service", restart="always", timeout="100s"), line("a/job", 0, 1050))
    assert by_job(played, "state", "attempts") == {"a/service": ("running", 11), "a/job": ("succeeded", 1)}
    assert (played.end, played.warnings) == (1050, ())


def test_a_job_that_is_displaced_for_ever_is_cut_off_with_a_warning():
    played = play(
        cluster(a=1, b=0), line("a/service", restart="always", timeout="10s"), line("b/job", 0, 1000)
    )
    assert by_job(played, "end") == {"a/service": None, "b/job": None}
    assert by_job(played, "displaced")["b/job"] > 5
    assert "cut off" in played.warnings[0]


def test_with_no_queue_a_dropped_job_holds_no_room():
    jobs = line("a/first"), line("b/a-wide", 1, gpus=2), line("b/b-narrow", 1, 1), line("a/later", 2)
    lab = cluster(2, a=1, b=1).put("Project", "b", quota=2)
    assert by_job(play(lab, *jobs), "start")["b/b-narrow"] != 1
    played = play(lab, *jobs, queue=False)
    assert by_job(played, "state", "start") == {
        "a/first": ("running", 0),
        "b/a-wide": ("dropped", None),
        "b/b-narrow": ("succeeded", 1),
        "a/later": ("running", 2),
    }
    assert played.gpu_allocation == 1


def test_with_no_queue_an_arrival_may_displace_and_its_victim_runs_again():
    played = play(cluster(a=0, b=1), line("a/one", 0, 100), line("b/two", 10, 10), queue=False)
    assert by_job(played, "end", "displaced") == {"a/one": (120, 1), "b/two": (20, 0)}


def test_gangs_matrices_fractions_and_suspended_jobs():
    lab = Lab().put("GpuPolicy", "shared", schedule="share").projects(a=4).pool(count=2, gpuPolicy="shared")
    played = play(
        lab,
        line("a/gang", resources={"gpuMemory": "60%"}, replicas=2),
        line("a/sweep", 0, 10, resources={"gpuMemory": "10%"}, matrix={"N": [1, 2]}, maxParallel=1),
        line("a/paused", 0, 10, suspend=True),
    )
    assert by_job(played, "state", "start") == {
        "a/gang": ("running", 0),
        "a/sweep-n-1": ("succeeded", 0),
        "a/sweep-n-2": ("succeeded", 10),
        "a/paused": ("suspended", None),
    }
    assert sorted(each.node for each in played.jobs[0].placements) == ["gpu-0", "gpu-1"]
    assert played.gpu_allocation == 0.65


def test_nodes_start_empty_and_set_up_whatever_they_were_doing():
    lab = cluster(count=3).job("a/own")
    lab.put("GpuPolicy", "linked", schedule="topology").put("NodePool", "gpu", gpuPolicy="linked").apply()
    nodes = lab.observed.nodes
    nodes["gpu-1"] = replace(nodes["gpu-1"], ready=False)
    nodes["gpu-2"] = replace(nodes["gpu-2"], foreign=(ForeignProcess(0, 7, "miner"),))
    lab.observed = replace(lab.observed, nodes=nodes)
    assert by_job(play(lab, line("a/gang", 0, 5, replicas=3)), "start", "end") == {"a/gang": (0, 5)}


def test_nodes_that_take_no_jobs_are_not_counted():
    lab = cluster(count=2).put("SimulatedNode", "stray", gpus=8).put("Node", "gpu-1", state="cordoned")
    played = play(lab, line("a/one"))
    assert (played.gpus, played.gpu_allocation) == (1, 1)
    assert played.warnings == ("1 node in no pool took no jobs: stray",)


def test_progress_rises_to_its_total():
    told = []
    play(cluster(), line("a/one", 0, 5), line("a/two", 1, 5), on_progress=lambda *each: told.append(each))
    assert told == [(1, 4), (2, 4), (3, 4), (4, 4)]


@pytest.mark.parametrize("seed", range(12))
def test_every_finite_job_of_a_random_workload_ends_and_the_books_balance(seed):
    chance = random.Random(seed)
    lab = cluster(4, 3, a=2, b=4, c=0).put("Project", "c", minRuntime="20s")
    jobs = {
        f"{chance.choice('abc')}/j{n}": {
            "arrival": chance.randrange(0, 300, 10),
            "duration": chance.randrange(0, 100, 10),
            "gpus": chance.choice((1, 1, 2, 4)),
            "replicas": chance.choice((1, 1, 1, 2)),
            "priority": chance.randrange(2),
            "restart": chance.choice(("never", "never", "always")),
        }
        for n in range(50)
    }
    lines = [line(job_id, **fields) for job_id, fields in jobs.items()]
    played = play(lab, *lines)
    for job in played.jobs:
        asked = jobs[job.job]
        assert (job.state, job.attempts) == ("succeeded", job.displaced + 1)
        assert job.end - job.start >= asked["duration"]
        assert job.start >= asked["arrival"]
        useful = asked["gpus"] * asked["replicas"] * asked["duration"] / 3600
        assert job.gpu_hours - job.lost_gpu_hours == pytest.approx(useful, abs=1e-5)
    assert 0 < played.mean_gpu_allocation <= 1
    chance.shuffle(lines)
    assert set(play(lab, *lines).jobs) == set(played.jobs)
