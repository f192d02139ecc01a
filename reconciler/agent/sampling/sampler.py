"""Samples the nodes of one machine, on a thread of its own.

It reads the GPUs every second, and gives the means every ten, so a job that works in bursts isn't taken for an idle
one. The periods of its samples follow each other with no gap. It only reads, and shares no lock with the heartbeat
but the one that keeps NVML from being closed under it.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from reconciler.agent.runs import RunClaim, SupervisedRun
from reconciler.agent.sampling.host_use import HostUse, ProcessTable
from reconciler.agent.sampling.meter import GpuMeter, PlacedReplica, ReplicaProcesses
from reconciler.model.samples import SAMPLE_LIFETIME, SAMPLE_SECONDS, NodeSample, ReplicaSample

_READ_SECONDS = 1.0

_log = logging.getLogger("reconciler")

Placements = Callable[[], Mapping[str, Sequence[PlacedReplica]]]
"""The replicas that each node should have now."""


@dataclass
class _Followed:
    run: SupervisedRun
    claim: RunClaim
    use: HostUse
    measured_at: float


class Sampler:
    def __init__(
        self, meters: Mapping[str, GpuMeter], placements: Placements, clock: Callable[[], float] = time.time
    ) -> None:
        """`meters` has the nodes to sample. `placements` and `clock` are called on the sampler's thread."""
        self._meters = meters
        self._placements = placements
        self._clock = clock
        self._followed: dict[str, dict[PlacedReplica, _Followed]] = {}  # by node
        self._since = time.monotonic()
        self._latest: dict[str, NodeSample] = {}
        self._closed = threading.Event()

    def latest(self) -> dict[str, NodeSample]:
        """From any thread. Empty once they are old, as when the driver hangs."""
        return dict(self._latest) if time.monotonic() - self._since < SAMPLE_LIFETIME else {}

    def start(self) -> None:
        if self._meters:
            threading.Thread(target=self._run, name="sampler", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def read(self) -> None:
        placed, followed = self._placements(), {}
        table: ProcessTable | None = None
        for node in placed.keys() & self._meters.keys():
            before, now = self._followed.get(node, {}), {}
            for replica in placed[node]:
                if replica in before:
                    now[replica] = before[replica]
                elif (run := SupervisedRun(replica.folder)).is_running() and (claim := run.claim()):
                    table = table or ProcessTable()
                    now[replica] = _Followed(run, claim, table.use_of(run, claim), time.monotonic())
            followed[node] = now
        self._followed = followed
        for node, meter in self._meters.items():
            meter.read(followed.get(node, {}).keys())

    def take(self) -> dict[str, NodeSample]:
        """Ends the period."""
        table = ProcessTable() if any(self._followed.values()) else None
        now, at, samples = time.monotonic(), round(self._clock(), 3), {}
        seconds = max(round(now - self._since, 3), 0.001)
        for node, meter in self._meters.items():
            running = {
                key: each for key, each in self._followed.get(node, {}).items() if each.run.is_running()
            }
            cores = {replica: _measure(each, table) for replica, each in running.items() if table}
            gpus = meter.take(
                {
                    key: ReplicaProcesses(each.use.pids, bool(each.claim.mps_pipes))
                    for key, each in running.items()
                }
            )
            replicas = tuple(
                ReplicaSample(key.serial, key.rank, gpus.by_replica[key], cores[key], each.use.memory)
                for key, each in running.items()
            )
            samples[node] = NodeSample(at, seconds, gpus.cards, replicas, meter.is_simulated)
        self._latest, self._since = samples, now
        return samples

    def _run(self) -> None:
        due, last_failure = time.monotonic() + _READ_SECONDS / 2, ""  # the first comes early
        while not self._closed.is_set():
            try:
                self.read()
                if time.monotonic() >= due:
                    due = time.monotonic() + SAMPLE_SECONDS - _READ_SECONDS / 2
                    self.take()
            except Exception as error:  # use is then unknown for a time, and nothing else may suffer
                if repr(error) != last_failure and not self._closed.is_set():
                    _log.warning(f"can't sample what the jobs use: {error!r}")
                last_failure = repr(error)
            self._closed.wait(_READ_SECONDS)


def _measure(replica: _Followed, table: ProcessTable) -> float | None:
    """Renews its use, and returns the cores that it has used since the last time."""
    old, since = replica.use, replica.measured_at
    new = replica.use = table.use_of(replica.run, replica.claim)
    replica.measured_at = time.monotonic()
    seconds = replica.measured_at - since
    if old.cpu_seconds is None or new.cpu_seconds is None or old.cpu_source != new.cpu_source:
        return None
    is_too_short = seconds < _READ_SECONDS / 4  # the kernel counts in ticks
    used = round(new.cpu_seconds - old.cpu_seconds, 6)  # below zero if a process was reaped by a stranger
    return None if is_too_short or used < 0 else round(used / seconds, 3)
