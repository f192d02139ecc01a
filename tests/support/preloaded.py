"""Runs the real command in a process that is forked from one which has imported it already.

The tests run thousands of commands, and importing is most of what each costs. A forked one has its own arguments,
variables, folder and output. Where a variable is changed that Python or a library reads as it starts, or a test needs
pipes or a terminal, it starts a new interpreter instead.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

_READ_LATE = ("RECONCILER_", "XDG_", "GIT_", "KUBECONFIG", "PYTEST_", "FLEET_UNDER_TEST")


def _read_at_start(env):
    return {key: value for key, value in env.items() if not key.startswith(_READ_LATE)}


_AT_START = _read_at_start(os.environ)


def can_run_with(env):
    return sys.platform == "linux" and _read_at_start(env) == _AT_START


class Process:
    """What the tests use of `subprocess.Popen`. It has no input, and writes to these files."""

    def __init__(self, arguments, cwd, env, stdout, stderr):
        self.args, self.returncode = arguments, None
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(_parent(), [b"!"], [theirs.fileno(), stdout.fileno(), stderr.fileno()])
        self._connection.send(json.dumps([arguments, str(cwd), env]).encode())
        self.pid = int(self._connection.recv(100))

    def wait(self, timeout=None):
        if self.returncode is None:
            waiter = select.poll()
            waiter.register(self._connection, select.POLLIN)
            if not waiter.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._connection:
                self.returncode = int(self._connection.recv(100))
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(arguments, cwd, env, timeout):
    """Like `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryFile("a+") as output, tempfile.TemporaryFile("a+") as errors:
        process = Process(arguments, cwd, env, output, errors)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        output.seek(0), errors.seek(0)
        return subprocess.CompletedProcess(arguments, status, output.read(), errors.read())


@cache
def _parent():
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env=_AT_START, cwd="/")
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def _import_the_commands():
    sys.modules["httpx._main"] = None  # as the command does
    import reconciler
    from reconciler.repo.documents.entries import KINDS

    top = Path(reconciler.__file__).parent
    for package in ("cli", "client", "control", "render", "reports", "server"):
        for module in pkgutil.walk_packages([str(top / package)], f"reconciler.{package}."):
            importlib.import_module(module.name)
    for library in ("git", "jsonschema", "typer.rich_utils", "uvicorn", "watchfiles"):
        importlib.import_module(library)
    with suppress(ImportError):  # it is an extra
        importlib.import_module("kubernetes.config")
        importlib.import_module("reconciler.backends.kubernetes.backend")
    for spec in KINDS.values():
        spec.model_rebuild(force=True)
    gc.freeze()


def _kill_when_the_tests_end(connection, pid):
    with suppress(OSError):
        connection.recv(1)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _fork_on_request():
    """Returns only in a command's own process, with its request. A process in between reports how that ends."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            connection = socket.socket(fileno=descriptors[0])
            request = json.loads(connection.recv(1 << 20))
            if pid := os.fork():
                connection.send(b"%d" % pid)
                threading.Thread(target=_kill_when_the_tests_end, args=(connection, pid)).start()
                connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os._exit(0)
            connection.close()
            for descriptor, standard in zip(descriptors[1:], (1, 2), strict=True):
                os.dup2(descriptor, standard)
                os.close(descriptor)
            return request
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


if __name__ == "__main__":
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # no terminal, whatever pytest has
    _import_the_commands()
    arguments, cwd, env = _fork_on_request()
    os.chdir(cwd)
    os.environ.update(env)
    sys.argv[1:] = arguments
    importlib.import_module("reconciler.cli.main").main()
