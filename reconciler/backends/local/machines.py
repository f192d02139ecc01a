"""Which nodes the local back end has: the repo's simulated ones, or else this machine."""

import socket
from collections.abc import Collection, Mapping

from reconciler.agent.devices import DeviceError
from reconciler.agent.gpus.real import probe
from reconciler.model.desired import SimulatedMachine
from reconciler.model.errors import ReconcilerError
from reconciler.model.node_reports import NodeReport
from reconciler.store.store import KnownMachine

_SIMULATE = """To try the repo on this machine, add a SimulatedNode to it:

  apiVersion: reconciler/v1
  kind: SimulatedNode
  metadata: {name: gpu}
  spec: {count: 2, gpus: 4}"""


def this_machine() -> tuple[str, NodeReport]:
    """Its name, and its report as if nothing of ours ran on it."""
    try:
        found = probe()
        if not found.hardware.gpus:
            raise DeviceError("NVML lists none")
    except DeviceError as error:
        message = f"the repo has no SimulatedNode, and this machine has no usable NVIDIA GPU ({error})"
        raise ReconcilerError(message, _SIMULATE) from error
    report = NodeReport(found.hardware, foreign=found.foreign, keeps_time=True, working_folders="shared")
    return socket.gethostname().lower(), report


def known_machines(
    declared: Mapping[str, SimulatedMachine], before: Mapping[str, KnownMachine], in_use: Collection[str]
) -> dict[str, KnownMachine]:
    """The nodes once a repo is accepted. Those that it no longer has are retired while they are in use."""
    real = {name: each.machine for name, each in before.items() if not each.machine.hardware.simulated}
    current = declared or _real_machine(real)
    retired = {name: KnownMachine(each.machine, True) for name, each in before.items() if name in in_use}
    return retired | {name: KnownMachine(machine) for name, machine in current.items()}


def _real_machine(before: dict[str, SimulatedMachine]) -> dict[str, SimulatedMachine]:
    try:
        name, report = this_machine()
    except ReconcilerError:
        if before:  # a broken driver: the repo that fixes it must still get through
            return before
        raise
    # It keeps its first name: under a new one it would be a second node with the same GPUs.
    return {next(iter(before), name): SimulatedMachine(report.hardware)}
