"""Alibaba's 2023 GPU trace, as a cluster repo of 1,213 nodes and 8,152 jobs.

The trace is in github.com/alibaba/clusterdata, under cluster-trace-gpu-v2023/csv. It was published by Weng,
Yang, Yu, Wang, Tang, Yang and Zhang with "Beware of Fragmentation" (USENIX ATC 2023).
"""

import csv
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.clusters import projects
from benchmarks.repos import GeneratedDocument, GeneratedRepo, Spec

NODES_FILE = "openb_node_list_gpu_node.csv"
TASKS_FILE = "openb_pod_list_default.csv"
PROJECT = "trace"


class TraceNode(NamedTuple):
    name: str
    cpu_milli: int
    memory_mib: int
    gpus: int
    model: str


class Task(NamedTuple):
    name: str
    cpu_milli: int
    memory_mib: int
    gpus: int
    gpu_milli: int  # thousandths of each of its GPUs

    def spec(self) -> Spec:
        """As a Job's spec."""
        resources: Spec = {"cpu": f"{self.cpu_milli}m", "memory": f"{self.memory_mib}Mi"}
        if self.gpus:
            resources |= {"gpus": self.gpus, "gpuMemory": f"{self.gpu_milli / 10:g}%"}
        return {"project": PROJECT, "command": ["true"], "resources": resources}


def read_nodes(bench: Bench) -> list[TraceNode]:
    return [
        TraceNode(row["sn"], int(row["cpu_milli"]), int(row["memory_mib"]), int(row["gpu"]), row["model"])
        for row in _rows(bench, NODES_FILE)
    ]


def read_tasks(bench: Bench) -> list[Task]:
    numbers = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
    return [Task(row["name"], *(int(row[key]) for key in numbers)) for row in _rows(bench, TASKS_FILE)]


def _rows(bench: Bench, name: str) -> list[dict[str, str]]:
    """At a smaller scale, an even sample."""
    source = "cluster-trace-gpu-v2023/csv in github.com/alibaba/clusterdata"
    with bench.trace_file(name, source).open(newline="") as file:
        return list(csv.DictReader(file))[:: max(1, round(1 / bench.scale))]


def trace_repo(
    bench: Bench, name: str, nodes: Sequence[TraceNode], tasks: Sequence[Task] = ()
) -> GeneratedRepo:
    """One `share` pool, and one project whose quota is every GPU."""
    repo = GeneratedRepo(bench, name)
    policy = GeneratedDocument("GpuPolicy", "shared", {"schedule": "share"})
    repo.write(
        "pools", [policy, GeneratedDocument("NodePool", "all", {"nodes": ["*"], "gpuPolicy": "shared"})]
    )
    repo.write("projects", projects({PROJECT: sum(node.gpus for node in nodes)}))
    repo.write("machines", (GeneratedDocument("SimulatedNode", node.name, _machine(node)) for node in nodes))
    repo.write_jobs([GeneratedDocument("Job", task.name, task.spec()) for task in tasks])
    repo.commit()
    return repo


def _machine(node: TraceNode) -> Spec:
    return {
        "gpus": node.gpus,
        "gpuModel": node.model,
        "cpu": f"{node.cpu_milli}m",
        "memory": f"{node.memory_mib}Mi",
    }
