"""The cluster repo of the `serve` benchmark: a git repository whose number of jobs stays the same."""

import subprocess
from itertools import count
from pathlib import Path

from benchmarks.serve_agents import GPUS

PROJECTS = 20
JOBS_IN_A_FILE = 20
INTERACTIVE = "interactive"
"""A pool of a twentieth of the nodes, and its only project. The queue can't use it, so a job there can start."""


class ServedRepo:
    def __init__(self, folder: Path, env: dict[str, str], nodes: int, jobs: int) -> None:
        self.folder = folder
        self._env = env
        spare = max(nodes // 20, 1)
        self.nodes = [f"batch-{at}" for at in range(nodes - spare)]
        self.room = len(self.nodes) * GPUS  # for so many batch jobs
        self.nodes += [f"{INTERACTIVE}-{at}" for at in range(spare)]
        self._numbers = count()
        self._files: dict[str, dict[str, str]] = {}
        self._file_of: dict[str, str] = {}
        self._changed: set[str] = set()
        (folder / "jobs").mkdir(parents=True)
        (folder / "cluster.yaml").write_text(_cluster(self.room // PROJECTS, spare * GPUS))
        for at in range(jobs):
            file = at // JOBS_IN_A_FILE
            self._add(f"team-{file % PROJECTS}", f"jobs/{file}.yaml")
        self._git("init", "--quiet", "--initial-branch=main")

    def add_interactive(self) -> str:
        return self._add(INTERACTIVE, f"jobs/{INTERACTIVE}.yaml")

    def retire(self, job: str) -> None:
        """A batch job gives way to a new one, which joins the queue."""
        file, project = self._file_of.pop(job), job.partition("/")[0]
        del self._files[file][job]
        self._changed.add(file)
        if project != INTERACTIVE:
            self._add(project, file)

    def commit(self) -> None:
        for file in self._changed:
            (self.folder / file).write_text("---\n".join(self._files[file].values()))
        self._changed.clear()
        self._git("add", ".")
        self._git("commit", "--quiet", "--message=Change jobs")

    def _add(self, project: str, file: str) -> str:
        number = next(self._numbers)
        job, pool = f"{project}/run-{number}", INTERACTIVE if project == INTERACTIVE else "batch"
        self._files.setdefault(file, {})[job] = _document(
            "Job",
            f"run-{number}",
            f"project: {project}",
            f"command: [python, train.py, --seed, '{number}']",
            "env: {EPOCHS: 3}",
            f"resources: {{gpus: 1, cpu: {4 << number % 2}, memory: {16 << number % 3}Gi}}",
            f"constraints: [tier={pool}]",
        )
        self._file_of[job] = file
        self._changed.add(file)
        return job

    def _git(self, *arguments: str) -> None:
        subprocess.run(["git", *arguments], cwd=self.folder, env=self._env, check=True)


def _cluster(team_quota: int, interactive_quota: int) -> str:
    documents = [_document("Cluster", "benchmark", "backend: agents")]
    for pool in ("batch", INTERACTIVE):
        documents.append(_document("NodePool", pool, f"nodes: ['{pool}-*']", f"labels: {{tier: {pool}}}"))
    documents += [_document("Project", f"team-{at}", f"quota: {team_quota}") for at in range(PROJECTS)]
    return "---\n".join([*documents, _document("Project", INTERACTIVE, f"quota: {interactive_quota}")])


def _document(kind: str, name: str, *spec: str) -> str:
    lines = "".join(f"  {line}\n" for line in spec)
    return f"apiVersion: reconciler/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec:\n{lines}"
