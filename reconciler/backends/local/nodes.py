"""The agents of the local back end, called in this process."""

from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec.structs import replace

from reconciler.agent import disk
from reconciler.agent.agent import Agent
from reconciler.agent.devices import SimulatedDevices
from reconciler.agent.filling import FolderSources
from reconciler.agent.gpus.real import RealDevices
from reconciler.agent.launcher import Launcher
from reconciler.agent.sampling.meter import GpuMeter
from reconciler.backends.local.folder import StateFolder
from reconciler.backends.uploads import UploadStore
from reconciler.model.node_reports import NodeReport
from reconciler.store.store import KnownMachine
from reconciler.wire.assignment import Assignment


class LocalAgents:
    """An agent for each node, made when first needed: a simulated node that was never used costs nothing."""

    def __init__(
        self, folder: StateFolder, machines: Mapping[str, KnownMachine], uploads: UploadStore
    ) -> None:
        # No heartbeat waits here, and a command must not exit in the middle of a fill. So it takes no thread.
        self._sources = FolderSources(uploads.archive, run=lambda work: work())
        self.launcher = Launcher(folder.exit_pipe)
        self.machines = machines
        self.agents: dict[str, Agent] = {}
        self.low_disk = folder.why_nearly_full()
        self.unwritable: dict[str, str] = {}  # by node, why it couldn't follow its assignment in full
        self._folder = folder
        on_disk = {path.name for path in disk.entries(folder.nodes)}
        for name, known in machines.items():
            if not known.machine.hardware.simulated or (on_disk and disk.safe_name(name) in on_disk):
                self.agent(name)

    def agent(self, name: str) -> Agent:
        if name not in self.agents:
            machine, state = self.machines[name].machine, self._folder
            hardware = machine.hardware
            devices = SimulatedDevices(hardware) if hardware.simulated else RealDevices(hardware, state.mps)
            self.agents[name] = Agent(
                name,
                state.node(name),
                state.work,
                devices,
                self.launcher,
                machine.labels,
                None,
                self._sources,
            )
        return self.agents[name]

    def meters(self) -> dict[str, GpuMeter]:
        """New ones, of the nodes whose use can be known."""
        found = {}
        for name, known in self.machines.items():
            hardware, load = known.machine.hardware, known.machine.load
            devices = SimulatedDevices(hardware, load) if hardware.simulated else self.agent(name).devices
            if meter := devices.meter():
                found[name] = meter
        return found

    def report(self, name: str) -> NodeReport:
        known = self.machines[name]
        if name in self.agents:
            report = self.agents[name].report()
        else:
            enforces = self.launcher.cgroups.enforces(can_number_cards=False)
            report = NodeReport(
                known.machine.hardware,
                known.machine.labels,
                enforces=enforces,
                working_folders="shared",
                checks=(),
            )
        if problem := self.unwritable.get(name):
            report = replace(report, ready=False, problem=problem)
        return replace(report, retired=known.retired, keeps_time=True, low_disk=self.low_disk)

    def act(self, name: str, assignment: Assignment, make_room: Callable[[], bool]) -> None:
        """On a full disk it still stops replicas, and the node isn't ready until a later call succeeds."""
        while True:
            try:
                self.agent(name).act(assignment)
            except OSError as error:
                if not disk.is_full(error):
                    raise
                if make_room():
                    continue
                self.unwritable[name] = f"can't write in {self._folder.path}: {error.strerror}"
                self.agent(name).act_without_disk(assignment, self.unwritable[name])
            else:
                self.unwritable.pop(name, None)
            return

    def busy(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if name in self.agents and self.agents[name].is_busy}

    def close(self) -> None:
        self.launcher.settle()
        for agent in self.agents.values():
            agent.devices.close_driver()


def still_present(reports: Mapping[str, NodeReport], *in_use: Collection[str]) -> dict[str, NodeReport]:
    """Leaves out the retired machines that nothing refers to any more."""
    return {
        name: report
        for name, report in reports.items()
        if not report.retired or report.replicas or any(name in names for names in in_use)
    }
