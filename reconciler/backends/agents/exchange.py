"""What the server remembers of its agents between syncs, and what it tells each. The caller holds one lock."""

import os
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from reconciler.backends.agents.report_validation import flaw_in, trimmed
from reconciler.backends.agents.roster import SETTLING, Peer, Roster
from reconciler.backends.fleet import Fleet
from reconciler.backends.recovery import accounted, has_old_copies, recovery_notice
from reconciler.model.desired import Machine
from reconciler.model.hardware import Hardware
from reconciler.model.names import first_few, natural_key
from reconciler.model.records import Records
from reconciler.model.reports import NodeReport
from reconciler.model.value import digest
from reconciler.store.store import KnownMachine, PastAttempt
from reconciler.wire import sync
from reconciler.wire.assignment import Assignment, Master
from reconciler.wire.sync import LogAnswer, LogRequest, SyncReply, SyncRequest

_UNKNOWN = NodeReport(Hardware(0, 0))
_UNHEARD = "its agent has not synced since the server started"


class Exchange:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.roster = Roster(clock)
        self.fleet: Fleet | None = None  # only under the lease
        self.unsaved: dict[str, KnownMachine] = {}
        self.has_news = False  # for the planner
        self.to_wake: set[str] = set()  # nodes whose reply may have changed
        self.answers: dict[str, LogAnswer] = {}
        self._asked: dict[str, dict[str, LogRequest]] = {}  # by node, then id
        self._tags: dict[str, tuple[object, str]] = {}  # by node, the last one and what it stood for

    def introduce(self, machines: Mapping[str, KnownMachine]) -> None:
        for name, known in machines.items():
            if (peer := self.roster.peer(name)).report is None:
                machine = known.machine
                peer.report = NodeReport(machine.hardware, machine.labels, ready=False, problem=_UNHEARD)

    def sync(self, node: str, request: SyncRequest) -> SyncReply:
        now, peer = self.roster.tick(), self.roster.peer(node)
        was_absent = self.roster.is_absent(peer)
        if peer.admit(request):
            if was_absent and peer.report:
                self.roster.note_return()
            self.has_news |= was_absent
            peer.heard = self.roster.awake
            self._take(node, peer, request)
        assignment, logs, tag = self._orders(node)
        is_news = tag != request.seen or request.session != peer.session
        return SyncReply(
            sync.VERSION, request.session, request.sequence, peer.ticket, now, tag, is_news, assignment, logs
        )

    def tag(self, node: str) -> str:
        return self._orders(node)[2]

    def ask(self, node: str, attempt: PastAttempt, rank: int, offset: int) -> str:
        asked = LogRequest(os.urandom(8).hex(), attempt.job_serial, attempt.serial, rank, offset)
        self._asked.setdefault(node, {})[asked.id] = asked
        self.to_wake.add(node)
        return asked.id

    def collect(self, node: str, asked: str) -> LogAnswer | None:
        self._asked[node].pop(asked, None)
        return self.answers.pop(asked, None)

    def pause(self, records: Records, recovering: bool) -> str:
        """Why the planner should place nothing yet."""
        expected = (name for name, node in records.nodes.items() if not node.lost)
        if recovering and (notice := self.recovery(records)):
            return notice
        if awaited := sorted(self.roster.awaited(expected), key=natural_key):
            return f"the server gives {first_few(awaited)} a moment to reconnect"
        return ""

    def recovery(self, records: Records) -> str:
        """Empty once no node can be running a job that began after the backup, lost nodes aside."""
        unsafe = []
        for name, peer in self.roster.peers.items():
            node = records.nodes.get(name)
            if self.roster.is_absent(peer) and (node is None or node.lost):
                continue
            is_clear = peer.follows and peer.report and self.fleet
            if not is_clear or (self.fleet and peer.report and has_old_copies(self.fleet, name, peer.report)):
                unsafe.append(name)
        if not unsafe and self.roster.awake < SETTLING:
            unsafe = ["any node that joined since"]
        return recovery_notice(unsafe)

    def _take(self, node: str, peer: Peer, request: SyncRequest) -> None:
        old, fleet = peer.report or _UNKNOWN, self.fleet
        report = self._believed(node, peer, old, request)
        if report != old or peer.report is None:  # else the old one stays, and is quick to compare again
            peer.report, self.has_news = report, True
            if old is _UNKNOWN or (report.hardware, report.labels) != (old.hardware, old.labels):
                self.unsaved[node] = KnownMachine(Machine(report.hardware, report.labels))
            if fleet and report.replicas != old.replicas:  # a gang's other ranks wait for the port of rank 0
                self.to_wake.update(fleet.gang_mates(node))
        asked = self._asked.get(node, {})
        for answer in request.logs:
            if asked.pop(answer.id, None):
                self.answers[answer.id] = answer

    def _believed(self, node: str, peer: Peer, old: NodeReport, request: SyncRequest) -> NodeReport:
        is_vetted = request.report == old
        if not is_vetted and (flaw := flaw_in(request.report)):
            peer.follows = False
            return replace(old, ready=False, problem=f"its agent reports {flaw}")
        if (fleet := self.fleet) is None:
            return trimmed(request.report, request.report.serial)
        header, highest = fleet.header, fleet.records.counters.serial
        report = old if is_vetted and old.serial <= highest else trimmed(request.report, highest)
        peer.follows = request.store == header.id and header.floor <= request.generation <= header.generation
        if peer.follows and header.id:
            return accounted(fleet, node, report, old)
        # The serials in it may be another store's.
        report = replace(report, serial=old.serial, replicas=old.replicas, reset=old.reset)
        if header.id:
            return replace(report, ready=False, problem=report.problem or "its agent is connecting")
        return report

    def _orders(self, node: str) -> tuple[Assignment | None, tuple[LogRequest, ...], str]:
        logs, assignment = tuple(self._asked.get(node, {}).values())[: sync.LOGS_AT_ONCE], None
        if self.fleet and self.fleet.header.id:
            peer = self.roster.peers.get(node) or Peer()
            known = {(each.serial, each.rank) for each in (peer.report or _UNKNOWN).replicas}
            assignment = self.fleet.assignment(node, self._master_of, known)
        content = (assignment and replace(assignment, generation=0), logs)
        if node not in self._tags or self._tags[node][0] != content:
            self._tags[node] = content, digest(content)
        return assignment, logs, self._tags[node][1]

    def _master_of(self, node: str, serial: int) -> Master:
        report = self.roster.peer(node).report or _UNKNOWN
        ports = (each.master_port for each in report.replicas if (each.serial, each.rank) == (serial, 0))
        return Master(report.address, next(ports, 0))
