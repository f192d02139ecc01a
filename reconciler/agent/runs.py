"""The agent's side of one supervised command: what its folder says, and what the agent may write there."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from reconciler.agent import disk
from reconciler.agent.supervisor import files, processes
from reconciler.agent.supervisor.watch import STOP, WAKE
from reconciler.model.value import Value


class Refusal(Exception):
    """A replica can't start here, for a cause that may pass. Its text goes into the node's report."""


class State(Value, frozen=True):
    state: Literal["running", "exited", "refused", "vanished"]
    exit_code: int | None = None
    interrupted: bool = False
    timed_out: bool = False
    ended_at: float | None = None
    message: str = ""


class Identity(Value, frozen=True):
    pid: int = 0
    started: str = ""
    boot: str = ""

    def is_alive(self) -> bool:
        return self.boot == processes.boot_id() and processes.is_alive(self.pid, self.started)


class Claim(Identity, frozen=True):
    """Its supervisor, or else the `end` that an agent gave it before it could start."""

    token: str = ""
    mps_pipes: str = ""
    master_port: int = 0
    ports: dict[str, int] = {}
    runtime: str = ""  # the program that runs its container
    end: State | None = None


class _Source(Value, frozen=True):
    commit: str = ""


class Control(Value, frozen=True):
    grace_period: float = 30.0
    deadline: float | None = None
    stop: bool = False


RUNNING = State("running")


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._claim: Claim | None = None
        self._end: State | None = None
        self._control: Control | None = None
        self._source: _Source | None = None

    def claim(self) -> Claim | None:
        """None until it has been started or ruled out."""
        if self._claim is None and (self.folder / files.CLAIM).exists():
            self._claim = disk.load(self.folder / files.CLAIM, Claim) or Claim()
        return self._claim

    def state(self) -> State | None:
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
        cause = "the machine restarted" if self.rebooted() else "its supervisor was killed"
        return State("vanished", message=cause)

    def commit(self) -> str:
        self._source = self._source or disk.load(self.folder / files.SOURCE, _Source)
        return self._source.commit if self._source else ""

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
        known = (self.claim(), disk.load(self.folder / files.MAIN, Identity))
        return [(each.pid, each.started) for each in known if each and each.boot == processes.boot_id()]

    def control(self) -> Control:
        if self._control is None:
            self._control = disk.load(self.folder / files.CONTROL, Control)
        return self._control or Control()

    def tell(self, control: Control) -> None:
        """A stop is never taken back."""
        control = replace(control, stop=control.stop or self.control().stop)
        if control == self._control:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        files.replace(self.folder / files.CONTROL, disk.encode(control))
        self._control = control
        self._signal(WAKE)

    def rule_out(self, end: State) -> None:
        """Gives it this end unless it has started. A supervisor still on its way then does nothing."""
        if self.claim() is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            claim = Claim(end=replace(end, ended_at=time.time()))
            files.create(self.folder / files.CLAIM, disk.encode(claim))

    def stop(self, grace_period: float | None = None) -> None:
        self.rule_out(State("exited", interrupted=True))
        if self.is_running():
            old = self.control()
            grace_period = old.grace_period if grace_period is None else grace_period
            try:
                self.tell(Control(grace_period, old.deadline, stop=True))
            except OSError:
                if not self._signal(STOP):
                    raise

    def record_end(self, end: State) -> None:
        files.create(self.folder / files.END, disk.encode(replace(end, ended_at=time.time())))

    def remove(self) -> None:
        """It goes in one step, so that no reader sees a claim without its end."""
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

    def _ended(self, claim: Claim) -> State | None:
        self._end = self._end or claim.end or disk.load(self.folder / files.END, State)
        return self._end

    def _supervisor(self, claim: Claim) -> Identity | None:
        if claim.is_alive():
            return claim
        heir = disk.load(self.folder / files.HEIR, Identity)
        return heir if heir and heir.is_alive() else None
