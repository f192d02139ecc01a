"""A machine with the real agent on it. Only its processes are made up: no supervisor is ever spawned."""

import errno
import json
import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from reconciler.agent import checks, disk, filling, folder_sizes, resets, runs
from reconciler.agent import run_specs as commands
from reconciler.agent.agent import Agent
from reconciler.agent.devices import GpuInspection, SimulatedDevices
from reconciler.agent.filling import FolderSources
from reconciler.agent.folder_archive import FolderArchive
from reconciler.agent.launcher import Launcher
from reconciler.agent.session import SyncSession
from reconciler.agent.supervisor import files, processes
from reconciler.control.applying import idle_watch
from reconciler.model.hardware import GIB, Gpu, Hardware
from reconciler.model.node_reports import ForeignProcess
from reconciler.model.samples import GpuSample, NodeSample, ReplicaSample
from reconciler.store.database import StateDatabase
from reconciler.wire.streams import StreamCut, archive_of

USES = (0, 0, 0, 0.5, None)  # of a job's GPUs; the last can't be measured
_ROOMY_DISK = os.statvfs_result((4096, 4096, *[1 << 30] * 6, 0, 255))


class Crash(BaseException):
    """SIGKILL: nothing catches it."""


@dataclass
class FakeProcess:
    node: str
    folder: Path
    pid: int
    started: str
    command: list
    env: dict
    workdir: str
    began_at: float
    ends_at: float
    code: int
    reason: dict | None = None  # why it was signalled
    use: float | None = None

    @property
    def is_job(self):
        return self.command[0] == "work"

    @property
    def is_check(self):
        return self.command[0] == "check"

    @property
    def rank(self):
        return int(self.env["NODE_RANK"])

    @property
    def serial(self):
        return int(self.folder.name.partition(".")[0])

    @property
    def job(self):
        return self.env["RECONCILER_JOB"]

    @property
    def gpus(self):
        return self.env["RECONCILER_GPUS"].split(",")


class FakeDevices(SimulatedDevices):
    foreign = ()

    def inspect(self, ours):
        return GpuInspection(self.hardware, self.foreign)


class FakeLauncher(Launcher):
    def __init__(self, machine):
        super().__init__(machine.folder / "doorbell")
        self.ports.pick = lambda: 20_000
        self._machine = machine

    def _spawn(self, run, spec):
        self._machine.world.write("spawn", lambda: self._machine.spawn(run.folder, spec))


class FakeMachine:
    def __init__(self, world, name, skew):
        self.world, self.name, self.skew = world, name, skew
        self.folder = world.folder / name
        gpus = tuple(Gpu(f"GPU-{name}-{index}", "A100", 80 * GIB) for index in range(2))
        self.devices = FakeDevices(Hardware(64_000, 512 * GIB, gpus, simulated=True))
        self.boots = 0
        self.processes = {}  # by id, which is used again as soon as it is free
        self.installed = set()  # the policies whose setup hook has left something behind
        self.maintained = set()
        self.failing = ""  # a hook
        self.is_sick = False  # its check fails
        self.sample = None
        self.blind_until = 0  # its sampler hangs
        self.session = None
        self.threads = []  # what its agent has begun in the background
        self.down_until = self.cut_off_until = self.full_until = 0

    def clock(self):
        return self.world.now + self.skew

    def start_agent(self):
        launcher = FakeLauncher(self)
        self.threads = []
        sources = FolderSources(None, self._fetch_folder, self.threads.append)
        sources = None if self.name in self.world.old_agents else sources
        agent = Agent(self.name, self.folder, self.folder / "work", self.devices, launcher, sources=sources)
        self.session = SyncSession(agent, launcher, self.folder, self.name, self.clock, lambda: self.sample)

    def take_sample(self, seconds):
        """A replica's memory carries the true time, for the rules."""
        self.sample, now = None, self.world.now
        if self.session and self.blind_until <= now:
            jobs = [each for each in self.processes.values() if each.is_job]
            replicas = tuple(
                ReplicaSample(
                    each.serial, each.rank, (GpuSample(each.use),) * len(each.gpus), memory=int(now)
                )
                for each in jobs
            )
            self.sample = NodeSample(self.clock(), seconds, (GpuSample(),) * 2, replicas)
            for each in jobs:
                self.world.rules.measured(each, seconds)

    def run_threads(self):
        """Each takes until the next tick."""
        while self.threads:
            self.threads.pop(0)()
        self.session.follow_fills()

    def _fetch_folder(self, order, name):
        world, source = self.world, self.world.machines[name]
        if (
            not (world.backend and source.session)
            or max(self.cut_off_until, source.cut_off_until) > world.now
        ):
            world.rules.seen["move: cut"] += 1
            raise StreamCut
        folder = disk.working_folder(source.folder / "work", order.job, order.job_serial)
        return archive_of(FolderArchive(folder, ".", order.job), print)

    def kill_agent(self, seconds):
        self.session, self.down_until = None, self.world.now + seconds

    def reboot(self, seconds):
        # Nobody can tell a maintenance command's own reboot from a power cut in the middle of it.
        self.maintained |= {
            each.command[1] for each in self.processes.values() if each.command[0] == "maintenance"
        }
        self.boots += 1
        self.processes.clear()
        self.devices.foreign = ()
        self.kill_agent(seconds)

    def upgrade(self, seconds):
        """A new agent finds the files of the release before, beside processes that still run."""
        self.kill_agent(seconds)
        for path in self.folder.rglob("*.json"):
            path.write_text(json.dumps(json.loads(path.read_bytes()) | {"version": 1}))

    def occupy(self, gpu):
        self.devices.foreign = (ForeignProcess(gpu, 7, "intruder"),)

    def spawn(self, folder, spec):
        """What a supervisor does before it detaches."""
        pid = min(set(range(1, len(self.processes) + 2)) - self.processes.keys())
        claim = {"pid": pid, "started": spec["token"], "boot": self.boot, "masterPort": spec["masterPort"]}
        if (folder / files.CLAIM).exists():
            return
        (folder / files.CLAIM).write_bytes(files.encode(claim))
        command = list(spec["command"])
        seconds, code = (float(command[1]), int(command[2])) if command[0] == "work" else (0, 0)
        code = 3 if command[0] == self.failing or (command[0] == "check" and self.is_sick) else code
        now, workdir = self.world.now, Path(spec["workdir"]).name
        process = FakeProcess(
            self.name, folder, pid, spec["token"], command, spec["env"], workdir, now, now + seconds, code
        )
        self.world.rules.process_starts(self, process)
        if process.is_job:
            self.world.rules.job_saves(process, Path(spec["workdir"]))
            process.use = self.world.random.choice(USES) if self.world.is_watched else None
        self.processes[pid] = process
        if command[0] == "setup":
            self.installed.add(command[1])

    @property
    def boot(self):
        return f"{self.name}-{self.boots}"

    def run_processes(self):
        """What their supervisors do afterwards."""
        for process in list(self.processes.values()):
            if process.ends_at <= self.world.now:
                self._end(process)
            elif not process.reason:
                control = files.read(process.folder / files.CONTROL)
                if control.get("stop"):
                    self._signal(process, {"interrupted": True}, control)
                elif self._is_overdue(process, control):
                    self._signal(process, {"interrupted": True, "timedOut": True}, control)

    def _is_overdue(self, process, control):
        if "timeout" in control:
            return self.world.now >= process.began_at + control["timeout"]
        return self.clock() >= control.get("deadline", float("inf"))

    def _signal(self, process, reason, control):
        self.world.rules.process_is_signalled(process, "timedOut" in reason)
        process.reason, process.code = reason, self.world.random.choice([0, 143])  # 0: it saved its work
        process.ends_at = self.world.now + self.world.random.choice([0, 0, control.get("gracePeriod", 30)])

    def _end(self, process):
        kind, subject = process.command[:2]
        if kind == "reset":
            self.installed.discard(subject)
        if kind == "maintenance" and not process.code:
            self.reboot(self.world.random.choice([4, 12, 28]))
        elif self.processes.pop(process.pid, None):
            end = {"state": "exited", "exitCode": process.code, "endedAt": self.clock()}
            (process.folder / files.END).write_bytes(files.encode(end | (process.reason or {})))
            self.world.rules.process_ends(process)

    def is_alive(self, pid, started):
        return pid in self.processes and self.processes[pid].started == started


@contextmanager
def boundaries(world):
    """Gives the agent's code the processes and the clock of `world.here`, and passes each write to `world`."""

    def mortal(real):
        def write(*arguments, **options):
            if world.here.full_until > world.now:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return world.write("agent", lambda: real(*arguments, **options))

        return write

    @contextmanager
    def transaction(database, real=StateDatabase.write):
        with real(database) as connection:
            yield connection
            world.write("server", connection.commit)

    clock = SimpleNamespace(time=lambda: world.here.clock(), monotonic=lambda: world.now)
    replacements = [
        (processes, "boot_id", lambda: world.here.boot),
        (processes, "is_alive", lambda pid, started: world.here.is_alive(pid, started)),
        (processes, "family", lambda known, tokens=(): []),
        (runs.SupervisedRun, "_signal", lambda run, number: False),
        (runs, "time", clock),
        (checks, "time", clock),
        (filling, "time", clock),
        (folder_sizes, "time", clock),
        (filling, "_flush", mortal(lambda folder: None)),  # just before and after a folder is put in place
        (os, "statvfs", lambda path: _ROOMY_DISK),  # this machine's own must not change a seed
        (commands, "inherited_environment", dict),
        (resets, "inherited_environment", dict),
        (checks, "inherited_environment", dict),
        (idle_watch, "STORE_EVERY", 8),
        (os, "fsync", lambda descriptor: None),
        (files, "replace", mortal(files.replace)),
        (files, "create", mortal(files.create)),
        (runs.SupervisedRun, "remove", mortal(runs.SupervisedRun.remove)),
        (StateDatabase, "write", transaction),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield
