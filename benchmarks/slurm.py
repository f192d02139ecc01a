"""What a researcher waits for, beside Slurm: one job to begin, many short jobs to end, and a crowd to be served.

Both clusters are up throughout, and take turns. Every job is the same script, which writes down when it began.
"""

import ctypes
import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import Bench, check, expect
from benchmarks.daemons import until
from benchmarks.live_cluster import LiveCluster, live_cluster
from benchmarks.rows import Cost, Row, as_fast, median_cost
from benchmarks.slurm_cluster import PACKAGES, SlurmCluster, slurm_cluster

NODES = 4
SCRIPT = '#!/bin/bash\necho $EPOCHREALTIME > "$1$N$SLURM_ARRAY_TASK_ID"\n'
ONE_BY_ONE = """
import sys
from reconciler import Client

client = Client()
for number in range(int(sys.argv[2])):
    client.run(["./job.sh", f"{sys.argv[1]}{number}"], gpus=1)
"""
_STARTS_A_RUN = 15  # Slurm starts a job anywhere within a second, so the median of a few says little
_CLONE_NEWNET = 0x40000000
_NO_PEER = (
    f"NO PEER: as root, `apt-get download {PACKAGES}`, unpack each with `dpkg-deb --extract DEB DIR`,"
    " and give --slurm DIR"
)


class Command(NamedTuple):
    words: Sequence[object]
    folder: Path
    env: Mapping[str, str]

    def start(self) -> subprocess.Popen[bytes]:
        words = list(map(str, self.words))
        return subprocess.Popen(
            words,
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )


class Timing(NamedTuple):
    """From the first command on."""

    last_start: Cost
    all_ended: Cost  # as the cluster's own listing has it


Commands = Callable[[str], Sequence[Command]]
"""Given how the names of the jobs' files begin, the commands that submit them."""


def run(bench: Bench) -> Iterator[Row]:
    """On a thread of its own, since a network namespace belongs to a thread and to what that starts."""
    with ThreadPoolExecutor(1) as thread:
        yield from thread.submit(_rows, bench).result()


def _rows(bench: Bench) -> list[Row]:
    users = [f"user{number}" for number in range(bench.sized(50, least=2))]
    with ExitStack() as stack:
        slurm, nodes = None, bench.sized(NODES)
        if bench.slurm and os.geteuid() == 0:
            _leave_the_network(bench)
            slurm = stack.enter_context(slurm_cluster(bench, bench.slurm.resolve(), nodes))
        stamps = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-stamps-")))
        stamps.chmod(0o711)  # under root, jobs run as the agents' default user
        race = Race(bench, stack.enter_context(live_cluster(bench, nodes, users)), slurm, stamps)
        return [race.first_instruction(), *race.short_jobs(), race.crowd()]


def _leave_the_network(bench: Bench) -> None:
    check(ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0, "can't make a network namespace for Slurm")
    bench.run("ip", "link", "set", "lo", "up")
    bench.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # Slurm's look-ups ignore 127.0.0.1


class Race:
    def __init__(self, bench: Bench, ours: LiveCluster, slurm: SlurmCluster | None, stamps: Path) -> None:
        self._bench, self._ours, self._slurm, self._stamps = bench, ours, slurm, stamps
        self._env = next(iter(ours.environments.values()))
        self._script_alone = self._folder("script")
        self._heats = count()
        self._chance = random.Random(1)

    def first_instruction(self) -> Row:
        files = self._bench.sized(200, least=2)
        folder = self._folder("code", sources=files - 1)

        def edit_and_run(stamp: str) -> list[Command]:
            with (folder / "package0/module0.py").open("a") as source:
                source.write(f"# {stamp}\n")
            return [self._run(folder, self._env, "--", "./job.sh", stamp)]

        def start_of(cluster: LiveCluster | SlurmCluster, commands: Commands) -> Cost:
            time.sleep(self._chance.random() * min(self._bench.scale, 1))  # out of step with any timer
            return self._time(cluster, commands, 1).last_start

        self._time(self._ours, edit_and_run, 1)  # it sends the whole folder
        sides = [partial(start_of, self._ours, edit_and_run)]
        sides += [partial(start_of, self._slurm, lambda stamp: [self._sbatch(stamp)])] if self._slurm else []
        rounds = [[side() for side in sides] for _ in range(self._bench.runs * _STARTS_A_RUN)]
        ours, *peer = map(median_cost, zip(*rounds, strict=True))
        work = (
            f"From `run` to the job's first instruction, with a folder of {files} files of which one changed"
        )
        return as_fast(work, ours, "sbatch", *peer, 1, 2) if peer else Row(work, str(ours), problem=_NO_PEER)

    def short_jobs(self) -> Iterator[Row]:
        jobs, folder = self._bench.sized(300, least=3), self._script_alone
        matrix = "N=" + ",".join(map(str, range(jobs)))
        python = self._bench.python, "-c", ONE_BY_ONE
        ways: list[tuple[LiveCluster | SlurmCluster, Commands]] = [
            (
                self._ours,
                lambda x: [self._run(folder, self._env, "-d", "--matrix", matrix, "--", "./job.sh", x)],
            ),
            (self._ours, lambda stamp: [Command((*python, stamp, jobs), folder, self._env)]),
        ]
        if self._slurm:
            ways.append((self._slurm, lambda stamp: [self._sbatch(stamp, f"--array=1-{jobs}")]))
            ways.append((self._slurm, lambda stamp: [self._sbatch(f"{stamp}{n}") for n in range(jobs)]))
        costs = self._bench.medians(*[lambda way=way: self._time(*way, jobs).all_ended for way in ways])
        peers = sorted(zip(costs[2:], ("one `sbatch --array`", "`sbatch` for each"), strict=False))
        for cost, how in zip(costs, ("as one `run --matrix`", "one by one through `Client`"), strict=False):
            work, ours = f"{jobs} trivial one-GPU jobs, {how}", _with_rate(cost, jobs)
            if peers:
                (best, way), (worse, _) = peers
                peer = f"{way}: {_with_rate(best, jobs)}; the other way, {worse}"
                yield as_fast(work, cost, way, best, 1.25, 3)._replace(ours=ours, peer=peer)
            else:
                yield Row(work, ours, problem=_NO_PEER)

    def crowd(self) -> Row:
        """Each user has a folder and a token of their own. One command that fails fails the benchmark."""
        users = self._ours.environments
        folders = {user: self._folder(user, sources=self._bench.sized(20)) for user in users}
        before = Counter(job["owner"] for job in self._ours.get("jobs"))

        def everybody(stamp: str) -> list[Command]:
            return [self._run(folders[x], env, "-d", "--", "./job.sh", stamp + x) for x, env in users.items()]

        cost = self._time(self._ours, everybody, len(users), at_once=True).all_ended
        listed = self._ours.get("jobs")
        expect("new jobs by owner", Counter(job["owner"] for job in listed) - before, Counter(list(users)))
        expect("states", {job["state"] for job in listed}, {"succeeded"})
        return Row(
            f"{len(users)} users `run` at once, each at the first try, until all jobs have ended", str(cost)
        )

    def _time(
        self, cluster: LiveCluster | SlurmCluster, submit: Commands, jobs: int, *, at_once: bool = False
    ) -> Timing:
        (out := self._stamps / str(next(self._heats))).mkdir()
        out.chmod(0o777)
        commands, began = submit(f"{out}/job"), time.time()
        started = (each.start() for each in commands)
        for process in list(started) if at_once else started:
            said = process.communicate()[1].decode(errors="replace")
            check(
                not process.returncode,
                f"{process.args!r:.80} exited with {process.returncode}: {said[-500:]}",
            )
        until(lambda: len(list(out.iterdir())) >= jobs, f"{jobs} jobs to start", 0.05)
        until(cluster.is_idle, "the queue to empty", 0.05)
        ended = time.time()
        stamps = [float(each.read_text()) for each in out.iterdir()]
        expect("jobs that ran", len(stamps), jobs)
        return Timing(Cost(max(stamps) - began), Cost(ended - began))

    def _run(self, folder: Path, env: Mapping[str, str], *arguments: str) -> Command:
        return Command((self._bench.reconciler, "run", "-g", 1, *arguments), folder, env)

    def _sbatch(self, stamp: str, *flags: str) -> Command:
        assert self._slurm
        words = "sbatch", "--gres=gpu:1", "--output=/dev/null", *flags, "job.sh", stamp
        return Command(words, self._script_alone, self._slurm.env)

    def _folder(self, name: str, sources: int = 0) -> Path:
        """The script, beside so many files of about 4 kB that differ from all others."""
        folder = self._bench.folder(f"slurm/folders/{name}")
        (folder / "job.sh").write_text(SCRIPT)
        (folder / "job.sh").chmod(0o755)
        for number in range(sources):
            (package := folder / f"package{number // 20}").mkdir(exist_ok=True)
            (package / f"module{number}.py").write_text(f"{name}_{number} = {os.urandom(2000).hex()!r}\n")
        return folder


def _with_rate(cost: Cost, jobs: int) -> str:
    return f"{cost}, {jobs / cost.wall:.1f} a second"
