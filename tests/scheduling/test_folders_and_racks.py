"""A job goes back to its working folder, and small jobs leave whole racks free."""

import random

import pytest

from tests.support.clusters import HOUR, Lab
from tests.support.workloads import by_job, line, play


def suspended(**spec):
    """a/j has run beside others, and now the whole cluster is idle. Returns the nodes that it had."""
    lab = Lab().pool(count=6, gpus=2).projects(a=12).jobs("a", 3, gpus=2).after(100).job("a/j", 2, **spec)
    had = lab.after(HOUR).running()["a/j"]
    lab.delete("Job", "a/a1", "a/a2", "a/a3")
    return lab.put("Job", "a/j", suspend=True).after(100).put("Job", "a/j", suspend=None), had


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_job_goes_back_to_the_nodes_that_have_its_folder(replicas):
    lab, had = suspended(replicas=replicas)
    assert lab.after(0).running()["a/j"] == had


def test_an_edited_job_goes_back_too():
    lab, had = suspended()
    assert lab.put("Job", "a/j", command=["other"]).after(0).running()["a/j"] == had


def test_it_goes_elsewhere_if_it_doesnt_fit_there():
    lab, had = suspended()
    lab.put("Node", had[0], labels={"taken": "yes"}).job("a/other", constraints="taken", priority=1)
    running = lab.after(0).running()
    assert running["a/other"] == had != running["a/j"]


def racked(naming):
    """Four racks of nine nodes of 8 GPUs."""
    racks = [at % 4 if naming == "interleaved" else at // 9 for at in range(36)]
    if naming == "shuffled":
        random.Random(0).shuffle(racks)
    lab = Lab().pool(count=36, gpus=8, machine={"cpu": 64}).projects(a=216, b=72)
    for at, rack in enumerate(racks):
        lab.put("Node", f"gpu-{at}", labels={"rack": f"r{rack}"})
    return lab


@pytest.mark.parametrize("cpu", [1, 40])
@pytest.mark.parametrize("naming", ["in order", "interleaved", "shuffled"])
def test_small_jobs_leave_whole_racks_for_a_gang(naming, cpu):
    small = [line(f"a/j{at}", at, resources={"cpu": cpu}) for at in range(16)]
    gangs = [line(f"b/gang{at}", 100, gpus=8, replicas=9, sameLabel="rack") for at in range(2)]
    found = by_job(play(racked(naming), *small, *gangs), "start", "displaced")
    assert (found["b/gang0"], found["b/gang1"]) == ((100, 0), (100, 0))
