"""What must hold for `after`, `cron`, windows and reservations. Like the other rules, these ask no planner."""

from collections import Counter
from math import inf

from reconciler.model import events as e
from reconciler.model.jobs import project_of
from reconciler.model.policy import MODE_TAKEN
from tests.simulation.rules import Invariants, require, work_of
from tests.simulation.timed_repo import PERIODS

_SETTLING_TIME = 60  # for which a job that has just started is safe
_WRONG_CLOCK = 3 * 3600  # one that is set back by more voids the times that it gave


def _next_time(cron, after):
    return (after // PERIODS[cron] + 1) * PERIODS[cron]


def _is_open(window, at):
    return window is None or at % PERIODS[window.cron] < window.duration


def _gpus(terms):
    return terms.replicas * (0.5 if terms.request.gpu_memory_share else terms.request.gpus)


class TimedInvariants(Invariants):
    def __init__(self, world):
        super().__init__(world)
        self.succeeded = set()  # of work, whose processes all exited with 0
        self.began = set()  # work whose present run has had an attempt
        self.once_met = set()  # (job, parent), for a parent that is removed later
        self.running = set()  # jobs that have an attempt
        self.in_a_run = set()  # jobs with cron
        self.retried = set()  # jobs, which may run ahead of their time
        self.last_run = {}  # by job, its cron, and when its last run was due or ended
        self.idle_since = {}  # by job and cron, when it was first seen between runs
        self.in_transition = set()  # nodes
        self.has_served = set()  # nodes

    def stored(self, logged):
        event, at = logged.event, logged.at
        match event:
            case e.Started():
                self._check_start(self._wanted()[event.job], at)
            case e.RunDue():
                self._run_is_due(self._wanted()[event.job], at)
            case e.Cordoned() if self._state_of(event.node) == "active":
                self._check_window(event.node, at)
            case e.DrainBegan():
                self._check_window(event.node, at)
                self.in_transition.add(event.node)
            case e.ResetOrdered():
                require(event.node in self.in_transition, "only a node whose window let it drain is reset")
        super().stored(logged)
        match event:
            case e.Started():
                self.running.add(event.job)
                self.began.add(self.work[event.job])
            case e.Ended():
                self._attempt_ended(event)
            case e.Retried():
                self._runs_again(event.job)
                self.retried.add(event.job)
            case e.Scheduled() if event.schedule and event.next_run is None:
                require(event.job in self.running, "only an attempt that is under way counts as a run")
                self.in_a_run.add(event.job)
            case e.Scheduled(schedule="") | e.Cancelled() | e.Forgotten():
                self.in_a_run.discard(event.job)
                self.last_run.pop(event.job, None)
                self.idle_since = {key: at for key, at in self.idle_since.items() if key[0] != event.job}
            case e.Scheduled() if (last := self.last_run.get(event.job)) and not event.schedule.startswith(
                last[0]
            ):
                del self.last_run[event.job]
            case e.ClockStepped():
                self.idle_since.clear()
            case e.Relabelled():
                self.has_served.add(event.node)
            case e.Uncordoned() | e.DrainCancelled():
                self.in_transition.discard(event.node)
            case e.NodeForgotten():
                self.in_transition.discard(event.node)
                self.has_served.discard(event.node)
        self.last_run = {job: each for job, each in self.last_run.items() if each[1] < at + _WRONG_CLOCK}
        jobs = self._wanted() if self.world.in_force else {}
        schedules = {(job.id, job.cron) for job in jobs.values()}
        self.idle_since = {key: since for key, since in self.idle_since.items() if key in schedules}
        self.once_met |= {
            (job.id, each.job) for job in jobs.values() for each in job.after if self._is_met(each, jobs)
        }

    def _forget(self, work):
        super()._forget(work)
        self.succeeded.discard(work)
        self.began.discard(work)

    def _runs_again(self, job_id):
        for each in (self.finished, self.succeeded, self.began):
            each.discard(self.work[job_id])

    def _attempt_ended(self, event):
        serial = self.current[event.job]
        work, codes = self.work_done_by[serial], list(self.exits.get(serial, {}).values())
        self.running.discard(event.job)
        exited_well = codes == [0] * self.attempts[serial][0].terms.replicas
        if exited_well and event.how == "succeeded" and event.job not in self.cancelled:
            self.succeeded.add(work)
        if (work in self.finished or event.then == "finish") and work == self.work[event.job]:
            self.in_a_run.discard(event.job)

    def went_back_to(self, records):
        super().went_back_to(records)
        jobs, nodes = records.jobs.items(), records.nodes.items()
        self.succeeded = {self.work[job] for job, each in jobs if each.outcome == "succeeded"}
        self.began = {self.work[job] for job, each in jobs if each.is_past_parents or each.attempt}
        self.running, self.last_run, self.idle_since = set(self.current), {}, {}
        self.in_a_run = {job for job, each in jobs if each.cron and not (each.next_run or each.outcome)}
        self.in_transition = {name for name, each in nodes if each.phase != "steady"}
        self.has_served = {name for name, each in nodes if each.pool}

    # Parents

    def _is_met(self, parent, jobs):
        """None where there is no such job or matrix."""
        done = self.finished & self.succeeded if parent.when == "succeeded" else self.finished
        own = [job for job in jobs.values() if parent.job in (job.id, job.matrix)]
        return all(work_of(job) in done and job.id not in self.running for job in own) if own else None

    def _check_start(self, job, at):
        if job.cron:
            require(job.id in self.in_a_run, "a job with cron starts only when a run is due")
        for parent in job.after if work_of(job) not in self.began else ():
            is_met = self._is_met(parent, self._wanted())
            is_met = (job.id, parent.job) in self.once_met if is_met is None else is_met
            require(is_met, "no child starts before its parents have finished")
            self.seen["started after a matrix" if parent.job == "a/m" else "started after a parent"] += 1
        if not (job.terms.preemptible or job.terms.timeout or job.id in self.claimed):
            reserved = self.world.in_force.desired.reservations["r"]
            takes_all = reserved.gpus == 2 * len(self.world.machines) and at < reserved.end
            require(not takes_all or job.project == reserved.project, "reserved GPUs are only lent")

    def is_deferred(self, job):
        jobs = self._wanted()
        waits_for_parents = not all(self._is_met(each, jobs) for each in job.after)
        return waits_for_parents or bool(job.cron and job.id not in self.in_a_run)

    # Schedules

    def _run_is_due(self, job, at):
        is_running = job.id in self.running and self.current[job.id] not in self.stopped
        require(not is_running and job.id not in self.in_a_run, "a job's runs never overlap")
        cron, last = self.last_run.get(job.id, ("", -inf))
        if cron == job.cron and job.id not in self.retried:
            require(
                _next_time(cron, last) <= at, "no time runs twice, and an outage makes up one run at most"
            )
            self.seen["ran again"] += 1
            self.seen["made up a run"] += at % PERIODS[cron] >= 4
        self.retried.discard(job.id)
        self.last_run[job.id] = job.cron, at
        self.idle_since.pop((job.id, job.cron), None)
        self.in_a_run.add(job.id)
        self._runs_again(job.id)
        self._forget(self.before_edit.pop(job.id, None))

    def _check_no_run_is_overdue(self, observed):
        idle = [
            (job.id, job.cron)
            for job in self._wanted().values()
            if job.cron
            and job.id not in self.in_a_run | self.running
            and observed.records.jobs[job.id].outcome != "cancelled"
        ]
        self.idle_since = {key: self.idle_since.get(key, observed.at) for key in idle}
        for (job_id, cron), since in self.idle_since.items():
            since = max(since, self.last_run.get(job_id, ("", 0))[1])  # the clock may have been set back
            is_sure = not self.world.clock_was_set_back
            require(not is_sure or observed.at < _next_time(cron, since), "a run comes at its time")

    # Windows

    def _state_of(self, node):
        settings = self.world.in_force.desired.nodes.get(node)
        return settings.state if settings else "active"

    def _check_window(self, node, at):
        window = self.world.in_force.desired.pools["gpu"].rollout.window
        if window and node in self.has_served - self.in_transition and self._state_of(node) != "drained":
            require(_is_open(window, at), "a transition begins only inside its window")
            self.seen["began in a window"] += 1

    # Reservations

    def _reserved(self, at):
        reserved = self.world.in_force.desired.reservations["r"]
        return reserved if reserved.start <= at < reserved.end else None

    def _in_use(self, records, project):
        """By its attempts and claims."""
        jobs = self._wanted()
        own = [(key, each) for key, each in records.jobs.items() if project_of(key) == project]
        running = sum(_gpus(self.attempts[each.attempt.serial][0].terms) for _, each in own if each.attempt)
        return running + sum(_gpus(jobs[key].terms) for key, each in own if each.claim and key in jobs)

    def after_step(self, observed, taken):
        super().after_step(observed, taken)
        reserved = self._reserved(observed.at)
        for event in taken.events if reserved else ():
            if isinstance(event, e.StopOrdered) and event.claimant:
                loser, winner = project_of(event.job), project_of(event.claimant)
                is_covered = (
                    loser == reserved.project and self._in_use(observed.records, loser) <= reserved.gpus
                )
                require(winner == loser or not is_covered, "no other project takes reserved GPUs")
                self.seen["displaced for a reservation"] += winner == reserved.project != loser

    def at_rest(self, observed):
        self._check_no_run_is_overdue(observed)
        if reserved := self._reserved(observed.at):
            self._check_delivery(reserved, observed)

    def _check_delivery(self, reserved, observed):
        """No job of the project waits that would fit in the reservation, once others' preemptible jobs had gone."""
        records, jobs = observed.records, self._wanted()
        kept = Counter()
        for key, record in records.jobs.items():
            yields = project_of(key) != reserved.project and key in jobs and jobs[key].terms.preemptible
            if (attempt := record.attempt) and attempt.epoch == records.counters.epoch:
                yields = yields and observed.at >= attempt.started_at + _SETTLING_TIME
            yields = yields and not (record.claim and record.claim.displacing)  # others were stopped for it
            for holder in filter(None, () if yields else (record.attempt, record.claim)):
                kept.update(each.node for each in holder.placements for _ in each.gpus)
        closed = self.cordoned | self.operator_cordons | self.lost | self.closed
        pool = self.world.in_force.desired.pools["gpu"]
        goal = pool.policy, pool.maintenance.id if pool.maintenance else ""
        is_next = {name for name, each in records.nodes.items() if (each.policy, each.maintenance_id) != goal}
        is_next = is_next if _is_open(pool.rollout.window, observed.at) else set()  # for a transition
        unused = reserved.gpus - self._in_use(records, reserved.project)
        for job in (each for each in jobs.values() if each.project == reserved.project):
            record, terms = records.jobs[job.id], job.terms
            is_busy = (
                record.attempt or record.claim or record.outcome or record.not_before or record.probation
            )
            if not (is_busy or self.is_deferred(job)) and _gpus(terms) <= unused:
                fitting = [
                    name
                    for name, node in records.nodes.items()
                    if name not in closed
                    and (terms.preemptible or name not in is_next)
                    and observed.nodes[name].ready
                    and not observed.nodes[name].foreign
                    and MODE_TAKEN[node.policy.schedule] == terms.request.mode
                    and 2 - kept[name] >= terms.request.gpus
                ]
                require(len(fitting) < terms.replicas, "a reservation is delivered")
