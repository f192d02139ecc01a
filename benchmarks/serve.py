"""A real `reconciler serve --git` process under a fleet of simulated agents and a stream of commits.

The batch nodes are full, and the other jobs queue. Jobs end at random, after an hour on average. A commit comes
every 2 to 4 seconds, whether or not the last has been taken in. It adds one job that can start, and replaces
the finished ones with new ones that queue, so the repo keeps its size.

A commit counts as seen when its webhook is sent. So the time includes the server's `git fetch`, and it ends
when the agent has received the order to start the job. Memory is the server's resident set, read every second.
It is flat where the median of the run's last quarter is at most 5% above that of its second quarter.

`python -m benchmarks serve` runs it for 10 minutes. `python -m benchmarks.serve` takes each size by itself.
"""

import argparse
import asyncio
import gc
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.bench import Bench, CheckFailed, check, expect
from benchmarks.rows import Row, Threshold, duration
from benchmarks.serve_agents import Connections, SyntheticAgent
from benchmarks.serve_repo import INTERACTIVE, ServedRepo
from reconciler.server.process_tuning import raise_open_files_limit
from reconciler.store.access import AccessStore
from reconciler.wire.api import PREFIX
from reconciler.wire.sync import HEARTBEAT

FLAT = 1.05
_MEAN_JOB_SECONDS = 3600
_INTERACTIVE_JOB_SECONDS = 5
_IDLE_SECONDS = 10
_PATIENCE = 300


class ServeFigures(NamedTuple):
    latencies: list[float]  # seconds, one for each commit
    memory: list[int]  # bytes, once a second
    idle_cores: float  # with heartbeats alone
    busy_cores: float
    endings: int

    def latency(self, share: float) -> float:
        return sorted(self.latencies)[math.ceil(share * len(self.latencies)) - 1]

    def memory_in_quarter(self, quarter: int) -> float:
        size = len(self.memory)
        return median(self.memory[size * (quarter - 1) // 4 : math.ceil(size * quarter / 4)])

    def rows(self, work: str) -> Iterator[Row]:
        usual, slow, longest = (self.latency(share) for share in (0.5, 0.95, 1))
        yield Row(
            f"{work}: from a commit being seen to its job starting",
            f"95% within {duration(slow)} (median {duration(usual)}, longest {duration(longest)},"
            f" of {len(self.latencies)} commits)",
            must=(Threshold("95% within 2 s", slow <= 2),),
            aim=Threshold("0.5 s", slow <= 0.5),
        )
        quarters = [self.memory_in_quarter(each) for each in (1, 2, 3, 4)]
        yield Row(
            f"the same: memory in each quarter of {len(self.memory)} s, in which {self.endings:,} jobs ended",
            f"{', '.join(f'{each / 1e6:.0f}' for each in quarters)} MB (at most {max(self.memory) / 1e6:.0f})",
            ratio=f"{quarters[3] / quarters[1] - 1:+.1%}",
            must=(
                Threshold(f"the last within {FLAT - 1:.0%} of the second", quarters[3] <= FLAT * quarters[1]),
            ),
        )
        yield Row(
            "the same: the server's processor use",
            f"{self.idle_cores:.0%} of a core with heartbeats alone, {self.busy_cores:.0%} with the commits",
        )


class ServerProcess(NamedTuple):
    process: psutil.Process
    port: int
    agent_token: str
    webhook_secret: str

    def processor_seconds(self) -> float:
        return sum(self.process.cpu_times()[:4])  # with that of the git commands that it ran


@contextmanager
def serving(bench: Bench, repo: ServedRepo) -> Iterator[ServerProcess]:
    state, log = bench.folder("serve") / "state", bench.folder("serve") / "serve.log"
    token, secret = AccessStore(state).create_token("agent"), os.urandom(16).hex()
    env = bench.environment() | {"RECONCILER_WEBHOOK_SECRET": secret}
    command = [
        bench.reconciler,
        "serve",
        "--git",
        repo.folder,
        "--listen",
        "127.0.0.1:0",
        "--state-dir",
        state,
    ]
    with log.open("wb") as output, subprocess.Popen(command, env=env, stdout=output, stderr=output) as server:
        try:
            until = time.monotonic() + _PATIENCE
            while not (found := re.search(r"listening on \S+:(\d+)\n", log.read_text())):
                if server.poll() is not None or time.monotonic() > until:
                    raise CheckFailed(f"the server didn't start:\n{log.read_text()}")
                time.sleep(0.1)
            yield ServerProcess(psutil.Process(server.pid), int(found[1]), token, secret)
        finally:
            server.terminate()


class Trial:
    def __init__(self, repo: ServedRepo, server: ServerProcess, pace: float) -> None:
        self._repo = repo
        self._server = server
        self._pace = pace
        self._random = Random(0)
        self._agents = [SyntheticAgent(name, server.port, self._started) for name in repo.nodes]
        self._running: list[tuple[SyntheticAgent, str, int]] = []  # batch jobs
        self._finished: list[str] = []  # and still in the repo
        self._seen_at: dict[str, float] = {}  # until it starts
        self._latencies: list[float] = []
        self._memory: list[int] = []
        self._endings = 0

    async def run(self, jobs: int, seconds: float) -> ServeFigures:
        for agent in self._agents:
            await agent.join(self._server.agent_token)
        async with asyncio.TaskGroup() as group:
            tasks = []
            for agent in self._agents:
                tasks.append(group.create_task(agent.run()))
                await asyncio.sleep(HEARTBEAT / len(self._agents))
            await _until(lambda: len(self._running) >= min(jobs, self._repo.room), "the batch jobs to start")
            await asyncio.sleep(3 * HEARTBEAT)
            gc.collect()
            gc.freeze()  # a pause of this process would count against the server
            idle = await self._cores(_IDLE_SECONDS)
            tasks += [group.create_task(self._end_jobs()), group.create_task(self._read_memory())]
            busy, _ = await asyncio.gather(self._cores(seconds), self._commit(seconds))
            await _until(lambda: not self._seen_at, "the last commits' jobs to start")
            for task in tasks:
                task.cancel()
        expect("jobs stopped before their end", sum(agent.stops for agent in self._agents), 0)
        return ServeFigures(self._latencies, self._memory, idle, busy, self._endings)

    async def _cores(self, seconds: float) -> float:
        before, began = self._server.processor_seconds(), time.monotonic()
        await asyncio.sleep(seconds)
        return (self._server.processor_seconds() - before) / (time.monotonic() - began)

    def _started(self, agent: SyntheticAgent, job: str, serial: int) -> None:
        if job.startswith(f"{INTERACTIVE}/"):
            self._latencies.append(time.monotonic() - self._seen_at.pop(job))
            lasts = _INTERACTIVE_JOB_SECONDS / self._pace
            asyncio.get_running_loop().call_later(lasts, self._finish, agent, job, serial)
        else:
            self._running.append((agent, job, serial))

    def _finish(self, agent: SyntheticAgent, job: str, serial: int) -> None:
        if agent.finish(serial):
            self._finished.append(job)
            self._endings += 1

    async def _end_jobs(self) -> None:
        rate = len(self._running) / _MEAN_JOB_SECONDS * self._pace
        while True:
            await asyncio.sleep(self._random.expovariate(rate))
            self._finish(*self._running.pop(self._random.randrange(len(self._running))))

    async def _commit(self, seconds: float) -> None:
        connections, proof = Connections(self._server.port), f"X-Gitlab-Token: {self._server.webhook_secret}"
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            await asyncio.sleep(self._random.uniform(2, 4) / self._pace)
            while self._finished:
                self._repo.retire(self._finished.pop())
            job = self._repo.add_interactive()
            self._seen_at[job] = time.monotonic()  # in case the server's own polling comes first
            await asyncio.to_thread(self._repo.commit)
            if job in self._seen_at:
                self._seen_at[job] = time.monotonic()
            await connections.post(f"{PREFIX}/webhook", b"{}", proof)
        connections.close()

    async def _read_memory(self) -> None:
        while True:
            self._memory.append(self._server.process.memory_info().rss)
            await asyncio.sleep(1)


async def _until(condition: Callable[[], bool], what: str) -> None:
    until = time.monotonic() + _PATIENCE
    while not condition():
        check(time.monotonic() < until, f"waited {_PATIENCE} seconds for {what}")
        await asyncio.sleep(0.1)


def run(bench: Bench) -> Iterator[Row]:
    return measure(
        bench, bench.sized(1000, least=2), bench.sized(10_000, least=20), bench.sized(600, least=4)
    )


def measure(bench: Bench, agents: int, jobs: int, seconds: int, pace: float = 1) -> Iterator[Row]:
    repo = ServedRepo(bench.folder("serve") / "repo", bench.environment(), agents, jobs)
    repo.commit()
    with serving(bench, repo) as server:
        raise_open_files_limit()  # only now, so that the server starts with the user's
        try:
            figures = asyncio.run(Trial(repo, server, pace).run(jobs, seconds))
        except* (CheckFailed, OSError, EOFError) as failures:
            raise CheckFailed(str(failures.exceptions[0])) from failures
    return figures.rows(f"`serve` with {agents:,} agents and {jobs:,} jobs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument(
        "--pace", type=float, default=1, help="commit and end jobs so much faster, to find a leak"
    )
    parser.add_argument("--reconciler", type=Path, default=Path(sys.executable).with_name("reconciler"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-") as top:
        bench = Bench(Path(top), options.reconciler)
        for row in measure(bench, options.agents, options.jobs, options.seconds, options.pace):
            print(row.progress(judged=False))


if __name__ == "__main__":
    main()
