"""Repeats the packing experiment of "Beware of Fragmentation" through `reconciler simulate --no-queue`.

Usage: python benchmarks/packing.py TRACE_FOLDER [SEEDS]

For each seed the trace's tasks are shuffled, and more are drawn at random until one more would take demand past
130% of the GPUs. They arrive one at a time and never end, and one that doesn't fit is dropped. The figure is the
share of GPU allocated at the end. It is counted here from the placements, which are checked against each node's
size. A plain best fit plays the same tasks. See trace.py for where to get the trace.
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from trace import Node, Task, read_nodes, read_tasks, write_repo

DEMAND = 1.3
TARGET = 0.955


class Machine:
    """What is free on a node."""

    def __init__(self, node: Node) -> None:
        self.cpu, self.memory, self.gpus = node.cpu_milli, node.memory_mib, [1000] * node.gpus

    def take(self, task: Task, gpus: Sequence[int]) -> None:
        self.cpu -= task.cpu_milli
        self.memory -= task.memory_mib
        for gpu in gpus:
            self.gpus[gpu] -= task.gpu_milli
        if len(set(gpus)) != task.gpus or min(self.cpu, self.memory, *self.gpus) < 0:
            sys.exit(f"{task} doesn't fit where it was placed")


def allocation(machines: Sequence[Machine]) -> float:
    free = [each for machine in machines for each in machine.gpus]
    return 1 - sum(free) / (1000 * len(free))


def arrivals(nodes: Sequence[Node], tasks: Sequence[Task], seed: int) -> list[Task]:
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


def best_fit(nodes: Sequence[Node], tasks: Sequence[Task]) -> float:
    """The node with the least GPU and CPU left, each as a share of the largest node's; on it, the fullest GPU."""
    machines = [Machine(node) for node in nodes]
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


def simulated(folder: Path, nodes: Sequence[Node], tasks: Sequence[Task]) -> tuple[float, float, float]:
    """The allocation, and the command's wall-clock and processor seconds."""
    workload = folder / "workload.jsonl"
    lines = ({"name": f"t{at}", "arrival": at, "spec": task.spec()} for at, task in enumerate(tasks))
    workload.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    command = ["reconciler", "simulate", str(folder), "--workload", str(workload), "--no-queue", "-o", "json"]
    wall, processor = time.perf_counter(), _processor_seconds()
    output = subprocess.run([sys.executable, "-m", *command], stdout=subprocess.PIPE, check=True).stdout
    wall, processor = time.perf_counter() - wall, _processor_seconds() - processor
    played = json.loads(output)
    machines = {node.name: Machine(node) for node in nodes}
    for task, job in zip(tasks, played["jobs"], strict=True):
        for placement in job["placements"]:
            machines[placement["node"]].take(task, placement["gpus"])
    counted = allocation(list(machines.values()))
    if abs(counted - played["gpuAllocation"]) > 1e-6:
        sys.exit(f"simulate reports {played['gpuAllocation']}, but its placements add up to {counted}")
    return counted, wall, processor


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(arguments: Sequence[str]) -> None:
    seeds = arguments[1] if len(arguments) == 2 else "10"
    if len(arguments) not in (1, 2) or not seeds.isdecimal() or not int(seeds):
        sys.exit(__doc__)
    nodes, tasks = read_nodes(Path(arguments[0])), read_tasks(Path(arguments[0]))
    ours, baseline = [], []
    print("seed   tasks  best fit  reconciler    wall  processor")
    with tempfile.TemporaryDirectory() as folder:
        write_repo(Path(folder), nodes)
        for seed in range(int(seeds)):
            chosen = arrivals(nodes, tasks, seed)
            allocated, wall, processor = simulated(Path(folder), nodes, chosen)
            ours.append(allocated)
            baseline.append(best_fit(nodes, chosen))
            row = f"{seed:4}{len(chosen):8,}{baseline[-1]:10.2%}{allocated:12.2%}{wall:6.1f} s{processor:9.1f} s"
            print(row, flush=True)
    print(f"mean{mean(baseline):18.2%}{mean(ours):12.2%}")
    if mean(ours) < TARGET:
        sys.exit(f"that is below the target of {TARGET:.1%}")


if __name__ == "__main__":
    main(sys.argv[1:])
