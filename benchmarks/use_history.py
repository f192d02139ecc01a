"""What the history of use costs with 1,000 nodes of 8 GPUs: the store after a month, and the recorder's time.

A month has two billion samples, so it is fed to the real store more coarsely, in ways that change no row that is
left at the end. An attempt is written when it ends, with one point for each step that it would have by then. One
that will have been dropped by the end of the month gets a single point. The totals are written every ten minutes,
and every minute in the last hour. The recorder is then timed on that store, with every sample.
"""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from math import exp, log
from typing import cast

from benchmarks.bench import Bench, check, expect
from benchmarks.rows import Row, Threshold, duration
from reconciler.backends.protocol import Backend
from reconciler.control.inspecting.real_use import ServedUse
from reconciler.control.serving.use_recorder import UseRecorder
from reconciler.model import events as e
from reconciler.model.jobs import Request, Terms
from reconciler.model.log_summary import LogWindow
from reconciler.model.records import Placement
from reconciler.model.samples import GpuSample, NodeSample, ReplicaSample
from reconciler.model.use_history import Account, UsePoint, step_for
from reconciler.store import use_history
from reconciler.store.use_history import BusyTotals, NewPoint, Reading, UseStore

HOUR, MONTH = 3600, 30 * 86400
SHORTEST, LONGEST = 600, 7 * 86400  # of a job; spread evenly in the logarithm
TIMED = 600


def month_of_attempts(gpus: int) -> list[tuple[float, float]]:
    """Each one's end and start, in the order of their ends. Every GPU is always taken by a job of its own."""
    chance, attempts = random.Random(0), []
    for _ in range(gpus):
        start = 0.0
        while start < MONTH:
            end = min(start + exp(chance.uniform(log(SHORTEST), log(LONGEST))), MONTH)
            attempts.append((end, start))
            start = end
    return sorted(attempts)


def points_of(serial: int, start: float, end: float, *, is_kept: bool) -> Iterator[NewPoint]:
    step = int(step_for(end - start))
    edges = [start + each for each in range(0, int(end - start) + 1, step)] if is_kept else [start]
    for first, last in pairwise([*edges, end]):
        point = UsePoint(first, last, last - first, 0.8, 6e10, 300, 60, 7.5, 3e10)
        yield NewPoint(serial, f"team-{serial % 100}/training-run-{serial}", 1, start, False, point)


def feed_month(store: UseStore, gpus: int, accounts: list[Account]) -> int:
    attempts, written = month_of_attempts(gpus), 0
    first_kept = len(attempts) - gpus - use_history.ENDED_ATTEMPTS_KEPT
    for now in (*range(0, MONTH - HOUR, 600), *range(MONTH - HOUR, MONTH + 1, 60)):
        points: list[NewPoint] = []
        while written < len(attempts) and attempts[written][0] <= now:
            end, start = attempts[written]
            points += points_of(written, start, end, is_kept=written >= first_kept)
            written += 1
        store.add_points(points)
        measured = now * gpus / len(accounts)
        store.add_totals(BusyTotals(accounts, [Reading(now, [measured, 0.8 * measured] * len(accounts))]))
        if now % (6 * HOUR) == 0:
            store.thin(now, gpus)
    return len(attempts)


class BusyCluster:
    """As much of a back end as the recorder reads. A job runs on each GPU, and a quarter as many wait."""

    def __init__(self, nodes: int, accounts: Sequence[Account], first_serial: int) -> None:
        self.now = float(MONTH)
        self._log: list[e.LoggedEvent] = []
        self._samples: dict[str, NodeSample] = {}
        self._replicas: list[list[ReplicaSample]] = [[] for _ in range(nodes)]
        terms, gpu = Terms(Request(gpus=1)), GpuSample(0.8, 60 << 30, 300, 60)
        for number in range(10 * nodes):
            account, (node, index) = accounts[number % len(accounts)], divmod(number, 8)
            job, serial = f"{account.project}/job-{number}", first_serial + number
            event: e.Event = e.Submitted(job, "", terms)
            if node < nodes:
                places = (Placement(f"node-{node}", (index,)),)
                event = e.Started(job, 1, terms, places, 30, account.group, 1, owner=account.owner)
                self._replicas[node].append(ReplicaSample(serial, 0, (gpu,), 7.5, 30 << 30))
            self._log.append(e.LoggedEvent(serial, self.now, event))

    def pass_a_second(self) -> None:
        self.now += 1
        for node in range(int(self.now) % 10, len(self._replicas), 10):
            self._samples[f"node-{node}"] = NodeSample(self.now, 10, (), tuple(self._replicas[node]))

    def samples(self) -> dict[str, NodeSample]:
        return dict(self._samples)

    def events_since(self, at: float) -> LogWindow:
        return LogWindow(self._log, False)

    def events(self, after: int) -> list[e.LoggedEvent]:
        return []


def run(bench: Bench) -> Iterator[Row]:
    nodes, store = bench.sized(1000), UseStore(bench.folder("use-history"))
    gpus, timed = 8 * nodes, bench.sized(TIMED, least=60)
    accounts = [Account(f"team-{n % 100}", f"owner-{n}", "default", False) for n in range(bench.sized(500))]
    with closing(store):
        attempts = feed_month(store, gpus, accounts)
    size, began = store.path.stat().st_size, time.process_time()
    busy = sum(each.busy for each in store.between(MONTH / 3, MONTH).values())
    asked = time.process_time() - began
    expect("the busy GPU-hours of 20 days", round(busy / HOUR), round(0.8 * gpus * 20 * 24))
    work = f"`use.db` after a month of {gpus:,} GPUs, {attempts:,} attempts and {len(accounts)} owners"
    yield Row(work, f"{size / 1e6:,.0f} MB", must=(Threshold("at most 200 MB", size <= 200e6),))
    yield Row("The busy totals of 20 days of that", duration(asked))

    cluster = BusyCluster(nodes, accounts, attempts)
    served = ServedUse(store, cluster.samples)
    recorder = UseRecorder(served, lambda: cast(Backend, cluster), clock=lambda: cluster.now)
    began = time.process_time()
    with closing(store):
        for _ in range(timed):
            recorder.poll()
            cluster.pass_a_second()
    share = (time.process_time() - began) / timed
    measured = sum(each.measured for each in store.between(MONTH, cluster.now).values())
    check(measured > gpus * (timed - 30) and not recorder.warnings, f"samples were lost: {recorder.warnings}")
    work = f"The recorder, with {gpus:,} jobs running and {2 * nodes:,} waiting"
    yield Row(work, f"{share:.1%} of a core", must=(Threshold("at most 5%", share <= 0.05),))
