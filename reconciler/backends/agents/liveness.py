"""Tracks which agents are in touch and which have gone silent.

Silence is measured in the server's own uptime, so a server that was down or suspended blames no node for it. After a
start or a network outage agents return one by one, so planning pauses briefly for those that are still expected.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from reconciler.backends.clock import WriterClock
from reconciler.model.node_reports import NodeReport
from reconciler.model.samples import SAMPLE_LIFETIME, NodeSample
from reconciler.wire.sync import HEARTBEAT, SyncRequest

SILENT_AFTER = 5 * HEARTBEAT
RECONNECT_SECONDS = 15.0  # how long after a start, or one agent's return, the others are waited for
_LONGEST_SETTLING = 60.0  # then no pause for as long again, so that a flapping agent can't stall the cluster
_LONGEST_TICK = 5.0  # a longer gap is the server's own: it was suspended, or stopped
_MANY = 3

_new_ticket = partial(secrets.token_hex, 12)


@dataclass(slots=True)
class AgentConnection:
    """One agent's latest report, and the session, sequence and ticket that put its requests in order."""

    report: NodeReport | None = None
    ticket: str = field(default_factory=_new_ticket)
    session: str | None = None  # None: not heard since the server started
    sequence: int = 0
    heard_at: float = 0.0
    follows: bool = False  # it has acted on an assignment of this store, as the store is now
    tends_folders: bool = False  # its release answers `gc`
    takes_streams: bool = False
    sample: NodeSample | None = None
    sample_given_at: float | None = None  # its `at` as it was sent, which tells a repeat
    sampled_at: float = 0.0  # in the server's uptime

    def admit(self, request: SyncRequest) -> bool:
        """Whether the request is newer than all before it."""
        if request.session == self.session:
            if request.sequence <= self.sequence:
                return False
        elif request.ticket == self.ticket or self.report is None:
            self.session, self.ticket = request.session, _new_ticket()
        else:
            return False
        self.sequence = request.sequence
        return True


class LivenessTracker:
    """Every agent's connection, and the server's uptime, against which their silence is measured."""

    def __init__(self, clock: WriterClock) -> None:
        self.agents: dict[str, AgentConnection] = {}
        self.uptime = 0.0  # seconds since the server started
        self._clock = clock
        self._now, self._ticked_at = clock.now(), clock.stopwatch()
        self._settling_since = 0.0
        self._settling_until = RECONNECT_SECONDS

    def tick(self) -> float:
        before, self._ticked_at = self._ticked_at, self._clock.stopwatch()
        self.uptime += min(max(self._ticked_at - before, 0.0), _LONGEST_TICK)
        self._now = self._clock.now()
        return self._now

    def agent(self, name: str) -> AgentConnection:
        return self.agents.get(name) or self.agents.setdefault(name, AgentConnection())

    def is_absent(self, agent: AgentConnection) -> bool:
        return agent.session is None or self.is_silent(agent)

    def is_silent(self, agent: AgentConnection) -> bool:
        return self.uptime - agent.heard_at >= SILENT_AFTER

    def silent_nodes(self) -> list[str]:
        """Nodes that one fault has cut off were last heard a heartbeat apart, and count as silent together."""
        overdue = self.uptime - SILENT_AFTER + 2 * HEARTBEAT
        late = [name for name, agent in self.agents.items() if agent.heard_at <= overdue and agent.report]
        silent = [name for name in late if self.is_silent(self.agents[name])]
        return late if silent and len(late) >= _MANY else silent

    def note_return(self) -> None:
        if self.uptime >= self._settling_since + 2 * _LONGEST_SETTLING:
            self._settling_since = self.uptime
        self._settling_until = min(self.uptime + RECONNECT_SECONDS, self._settling_since + _LONGEST_SETTLING)

    def awaited(self, expected: Iterable[str]) -> list[str]:
        """The expected nodes that are absent, but likely to be back in a moment."""
        if self.uptime >= self._settling_until:
            return []
        return [name for name in expected if self.is_absent(self.agent(name))]

    def samples(self) -> dict[str, NodeSample]:
        oldest = self.uptime - SAMPLE_LIFETIME
        return {
            name: agent.sample
            for name, agent in self.agents.items()
            if agent.sample and agent.sampled_at > oldest and agent.follows and not self.is_silent(agent)
        }

    def reports(self) -> dict[str, NodeReport]:
        found = {name: agent.report for name, agent in self.agents.items() if agent.report}
        for name in self.silent_nodes():
            since = round(self._now - (self.uptime - self.agents[name].heard_at), 3)
            found[name] = replace(found[name], ready=False, silent_since=since, problem="its agent is silent")
        return found
