"""What must hold, judged by what the machines really do and by the stored events. It asks no planner."""

from collections import Counter

from reconciler.model import events as e
from reconciler.model.policy import MODE_TAKEN
from tests.simulation.repo import POLICIES


class InvariantBroken(AssertionError):
    pass


def require(holds, rule):
    if not holds:
        raise InvariantBroken(rule)


class Invariants:
    def __init__(self, world):
        self.world = world
        self.seen = Counter()  # what happened, so that a test can tell that the rules had work to do
        self.attempts = {}  # by serial, each Started and its time, over every restore
        self.current = {}  # by job, the serial of its last attempt
        self.serials = set()
        self.stopped = set()  # attempts that may be signalled
        self.given_up = set()  # (attempt, node): it may overlap with a later one
        self.started = set()  # (attempt, rank)
        self.exits = {}  # by attempt, then rank: the codes of those that ended by themselves
        self.timed_out = set()
        self.finished = set()  # jobs
        self.cordoned, self.operator_cordons, self.lost = set(), set(), set()
        self.rebooting = set()
        self.in_touch = {}  # by node, when a report of its last got through beyond doubt
        self.restored = False

    # The machines

    def process_starts(self, machine, new):
        beside = list(machine.processes.values())
        require(all(each.is_job for each in beside), "nothing starts beside a hook")
        if not new.is_job:
            require(not beside, "no hook runs beside a job")
            require(not machine.devices.foreign, "only a report from after the cordon ends a drain")
            return
        started, _ = self.attempts[new.serial]
        replica = (new.serial, new.env["NODE_RANK"])
        require(replica not in self.started, "a replica starts at most once")
        self.started.add(replica)
        modes = [MODE_TAKEN[POLICIES[name].schedule] for name in machine.installed]
        require(modes == [started.terms.request.mode], "a job starts only on a node that is set up for it")
        for gpu in new.gpus:
            users = [each for each in [new, *beside] if gpu in each.gpus]
            require(sum(map(self._share, users)) <= 1, "no GPU is used past its size")
        for other in self.world.live_jobs():
            if other.job == new.job and other.serial != new.serial:
                old = min(other, new, key=lambda each: each.serial)
                require((old.serial, old.node) in self.given_up, "only a lost node has a second copy")
                self.seen["overlap"] += 1

    def _share(self, process):
        return 0.5 if self.attempts[process.serial][0].terms.request.gpu_memory_share else 1

    def process_is_signalled(self, process, timed_out):
        if process.is_job and timed_out:
            started, at = self.attempts[process.serial]
            require(self.world.now >= at + started.terms.timeout, "no deadline comes early")
            self.timed_out.add(process.serial)
        elif process.is_job:
            require(process.serial in self.stopped, "a job is signalled only once its stop is stored")

    def process_ends(self, process):
        if process.is_job and not process.reason:
            self.exits.setdefault(process.serial, {})[process.env["NODE_RANK"]] = process.code

    # The store

    def stored(self, logged):
        require(logged.serial not in self.serials, "no serial is used twice")
        self.serials.add(logged.serial)
        event = logged.event
        self.seen[type(event).__name__] += 1
        match event:
            case e.Started():
                nodes = {each.node for each in event.placements}
                closed = self.cordoned | self.operator_cordons | self.lost
                require(not nodes & closed, "a cordoned or lost node takes no job")
                require(event.job not in self.finished, "a finished job never runs again")
                self.attempts[logged.serial], self.current[event.job] = (event, logged.at), logged.serial
            case e.Submitted():
                self.finished.discard(event.job)
            case e.StopOrdered():
                self.stopped.add(self.current[event.job])
                self.seen[f"stop: {event.reason}"] += 1
            case e.Ended():
                self._ended(event, self.current[event.job])
            case e.Cordoned():
                self._check_budget(event.node)
                self.cordoned.add(event.node)
            case e.ResetOrdered():
                require(event.node in self.cordoned, "only a cordoned node is reset")
                self.rebooting |= {event.node} if event.order.maintenance else set()
            case e.ResetEnded():
                self.rebooting.discard(event.node)
                self.seen[f"reset: {event.status.state}"] += 1
            case e.Uncordoned():
                self.cordoned.remove(event.node)
            case e.OperatorCordoned() | e.OperatorUncordoned():
                self.operator_cordons ^= {event.node}
            case e.Lost():
                patience = self.world.repo.lost_after
                since = max(self.in_touch.get(event.node, 0), self.world.server_started)
                require(patience and logged.at - since >= patience, "a node is lost only after lostAfter")
                self.lost.add(event.node)
                self._give_up(event.node)
            case e.Returned():
                self.lost.remove(event.node)
                jobs = [each for each in self.world.live_jobs() if each.node == event.node]
                require(not jobs, "a node is back only once its old copies are gone")

    def _give_up(self, node):
        self.given_up |= {(serial, node) for serial in self.attempts}

    def _ended(self, event, serial):
        started, at = self.attempts[serial]
        codes = list(self.exits.get(serial, {}).values())
        succeeded = codes == [0] * started.terms.replicas
        if event.how == "succeeded":
            require(succeeded, "only a job that ran to its end succeeds")
        elif event.how == "failed":
            overdue = started.terms.timeout and self.world.now >= at + started.terms.timeout
            require(any(codes) or overdue, "only a job that failed is counted so")
            require(overdue or event.exit_code in codes, "an exit code is kept")
        if event.how != "succeeded" and not self.restored:
            was_lost = any((serial, each.node) in self.given_up for each in started.placements)
            require(was_lost or not succeeded, "a success is kept")
        if event.then == "finish":
            require(event.how in ("succeeded", "failed"), "a stopped or lost job runs again")
            self.finished.add(event.job)

    def _check_budget(self, node):
        states = self.world.in_force.desired.nodes
        inactive = self.operator_cordons | {name for name, each in states.items() if each.state != "active"}
        out = self.cordoned - inactive - (self.lost - self.rebooting)
        is_new = not self.world.machines[node].installed  # and so out of service already
        holds = node in inactive or is_new or len(out) < self.world.repo.max_unavailable
        require(holds, "at most maxUnavailable nodes are taken out of service")

    def after_step(self, observed, taken):
        records = observed.records
        require(set(records.counters.operator_cordons) == self.operator_cordons, "an operator's cordon stays")
        require(
            {n for n, each in records.nodes.items() if each.cordoned} == self.cordoned, "our cordon stays"
        )
        if not (taken.events or observed.paused):
            busy = {
                n for n, each in records.nodes.items() if each.phase in ("draining", "resetting", "failed")
            }
            require(busy <= {each.node for each in taken.waits}, "every wait names its cause")

    def went_back_to(self, records):
        """A restore. What began since the backup may be stopped, and what finished since may run again."""
        self.restored = True
        self.current = {job: each.attempt.serial for job, each in records.jobs.items() if each.attempt}
        self.stopped |= self.attempts.keys() - set(self.current.values())
        self.finished = {job for job, each in records.jobs.items() if each.outcome}
        self.cordoned = {name for name, each in records.nodes.items() if each.cordoned}
        self.lost = {name for name, each in records.nodes.items() if each.lost}
        self.operator_cordons = set(records.counters.operator_cordons)
        for node in self.lost:
            self._give_up(node)

    # The end

    def unfinished(self, observed):
        """Why this isn't the state that the last revision alone would lead to; empty where it is."""
        repo, records = self.world.repo, observed.records
        for name, machine in self.world.machines.items():
            record, report = records.nodes.get(name), observed.nodes.get(name)
            if not (record and report.ready) or record.lost:
                return f"{name} is not there"
            if record.cordoned != (repo.states.get(name, "active") != "active"):
                return f"the cordon of {name} is wrong"
            if machine.installed != {repo.policy.name}:
                return f"{name} has {machine.installed} set up"
            if repo.maintenance and repo.maintenance not in machine.maintained:
                return f"{name} missed its maintenance"
            if report.carried_labels.get("gpu.schedule") != repo.policy.schedule:
                return f"the label of {name} is wrong"
            if any(each.state != "running" for each in report.replicas):
                return f"an end on {name} isn't acknowledged"
        if records.jobs.keys() != repo.jobs.keys():
            return "the jobs aren't those of the repo"
        wanted = sorted(
            (each.attempt.serial, placement.node, list(repo.jobs[job].launch.command))
            for job, each in records.jobs.items()
            if each.attempt
            for placement in each.attempt.placements
        )
        live = self.world.live_jobs()
        if wanted != sorted((each.serial, each.node, each.command) for each in live):
            return "what runs isn't what is recorded"
        if any(each.reason or each.ends_at < float("inf") for each in live):
            return "a job is still to end"
        for job_id, record in records.jobs.items():
            terms = repo.jobs[job_id].terms
            if record.not_before or record.claim or (record.attempt and terms.timeout):
                return f"{job_id} is on its way"
            if not (record.attempt or record.outcome) and self._plainly_fits(terms, records):
                return f"{job_id} waits beside idle nodes"
        return ""

    def _plainly_fits(self, terms, records):
        held = {node for each in records.jobs.values() if each.hold for node in each.hold.nodes}
        taken = held | self.cordoned | self.operator_cordons
        idle = [name for name, each in self.world.machines.items() if not (each.processes or name in taken)]
        suits = terms.preemptible and terms.request.mode == MODE_TAKEN[self.world.repo.policy.schedule]
        return suits and len(idle) >= terms.replicas
