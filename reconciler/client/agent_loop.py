"""When an agent syncs: always one request waiting for the server's news, and another as soon as it has its own.

Requests go out on threads of their own. Everything that touches the node happens on the caller's.
"""

import logging
import random
import threading
import time
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from reconciler.agent.exit_pipe import Doorbell, ring
from reconciler.agent.session import Session
from reconciler.client.agent_link import Answer, Link
from reconciler.client.connection import Unavailable
from reconciler.model.errors import ReconcilerError
from reconciler.wire.sync import HEARTBEAT, SyncRequest

_TICK = 0.5  # for what rings no bell, such as a killed supervisor
_SHORTEST_GAP = 0.05
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0  # a restarted server waits only so long for its agents
_OVERDUE = 2 * HEARTBEAT  # its connection may be dead, and must not make the node silent
_MOST_IN_FLIGHT = 48  # what a heartbeat's worth of news at the shortest gap needs

_log = logging.getLogger("reconciler")


class AgentLoop:
    def __init__(self, session: Session, link: Link, doorbell: Path, finds_address: bool) -> None:
        self._session = session
        self._link = link
        self._finds_address = finds_address
        self._doorbell = Doorbell(doorbell)
        self._wake = partial(ring, doorbell)
        self._outcomes: SimpleQueue[tuple[int, Answer | Exception]] = SimpleQueue()
        self._in_flight: list[int] = []
        self._newest = 0
        self._sent_at = self._not_before = self._pause = 0.0
        self._was_accepted = self._stopping = False
        self._said: dict[str, str] = {}

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True
        self._wake()

    def run(self) -> None:
        """Until stopped. A refusal ends it only at the start, while someone is there to read it."""
        while not self._stopping:
            try:
                while not self._outcomes.empty():
                    self._take(*self._outcomes.get())
                if time.monotonic() >= self._not_before and self._is_due():
                    self._send(self._session.request())
            except OSError as error:
                self._say("node", f"can't read {error.filename or 'its state'}: {error.strerror or error}")
                self._back_off()
            left = self._not_before - time.monotonic()
            self._doorbell.sleep(min(left, _TICK) if left > 0 else _TICK if self._is_waiting() else 0)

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

    def _take(self, sequence: int, outcome: Answer | Exception) -> None:
        self._in_flight.remove(sequence)
        if isinstance(outcome, Answer):
            self._was_accepted, self._pause = True, 0.0
            self._say("server", f"connected to {self._link.url}", logging.INFO)
            if self._finds_address:
                self._session.address = outcome.own_address
            self._session.receive(outcome.reply)
            if problem := self._session.problem:
                self._say("node", f"{problem.message}. {problem.hint}")
            elif self._said.pop("node", None):
                _log.info("the node follows its assignment again")
        elif not isinstance(outcome, ReconcilerError) or not (
            self._was_accepted or isinstance(outcome, Unavailable)
        ):
            raise outcome
        elif sequence == self._newest:
            self._say("server", f"{outcome.message}. {outcome.hint} Jobs carry on; trying again.")
            self._back_off()

    def _back_off(self) -> None:
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        self._not_before = time.monotonic() + self._pause * random.uniform(0.5, 1)  # not all agents at once

    def _say(self, topic: str, text: str, level: int = logging.WARNING) -> None:
        """Only what has changed."""
        if self._said.get(topic) != text:
            self._said[topic] = text
            _log.log(level, text)
