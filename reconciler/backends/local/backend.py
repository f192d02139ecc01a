"""The back-end protocol on one machine. Without the lease, every call reads the state folder afresh."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from reconciler.agent import disk, exit_pipe
from reconciler.agent.job_folders import JobFolders
from reconciler.agent.replicas import log_folder
from reconciler.agent.supervisor import logs
from reconciler.backends.attempt_logs import check_still_kept, find_attempt
from reconciler.backends.fleet import FleetBackend
from reconciler.backends.local import sessions, teardown
from reconciler.backends.local.folder import StateFolder
from reconciler.backends.local.host import check_host
from reconciler.backends.local.lease import hold_lease
from reconciler.backends.local.machines import known_machines
from reconciler.backends.local.nodes import LocalAgents, still_present
from reconciler.backends.local.sampling import sample_once
from reconciler.backends.local.writer import LocalWriter
from reconciler.model.desired import AppliedRevision, LastSeenRevision, SimulatedMachine
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Event, LoggedEvent
from reconciler.model.node_reports import NodeReport
from reconciler.model.observed import Observed, Target
from reconciler.model.samples import NodeSample
from reconciler.wire.folders import FolderAnswer, FolderRequest
from reconciler.wire.logs import LogChunk
from reconciler.wire.streams import Stream, StreamRequest

_MACHINE = "local"  # what `gc` calls the nodes, which share their working folders


class LocalBackend(FleetBackend):
    """Runs jobs on this machine, with its state and its nodes' files in one folder."""

    def __init__(self, state_dir: Path, cluster: str, machines: Mapping[str, SimulatedMachine] = {}) -> None:
        """`machines` are the nodes until a desired state has been accepted."""
        self._folder = StateFolder(state_dir.resolve())
        super().__init__(self._folder.database, cluster, "local")
        self._interrupted = threading.Event()
        self._given = machines
        self._leased = False
        self._writer: LocalWriter | None = None
        self._lease_holder: LocalBackend | None = None

    def for_reads(self) -> "LocalBackend":
        """For another thread. It reads the disk, but for health checks' results, which only the writer has."""
        other = LocalBackend(self._folder.path, self.target.cluster)
        other._lease_holder = self
        return other

    @property
    def target(self) -> Target:
        writer = self._writer
        return self._target(writer.fleet if writer else None)

    @contextmanager
    def lease(self) -> Iterator[None]:
        with hold_lease(self._folder):
            self._leased = True
            self._secrets.notice_change()  # those set so far are no news
            try:
                yield
            finally:
                self._leased = False
                self._close()

    def accepted(self) -> AppliedRevision | None:
        return self._writer.fleet.accepted if self._writer else self._store.accepted()

    def accept(self, accepted: AppliedRevision, replacing: str) -> None:
        with self._writing() as writer:
            writer.accept(accepted, replacing)

    def save_last_seen(self, attempted: LastSeenRevision) -> None:
        with self._writing() as writer:
            writer.fleet.note(attempted=attempted)

    def observe(self, *, needs_removed_jobs: bool = True) -> Observed:
        prerequisites = self._secrets.prerequisites()
        if self._leased:
            with self._writing() as writer:
                reports, records = writer.reports(), writer.fleet.records.copy()
                return Observed(
                    self.target, writer.fleet.clock.now(), reports, records, writer.pause(), prerequisites
                )
        # Records first: a writer may go on meanwhile, and reports that are newer than them do no harm.
        _, records, machines = self._store.contents(with_removed_jobs=needs_removed_jobs)
        machines = machines or known_machines(self._given, {}, ())
        with self._folder.explained(), closing(LocalAgents(self._folder, machines, self.uploads)) as nodes:
            check_host(self._folder)
            reports = {name: _up_to(nodes.report(name), records.counters.serial) for name in sorted(machines)}
        if self._lease_holder and (theirs := self._lease_holder._writer):
            for name in reports:
                if results := theirs.check_results(name):
                    reports[name] = replace(reports[name], checks=results)
        placed = {
            each.node for job in records.jobs.values() if job.attempt for each in job.attempt.placements
        }
        present = still_present(reports, records.nodes, placed)
        return Observed(self.target, time.time(), present, records, prerequisites=prerequisites)

    def now(self) -> float:
        writer = self._writer
        return writer.fleet.clock.now() if writer else time.time()

    def samples(self) -> dict[str, NodeSample]:
        if self._leased:
            writer = self._writer
            return writer.samples() if writer else {}
        _, records, machines = self._reader.contents(with_removed_jobs=False)
        with self._folder.explained(), closing(LocalAgents(self._folder, machines, self.uploads)) as nodes:
            check_host(self._folder)
            return sample_once(self._folder, nodes, records)

    def commit(self, events: Sequence[Event], now: float, based_on: int) -> None:
        with self._writing() as writer:
            writer.commit(events, now, based_on)

    def wait(self, timeout: float) -> None:
        with self._writing() as writer:
            writer.wait(timeout, self._interrupted)

    def interrupt(self) -> None:
        self._interrupted.set()
        exit_pipe.wake_reader(self._folder.exit_pipe)

    def read_log(self, job: str, attempt: int, rank: int, offset: int) -> LogChunk:
        past = find_attempt(self._reader, job, attempt, rank)
        folder = log_folder(self._folder.node(past.placements[rank].node), past.job_serial, past.serial, rank)
        with self._folder.explained():
            if not folder.exists():
                check_still_kept(self._reader, past)
            return LogChunk(*logs.read(folder, max(offset, 0)))

    def open_stream(self, request: StreamRequest) -> Stream:
        from reconciler.agent.streams import open_on_node

        with self._folder.explained():
            return open_on_node(request, self._folder.node(request.node), self._folder.work)

    def events(
        self, job: str = "", node: str = "", after: int = 0, limit: int | None = None, before: int = 0
    ) -> list[LoggedEvent]:
        """With the sessions that no writer has logged yet."""
        log = super().events(job, node, after, limit, before)
        with self._folder.explained():
            noted = [] if node or before else sessions.noted(self._folder, self._reader)
        log += [each for each in noted if each.serial > after and job in ("", getattr(each.event, "job", ""))]
        return log if limit is None else log[max(len(log) - limit, 0) :]

    def _machines(self) -> list[str]:
        return [_MACHINE]

    def _ask_machines(self, asked: Mapping[str, FolderRequest]) -> dict[str, FolderAnswer]:
        with self._folder.explained():
            folders = JobFolders(_MACHINE, self._folder.work, disk.entries(self._folder.nodes))
        return {name: folders.answer(each) for name, each in asked.items() if name == _MACHINE}

    def forget(self) -> None:
        self._require_lease()
        with self._folder.explained():
            self._close()
            self._upload_contents.close()
            teardown.forget(self._folder, self._store)

    @contextmanager
    def _writing(self) -> Iterator[LocalWriter]:
        self._require_lease()
        with self._folder.explained():
            self._writer = self._writer or LocalWriter(
                self._folder, self._store, self._given, self._secrets, self.uploads
            )
            yield self._writer

    def _require_lease(self) -> None:
        if not self._leased:
            raise ReconcilerError(f"the state in {self._folder.path} can be changed only under its lease")

    def _close(self) -> None:
        writer, self._writer = self._writer, None
        with closing(self._store.database):
            if writer:
                writer.close()


def _up_to(report: NodeReport, serial: int) -> NodeReport:
    """Without the replicas of attempts that began after the records were read."""
    known = tuple(replica for replica in report.replicas if replica.serial <= serial)
    return report if known == report.replicas else replace(report, replicas=known)
