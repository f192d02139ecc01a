"""Replays a plan, one action at a time, and names every rule that it breaks.

It imports nothing from `reconciler.scheduling` or `reconciler.planning`.
"""

import copy
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from tests.support.checker_cluster import ReplayedCluster, satisfied, taint_from_text, tolerated
from tests.support.checker_fairness import (
    Displacement,
    forbidden,
    idle_room,
    is_by_reservation,
    judge,
    owed_room,
    shifted,
)
from tests.support.checker_health import close_failing_nodes, most_unavailable
from tests.support.checker_reservations import may_be_kept_from, overlent, reserved_room
from tests.support.checker_time import Deferrals


class Violation(NamedTuple):
    rule: str
    message: str


def check_plan(desired, before, plan, after=None, replan=None):
    """`after` is the state once the plan is done, and `replan` is the plan from there.

    Of `after`, only what a plan doesn't show is read: held room, news, probation, weights, working folders and
    which nodes the health checks have closed.
    """
    replay = Replay(_with_submissions(desired, before.records), before, plan, after)
    found = [Violation(*each) for each in replay.violations()]
    if replan is not None and replan.actions:
        found.append(Violation("rest", f"the next plan has {replan.actions[:4]}"))
    return found


def check_processes(desired, observed, actions):
    """Whether the jobs that these actions started have room now, with jobs that are still exiting counted."""
    started = [action.job for action in actions if _kind(action) == "start"]
    if not started:
        return []
    desired = _with_submissions(desired, observed.records)
    cluster, found = ReplayedCluster(desired, observed), []
    attempts = {job: record.attempt for job, record in observed.records.jobs.items() if record.attempt}
    ended = {
        (r.serial, r.rank) for node in observed.nodes.values() for r in node.replicas if r.state != "running"
    }
    for job in [*(attempts.keys() - set(started)), *started]:
        attempt = attempts[job]
        alive = [each for rank, each in enumerate(attempt.placements) if (attempt.serial, rank) not in ended]
        run = cluster.make_run(job, attempt.request, alive, 0, 0)
        cluster.add(run)
        for placement in run.placements if job in started else ():
            node = cluster.nodes[placement.node]
            if over := node.overbooked(run.request, placement):
                found.append(Violation("booked twice", f"{job} on {node.name}: {over}"))
            if objection := cluster.objection(desired.jobs[job], node):
                found.append(Violation(objection[0], f"{job} on {node.name}: {objection[1]}"))
    return found


def _with_submissions(desired, records):
    jobs = dict(desired.jobs)
    for job in (each.job for each in records.submissions.values() if each.job.project in desired.projects):
        cap = desired.projects[job.project].max_priority
        priority = job.terms.priority if cap is None else min(cap, job.terms.priority)
        jobs[job.id] = replace(job, terms=replace(job.terms, priority=priority))
    return replace(desired, jobs=jobs)


def _kind(action):
    return type(action).__name__.lower()


class Replay:
    def __init__(self, desired, before, plan, after):
        self.desired, self.plan, self.now = desired, plan, plan.at
        self.records = before.records.jobs
        self.removed = {}  # by job, the records of those that had its name
        for each in before.records.removed_jobs.values():
            self.removed.setdefault(each.job, []).append(each.record)
        self.cluster = ReplayedCluster(desired, before, plan.at, after)
        self.nodes = self.cluster.nodes
        self.holds = {job: r.hold for job, r in (after or before).records.jobs.items() if r.hold}
        holds = [*self.holds.values(), *(r.hold for r in self.records.values() if r.hold)]
        self.held_nodes = {node for hold in holds for node in hold.nodes}
        self.stage = {name: self._first_stage(node.record) for name, node in self.nodes.items()}
        self.started = set()
        self.stops_jobs = any(_kind(action) == "stop" for action in plan.actions)
        self.displacements = {}
        self.position = 0
        self.was_reset = set()
        self.after = after
        self.reported = {
            (each.serial, each.rank): "succeeded"
            if each.exit_code == 0 and not each.interrupted
            else each.state
            for report in before.nodes.values()
            for each in report.replicas
            if each.state != "running"
        }
        self.finished = {job for job, record in self.records.items() if record.outcome}
        self.undecided = set()  # ended by themselves, and may be retried now, later or never
        self.stopped_idle = {job: r for job, r in self.records.items() if r.stopped_idle}
        self.unconfirmed = set()  # told to stop, on a silent node
        for job, record in self.records.items():
            if attempt := record.attempt:
                facts = attempt.request, attempt.placements, attempt.started_at, attempt.serial
                history = attempt.epoch, attempt.was_held, attempt.yields_to
                self.cluster.add(self.cluster.make_run(job, *facts, *history))
                if attempt.stop or all(self._ends(job)):
                    self._leave(self.cluster.runs[job], attempt.stop)
        ends = {
            (each.serial, each.rank): each.ended_at or self.now
            for report in before.nodes.values()
            for each in report.replicas
        }
        ended = {
            job: max(ends.get((attempt.serial, rank), self.now) for rank in range(len(attempt.placements)))
            for job in self.finished | self.undecided
            if (attempt := self.records[job].attempt)
        }
        self.deferrals = Deferrals(desired, self.records, self.cluster.later.jobs, self.now, ended)
        self.last_serial = before.records.counters.serial
        for node in self.nodes.values():
            if node.record and node.record.phase == "resetting":
                self._set_up(node, node.record.order.target, node.record.order.maintenance)
                self._mend(node)
            if node.wanted and not node.needs_transition:
                self.cluster.regroup(node, node.wanted.quota_group)
        close_failing_nodes(desired, self.nodes)

    @staticmethod
    def _first_stage(record):
        if record is None or not record.cordoned:
            return "open"
        return {"drained": "drained", "failed": "drained", "resetting": "drained"}.get(
            record.phase, "cordoned"
        )

    def violations(self):
        actions = self.plan.actions
        for self.position, action in enumerate(actions):
            for rule, message in getattr(self, f"_{_kind(action)}")(action):
                yield rule, f"action {self.position}, {action}: {message}"
            last = self.position + 1 == len(actions)
            if _kind(action) == "start" and (last or _kind(actions[self.position + 1]) != "start"):
                yield from self._judge_displacements()
        for claimant in self.displacements:
            yield "wasted stop", f"jobs are stopped for {claimant}, which doesn't start"
        yield from self._checks_at_the_end()
        yield from self._jobs_at_the_end()
        yield from self._holds_at_the_end()
        yield from self._patience_at_the_end()
        yield from self._nodes_at_the_end()

    # Jobs

    def _ends(self, job):
        """By rank, how each replica that was running before the plan has ended; None if it hasn't."""
        attempt = self.records[job].attempt
        return [
            self.reported.get((attempt.serial, rank)) if each.node in self.nodes else "gone"
            for rank, each in enumerate(attempt.placements)
        ]

    def _leave(self, run, reason):
        self.cluster.remove(run)
        if reason == "idle":
            self.stopped_idle[run.job] = self.records[run.job]
        ends = [] if run.job in self.started else self._ends(run.job)
        placements = self.records[run.job].attempt.placements if ends else ()
        self._note_folder(run, placements, ends)
        left = [
            p
            for p, end in zip(placements, ends, strict=True)
            if not end and not self.nodes[p.node].report.ready
        ]
        if left:
            self.unconfirmed.add(run.job)
            self.cluster.add(self.cluster.make_run(run.job, run.request, left, run.started_at, run.order))
        elif (ends and all(end == "succeeded" for end in ends)) or reason in (None, "failed", "timeout"):
            job = self.desired.jobs.get(run.job)
            again = job and job.restart != "never" and (job.restart == "always" or set(ends) != {"succeeded"})
            unlucky = {"refused", "vanished", "gone"}.intersection(ends)
            (self.undecided if again or unlucky else self.finished).add(run.job)

    def _note_folder(self, run, placements, ends):
        """Only of a job that this plan stops is it plain how long it ran."""
        folders, names = self.cluster.folders, tuple(each.node for each in placements)
        if ends and not any(ends) and not self.records[run.job].attempt.stop:
            old_names, longest = folders[run.job]
            folders[run.job] = names, max(self.now - run.started_at, longest if names == old_names else 0)
        elif later := self.cluster.later.jobs.get(run.job):
            folders[run.job] = later.folder_on, later.longest_run

    def _waiting(self, job):
        finished = job.id in self.finished and job.run_hash == self._last_hash(job.id)
        finished = finished or self._finished_earlier(job) or self._stays_stopped(job)
        return not (
            (finished and not self.deferrals.is_due(job)) or job.suspend or job.id in self.cluster.runs
        )

    def _stays_stopped(self, job):
        record = self.stopped_idle.get(job.id)
        return bool(record) and (record.uid, self._last_hash(job.id)) == (job.uid, job.run_hash)

    def _deferral(self, job):
        """Why it may ask for nothing yet, as (rule, cause); else None."""
        if self.deferrals.waits_for_its_time(job, job.id in self.finished):
            return "cron", "its time hasn't come"
        if parents := self.deferrals.unmet(job, self.cluster.runs):
            return "after", f"it has to wait for {parents}"
        return None

    def _finished_earlier(self, job):
        """Before it was removed, or before an edit that never ran."""
        record = self.records.get(job.id)
        earlier = [record.before_edit] if record and record.before_edit else []
        for old in self.removed.get(job.id, ()):
            has_retry = (
                old.outcome == "failed" and job.restart == "on-failure" and old.retries < job.max_retries
            )
            earlier += [] if has_retry or job.restart == "always" else [old]
        return any(old.outcome and (old.uid, old.run_hash) == (job.uid, job.run_hash) for old in earlier)

    def _last_hash(self, job):
        return (self.records[job].attempt or self.records[job]).run_hash

    def _backing_off(self, job):
        record, later = self.records.get(job.id), self.cluster.later.jobs.get(job.id)
        if record and record.probation and later and not later.probation:  # mended, so it tries again at once
            return False
        return bool(record and record.run_hash == job.run_hash and (record.not_before or 0) > self.now)

    def _start(self, action):
        cluster, job = self.cluster, self.desired.jobs.get(action.job)
        if job is None or not self._waiting(job) or self._backing_off(job):
            yield "life", "the job isn't waiting to start"
            return
        if deferral := self._deferral(job):
            yield deferral
        terms, request = job.terms, job.terms.request
        nodes = [self.nodes[placement.node] for placement in action.placements]
        if len(nodes) != terms.replicas:
            yield "gang", f"it has {terms.replicas} replicas"
        if len({node.group for node in nodes}) > 1:
            yield "gang", "it spans quota groups"
        if terms.same_label and len({node.labels.get(terms.same_label) for node in nodes}) > 1:
            yield "gang", f"its nodes differ in {terms.same_label}"
        if (home := cluster.home(job)) and home != sorted(node.name for node in nodes):
            yield "checkpoint", f"its checkpoint is on {home}"
        yield from self._with_its_folder(job, action, nodes)
        order = self.last_serial + 1 + self.position
        run = cluster.make_run(job.id, request, action.placements, self.now, order, cluster.epoch)
        if ceiling := cluster.ceiling(job, run.group, run.charge, [node.name for node in nodes]):
            yield "limit", f"it passes {ceiling}"
        if abs(action.gpus - run.charge) > 0.01:
            yield "charge", f"its charge is {run.charge}"
        yield from self._in_held_room(job, run)
        yield from self._out_of_turn(job, run)
        cluster.add(run)
        self.started.add(job.id)
        if cause := overlent(cluster, run):
            yield "lent", cause
        if job.id in self.displacements:
            self.displacements[job.id].run = run
        for node, placement in zip(nodes, action.placements, strict=True):
            if objection := cluster.objection(job, node):
                yield objection[0], f"{node.name}: {objection[1]}"
            if not len(set(placement.gpus)) == len(placement.gpus) == request.gpus:
                yield "gang", f"a replica needs {request.gpus} distinct GPUs"
            if node.barred.intersection(placement.gpus):
                yield "booked twice", f"{node.name}: a GPU is disabled, faulty or somebody else's"
            if (
                request.mig_profile
                and not objection
                and node.instances[placement.instance] != request.mig_profile
            ):
                yield "policy", "the instance has another profile"
            if over := node.overbooked(request, placement):
                yield "booked twice", f"{node.name}: {', '.join(over)}"

    def _with_its_folder(self, job, action, nodes):
        """A folder that has to move is fetched from where it is, or the plan says why not."""
        cluster, names = self.cluster, [node.name for node in nodes]
        if job.launch.upload and any(node.report.has_old_agent for node in nodes):
            yield "folder", "an agent is too old to fetch its upload"
        record = self.records.get(job.id)
        is_plain = record and not (record.attempt and (record.attempt.stop or any(self._ends(job.id))))
        if is_plain and job.id not in self.started and job.id in cluster.later.jobs and job.uid == record.uid:
            had = [each.node for each in record.attempt.placements] if record.attempt else record.folder_on
            had = record.folder_on if record.attempt and record.attempt.folder_from else had
            away = {old for old, new in zip(had, names, strict=False) if old != new}
            if not away.issuperset(action.folder_from):
                yield "folder", f"its folder is on {had}"
            if all(node.report.working_folders == "move" for node in nodes):
                if away != set(action.folder_from) and not action.folder_left:
                    yield "folder", f"its folder on {sorted(away)} is left behind unsaid"
                is_heard = cluster.can_follow(job, away) and not any(
                    self.nodes[n].report.silent_since for n in away
                )
                if action.folder_left and is_heard:
                    yield "folder", "its folder could have followed it"
        if action.folder_left:
            cluster.unmovable.discard(job.id)

    def _out_of_turn(self, job, run):
        """No teammate who uses less is left waiting with a job that is just like it.

        Where jobs stop or have room promised, starts are not listed in the order in which they were decided.
        """
        cluster, records = self.cluster, self.records.values()
        if self.stops_jobs or any(each.claim or (each.attempt and each.attempt.stop) for each in records):
            return
        used = Counter()
        for each in cluster.runs_of[job.project].values():
            if each.group == run.group and bool(each.charge) == bool(run.charge):
                used[self.desired.jobs[each.job].owner if each.job in self.desired.jobs else ""] += (
                    each.charge or 1
                )
        for other in (self.desired.jobs[each.job] for each in self.plan.pending):
            record = cluster.later.jobs.get(other.id)
            is_new = record and not (record.attempts or other.launch.secrets or other.max_parallel)
            is_alike = (other.project, other.terms) == (job.project, job.terms)
            is_ahead = is_new and is_alike and used[other.owner] < used[job.owner]
            if is_ahead and not self._had_a_hold(job) and not self._deferral(other):
                yield "turns", f"{other.id} waits, and its owner uses less"
                return

    def _had_a_hold(self, job):
        record, later = self.records.get(job.id), self.cluster.later.jobs[job.id]
        return bool((record and record.hold) or (later.attempt and later.attempt.was_held))

    def _in_held_room(self, job, run):
        """A job beyond quota may only borrow it. Where jobs are stopped, it may have their room instead."""
        cluster, record, later = self.cluster, self.records.get(job.id), self.cluster.later.jobs.get(job.id)
        if (
            (record and (record.hold or record.claim))
            or not (later and later.attempt)
            or later.attempt.was_held
            or cluster.reservations_for(job.project)
        ):
            return
        if self.stops_jobs or any(
            cluster.used[name, run.group] + run.charge <= cluster.quota(name, run.group) > 0
            for name in cluster.path(job.project)
        ):
            return
        for holder, hold in self.holds.items():
            other, before = self.desired.jobs[holder], self.records.get(holder)
            if other.project == job.project or not before or before.hold != hold:
                continue
            if later.first_seen <= before.first_seen:
                continue  # it may have had a hold of its own for a moment, and the older job's goes first
            there = (cluster.runs[each] for name in hold.nodes for each in self.nodes[name].jobs)
            active = {
                project for project, serial in cluster.later.last_starts.items() if serial > hold.serial
            }
            if any(each.project in active and cluster.quota(each.project, each.group) for each in there):
                continue  # a project within quota may keep needing the room, which would then idle in vain
            left = {name: self.nodes[name].emptied() for name in hold.nodes}
            for placement in run.placements:
                if placement.node in left:
                    left[placement.node].book(run, placement, 1)
            if all(
                left[name].room_for(other.terms.request, n) == n for name, n in Counter(hold.nodes).items()
            ):
                continue
            if not (job.terms.preemptible or job.terms.timeout):
                yield "hold", f"it takes the room of {holder}, and can't be displaced"
            elif holder not in later.attempt.yields_to:
                yield "hold", f"it takes the room of {holder}, and doesn't yield to it"

    def _causes_to_stop(self, run):
        job = self.desired.jobs.get(run.job)
        if job is None:
            return {"removed", "failed", "lost"}
        nodes = [self.nodes[placement.node] for placement in run.placements]
        tolerations = self.desired.cluster.default_tolerations + job.terms.tolerations
        attempt = None if run.job in self.started else self.records[run.job].attempt
        edited = [term for term in job.terms.constraints if attempt and str(term) not in attempt.constraints]
        ends = self._ends(run.job) if attempt else []
        causes = {
            "suspended": job.suspend,
            "changed": (attempt and attempt.run_hash != job.run_hash)
            or any(not satisfied(term, self._coming_labels(node)) for term in edited for node in nodes),
            "failed": "exited" in ends or "refused" in ends,
            "lost": "gone" in ends or "vanished" in ends,
            "timeout": job.terms.timeout is not None and self.now >= run.started_at + job.terms.timeout,
            "taint": any(
                taint[2] == "NoExecute" and not tolerated(taint, tolerations)
                for n in nodes
                for taint in n.taints
            ),
        }
        return {cause for cause, holds in causes.items() if holds}

    def _stop(self, action):
        cluster, run = self.cluster, self.cluster.runs.get(action.job)
        if run is None and action.reason == "lost" and "gone" in self._ends(action.job):
            return
        if run is None or run.job in self.unconfirmed:
            yield "life", "the job isn't running"
            return
        at_risk = action.gpus * cluster.seconds_at_risk(run) / 3600
        if abs(action.gpu_hours - at_risk) > 0.001:
            yield "work at risk", f"it has {at_risk} GPU-hours at risk"
        if action.reason in ("reclaim", "priority", "idle"):
            yield from self._displace(action, run)
        elif action.reason == "drain":
            draining = [node for each in run.placements if (node := self.nodes[each.node]).cordoned]
            if not draining:
                yield "wrong stop", "none of its nodes is cordoned"
            elif all(node.waits_for_window for node in draining):
                yield "window", "it is closed"
            elif cluster.protected(run) and not any(map(self._may_evict, draining)):
                yield "wrong stop", "it isn't preemptible, and the drain may not evict it"
        elif action.reason not in self._causes_to_stop(run):
            yield "wrong stop", "that isn't so"
        self._leave(run, action.reason)
        if displacement := self.displacements.get(action.claimant):
            names = {each.node for victim in displacement.victims for each in victim.placements}
            displacement.cleared = {name: copy.copy(self.nodes[name]) for name in names}

    def _may_evict(self, node):
        since = node.record.since if node.record and node.record.phase == "draining" else self.now
        return any(
            r.on_timeout == "evict" and self.now >= since + r.drain_timeout for r in self._rollouts(node)
        )

    def _displace(self, action, victim):
        cluster = self.cluster
        if victim.job in self.started:
            yield "wasted stop", "this plan started it"
        if cause := forbidden(cluster, action, victim):
            yield "unfair", cause
        if not all(self.nodes[each.node].report.ready for each in victim.placements):
            yield "unfair", "it has a replica on a silent node"
        if (claimant := self.desired.jobs.get(action.claimant)) and cluster.on_probation(claimant):
            yield "probation", f"{claimant.id} may take only free room"
        cluster.displaced.add(victim.job)
        if action.claimant not in self.displacements:
            promised = filter(None, map(self._coming_run, self.displacements))
            open_nodes = {name for name, node in self.nodes.items() if node.in_service}
            used = shifted(cluster, cluster.used, come=promised)
            views = [used, shifted(cluster, used, self._losses_before_its_start(action.claimant))]
            run = cluster.reservations and self._coming_run(action.claimant)
            is_reserved = bool(run) and is_by_reservation(cluster, run, [victim])
            self.displacements[action.claimant] = Displacement(
                action.claimant, views, open_nodes, is_reserved
            )
        self.displacements[action.claimant].victims.append(victim)

    def _losses_before_its_start(self, claimant):
        """Of its project, to others. A claimant that was moved is listed late, so these may have come first."""
        project = claimant.split("/")[0]
        for action in self.plan.actions[self.position :]:
            if _kind(action) == "start" and action.job == claimant:
                return
            taker = getattr(action, "claimant", "").split("/")[0]
            if taker not in ("", project) and (run := self.cluster.runs_of[project].get(action.job)):
                yield run

    def _judge_displacements(self):
        claimants = set(self.displacements)
        if done := [name for name, each in self.displacements.items() if each.run]:
            later = {
                action.job: None
                for action in self.plan.actions[self.position + 1 :]
                if _kind(action) == "start"
                and any(self.nodes[each.node].cordoned for each in action.placements)
            }
            awaited = [self._coming_run(job) for job in later if job not in self.cluster.runs]
            waiting = (self.desired.jobs[each.job].terms for each in self.plan.pending)
            large_waits = any(each.request.gpus * each.replicas > 1 for each in waiting)
            for name in done:
                closed = self.held_nodes | may_be_kept_from(self.cluster, self.desired.jobs[name])
                yield from judge(
                    self.cluster, self.displacements.pop(name), closed, claimants, awaited, large_waits
                )

    def _coming_run(self, job):
        for action in self.plan.actions[self.position :]:
            if _kind(action) == "start" and action.job == job:
                return self.cluster.make_run(
                    job, self.desired.jobs[job].terms.request, action.placements, 0, 0
                )
        return None

    def _jobs_at_the_end(self):
        reasons = {each.job: each.reason for each in self.plan.pending}
        tried = set()
        for job in self.desired.jobs.values():
            if job.id in self.undecided - self.started or job.id in self.unconfirmed:
                continue
            if not self._waiting(job):
                if job.id in reasons:
                    yield "reason", f"{job.id} is listed as pending, and isn't"
                continue
            if not reasons.get(job.id):
                yield "reason", f"{job.id} waits with no reason given"
            record = self.cluster.later.jobs.get(job.id)
            if deferral := self._deferral(job):
                if record and (record.claim or record.hold):
                    yield deferral[0], f"{job.id} has room, though {deferral[1]}"
                continue
            has_a_past = bool(record and (record.attempts or job.launch.secrets))
            shape = job.project, job.terms, job.matrix, has_a_past and job.id
            if shape not in tried and not self._backing_off(job):
                tried.add(shape)
                for rule, message in self._needless_wait(job):
                    yield rule, f"{job.id} {message}, but waits: {reasons.get(job.id)}"
        for run in self.cluster.runs.values():
            if run.job not in self.unconfirmed and (causes := self._causes_to_stop(run)):
                yield "life", f"{run.job} runs on, though {causes}"

    def _needless_wait(self, job):
        cluster, nodes = self.cluster, list(self.nodes.values())
        if on_probation := cluster.on_probation(job):
            others = [node for node in nodes if node.name not in cluster.refusers(job)]
            if any(
                not cluster.objection(job, n) and n.emptied().room_for(job.terms.request, 1) for n in others
            ):
                nodes = others
        held = {name for holder, hold in self.holds.items() if holder != job.id for name in hold.nodes}
        kept = may_be_kept_from(cluster, job)
        if room := cluster.fits(job, [node for node in nodes if node.name not in held | kept]):
            yield "idle", f"fits on {room[:3]}"
        elif not on_probation and (room := reserved_room(cluster, job)):
            yield "reserved", f"fits in its reservation on {room[:3]}"
        elif not on_probation and (room := self._idle_room(job, held | kept)):
            yield "idle job", f"would fit on {room[:3]} without the idle jobs there"
        elif job.terms.replicas == 1 and not on_probation:
            first = (hold for holder, hold in self.holds.items() if self._goes_first(holder, job))
            closed = cluster.refusers(job).union(kept, *(hold.nodes for hold in first))
            others = (runs for project, runs in cluster.runs_of.items() if project != job.project)
            hopeful = held.union(at.node for runs in others for run in runs.values() for at in run.placements)
            for name in cluster.home(job) or sorted(hopeful):
                if name not in closed and (gone := owed_room(cluster, job, self.nodes[name])) is not None:
                    yield "quota", f"is within quota, and would fit on {name} without {gone}"
                    return

    def _idle_room(self, job, closed):
        closed = closed | self.cluster.refusers(job)
        return idle_room(self.cluster, job, [node for node in self.nodes.values() if node.name not in closed])

    def _goes_first(self, holder, job):
        """Whether the holder is older than the job, and within quota where the two are compared.

        A teammate's job only has to fit in the whole quota.
        """
        cluster, hold, other = self.cluster, self.holds[holder], self.desired.jobs.get(holder)
        if other is None or holder == job.id:
            return False
        if other.project == job.project:
            is_older = other.terms.priority >= job.terms.priority
        else:
            is_older = cluster.later.jobs[holder].first_seen <= cluster.later.jobs[job.id].first_seen
        usable = (node for node in self.nodes.values() if node.group == hold.group and node.hardware.gpus)
        least = min((cluster.run_on(other, [node.name]).charge for node in usable), default=0)
        is_teammate = other.project == job.project and other.owner != job.owner
        if (
            is_older
            and is_teammate
            and least * other.terms.replicas <= cluster.quota(job.project, hold.group)
        ):
            return True
        return is_older and any(
            cluster.used[name, hold.group] + least * other.terms.replicas
            <= cluster.quota(name, hold.group)
            > 0
            for name in cluster.path(other.project)
        )

    def _holds_at_the_end(self):
        pending, holding = {each.job for each in self.plan.pending}, set()
        for holder, hold in self.holds.items():
            if holder not in pending or not all(self.nodes[name].in_service for name in hold.nodes):
                yield "hold", f"{hold} is for {holder}, which can't use it"
                continue
            job = self.desired.jobs[holder]
            if self.cluster.on_probation(job):
                yield "probation", f"room is held for {holder}"
            if (job.project, hold.group) in holding:
                yield "hold", f"{job.project} has two holds in {hold.group}"
            holding.add((job.project, hold.group))

    def _patience_at_the_end(self):
        cluster = self.cluster
        before, after = (each.counters.shares.below_since for each in (cluster.records, cluster.later))
        pending = (self.desired.jobs[each.job] for each in self.plan.pending)
        waiting = {name for job in pending if not self._deferral(job) for name in cluster.path(job.project)}
        for key, since in after.items() if after is not before else ():
            if since not in (before.get(key), self.now):
                yield "patience", f"{key} hasn't been below its share since {since}"
            if key.split("/")[1] not in waiting:
                yield "patience", f"{key} counts as below its share, and has no job waiting"

    # Nodes

    def _rollouts(self, node):
        pools = [self.desired.pools.get(node.pool), node.wanted]
        kept = [node.record.rollout] if node.record and node.pool not in self.desired.pools else []
        return [pool.rollout for pool in pools if pool] + kept

    def _cordon(self, action):
        node = self.nodes[action.node]
        if node.cordoned:
            yield "order", "it is cordoned already"
        leaving = node.pool and not node.matches
        if not (node.state != "active" or node.needs_transition or leaving):
            yield "order", "nothing calls for it"
        elif node.state == "active" and node.waits_for_window:
            yield "window", "it is closed"
        was_in_service = node.state == "active" and node.report.ready and (node.pool or node.foreign)
        node.cordoned, self.stage[node.name] = True, "cordoned"
        if was_in_service:
            for pool in {node.pool, node.wanted.name if node.wanted else ""} - {""}:
                yield from self._over_budget(pool, node)

    def _over_budget(self, pool, node):
        def pools_of(each):
            return each.record and each.record.pool, each.wanted and each.wanted.name

        members = [each for each in self.nodes.values() if pool in pools_of(each)]
        out = [
            each.name
            for each in members
            if (each.pool == pool or each is node)
            and each.state == "active"
            and (each.cordoned or not each.report.ready or (each.closed and not node.failed_checks))
        ]
        rollout = self.desired.pools[pool].rollout if pool in self.desired.pools else node.record.rollout
        if len(out) > (most := most_unavailable(rollout, len(members))):
            yield "budget", f"{out} of {pool} are out of service, and {most} may be"

    def _drain(self, action):
        node = self.nodes[action.node]
        if not node.cordoned:
            yield "order", "it isn't cordoned"
        # A node that leaves its last pool with nothing to undo gets no reset, so others' work may stay.
        is_plain = node.schedule == "default" and not node.dirty and not (node.policy and node.policy.reset)
        foreign = [] if is_plain and not node.matches else node.foreign
        if node.jobs or foreign or not node.report.ready:
            yield "order", f"it is silent, or still has {[*node.jobs, *foreign]}"
        self.stage[node.name] = "drained"

    def _reset(self, action):
        node = self.nodes[action.node]
        if self.stage[node.name] != "drained":
            yield "order", "it isn't drained"
        self.was_reset.add(node.name)
        if node.waits_for_window:
            yield "window", "it is closed"
        if node.foreign:
            yield "order", f"it still has {node.foreign}"
        if action.new != (node.wanted.policy.schedule if node.wanted else "default"):
            yield "order", "that isn't its pool's policy"
        self._set_up(node, node.wanted and node.wanted.policy, node.wanted and node.wanted.maintenance)

    def _mend(self, node):
        """A plan assumes that a node's checks pass after its reset."""
        if node.report.ready:
            node.failed_checks, node.check_results = set(), ()

    def _set_up(self, node, policy, maintenance):
        node.policy, node.schedule, node.dirty = policy, policy.schedule if policy else "default", False
        node.maintenance = maintenance.id if maintenance else node.maintenance

    def _relabel(self, action):
        node = self.nodes[action.node]
        key = self.desired.cluster.schedule_label
        if action.set.get(key, node.schedule) != node.schedule or key in action.remove:
            yield "order", f"its policy is {node.schedule}"
        node.set_labels = {k: v for k, v in node.set_labels.items() if k not in action.remove} | action.set
        node.taints -= set(map(taint_from_text, action.remove_taints))
        node.taints |= set(map(taint_from_text, action.add_taints))
        self._follow_checks(node)
        node.pool = action.pool or ""
        if node.wanted and not node.needs_transition:
            self.cluster.regroup(node, node.wanted.quota_group)

    def _uncordon(self, action):
        node = self.nodes[action.node]
        label = node.set_labels.get(self.desired.cluster.schedule_label, "default")
        if (
            not node.cordoned
            or (node.dirty and not node.waits_for_window)
            or (node.state != "active" and node.wanted)
            or label != node.schedule
        ):
            yield "order", "it isn't ready to return"
        node.cordoned, self.stage[node.name] = False, "open"
        self._follow_checks(node)

    def _follow_checks(self, node):
        if node.name in self.was_reset:
            self.was_reset.remove(node.name)
            self._mend(node)
            close_failing_nodes(self.desired, self.nodes)

    def _checks_at_the_end(self):
        close_failing_nodes(self.desired, self.nodes)
        for name, record in self.after.records.nodes.items() if self.after else ():
            if name in self.nodes and record.closed_by_checks != self.nodes[name].closed:
                yield "health", f"{name} should be {'open' if record.closed_by_checks else 'closed'}"

    def _nodes_at_the_end(self):
        blocked = Counter(each.node for each in self.plan.blocked if each.reason)
        for each in self.plan.blocked:
            if "waits for its window" in each.reason and not self.nodes[each.node].waits_for_window:
                yield "window", f"{each.node} has no window to wait for"
        for name, node in self.nodes.items():
            if name not in blocked and (problem := self._unfinished(node)):
                yield "unfinished", f"{name} isn't listed as blocked, but {problem}"

    def _coming_labels(self, node):
        """One commit may change a node's label and a job's constraint together."""
        at_once = node.wanted and not node.needs_transition
        return node.own_labels | node.wanted_labels(self.desired.cluster) if at_once else node.labels

    def _unfinished(self, node):
        pool = node.wanted
        if len(node.matches) > 1:
            return "it matches two pools"
        if pool is None:
            return "it is still ours" if node.pool or node.cordoned or node.jobs or node.taints else ""
        have = node.pool, node.set_labels, node.taints, node.cordoned, node.needs_transition
        want = (
            pool.name,
            node.wanted_labels(self.desired.cluster),
            node.wanted_taints(),
            node.state != "active",
            False,
        )
        if node.state == "drained" and node.jobs:
            return "it still runs jobs"
        return f"it has {have}, not {want}" if have != want else ""
