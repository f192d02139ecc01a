"""Repeats the packing experiment of "Beware of Fragmentation" through `reconciler simulate --no-queue`.

For each seed the trace's tasks are shuffled, and more are drawn at random until one more would take demand past
130% of the GPUs. They arrive one at a time and never end, and one that doesn't fit is dropped. The figure is the
share of GPU allocated at the end. It is counted here from the placements, which are checked against each node's
size. A plain best fit plays the same tasks.
"""

import json
import random
from collections.abc import Iterator, Sequence
from statistics import mean

from benchmarks.alibaba import Task, TraceNode, read_nodes, read_tasks, trace_repo
from benchmarks.bench import Bench, check
from benchmarks.repos import GeneratedRepo
from benchmarks.rows import Cost, Row, Threshold, median_cost

DEMAND = 1.3
SEEDS = 10
MUST, AIM = 0.955, 0.962


class BestFitNode:
    """What is free on a node."""

    def __init__(self, node: TraceNode) -> None:
        self.cpu, self.memory, self.gpus = node.cpu_milli, node.memory_mib, [1000] * node.gpus

    def take(self, task: Task, gpus: Sequence[int]) -> None:
        self.cpu -= task.cpu_milli
        self.memory -= task.memory_mib
        for gpu in gpus:
            self.gpus[gpu] -= task.gpu_milli
        fits = len(set(gpus)) == task.gpus and min(self.cpu, self.memory, *self.gpus) >= 0
        check(fits, f"{task.name} doesn't fit where it was placed")


def allocation(machines: Sequence[BestFitNode]) -> float:
    free = [each for machine in machines for each in machine.gpus]
    return 1 - sum(free) / (1000 * len(free))


def arrivals(nodes: Sequence[TraceNode], tasks: Sequence[Task], seed: int) -> list[Task]:
    chance = random.Random(seed)
    chosen = list(tasks)
    chance.shuffle(chosen)
    room = DEMAND * 1000 * sum(node.gpus for node in nodes) - sum(
        task.gpus * task.gpu_milli for task in tasks
    )
    while True:
        task = chance.choice(tasks)
        room -= task.gpus * task.gpu_milli
        if room < 0:
            return chosen
        chosen.append(task)


def best_fit(nodes: Sequence[TraceNode], tasks: Sequence[Task]) -> float:
    """The node with the least GPU and CPU left, each as a share of the largest node's; on it, the fullest GPU."""
    machines = [BestFitNode(node) for node in nodes]
    most_gpu, most_cpu = 1000 * max(node.gpus for node in nodes), max(node.cpu_milli for node in nodes)
    for task in tasks:
        fitting = (
            each
            for each in machines
            if each.cpu >= task.cpu_milli
            and each.memory >= task.memory_mib
            and len([free for free in each.gpus if free >= task.gpu_milli]) >= task.gpus
        )
        best = min(fitting, key=lambda each: sum(each.gpus) / most_gpu + each.cpu / most_cpu, default=None)
        if best:
            gpus = sorted((free, at) for at, free in enumerate(best.gpus) if free >= task.gpu_milli)
            best.take(task, [at for _, at in gpus[: task.gpus]])
    return allocation(machines)


def simulated(repo: GeneratedRepo, nodes: Sequence[TraceNode], tasks: Sequence[Task]) -> tuple[float, Cost]:
    """The allocation, and what the command took."""
    bench, workload = repo.bench, repo.folder.with_name("workload.jsonl")
    lines = ({"name": f"t{at}", "arrival": at, "spec": task.spec()} for at, task in enumerate(tasks))
    workload.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    ran = bench.run(
        bench.reconciler, "simulate", repo.folder, "--workload", workload, "--no-queue", "-o", "json"
    )
    played = json.loads(ran.output)
    machines = {node.name: BestFitNode(node) for node in nodes}
    for task, job in zip(tasks, played["jobs"], strict=True):
        for placement in job["placements"]:
            machines[placement["node"]].take(task, placement["gpus"])
    counted, reported = allocation(list(machines.values())), played["gpuAllocation"]
    check(
        abs(counted - reported) <= 1e-6,
        f"simulate reports {reported}, but its placements add up to {counted}",
    )
    return counted, ran.cost


def run(bench: Bench) -> Iterator[Row]:
    nodes, tasks = read_nodes(bench), read_tasks(bench)
    repo = trace_repo(bench, "packing", nodes)
    workloads = [arrivals(nodes, tasks, seed) for seed in range(bench.sized(SEEDS))]
    shares, costs = zip(*(simulated(repo, nodes, each) for each in workloads), strict=True)
    ours, baseline = mean(shares), mean(best_fit(nodes, each) for each in workloads)
    yield Row(
        f"GPUs allocated on Alibaba's trace, {len(nodes):,} nodes; the mean of {len(workloads)} seeds",
        f"{ours:.2%} ({min(shares):.2%} to {max(shares):.2%})",
        f"plain best fit: {baseline:.2%}",
        must=(Threshold(f"{MUST:.1%}", ours >= MUST),),
        aim=Threshold(f"{AIM:.1%}", ours >= AIM),
    )
    work = f"`simulate --no-queue` of one seed, about {mean(map(len, workloads)):,.0f} tasks"
    yield Row(work, str(median_cost(costs)))
