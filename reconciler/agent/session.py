"""A remote agent's half of the sync (`wire.sync`): send `request()`, and `receive` what comes back.

It has no transport, which is in `client.agent_loop`. It converts times between the node's clock and the server's,
and turns trouble on the node, such as a full disk, into a report that says why the node isn't ready.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from reconciler.agent.agent import Agent, runs_in
from reconciler.agent.job_folders import FolderWork
from reconciler.agent.launcher import Launcher
from reconciler.agent.replicas import log_folder
from reconciler.agent.supervisor import logs
from reconciler.model.errors import ReconcilerError
from reconciler.model.samples import NodeSample
from reconciler.wire import sync
from reconciler.wire.assignment import Assignment
from reconciler.wire.folders import FolderAnswer
from reconciler.wire.release import installed_version
from reconciler.wire.sync import LogAnswer, LogRequest, SyncReply, SyncRequest
from reconciler.wire.versions import check_version

_RELEASE = installed_version()  # read once: an upgrade on disk doesn't change the code that is running
_JITTER = 1.0  # seconds; a smaller change in the gap between the two clocks moves no deadline
_FRESH = 2 * sync.HEARTBEAT  # seconds for which a reply's starts hold; the server may give up a silent node


class SyncSession:
    """One agent process's syncs. Thread-safe. `address` is where a gang's other replicas reach this node."""

    def __init__(
        self,
        agent: Agent,
        launcher: Launcher,
        folder: Path,
        address: str = "127.0.0.1",
        clock: Callable[[], float] = time.time,
        latest_sample: Callable[[], NodeSample | None] = lambda: None,
    ) -> None:
        self.address = address
        self.problem: ReconcilerError | None = None  # why the last assignment couldn't be followed
        self._agent = agent
        self._launcher = launcher
        self._folder = folder
        self._clock = clock
        self._lock = threading.Lock()
        self._id = os.urandom(12).hex()
        self._sequence = 0
        self._reply: SyncReply | None = None
        self._replied_at = 0.0
        self._fill_progress: object = None
        self._followed = ("", 0)  # a store, and its generation
        self._ahead = 0.0  # of the server's clock
        self._running: dict[Path, bool] = {}  # each replica and hook, at the last request
        self._must_sync = True
        self._folder_work = FolderWork(agent.tend_folders)
        self._folder_answers: tuple[FolderAnswer, ...] = ()  # in the last request
        self._low_disk = ""  # likewise
        self._latest_sample = latest_sample
        self._sample: NodeSample | None = None
        self._sample_sequence = 0  # of the first request that had it

    def request(self) -> SyncRequest:
        """A request with a fresh report. It also advances a reset, which must go on while the server is down."""
        with self._lock:
            self._running, reply = self._running_now(), self._reply
            if reply and reply.assignment and self._agent.is_busy and not self.problem:
                self._act(_without_starts(reply.assignment))
            report = self._agent.report()
            replicas = tuple(
                replace(each, ended_at=each.ended_at and each.ended_at - self._ahead)
                for each in report.replicas
            )
            self._low_disk, self._folder_answers = self._agent.why_nearly_full(), self._folder_work.answers()
            report = replace(
                report,
                replicas=replicas,
                address=self.address,
                agent_version=_RELEASE,
                keeps_time=True,
                low_disk=self._low_disk,
            )
            if self.problem:
                report = replace(report, ready=False, problem=self.problem.message)
            self._sequence += 1
            self._must_sync = False
            ticket, seen, asked = (reply.ticket, reply.tag, reply.logs) if reply else ("", "", ())
            answers = tuple(map(self._answer, asked[: sync.LOGS_AT_ONCE]))
            return SyncRequest(
                sync.VERSION,
                self._id,
                self._sequence,
                report,
                ticket,
                seen,
                *self._followed,
                answers,
                self._folder_answers,
                takes_streams=True,
                sample=self._unsent_sample(),
            )

    def receive(self, reply: SyncReply) -> None:
        """Acts on it unless it is late. A failure on the node isn't raised, but reported and kept in `problem`."""
        check_version(reply.version, sync.VERSION, "the server's reply")
        with self._lock:
            if reply.session != self._id or (self._reply and _age(reply) < _age(self._reply)):
                return
            self._follow_clock(reply)
            self._reply, self._replied_at = reply, self._clock()
            self._must_sync |= reply.is_news
            self._folder_work.follow(reply.folders)
            if assignment := reply.assignment:
                self._act(_without_starts(assignment) if self._has_old_copies(assignment) else assignment)

    def follow_fills(self) -> None:
        """Starts the replicas whose working folders have been filled, without waiting for another reply."""
        with self._lock:
            before, self._fill_progress = self._fill_progress, self._agent.replicas.fill_progress()
            assignment = self._reply.assignment if self._reply else None
            if self._fill_progress in (before, []) or assignment is None or self.problem:
                return
            is_fresh = 0 <= self._clock() - self._replied_at <= _FRESH
            may_start = is_fresh and not self._has_old_copies(assignment)
            self._act(assignment if may_start else _without_starts(assignment))
            self._must_sync = True

    def has_news(self) -> bool:
        """Whether a request should go before the next heartbeat. It reads a few files, and no GPU."""
        with self._lock:
            return (
                self._must_sync
                or self._running_now() != self._running
                or self._folder_work.answers() != self._folder_answers
                or self._agent.why_nearly_full() != self._low_disk
            )

    def _unsent_sample(self) -> NodeSample | None:
        if self._reply is None or (sample := self._latest_sample()) is None:
            return None
        if sample is not self._sample:
            self._sample, self._sample_sequence = sample, self._sequence
        is_answered = self._reply.sequence >= self._sample_sequence
        return None if is_answered else replace(sample, at=round(sample.at - self._ahead, 3))

    def _follow_clock(self, reply: SyncReply) -> None:
        ahead = self._clock() - reply.now  # delay only adds to it, so no deadline comes early
        if self._reply is None or abs(ahead - self._ahead) > _JITTER:
            self._ahead = ahead

    def _running_now(self) -> dict[Path, bool]:
        return {run.folder: run.is_running() for run in runs_in(self._folder)}

    def _has_old_copies(self, assignment: Assignment) -> bool:
        """Whether a start must wait: replicas that the server gave up on still hold GPUs that it thinks are free."""
        if not any(order.start for order in assignment.replicas):
            return False
        wanted = {(order.serial, order.rank) for order in assignment.replicas}
        return any(
            each.state == "running" and (each.serial, each.rank) not in wanted
            for each in self._agent.report().replicas
        )

    def _act(self, assignment: Assignment) -> None:
        orders = tuple(
            order if order.deadline is None else replace(order, deadline=order.deadline + self._ahead)
            for order in assignment.replicas
        )
        try:
            try:
                self._agent.act(replace(assignment, replicas=orders))
            finally:
                self._launcher.settle()
        except ReconcilerError as error:
            self.problem = error
        except OSError as error:
            self.problem = ReconcilerError(
                f"its agent can't write {error.filename or self._folder}: {error.strerror or error}",
                "Check the free space and the permissions there. Running jobs carry on.",
            )
            with suppress(ReconcilerError):
                self._agent.act_without_disk(assignment, self.problem.message)
                self._followed = (
                    self._agent.last_followed
                )  # so that the server believes the exits that it reports
        else:
            self.problem, self._followed = None, (assignment.store, assignment.generation)

    def _answer(self, asked: LogRequest) -> LogAnswer:
        folder = log_folder(self._folder, asked.job_serial, asked.serial, asked.rank)
        try:
            data, next_offset = logs.read(folder, asked.offset)
            if len(data) > sync.LOG_BYTES:
                data, next_offset = data[: sync.LOG_BYTES], asked.offset + sync.LOG_BYTES
            return LogAnswer(asked.id, data, next_offset, missing=not folder.exists())
        except (OSError, ValueError, OverflowError) as error:
            return LogAnswer(asked.id, error=str(error))


def _age(reply: SyncReply) -> tuple[int, int]:
    """Orders replies. The sequence isn't enough, since a repeated request gets several."""
    return reply.sequence, reply.assignment.generation if reply.assignment else 0


def _without_starts(assignment: Assignment) -> Assignment:
    return replace(assignment, replicas=tuple(replace(order, start=None) for order in assignment.replicas))
