"""Starts a detached supervisor for each replica and hook, and picks the replicas' ports."""

import json
import os
import random
import select
import socket
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from reconciler.agent.cgroups import NodeCgroups
from reconciler.agent.forks import ForkServer
from reconciler.agent.runs import RUNNING, RunState, SupervisedRun
from reconciler.agent.supervisor import logs
from reconciler.agent.supervisor.files import Json

_AT_ONCE = 16
_START_SECONDS = 60.0
_RANGE = range(10_000, 32_768)  # below the ports that the kernel hands to outgoing connections
_TRIES = 50


class PortAllocator:
    """Picks free ports and reserves them: a job may load data for an hour before it listens."""

    def __init__(self) -> None:
        self.reserved: set[int] = set()

    def pick(self) -> int:
        for port in map(random.SystemRandom().choice, [_RANGE] * _TRIES):
            if port not in self.reserved:
                with socket.socket() as probe, suppress(OSError):  # it is in use
                    probe.bind(("", port))
                    self.reserved.add(port)
                    return port
        raise OSError(f"found no free port from {_RANGE[0]} to {_RANGE[-1]}")


class RunSpec(msgspec.Struct, frozen=True, rename="camel"):
    """What a supervisor is to run. It gets this as JSON on its standard input, so none of it reaches the disk."""

    command: Sequence[str]
    env: dict[str, str]  # the whole environment
    workdir: Path
    logs: Path
    master_port: int = 0
    ports: dict[str, int] = {}
    mps_pipes: str = ""
    secret_names: Sequence[str] = ()  # the variables whose values no message may quote
    user: Json | None = None  # None: the agent's own
    source: Json | None = None
    runtime: str = ""
    container: Json | None = None  # with it, `env` and `workdir` are those of the checkout
    cgroup: Json | None = None
    detaches_early: bool = (
        False  # `settle` doesn't wait for the command, whose program may be on a dead mount
    )

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [("workdir", self.workdir)]  # the command and the variables may hold secrets

    def __repr__(self) -> str:
        return f"{type(self).__name__}(workdir={self.workdir!r}, ...)"


def inherited_environment(only: Iterable[str] | None = None) -> dict[str, str]:
    """Our own variables hold credentials, and say which cluster this process drives."""
    names = os.environ if only is None else filter(os.environ.__contains__, only)
    return {name: os.environ[name] for name in names if not name.startswith("RECONCILER_")}


class Launcher:
    """Starts supervisors, several at a time, and replaces those that were killed. One serves all of a host's nodes."""

    def __init__(self, exit_pipe: Path, segment_bytes: int = logs.SEGMENT_BYTES) -> None:
        self.ports = PortAllocator()
        self.cgroups = NodeCgroups()
        self._exit_pipe = exit_pipe
        self._segment_bytes = segment_bytes
        self._starting: deque[tuple[SupervisedRun, BinaryIO]] = deque()  # each with its standard error
        self._fork_server: ForkServer | None = None

    def warm_up(self) -> None:
        """So that the first job starts as quickly as later ones. If it fails, that job's start says why."""
        with suppress(OSError):
            self._running_fork_server()

    def start(self, run: SupervisedRun, command: RunSpec) -> None:
        """Safe to repeat: only one supervisor can claim a run."""
        if self.is_starting(run):
            return
        command.logs.mkdir(parents=True, exist_ok=True)
        spec = msgspec.to_builtins(command, enc_hook=str)
        self._spawn(run, spec | {"segmentBytes": self._segment_bytes, "token": os.urandom(16).hex()})

    def adopt_orphans(self, run: SupervisedRun) -> None:
        """If the run's supervisor was killed, starts another for its processes, or records that they are gone."""
        claim = run.claim()
        if claim is None or not run.is_unsupervised() or self.is_starting(run):
            return
        state = run.state()
        if state == RUNNING or claim.runtime:  # after a reboot, a container is still to be removed
            known = {"token": claim.token, "mpsPipes": claim.mps_pipes, "runtime": claim.runtime}
            self._spawn(run, known | {"rebooted": run.rebooted(), "cgroups": claim.cgroups})
        elif state is not None:
            run.record_end(state)

    def settle(self) -> None:
        """Waits until each run that was started is running or has an end."""
        while self._starting:
            self._settle_oldest()

    def is_starting(self, run: SupervisedRun) -> bool:
        return any(run.folder == other.folder for other, _ in self._starting)

    def _spawn(self, run: SupervisedRun, spec: Json) -> None:
        if len(self._starting) >= _AT_ONCE:
            self._settle_oldest()
        given = json.dumps(spec | {"doorbell": str(self._exit_pipe), "runFolder": str(run.folder)})
        try:
            self._starting.append((run, self._running_fork_server().fork(given.encode())))
        except OSError as error:
            run.end_before_start(RunState("refused", message=f"can't start a supervisor: {error.strerror}"))

    def _running_fork_server(self) -> ForkServer:
        server, env = self._fork_server, inherited_environment()
        if server is None or not server.is_alive() or server.env != env:
            self.settle()  # the old one may have runs left to start
            server = self._fork_server = ForkServer(self._exit_pipe.parent, env)
        return server

    def _settle_oldest(self) -> None:
        run, errors = self._starting.popleft()
        said = b""
        with errors:
            waiter = select.poll()
            waiter.register(errors, select.POLLIN)
            while (is_ready := waiter.poll(_START_SECONDS * 1000)) and (
                more := os.read(errors.fileno(), 4096)
            ):
                said += more
        if run.folder.exists() and run.claim() is None:
            assert self._fork_server
            said = said or self._fork_server.last_words()
            if not is_ready:  # it hangs, so the next run gets another
                self._fork_server.close()
            cause = said.decode(errors="replace").strip().rpartition("\n")[2] or "it gave no cause"
            run.end_before_start(RunState("refused", message=f"its supervisor didn't start: {cause}"))
