"""The planner's private index of one cluster.

`step` builds one from scratch. Forecasts keep theirs, and it remembers which jobs and nodes have news, so that
a step costs what has changed rather than the size of the cluster.
"""

from collections import defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from math import inf

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.desired import DEFAULT_GROUP, DesiredState, Project
from reconciler.model.jobs import Job, project_of
from reconciler.model.membership import Membership
from reconciler.model.names import natural_key
from reconciler.model.observed import Observed
from reconciler.model.plan import Action, Blocked
from reconciler.model.records import JobRecord, NodeRecord
from reconciler.model.reports import NodeReport, ReplicaStatus
from reconciler.planning.bookkeeping import Books
from reconciler.planning.budget import Budgets
from reconciler.planning.goals import Goal, goal_of
from reconciler.planning.node_view import site_of
from reconciler.planning.record import record
from reconciler.scheduling.board import Board, Booking
from reconciler.scheduling.fair_share import Amount
from reconciler.scheduling.packing import Packer
from reconciler.scheduling.rooms import unit_for
from reconciler.scheduling.sites import Site


class World:
    def __init__(self, desired: DesiredState, observed: Observed, now: float) -> None:
        self.desired = desired
        self.jobs = dict(desired.jobs)  # a simulation adds to these, and changes the hash
        self.content_hash = desired.content_hash
        self.target = observed.target
        self.now = now
        self.paused = observed.paused
        self.records = observed.records.copy()
        self.reports = {name: observed.nodes[name] for name in sorted(observed.nodes, key=natural_key)}
        self.events: list[e.Event] = []  # of the step in progress
        self.actions: list[Action] = []
        self.blocked: dict[str, Blocked] = {}
        self.replicas = {  # by node, then by attempt and rank
            name: {(each.serial, each.rank): each for each in report.replicas}
            for name, report in self.reports.items()
        }
        self.attempts_on: defaultdict[str, dict[str, None]] = defaultdict(dict)  # by node
        self.claims: set[str] = set()
        self.draining: set[str] = set()
        self.jobs_with_news = self.jobs.keys() | self.records.jobs.keys()
        self.nodes_with_news = set(self.reports)
        self.wake_at = inf  # for nodes and the scheduler; jobs have alarms
        self._alarms: list[tuple[float, str]] = []
        self._displaced: set[str] = set()
        self._shown: dict[str, tuple[NodeReport, NodeRecord | None]] = {}  # what each site was made from
        self._membership = Membership(desired.pools.values())
        self._operator_cordons = set(self.records.counters.operator_cordons)
        self.absent = [  # those that may be lost, or may be back
            name
            for name, report in self.reports.items()
            if report.silent_since is not None or ((node := self.records.nodes.get(name)) and node.lost)
        ]
        self.goals = {name: self._goal(name) for name in self.reports}
        self.budgets = Budgets(desired)
        self.board = self._empty_board()
        self.books = Books(self.board, self.jobs, self.records, self.reports, self.replicas)
        for name in self.reports:
            self.budgets.count(name, self.reports[name], self.records.nodes.get(name), self.goals[name])
        for job_id, job_record in self.records.jobs.items():
            self._index(job_id, None, job_record)
        for name in self.reports:
            self.board.sites.update(self.board.sites.by_name[name], self._site(name))
        for job_id in self.records.jobs:
            self.books.sync(job_id)
        self.board.accounts.restore_starts(self.records.last_starts, self.records.last_starts)

    def _goal(self, name: str) -> Goal:
        goal = goal_of(self.desired, self._membership, name, self.reports[name], self.records.nodes.get(name))
        return replace(goal, operator_cordon=True) if name in self._operator_cordons else goal

    def _site(self, name: str) -> Site:
        report, record = self._shown[name] = self.reports[name], self.records.nodes.get(name)
        emptying = record is not None and record.cordoned and self._is_emptying(name)
        return site_of(report, record, self.goals[name], emptying=emptying)

    def _is_emptying(self, name: str) -> bool:
        attempts = (self.records.jobs[job_id].attempt for job_id in self.attempts_on.get(name, ()))
        return all(each and each.stop and not self.books.silent_nodes(each) for each in attempts)

    def _empty_board(self) -> Board:
        desired, records = self.desired, self.records
        # A deleted project's jobs use GPUs until they have stopped.
        running = {project_of(job_id) for job_id, each in records.jobs.items() if each.attempt}
        projects = {name: Project(name) for name in running} | desired.projects
        groups = {DEFAULT_GROUP}.union(
            (pool.quota_group for pool in desired.pools.values()),
            (node.group for node in records.nodes.values()),
            *(project.quota for project in projects.values()),
        )
        unit = unit_for({gpu.memory for report in self.reports.values() for gpu in report.hardware.gpus})
        return Board(desired.cluster, projects, groups, self.reports, unit, Packer(records.counters.mix))

    def observed(self) -> Observed:
        nodes = {
            name: replace(report, replicas=tuple(self.replicas[name].values()))
            for name, report in self.reports.items()
        }
        return Observed(self.target, self.now, nodes, self.records.copy(), self.paused)

    def gpus(self, amount: Amount) -> float:
        """A scheduler's amount as GPUs, for people to read. Whole numbers stay whole."""
        if not amount % self.board.unit:
            return int(amount // self.board.unit)
        gpus = round(float(amount / self.board.unit), 6)
        return int(gpus) if gpus.is_integer() else gpus

    def emit(self, event: e.Event, action: Action | None = None) -> None:
        records = self.records
        epoch = records.counters.epoch
        self.events.append(event)
        if action is not None:
            self.actions.append(action)
        if isinstance(event, e.JobEvent):
            self._change_job(event)
        else:
            record(records, event, self.now)
            if isinstance(event, e.NodeEvent):
                self.nodes_with_news.add(event.node)
            elif isinstance(event, e.MixCounted) and event.mix != self.board.ledger.packer.mix:
                self.board.ledger.repack(Packer(event.mix))
        if records.counters.epoch != epoch:
            displaced, self._displaced = self._displaced, set()
            for job_id in displaced:
                self.books.sync(job_id)

    def submit(self, job_id: str, job: Job) -> None:
        """As `emit`, but quicker for a job that is new: it has nothing to take back."""
        event = e.Submitted(job_id, job.run_hash, job.terms)
        if job_id in self.records.jobs:
            self.emit(event)
        else:
            self.events.append(event)
            record(self.records, event, self.now)
            self.books.enqueue(job_id, job, self.records.jobs[job_id])

    def _change_job(self, event: e.JobEvent) -> None:
        job_id, jobs = event.job, self.records.jobs
        old = jobs.get(job_id)
        record(self.records, event, self.now)
        self._index(job_id, old, jobs.get(job_id))
        self.books.sync(job_id)
        if not isinstance(event, e.Started) or event.terms.timeout is not None:  # else nothing follows yet
            self.jobs_with_news.add(job_id)
        if old and old.attempt and isinstance(event, e.Ended):  # its nodes' cue to forget it
            for rank, placement in enumerate(old.attempt.placements):
                self.replicas.get(placement.node, {}).pop((old.attempt.serial, rank), None)

    def _index(self, job_id: str, old: JobRecord | None, new: JobRecord | None) -> None:
        before, after = old and old.attempt, new and new.attempt
        if before is not after:
            for placement in before.placements if before else ():
                self.attempts_on[placement.node].pop(job_id, None)
                self.nodes_with_news.add(placement.node)
            for placement in after.placements if after else ():
                self.attempts_on[placement.node][job_id] = None
                self.nodes_with_news.add(placement.node)
        promised, promise = old and old.claim, new and new.claim
        if promised is not promise:
            for claim in (promised, promise):
                if claim and claim.displacing:
                    self.nodes_with_news.update(each.node for each in claim.placements)
            (self.claims.add if promise else self.claims.discard)(job_id)
        if new and new.displaced_in == self.records.counters.epoch:
            self._displaced.add(job_id)

    def running_on(self, name: str) -> list[Booking]:
        """The jobs on a node that haven't been told to stop."""
        return [
            self.board.bookings[job_id]
            for job_id in sorted(self.attempts_on.get(name, ()))
            if (attempt := self.records.jobs[job_id].attempt)
            and not attempt.stop
            and job_id in self.board.bookings
        ]

    def refresh_node(self, name: str) -> None:
        """Shows the scheduler and the budgets what has become of a node."""
        board, node_record = self.board, self.records.nodes.get(name)
        is_draining = node_record is not None and node_record.phase == "draining"
        (self.draining.add if is_draining else self.draining.discard)(name)
        # Only under a cordon does a site depend on the jobs there.
        if self._shown[name] == (self.reports[name], node_record) and not (
            node_record and node_record.cordoned
        ):
            return
        self.budgets.count(name, self.reports[name], node_record, self.goals[name])
        node, site = board.sites.by_name[name], self._site(name)
        if site == board.sites.site(node):
            return
        staying: list[Booking] = []
        stopping: list[Booking] = []
        if board.sites.reshapes(node, site):
            staying, stopping = list(board.on_node[node]), list(board.stopping_on.get(node, ()))
        for booking in staying:
            board.release(booking)
        for booking in stopping:
            board.drop_stopping(booking)
        board.sites.update(node, site)
        for booking in staying + stopping:
            self.books.sync(booking.id)

    def report(self, name: str, report: NodeReport) -> None:
        """News from a node. Its hardware and labels are as they were."""
        self.reports[name] = report
        self.nodes_with_news.add(name)

    def replica(self, node: str, serial: int, rank: int) -> ReplicaStatus | None:
        return self.replicas[node].get((serial, rank))

    def report_replica(self, job_id: str, node: str, status: ReplicaStatus) -> None:
        self.replicas[node][status.serial, status.rank] = status
        self.jobs_with_news.add(job_id)

    def change_jobs(self, added: Iterable[Job], removed: Iterable[str], content_hash: str) -> None:
        """As if a commit had added and removed these jobs."""
        for job in added:
            self.jobs[job.id] = job
            self.jobs_with_news.add(job.id)
        for job_id in removed:
            del self.jobs[job_id]
            self.jobs_with_news.add(job_id)
        self.content_hash = content_hash

    def set_alarm(self, job_id: str, at: float) -> None:
        heappush(self._alarms, (at, job_id))

    def next_wake(self) -> float:
        return min(self.wake_at, self._alarms[0][0] if self._alarms else inf)

    def advance_to(self, now: float) -> None:
        self.now = now
        while self._alarms and self._alarms[0][0] <= now:
            self.jobs_with_news.add(heappop(self._alarms)[1])
