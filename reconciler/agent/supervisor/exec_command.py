"""The process that runs one command of `reconciler exec`, and carries its input and output (see `exec_socket`).

The replica's spec comes on standard input, and standard output is the connection. The command is started just as the
replica's own was: with the same variables, cgroups, user and hidden folders, or else in the same container. It has a
session of its own, so its Ctrl-C never reaches the job.

When the connection drops or the job ends, the command is hung up on, as by ssh. What was started with `nohup` goes on
until the job ends.
"""

import fcntl
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from reconciler.agent.supervisor import container, processes, user
from reconciler.agent.supervisor import exec_socket as frames
from reconciler.agent.supervisor.cgroup import JobCgroup
from reconciler.agent.supervisor.files import Json

_MARKER = "RECONCILER_EXEC"  # finds the command inside a container, where it isn't our child
_READ_BYTES = 64 << 10
_LAST_READS = 64  # after the exit, enough to empty a pipe, which another process may go on filling
_ENDING_SECONDS = 3  # once the job ends, for the last output
_SIGNALLING_SECONDS = 0.5  # a job's end signals its processes in any order, so the command may go first
_CONTAINER_SECONDS = 30.0
_END_OF_FILE = b"\x04"
_END_OF_FILE_SECONDS = 0.5
_DETACH_KEYS = "ctrl-^,ctrl-_,ctrl-^,ctrl-_"  # the default would swallow a shell's Ctrl-P


def main() -> None:
    spec = json.load(sys.stdin)
    connection = socket.socket(fileno=sys.stdout.fileno())
    with suppress(OSError, EOFError):
        command = _Command(connection, spec, json.loads(frames.receive_frame(connection)[1]))
        try:
            end = command.run()
        except (OSError, subprocess.SubprocessError):
            command.hang_up()
            end = {"exitCode": 1, "error": "the command can't be started as the job's own was"}
        frames.send_frame(connection, frames.END, json.dumps(end).encode())
    os._exit(0)


class _Command:
    def __init__(self, connection: socket.socket, spec: Json, asked: Json) -> None:
        self._connection = connection
        self._spec = spec
        self._asked = asked
        self._has_terminal = asked.get("terminal") is not None
        self._mark = os.urandom(16).hex()
        self._process: subprocess.Popen[bytes] | None = None
        self._has_exited = self._job_has_ended = self._is_told_to_end = False
        self._input = -1
        self._outputs: dict[int, int] = {}  # by descriptor, its channel

    def run(self) -> Json:
        """Returns the `StreamEnd`."""
        signal.signal(signal.SIGTERM, self._end_with_the_job)
        if self._spec["runtime"]:
            self._wait_for_the_container()
        if self._is_dropped(0):  # the caller gave up while the job was starting
            return {}
        try:
            process = self._process = self._start()
        except (OSError, ValueError) as raised:
            program = self._asked["command"][0]
            error = user.true_cause(raised, program, self._spec["env"])
            said = f"reconciler: can't run {program[:200]!r}: {getattr(error, 'strerror', None) or error}"
            line = said.encode(errors="replace") + (b"\r\n" if self._has_terminal else b"\n")
            frames.send_frame(self._connection, frames.ERRORS, line)
            return {"exitCode": 127 if isinstance(error, FileNotFoundError) else 126}
        exited, exiting = os.pipe()

        def wait() -> None:
            process.wait()
            self._has_exited = True
            os.close(exiting)

        for work in (wait, self._copy_input, self._watch_the_connection):
            _in_the_background(work)
        while exited not in self._copy_output([exited], None):
            pass
        for _ in range(_LAST_READS):
            self._copy_output([], 0)
        code = process.returncode if process.returncode >= 0 else 128 - process.returncode
        if code == 128 + signal.SIGTERM and not self._is_told_to_end:
            time.sleep(_SIGNALLING_SECONDS)
        if self._job_has_ended or (self._is_told_to_end and code == 128 + signal.SIGTERM):
            return {"exitCode": code, "error": "the job has ended, and the command with it"}
        return {"exitCode": code}

    def hang_up(self) -> None:
        groups = [self._process.pid] if self._process and not self._has_exited else []
        if groups and self._spec["runtime"]:  # the runtime's client passes on no signal
            inside = processes.marked(f"{_MARKER}={self._mark}")
            groups = [each.pid for each in inside if each.pid == each.group][:1] + groups
        for group in groups:
            with suppress(OSError):
                os.killpg(group, signal.SIGHUP)
                os.killpg(group, signal.SIGCONT)

    def _start(self) -> subprocess.Popen[bytes]:
        spec, who = self._spec, self._spec["user"]
        theirs = self._open_terminal() if self._has_terminal else self._open_pipes()
        for descriptor in theirs if who and not spec["runtime"] else ():
            with suppress(OSError):
                _give(descriptor, who)
        term = {"TERM": self._asked["term"]} if self._asked.get("term") else {}

        def before_exec() -> None:
            if self._has_terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            if not spec["runtime"]:
                JobCgroup(spec["cgroups"] or {}).join()
                if who:
                    user.become(who, spec["workdir"])

        if spec["runtime"]:
            arguments, env = self._in_the_container(term), dict(os.environ)
        else:
            arguments, env = self._asked["command"], spec["env"] | term | {processes.MARKER: spec["token"]}
        try:
            return subprocess.Popen(
                arguments,
                env=env,
                cwd=None if who or spec["runtime"] else spec["workdir"],
                stdin=theirs[0],
                stdout=theirs[1],
                stderr=theirs[2],
                start_new_session=True,
                preexec_fn=before_exec,
            )
        finally:
            for descriptor in set(theirs):
                os.close(descriptor)

    def _in_the_container(self, term: dict[str, str]) -> list[str]:
        """The runtime gives it the container's variables, user and working folder."""
        options = ["--interactive", *(["--tty"] if self._has_terminal else [])]
        options += [f"--env={name}={value}" for name, value in (term | {_MARKER: self._mark}).items()]
        options += [f"--detach-keys={'' if self._spec['runtime'].endswith('podman') else _DETACH_KEYS}"]
        name = container.name_of(self._spec["token"])
        return [self._spec["runtime"], "exec", *options, "--", name, *self._asked["command"]]

    def _wait_for_the_container(self) -> None:
        """Its supervisor takes commands as soon as it has asked the runtime to start it."""
        until = time.monotonic() + _CONTAINER_SECONDS
        while container.is_starting(self._spec["runtime"], self._spec["token"]):
            if self._is_dropped(100) or time.monotonic() > until:
                return

    def _open_terminal(self) -> tuple[int, int, int]:
        self._input, theirs = os.openpty()
        self._outputs = {self._input: frames.OUTPUT}
        self._resize(self._asked["terminal"])
        return theirs, theirs, theirs

    def _open_pipes(self) -> tuple[int, int, int]:
        (reads, self._input), (output, writes), (errors, complains) = os.pipe(), os.pipe(), os.pipe()
        self._outputs = {output: frames.OUTPUT, errors: frames.ERRORS}
        return reads, writes, complains

    def _resize(self, size: Json) -> None:
        rows, columns = (min(max(int(size[key]), 0), 0xFFFF) for key in ("rows", "columns"))
        fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def _copy_output(self, others: list[int], timeout: float | None) -> list[int]:
        """One read of each output that is ready. Returns all that was ready."""
        ready: list[int] = select.select([*self._outputs, *others], [], [], timeout)[0]
        for descriptor in self._outputs.keys() & ready:
            try:
                data = os.read(descriptor, _READ_BYTES)
            except OSError:  # how a terminal says that nobody has it open
                data = b""
            if data:
                frames.send_frame(self._connection, self._outputs[descriptor], data)
            else:
                del self._outputs[descriptor]
        return ready

    def _copy_input(self) -> None:
        while True:
            channel, data = frames.receive_frame(self._connection)
            with suppress(OSError, ValueError, KeyError, TypeError):  # it reads no more, or it is no size
                if channel == frames.RESIZE and self._has_terminal:
                    self._resize(json.loads(data))
                elif channel == frames.INPUT_END and self._has_terminal:
                    _in_the_background(self._end_the_terminals_input)
                elif channel == frames.INPUT_END:
                    descriptor, self._input = self._input, -1
                    os.close(descriptor)
                while channel == frames.INPUT and data:
                    data = data[os.write(self._input, data) :]

    def _end_the_terminals_input(self) -> None:
        """Again and again: each Ctrl-D ends only one read, and is lost if a shell changes the terminal's mode."""
        while True:
            os.write(self._input, _END_OF_FILE)
            time.sleep(_END_OF_FILE_SECONDS)

    def _watch_the_connection(self) -> None:
        """Apart from the input, which may be blocked on a command that doesn't read."""
        self._is_dropped(None)
        self.hang_up()
        os._exit(0)

    def _is_dropped(self, milliseconds: int | None) -> bool:
        waiter = select.poll()
        waiter.register(self._connection, select.POLLHUP)
        return bool(waiter.poll(milliseconds))

    def _end_with_the_job(self, *_: object) -> None:
        self._is_told_to_end = True
        self._job_has_ended = self._job_has_ended or not self._has_exited
        signal.alarm(_ENDING_SECONDS)  # a caller that doesn't read must not hold up the job's end
        self.hang_up()


def _give(descriptor: int, who: Json) -> None:
    """Or the command couldn't open /dev/stdout.

    A terminal has a name in /dev/pts, where any job of its owner could read what is typed. So a project that shares
    its user gets it through the group that it has to itself (see `agent.users`).
    """
    if who["gid"] in who["groups"]:
        os.fchown(descriptor, who["uid"], -1)
    else:
        os.fchown(descriptor, -1, who["gid"])
        os.fchmod(descriptor, 0o660)


def _in_the_background(work: Callable[[], None]) -> None:
    def run() -> None:
        with suppress(OSError, EOFError):
            work()

    threading.Thread(target=run, daemon=True).start()
