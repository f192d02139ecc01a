"""The replicas of one node: each is started at most once, and its end is kept until it is acknowledged."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict

from reconciler.agent import disk
from reconciler.agent.devices import DeviceError
from reconciler.agent.filling import Fill, FolderFiller
from reconciler.agent.launcher import Launcher
from reconciler.agent.run_specs import RunSpecBuilder
from reconciler.agent.runs import Filling, RunControl, RunState, StartRefused, SupervisedRun
from reconciler.model.node_reports import ReplicaStatus
from reconciler.model.policy import Policy
from reconciler.wire.assignment import ReplicaOrder, StartSpec

RUNS = "runs"
LOGS = "logs"
KEPT_ATTEMPTS = 20  # whose logs a node keeps for each job; a service may restart for ever

Key = tuple[int, int]  # the attempt's serial, and the rank


def log_folder(node_folder: Path, job_serial: int, attempt_serial: int, rank: int) -> Path:
    return node_folder / LOGS / str(job_serial) / str(attempt_serial) / str(rank)


def run_folder(node_folder: Path, attempt_serial: int, rank: int) -> Path:
    return node_folder / RUNS / f"{attempt_serial}.{rank}"


class ReplicaManager:
    """Starts, stops and removes a node's replicas to match the orders in its assignment."""

    def __init__(
        self, folder: Path, specs: RunSpecBuilder, launcher: Launcher, filler: FolderFiller | None
    ) -> None:
        self._filler = filler
        self._fills: dict[int, Fill] = {}  # by the attempt's serial
        self._working_folders: dict[Key, Path] = {}  # of the replicas that have started, where those can move
        self._folder = folder
        self._specs = specs
        self._launcher = launcher
        self.runs: dict[Key, SupervisedRun] = {}
        self._refused_in_memory: dict[Key, ReplicaStatus] = {}  # while the disk is unwritable
        for path in disk.entries(folder / RUNS):
            serial, _, rank = path.name.partition(".")
            if serial.isdecimal() and rank.isdecimal():
                self.runs[int(serial), int(rank)] = run = SupervisedRun(path)
                launcher.ports.reserved |= _ports_of(run)

    def statuses(self) -> tuple[ReplicaStatus, ...]:
        on_disk = {
            key: ReplicaStatus(
                *key,
                **asdict(state),
                master_port=claim.master_port,
                ports=claim.ports,
                commit=run.commit(),
                folder_stays=self._why_folder_stays(key),
            )
            for key, run in self.runs.items()
            if (claim := run.claim()) and (state := run.state())
        }
        filling = {
            key: ReplicaStatus(
                *key,
                "running",
                message=found.message,
                starting=True,
                folder_arrived=found.arrived,
                folder_stays=found.stays,
            )
            for key, run in self.runs.items()
            if key not in on_disk and (found := run.last_filling())
        }
        return tuple(status for _, status in sorted((filling | self._refused_in_memory | on_disk).items()))

    def _why_folder_stays(self, key: Key) -> str | None:
        folder = self._working_folders.get(key)
        return self._filler.sizes.why_too_large(folder) if self._filler and folder else None

    def fill_progress(self) -> object:
        """It changes when a fill has got further, or is due to be tried again. Then `match` has more to do."""
        return [(fill, fill.tries, fill.status, fill.is_due()) for fill in self._fills.values()]

    def master_port(self, serial: int) -> int:
        """The port that rank 0 of this attempt reports; 0 until it has started here."""
        run = self.runs.get((serial, 0))
        claim = run.claim() if run else None
        return claim.master_port if claim else 0

    def match(self, orders: Sequence[ReplicaOrder], policy: Policy) -> None:
        self._cancel_fills({order.serial for order in orders if not order.stop})
        for key in self._unwanted(orders):
            self._drop(key)
        for order in sorted(orders, key=lambda order: not order.stop):  # no failed start may hold up a stop
            self._follow(order, policy)
        if (filler := self._filler) and filler.working_folders == "move":
            self._working_folders = {
                key: self._working_folders.get(key) or filler.folder_of(order)
                for order in orders
                if order.job and (run := self.runs.get(key := (order.serial, order.rank))) and run.claim()
            }
            filler.sizes.follow(set(self._working_folders.values()))

    def match_without_disk(self, orders: Sequence[ReplicaOrder], cause: str) -> None:
        """Still stops replicas, since a job may be what fills the disk. Refuses new ones, so they can go elsewhere."""
        self._cancel_fills(())
        stops: dict[Key, float | None] = dict.fromkeys(self._unwanted(orders))
        for order in orders:
            key = (order.serial, order.rank)
            run = self.runs.get(key)
            if run and (run.claim() or self._launcher.is_starting(run)):
                stops |= {key: order.grace_period} if order.stop else {}
            elif order.stop:
                self._refused_in_memory.setdefault(key, ReplicaStatus(*key, "exited", interrupted=True))
            elif order.start or order.move:
                self._refused_in_memory.setdefault(key, ReplicaStatus(*key, "refused", message=cause))
        for key, grace_period in stops.items():
            with suppress(OSError):
                self.runs[key].stop(grace_period)

    def _unwanted(self, orders: Sequence[ReplicaOrder]) -> set[Key]:
        """Also forgets the refusals that have been acknowledged."""
        wanted = {(order.serial, order.rank) for order in orders}
        for key in self._refused_in_memory.keys() - wanted:
            del self._refused_in_memory[key]
        return self.runs.keys() - wanted

    def _drop(self, key: Key) -> None:
        run = self.runs[key]
        run.stop()
        self._launcher.adopt_orphans(run)
        if not run.is_running():
            self._launcher.ports.reserved -= _ports_of(run)
            run.remove()
            del self.runs[key]

    def _follow(self, order: ReplicaOrder, policy: Policy) -> None:
        key = (order.serial, order.rank)
        if key not in self.runs:
            if not (order.stop or order.start or order.move):
                return
            self.runs[key] = SupervisedRun(run_folder(self._folder, *key))
        run = self.runs[key]
        if order.stop:
            run.stop(order.grace_period)
        else:
            run.set_control(RunControl(order.grace_period, order.deadline, timeout=order.timeout))
            is_unstarted = run.claim() is None and key not in self._refused_in_memory
            if is_unstarted and self._has_its_folder(run, order) and order.start:
                self._start(run, order, order.start, policy)
        self._launcher.adopt_orphans(run)

    def _has_its_folder(self, run: SupervisedRun, order: ReplicaOrder) -> bool:
        """If not, it begins or follows the fill, and notes how far that is."""
        if (fill := self._fill_for(run, order)) is None:
            return True
        fill.advance()
        state, message = fill.status
        if state == "failed" or (state == "stuck" and not fill.is_move):
            run.end_before_start(RunState("refused", message=message))
        elif state == "stuck":  # the planner stops the attempt, and finds the job another way
            run.note_filling(Filling(f"its working folder can't be moved: {message}", stays=message))
        elif state != "done":
            run.note_filling(Filling(message))
        elif fill.is_move:
            run.note_filling(Filling(message, arrived=True))
        return state == "done"

    def _fill_for(self, run: SupervisedRun, order: ReplicaOrder) -> Fill | None:
        filler, fill = self._filler, self._fills.get(order.serial)
        if filler and order.move and not fill:
            filling = run.last_filling()
            if not (filling and filling.arrived):  # before this agent started
                fill = self._fills[order.serial] = filler.from_nodes(order, order.move)
        elif filler and order.start and (not fill or fill.is_move) and filler.lacks_upload(order.start):
            fill = self._fills[order.serial] = filler.from_upload(order.start)
        return fill

    def _cancel_fills(self, but_for: Collection[int]) -> None:
        for serial in self._fills.keys() - but_for:
            self._fills.pop(serial).cancel()

    def _start(self, run: SupervisedRun, order: ReplicaOrder, start: StartSpec, policy: Policy) -> None:
        logs = log_folder(self._folder, start.job_serial, order.serial, order.rank)
        try:
            spec = self._specs.for_replica(start, order.rank, policy, logs)
            _prune(logs.parents[1])
            self._launcher.start(run, spec)
        except (StartRefused, DeviceError, OSError) as error:
            run.end_before_start(RunState("refused", message=str(error)))


def _ports_of(run: SupervisedRun) -> set[int]:
    claim = run.claim()
    return {claim.master_port, *claim.ports.values()} if claim else set()


def _prune(job_logs: Path) -> None:
    attempts = sorted(int(path.name) for path in disk.entries(job_logs) if path.name.isdecimal())
    for serial in attempts[: 1 - KEPT_ATTEMPTS]:
        disk.remove(job_logs / str(serial))
