"""Times plans, and checks each one, so that a broken product can't post a good time."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.bench import HERE, expect
from benchmarks.repos import GeneratedRepo
from benchmarks.rows import Cost


class PlanOutput:
    """The output of `plan -o json`."""

    def __init__(self, output: bytes) -> None:
        parsed = json.loads(output)
        self.actions: list[dict[str, Any]] = parsed["actions"]
        self.pending: list[str] = [each["job"] for each in parsed["pending"]]
        self.digest = hashlib.sha256(json.dumps(self.actions, sort_keys=True).encode()).hexdigest()[:10]

    def of_type(self, name: str) -> list[dict[str, Any]]:
        return [each for each in self.actions if each["type"] == name]

    def started(self) -> list[str]:
        return [each["job"] for each in self.of_type("start")]

    def whole_gpus_taken(self) -> list[tuple[str, int]]:
        """By node and index. For plans in which no job that starts is stopped again."""
        replicas = (each for start in self.of_type("start") for each in start["placements"])
        taken = [(each["node"], gpu) for each in replicas for gpu in each["gpus"]]
        expect("GPUs given out twice", len(taken) - len(set(taken)), 0)
        return taken


class Planning:
    """One plan, and ways to time it. Every run has to pass the check and give the same actions."""

    def __init__(self, repo: GeneratedRepo, check: Callable[[PlanOutput], None]) -> None:
        self.repo = repo
        self.digest = ""
        self._check = check

    def command(self, cache: Path | None = None) -> Cost:
        """The whole of `plan -o json`."""
        bench = self.repo.bench
        ran = bench.run(*self.repo.plan_command("-o", "json"), env=bench.environment(cache))
        self._accept(ran.output)
        return ran.cost

    def planner(self) -> Cost:
        """From the loaded repo and snapshot to the finished plan."""
        repo = self.repo
        ran = repo.bench.run(repo.bench.python, "-I", HERE / "planner_alone.py", repo.folder, repo.snapshot)
        times, _, plan = ran.output.partition(b"\n")
        self._accept(plan)
        return Cost(*map(float, times.split()))

    def _accept(self, output: bytes) -> None:
        plan = PlanOutput(output)
        self._check(plan)
        self.digest = self.digest or plan.digest
        expect("the actions' digest, on another run", plan.digest, self.digest)
