"""Generated cluster repos, in git, and in the YAML that `submit` writes."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import Bench, check

Spec = dict[str, Any]
JOBS_A_FILE = 50
_TAKEN_AT = re.compile(r'("at": ?)([0-9.]+)')
_PLAIN = re.compile(r"(?!(true|false|null|yes|no|on|off|y|n)$)[A-Za-z/][\w./=-]*|[0-9]+([KMGT]i|[%smhd])")


class GeneratedDocument(NamedTuple):
    kind: str
    name: str
    spec: Spec

    def text(self) -> str:
        """The product's own writer would take longer over 50,000 of these than the benchmarks do."""
        head = f"apiVersion: reconciler/v1\nkind: {self.kind}\nmetadata: {{name: {self.name}}}\n"
        return head + "".join(_block({"spec": self.spec}, ""))


def _block(fields: Mapping[str, object], indent: str) -> Iterator[str]:
    for key, value in fields.items():
        if value and isinstance(value, dict):
            yield f"{indent}{key}:\n"
            yield from _block(value, f"{indent}  ")
        else:
            yield f"{indent}{key}: {_inline(value)}\n"


def _inline(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else json.dumps(value)


class GeneratedRepo:
    def __init__(self, bench: Bench, name: str) -> None:
        self.bench = bench
        self.folder = bench.folder(f"{name}/repo")
        self.snapshot: Path | None = None
        self._git("init", "--quiet", "--initial-branch=main")
        self.write("cluster", [GeneratedDocument("Cluster", "large", {})])

    def write(self, name: str, documents: Iterable[GeneratedDocument]) -> None:
        path = self.folder / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("---\n".join(each.text() for each in documents))

    def write_jobs(self, jobs: Sequence[GeneratedDocument], stem: str = "jobs") -> None:
        for first in range(0, len(jobs), JOBS_A_FILE):
            self.write(f"jobs/{stem}-{first // JOBS_A_FILE}", jobs[first : first + JOBS_A_FILE])

    def commit(self) -> None:
        self._git("add", "--all")
        self._git("-c", "gc.auto=0", "-c", "maintenance.auto=false", "commit", "--quiet", "--message=Change")

    def settle(self) -> None:
        """Commits, and takes a snapshot of the cluster an hour after that was applied."""
        self.commit()
        after = self.folder.with_name("snapshot.json")
        self.bench.run(*self.plan_command("--after", after, "-o", "json"))
        # Edited in place, so that the file keeps the layout that the product gave it.
        text, found = _TAKEN_AT.subn(lambda at: f"{at[1]}{float(at[2]) + 3600}", after.read_text(), count=1)
        check(found, "the snapshot has no time")
        after.write_text(text)
        self.snapshot = after

    def forget_machines(self) -> None:
        """A real cluster's repo has none: its nodes are in the snapshot."""
        (self.folder / "machines.yaml").unlink()

    def plan_command(self, *options: object) -> list[object]:
        observed = ("--observed", self.snapshot) if self.snapshot else ()
        return [self.bench.reconciler, "plan", self.folder, *observed, *options]

    def _git(self, *arguments: str) -> None:
        self.bench.run("git", "-C", self.folder, *arguments)
