"""Handles one sync: validates and keeps the agent's report, and builds the reply.

A report's replicas and reset count only once its agent has acted on an assignment of this store. Until then they
may be another store's, or from before a restore, and the node is not ready.
"""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from reconciler.backends.agents.liveness import RECONNECT_SECONDS, AgentConnection, LivenessTracker
from reconciler.backends.agents.report_validation import sanitized, why_invalid
from reconciler.backends.agents.sample_validation import sanitized_sample
from reconciler.backends.agents.stream_calls import StreamCalls
from reconciler.backends.clock import WriterClock
from reconciler.backends.fleet import Fleet
from reconciler.backends.recovery import corrected_report, has_old_copies, recovery_notice
from reconciler.model.desired import SimulatedMachine
from reconciler.model.hardware import Hardware
from reconciler.model.names import first_few, natural_key
from reconciler.model.node_reports import NodeReport
from reconciler.model.records import Records
from reconciler.model.samples import NodeSample
from reconciler.model.value import digest
from reconciler.store.store import KnownMachine
from reconciler.wire import sync
from reconciler.wire.assignment import Assignment, Master
from reconciler.wire.folders import FolderAnswer, FolderRequest
from reconciler.wire.sync import LogAnswer, LogRequest, SyncReply, SyncRequest

Question = LogRequest | FolderRequest

_UNKNOWN = NodeReport(Hardware(0, 0), keeps_time=True, working_folders="move")
_NOT_SYNCED = "its agent has not synced since the server started"


class SyncHandler:
    """Answers agents' syncs, and keeps their reports in memory. Not thread-safe: the back end locks around it."""

    def __init__(self, clock: WriterClock) -> None:
        self.liveness = LivenessTracker(clock)
        self.fleet: Fleet | None = None  # only under the lease
        self.unsaved: dict[str, KnownMachine] = {}
        self.has_news = False  # for the planner
        self.to_wake: set[str] = set()  # nodes whose reply may have changed
        self.streams = StreamCalls()
        self._asked: dict[str, dict[Question, Future[Any]]] = {}  # by node
        self._tags: dict[str, tuple[object, str]] = {}  # by node, the last one and what it stood for

    def add_known_machines(self, machines: Mapping[str, KnownMachine]) -> None:
        for name, known in machines.items():
            if (agent := self.liveness.agent(name)).report is None:
                machine = known.machine
                agent.report = replace(
                    _UNKNOWN,
                    hardware=machine.hardware,
                    labels=machine.labels,
                    ready=False,
                    problem=_NOT_SYNCED,
                )

    def forget(self, node: str) -> None:
        """If its agent syncs again, it is a new node."""
        for by_node in (self.liveness.agents, self.unsaved, self._tags):
            by_node.pop(node, None)

    def sync(self, node: str, request: SyncRequest) -> SyncReply:
        now = self.liveness.tick()
        agent = self.liveness.agent(node)
        was_absent = self.liveness.is_absent(agent)
        if agent.admit(request):
            if was_absent and agent.report:
                self.liveness.note_return()
            self.has_news |= was_absent
            agent.heard_at, agent.tends_folders = self.liveness.uptime, request.folders is not None
            agent.takes_streams = request.takes_streams
            self._store_report(node, agent, request)
            if request.sample:
                self._store_sample(agent, request.sample, now)
        return self.reply(node, request)

    def reply(self, node: str, request: SyncRequest) -> SyncReply:
        """Records nothing of the request, so a long poll doesn't bring back a node that was forgotten meanwhile."""
        now, agent = self.liveness.tick(), self._connection_of(node)
        assignment, asked, tag = self._reply_content(node)
        logs = tuple(each for each in asked if isinstance(each, LogRequest))
        folders = tuple(each for each in asked if isinstance(each, FolderRequest))
        is_news = tag != request.seen or request.session != agent.session
        return SyncReply(
            sync.VERSION,
            request.session,
            request.sequence,
            agent.ticket,
            now,
            tag,
            is_news,
            assignment,
            logs,
            folders,
            streams=self.streams.ids(node),
        )

    def tag(self, node: str) -> str:
        return self._reply_content(node)[2]

    def ask(self, node: str, asked: Question) -> Future[Any]:
        """Its result is a `LogAnswer` or a `FolderAnswer`."""
        self.to_wake.add(node)
        return self._asked.setdefault(node, {}).setdefault(asked, Future())

    def withdraw(self, node: str, asked: Question) -> None:
        self._asked[node].pop(asked, None)

    def pause(self, records: Records, recovering: bool) -> str:
        """Why the planner should place nothing yet; empty if it may."""
        expected = (name for name, node in records.nodes.items() if not node.lost)
        if recovering and (notice := self.recovery(records)):
            return notice
        if awaited := sorted(self.liveness.awaited(expected), key=natural_key):
            return f"the server gives {first_few(awaited)} a moment to reconnect"
        return ""

    def recovery(self, records: Records) -> str:
        """After a restore, names the nodes that may still run jobs that the backup doesn't know. Lost ones aside."""
        unsafe = []
        for name, agent in self.liveness.agents.items():
            node = records.nodes.get(name)
            if self.liveness.is_absent(agent) and (node is None or node.lost):
                continue
            fleet, report = self.fleet, agent.report
            if not (agent.follows and fleet and report) or has_old_copies(fleet, name, report):
                unsafe.append(name)
        if not unsafe and self.liveness.uptime < RECONNECT_SECONDS:
            unsafe = ["any node that joined since"]
        return recovery_notice(unsafe)

    def _store_report(self, node: str, agent: AgentConnection, request: SyncRequest) -> None:
        old, fleet = agent.report or _UNKNOWN, self.fleet
        report = self._validated(node, agent, old, request)
        if report != old or agent.report is None:  # else the old one stays, and is quick to compare again
            agent.report, self.has_news = report, True
            if old is _UNKNOWN or (report.hardware, report.labels) != (old.hardware, old.labels):
                self.unsaved[node] = KnownMachine(SimulatedMachine(report.hardware, report.labels))
            if fleet and report.replicas != old.replicas:  # a gang's other ranks wait for the port of rank 0
                self.to_wake.update(fleet.gang_mates(node))
        given: tuple[LogAnswer | FolderAnswer, ...] = (*request.logs, *(request.folders or ()))
        answers, waiting = {each.id: each for each in given}, self._asked.get(node, {})
        for asked in [each for each in waiting if each.id in answers]:
            waiting.pop(asked).set_result(answers[asked.id])

    def _store_sample(self, agent: AgentConnection, given: NodeSample, now: float) -> None:
        """It is no news: use changes all the time."""
        if agent.follows and agent.report and given.at != agent.sample_given_at:
            agent.sample, agent.sample_given_at = sanitized_sample(given, agent.report, now), given.at
            agent.sampled_at = self.liveness.uptime - max(now - given.at, 0)

    def _validated(
        self, node: str, agent: AgentConnection, old: NodeReport, request: SyncRequest
    ) -> NodeReport:
        is_unchanged = request.report == old
        if not is_unchanged and (problem := why_invalid(request.report)):
            agent.follows = False
            return replace(old, ready=False, problem=f"its agent reports {problem}")
        if (fleet := self.fleet) is None:
            return sanitized(request.report, request.report.serial)
        header, highest = fleet.header, fleet.records.counters.serial
        report = old if is_unchanged and old.serial <= highest else sanitized(request.report, highest)
        agent.follows = request.store == header.id and header.floor <= request.generation <= header.generation
        if agent.follows and header.id:
            return corrected_report(fleet, node, report, old)
        # The serials in it may be another store's.
        report = replace(report, serial=old.serial, replicas=old.replicas, reset=old.reset)
        if header.id:
            return replace(report, ready=False, problem=report.problem or "its agent is connecting")
        return report

    def _reply_content(self, node: str) -> tuple[Assignment | None, tuple[Question, ...], str]:
        asked, assignment = tuple(self._asked.get(node, {})), None
        if len(asked) > sync.LOGS_AT_ONCE:
            logs = [each for each in asked if isinstance(each, LogRequest)][: sync.LOGS_AT_ONCE]
            asked = (*logs, *(each for each in asked if isinstance(each, FolderRequest)))
        if self.fleet and self.fleet.header.id:
            report = self._connection_of(node).report or _UNKNOWN
            known = {(each.serial, each.rank) for each in report.replicas if not each.starting}
            if report.has_old_agent and (unfit := self.fleet.needs_a_fill(node)):
                known |= {
                    (each.serial, rank) for each, rank in self.fleet.replicas_on(node) if each.serial in unfit
                }
            assignment = self.fleet.assignment(node, self._master_of, known)
        content = (assignment and replace(assignment, generation=0), asked, self.streams.ids(node))
        if node not in self._tags or self._tags[node][0] != content:
            self._tags[node] = content, digest(content)
        return assignment, asked, self._tags[node][1]

    def _connection_of(self, node: str) -> AgentConnection:
        """Unlike `liveness.agent`, it adds no node."""
        return self.liveness.agents.get(node) or AgentConnection()

    def _master_of(self, node: str, serial: int) -> Master:
        report = self._connection_of(node).report or _UNKNOWN
        ports = (each.master_port for each in report.replicas if (each.serial, each.rank) == (serial, 0))
        return Master(report.address, next(ports, 0))
