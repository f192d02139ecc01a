"""The agent's main loop, which decides when to sync.

One request is always waiting at the server (a long poll), and another goes out as soon as the node has changed.
Each request has a thread of its own. Everything that touches the node happens on the loop's thread.
"""

import logging
import random
import threading
import time
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from reconciler.agent.exit_pipe import ExitPipe, wake_reader
from reconciler.agent.session import SyncSession
from reconciler.client.agent_link import ServerLink, SyncResult
from reconciler.client.agent_streams import StreamAnswerer
from reconciler.client.connection import Unavailable
from reconciler.model.errors import ReconcilerError
from reconciler.wire.sync import HEARTBEAT, SyncRequest

_TICK = 0.5  # to notice what doesn't write to the exit pipe, such as a killed supervisor
_SHORTEST_GAP = 0.05
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0  # a restarted server waits only so long for its agents
_OVERDUE = 2 * HEARTBEAT  # its connection may be dead, and must not make the node silent
_MOST_IN_FLIGHT = 48  # enough for a request at every shortest gap, for a whole heartbeat

_log = logging.getLogger("reconciler")


class AgentLoop:
    """Keeps a long poll open at the server, and syncs again as soon as the node changes."""

    def __init__(
        self,
        session: SyncSession,
        link: ServerLink,
        streams: StreamAnswerer,
        exit_pipe: Path,
        finds_address: bool,
    ) -> None:
        self._session = session
        self._link = link
        self._streams = streams
        self._finds_address = finds_address
        self._exit_pipe = ExitPipe(exit_pipe)
        self._wake = partial(wake_reader, exit_pipe)
        self._outcomes: SimpleQueue[tuple[int, SyncResult | Exception]] = SimpleQueue()
        self._in_flight: list[int] = []
        self._newest = 0
        self._sent_at = self._not_before = self._pause = 0.0
        self._was_accepted = self._stopping = False
        self._logged: dict[str, str] = {}

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True
        self._wake()

    def run(self) -> None:
        """Runs until stopped. The server's refusal is fatal only at the start, when someone is watching."""
        while not self._stopping:
            try:
                while not self._outcomes.empty():
                    self._take(*self._outcomes.get())
                self._session.follow_fills()
                if time.monotonic() >= self._not_before and self._is_due():
                    self._send(self._session.request())
            except OSError as error:
                self._log_change(
                    "node", f"can't read {error.filename or 'its state'}: {error.strerror or error}"
                )
                self._back_off()
            left = self._not_before - time.monotonic()
            self._exit_pipe.sleep(min(left, _TICK) if left > 0 else _TICK if self._is_waiting() else 0)

    def _is_waiting(self) -> bool:
        return self._newest in self._in_flight or len(self._in_flight) >= _MOST_IN_FLIGHT

    def _is_due(self) -> bool:
        if len(self._in_flight) >= _MOST_IN_FLIGHT:
            return False
        if not self._is_waiting() or time.monotonic() - self._sent_at >= _OVERDUE:
            return True
        return not self._pause and self._session.has_news()

    def _send(self, request: SyncRequest) -> None:
        def exchange() -> None:
            try:
                self._outcomes.put((request.sequence, self._link.sync(request)))
            except Exception as error:
                self._outcomes.put((request.sequence, error))
            self._wake()

        self._newest, self._sent_at = request.sequence, time.monotonic()
        self._not_before = self._sent_at + _SHORTEST_GAP
        self._in_flight.append(request.sequence)
        threading.Thread(target=exchange, daemon=True).start()

    def _take(self, sequence: int, outcome: SyncResult | Exception) -> None:
        self._in_flight.remove(sequence)
        if isinstance(outcome, SyncResult):
            self._was_accepted, self._pause = True, 0.0
            self._log_change("server", f"connected to {self._link.url}", logging.INFO)
            if self._finds_address:
                self._session.address = outcome.own_address
            self._session.receive(outcome.reply)
            self._streams.follow(outcome.reply, self._newest)
            if problem := self._session.problem:
                self._log_change("node", f"{problem.message}. {problem.hint}")
            elif self._logged.pop("node", None):
                _log.info("the node follows its assignment again")
        elif not isinstance(outcome, ReconcilerError) or not (
            self._was_accepted or isinstance(outcome, Unavailable)
        ):
            raise outcome
        elif sequence == self._newest:
            self._log_change("server", f"{outcome.message}. {outcome.hint} Jobs carry on; trying again.")
            self._back_off()

    def _back_off(self) -> None:
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        self._not_before = time.monotonic() + self._pause * random.uniform(0.5, 1)  # not all agents at once

    def _log_change(self, topic: str, text: str, level: int = logging.WARNING) -> None:
        """Logs the text unless it is the last one logged on this topic."""
        if self._logged.get(topic) != text:
            self._logged[topic] = text
            _log.log(level, text)
