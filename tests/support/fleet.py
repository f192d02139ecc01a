"""A real `reconciler serve` and real agents, on loopback, each in a process of its own.

    with closing(Fleet(tmp_path)) as fleet:
        fleet.serve(fleet.repo)
        fleet.agent("gpu-0")
        fleet.write("jobs", job("a1"))
        fleet.until_states(a1="running")

It is a `Lab`, whose commands go to the server with an admin token.
"""

import os
import re
import select
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import psutil
import yaml

from reconciler.client.connection import call, connect
from reconciler.model.errors import ReconcilerError
from reconciler.server.tls import fingerprint
from reconciler.store.access import AccessStore
from tests.support import preloaded
from tests.support.cli import COMMAND, Workspace, doc, eventually
from tests.support.isolation import IsolatedNetwork

_MARK = "FLEET_UNDER_TEST"  # in the environment of everything that a fleet starts
IS_ROOT = os.geteuid() == 0


def project(name, **spec):
    """Under root, no other user can reach a test's folder."""
    return doc("Project", name, **({"runAs": "root"} if IS_ROOT else {}) | spec)


class Daemon:
    """A command that can be killed and started again, with all its output in one file."""

    def __init__(self, arguments, env, log, command, prefix=()):
        self.arguments, self.env, self.log = list(map(str, arguments)), dict(env), log
        self.process, self._prefix = None, prefix
        self.start(command)

    def start(self, command=COMMAND):
        assert not self.is_alive
        with self.log.open("ab") as log:
            self._offset = log.tell()
            if command is COMMAND and not self._prefix and preloaded.can_run_with(self.env):
                self.process = preloaded.Process(self.arguments, self.log.parent, self.env, log, log)
                return self
            self.process = subprocess.Popen(
                [*self._prefix, *command, *self.arguments],
                env=self.env,
                cwd=self.log.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    @property
    def is_alive(self):
        return self.process is not None and self.process.poll() is None

    @property
    def output(self):
        """Since it last started."""
        return self.log.read_bytes()[self._offset :].decode(errors="replace")

    def says(self, pattern):
        def found():
            was_alive = self.is_alive
            match = re.search(pattern, self.output)
            assert match or was_alive, f"it ended without saying {pattern!r}:\n{self.output}"
            return match

        return eventually(found)

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


class LiveFleet(Workspace):
    """The repo has the pool `main` for nodes named gpu-*, and two teams with a quota of one."""

    def __init__(self, top):
        super().__init__(top)
        self.remove("machines")
        self.write("projects", project("team-a", quota=1), project("team-b", quota=1))
        self.access = AccessStore(self.state)
        self.env[_MARK] = str(top)
        self._daemon_env = dict(self.env)
        self.env["RECONCILER_TOKEN"] = self.token("admin")
        self.agent_token = self.token("agent")
        self.server = self.url = self._client = None
        self.agents = {}
        self._daemons, self._proxies = [], []

    def write(self, name, *documents):
        """In one step, since a server may be watching."""
        super().write(".draft", *documents)
        (self.repo / name).parent.mkdir(parents=True, exist_ok=True)
        (self.repo / ".draft.yaml").replace(self.repo / f"{name}.yaml")

    def token(self, role, name=""):
        return self.access.create_token(role, name, pin=fingerprint(self.state))

    def serve(self, *arguments, command=COMMAND):
        """What to follow, and any other flags. A later server gets the port of the first."""
        port = self.url.rpartition(":")[2] if self.url else quiet_port()
        flags = ["--state-dir", self.state, "--listen", f"127.0.0.1:{port}"]
        self.server = self.daemon("server", "serve", *arguments, *flags, command=command)
        self.url = self.env["RECONCILER_SERVER"] = self.server.says(r"listening on (\S+)\n")[1]
        return self.server

    def restart_server(self):
        """By `kill -9`, unless it is down already."""
        self.server.kill()
        self.server.start().says("listening on")

    def agent(self, name, *arguments, gpus=2, url=None, wait=True, command=COMMAND, isolated=False, **spec):
        """`spec` is more of its SimulatedNode, and with `gpus=None` it has this machine's own hardware.

        `isolated` gives it a network namespace of its own.
        """
        prefix = ()
        if isolated:
            self._proxies.append(IsolatedNetwork(int((url or self.url).rpartition(":")[2])))
            prefix = self._proxies[-1].prefix
        flags = ["--name", name, "--state-dir", self.agent_dir(name), "--token", self.agent_token]
        if gpus is not None:
            hardware = self.top / f"{name}.hardware.yaml"
            hardware.write_text(yaml.safe_dump(doc("SimulatedNode", name, gpus=gpus, **spec)))
            flags += ["--simulate", hardware]
        flags += ["--pass-env", _MARK, *(["--allow-root"] if IS_ROOT else [])]
        self.agents[name] = self.daemon(
            name,
            "agent",
            "run",
            "--server",
            url or self.url,
            *flags,
            *arguments,
            command=command,
            prefix=prefix,
        )
        if wait:
            self.agents[name].says("connected to")
        return self.agents[name]

    def agent_dir(self, name):
        return self.top / "agents" / name

    def proxy(self):
        """Another way to the server, which can be cut."""
        self._proxies.append(Proxy(self.url))
        return self._proxies[-1]

    def get(self, path, **parameters):
        """From the API, which is quicker than a command."""
        self._client = self._client or connect(self.url, self.env["RECONCILER_TOKEN"])
        return call(self._client, "GET", f"/api/v1/{path}", params=parameters).json()

    def views(self, kind):
        """Of "jobs" or "nodes", by name without the project."""
        return {each.get("name") or each["job"].partition("/")[2]: each for each in self.get(kind)}

    def until(self, kind, field, wanted):
        """Until each job or node named in `wanted` has that value."""
        found = {}

        def matches():
            with suppress(ReconcilerError):  # nothing is applied yet
                found.update(dict.fromkeys(found) | self.views(kind))
            return all(found.get(name) and found[name][field] == value for name, value in wanted.items())

        try:
            eventually(matches)
        except AssertionError:
            raise AssertionError(f"{field} never became {wanted}: {found}") from None
        return found

    def until_states(self, **wanted):
        return self.until("jobs", "state", wanted)

    def processes(self):
        """All that it has started, jobs and their supervisors included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self.top):
                    found.append(process)
        return found

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.kill()
        for each in (*self._proxies, *filter(None, [self._client])):
            each.close()
        while left := self.processes():
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
        for log in sorted({daemon.log for daemon in self._daemons}):
            text = log.read_text(errors="replace")
            print(f"--- {log.name}\n{text}")  # shown when the test fails
            assert "Traceback" not in text

    def daemon(self, name, *arguments, command=COMMAND, prefix=()):
        self._daemons.append(Daemon(arguments, self._daemon_env, self.top / f"{name}.log", command, prefix))
        return self._daemons[-1]


def quiet_port():
    """Below those that the kernel hands out, so that none takes it while the server is down."""
    while True:
        port = 20000 + int.from_bytes(os.urandom(2)) % 12000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Proxy:
    """While `is_cut`, it drops every connection."""

    def __init__(self, url):
        scheme, _, port = url.split(":")
        self.is_cut = self._is_closed = False
        self._target = ("127.0.0.1", int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        self._peers = {}
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self):
        self._is_closed = True
        self._thread.join()
        for each in (self._listener, *self._peers):
            each.close()

    def _run(self):
        while not self._is_closed:
            for ready in select.select([self._listener, *self._peers], [], [], 0.05)[0]:
                if ready is self._listener:
                    self._accept()
                elif ready in self._peers and not self._forward(ready):
                    other = self._peers.pop(ready)
                    self._peers.pop(other).close()
                    other.close()

    def _accept(self):
        near = self._listener.accept()[0]
        try:
            far = socket.create_connection(self._target)
        except OSError:
            near.close()
        else:
            self._peers |= {near: far, far: near}

    def _forward(self, source):
        with suppress(OSError):
            if (data := source.recv(1 << 16)) and not self.is_cut:
                self._peers[source].sendall(data)
                return True
        return False
