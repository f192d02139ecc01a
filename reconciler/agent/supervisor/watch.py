"""Waits for a run to end, stops it on request or at its timeout, and makes sure that all its processes are gone.

The timeout is a duration on the monotonic clock, so setting a clock, here or on the server, has no effect on it. It
counts from the start of the command.
"""

import os
import select
import signal
import time
from contextlib import suppress
from pathlib import Path

from reconciler.agent.supervisor import files, mps
from reconciler.agent.supervisor.cgroup import JobCgroup
from reconciler.agent.supervisor.exec_socket import ExecSocket
from reconciler.agent.supervisor.files import Json
from reconciler.agent.supervisor.processes import Process
from reconciler.agent.supervisor.tree import Tree

WAKE = signal.SIGUSR1  # from the agent: the control file has changed
STOP = signal.SIGUSR2  # from an agent that can't write the control file, because the disk is full
SHUT_DOWN: Json = {"state": "vanished", "message": "it ended while the machine was shutting down"}
_OUT_OF_MEMORY: Json = {
    "state": "exited",
    "exitCode": 128 + signal.SIGKILL,
    "message": "it ran out of memory",
}
_HANDLED = (WAKE, STOP, signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_IDLE_SECONDS = 1.0  # bounds the cost of a lost wake-up
_ENDING_SECONDS = 0.05
_LEAST_TO_PREPARE = 3600.0  # seconds for the pull and the checkout, however short the timeout
_COLLECT_SECONDS = 5.0  # for the system to collect an orphan that has ended


class Watch:
    """The supervisor's wait loop. It reads the agent's requests from the control file, and from signals."""

    def __init__(self, folder: Path, tree: Tree, mps_pipes: str, cgroup: JobCgroup) -> None:
        self.cgroup = cgroup
        self.execs: ExecSocket | None = None
        self._since: float | None = time.monotonic()
        self._is_preparing = True
        self._folder = folder
        self._tree = tree
        self._mps_pipes = mps_pipes
        self._control: Json = {}
        self._told_to_stop = False
        self._shutdown_at: float | None = None
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Handled rather than ignored, because the command would inherit an ignored signal.
        for number in _HANDLED:
            signal.signal(number, self._note_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def count_from(self, since: float | None) -> None:
        """When the command began, on the monotonic clock. A supervisor of release 0.1 didn't record that."""
        self._since, self._is_preparing = since, False

    def reason_to_stop(self) -> Json:
        """The fields that it adds to the end's record; empty while the run may go on."""
        self._control = files.read(self._folder / files.CONTROL) or self._control
        if self._told_to_stop or self._control.get("stop"):
            return {"interrupted": True}
        if self._time_left() <= 0:
            return {"interrupted": True, "timedOut": True}
        return {}

    def follow_command(self) -> Json:
        while True:
            reason = self.reason_to_stop()
            members = self._tree.members() if reason else []
            self._tree.reap()  # last of all, so that an exit which came first isn't taken for our doing
            if self._tree.exit_code is not None:
                return self._finish(self._tree.exit_code)
            if reason:
                self._end_tree(members)
                return {"state": "exited", "exitCode": self._tree.exit_code, **reason}
            self.idle()

    def follow_orphans(self, *, main_is_command: bool) -> Json:
        """After the first supervisor was killed. Empty where they ended by themselves, and left no exit code."""
        tree = self._tree
        patience = _COLLECT_SECONDS if main_is_command and tree.is_watching_main else 0.0
        # Before the first look at the exit code: the killed supervisor may have begun the stop.
        while not (reason := self.reason_to_stop()):
            is_gone = tree.is_gone()
            if main_is_command and tree.exit_code is not None:
                return self._finish(tree.exit_code)
            if is_gone and patience <= 0:
                return {}
            patience -= _ENDING_SECONDS if is_gone else 0.0
            if is_gone:
                self._sleep(_ENDING_SECONDS)
            else:
                self.idle(_IDLE_SECONDS / 2)
        self._end_tree(tree.members())
        return {"state": "exited", "exitCode": tree.exit_code if main_is_command else None, **reason}

    def _finish(self, exit_code: int) -> Json:
        """Saves the end first: leftovers may take the whole grace period, and we may be killed meanwhile."""
        end, main = self.own_end(exit_code), self._folder / files.MAIN
        if (process := files.read(main)).get("isCommand"):
            with suppress(OSError):
                files.replace(main, files.encode(process | {"end": end}))
        self.end_leftovers()
        return end

    def idle(self, seconds: float = _IDLE_SECONDS) -> None:
        """Only here, while the command runs, are further commands taken."""
        self._sleep(min(seconds, self._time_left()), None if self._is_preparing else self.execs)

    def end_leftovers(self) -> None:
        if not self._tree.is_gone():
            self._end_tree(self._tree.members())

    def own_end(self, exit_code: int) -> Json:
        # A shutdown sends SIGTERM to everything. A job that then saves its work and exits 0 isn't finished.
        if self._shutdown_at is not None and time.monotonic() - self._shutdown_at <= max(self.grace(), 90):
            return SHUT_DOWN
        if self.cgroup.was_killed_for_memory():  # whatever a shell or a launcher made of its child's death
            return _OUT_OF_MEMORY
        return {"state": "exited", "exitCode": exit_code}

    def _end_tree(self, members: list[Process]) -> None:
        self._tree.signal(members, signal.SIGTERM)
        self._tree.signal(members, signal.SIGCONT)
        since, pause = time.monotonic(), _ENDING_SECONDS
        while not self._tree.is_gone():
            self.reason_to_stop()  # the grace period may be edited
            left = since + self.grace() - time.monotonic()
            if left <= 0:
                self.kill()
            self._sleep(min(pause, left) if left > 0 else pause)
            pause = min(pause * 1.5, _IDLE_SECONDS)

    def kill(self) -> None:
        self.end_mps_clients()
        self._tree.signal(self._tree.members(), signal.SIGKILL)

    def end_mps_clients(self) -> None:
        if self._mps_pipes:
            mps.terminate_clients(self._mps_pipes, (each.pid for each in self._tree.members()))

    def grace(self) -> float:
        return float(self._control.get("gracePeriod", 30))

    def _time_left(self) -> float:
        timeout, deadline = self._control.get("timeout"), self._control.get("deadline")
        if timeout is not None and self._since is not None:
            allowed = max(float(timeout), _LEAST_TO_PREPARE) if self._is_preparing else float(timeout)
            return self._since + allowed - time.monotonic()
        return float("inf") if deadline is None else float(deadline) - time.time()

    def _sleep(self, seconds: float, execs: ExecSocket | None = None) -> None:
        if self.cgroup.was_killed_for_memory():  # the rest of it would hang, or keep the memory
            self.kill()
        seconds = min(seconds, self.cgroup.keep_ranking())
        watched = [self._signals, *([execs.listener.fileno()] if execs else [])]
        ready = select.select(watched, [], [], max(seconds, 0))[0]
        if self._signals in ready:
            os.read(self._signals, 4096)
        elif ready and execs:
            execs.accept()

    def _note_signal(self, number: int, _frame: object) -> None:
        if number == STOP:
            self._told_to_stop = True
        elif number == signal.SIGTERM:
            self._shutdown_at = time.monotonic()
