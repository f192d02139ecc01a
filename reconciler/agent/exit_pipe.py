"""A named pipe that supervisors write to when a run ends, so that the agent can sleep instead of polling."""

import os
import select
from contextlib import suppress
from io import FileIO
from pathlib import Path


def wake_reader(path: Path) -> None:
    """Wakes the reader, if there is one."""
    with suppress(OSError), FileIO(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
        pipe.write(b"!")


class ExitPipe:
    """The reading end. The pipe is called `doorbell` on disk, where running supervisors look for it."""

    def __init__(self, path: Path) -> None:
        with suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # as a writer too, or it would read as closed
        self._waiter = select.poll()
        self._waiter.register(self._pipe, select.POLLIN)

    def sleep(self, seconds: float) -> None:
        self._waiter.poll(seconds * 1000)
        with suppress(BlockingIOError):
            os.read(self._pipe, 1 << 16)

    def close(self) -> None:
        os.close(self._pipe)
