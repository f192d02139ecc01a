"""The agent's end of the fork server (`supervisor.fork_server`), from which it gets its supervisors."""

import os
import select
import socket
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from reconciler.agent.supervisor.fork_server import FLAG

_SCRIPT = Path(__file__).parent / "supervisor" / "start.py"


class ForkServer:
    """One running fork server. Its supervisors inherit `env`."""

    def __init__(self, state_folder: Path, env: dict[str, str]) -> None:
        self.env = env
        self._socket, theirs = socket.socketpair()
        with theirs:
            subprocess.run(  # it detaches at once
                [sys.executable, "-I", "-S", _SCRIPT, FLAG, state_folder],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=theirs.fileno(),
                env=env,
                cwd="/",
                start_new_session=True,
                check=False,
            )
        self.close = weakref.finalize(self, self._socket.close)  # and then it ends

    def is_alive(self) -> bool:
        if not self.close.alive:
            return False
        waiter = select.poll()
        waiter.register(self._socket, select.POLLIN)
        return not any(events & select.POLLHUP for _, events in waiter.poll(0))

    def fork(self, spec: bytes) -> BinaryIO:
        """Returns the new supervisor's standard error. If there is none after all, that is at its end."""
        (spec_in, spec_out), (errors_in, errors_out) = os.pipe(), os.pipe()
        with suppress(OSError):
            socket.send_fds(self._socket, [b"!"], [spec_in, errors_out])
        os.close(spec_in)
        os.close(errors_out)
        with suppress(BrokenPipeError), os.fdopen(spec_out, "wb") as pipe:
            pipe.write(spec)
        return os.fdopen(errors_in, "rb")

    def last_words(self) -> bytes:
        """What it printed, if it failed."""
        with suppress(OSError):
            return self._socket.recv(1 << 16, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        return b""
