"""One run of the benchmarks: its folder, its sizes, and the timing of commands."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.rows import Cost, median_cost

HERE = Path(__file__).parent


class CheckFailed(Exception):
    """A command failed, or did something other than its row claims."""


def check(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)


def expect(what: str, found: object, wanted: object) -> None:
    check(found == wanted, f"{what}: {found}, where it should be {wanted}")


class Ran(NamedTuple):
    cost: Cost
    output: bytes


class TraceSlice(NamedTuple):
    """A part of a trace, and the size of the cluster that it is played on."""

    nodes: int
    every: int = 1  # one job in this many
    first: int = 0  # starting with this one

    def __str__(self) -> str:
        return f"{self.nodes}:{self.every}" + (f":{self.first}" if self.first else "")


@dataclass(frozen=True)
class Bench:
    top: Path
    reconciler: Path  # the installed command
    scale: float = 1.0
    runs: int = 3
    trace: Path | None = None
    shows_commands: bool = False
    slices: tuple[TraceSlice, ...] = ()  # instead of the usual ones
    slurm: Path | None = None  # where Debian's packages of it are unpacked

    @property
    def python(self) -> Path:
        """The interpreter that the command runs in."""
        return self.reconciler.with_name("python")

    @property
    def is_full_size(self) -> bool:
        return self.scale == 1

    def sized(self, full: float, least: int = 1) -> int:
        return max(least, round(full * self.scale))

    def folder(self, name: str) -> Path:
        (self.top / name).mkdir(parents=True, exist_ok=True)
        return self.top / name

    def trace_file(self, name: str, source: str) -> Path:
        """In the folder of traces, or in one directly inside it."""
        places = [self.trace / name, *sorted(self.trace.glob(f"*/{name}"))] if self.trace else []
        found = [each for each in places if each.is_file()]
        check(found, f"give --trace the folder that holds {name}: {source}")
        return found[0]

    def environment(self, cache: Path | None = None) -> dict[str, str]:
        """Nothing of the user's own state or settings; unless it is given one, an empty cache."""
        cache = cache or Path(tempfile.mkdtemp(dir=self.folder("caches")))
        ours = ("RECONCILER_", "GIT_", "NOMAD_", "SLURM_", "SBATCH_", "PYTHON")
        return {key: value for key, value in os.environ.items() if not key.startswith(ours)} | {
            "RECONCILER_CACHE_DIR": str(cache),
            "XDG_CACHE_HOME": str(cache),
            "XDG_STATE_HOME": str(self.top / "state"),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            **{f"GIT_{role}_NAME": "Benchmark" for role in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{role}_EMAIL": "benchmark@example.org" for role in ("AUTHOR", "COMMITTER")},
        }

    def run(self, *command: object, env: dict[str, str] | None = None, status: int = 0) -> Ran:
        """Its output goes to a file, so that no reader holds it up."""
        words = list(map(str, command))
        if self.shows_commands and words[0] != "git":
            print(f"    $ {shlex.join(words)}", file=sys.stderr, flush=True)
        figures, output = (self.folder("last") / name for name in ("figures", "output"))
        with output.open("wb") as file:
            done = subprocess.run(
                [sys.executable, "-I", "-S", HERE / "stopwatch.py", figures, *words],
                cwd=self.top,
                env=env or self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.PIPE,
            )
        said = (done.stderr or output.read_bytes())[-500:].decode(errors="replace")
        check(not done.returncode, f"{words[0]} could not be run: {said}")
        code, wall, processor, memory = figures.read_text().split()
        check(int(code) == status, f"`{shlex.join(words)}` exited with {code}: {said}")
        return Ran(Cost(float(wall), float(processor), int(memory)), output.read_bytes())

    def medians(self, *sides: Callable[[], Cost]) -> list[Cost]:
        """The sides take turns, so that a change in the machine's load falls on all of them."""
        rounds = [[side() for side in sides] for _ in range(self.runs)]
        return [median_cost(costs) for costs in zip(*rounds, strict=True)]

    def byte_compile(self) -> None:
        """As installing a wheel does. An editable install may never have been."""
        script = "import compileall, reconciler; compileall.compile_dir(reconciler.__path__[0], quiet=1)"
        subprocess.run([self.python, "-I", "-c", script], check=True)
