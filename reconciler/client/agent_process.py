"""`reconciler agent run`: opens the agent's folder, finds its identity and its GPUs, and runs the loop."""

import logging
import os
import signal
import socket
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from reconciler.agent.agent import Agent
from reconciler.agent.devices import SimulatedDevices
from reconciler.agent.disk import explained
from reconciler.agent.filling import on_a_thread, remove_leftovers
from reconciler.agent.gpus.real import MachineDevices
from reconciler.agent.launcher import Launcher
from reconciler.agent.sampling.sampler import Sampler
from reconciler.agent.session import SyncSession
from reconciler.agent.settings import AgentSettings
from reconciler.agent.streams import open_on_node
from reconciler.client.agent_folders import folder_sources
from reconciler.client.agent_link import ServerLink
from reconciler.client.agent_loop import AgentLoop
from reconciler.client.agent_streams import StreamAnswerer
from reconciler.client.connection import check_url
from reconciler.client.identity import AgentFolder, NodeIdentity, default_agent_dir
from reconciler.model.desired import SimulatedMachine
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import counted
from reconciler.wire.join import check_node_name
from reconciler.wire.tokens import Token

_log = logging.getLogger("reconciler")


class AgentOptions(NamedTuple):
    server: str
    token: Token | None
    state_dir: Path | None
    name: str | None
    labels: Mapping[str, str]
    simulated: SimulatedMachine | None
    address: str | None
    settings: AgentSettings


def run_agent(options: AgentOptions) -> None:
    """Until SIGINT or SIGTERM. Jobs go on."""
    check_url(options.server)
    if options.name is not None:
        check_node_name(options.name)
    if options.token:
        _drop_from_environment(options.token.secret)
    path = options.state_dir or default_agent_dir(options.name if options.simulated else None)
    folder = AgentFolder(path.resolve())
    if options.token is None and folder.identity() is None:
        raise ReconcilerError(
            f"this machine hasn't joined a server yet: {folder.path} holds no credential",
            "Give --token one from `reconciler token create --role agent`.",
        )
    with folder.locked():
        identity = _identity(folder, options)
        link = ServerLink(options.server, folder, identity, options.token)
        with explained(folder.path):
            machine, node = options.simulated, identity.node
            devices = (
                SimulatedDevices(machine.hardware, machine.load) if machine else MachineDevices(folder.path)
            )
            launcher = Launcher(folder.exit_pipe)
            agent = Agent(
                identity.node,
                folder.node,
                folder.work,
                devices,
                launcher,
                options.labels,
                options.settings,
                folder_sources(link, folder.exit_pipe),
            )
            meter = devices.meter()
            sampler = Sampler({node: meter} if meter else {}, lambda: {node: agent.placed_replicas()})
            session = SyncSession(
                agent,
                launcher,
                folder.node,
                options.address or "127.0.0.1",
                latest_sample=lambda: sampler.latest().get(node),
            )
            streams = StreamAnswerer(link, partial(open_on_node, node_folder=folder.node, work=folder.work))
            loop = AgentLoop(session, link, streams, folder.exit_pipe, finds_address=not options.address)
            gpus = counted(len(agent.report().hardware.gpus), "simulated GPU" if options.simulated else "GPU")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.stop())
        _log.info(f"node {identity.node} has {gpus}; its state is in {folder.path}")
        if os.geteuid() == 0:
            _log.info(f"a job whose project has no runAs runs as {options.settings.default_user}")
        on_a_thread(partial(remove_leftovers, folder.work))
        launcher.warm_up()
        sampler.start()
        try:
            loop.run()
        finally:
            sampler.close()
            streams.close()
            launcher.settle()
            devices.close_driver()
        _log.info("stopped; jobs carry on")


def _identity(folder: AgentFolder, options: AgentOptions) -> NodeIdentity:
    """A node keeps its first name: under a new one it would be a second node with the same GPUs."""
    known = folder.identity()
    if known and options.name in (None, known.node):
        return known
    if options.token is None or (known and known.joined_with):
        raise ReconcilerError(
            f"{folder.path} belongs to node {known and known.node}, not to {options.name}",
            "Leave out --name, or give a token and another --state-dir.",
        )
    name = check_node_name(options.name or socket.gethostname().lower())
    return folder.new_identity(name, options.token.pin)


def _drop_from_environment(secret: str) -> None:
    """Whatever the variable that held the token is called, no job or hook inherits it."""
    for name in [name for name, value in os.environ.items() if secret in value]:
        del os.environ[name]
