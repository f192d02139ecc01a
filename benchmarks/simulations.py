"""Times `simulate`, and checks each run, so that a broken product can't post a good figure."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.bench import check, expect
from benchmarks.repos import GeneratedRepo, Spec
from benchmarks.rows import Cost


class WorkloadLine(NamedTuple):
    """A line of a workload."""

    name: str
    arrival: float
    duration: float
    spec: Spec


class Played(NamedTuple):
    cost: Cost
    jobs: list[dict[str, Any]]  # in the workload's order
    allocation: float  # the share of the GPUs that is in use after the last arrival


class SimulateCommand:
    """A workload, saved beside its repo, in which every job has to succeed."""

    def __init__(self, repo: GeneratedRepo, arrivals: Sequence[WorkloadLine]) -> None:
        self.repo = repo
        self.arrivals = arrivals
        self.workload = repo.folder.with_name("workload.jsonl")
        self.workload.write_text("".join(f"{json.dumps(each._asdict())}\n" for each in arrivals))

    def play(self) -> Played:
        bench = self.repo.bench
        ran = bench.run(
            bench.reconciler, "simulate", self.repo.folder, "--workload", self.workload, "-o", "json"
        )
        report = json.loads(ran.output)
        jobs = report["jobs"]
        expect("jobs that succeeded", sum(job["state"] == "succeeded" for job in jobs), len(self.arrivals))
        for asked, job in zip(self.arrivals, jobs, strict=True):
            expect("a job in the report", job["job"], f"{asked.spec['project']}/{asked.name}")
            check(job["end"] >= asked.arrival + asked.duration, f"{job['job']} ended too soon")
        return Played(ran.cost, jobs, report["gpuAllocation"])
