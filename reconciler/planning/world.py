"""The planner's working copy of one cluster.

A `World` joins the desired state, the records and the nodes' reports, and indexes them for the scheduler. A step
changes it only through `emit`, which applies an event to the records and then updates the indexes. So the events
are the whole result, and a world that has been kept for days equals one built afresh from the records.

`step` builds one from scratch. The loop, forecasts and simulations keep theirs. It remembers which jobs and nodes
have changed, so that a step costs what has changed rather than the size of the cluster.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from heapq import heappop, heappush
from math import inf

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.calendar import Calendar
from reconciler.model.desired import DEFAULT_GROUP, DesiredState, Project
from reconciler.model.jobs import Job, project_of
from reconciler.model.names import natural_key
from reconciler.model.node_reports import NodeReport, ReplicaStatus
from reconciler.model.observed import Observed
from reconciler.model.plan import Action, Blocked
from reconciler.model.records import JobRecord, NodeRecord
from reconciler.model.value import digest
from reconciler.model.wanted_jobs import wanted_job, wanted_jobs
from reconciler.planning.apply_event import record
from reconciler.planning.jobs.checkpoints import Checkpoints
from reconciler.planning.jobs.parents import Parents
from reconciler.planning.nodes.disruption_budget import DisruptionBudgets
from reconciler.planning.nodes.goals import Goal, GoalFinder
from reconciler.planning.nodes.node_info import drifted_labels, node_info
from reconciler.planning.nodes.windows import Windows
from reconciler.planning.state_updater import StateUpdater
from reconciler.scheduling.booking import Booking
from reconciler.scheduling.fair_share import Amount
from reconciler.scheduling.nodes import NodeInfo
from reconciler.scheduling.packing import Packer
from reconciler.scheduling.resources import unit_for
from reconciler.scheduling.scheduler import Scheduler
from reconciler.scheduling.state import SchedulerState


class World:
    """One cluster at one moment: what is wanted, what is recorded, what the nodes report, and indexes of those."""

    def __init__(self, desired: DesiredState, observed: Observed, now: float, calendar: Calendar) -> None:
        self.desired = desired
        self.calendar = calendar
        self.jobs = wanted_jobs(desired, observed.records)  # a simulation adds to these, and changes the hash
        self.content_hash = desired.content_hash
        self.target = observed.target
        self.now = now
        self.heard_at = observed.at  # when the reports were current; a prediction's `now` moves past it
        self.paused = observed.paused
        self.prerequisites = observed.prerequisites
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
        self.stranded: set[str] = set()
        self.moving: set[str] = set()  # jobs whose working folders are on their way
        self.marked_idle: set[str] = set()
        self.draining: set[str] = set()
        self.failing = {name for name, node in self.records.nodes.items() if node.failed_checks}
        self.awaiting_window: dict[str, float] = {}  # by node, when it opens
        self.windows = Windows(desired, calendar, now)
        self.parents = Parents(self.jobs, self.records)
        # Not a set: ids that are nearly in order are much quicker to sort and to go through.
        self.jobs_with_news = dict.fromkeys([*self.jobs, *self.records.jobs])
        self.wake_at = inf  # for nodes and the scheduler; jobs have alarms
        self._alarms: list[tuple[float, str]] = []
        self._displaced: set[str] = set()
        self._shown: dict[str, tuple[NodeReport, NodeRecord | None]] = {}  # what each info was made from
        self._goal_finder = GoalFinder(desired)
        self._operator_cordons = set(self.records.counters.operator_cordons)
        self.absent = [  # those that may be lost, or may be back
            name
            for name, report in self.reports.items()
            if report.silent_since is not None or ((node := self.records.nodes.get(name)) and node.lost)
        ]
        self.goals = {name: self._goal(name) for name in self.reports}
        self._nodes_at_rest = set(filter(self._is_at_rest, self.reports))  # what their jobs do is no news
        self.nodes_with_news = set(self.reports)
        self.budgets = DisruptionBudgets(desired)
        self.state = self._empty_state()
        self.state.advance_to(now)
        with_old_agents = (name for name, report in self.reports.items() if report.has_old_agent)
        self.state.nodes.old_agents = self.state.nodes.mask_of(with_old_agents)
        self.scheduler = Scheduler(self.state)
        self.checkpoints = Checkpoints(
            self.state, desired.cluster, self.records, self.reports, self.goals, self.prerequisites
        )
        self.updater = StateUpdater(
            self.state,
            self.jobs,
            self.records,
            self.reports,
            self.replicas,
            self.checkpoints,
            self.prerequisites,
        )
        self.weighed_in = self.records.counters.epoch  # the last epoch in which the weights were looked at
        self.has_recorded_shares = False
        # Whether any job has had `cron` or `after`.
        self.has_had_deferrals = any(each.cron or each.awaits_parents for each in self.records.jobs.values())
        for job in self.jobs.values():
            self._count_job(job)
        self._set_weights()
        for name in self.reports:
            self.budgets.count(name, self.reports[name], self.records.nodes.get(name), self.goals[name])
        for job_id, job_record in self.records.jobs.items():
            self._index(job_id, None, job_record)
        for name in self.reports:
            self.state.update_node(self.state.nodes.by_name[name], self._info(name))
        for job_id in self.records.jobs:
            self.updater.update(job_id)
        for project, serial in self.records.last_starts.items():
            self.state.note_start(project, serial)
        self.state.reservations.declare(desired.reservations.values(), now)

    @cached_property
    def entitlements(self) -> dict[str, e.Entitlement]:
        projects = sorted(self.desired.projects.items())
        return {name: e.Entitlement(dict(sorted(each.quota.items())), each.parent) for name, each in projects}

    @cached_property
    def share_settings_hash(self) -> str:
        projects = {
            name: replace(each, members=(), max_priority=None, idle_timeout=None)
            for name, each in self.desired.projects.items()
        }
        return digest((projects, self.desired.cluster.fair_share))

    def _set_weights(self) -> None:
        is_remembered = self.desired.cluster.fair_share.half_life is not None
        self.state.set_weights(self.records.counters.shares.weight_factors if is_remembered else {})

    def _goal(self, name: str) -> Goal:
        node_record = self.records.nodes.get(name)
        goal = self._goal_finder.of(name, self.reports[name], node_record)
        if opens := self.windows.closed_until(self.windows.pool_for(goal.pool, node_record)):
            goal = replace(goal, window_opens=opens)
        return replace(goal, operator_cordon=True) if name in self._operator_cordons else goal

    def _info(self, name: str) -> NodeInfo:
        report, record = self._shown[name] = self.reports[name], self.records.nodes.get(name)
        emptying = record is not None and record.cordoned and self._is_emptying(name)
        return node_info(report, record, self.goals[name], emptying=emptying)

    def _is_at_rest(self, name: str) -> bool:
        """Whether a step would find nothing to do for the node, whichever jobs are on it."""
        return self.is_as_wanted(name) and not self.records.nodes[name].taints

    def is_as_wanted(self, name: str) -> bool:
        """Whether the node is in service, and both its record and its labels are as the repo wants them."""
        record = self.records.nodes.get(name)
        return (
            record is not None
            and self.goals[name].is_met(record)
            and not drifted_labels(self.reports[name], record)
        )

    def _is_emptying(self, name: str) -> bool:
        attempts = (self.records.jobs[job_id].attempt for job_id in self.attempts_on.get(name, ()))
        return all(each and each.stop and not self.updater.silent_nodes(each) for each in attempts)

    def _empty_state(self) -> SchedulerState:
        desired, records = self.desired, self.records
        # A deleted project's jobs use GPUs until they have stopped.
        running = {project_of(job_id) for job_id, each in records.jobs.items() if each.attempt}
        projects = {name: Project(name) for name in running} | desired.projects
        groups = {DEFAULT_GROUP}.union(
            (pool.quota_group for pool in desired.pools.values()),
            (node.group for node in records.nodes.values()),
            *(project.quota for project in projects.values()),
        )
        policies = [pool.policy for pool in desired.pools.values()]
        policies += (node.policy for node in records.nodes.values())
        policies += (node.order.target for node in records.nodes.values() if node.order)
        unit = unit_for(policies, (report.hardware for report in self.reports.values()))
        labels = {name: report.labels | self.goals[name].labels for name, report in self.reports.items()}
        keeps_folders = not self.prerequisites.loses_folders
        packer = Packer(records.counters.mix)
        return SchedulerState(
            desired.cluster, projects, groups, labels, unit, packer, keeps_folders, records.owner_starts
        )

    def observed(self) -> Observed:
        nodes = {
            name: replace(report, replicas=tuple(self.replicas[name].values()))
            for name, report in self.reports.items()
        }
        return Observed(self.target, self.now, nodes, self.records.copy(), self.paused, self.prerequisites)

    def owner_of(self, job_id: str) -> str:
        """Also of a submitted job that is stopping because its project has been deleted."""
        submission = self.records.submissions.get(job_id)
        job = self.jobs.get(job_id) or (submission and submission.job)
        return job.owner if job else ""

    def describe_time(self, at: float) -> str:
        return self.calendar.describe(at, self.desired.cluster.time_zone)

    def gpus(self, amount: Amount) -> float:
        """A scheduler's amount as GPUs, for people to read. Whole numbers stay whole."""
        if not amount % self.state.unit:
            return int(amount // self.state.unit)
        gpus = round(float(amount / self.state.unit), 6)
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
                if isinstance(event, (e.Lost, e.Returned)):  # a job may wait for it, or have given up on it
                    at_home = [each for each, job in records.jobs.items() if event.node in job.folder_on]
                    for job_id in [*at_home, *self.attempts_on.get(event.node, ())]:
                        self.updater.update(job_id)
                        if (attempt := records.jobs[job_id].attempt) and attempt.folder_from:
                            self.jobs_with_news[job_id] = None
            elif isinstance(event, e.WeightsUpdated):
                self._set_weights()
            elif isinstance(event, e.MixCounted) and event.mix != self.state.capacity.packer.mix:
                self.state.capacity.repack(Packer(event.mix))
        if records.counters.epoch != epoch:
            displaced, self._displaced = self._displaced, set()
            for job_id in displaced:
                self.updater.update(job_id)

    def submit(self, job_id: str, job: Job) -> None:
        """As `emit`, but quicker for a job that is new: it has nothing to take back."""
        event = e.Submitted(job_id, job.run_hash, job.terms, job.uid)
        if job_id in self.records.jobs:
            self.emit(event)
        else:
            self.events.append(event)
            record(self.records, event, self.now)
            self.updater.enqueue(job_id, job, self.records.jobs[job_id])

    def start(self, booking: Booking, event: e.Started, action: Action) -> None:
        """As `emit`, but quicker: the job has left the queue, and keeps the room that it has booked."""
        job_id, jobs = event.job, self.records.jobs
        old = jobs[job_id]
        self.events.append(event)
        self.actions.append(action)
        record(self.records, event, self.now)
        self._index(job_id, old, new := jobs[job_id])
        assert new.attempt
        self.updater.confirm_running(booking, booking.job, new.attempt, protected=False)
        self.state.holds.pop(job_id, None)
        if event.terms.timeout is not None:  # nothing else follows from a start
            self.jobs_with_news[job_id] = None

    def _change_job(self, event: e.JobEvent) -> None:
        job_id, jobs = event.job, self.records.jobs
        old = jobs.get(job_id)
        record(self.records, event, self.now)
        if type(event) is e.Received or (type(event) is e.Forgotten and event.expired):
            self._look_up_again([job_id], self.content_hash)
        self._index(job_id, old, jobs.get(job_id))
        self.updater.update(job_id)
        if not isinstance(event, e.Held):  # nothing follows from a hold
            self.jobs_with_news[job_id] = None
        if old and old.attempt and isinstance(event, e.Ended):  # its nodes' cue to forget it
            for rank, placement in enumerate(old.attempt.placements):
                self.replicas.get(placement.node, {}).pop((old.attempt.serial, rank), None)

    def _index(self, job_id: str, old: JobRecord | None, new: JobRecord | None) -> None:
        before, after = old and old.attempt, new and new.attempt
        if before is not after:
            if sources := (after and after.folder_from) or (before and before.folder_from):
                is_moving = after and after.folder_from and not (after.stop or after.stranded)
                (self.moving.add if is_moving else self.moving.discard)(job_id)
                self.nodes_with_news.update(self.reports.keys() & set(sources))
            if before:
                self.stranded.discard(job_id)
                self.marked_idle.discard(job_id)
                for placement in before.placements:
                    self.attempts_on[placement.node].pop(job_id, None)
                    if placement.node not in self._nodes_at_rest:
                        self.nodes_with_news.add(placement.node)
            if after:
                if after.stranded:
                    self.stranded.add(job_id)
                if after.idle_for:
                    self.marked_idle.add(job_id)
                for placement in after.placements:
                    self.attempts_on[placement.node][job_id] = None
                    if placement.node not in self._nodes_at_rest:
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
        """The jobs on a node that are neither stranded nor told to stop."""
        return [
            self.state.bookings[job_id]
            for job_id in sorted(self.attempts_on.get(name, ()))
            if (attempt := self.records.jobs[job_id].attempt)
            and not (attempt.stop or attempt.stranded)
            and job_id in self.state.bookings
        ]

    def folders_leaving(self, name: str) -> list[str]:
        """The jobs whose working folders are being moved from this node."""
        attempts = ((job_id, self.records.jobs[job_id].attempt) for job_id in sorted(self.moving))
        return [job_id for job_id, attempt in attempts if attempt and name in attempt.folder_from]

    def await_window(self, name: str, opens: float) -> None:
        """Notes when the window opens that a node's transition waits for; 0 if it waits for none."""
        if before := self.awaiting_window.pop(name, 0.0):
            self.state.nodes.toggle_closing(name, before)
        if opens:
            self.awaiting_window[name] = opens
            self.state.nodes.toggle_closing(name, opens)

    def is_still_at_rest(self, name: str) -> bool:
        """Whether the node needed nothing when it was last looked at, and is as it was then."""
        return name in self._nodes_at_rest and self._shown.get(name) == (
            self.reports[name],
            self.records.nodes.get(name),
        )

    def refresh_node(self, name: str) -> None:
        """Shows the scheduler and the budgets what has become of a node."""
        state, node_record = self.state, self.records.nodes.get(name)
        is_draining = node_record is not None and node_record.phase == "draining"
        (self.draining.add if is_draining else self.draining.discard)(name)
        (self._nodes_at_rest.add if self._is_at_rest(name) else self._nodes_at_rest.discard)(name)
        # Only under a cordon does what the scheduler sees of a node depend on the jobs there.
        is_cordoned = node_record is not None and node_record.cordoned
        if self._shown.get(name) != (self.reports[name], node_record):
            self.budgets.count(name, self.reports[name], node_record, self.goals[name])
        elif not is_cordoned:
            return
        node, info = state.nodes.by_name[name], self._info(name)
        if info == state.nodes.info(node):
            return
        staying: list[Booking] = []
        stopping: list[Booking] = []
        if state.nodes.reshapes(node, info):
            staying, stopping = list(state.on_node[node]), list(state.stopping_on.get(node, ()))
        for booking in staying:
            state.release(booking)
        for booking in stopping:
            state.drop_stopping(booking)
        state.update_node(node, info)
        for booking in staying + stopping:
            self.updater.update(booking.id)

    def report(self, name: str, report: NodeReport) -> None:
        """News from a node. Its hardware and labels are as they were."""
        self.reports[name] = report
        self.nodes_with_news.add(name)

    def replica(self, node: str, serial: int, rank: int) -> ReplicaStatus | None:
        return self.replicas[node].get((serial, rank))

    def report_replica(self, job_id: str, node: str, status: ReplicaStatus) -> None:
        self.replicas[node][status.serial, status.rank] = status
        self.jobs_with_news[job_id] = None

    def change_jobs(self, added: Iterable[Job], removed: Iterable[str], content_hash: str) -> None:
        """As if a commit had added and removed these jobs."""
        rack_labels = self.state.racks.named
        for job in added:
            if old := self.jobs.get(job_id := job.id):
                rack_labels[old.terms.same_label] -= 1
            self._count_job(job)
            self.jobs[job_id] = job
            self.jobs_with_news[job_id] = None
        for job_id in removed:
            rack_labels[self.jobs.pop(job_id).terms.same_label] -= 1
            self.jobs_with_news[job_id] = None
        self.content_hash = content_hash

    def _count_job(self, job: Job) -> None:
        if job.terms.same_label:
            self.state.racks.named[job.terms.same_label] += 1
        if job.cron or job.after:
            self.has_had_deferrals = True

    def _look_up_again(self, job_ids: Iterable[str], content_hash: str) -> None:
        wanted = {job_id: wanted_job(self.desired, self.records, job_id) for job_id in job_ids}
        gone = [job_id for job_id, job in wanted.items() if job is None and job_id in self.jobs]
        self.change_jobs(filter(None, wanted.values()), gone, content_hash)

    def change_repo(self, desired: DesiredState, changed: Iterable[str]) -> None:
        """Takes in a revision that differs from the last only in these jobs."""
        self.desired, changed = desired, sorted(changed)
        self._look_up_again(changed, desired.content_hash)
        for job_id in changed:
            if booking := self.state.bookings.get(job_id):  # it holds the job as it was
                self.nodes_with_news.update(node.name for node in booking.nodes())
                self.state.release(booking)
            self.updater.update(job_id)

    def set_alarm(self, job_id: str, at: float) -> None:
        heappush(self._alarms, (at, job_id))

    def next_wake(self) -> float:
        return min(self.wake_at, self._alarms[0][0] if self._alarms else inf)

    def advance_to(self, now: float) -> None:
        self.now = now
        self.state.advance_to(now)
        while self._alarms and self._alarms[0][0] <= now:
            self.jobs_with_news[heappop(self._alarms)[1]] = None
        for name, goal in self.goals.items() if self.windows.advance_to(now) else ():
            opens = self.windows.closed_until(self.windows.pool_for(goal.pool, self.records.nodes.get(name)))
            if opens != goal.window_opens:
                self.goals[name] = replace(goal, window_opens=opens)
                self._shown.pop(name, None)
                self.nodes_with_news.add(name)
