"""Times loading a large cluster repo, beside the time that PyYAML alone takes to read the same files.

Usage: python benchmarks/load.py [JOBS [FILES [NODES]]]
"""

import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import yaml

from reconciler.repo.load import load
from reconciler.repo.workload import load_workload

PROJECTS = 100
POOLS = 10
ARRIVALS = 11_000


def document(kind: str, name: str, spec: dict[str, object]) -> str:
    fields = "".join(f"  {key}: {json.dumps(value)}\n" for key, value in spec.items())
    return f"---\napiVersion: reconciler/v1\nkind: {kind}\nmetadata:\n  name: {name}\nspec:\n{fields}"


def job_spec(chance: random.Random, index: int) -> dict[str, object]:
    return {
        "project": f"team-{index % PROJECTS}",
        "command": ["python", "train.py", f"--seed={index}"],
        "env": {"EPOCHS": chance.randint(1, 100)},
        "resources": {"gpus": chance.choice((1, 2, 4, 8)), "cpu": chance.randint(1, 32), "memory": "64Gi"},
        "constraints": [f"zone in (z{chance.randrange(POOLS)},z0)", "mem-gb gt 32"],
        "priority": chance.randrange(3),
    }


def write_repo(folder: Path, jobs: int, files: int, nodes: int) -> None:
    chance = random.Random(1)
    cluster = [document("Cluster", "large", {})]
    cluster += [document("Project", f"team-{n}", {"quota": 0.5}) for n in range(PROJECTS)]
    for n in range(POOLS):
        cluster.append(document("NodePool", f"p{n}", {"nodes": [f"p{n}-*"], "labels": {"zone": f"z{n}"}}))
        cluster.append(document("SimulatedNode", f"p{n}", {"count": nodes // POOLS, "gpus": 8}))
    (folder / "cluster.yaml").write_text("".join(cluster))
    for file in range(files):
        texts = (document("Job", f"j{n}", job_spec(chance, n)) for n in range(file, jobs, files))
        (folder / f"jobs-{file}.yaml").write_text("".join(texts))
    lines = ({"name": f"w{n}", "arrival": n, "spec": job_spec(chance, n)} for n in range(ARRIVALS))
    (folder / "workload.jsonl").write_text("\n".join(map(json.dumps, lines)))


def timed(label: str, work: Callable[[], object]) -> None:
    """Processor time, which other work on the machine disturbs least."""
    start = time.process_time()
    work()
    print(f"{label}: {time.process_time() - start:.2f} s")


def read_with_pyyaml(folder: Path) -> None:
    for path in folder.glob("*.yaml"):
        list(yaml.load_all(path.read_bytes(), yaml.CSafeLoader))


def main(jobs: int = 50_000, files: int = 1000, nodes: int = 5000) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_repo(folder, jobs, files, nodes)
        timed("yaml.load_all with CSafeLoader", lambda: read_with_pyyaml(folder))
        timed(f"load, {jobs:,} jobs in {files:,} files, {nodes:,} nodes", lambda: load(folder).require())
        print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
        desired = load(folder).require()
        timed(f"workload, {ARRIVALS:,} lines", lambda: load_workload(folder / "workload.jsonl", desired))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
