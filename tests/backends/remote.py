"""Real agents with real processes, whose syncs reach an AgentsBackend as JSON and through no network."""

import threading
import time
from contextlib import contextmanager

from msgspec.json import decode, encode

from reconciler.agent.agent import Agent, runs_in
from reconciler.agent.devices import SimulatedDevices
from reconciler.agent.launcher import Launcher
from reconciler.agent.session import SyncSession
from reconciler.agent.streams import open_on_node
from reconciler.backends.agents.backend import AgentsBackend
from reconciler.backends.clock import WriterClock
from reconciler.model import events as e
from reconciler.model.errors import ReconcilerError
from reconciler.wire.sync import SyncReply, SyncRequest
from tests.backends.harness import BackendDriver, machines
from tests.support.cli import eventually


class RemoteAgent:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder / name
        self.sample = None
        self.restart()

    def restart(self):
        launcher, devices = Launcher(self.folder / "doorbell"), SimulatedDevices(self.hardware)
        agent = Agent(self.name, self.folder, self.folder / "work", devices, launcher)
        self.session = SyncSession(agent, launcher, self.folder, latest_sample=lambda: self.sample)

    @property
    def hardware(self):
        return machines(self.name)[self.name].hardware

    def sync(self, backend, times=1):
        for _ in range(times):
            request = decode(encode(self.session.request()), type=SyncRequest)
            reply = decode(encode(backend.sync(self.name, request)), type=SyncReply)
            self.session.receive(reply)
            for call in filter(None, (backend.take_stream_call(self.name, each) for each in reply.streams)):
                try:
                    call.answer.set_result(open_on_node(call.request, self.folder, self.folder / "work"))
                except ReconcilerError as error:
                    call.answer.set_exception(error)
                backend.end_stream_call(call)
        return reply

    def end_everything(self):
        for run in runs_in(self.folder):
            run.stop(0)
        eventually(lambda: not any(run.is_running() for run in runs_in(self.folder)))


class BackgroundAgents:
    """Its agents sync, in the background, with each back end that has been opened: a server and its readers."""

    def __init__(self, state, folder):
        self._state = state
        self._nodes = [RemoteAgent(name, folder) for name in ("n0", "n1")]
        self._backends = []
        self._turn = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_syncing)
        self._thread.start()

    def connect(self, cluster="lab"):
        self._backends.append(backend := _Synced(self._state, cluster))
        backend.catch_up = self._round
        return backend

    def close(self):
        self._done.set()
        self._thread.join()
        for node in self._nodes:
            node.end_everything()

    def _keep_syncing(self):
        while not self._done.wait(0.02):
            self._round()

    def _round(self):
        with self._turn:
            for backend in self._backends[:]:
                for node in self._nodes:
                    node.sync(backend, times=2)


class _Synced(AgentsBackend):
    """Agents take a moment to find a new server, and to hear its last word. The tests leave them that."""

    @contextmanager
    def lease(self):
        with super().lease():
            yield
            self.catch_up()

    def observe(self):
        self.catch_up()
        return super().observe()


class ServerHarness(BackendDriver):
    """A server on a clock of its own, and two agents that sync only when told to."""

    def __init__(self, folder):
        self.folder, self.skipped = folder, 0.0
        self.nodes = self.n0, self.n1 = [RemoteAgent(name, folder) for name in ("n0", "n1")]
        self.start_server()

    def start_server(self):
        self.backend = AgentsBackend(self.folder / "state", "lab", WriterClock(self.now, self.now))
        self._lease = self.backend.lease()
        self._lease.__enter__()

    def now(self):
        return time.time() + self.skipped

    def stop_server(self):
        self._lease.__exit__(None, None, None)

    def sync(self, *nodes):
        for node in nodes or self.nodes:
            node.sync(self.backend, times=2)

    def pass_time(self, seconds, *talking):
        for _ in range(int(seconds)):
            self.skipped += 1
            self.backend.observe()
            for node in talking:
                node.sync(self.backend)

    def manage(self):
        self.accept()
        self.sync()
        self.commit(*(e.Relabelled(node.name, "pool", {}, ()) for node in self.nodes))
        self.sync()
