"""Which agents the server has heard from, and when. Silence counts only while the server itself is awake."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from reconciler.model.reports import NodeReport
from reconciler.wire.sync import HEARTBEAT, SyncRequest

SILENT_AFTER = 5 * HEARTBEAT
SETTLING = 15.0  # how long after a start, or one agent's return, the others are waited for
_LONGEST_SETTLING = 60.0  # and then as long with none, so that a flapping agent can't hold up the cluster
_LONGEST_TICK = 5.0  # a longer gap is the server's own: it was suspended, or its clock was set


def _ticket() -> str:
    return os.urandom(12).hex()


@dataclass(slots=True)
class Peer:
    report: NodeReport | None = None
    ticket: str = field(default_factory=_ticket)
    session: str | None = None  # None: not heard since the server started
    sequence: int = 0
    heard: float = 0.0
    follows: bool = False  # it has acted on an assignment of this store, as the store is now

    def admit(self, request: SyncRequest) -> bool:
        """Whether the request is newer than all before it."""
        if request.session == self.session:
            if request.sequence <= self.sequence:
                return False
        elif request.ticket == self.ticket or self.report is None:
            self.session, self.ticket = request.session, _ticket()
        else:
            return False
        self.sequence = request.sequence
        return True


class Roster:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.peers: dict[str, Peer] = {}
        self.awake = 0.0  # seconds since the server started
        self._clock = clock
        self._now = clock()
        self._settling_since = 0.0
        self._settling_until = SETTLING

    def tick(self) -> float:
        now = self._clock()
        self.awake += min(max(now - self._now, 0.0), _LONGEST_TICK)
        self._now = now
        return now

    def peer(self, name: str) -> Peer:
        return self.peers.get(name) or self.peers.setdefault(name, Peer())

    def is_absent(self, peer: Peer) -> bool:
        return peer.session is None or self.is_silent(peer)

    def is_silent(self, peer: Peer) -> bool:
        return self.awake - peer.heard >= SILENT_AFTER

    def note_return(self) -> None:
        if self.awake >= self._settling_since + 2 * _LONGEST_SETTLING:
            self._settling_since = self.awake
        self._settling_until = min(self.awake + SETTLING, self._settling_since + _LONGEST_SETTLING)

    def awaited(self, expected: Iterable[str]) -> list[str]:
        """Those that are likely to be back in a moment."""
        if self.awake >= self._settling_until:
            return []
        return [name for name in expected if self.is_absent(self.peer(name))]

    def reports(self) -> dict[str, NodeReport]:
        return {name: self._as_seen(peer, peer.report) for name, peer in self.peers.items() if peer.report}

    def _as_seen(self, peer: Peer, report: NodeReport) -> NodeReport:
        if self.is_silent(peer):
            since = round(self._now - (self.awake - peer.heard), 3)
            return replace(report, ready=False, silent_since=since, problem="its agent is silent")
        return report
