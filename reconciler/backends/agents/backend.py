"""The back-end protocol for remote agents, and the `sync` that they call. Any thread may call anything."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from reconciler.backends.agents.exchange import Exchange
from reconciler.backends.agents.report_validation import line
from reconciler.backends.attempt_logs import check_still_kept, find_attempt
from reconciler.backends.fleet import Fleet
from reconciler.backends.known_secrets import KnownSecrets
from reconciler.backends.local.folder import StateFolder
from reconciler.backends.local.lease import hold_lease
from reconciler.model.desired import Accepted, Attempted
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import Event, LoggedEvent
from reconciler.model.log_summary import LogWindow
from reconciler.model.observed import Observed, Target
from reconciler.store.store import Store
from reconciler.wire import sync
from reconciler.wire.logs import LogChunk
from reconciler.wire.sync import SyncReply, SyncRequest

LOG_PATIENCE = 10.0
_TICK_SECONDS = 0.5  # neither silence nor a new secret rings a bell


class AgentsBackend:
    """With `cluster` empty, the stored state names the cluster, or else the first `accept` does.

    Agents are given assignments only while the lease is held.
    """

    def __init__(self, state_dir: Path, cluster: str, clock: Callable[[], float] = time.time) -> None:
        self._folder = StateFolder(state_dir.resolve())
        self._cluster = cluster
        self._secrets = KnownSecrets(self._folder.path)
        self._store = Store(self._folder.database, cluster, "agents")
        self._reader = Store(self._folder.database, cluster, "agents")  # a connection for each call
        self._disk = threading.RLock()  # one write at a time; taken before `_memory`, and never by `sync`
        self._memory = threading.Condition()
        self._exchange = Exchange(clock)
        self._watchers: dict[str, dict[object, Callable[[], None]]] = {}
        self._interrupted = False
        self._shown: object = None  # what time alone changes, as last observed

    @property
    def target(self) -> Target:
        fleet = self._exchange.fleet
        cluster = self._cluster or (fleet.header if fleet else self._reader.header()).cluster
        return Target(cluster, "agents", str(self._folder.path))

    @contextmanager
    def lease(self) -> Iterator[None]:
        with hold_lease(self._folder):
            fleet = Fleet(self._store, self._secrets.access.secret, self._memory)
            self._secrets.notice_change()  # those set so far are no news
            with self._memory:
                self._exchange.introduce(fleet.machines)
                self._exchange.fleet = fleet
            self._wake(list(self._watchers))
            try:
                yield
            finally:
                with self._disk:
                    with self._memory:
                        self._exchange.fleet = None
                    self._store.database.close()

    def accepted(self) -> Accepted | None:
        fleet = self._exchange.fleet
        return fleet.accepted if fleet else self._reader.accepted()

    def accept(self, accepted: Accepted, replacing: str) -> None:
        with self._writing() as fleet:
            self._wake(fleet.accept(accepted, replacing, fleet.machines))

    def attempted(self) -> Attempted | None:
        return self._reader.attempted()

    def note_attempt(self, attempted: Attempted) -> None:
        with self._writing() as fleet:
            fleet.note(attempted=attempted)

    def observe(self) -> Observed:
        target, exchange, prerequisites = self.target, self._exchange, self._secrets.prerequisites()
        with self._memory:
            if fleet := exchange.fleet:
                now = exchange.roster.tick()
                exchange.has_news, self._shown = False, self._by_time(fleet)
                paused = exchange.pause(fleet.records, fleet.header.recovering)
                reports, records = exchange.roster.reports(), fleet.records.copy()
                return Observed(target, now, reports, records, paused, prerequisites)
        _, records, machines = self._reader.contents()
        with self._memory:
            exchange.introduce(machines)
            now = exchange.roster.tick()
            return Observed(target, now, exchange.roster.reports(), records, prerequisites=prerequisites)

    def commit(self, events: Sequence[Event], now: float, based_on: int) -> None:
        with self._writing() as fleet:
            self._save(fleet)  # first: a recorded node that nobody knew after a restart would count as gone
            touched = fleet.commit(events, now, based_on)
        self._wake(touched)

    def wait(self, timeout: float) -> None:
        until = time.monotonic() + timeout
        with self._writing() as fleet:
            self._save(fleet)
        while True:
            secrets_changed = self._secrets.notice_change()  # it reads the disk, so not under `_memory`
            with self._memory:
                left = until - time.monotonic()
                if not self._has_news(fleet) and not secrets_changed and left > 0:
                    self._memory.wait(min(left, _TICK_SECONDS))
                    if not self._has_news(fleet):
                        continue
                self._interrupted, self._exchange.has_news, self._shown = False, False, self._by_time(fleet)
                return

    def _has_news(self, fleet: Fleet) -> bool:
        self._exchange.roster.tick()
        if self._interrupted or self._exchange.has_news:
            return True
        return self._shown is not None and self._by_time(fleet) != self._shown

    def interrupt(self) -> None:
        with self._memory:
            self._interrupted = True
            self._memory.notify_all()

    def events(
        self, job: str = "", node: str = "", after: int = 0, limit: int | None = None
    ) -> list[LoggedEvent]:
        return self._reader.events(job, node, after, limit)

    def events_since(self, at: float) -> LogWindow:
        return self._reader.events_since(at)

    def read_log(self, job: str, attempt: int, rank: int, offset: int) -> LogChunk:
        """Blocks until the node's agent answers, for at most `LOG_PATIENCE` seconds."""
        past, exchange = find_attempt(self._reader, job, attempt, rank), self._exchange
        node, offset = past.placements[rank].node, min(max(offset, 0), 1 << 62)
        silence = ReconcilerError(
            f"the output of {job} is on {node}, whose agent doesn't answer",
            f"Try again once `reconciler nodes` shows {node} as ready.",
        )
        with self._memory:
            exchange.roster.tick()
            if exchange.roster.is_silent(exchange.roster.peer(node)):
                raise silence
            asked = exchange.ask(node, past, rank, offset)
        try:
            self._wake()
            with self._memory:
                self._memory.wait_for(lambda: asked in exchange.answers, LOG_PATIENCE)
        finally:
            with self._memory:
                answer = exchange.collect(node, asked)
        if answer is None:
            raise silence
        if answer.error:
            raise ReconcilerError(f"{node} can't read the output of {job}: {line(answer.error)}")
        if answer.missing:
            check_still_kept(self._reader, past)
        return LogChunk(answer.data, max(answer.next_offset, offset + bool(answer.data)))

    def forget(self) -> None:
        with self._writing():
            raise ReconcilerError(
                f"the state in {self._folder.path} is a server's, and its jobs run on other machines",
                "Remove the jobs and the pools from the repo, and delete the folder once they are gone.",
            )

    def sync(self, node: str, request: SyncRequest) -> SyncReply:
        """Touches no disk. `node` is whom the caller has authenticated.

        Call it again with the same request for a fresh reply: that changes nothing.
        """
        sync.check_supported(request.version, node)
        with self._memory:
            had_news = self._exchange.has_news
            reply = self._exchange.sync(node, request)
            if self._exchange.has_news != had_news or request.logs:
                self._memory.notify_all()
        self._wake()
        return reply if request.version == sync.VERSION else sync.downgraded(reply, request.version)

    def has_news_for(self, node: str, reply: SyncReply) -> bool:
        """False while the agent that this reply answers has nothing to learn, so that it can be held back."""
        with self._memory:
            return reply.is_news or self._exchange.tag(node) != reply.tag

    def watch(self, node: str, callback: Callable[[], None]) -> Callable[[], None]:
        """Calls back, from any thread, when there may be news for the node. Returns what ends that."""
        key = object()

        def unwatch() -> None:
            with self._memory:
                self._watchers[node].pop(key, None)

        with self._memory:
            self._watchers.setdefault(node, {})[key] = callback
        return unwatch

    def _wake(self, nodes: Iterable[str] = ()) -> None:
        with self._memory:
            due, self._exchange.to_wake = self._exchange.to_wake.union(nodes), set()
            callbacks = [each for node in due for each in self._watchers.get(node, {}).values()]
        for callback in callbacks:
            callback()

    def _by_time(self, fleet: Fleet) -> object:
        roster = self._exchange.roster
        silent = sum(map(roster.is_silent, roster.peers.values()))
        return silent, self._exchange.pause(fleet.records, fleet.header.recovering)

    def _save(self, fleet: Fleet) -> None:
        """What `sync` has learned and a restart must not lose."""
        exchange = self._exchange
        with self._memory:
            unsaved = dict(exchange.unsaved)
            recovered = fleet.header.recovering and not exchange.recovery(fleet.records)
        changed = {name: each for name, each in unsaved.items() if fleet.machines.get(name) != each}
        if changed or recovered:
            fleet.note(changed, recovered=recovered)
        with self._memory:
            exchange.unsaved = {
                name: each for name, each in exchange.unsaved.items() if unsaved.get(name) is not each
            }

    @contextmanager
    def _writing(self) -> Iterator[Fleet]:
        with self._disk:
            if (fleet := self._exchange.fleet) is None:
                raise ReconcilerError(f"the state in {self._folder.path} can be changed only under its lease")
            is_first = not fleet.header.id
            try:
                yield fleet
            finally:
                if is_first and fleet.header.id:  # until a store has an id, there are no assignments
                    self._wake(list(self._watchers))
