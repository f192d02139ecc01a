"""The local back end while it holds the lease: it stores intent, hands assignments to the agents, and waits.

There may be thousands of simulated nodes, so no pass visits them all. An agent acts when its assignment has
changed or it has work under way. Reports are read again for those nodes, for real ones, and for a few idle ones.
"""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, islice

from reconciler.agent import disk
from reconciler.agent.exit_pipe import ExitPipe
from reconciler.agent.sampling.sampler import Sampler
from reconciler.backends.fleet import Fleet
from reconciler.backends.known_secrets import KnownSecrets
from reconciler.backends.local import sessions
from reconciler.backends.local.folder import StateFolder
from reconciler.backends.local.host import check_host, note_host
from reconciler.backends.local.machines import known_machines
from reconciler.backends.local.nodes import LocalAgents, still_present
from reconciler.backends.local.sampling import sampler_of
from reconciler.backends.recovery import corrected_report, has_old_copies, recovery_notice
from reconciler.backends.uploads import UploadStore
from reconciler.model.desired import AppliedRevision, SimulatedMachine
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Event
from reconciler.model.node_reports import CheckResult, NodeReport
from reconciler.model.samples import NodeSample
from reconciler.store.store import KnownMachine, SqliteStore
from reconciler.wire.assignment import Master

# How often to poll for what wakes nobody: a killed supervisor, a new secret, a hand edit, another GPU user.
_TICK_SECONDS = 0.5
_IDLE_READS = 32  # idle simulated nodes are read again in turn, this many a pass
_ADDRESS = "127.0.0.1"


class LocalWriter:
    """The fleet and its agents in one process, with the nodes' last reports."""

    def __init__(
        self,
        folder: StateFolder,
        store: SqliteStore,
        given: Mapping[str, SimulatedMachine],
        secrets: KnownSecrets,
        uploads: UploadStore,
    ) -> None:
        check_host(folder)
        self.fleet = Fleet(store, secrets.access.secret)
        if not self.fleet.header.id and disk.entries(folder.nodes):
            raise ReconcilerError(
                f"{folder.database} is gone, but the nodes in {folder.path} may still run jobs",
                "Put it back, or run `reconciler down` to stop them and start afresh.",
            )
        self._folder = folder
        self._reserve = store.reserve
        self._given = given
        self._secrets = secrets
        self._uploads = uploads
        self._exit_pipe: ExitPipe | None = None
        self._loaded: LocalAgents | None = None
        self._sampler: Sampler | None = None
        self._reports: dict[str, NodeReport] = {}
        self._stale: set[str] = set()  # their entry in `_reports` is out of date
        self._unsynced: set[str] = set()  # they may not match their assignment
        self._busy: set[str] = set()  # they have replicas, health checks or a reset under way
        self._real: list[str] = []
        self._turns: Iterable[str] = ()
        sessions.log_noted(folder, self.fleet)

    def close(self) -> None:
        self._unload()
        if self._exit_pipe:
            self._exit_pipe.close()

    def accept(self, accepted: AppliedRevision, replacing: str) -> None:
        fleet = self.fleet
        busy = self._nodes().busy(fleet.machines) if fleet.machines else set()
        in_use = busy | fleet.records.nodes.keys() | fleet.ranks.keys()
        machines = known_machines(accepted.desired.machines, fleet.machines, in_use)
        touched = fleet.accept(accepted, replacing, machines)
        if self._loaded and self._loaded.machines != machines:
            self._unload()
        self._sync(touched.union(fleet.ranks))  # now, or a deadline that was just lifted might still strike

    def commit(self, events: Sequence[Event], now: float, based_on: int) -> None:
        self._sync(self.fleet.commit(events, now, based_on))

    def reports(self) -> dict[str, NodeReport]:
        self._refresh()
        reports = still_present(self._reports, self.fleet.records.nodes, self.fleet.ranks)
        if not self.fleet.header.floor:
            return reports
        return {name: corrected_report(self.fleet, name, report, None) for name, report in reports.items()}

    def samples(self) -> dict[str, NodeSample]:
        """From any thread."""
        sampler = self._sampler
        return sampler.latest() if sampler else {}

    def check_results(self, node: str) -> tuple[CheckResult, ...] | None:
        """From any thread."""
        report = self._reports.get(node)
        return report.checks if report else None

    def pause(self) -> str:
        """Why nothing may be placed yet, going by the last reports."""
        if not self.fleet.header.recovering:
            return ""
        reports = self._reports.items()
        return recovery_notice([name for name, each in reports if has_old_copies(self.fleet, name, each)])

    def wait(self, timeout: float, interrupted: threading.Event) -> None:
        until = time.monotonic() + timeout
        while True:
            self._nodes()
            if self.fleet.follow_clock() is not None:
                interrupted.set()
            sessions.log_noted(self._folder, self.fleet)
            self._sync(self._busy)
            left = until - time.monotonic()
            if self._refresh() or self._secrets.notice_change() or left <= 0 or interrupted.is_set():
                interrupted.clear()
                if self.fleet.header.recovering and not self.pause():
                    self.fleet.note(recovered=True)
                return
            if self._exit_pipe:
                self._exit_pipe.sleep(min(left, _TICK_SECONDS))
            else:
                interrupted.wait(min(left, _TICK_SECONDS))

    def _nodes(self) -> LocalAgents:
        if self._loaded is None:
            machines: Mapping[str, KnownMachine] = self.fleet.machines or known_machines(self._given, {}, ())
            self._loaded = LocalAgents(self._folder, machines, self._uploads)
            self._reports, self._stale = {}, set(machines)
            self._busy = self._loaded.busy(machines)
            self._unsynced = self._busy | self.fleet.records.nodes.keys() | self.fleet.ranks.keys()
            self._real = [name for name, known in machines.items() if not known.machine.hardware.simulated]
            self._turns = cycle(machines)
            fleet = self.fleet
            self._sampler = sampler_of(self._folder, self._loaded, lambda: fleet.records, fleet.clock.now)
            self._sampler.start()
        return self._loaded

    def _unload(self) -> None:
        if self._sampler:
            self._sampler.close()
        if self._loaded:
            self._loaded.close()
        self._loaded = self._sampler = None

    def _sync(self, names: Iterable[str]) -> None:
        nodes = self._nodes()
        self._unsynced.update(names)
        self._unsynced &= nodes.machines.keys()
        if not self._unsynced:
            return
        if self._exit_pipe is None:
            self._prepare_folder()
        self._stale |= self._unsynced
        waiting = self._act(nodes, self._unsynced)
        self._act(nodes, waiting)  # the ranks that needed the port of their rank 0
        self._busy = (self._busy - self._unsynced) | nodes.busy(self._unsynced)
        self._busy |= self._unsynced & self.fleet.ranks.keys()
        self._busy |= nodes.unwritable.keys()
        self._unsynced.clear()

    def _prepare_folder(self) -> None:
        """On a full disk no job starts, so this can wait for a later pass."""
        try:
            for path in self._folder.folders:
                path.mkdir(mode=0o700, exist_ok=True)
            note_host(self._folder)
            self._exit_pipe = ExitPipe(self._folder.exit_pipe)
        except OSError as error:
            if not disk.is_full(error):
                raise

    def _act(self, nodes: LocalAgents, names: Iterable[str]) -> list[str]:
        """Returns the nodes that have a replica whose launch was withheld."""

        def master_of(node: str, serial: int) -> Master:
            agent = nodes.agents.get(node)
            return Master(_ADDRESS, agent.replicas.master_port(serial) if agent else 0)

        waiting = []
        try:
            for name in sorted(names):
                assignment = self.fleet.assignment(name, master_of)
                nodes.act(name, assignment, self._reserve.release)
                if any(order.rank and not (order.start or order.stop) for order in assignment.replicas):
                    waiting.append(name)
        finally:
            nodes.launcher.settle()
        return waiting

    def _refresh(self) -> bool:
        """Reads the reports that may have changed, and says whether one has."""
        nodes = self._nodes()
        if (low_disk := self._folder.why_nearly_full()) != nodes.low_disk:
            nodes.low_disk = low_disk
            self._stale.update(nodes.machines)
        due = self._stale.union(self._busy, self._real, islice(self._turns, _IDLE_READS))
        fresh = {name: nodes.report(name) for name in sorted(due)}
        news = any(self._reports.get(name) != report for name, report in fresh.items())
        self._reports.update(fresh)
        self._stale.clear()
        return news
