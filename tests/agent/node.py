"""One agent on a temporary folder, given assignments by hand."""

import json
import os
import signal

import pytest
from msgspec.structs import replace

from reconciler.agent.agent import Agent, runs_in
from reconciler.agent.devices import SimulatedDevices
from reconciler.agent.launcher import Launcher
from reconciler.agent.replicas import log_folder
from reconciler.agent.settings import AgentSettings
from reconciler.agent.supervisor import logs
from reconciler.model.jobs import Launch, Request
from reconciler.model.policy import NO_POLICY
from reconciler.model.records import ResetOrder
from reconciler.wire.assignment import VERSION, Assignment, Master, NodeConfig, ReplicaOrder, StartSpec
from tests.backends.harness import machines
from tests.support.cli import eventually

ONE_GPU = Request(gpus=1)
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run jobs as other users")


def order(
    command,
    serial=1,
    *,
    grace=5.0,
    deadline=None,
    timeout=None,
    stop=False,
    env=None,
    ports=(),
    asks=None,
    **given,
):
    """`asks` are more fields of the Launch, and `given` of the Start."""
    launch = Launch(("sh", "-c", command) if isinstance(command, str) else command, env or {}, ports=ports)
    launch = replace(launch, **asks or {})
    fields = {"job": "p/a", "job_serial": 1, "attempt": 1, "replicas": 1, "request": ONE_GPU, "gpus": (0,)}
    start = StartSpec(launch, Master("127.0.0.1"), **(fields | given))
    return ReplicaOrder(serial, 0, grace, deadline, stop, start, timeout)


class AgentHarness:
    def __init__(self, root):
        self.root = root
        self.folder = root / "node"
        self.devices = SimulatedDevices(machines("n0")["n0"].hardware)
        self.assignment = Assignment(VERSION, "store", 0)
        self.serial = 0
        self.settings = self.sources = None
        self.restart()

    def restart(self, **options):
        self.launcher = Launcher(self.root / "doorbell", **options)
        self.agent = Agent(
            "n0",
            self.folder,
            self.root / "work",
            self.devices,
            self.launcher,
            {},
            self.settings,
            self.sources,
        )

    def allow(self, **settings):
        """Makes it an agent of a server, rather than of the local back end."""
        self.settings = AgentSettings(**settings)
        self.restart()

    def run(self, command, **options):
        """One more attempt: its end, and its output."""
        self.serial += 1
        self.assign(order(command, self.serial, **options))
        return self.end(), self.log(self.serial)

    def kill_supervisor(self, *, and_deputy=False):
        claim = self.only_run().claim()
        for each in (claim.deputy, claim) if and_deputy else (claim,):
            os.kill(each.pid, signal.SIGKILL)
            eventually(lambda each=each: not each.is_alive())

    def assign(self, *orders, policy=NO_POLICY, reset=None, is_sending=False):
        config = NodeConfig(self.serial, policy=policy, reset=reset, is_sending=is_sending)
        self.assignment = Assignment(VERSION, "store", self.assignment.generation + 1, config, orders)
        return self.sync()

    def sync(self):
        self.agent.act(self.assignment)
        self.launcher.settle()
        return self.agent.report()

    def status(self):
        """As a reader sees it, with no agent acting."""
        [status] = self.agent.report().replicas
        return status

    def end(self):
        eventually(lambda: self.status().state != "running")
        return self.status()

    def order_reset(self, target=NO_POLICY, undo=(), maintenance=None):
        self.serial += 1
        self.assign(reset=ResetOrder(self.serial, tuple(undo), target, maintenance))

    def reset_end(self):
        eventually(lambda: self.sync().reset.state != "running")
        return self.agent.report().reset

    def log(self, serial=1):
        return logs.tail(log_folder(self.folder, 1, serial, 0), 1 << 20)

    def until_logged(self, text):
        eventually(lambda: text in self.log())

    def only_run(self):
        [run] = [run for run in runs_in(self.folder) if run.is_running()]
        return run

    def edit_claim(self, run, **changes):
        path = run.folder / "claim.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def kill_all(self):
        for run in runs_in(self.folder):
            run.stop(0)
            self.launcher.adopt_orphans(run)
            self.launcher.settle()
            eventually(lambda run=run: not run.is_running())
