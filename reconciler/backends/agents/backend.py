"""The back end that `serve` uses for remote agents. Any thread may call anything.

The control loop calls the back-end protocol, which writes to SQLite. Agents call `sync`, which only touches memory,
so a slow disk never delays a heartbeat. What a sync learns that must survive a restart is saved by the next write.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from reconciler.backends.agents.report_validation import printable_line, sanitized_folders
from reconciler.backends.agents.stream_calls import StreamCall
from reconciler.backends.agents.sync_handler import SyncHandler
from reconciler.backends.attempt_logs import check_still_kept, find_attempt
from reconciler.backends.clock import WriterClock
from reconciler.backends.fleet import Fleet, FleetBackend
from reconciler.backends.local.folder import StateFolder
from reconciler.backends.local.lease import hold_lease
from reconciler.model.desired import AppliedRevision, LastSeenRevision
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Event, NodeForgotten
from reconciler.model.jobs import Job
from reconciler.model.observed import Observed, Target
from reconciler.model.samples import NodeSample
from reconciler.model.wanted_jobs import wanted_job
from reconciler.wire import sync
from reconciler.wire.folders import FolderAnswer, FolderRequest
from reconciler.wire.logs import LogChunk
from reconciler.wire.streams import Stream, StreamCut, StreamRequest
from reconciler.wire.sync import LogAnswer, LogRequest, SyncReply, SyncRequest

LOG_TIMEOUT = 10.0
STREAM_TIMEOUT = 20.0
_TICK_SECONDS = 0.5  # a node's silence and a new secret wake nobody, so they are polled
_NO_ANSWER = "its agent doesn't answer"
_SERVER_DISK = "the server's own disk is nearly full"


class AgentsBackend(FleetBackend):
    """The `Backend` for remote agents: the SQLite store, plus their latest reports. Assigns only under the lease.

    With `cluster` empty, the stored state names the cluster, or else the first `accept` does.
    """

    def __init__(self, state_dir: Path, cluster: str, clock: WriterClock | None = None) -> None:
        self._folder = StateFolder(state_dir.resolve())
        super().__init__(self._folder.database, cluster, "agents")
        self._write_lock = threading.RLock()  # one write at a time; taken before `_lock`, and never by `sync`
        self._lock = threading.Condition()
        self._clock = clock or WriterClock()
        self._handler = SyncHandler(self._clock)
        self._watchers: dict[str, set[Callable[[], None]]] = {}
        self._interrupted = False
        self._loop_thread = 0  # the last to take the lease, or to wait
        self._seen_timed_state: object = None  # see `_timed_state`
        self._disk_is_full = False  # then what room is left is kept for stopping jobs

    @property
    def target(self) -> Target:
        return self._target(self._handler.fleet)

    @contextmanager
    def lease(self) -> Iterator[None]:
        with hold_lease(self._folder):
            fleet = Fleet(self._store, self._secrets.access.secret, self._lock, self._clock)
            self._secrets.notice_change()  # those set so far are no news
            self._loop_thread = threading.get_ident()
            with self._lock:
                self._handler.add_known_machines(fleet.machines)
                self._handler.fleet = fleet
            self._wake(list(self._watchers))
            try:
                yield
            finally:
                with self._write_lock:
                    with self._lock:
                        self._handler.fleet = None
                    self._store.database.close()

    def accepted(self) -> AppliedRevision | None:
        fleet = self._handler.fleet
        return fleet.accepted if fleet else self._reader.accepted()

    def accept(self, accepted: AppliedRevision, replacing: str) -> None:
        with self._writing() as fleet:
            self._wake(fleet.accept(accepted, replacing, fleet.machines))

    def save_last_seen(self, attempted: LastSeenRevision) -> None:
        with self._writing() as fleet:
            fleet.note(attempted=attempted)

    def observe(self, *, needs_removed_jobs: bool = True) -> Observed:
        target, handler, prerequisites = self.target, self._handler, self._secrets.prerequisites()
        self._check_disk()
        with self._lock:
            if fleet := handler.fleet:
                now = handler.liveness.tick()
                if threading.get_ident() == self._loop_thread:  # a reader must not take the loop's news
                    handler.has_news, self._seen_timed_state = False, self._timed_state(fleet)
                paused = handler.pause(fleet.records, fleet.header.recovering)
                reports, records = handler.liveness.reports(), fleet.records.copy()
                if self._disk_is_full:
                    reports = {name: replace(each, low_disk=_SERVER_DISK) for name, each in reports.items()}
                return Observed(target, now, reports, records, paused, prerequisites)
        _, records, machines = self._reader.contents(with_removed_jobs=needs_removed_jobs)
        with self._lock:
            handler.add_known_machines(machines)
            now = handler.liveness.tick()
            return Observed(target, now, handler.liveness.reports(), records, prerequisites=prerequisites)

    def now(self) -> float:
        return self._clock.now()

    def samples(self) -> dict[str, NodeSample]:
        with self._lock:
            self._handler.liveness.tick()
            return self._handler.liveness.samples()

    def commit(self, events: Sequence[Event], now: float, based_on: int) -> None:
        with self._writing() as fleet:
            self._save(fleet)  # first: a recorded node that nobody knew after a restart would count as gone
            touched = fleet.commit(events, now, based_on)
            with self._lock:
                for event in events:
                    if isinstance(event, NodeForgotten):
                        self._handler.forget(event.node)
        self._wake(touched)

    def wait(self, timeout: float) -> None:
        until, self._loop_thread = time.monotonic() + timeout, threading.get_ident()
        with self._writing() as fleet:
            self._save(fleet)
        while True:
            secrets_changed = self._secrets.notice_change()  # it reads the disk, so not under `_lock`
            self._check_disk()
            with self._writing():
                if (moved := fleet.follow_clock()) is not None:
                    self._wake(moved)
                    self.interrupt()
            with self._lock:
                left = until - time.monotonic()
                if not self._has_news(fleet) and not secrets_changed and left > 0:
                    self._lock.wait(min(left, _TICK_SECONDS))
                    if not self._has_news(fleet):
                        continue
                self._interrupted = self._handler.has_news = False
                self._seen_timed_state = self._timed_state(fleet)
                return

    def _check_disk(self) -> None:
        self._disk_is_full = self._store.reserve.is_needed()

    def _has_news(self, fleet: Fleet) -> bool:
        self._handler.liveness.tick()
        if self._interrupted or self._handler.has_news:
            return True
        return self._seen_timed_state is not None and self._timed_state(fleet) != self._seen_timed_state

    def interrupt(self) -> None:
        with self._lock:
            self._interrupted = True
            self._lock.notify_all()

    def read_log(self, job: str, attempt: int, rank: int, offset: int) -> LogChunk:
        """Blocks until the node's agent answers, for at most `LOG_TIMEOUT` seconds."""
        past, handler = find_attempt(self._reader, job, attempt, rank), self._handler
        node, offset = past.placements[rank].node, min(max(offset, 0), 1 << 62)
        silence = ReconcilerError(
            f"the output of {job} is on {node}, whose agent doesn't answer",
            f"Try again once `reconciler nodes` shows {node} as ready.",
        )
        asked = LogRequest(os.urandom(8).hex(), past.job_serial, past.serial, rank, offset)
        with self._lock:
            handler.liveness.tick()
            if handler.fleet and node not in handler.liveness.agents:
                raise ReconcilerError(f"the output of {job} was on {node}, which has been forgotten")
            if handler.liveness.is_silent(handler.liveness.agent(node)):
                raise silence
            pending: futures.Future[LogAnswer] = handler.ask(node, asked)
        try:
            self._wake()
            answer = pending.result(LOG_TIMEOUT)
        except TimeoutError:
            raise silence from None
        finally:
            with self._lock:
                handler.withdraw(node, asked)
        if answer.error:
            raise ReconcilerError(f"{node} can't read the output of {job}: {printable_line(answer.error)}")
        if answer.missing:
            check_still_kept(self._reader, past)
        return LogChunk(answer.data, max(answer.next_offset, offset + bool(answer.data)))

    def open_stream(self, request: StreamRequest) -> Stream:
        """Blocks until the node's agent has connected, for at most `STREAM_TIMEOUT` seconds."""
        node, liveness = request.node, self._handler.liveness
        silence = StreamCut(
            f"{request.job} is on {node}, whose agent doesn't answer",
            f"Try again once `reconciler nodes` shows {node} as ready.",
        )
        with self._lock:
            liveness.tick()
            if (agent := liveness.agents.get(node)) is None:
                raise ReconcilerError(f"{request.job} was on {node}, which has been forgotten")
            if liveness.is_absent(agent) or not agent.follows:
                raise silence
            if not agent.takes_streams:
                hint = "Upgrade reconciler on that node, and restart its agent. Its jobs keep running."
                raise ReconcilerError(f"the agent of {node} is too old to reach into a job", hint)
            call = self._handler.streams.add(request)
        self._wake([node])
        futures.wait([call.answer], STREAM_TIMEOUT)
        with self._lock:
            is_unanswered = call.answer.cancel()
        if is_unanswered:
            self.end_stream_call(call)
            raise silence
        return call.answer.result()

    def take_stream_call(self, node: str, call_id: str) -> StreamCall | None:
        """For the node's agent, which has connected. The caller must set its answer, and end it."""
        with self._lock:
            return self._handler.streams.take(node, call_id)

    def end_stream_call(self, call: StreamCall) -> None:
        with self._lock:
            self._handler.streams.remove(call)
        self._wake([call.request.node])

    def has_attempt_on(self, node: str, job: str, job_serial: int) -> bool:
        with self._lock:
            fleet = self._handler.fleet
            if fleet is None or job not in fleet.ranks.get(node, {}):
                return False
            return fleet.records.jobs[job].serial == job_serial

    def jobs_on(self, node: str) -> list[Job]:
        """The wanted jobs that have a replica there."""
        with self._lock:
            if (fleet := self._handler.fleet) is None or fleet.accepted is None:
                return []
            desired, names = fleet.accepted.desired, fleet.ranks.get(node, {})
            return [job for name in names if (job := wanted_job(desired, fleet.records, name))]

    def _machines(self) -> list[str]:
        with self._lock:
            return [name for name, agent in self._handler.liveness.agents.items() if agent.report]

    def _ask_machines(self, asked: Mapping[str, FolderRequest]) -> dict[str, FolderAnswer]:
        """Waits for each agent for as long as it is in touch."""
        handler, answers = self._handler, {}
        with self._lock:
            waiting = {
                node: handler.ask(node, each) for node, each in asked.items() if not self._cant_answer(node)
            }
        self._wake()
        while waiting and futures.wait(waiting.values(), _TICK_SECONDS).not_done:
            with self._lock:
                if all(pending.done() or self._cant_answer(node) for node, pending in waiting.items()):
                    break
        with self._lock:
            for node, request in asked.items():
                if node in waiting:
                    handler.withdraw(node, request)
                if node in waiting and waiting[node].done():
                    answers[node] = sanitized_folders(node, waiting[node].result())
                else:
                    answers[node] = FolderAnswer(request.id, problem=self._cant_answer(node) or _NO_ANSWER)
        return answers

    def _cant_answer(self, node: str) -> str:
        liveness = self._handler.liveness
        liveness.tick()
        agent = liveness.agents.get(node)
        if agent is None or liveness.is_absent(agent) or self._handler.fleet is None:
            return _NO_ANSWER
        return "" if agent.tends_folders else "its agent is too old for `gc`; upgrade it"

    def forget(self) -> None:
        with self._writing():
            raise ReconcilerError(
                f"the state in {self._folder.path} is a server's, and its jobs run on other machines",
                "Remove the jobs and the pools from the repo, and delete the folder once they are gone.",
            )

    def sync(self, node: str, request: SyncRequest) -> SyncReply:
        """Touches no disk. `node` is whom the caller has authenticated."""
        sync.check_supported(request.version, node)
        with self._lock:
            had_news = self._handler.has_news
            reply = self._handler.sync(node, request)
            if self._handler.has_news != had_news:
                self._lock.notify_all()
        self._wake()
        return _in_version_of(request, reply)

    def fresh_reply(self, node: str, request: SyncRequest) -> SyncReply:
        """To a request that `sync` has taken, and that was held until now."""
        with self._lock:
            return _in_version_of(request, self._handler.reply(node, request))

    def has_news_for(self, node: str, reply: SyncReply) -> bool:
        """Whether the agent must hear from us now. Until then its long poll can be held."""
        with self._lock:
            return reply.is_news or self._handler.tag(node) != reply.tag

    def watch(self, node: str, callback: Callable[[], None]) -> Callable[[], None]:
        """Calls back, from any thread, when the node's reply may have changed. Returns a function that unsubscribes."""

        def unwatch() -> None:
            with self._lock:
                self._watchers[node].discard(callback)

        with self._lock:
            self._watchers.setdefault(node, set()).add(callback)
        return unwatch

    def _wake(self, nodes: Iterable[str] = ()) -> None:
        with self._lock:
            due, self._handler.to_wake = self._handler.to_wake.union(nodes), set()
            callbacks = [each for node in due for each in self._watchers.get(node, ())]
        for callback in callbacks:
            callback()

    def _timed_state(self, fleet: Fleet) -> object:
        """What can change with no message at all: how many nodes are silent, the disk, and the pause."""
        silent = len(self._handler.liveness.silent_nodes())
        return silent, self._disk_is_full, self._handler.pause(fleet.records, fleet.header.recovering)

    def _save(self, fleet: Fleet) -> None:
        """Stores the hardware and labels that agents have reported, and the end of a recovery."""
        handler = self._handler
        with self._lock:
            unsaved = dict(handler.unsaved)
            recovered = fleet.header.recovering and not handler.recovery(fleet.records)
        changed = {name: each for name, each in unsaved.items() if fleet.machines.get(name) != each}
        if changed or recovered:
            fleet.note(changed, recovered=recovered)
        with self._lock:
            handler.unsaved = {
                name: each for name, each in handler.unsaved.items() if unsaved.get(name) is not each
            }

    @contextmanager
    def _writing(self) -> Iterator[Fleet]:
        with self._write_lock:
            if (fleet := self._handler.fleet) is None:
                raise ReconcilerError(f"the state in {self._folder.path} can be changed only under its lease")
            is_first = not fleet.header.id
            try:
                yield fleet
            finally:
                if is_first and fleet.header.id:  # until a store has an id, there are no assignments
                    self._wake(list(self._watchers))


def _in_version_of(request: SyncRequest, reply: SyncReply) -> SyncReply:
    return reply if request.version == sync.VERSION else sync.downgraded(reply, request.version)
