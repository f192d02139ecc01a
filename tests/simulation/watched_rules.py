"""What must hold for `idleTimeout` and health checks. Like the other rules, these ask no planner."""

from collections import defaultdict

from reconciler.model import events as e
from reconciler.model.samples import SAMPLE_LIFETIME
from tests.simulation.rules import Invariants, require
from tests.simulation.timed_rules import TimedInvariants


class WatchedInvariants(Invariants):
    def __init__(self, world):
        super().__init__(world)
        self.idle_times = defaultdict(
            list
        )  # by attempt and rank: each true time and length of a sample of zero
        self.last_busy = {}  # by attempt, when it was last measured so, as far as a server has taken that in
        self.marked = set()  # attempts
        self.stopped_idle = set()  # attempts
        self.put_aside = {}  # by job, the work that was stopped as idle and hasn't been asked for again
        self.has_failed = set()  # nodes, on which a check has failed or been cut short
        self.failing = set()  # nodes, by the events

    def process_starts(self, machine, new):
        super().process_starts(machine, new)
        if new.is_check:
            require(not any(each.is_check for each in machine.processes.values()), "no check overlaps itself")
            if new.code:
                self.has_failed.add(machine.name)

    def measured(self, process, seconds):
        if process.use == 0:
            self.idle_times[process.serial, process.rank].append((self.world.now, seconds))

    def stored(self, logged):
        event = logged.event
        match event:
            case e.Started():
                nodes = {each.node for each in event.placements}
                require(not nodes & self.closed, "no job starts on a node that a check has closed")
                require(self.put_aside.get(event.job) != self.work[event.job], "an idle job stays stopped")
            case e.MarkedIdle():
                self._check_idleness(self.current[event.job])
                self.marked.add(self.current[event.job])
            case e.IdleMarkLifted():
                self.marked.discard(self.current[event.job])
                self.seen[f"lifted: {event.cause}"] += 1
            case e.StopOrdered(reason="idle"):
                self._check_idle_stop(self.current[event.job])
            case e.StopOrdered(reason="drain" | "taint"):
                nodes = {each.node for each in self.attempts[self.current[event.job]][0].placements}
                require(nodes & self.cordoned, "a check stops no job")
            case e.Cordoned():
                require(self._has_cause_to_leave(event.node), "a check stops no job, and so drains no node")
            case e.Ended() if (serial := self.current[event.job]) in self.stopped_idle:
                if self.work_done_by[serial] == self.work[event.job]:
                    self.put_aside[event.job] = self.work[event.job]
            case e.Retried() | e.RunDue() | e.Forgotten() | e.Cancelled():
                self.put_aside.pop(event.job, None)
            case e.CheckFailed():
                is_real = event.node in self.has_failed or event.result.failure != "exited 3"
                require(is_real, "only a check that failed is counted so")
                self.failing.add(event.node)
            case e.CheckCleared():
                self.failing.discard(event.node)
            case e.ClosedByChecks():
                require(event.node in self.failing, "only a failing node is closed")
                self.closed.add(event.node)
            case e.Reopened():
                require(event.still_failing or event.node not in self.failing, "a failing node stays closed")
                self.closed.remove(event.node)
            case e.NodeForgotten():
                self.failing.discard(event.node)
                self.closed.discard(event.node)
        super().stored(logged)
        self.put_aside = {job: work for job, work in self.put_aside.items() if self.work.get(job) == work}

    def _check_idleness(self, serial):
        since, now = self.last_busy.get(serial, 0), self.world.now
        for rank in range(self.attempts[serial][0].terms.replicas):
            idle = [(at, seconds) for at, seconds in self.idle_times[serial, rank] if at > since]
            is_long = sum(seconds for _, seconds in idle) >= self.world.repo.idle_timeout
            require(is_long, "unknown use is never idle, and any use starts the count afresh")
            require(now - idle[-1][0] <= SAMPLE_LIFETIME, "unknown use is never idle, however long it was")

    def _check_idle_stop(self, serial):
        require(serial in self.marked, "only a marked job is stopped as idle")
        self._check_idleness(serial)
        self.stopped_idle.add(serial)

    def _has_cause_to_leave(self, node):
        pool, record = self.world.in_force.desired.pools["gpu"], self.world.observed.records.nodes.get(node)
        goal = pool.policy, pool.maintenance.id if pool.maintenance else "", None
        is_set_up = record and (record.policy, record.maintenance_id, record.dirty) == goal
        return not is_set_up or node in self._inactive()

    def _out_of_service(self, node):
        return super()._out_of_service(node) | (set() if node in self.failing else self.closed - self.lost)

    def after_step(self, observed, taken):
        super().after_step(observed, taken)
        placed = {each.job: each for each in taken.events if isinstance(each, e.Claimed | e.Started)}
        for stop in (each for each in taken.events if isinstance(each, e.StopOrdered)):
            if stop.reason == "idle":
                require(stop.claimant in placed, "an idle job is stopped only for a job that gets its room")
        for event in taken.events:
            if isinstance(event, e.StopOrdered) and event.reason == "idle":
                attempt = observed.records.jobs[event.job].attempt
                job = self._wanted().get(event.job)
                require(not job or job.terms.preemptible, "an idle job that isn't preemptible runs on")
                latest = self._latest_use()
                ranks = range(len(attempt.placements))
                is_idle = all(latest.get((attempt.serial, rank), (None,))[0] == 0 for rank in ranks)
                require(is_idle, "unknown use is never idle, and no job is stopped on old news")

    def _latest_use(self):
        """By attempt and rank, what the server has of its use, and when that was truly measured."""
        replicas = (each for sample in self.world.backend.samples().values() for each in sample.replicas)
        return {(each.serial, each.rank): (each.gpus[0].utilisation, each.memory) for each in replicas}

    def at_rest(self, observed):
        super().at_rest(observed)
        for (serial, _), (use, at) in self._latest_use().items():
            if use:
                self.last_busy[serial] = max(at, self.last_busy.get(serial, 0))
        counted = self.failing - self._inactive() - self.lost
        most = self.world.in_force.desired.pools["gpu"].rollout.max_unavailable
        require(len(counted & self.closed) <= most, "checks close no more nodes than the budget")
        require(len(counted & self.closed) == min(len(counted), most), "a failing node is closed")
        self.seen["failing beyond the budget"] += len(counted) > most

    def is_deferred(self, job):
        return job.id in self.put_aside or super().is_deferred(job)

    def went_back_to(self, records):
        super().went_back_to(records)
        attempts = [each.attempt for each in records.jobs.values() if each.attempt]
        self.last_busy = {}
        self.marked = {each.serial for each in attempts if each.idle_for}
        self.stopped_idle = {each.serial for each in attempts if each.stop == "idle"}
        self.put_aside = {job: self.work[job] for job, each in records.jobs.items() if each.stopped_idle}
        self.failing = {name for name, each in records.nodes.items() if each.failed_checks}
        self.closed = {name for name, each in records.nodes.items() if each.closed_by_checks}

    def unfinished(self, observed):
        if self.failing or self.closed:
            return "a node is still closed"
        if problem := super().unfinished(observed):
            return problem
        live = self.world.live_jobs()
        idle = {each.serial for each in live} - {each.serial for each in live if each.use != 0}
        return (
            "" if idle == self.marked & {each.serial for each in live} else "the wrong jobs are marked idle"
        )


class WatchedTimedInvariants(WatchedInvariants, TimedInvariants):
    def _attempt_ended(self, event):
        super()._attempt_ended(event)
        if event.job in self.put_aside:  # its next time begins another run
            self.in_a_run.discard(event.job)
