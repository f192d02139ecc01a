"""A process that has loaded the supervisor's modules, and forks for each run. That saves starting Python every time.

Its standard input is a socket from the agent. Each message has two pipes, which become the standard input and error
of a new supervisor. It never reads a spec itself, so no job's secrets are in the memory that later ones inherit. It
ends when the agent does, and the supervisors don't notice.
"""

import gc
import os
import signal
import socket
import sys
from contextlib import suppress

from reconciler.agent.supervisor import processes

FLAG = "--fork-server"


def fork_on_request() -> None:
    """Returns only in each new process, which is then as if it had just been started."""
    _load_once()
    gc.freeze()  # or a collection would copy every shared page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that they leave no zombies
    requests = socket.socket(fileno=0)
    while pipes := socket.recv_fds(requests, 1, 2)[1]:
        if is_new := _fork(errors=pipes[1]):
            requests.detach()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            os.dup2(pipes[0], 0)
            os.dup2(pipes[1], 2)
        for pipe in pipes:
            os.close(pipe)
        if is_new:
            return
    sys.exit()


def _load_once() -> None:
    """What every supervisor would otherwise load or work out for itself."""
    processes.identity(os.getpid())
    if sys.platform == "linux":
        with suppress(ImportError):
            for function in ("prctl", "unshare", "mount"):
                getattr(processes.libc(), function)


def _fork(errors: int) -> bool:
    try:
        return os.fork() == 0
    except OSError as error:
        with suppress(OSError):
            os.write(errors, f"can't start another process: {error.strerror}\n".encode())
        return False
