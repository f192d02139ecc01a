"""The agent's side of a run: one replica or hook, under its own supervisor process.

The two talk only through the files of the run's folder (`supervisor.files`), so either can be killed or upgraded.
The claim file is created at most once, by the supervisor that starts the run or by an agent that cancels it first.
That is why nothing starts twice. The end file appears only when none of the run's processes is left.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from reconciler.agent import disk
from reconciler.agent.supervisor import files, processes
from reconciler.agent.supervisor.cgroup import JobCgroup
from reconciler.agent.supervisor.watch import STOP, WAKE
from reconciler.model.value import Value


class StartRefused(Exception):
    """A replica can't start here, perhaps only for now. Its text goes into the node's report."""


class RunState(Value, frozen=True):
    state: Literal["running", "exited", "refused", "vanished"]
    exit_code: int | None = None
    interrupted: bool = False
    timed_out: bool = False
    ended_at: float | None = None
    message: str = ""

    @property
    def is_unknown(self) -> bool:
        """Whether it ended by itself, and nobody could learn how."""
        return self.state == "exited" and self.exit_code is None and not self.interrupted


class ProcessIdentity(Value, frozen=True):
    pid: int = 0
    started: str = ""
    boot: str = ""

    def is_alive(self) -> bool:
        return self.boot == processes.boot_id() and processes.is_alive(self.pid, self.started)


class RunClaim(ProcessIdentity, frozen=True):
    """Who took the run: its supervisor, or an agent that gave it an `end` before it could start."""

    token: str = ""
    mps_pipes: str = ""
    master_port: int = 0
    ports: dict[str, int] = {}
    runtime: str = ""  # the program that runs its container
    cgroups: dict[str, str] = {}  # by what they enforce
    deputy: ProcessIdentity | None = None  # takes over if the supervisor is killed
    init_started: str = ""
    end: RunState | None = None


class _CheckedOut(Value, frozen=True):
    commit: str = ""


class RunControl(Value, frozen=True):
    """What the agent asks of a supervisor."""

    grace_period: float = 30.0
    deadline: float | None = None  # the timeout on this machine's clock, for a supervisor of release 0.1
    stop: bool = False
    timeout: float | None = None  # seconds from the start of its command


class Filling(Value, frozen=True):
    """How far the agent has got with a run's working folder."""

    message: str = ""
    arrived: bool = False  # from another node
    stays: str | None = None  # why it can't be moved here, or anywhere


RUNNING = RunState("running")


class SupervisedRun:
    """One run's folder: reads the run's state from it, and writes the agent's requests to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._claim: RunClaim | None = None
        self._end: RunState | None = None
        self._control: RunControl | None = None
        self._source: _CheckedOut | None = None
        self._filling: Filling | None = None

    def claim(self) -> RunClaim | None:
        """None until it has been started or cancelled."""
        if self._claim is None and (self.folder / files.CLAIM).exists():
            self._claim = disk.load(self.folder / files.CLAIM, RunClaim) or RunClaim()
        return self._claim

    def state(self) -> RunState | None:
        """Only reads, and is right even while a supervisor ends or the folder is being removed."""
        claim = self.claim()
        if claim is None:
            return None
        if self._ended(claim) is None and self._supervisor(claim):
            return RUNNING
        if end := self._ended(claim):  # read again: it may have ended just now
            return end
        # Only its runtime can say that a container is gone, and the next supervisor asks it.
        has_container = claim.runtime and self.folder.exists()
        if not self.rebooted() and (has_container or processes.family(self.roots(), [claim.token])):
            return RUNNING
        if (end := self._ended(claim)) or not self.folder.exists():
            return end
        if self.rebooted():
            return RunState("vanished", message="the machine restarted")
        end = msgspec.convert(files.end_on_record(self.folder), RunState)
        if end.is_unknown and claim.init_started not in ("", processes.init_started()):
            return RunState("vanished", message="the agent's container restarted")
        return end

    def commit(self) -> str:
        self._source = self._source or disk.load(self.folder / files.SOURCE, _CheckedOut)
        return self._source.commit if self._source else ""

    def last_filling(self) -> Filling | None:
        """None if it has never waited for its working folder."""
        return self._filling or disk.load(self.folder / files.FILLING, Filling)

    def note_filling(self, filling: Filling) -> None:
        if filling != self._filling:
            files.replace(self.folder / files.FILLING, disk.encode(filling))
            self._filling = filling

    def is_running(self) -> bool:
        return self.state() == RUNNING

    def is_unsupervised(self) -> bool:
        """Started, with no recorded end and nobody left to record one."""
        claim = self.claim()
        return claim is not None and not (self._ended(claim) or self._supervisor(claim) or self._ended(claim))

    def rebooted(self) -> bool:
        claim = self.claim()
        return claim is not None and claim.boot not in ("", processes.boot_id())

    def roots(self) -> list[tuple[int, str]]:
        """The processes from which its others descend."""
        known = (self.claim(), disk.load(self.folder / files.MAIN, ProcessIdentity))
        return [(each.pid, each.started) for each in known if each and each.boot == processes.boot_id()]

    def control(self) -> RunControl:
        if self._control is None:
            self._control = disk.load(self.folder / files.CONTROL, RunControl)
        return self._control or RunControl()

    def set_control(self, control: RunControl) -> None:
        """A stop is never taken back, and a deadline moves only with its timeout, not with a clock."""
        old = self.control()
        is_same_timeout = control.timeout is not None and control.timeout == old.timeout
        deadline = old.deadline if is_same_timeout else control.deadline
        control = replace(control, stop=control.stop or old.stop, deadline=deadline)
        if control == self._control:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        files.replace(self.folder / files.CONTROL, disk.encode(control))
        self._control = control
        self._signal(WAKE)

    def end_before_start(self, end: RunState) -> None:
        """Cancels it with this end, unless it has started. A supervisor that is still starting then exits."""
        if self.claim() is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            claim = RunClaim(end=replace(end, ended_at=time.time()))
            files.create(self.folder / files.CLAIM, disk.encode(claim))

    def stop(self, grace_period: float | None = None) -> None:
        self.end_before_start(RunState("exited", interrupted=True))
        if self.is_running():
            old = self.control()
            grace_period = old.grace_period if grace_period is None else grace_period
            try:
                self.set_control(replace(old, grace_period=grace_period, stop=True))
            except OSError:
                if not self._signal(STOP):
                    raise

    def record_end(self, end: RunState) -> None:
        files.create(self.folder / files.END, disk.encode(replace(end, ended_at=time.time())))

    def remove(self) -> None:
        """Renames the folder first, so that no reader sees a claim without its end."""
        if claim := self.claim():  # its supervisor removes them, unless it was killed
            JobCgroup(claim.cgroups).remove()
        hidden = self.folder.with_name(".removed")
        disk.remove(hidden)
        self.folder.rename(hidden)
        disk.remove(hidden)

    def _signal(self, number: int) -> bool:
        if (claim := self.claim()) and (supervisor := self._supervisor(claim)):
            with suppress(ProcessLookupError):
                os.kill(supervisor.pid, number)
                return True
        return False

    def _ended(self, claim: RunClaim) -> RunState | None:
        self._end = self._end or claim.end or disk.load(self.folder / files.END, RunState)
        return self._end

    def _supervisor(self, claim: RunClaim) -> ProcessIdentity | None:
        if claim.is_alive():
            return claim
        if claim.deputy and claim.deputy.is_alive():
            return claim.deputy
        successor = disk.load(self.folder / files.HEIR, ProcessIdentity)
        return successor if successor and successor.is_alive() else None
