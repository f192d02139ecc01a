"""What must hold, judged by what the machines really do and by the stored events. It asks no planner."""

from collections import Counter

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.policy import MODE_TAKEN
from tests.simulation.repo import POLICIES


class InvariantBroken(AssertionError):
    pass


def require(holds, rule):
    if not holds:
        raise InvariantBroken(rule)


def work_of(job):
    """What the rules take for one job's run: it may finish only once."""
    return job.id, job.uid, job.run_hash


class Invariants:
    def __init__(self, world):
        self.world = world
        self.seen = Counter()  # what happened, so that a test can tell that the rules had work to do
        self.attempts = {}  # by serial, each Started and its true time, over every restore
        self.current = {}  # by job, the serial of its last attempt
        self.serials = set()
        self.stopped = set()  # attempts that may be signalled
        self.given_up = set()  # (attempt, node): it may overlap with a later one
        self.started = set()  # (attempt, rank)
        self.exits = {}  # by attempt, then rank: the codes of those that ended by themselves
        self.timed_out = set()
        self.work = {}  # by job that has a record, what that record is of
        self.work_done_by = {}  # by attempt
        self.finished = set()  # of work, even while it is out of the repo
        self.folders, self.last_attempts = {}, {}  # by work, likewise
        self.before_edit = {}  # by job, finished work that counts until the edited job starts
        self.submitted = {}  # by id, the jobs that somebody has tried to `run`
        self.received = set()  # those of them that were stored, and haven't expired
        self.cancelled = set()  # jobs whose attempt may still be stopping
        self.claimed = set()  # jobs
        self.stranded = set()  # attempts
        self.recorded_skew = 0  # of the server's clock, as far as the events know
        self.knows_the_time = True  # no server has started on a clock that was set unseen
        self.outage = (
            set()
        )  # the nodes that lost touch at one moment, as all of at least three, until one is back
        self.cordoned, self.operator_cordons, self.lost = set(), set(), set()
        self.rebooting = set()
        self.closed = set()  # nodes, by their health checks
        self.in_touch = {}  # by node, when a report of its last got through beyond doubt
        self.checkpoints = set()  # the names of all the files that jobs have saved
        self.last_saved = {}  # by working folder and rank, the one that its next attempt has to find
        self.restored = False

    # The machines

    def process_starts(self, machine, new):
        beside = list(machine.processes.values())
        require(all(each.is_job or each.is_check for each in beside), "nothing starts beside a hook")
        if new.is_check:
            return
        if not new.is_job:
            require(not beside, "no hook runs beside a job or a check")
            require(not machine.devices.foreign, "only a report from after the cordon ends a drain")
            return
        started, _ = self.attempts[new.serial]
        replica = (new.serial, new.env["NODE_RANK"])
        require(replica not in self.started, "a replica starts at most once")
        self.started.add(replica)
        if (work := self.work_done_by[new.serial]) == self.work.get(
            new.job
        ) and new.serial not in self.stopped:
            require(
                self.folders.setdefault(work, new.workdir) == new.workdir, "a job keeps its working folder"
            )
        modes = [MODE_TAKEN[POLICIES[name].schedule] for name in machine.installed]
        require(modes == [started.terms.request.mode], "a job starts only on a node that is set up for it")
        for gpu in new.gpus:
            users = [each for each in [new, *beside] if each.is_job and gpu in each.gpus]
            require(sum(map(self._share, users)) <= 1, "no GPU is used past its size")
        for other in self.world.live_jobs():
            if other.job == new.job and other.serial != new.serial:
                old = min(other, new, key=lambda each: each.serial)
                require((old.serial, old.node) in self.given_up, "only a lost node has a second copy")
                self.seen["overlap"] += 1

    def job_saves(self, process, folder):
        """Each replica looks for its last checkpoint, and saves one at once."""
        started, rank = self.attempts[process.serial][0], process.env["NODE_RANK"]
        name = f"checkpoint-{process.serial}-{rank}"
        if self.current.get(process.job) == process.serial and process.serial not in self.stopped:
            saved = self.last_saved.setdefault(process.job, {})
            if (last := saved.get((folder.name, rank))) and not self.restored:
                require(
                    (folder / last).exists(), "a job finds its last checkpoint, or the events say why not"
                )
                self.seen["resumed elsewhere"] += bool(started.folder_from)
            saved[folder.name, rank] = name
        (folder / name).touch()
        self.checkpoints.add(name)

    def disk_is_lost(self, machine):
        self.checkpoints -= {path.name for path in machine.folder.rglob("checkpoint-*")}
        self.last_saved.clear()

    def check_checkpoints(self):
        left = {path.name for path in self.world.folder.glob("*/work/*/*/checkpoint-*")}
        require(self.checkpoints <= left, "no checkpoint is deleted but for a copy")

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
                self._started(event, logged.serial)
            case e.Submitted() | e.Restored() | e.EditUndone():
                self._queued(event.job)
            case e.Received():
                require(event.definition is None, "the log holds no command")
                self.received.add(event.job)
            case e.Cancelled():
                self.claimed.discard(event.job)
                self.finished.add(self.work[event.job])
                self._forget(self.before_edit.pop(event.job, None))
                self.cancelled.add(event.job)
            case e.Retried():
                self.finished.discard(self.work[event.job])
            case e.Forgotten():
                if event.job in self.received:
                    require(
                        self.work[event.job] in self.finished, "a submitted job stays until it has finished"
                    )
                    self.received.remove(event.job)
                self.work.pop(event.job, None)
                self._forget(self.before_edit.pop(event.job, None))
            case e.RemovalsExpired():
                require(not self.knows_the_time, "a removed job is remembered for 30 days")
                self.removals_are_forgotten()
            case e.ClockStepped():
                self.recorded_skew += event.seconds
            case e.Claimed():
                self.claimed.add(event.job)
            case e.ClaimDropped():
                self.claimed.discard(event.job)
            case e.Stranded():
                self.stranded.add(self.current[event.job])
            case e.Adopted():
                self.claimed.discard(event.job)
                self.stranded.discard(self.current[event.job])
            case e.StopOrdered():
                self._stop_ordered(event, self.current[event.job])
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
                require(
                    patience and self.world.now - since >= patience, "a node is lost only after lostAfter"
                )
                is_cut_off = event.node in self.outage
                require(
                    not is_cut_off or self.world.now - since >= 6 * patience, "an outage gets six times that"
                )
                self.seen["lost in an outage"] += is_cut_off
                self.lost.add(event.node)
                self._give_up(event.node)
            case e.NodeForgotten():
                self.given_up |= {(serial, event.node) for serial in self.attempts}
                for nodes in (self.cordoned, self.operator_cordons, self.lost, self.rebooting):
                    nodes.discard(event.node)
                self.outage = set()
                self.world.replace_machine(event.node)
            case e.Returned():
                self.lost.remove(event.node)
                jobs = [each for each in self.world.live_jobs() if each.node == event.node]
                is_clear = all(self.current.get(each.job) == each.serial for each in jobs)
                require(is_clear, "a node is back only once its old copies are gone")

    def _give_up(self, node):
        self.given_up |= {(serial, node) for serial in self.stopped}

    def _wanted(self):
        return self.world.in_force.desired.jobs | {each: self.submitted[each] for each in self.received}

    def _queued(self, job_id):
        new = work_of(self._wanted()[job_id])
        if (old := self.work.get(job_id, new)) != new:  # an edit
            require(not (old[1] and new[1]), "another uid is a new job")
            if old in self.finished:
                self.before_edit[job_id] = old
            else:
                self._forget(old)
        if self.before_edit.get(job_id) == new:
            del self.before_edit[job_id]
        self.work[job_id] = new

    def _forget(self, work):
        self.finished.discard(work)
        self.folders.pop(work, None)
        self.last_attempts.pop(work, None)

    def removals_are_forgotten(self):
        for work in {*self.last_attempts, *self.finished} - {*self.work.values(), *self.before_edit.values()}:
            self._forget(work)

    def _started(self, event, serial):
        work = self.work_done_by[serial] = self.work[event.job]
        require(work == work_of(self._wanted()[event.job]), "what starts is what is wanted")
        require(work not in self.finished, "a finished job never runs again")
        require(event.attempt > self.last_attempts.get(work, 0), "a job keeps its attempts")
        self.last_attempts[work] = event.attempt
        self.cancelled.discard(event.job)
        self._forget(self.before_edit.pop(event.job, None))
        saved = self.last_saved.get(event.job, {})
        for key in [key for key in saved if event.folder_left or int(key[1]) >= len(event.placements)]:
            del saved[key]
        self.attempts[serial], self.current[event.job] = (event, self.world.now), serial
        self.claimed.discard(event.job)

    def _stop_ordered(self, event, serial):
        started, at = self.attempts[serial]
        nodes = {each.node for each in started.placements}
        if event.reason == "timeout":
            require(self.world.now >= at + started.terms.timeout, "no timeout is ordered early")
        if event.reason == "lost" and len(started.placements) == 1 and nodes <= self.lost:
            require(event.job in self.claimed, "a lost node's attempt is given up only for another")
        self.stopped.add(serial)
        self.given_up |= {(serial, node) for node in nodes & self.lost}
        is_away = any((serial, node) in self.given_up for node in nodes)
        require(is_away or serial not in self.stranded, "an attempt whose nodes are back is adopted")
        self.seen[f"stop: {event.reason}"] += 1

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
        if event.then == "finish" and event.job not in self.cancelled:
            require(event.how in ("succeeded", "failed"), "a stopped or lost job runs again")
        work, job = self.work_done_by[serial], self._wanted().get(event.job)
        is_final = (
            event.then == "finish" and job and work == work_of(job)
        )  # a removed one may have a retry left
        if work == self.work[event.job] and (is_final or event.how == "succeeded"):
            self.finished.add(work)

    def _inactive(self):
        states = self.world.in_force.desired.nodes
        return self.operator_cordons | {name for name, each in states.items() if each.state != "active"}

    def _out_of_service(self, node):
        """Those that count against this node's turn."""
        return self.cordoned - (self.lost - self.rebooting)

    def _check_budget(self, node):
        inactive = self._inactive()
        out = self._out_of_service(node) - inactive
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

    def at_rest(self, observed):
        """The planner has nothing to do, or hasn't asked to be woken."""

    def is_deferred(self, job):
        return False

    def outage_begins(self):
        world = self.world
        records = world.observed.records.nodes if world.observed else {}
        were_there = all(self.in_touch.get(name) == world.now and name in records for name in world.machines)
        if len(world.machines) >= 3 and were_there and not self.lost:
            self.outage = set(world.machines)

    def server_starts(self, before_upgrade, backend):
        self.knows_the_time &= self.recorded_skew == self.world.skew
        if before_upgrade:
            records = backend.observe().records
            require(records == replace(before_upgrade, removed_jobs={}), "an upgrade changes no record")
            self.seen["upgrade: server"] += 1

    def went_back_to(self, records):
        """A restore. What began since the backup may be stopped, and what finished since may run again."""
        self.restored, self.knows_the_time, self.outage = True, False, set()
        self.current = {job: each.attempt.serial for job, each in records.jobs.items() if each.attempt}
        self.stopped |= self.attempts.keys() - set(self.current.values())
        self.work = {job: (job, each.uid, each.run_hash) for job, each in records.jobs.items()}
        self.finished = {self.work[job] for job, each in records.jobs.items() if each.outcome}
        self.folders, self.last_attempts, self.before_edit, self.stranded = {}, {}, {}, set()
        self.claimed = {job for job, each in records.jobs.items() if each.claim}
        self.received = set(records.submissions)
        self.cancelled = {job for job, each in records.jobs.items() if each.outcome == "cancelled"}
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
        jobs = self._wanted()
        if records.jobs.keys() != jobs.keys():
            return "the jobs aren't those that are wanted"
        wanted = sorted(
            (each.attempt.serial, placement.node, list(jobs[job].launch.command))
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
            terms = jobs[job_id].terms
            if self.work[job_id] != work_of(jobs[job_id]):
                return f"{job_id} has another job's record"
            if record.attempt and record.attempt.stranded:
                return f"{job_id} is still stranded"
            if record.not_before or record.claim or (record.attempt and terms.timeout):
                return f"{job_id} is on its way"
            is_queued = not (record.attempt or record.outcome or self.is_deferred(jobs[job_id]))
            if is_queued and self._plainly_fits(terms, records):
                return f"{job_id} waits beside idle nodes"
        return ""

    def _plainly_fits(self, terms, records):
        held = {node for each in records.jobs.values() if each.hold for node in each.hold.nodes}
        taken = held | self.cordoned | self.operator_cordons
        idle = self.world.machines.keys() - taken - {each.node for each in self.world.live_jobs()}
        suits = terms.preemptible and terms.request.mode == MODE_TAKEN[self.world.repo.policy.schedule]
        return suits and len(idle) >= terms.replicas
