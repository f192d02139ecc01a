"""Turns Alibaba's 2023 GPU trace into a cluster repo of 1,213 nodes and 8,152 jobs.

Usage: python benchmarks/trace.py TRACE_FOLDER REPO_FOLDER

The trace is in github.com/alibaba/clusterdata, under cluster-trace-gpu-v2023/csv. It was published by Weng,
Yang, Yu, Wang, Tang, Yang and Zhang with "Beware of Fragmentation" (USENIX ATC 2023).
"""

import csv
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

NODES_FILE = "openb_node_list_gpu_node.csv"
TASKS_FILE = "openb_pod_list_default.csv"
PROJECT = "trace"
JOBS_A_FILE = 500


class Node(NamedTuple):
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

    def spec(self) -> dict[str, object]:
        """As a Job's spec."""
        resources: dict[str, object] = {"cpu": f"{self.cpu_milli}m", "memory": f"{self.memory_mib}Mi"}
        if self.gpus:
            resources |= {"gpus": self.gpus, "gpuMemory": f"{self.gpu_milli / 10:g}%"}
        return {"project": PROJECT, "command": ["true"], "resources": resources}


def read_nodes(trace: Path) -> list[Node]:
    return [
        Node(row["sn"], int(row["cpu_milli"]), int(row["memory_mib"]), int(row["gpu"]), row["model"])
        for row in _rows(trace / NODES_FILE)
    ]


def read_tasks(trace: Path) -> list[Task]:
    numbers = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
    return [Task(row["name"], *(int(row[key]) for key in numbers)) for row in _rows(trace / TASKS_FILE)]


def _rows(path: Path) -> list[dict[str, str]]:
    if not path.is_file():
        sys.exit(f"{path} is missing. Give the folder that holds {NODES_FILE} and {TASKS_FILE}.")
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_repo(folder: Path, nodes: Sequence[Node], tasks: Sequence[Task] = ()) -> None:
    """One `share` pool, and one project whose quota is every GPU."""
    folder.mkdir(parents=True, exist_ok=True)
    cluster = [
        ("Cluster", "trace", {}),
        ("GpuPolicy", "shared", {"schedule": "share"}),
        ("NodePool", "all", {"nodes": ["*"], "gpuPolicy": "shared"}),
        ("Project", PROJECT, {"quota": sum(node.gpus for node in nodes)}),
    ]
    _write(folder / "cluster.yaml", cluster)
    _write(folder / "nodes.yaml", (("SimulatedNode", node.name, _machine(node)) for node in nodes))
    for first in range(0, len(tasks), JOBS_A_FILE):
        jobs = (("Job", task.name, task.spec()) for task in tasks[first : first + JOBS_A_FILE])
        _write(folder / f"jobs-{first // JOBS_A_FILE:02}.yaml", jobs)


def _machine(node: Node) -> dict[str, object]:
    return {
        "gpus": node.gpus,
        "gpuModel": node.model,
        "cpu": f"{node.cpu_milli}m",
        "memory": f"{node.memory_mib}Mi",
    }


def _write(path: Path, documents: Iterable[tuple[str, str, dict[str, object]]]) -> None:
    with path.open("w") as file:
        for kind, name, spec in documents:
            file.write(f"---\napiVersion: reconciler/v1\nkind: {kind}\nmetadata: {{name: {name}}}\n")
            file.write(f"spec: {json.dumps(spec)}\n")


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 2:
        sys.exit(__doc__)
    trace, folder = map(Path, arguments)
    nodes, tasks = read_nodes(trace), read_tasks(trace)
    write_repo(folder, nodes, tasks)
    print(f"{folder}: {len(nodes):,} nodes, {sum(node.gpus for node in nodes):,} GPUs, {len(tasks):,} jobs")


if __name__ == "__main__":
    main(sys.argv[1:])
