"""The real command on a real terminal, with a test at its keyboard."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time

from tests.support.cli import COMMAND


class Terminal:
    def __init__(self, lab, *arguments, cwd=None, **env):
        self._ours, self._theirs = os.openpty()
        self.resize(30, 100)
        self.shown = ""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *COMMAND, *map(str, arguments)],
            cwd=cwd or lab.repo,
            env=lab.env | {"TERM": "vt100"} | env,
            stdin=self._theirs,
            stdout=self._theirs,
            stderr=self._theirs,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)

    @property
    def is_raw(self):
        return not termios.tcgetattr(self._ours)[3] & termios.ICANON

    def resize(self, rows, columns):
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def shows(self, pattern):
        """Waits for it in what has been shown since the last match."""
        deadline = time.monotonic() + 60
        while not (match := re.search(pattern, self.shown)):
            assert time.monotonic() < deadline, f"it never showed {pattern!r}:\n{self.shown}"
            if select.select([self._ours], [], [], 0.1)[0]:
                self.shown += os.read(self._ours, 1 << 16).decode(errors="replace")
            else:
                assert self.process.poll() is None, f"it ended without showing {pattern!r}:\n{self.shown}"
        self.shown = self.shown[match.end() :]
        return match

    def status(self):
        return self.process.wait(60)
