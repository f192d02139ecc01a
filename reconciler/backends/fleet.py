"""A fleet as its writer holds it: the store's contents in memory, and the assignment that follows for each node.

An assignment says everything that a node should be running, and is worked out from the records alone. So nothing
is lost if one isn't delivered, and a restarted server sends the same again. This module doesn't know where the
agents are: the local and the agents back ends carry assignments to them, and their reports back.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from reconciler.backends.clock import WriterClock
from reconciler.backends.known_secrets import KnownSecrets
from reconciler.backends.old_folders import FolderCollector
from reconciler.backends.uploads import UploadStore
from reconciler.model.desired import AppliedRevision, BackendKind, LastSeenRevision, Project
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import (
    ClockStepped,
    Event,
    JobEvent,
    LoggedEvent,
    NodeEvent,
    NodeForgotten,
    Started,
)
from reconciler.model.folders import FolderReport, JobFolder
from reconciler.model.health_checks import checks_to_run
from reconciler.model.job_diff import changed_jobs
from reconciler.model.jobs import Job
from reconciler.model.log_summary import LogWindow
from reconciler.model.observed import Target
from reconciler.model.policy import HealthCheck
from reconciler.model.records import JobAttempt, JobRecord, NodeRecord
from reconciler.model.secret_mask import SecretMask
from reconciler.model.wanted_jobs import wanted_job
from reconciler.planning.apply_event import folder_nodes, record
from reconciler.planning.jobs.removals import REMEMBERED_FOR
from reconciler.store.database import DamagedStore
from reconciler.store.store import KnownMachine, PastAttempt, SqliteStore, check_serial
from reconciler.store.upload_contents import SqliteContents
from reconciler.wire.assignment import (
    VERSION,
    Assignment,
    FolderMove,
    Master,
    NodeConfig,
    ReplicaOrder,
    StartSpec,
)
from reconciler.wire.folders import FolderAnswer, FolderRequest
from reconciler.wire.uploads import UploadLimits

MasterLookup = Callable[[str, int], Master]
"""From a node and an attempt's serial, that node's address and the port that its rank 0 reports, or 0."""

SecretLookup = Callable[[str, str], str | None]
"""From a project and a secret's name, its value, or None where it isn't set."""


class Fleet:
    """A fleet's state and each node's assignment. Changes are stored first, so no node hears what a crash undoes."""

    def __init__(
        self,
        store: SqliteStore,
        secrets: SecretLookup = lambda project, name: None,
        guard: AbstractContextManager[object] | None = None,
        clock: WriterClock | None = None,
    ) -> None:
        """`guard` is held while what is in memory changes, and never while the disk is written."""
        self.clock = clock or WriterClock()
        self._guard = guard or nullcontext()
        self._secrets = secrets
        self._store = store
        store.upgrade()
        self.header, self.records, self.machines = store.contents()
        self.accepted = store.accepted()
        self.ranks: dict[str, dict[str, list[int]]] = {}  # by node, then job; only nodes with a replica
        self._senders: dict[
            str, set[str]
        ] = {}  # by node, the jobs whose working folders have yet to leave it
        self._cached: dict[str, Assignment] = {}  # those with nothing to start, until their node changes
        for job in self.records.jobs:
            self._index(job)
        with suppress(DamagedStore):  # damaged history must not stop the cluster
            for last in store.events("", "", 0, 1):
                self.clock.continue_from(last.at)

    def accept(
        self, accepted: AppliedRevision, replacing: str, machines: Mapping[str, KnownMachine]
    ) -> set[str]:
        """Returns the nodes whose assignment may have changed."""
        jobs = changed_jobs(self.accepted.desired, accepted.desired) if self.accepted else None
        changed = {
            name: machines.get(name)
            for name in machines.keys() | self.machines.keys()
            if machines.get(name) != self.machines.get(name)
        }
        header = self._store.accept(accepted, replacing, dict(sorted(changed.items())))
        touched = set(self.ranks) if jobs is None else {node for job in jobs for node in self._nodes_of(job)}
        if jobs is None:
            nodes = self.records.nodes.items()
            touched.update(
                name for name, node in nodes if self._checks(node) != checks_to_run(accepted.desired, node)
            )
        with self._guard:
            self.header, self.accepted, self.machines = header, accepted, dict(machines)
            self._invalidate(touched)
        return touched

    def note(
        self,
        machines: Mapping[str, KnownMachine] = {},
        attempted: LastSeenRevision | None = None,
        *,
        recovered: bool = False,
    ) -> None:
        header = self._store.note(machines, attempted, recovered=recovered)
        with self._guard:
            self.header, self.machines = header, self.machines | dict(machines)

    def commit(self, events: Sequence[Event], now: float, based_on: int) -> set[str]:
        """Returns the nodes whose assignment may have changed."""
        check_serial(self.records.counters, based_on)
        if not events:
            return set()
        after, logged, attempts = self.records.copy(), [], []
        for event in events:
            record(after, event, now)
            serial = after.counters.serial
            logged.append(LoggedEvent.of(serial, now, event))
            if isinstance(event, Started):
                job_serial = after.jobs[event.job].serial
                attempts.append(PastAttempt(event.job, job_serial, event.attempt, serial, event.placements))
        forgotten = {event.node for event in events if isinstance(event, NodeForgotten)}
        header = self._store.commit(self.records, after, logged, attempts, forgotten)
        jobs = {event.job for event in events if isinstance(event, JobEvent)}
        touched = {event.node for event in events if isinstance(event, NodeEvent)}
        step = sum(event.seconds for event in events if isinstance(event, ClockStepped))
        with self._guard:
            if step:  # it moves every deadline
                self.clock.follow(step)
                touched.update(self.ranks)
            if forgotten:
                self.machines = {name: each for name, each in self.machines.items() if name not in forgotten}
            for job in jobs:
                touched.update(self._unindex(job))
            self.header, self.records = header, after
            for job in jobs:
                touched.update(self._index(job))
            self._invalidate(touched)
        return touched

    def follow_clock(self) -> set[str] | None:
        """Records a step of the machine's clock, and returns what `commit` does. None where there was no step."""
        if not (self.header.id and (step := self.clock.pending_step())):
            return None
        return self.commit([ClockStepped(step)], self.clock.now() + step, self.records.counters.serial)

    def _invalidate(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            self._cached.pop(node, None)

    def replicas_on(self, node: str) -> list[tuple[JobAttempt, int]]:
        return [
            (attempt, rank)
            for name, ranks in self.ranks.get(node, {}).items()
            if (attempt := self.records.jobs[name].attempt)
            for rank in ranks
        ]

    def needs_a_fill(self, node: str) -> set[int]:
        """The attempts, by serial, that must not start on the node unless it first fills their working folder."""
        found = set()
        for name in self.ranks.get(node, {}):
            attempt = self.records.jobs[name].attempt
            wanted = wanted_job(self.accepted.desired, self.records, name) if self.accepted else None
            if attempt and (attempt.folder_from or (wanted and wanted.launch.upload)):
                found.add(attempt.serial)
        return found

    def gang_mates(self, node: str) -> set[str]:
        """The other nodes of the gangs whose rank 0 is here."""
        led = (attempt for attempt, rank in self.replicas_on(node) if rank == 0)
        return {each.node for attempt in led for each in attempt.placements} - {node}

    def assignment(
        self, node: str, master_of: MasterLookup, known: Container[tuple[int, int]] = ()
    ) -> Assignment:
        """`known` are the replicas that the node has started, by serial and rank. They need no start."""

        def needs_no_start(assignment: Assignment) -> bool:  # a start depends on secrets and on other nodes
            return all((order.serial, order.rank) in known for order in assignment.replicas)

        if (cached := self._cached.get(node)) and needs_no_start(cached):
            return replace(cached, store=self.header.id, generation=self.header.generation)
        ranks = self.ranks.get(node, {})
        orders = [self._order(job, rank, master_of, known) for job in ranks for rank in ranks[job]]
        orders.sort(key=lambda order: (order.serial, order.rank))
        found = self.records.nodes.get(node)
        config = _config(found, node in self._senders, self._checks(found)) if found else None
        assignment = Assignment(VERSION, self.header.id, self.header.generation, config, tuple(orders))
        if needs_no_start(assignment):
            self._cached[node] = assignment
        return assignment

    def _checks(self, node: NodeRecord) -> tuple[HealthCheck, ...]:
        return checks_to_run(self.accepted.desired, node) if self.accepted else ()

    def _order(
        self, name: str, rank: int, master_of: MasterLookup, known: Container[tuple[int, int]]
    ) -> ReplicaOrder:
        job = self.records.jobs[name]
        attempt = job.attempt
        assert attempt  # or it wouldn't be in `ranks`
        wanted = wanted_job(self.accepted.desired, self.records, name) if self.accepted else None
        timeout = wanted.terms.timeout if wanted else None
        start = move = None
        # An attempt from before a restore may have run and been cleared away since.
        may_start = attempt.serial >= self.header.floor and (attempt.serial, rank) not in known
        if wanted and wanted.run_hash == attempt.run_hash and attempt.stop is None and may_start:
            master = master_of(attempt.placements[0].node, attempt.serial)
            project = self.accepted.desired.projects.get(wanted.project) if self.accepted else None
            run_as = project.run_as if project else ""
            if attempt.folder_from:
                move = self._move(job, attempt, rank, run_as, wanted.launch.upload)
            elif rank == 0 or (master.port and (job.commit or not wanted.launch.source)):
                start = StartSpec(
                    launch=wanted.launch,
                    master=master if rank else Master(master.address),
                    job=name,
                    job_serial=job.serial,
                    attempt=job.attempts,
                    replicas=len(attempt.placements),
                    request=attempt.request,
                    gpus=attempt.placements[rank].gpus,
                    instance=attempt.placements[rank].instance,
                    run_as=run_as,
                    shares_user=self._shares_user(project),
                    commit=job.commit,
                    secrets=self._secrets_of(wanted),
                )
        deadline = None if timeout is None else attempt.started_at + timeout
        return ReplicaOrder(
            attempt.serial,
            rank,
            attempt.grace_period,
            deadline,
            attempt.stop is not None,
            start,
            timeout,
            name,
            job.serial,
            move,
            attempt.placements[rank].gpus,
        )

    def _move(
        self, job: JobRecord, attempt: JobAttempt, rank: int, run_as: str, upload: str
    ) -> FolderMove | None:
        """The same for all the ranks that move to one node, as they share a folder there."""
        if not attempt.folder_from[rank]:
            return None
        node, pairs = attempt.placements[rank].node, zip(attempt.placements, attempt.folder_from, strict=True)
        sources = tuple(dict.fromkeys(source for each, source in pairs if source and each.node == node))
        if node in folder_nodes(job):
            return FolderMove(sources, "merge", run_as, upload)
        # After a restore, the job may have been back there since, and have got further.
        is_older = node in job.old_copies and job.old_copies[node] >= self.header.floor
        return FolderMove(sources, "delete" if is_older else "set-aside", run_as, upload)

    def _shares_user(self, project: Project | None) -> bool:
        if not (self.accepted and project and project.run_as):
            return False
        return sum(each.run_as == project.run_as for each in self.accepted.desired.projects.values()) > 1

    def _secrets_of(self, job: Job) -> dict[str, str]:
        """A secret that isn't set is left out, and the agent refuses the start."""
        found = {variable: self._secrets(job.project, name) for variable, name in job.launch.secrets.items()}
        return {variable: value for variable, value in found.items() if value is not None}

    def _nodes_of(self, job: str) -> list[str]:
        found = self.records.jobs.get(job)
        return [each.node for each in found.attempt.placements] if found and found.attempt else []

    def _index(self, job: str) -> Iterable[str]:
        nodes = self._nodes_of(job)
        for rank, node in enumerate(nodes):
            self.ranks.setdefault(node, {}).setdefault(job, []).append(rank)
        for node in (senders := self._senders_of(job)):
            self._senders.setdefault(node, set()).add(job)
        return [*nodes, *senders]

    def _unindex(self, job: str) -> Iterable[str]:
        nodes = set(self._nodes_of(job))
        for node in nodes:
            del self.ranks[node][job]
            if not self.ranks[node]:
                del self.ranks[node]
        for node in (senders := self._senders_of(job)):
            self._senders[node].discard(job)
            if not self._senders[node]:
                del self._senders[node]
        return nodes | senders

    def _senders_of(self, job: str) -> set[str]:
        attempt = found.attempt if (found := self.records.jobs.get(job)) else None
        return (
            set(attempt.folder_from) - {""} if attempt and not (attempt.stop or attempt.stranded) else set()
        )


class FleetBackend(ABC):
    """What the local and the agents back ends share: a state folder's store and secrets, and reading the store."""

    def __init__(self, database: Path, cluster: str, kind: BackendKind) -> None:
        self._given_target = Target(cluster, kind, str(database.parent))
        self._secrets = KnownSecrets(database.parent)
        self._store = SqliteStore(database, cluster, kind)
        self._reader = SqliteStore(database, cluster, kind)  # a connection for each call, so for any thread
        self._upload_contents = SqliteContents(database.parent)
        self.uploads = UploadStore(self._upload_contents, UploadLimits())

    def _target(self, fleet: Fleet | None) -> Target:
        cluster = self._given_target.cluster or (fleet.header if fleet else self._reader.header()).cluster
        return replace(self._given_target, cluster=cluster)

    def attempted(self) -> LastSeenRevision | None:
        return self._reader.attempted()

    def events(
        self, job: str = "", node: str = "", after: int = 0, limit: int | None = None, before: int = 0
    ) -> list[LoggedEvent]:
        return self._reader.events(job, node, after, limit, before)

    def events_since(self, at: float) -> LogWindow:
        return self._reader.events_since(at)

    def secret_mask(self, project: str) -> SecretMask:
        return self._secrets.access.secret_mask(project)

    def old_folders(self) -> FolderReport:
        return self._collector().find(self._machines())

    def remove_folders(self, folders: Sequence[JobFolder]) -> FolderReport:
        return self._collector().remove(folders)

    def _collector(self) -> FolderCollector:
        store = self._reader
        if not (store_id := store.header().id):  # with no records, every folder would look old
            raise ReconcilerError(
                "nothing has been applied, so no job's folder is known", "Apply the repo first."
            )
        now = max([time.time(), *(each.at for each in store.events("", "", 0, 1))])
        long_gone = partial(store.removed_before, now - REMEMBERED_FOR)
        return FolderCollector(store_id, self._ask_machines, lambda: store.contents().records, long_gone)

    @abstractmethod
    def _machines(self) -> list[str]:
        """Those that have job folders of their own."""

    @abstractmethod
    def _ask_machines(self, asked: Mapping[str, FolderRequest]) -> dict[str, FolderAnswer]: ...


def _config(node: NodeRecord, is_sending: bool, checks: tuple[HealthCheck, ...]) -> NodeConfig:
    reset = node.order if node.phase == "resetting" else None
    return NodeConfig(
        node.serial,
        node.labels,
        node.taints,
        node.cordoned,
        node.policy,
        reset,
        node.faults_cleared,
        is_sending and reset is not None,
        checks,
    )
