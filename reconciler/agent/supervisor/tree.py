"""All the processes of one run: finding them, signalling them, and knowing when the last has gone."""

import os
import sys
from contextlib import suppress

from reconciler.agent.supervisor import exit_status, processes
from reconciler.agent.supervisor.processes import Process

_PR_SET_CHILD_SUBREAPER = 36


class Tree:
    """A run's process tree. `main` is the command's own process."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._known: set[tuple[int, str]] = set()
        self._self: Process | None = None  # set where every process of the run stays our descendant
        self.main = 0  # also the id of the command's process group
        self._main_started = ""
        self._pidfd: int | None = None  # of `main`, where that is another's child
        self.exit_code: int | None = None

    @property
    def catches_orphans(self) -> bool:
        return self._self is not None

    def catch_orphans(self) -> None:
        """On Linux a process that loses its parent can be made our child, so that none slips away."""
        if sys.platform == "linux":
            with suppress(ImportError):
                if processes.libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0:
                    self._self = processes.find(os.getpid())

    def remember(self, pid: int, started: str) -> None:
        self.main, self._main_started, self.exit_code = pid, started, None
        self._known.add((pid, started))

    def include(self, pid: int) -> None:
        """A further child of the supervisor's, which is to end with the run."""
        if process := processes.find(pid):
            self._known.add(process[:2])

    def watch_main(self) -> None:
        """For a supervisor that has taken over, and isn't its parent."""
        if not self.catches_orphans:
            self._pidfd = exit_status.open_pidfd(self.main, self._main_started)

    @property
    def is_watching_main(self) -> bool:
        return self._pidfd is not None

    def main_is_alive(self) -> bool:
        self.reap()
        return processes.is_alive(self.main, self._main_started)

    def reap(self) -> bool:
        """Collects ended children, and says whether any is left."""
        if self._pidfd is not None and (status := exit_status.wait_status(self._pidfd)) is not None:
            self.exit_code = _exit_code(status)
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self.main and self.exit_code is None:
                self.exit_code = _exit_code(status)

    def is_gone(self) -> bool:
        return not self.reap() and (self._self is not None or not self.members())

    def members(self) -> list[Process]:
        if self._self:
            return [each for each in processes.family([self._self[:2]]) if each.pid != self._self.pid]
        found = processes.family(self._known, [self._token])
        self._known = {(each.pid, each.started) for each in found}
        return found

    def signal(self, members: list[Process], number: int) -> None:
        """The command's group gets one signal as a whole, which a process that is being forked can't miss."""
        groups = {-each.group if each.group == self.main else each.pid for each in members}
        for target in groups:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(target, number)


def _exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code
