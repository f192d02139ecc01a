"""The benchmarks with a long queue, at a tiny size."""

import random
from dataclasses import replace

import pytest

from benchmarks import queues
from benchmarks.__main__ import rows_of
from benchmarks.bench import CheckFailed
from benchmarks.clusters import CORES, GPUS_A_NODE, MEMORY_GIB


@pytest.mark.parametrize(
    ("name", "rows", "kept"), [("rollout-queue", 2, "snapshot.json"), ("backlog", 1, "workload.jsonl")]
)
def test_every_row_has_a_bar_and_leaves_its_input(bench, monkeypatch, name, rows, kept):
    monkeypatch.setattr(queues, "variants", lambda _: [((10, 4), (5, 2))])
    assert [(row.problem, len(row.must)) for row in rows_of(name, bench)] == [("", 1)] * rows
    assert (bench.top / f"{name}-10-4" / kept).exists()


def test_projects_grow_with_the_nodes(bench):
    full_size = replace(bench, scale=1)
    assert list(queues.variants(full_size)) == [((1000, 100), (100, 10)), ((1000, 1000), (100, 100))]


def test_a_workload_with_no_backlog_gets_no_time(bench, monkeypatch):
    monkeypatch.setattr(queues, "OVERLOAD", 0.05)
    with pytest.raises(CheckFailed, match="jobs wait after the last arrival"):
        queues.play_backlog(queues.backlogged(bench, nodes=4, projects=2))


@pytest.mark.parametrize(("resource", "whole"), [("cpu", CORES * 1000), ("memory", MEMORY_GIB * 1024)])
def test_jobs_differ_and_sometimes_exhaust_a_node_before_its_gpus(resource, whole):
    chance = random.Random(0)
    jobs = [queues.own_resources(chance) for _ in range(2000)]
    assert len({(job["cpu"], job["memory"]) for job in jobs}) == len(jobs)
    halves = [int(job[resource].rstrip("mMi")) for job in jobs if job["gpus"] == GPUS_A_NODE // 2]
    too_much = [one + other > whole for one, other in zip(halves[::2], halves[1::2], strict=False)]
    assert 0.1 < sum(too_much) / len(too_much) < 0.5
