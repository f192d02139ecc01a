"""The replicas of one node: each is started at most once, and its end is kept until it is acknowledged."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from reconciler.agent import disk, environment
from reconciler.agent.devices import DeviceError, Devices
from reconciler.agent.launcher import Command, Launcher
from reconciler.agent.runs import Control, Run, State
from reconciler.model.policy import Policy
from reconciler.model.reports import ReplicaStatus
from reconciler.wire.assignment import ReplicaOrder, Start

RUNS = "runs"
KEPT_ATTEMPTS = 20  # whose logs a node keeps for each job; a service may restart for ever

Key = tuple[int, int]  # the attempt's serial, and the rank


def log_folder(node_folder: Path, job_serial: int, attempt_serial: int, rank: int) -> Path:
    return node_folder / "logs" / str(job_serial) / str(attempt_serial) / str(rank)


class Replicas:
    def __init__(self, node: str, folder: Path, work: Path, devices: Devices, launcher: Launcher) -> None:
        self._node = node
        self._folder = folder
        self._work = work
        self._devices = devices
        self._launcher = launcher
        self.runs: dict[Key, Run] = {}
        for path in disk.entries(folder / RUNS):
            serial, _, rank = path.name.partition(".")
            if serial.isdecimal() and rank.isdecimal():
                self.runs[int(serial), int(rank)] = run = Run(path)
                launcher.ports.reserve(_ports_of(run))

    def statuses(self) -> tuple[ReplicaStatus, ...]:
        return tuple(
            ReplicaStatus(*key, **asdict(state), master_port=claim.master_port, ports=claim.ports)
            for key, run in sorted(self.runs.items())
            if (claim := run.claim()) and (state := run.state())
        )

    def master_port(self, serial: int) -> int:
        run = self.runs.get((serial, 0))
        claim = run.claim() if run else None
        return claim.master_port if claim else 0

    def match(self, orders: Sequence[ReplicaOrder], policy: Policy) -> None:
        for key in self.runs.keys() - {(order.serial, order.rank) for order in orders}:
            self._drop(key)
        for order in sorted(orders, key=lambda order: not order.stop):  # no failed start may hold up a stop
            self._follow(order, policy)

    def _drop(self, key: Key) -> None:
        run = self.runs[key]
        run.stop()
        self._launcher.look_after(run)
        if not run.is_running():
            self._launcher.ports.release(_ports_of(run))
            run.remove()
            del self.runs[key]

    def _follow(self, order: ReplicaOrder, policy: Policy) -> None:
        key = (order.serial, order.rank)
        if key not in self.runs:
            if not (order.stop or order.start):
                return
            self.runs[key] = Run(self._folder / RUNS / f"{order.serial}.{order.rank}")
        run = self.runs[key]
        if order.stop:
            run.stop(order.grace_period)
        else:
            run.tell(Control(order.grace_period, order.deadline))
            if order.start and run.claim() is None:
                try:
                    self._launcher.start(run, self._command(order, order.start, policy))
                except (DeviceError, OSError) as error:
                    run.rule_out(State("refused", message=str(error)))
        self._launcher.look_after(run)

    def _command(self, order: ReplicaOrder, start: Start, policy: Policy) -> Command:
        gpus = self._devices.environment(policy, start)
        workdir = self._workdir(start)
        logs = log_folder(self._folder, start.job_serial, order.serial, order.rank)
        _prune(logs.parents[1])
        master_port = start.master.port or self._launcher.ports.pick()
        ports = {name: self._launcher.ports.pick() for name in start.launch.ports}
        env = environment.for_replica(self._node, start, order.rank, master_port, ports)
        reported_port = master_port if order.rank == 0 else 0
        return Command(
            start.launch.command, env | gpus | {"PWD": str(workdir)}, workdir, logs, reported_port, ports
        )

    def _workdir(self, start: Start) -> Path:
        project, _, name = start.job.partition("/")
        own = self._work / disk.safe_name(project) / f"{disk.safe_name(name)}.{start.job_serial}"
        given = Path(os.path.expanduser(start.launch.workdir))  # noqa: PTH111  # Path's raises for an unknown user
        if not given.is_absolute():
            own.mkdir(parents=True, exist_ok=True)
        return own / given


def _ports_of(run: Run) -> list[int]:
    claim = run.claim()
    return [claim.master_port, *claim.ports.values()] if claim else []


def _prune(job_logs: Path) -> None:
    attempts = sorted(int(path.name) for path in disk.entries(job_logs) if path.name.isdecimal())
    for serial in attempts[: 1 - KEPT_ATTEMPTS]:
        disk.remove(job_logs / str(serial))
