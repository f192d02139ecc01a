import random
from collections import Counter

import pytest

from reconciler.model.jobs import Request
from reconciler.scheduling.packing import MIX_SIZE, Packer, count_mix
from tests.support.clusters import Lab
from tests.support.workloads import line, play


def shared(**pools):
    lab = Lab().projects(a=1000).put("GpuPolicy", "shared", schedule="share")
    for name, (count, gpus, machine) in pools.items():
        lab.pool(name, count, gpus, machine, gpuPolicy="shared")
    return lab


def part(percent, **resources):
    return {"gpuMemory": f"{percent}%"} | resources


def on(node):
    return {"constraints": f"name={node}"}


def where(lab, job_id):
    (placement,) = lab.records.jobs[job_id].attempt.placements
    return placement.node, *placement.gpus


def named(lab):
    for node in lab.desired.machines:
        lab.put("Node", node, labels={"name": node})
    return lab


def test_a_share_goes_where_the_remainder_can_still_be_filled():
    """The tighter fit would leave 10%, which no job asks for."""
    lab = named(shared(gpu=(2, 1, {})))
    lab.job("a/tight", resources=part(65), **on("gpu-0")).job("a/loose", resources=part(40), **on("gpu-1"))
    lab.jobs("a", 8, resources=part(35), suspend=True).apply()
    lab.job("a/new", resources=part(25)).apply()
    assert where(lab, "a/new") == ("gpu-1", 0)


def test_within_a_node_binpack_takes_the_fullest_gpu_that_fits_whatever_the_mix():
    lab = shared(gpu=(1, 3, {})).job("a/tight", resources=part(65)).job("a/loose", resources=part(40))
    lab.jobs("a", 8, resources=part(35), suspend=True).apply()
    lab.job("a/new", resources=part(25)).apply()
    assert where(lab, "a/new") == where(lab, "a/tight")


@pytest.mark.parametrize(("resource", "size"), [("cpu", "{}"), ("memory", "{}Gi")])
def test_a_job_with_no_gpu_leaves_enough_to_feed_the_gpus(resource, size):
    lab = Lab().projects(a=9).pool("lean", 1, 2, {resource: size.format(16)})
    lab.pool("rich", 1, 4, {resource: size.format(64)})
    lab.jobs("a", 4, resources={resource: size.format(8)}, suspend=True)
    lab.job("a/no-gpu", gpus=0, resources={resource: size.format(12)}).apply()
    assert where(lab, "a/no-gpu") == ("rich-0",)


def test_a_job_with_no_gpu_prefers_a_node_with_none():
    lab = Lab().projects(a=9).pool("a", 1, 2).pool("z", 1, 0).jobs("a", 2, suspend=True)
    lab.job("a/no-gpu", gpus=0, resources={"cpu": 1}).apply()
    assert where(lab, "a/no-gpu") == ("z-0",)


def test_a_small_job_spares_the_set_of_gpus_that_a_wide_one_needs():
    lab = Lab().projects(a=9).pool("four", 1, 4).pool("five", 1, 5).jobs("a", 2, gpus=4, suspend=True)
    lab.job("a/small").apply()
    assert where(lab, "a/small")[0] == "five-0"


def test_a_size_in_bytes_goes_to_the_gpu_that_it_divides():
    lab = shared(odd=(1, 1, {"gpuMemory": "16Gi"}), even=(1, 1, {"gpuMemory": "40Gi"}))
    lab.job("a/j", resources={"gpuMemory": "10Gi"}).jobs(
        "a", 2, resources={"gpuMemory": "16Gi"}, suspend=True
    )
    lab.jobs("a", 8, first=3, resources={"gpuMemory": "10Gi"}, suspend=True).apply()
    assert where(lab, "a/j") == ("even-0", 0)


def test_the_mix_is_bounded_keeps_every_count_and_ignores_order():
    chance = random.Random(1)
    common = Request(1, cpu=4000)
    requests = [common] * 100 + [Request(cpu=1000)] * 500
    requests += [Request(1, gpu_memory_share=250_000, cpu=n) for n in range(600)]
    requests += [Request(8, cpu=n) for n in range(300)]
    mix = count_mix(requests)
    chance.shuffle(requests)
    assert count_mix(requests) == mix
    assert len(mix) <= MIX_SIZE
    assert mix[0] == (common, 100)
    by_gpus = Counter()
    for request, count in mix:
        by_gpus[request.gpus] += count
    assert by_gpus.total() == 1000
    assert by_gpus[8] == pytest.approx(300, abs=20)


def _shape(chance, kind):
    gpus, percent = 1, chance.choice((10, 15, 25, 30, 45, 50, 60, 80, 100, 100))
    if kind == "wide" and chance.random() < 0.3:
        gpus, percent = chance.choice((2, 4, 8)), 100
    if kind == "many":
        percent = chance.randrange(5, 101)
    appetite = gpus * percent / 100 * chance.lognormvariate(0, 0.6)
    cpu = f"{round(appetite * (11 if kind == 'hungry' else 8) * 1000) + 1}m"
    memory = f"{percent * 40 // 100}Gi" if kind == "bytes" else f"{percent}%"
    return {"gpus": gpus, "gpuMemory": memory, "cpu": cpu}


@pytest.mark.parametrize("kind", ["hungry", "wide", "many", "bytes"])
def test_it_allocates_more_than_the_tightest_fit_alone(kind, monkeypatch):
    lab = shared(
        big=(8, 8, {"cpu": 96}),
        lean=(8, 4, {"cpu": 32, "gpuMemory": "24Gi"}),
        rich=(8, 2, {"cpu": 48, "gpuMemory": "40Gi"}),
    )
    chance = random.Random(0)
    shapes = [_shape(chance, kind) for _ in range(300 if kind == "many" else 25)]
    lines = [line(f"a/j{n}", n, resources=chance.choice(shapes)) for n in range(280)]
    ours = play(lab, *lines, queue=False).gpu_allocation
    cost = Packer.cost
    monkeypatch.setattr(Packer, "cost", lambda *arguments: cost(*arguments)[1:])
    assert ours > play(lab, *lines, queue=False).gpu_allocation + 0.01
