"""The Philly trace: 30,940 training jobs of 11 teams over 14 days, as a cluster repo and a workload.

The file is in github.com/S-Lab-System-Group/ChronusArtifact, under code/data/exp. Gao, Ye, Sun, Wen and Zhang
prepared it for Chronus (SoCC 2021) from Microsoft's trace (Jeon and others, USENIX ATC 2019). Its teams are almost
equal in size, so their labels were probably assigned afresh.
"""

import csv
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.bench import Bench, TraceSlice, check
from benchmarks.clusters import GPUS_A_NODE, projects
from benchmarks.repos import GeneratedDocument, GeneratedRepo
from benchmarks.simulations import WorkloadLine

JOBS_FILE = "trace_job_Philly_SLO.csv"
SOURCE = "code/data/exp in github.com/S-Lab-System-Group/ChronusArtifact"


class TraceJob(NamedTuple):
    number: int  # in order of arrival
    team: str
    size: int  # GPUs, of all its replicas
    arrival: int  # seconds
    duration: int

    @property
    def gpus(self) -> int:
        """Of each replica. A job that is larger than a node is a gang of whole or half nodes."""
        if self.size <= GPUS_A_NODE:
            return self.size
        return GPUS_A_NODE // 2 if self.size % GPUS_A_NODE else GPUS_A_NODE

    @property
    def replicas(self) -> int:
        return self.size // self.gpus

    def as_arrival(self) -> WorkloadLine:
        resources = {"gpus": self.gpus}
        spec = {"project": self.team, "command": ["true"], "replicas": self.replicas, "resources": resources}
        return WorkloadLine(f"j{self.number}", self.arrival, self.duration, spec)


def read_jobs(bench: Bench, part: TraceSlice) -> list[TraceJob]:
    """Those that use a GPU. At a smaller scale only the earliest, so that the load stays the same."""
    with bench.trace_file(JOBS_FILE, SOURCE).open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if int(row["num_gpu"])][part.first :: part.every]
    check(rows, f"{JOBS_FILE} has no job in the slice {part}")
    rows.sort(key=lambda row: int(row["submit_time"]))
    return [_job(number, row) for number, row in enumerate(rows[: bench.sized(len(rows))])]


def _job(number: int, row: dict[str, str]) -> TraceJob:
    arrival, duration = (60 * int(row[minutes]) for minutes in ("submit_time", "duration"))
    return TraceJob(number, row["user"].replace("_", "-"), int(row["num_gpu"]), arrival, duration)


def equal_quotas(jobs: Sequence[TraceJob], nodes: int) -> dict[str, int]:
    teams = sorted({job.team for job in jobs})
    return dict.fromkeys(teams, GPUS_A_NODE * nodes // len(teams))


def philly_repo(bench: Bench, name: str, jobs: Sequence[TraceJob], nodes: int) -> GeneratedRepo:
    """Every setting is the default."""
    repo = GeneratedRepo(bench, name)
    repo.write("machines", [GeneratedDocument("SimulatedNode", "n", {"count": nodes, "gpus": GPUS_A_NODE})])
    repo.write("pools", [GeneratedDocument("NodePool", "all", {"nodes": ["n-*"]})])
    repo.write("projects", projects(equal_quotas(jobs, nodes)))
    repo.commit()
    return repo
