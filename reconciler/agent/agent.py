"""The agent's core: it reports what its node is doing, and makes the node match an assignment.

All that it knows is in its folder, so a new Agent carries on where a killed one left off. It stores an
assignment's generation before acting on it, and refuses older ones, so a late message can't undo or repeat
anything. Creating one and asking for a report write nothing; only one at a time may `act`.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from reconciler.agent import disk
from reconciler.agent.checks import CHECKS, ProcessCheckExecutor
from reconciler.agent.devices import DeviceError, Devices, GpuInspection
from reconciler.agent.filling import FolderFiller, FolderSources
from reconciler.agent.job_folders import JobFolders
from reconciler.agent.launcher import Launcher
from reconciler.agent.replicas import LOGS, RUNS, ReplicaManager, run_folder
from reconciler.agent.resets import HOOKS, ProcessResetExecutor
from reconciler.agent.run_specs import RunSpecBuilder
from reconciler.agent.runs import SupervisedRun
from reconciler.agent.sampling.meter import PlacedReplica
from reconciler.agent.settings import AgentSettings
from reconciler.agent.supervisor import files
from reconciler.agent.users import can_keep_projects_apart, changes_user
from reconciler.model.errors import ReconcilerError
from reconciler.model.node_reports import NodeReport
from reconciler.model.policy import NO_POLICY
from reconciler.model.value import Value
from reconciler.wire import assignment as wire
from reconciler.wire.assignment import Assignment
from reconciler.wire.folders import FolderAnswer, FolderRequest
from reconciler.wire.versions import check_version


class _LastAssignment(Value, frozen=True):
    store: str = ""
    generation: int = 0
    serial: int = 0


class _NodeLabels(Value, frozen=True):
    labels: dict[str, str] = {}


class Agent:
    """Manages one node, for a remote agent process or for the local back end."""

    def __init__(
        self,
        name: str,
        folder: Path,
        work: Path,
        devices: Devices,
        launcher: Launcher,
        labels: Mapping[str, str] = {},
        settings: AgentSettings | None = None,
        sources: FolderSources | None = None,
    ) -> None:
        """With no `settings`, jobs are the caller's own: they get its user and its environment.

        With no `sources`, it fills no working folder, and says so in its report.
        """
        self._settings = settings
        self._name = name
        self._folder = folder
        self._work = work
        self.devices = devices
        self._labels = dict(labels)
        self._labels_file = folder / "labels.json"
        # Read first, so that the rest of a report is at least as new as its serial.
        self._stored = disk.load(folder / "node.json", _LastAssignment) or _LastAssignment()
        self._last: Assignment | None = None
        self._disk_has_failed = False  # then every `act` tries a write, until one succeeds
        specs = RunSpecBuilder(
            name, folder, work.resolve(), devices, launcher.ports, launcher.cgroups, settings
        )
        self._cgroups = launcher.cgroups
        self._can_number_cards = False  # whether the driver says which /dev/nvidiaN each GPU is
        self._filler = FolderFiller(work.resolve(), sources, settings) if sources else None
        self.replicas = ReplicaManager(folder, specs, launcher, self._filler)
        self._resets = ProcessResetExecutor(name, folder, devices, launcher)
        self._checks = ProcessCheckExecutor(name, folder, launcher)

    @property
    def is_busy(self) -> bool:
        """Whether its report may change, or it may have more to do, with no new assignment."""
        return bool(self.replicas.runs or self._resets.status or self._checks.is_busy)

    @property
    def last_followed(self) -> tuple[str, int]:
        """The store and the generation of the last assignment that it acted on in full."""
        return self._stored.store, self._stored.generation

    def placed_replicas(self) -> list[PlacedReplica]:
        """Those of the last assignment. From any thread."""
        orders = last.replicas if (last := self._last) else ()
        return [
            PlacedReplica(
                each.serial, each.rank, each.job, each.gpus, run_folder(self._folder, each.serial, each.rank)
            )
            for each in orders
        ]

    def why_nearly_full(self) -> str:
        return disk.why_nearly_full(self._folder, self._work)

    def tend_folders(self, asked: FolderRequest) -> FolderAnswer:
        """From any thread."""
        if self._stored.store not in ("", asked.store):
            return FolderAnswer(asked.id, problem="its folders are those of another store's jobs")
        return JobFolders(self._name, self._work, [self._folder]).answer(asked)

    def report(self) -> NodeReport:
        reset, replicas = self._resets.status, self.replicas.statuses()
        if reset and reset.state == "running":  # an open driver can't be unloaded or reconfigured
            found = GpuInspection(self.devices.hardware)
        else:
            found = self.devices.inspect([*self.replicas.runs.values(), *self._checks.runs.values()])
            if found.ready and not (self._can_number_cards or found.hardware.simulated):
                with suppress(DeviceError):
                    self._can_number_cards = any(card.minor is not None for card in self.devices.cards())
        labels = disk.load(self._labels_file, _NodeLabels) or _NodeLabels()
        return NodeReport(
            hardware=found.hardware,
            labels=self._labels,
            ready=found.ready,
            serial=self._stored.serial,
            carried_labels=labels.labels,
            replicas=replicas,
            foreign=found.foreign,
            reset=reset,
            enforces=self._enforces(),
            working_folders=self._filler.working_folders if self._filler else "stay",
            checks=self._checks.schedule.results,
        )

    def _enforces(self) -> tuple[str, ...]:
        by_cgroups = self._cgroups.enforces(self._can_number_cards)
        keeps_projects_apart = changes_user(self._settings) and can_keep_projects_apart()
        return (*by_cgroups, "projects") if keeps_projects_apart else by_cgroups

    def act(self, assignment: Assignment) -> None:
        """Safe to repeat, and waits for no job or hook. Starts are complete after `Launcher.settle`."""
        self._check(assignment)
        self._remember(assignment)
        config = assignment.config
        policy = config.policy if config else NO_POLICY
        self.replicas.match(assignment.replicas, policy)
        self._checks.match(config.health_checks if config else (), policy)
        order = config.reset if config else None
        is_empty = order is None or not any(run.is_running() for run in self.replicas.runs.values())
        waits_to_send = bool(config and config.is_sending and order and order.maintenance)  # it may reboot
        self._resets.match(order, is_empty and not waits_to_send and not self._checks.holds_up_reset)

    def act_without_disk(self, assignment: Assignment, cause: str) -> None:
        """The fallback for when `act` can't write: stops replicas, and refuses new ones with `cause`."""
        self._check(assignment)
        self._disk_has_failed = True
        self.replicas.match_without_disk(assignment.replicas, cause)

    def _check(self, assignment: Assignment) -> None:
        check_version(assignment.version, wire.VERSION, f"the assignment of {self._name}")
        if self._stored.store not in ("", assignment.store):
            raise ReconcilerError(
                f"node {self._name} belongs to another store than the one that sent its assignment",
                f"Its jobs were left running. What it knows is in {self._folder}.",
            )
        if assignment.generation < self._stored.generation:
            raise ReconcilerError(
                f"node {self._name} has acted on generation {self._stored.generation}, "
                f"and was sent generation {assignment.generation}",
                "The message is late, or the store is an older copy. Its jobs were left running.",
            )

    def _remember(self, assignment: Assignment) -> None:
        """Stores the assignment's generation and labels. It must come before any effect."""
        config, durable = assignment.config, not self.devices.hardware.simulated
        stored = _LastAssignment(assignment.store, assignment.generation, (config or self._stored).serial)
        relabel = stored.serial != self._stored.serial
        content = replace(assignment, generation=0)
        is_news = content != self._last and (assignment.replicas or self.is_busy)
        if relabel or is_news or self._disk_has_failed:
            self._folder.mkdir(parents=True, exist_ok=True)
            for private in (RUNS, HOOKS, LOGS) if self._settings else ():  # jobs may be other users'
                (self._folder / private).mkdir(mode=0o700, exist_ok=True)
            if config and relabel:
                cleared = config.faults_cleared.items()
                self.devices.clear_faults([gpu for gpu, serial in cleared if serial > self._stored.serial])
                text = json.dumps({"version": files.VERSION, "labels": config.labels}, indent=2)
                files.replace(self._labels_file, f"{text}\n".encode(), durable)
            files.replace(self._folder / "node.json", disk.encode(stored), durable)
        self._stored, self._last, self._disk_has_failed = stored, content, False


def runs_in(node_folder: Path) -> list[SupervisedRun]:
    """Every replica, hook and health check, for a caller that must stop them without an assignment."""
    kinds = (RUNS, HOOKS, CHECKS)
    return [SupervisedRun(path) for kind in kinds for path in disk.entries(node_folder / kind)]
