"""The checker's own picture of a cluster: who runs where, and what would still fit.

It reads the model's values but calls none of their logic, so that a mistake there can't hide itself.
"""

import copy
import fnmatch
import hashlib
import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from tests.support.checker_time import is_open

MILLION = 10**6
SI = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}


def _magnitude(text, kind):
    if kind.name == "version":
        if not re.fullmatch(r"v?\d+(\.\d+)*", text):
            return None
        return [*map(int, text.lstrip("v").split(".")), *[0] * 8][:8]
    if kind.name == "quantity":
        found = re.fullmatch(r"([\d.]+) ?([a-z]*)", text.lower())
        return found and Fraction(found[1]) * SI.get((found[2] or kind.unit.lower())[:1], 1)
    pattern = r"[+-]?\d+(\.\d+)?" if kind.name == "number" else r"[+-]?\d+"
    return Fraction(text) if re.fullmatch(pattern, text) else None


def satisfied(term, labels):
    value = labels.get(term.key)
    if term.operator in ("exists", "absent"):
        return (value is not None) == (term.operator == "exists")
    if term.operator in ("in", "notin"):
        return (value in term.values) == (term.operator == "in")
    have = None if value is None else _magnitude(value, term.type)
    if have is None:
        return False
    bound = _magnitude(term.values[0], term.type)
    return "=" in term.operator if have == bound else (have > bound) == (">" in term.operator)


def tolerated(taint, tolerations):
    key, value, effect = taint
    return any(
        (not each.key or each.key == key)
        and (each.value is None or each.value == value)
        and (each.effect is None or each.effect == effect)
        for each in tolerations
    )


def taint_from_text(text):
    rest, effect = text.rsplit(":", 1)
    key, _, value = rest.partition("=")
    return key, value, effect


def schedules_for(request):
    if request.mig_profile:
        return {"mig"}
    if request.gpu_compute:
        return {"core_mem"}
    if request.gpu_memory or request.gpu_memory_share:
        return {"share", "cgpu"}
    return {"default", "topology"} if request.gpus else None


def has_outside_storage(launch):
    if launch.image:
        return any(not mount.read_only for mount in launch.mounts)
    return launch.workdir.startswith("/")


def lacks_a_secret(job, known):
    """A snapshot lists secrets by a hash of their project and name."""
    if known.secrets is None or known.has_unlisted_secrets:
        return False
    texts = (json.dumps([job.project, name], separators=(",", ":")) for name in job.launch.secrets.values())
    hashes = (hashlib.sha256(text.encode()).hexdigest() for text in texts)
    return not all(any(each.startswith(key) for key in known.secrets) for each in hashes)


def is_out_of_bounds(request, known):
    return any(
        not each.least <= getattr(request, each.resource) <= (math.inf if each.most is None else each.most)
        for each in known.bounds
        if each.resource != "gpus" or schedules_for(request) == {"default", "topology"}
    )


def _is_unmovable(job, observed):
    """What its replicas say of its working folder is newer than its record."""
    record = observed.records.jobs[job]
    serial = record.attempt and record.attempt.serial
    replicas = (
        each for report in observed.nodes.values() for each in report.replicas if each.serial == serial
    )
    said = [each.folder_stays for each in replicas if each.folder_stays is not None]
    return any(said) or (record.folder_stays and not (said and len(said) == len(record.attempt.placements)))


class Spot(NamedTuple):
    node: str
    gpus: tuple
    instance: int = 0


@dataclass(frozen=True, eq=False)
class Run:
    job: str
    request: object
    placements: tuple
    started_at: float
    order: float  # rises with each start
    group: str
    charge: Fraction
    epoch: int | None = None  # of the news that it started after; None where that isn't known
    was_held: bool = False
    yields_to: tuple = ()

    @property
    def project(self):
        return self.job.split("/")[0]


class ReservedUse(NamedTuple):
    added: Counter  # to the quota of (project or department, group)
    added_firm: Counter  # the part of that for jobs that aren't preemptible
    unused: Counter  # by reservation
    covered: set  # jobs
    users: set  # those, and jobs that are covered in part


class ReplayedNode:
    def __init__(self, name, report, record, desired, now):
        self.name, self.report, self.record = name, report, record
        self.hardware = report.hardware
        self.own_labels = report.hardware.detected_labels() | report.labels
        self.settings = desired.nodes.get(name)
        self.state = self.settings.state if self.settings else "active"
        self.matches = [] if report.retired else [p for p in desired.pools.values() if self._is_in(p)]
        self.wanted = self.matches[0] if len(self.matches) == 1 else None
        self.set_labels = dict(record.labels if record else report.carried_labels)
        self.taints = {(t.key, t.value, t.effect) for t in record.taints} if record else set()
        self.pool = record.pool if record else ""
        self.cordoned = bool(record and record.cordoned)
        self.closed = bool(record and record.closed_by_checks)
        self.failed_checks = {each.name for each in record.failed_checks} if record else set()
        self.check_results = report.checks or ()
        self.policy = record.policy if record else None  # None: known by its label alone
        self.schedule = (
            record.policy.schedule
            if record
            else self.set_labels.get(desired.cluster.schedule_label, "default")
        )
        self.maintenance = record.maintenance_id if record else ""
        self.dirty = bool(record and record.dirty is not None)
        self.group = record.group if record else "default"
        disabled = self.settings.disabled_gpus if self.settings else ()
        rules = self.wanted or record
        ignored = rules.rollout.ignore_processes if rules else ()
        self.foreign = [
            process
            for process in report.foreign
            if not any(fnmatch.filter((process.name, process.name.split("/")[-1]), each) for each in ignored)
        ]
        self.broken = {
            index
            for index, gpu in enumerate(self.hardware.gpus)
            if gpu.fault or index in disabled or gpu.uuid in disabled
        }
        self.barred = self.broken | {process.gpu for process in self.foreign}
        pools = desired.pools.get(self.pool), self.wanted
        window = next((pool.rollout.window for pool in pools if pool and pool.rollout.window), None)
        has_begun = record is not None and record.phase != "steady"
        self.keeps_to_closed_window = bool(
            window
            and not is_open(window, desired.cluster.time_zone, now)
            and not (has_begun or self.state == "drained")
            and (self.pool or self.foreign or report.guests)  # a new node that is empty has nothing to lose
        )
        self.cpu = self.memory = 0
        self.booked = Counter()  # (GPU, "memory" | "compute" | an instance) -> the fraction taken
        self.jobs = Counter()

    def __copy__(self):
        other = object.__new__(ReplayedNode)
        other.__dict__ = self.__dict__ | {"booked": Counter(self.booked), "jobs": Counter(self.jobs)}
        return other

    def emptied(self):
        other = copy.copy(self)
        other.cpu, other.memory, other.booked, other.jobs = 0, 0, Counter(), Counter()
        return other

    def wanted_labels(self, cluster):
        pool = self.wanted
        labels = cluster.labels | pool.labels | (self.settings.labels if self.settings else {})
        labels[cluster.schedule_label] = pool.policy.schedule
        return labels | ({cluster.placement_label: pool.policy.placement} if pool.policy.placement else {})

    def wanted_taints(self):
        stated = (*self.wanted.taints, *(self.settings.taints if self.settings else ()))
        return set({(t.key, t.effect): (t.key, t.value, t.effect) for t in stated}.values())

    def as_wanted(self, cluster):
        """Empty, and as the repo wants it."""
        other, pool = self.emptied(), self.wanted
        other.set_labels, other.taints = self.wanted_labels(cluster), self.wanted_taints()
        other.policy, other.schedule, other.group = pool.policy, pool.policy.schedule, pool.quota_group
        other.barred = self.broken
        return other

    def _is_in(self, pool):
        if pool.selector is not None and all(satisfied(term, self.own_labels) for term in pool.selector):
            return True
        return any(fnmatch.fnmatchcase(self.name, pattern) for pattern in pool.nodes)

    @property
    def labels(self):
        return self.own_labels | self.set_labels

    @property
    def in_service(self):
        return bool(self.pool and self.wanted and self.report.ready and self.state == "active") and not (
            self.cordoned or self.dirty or self.closed
        )

    @property
    def needs_transition(self):
        if self.wanted is None:
            return False
        goal, maintenance = self.wanted.policy, self.wanted.maintenance
        if (
            self.dirty
            or self.schedule != goal.schedule
            or (maintenance and maintenance.id != self.maintenance)
        ):
            return True
        fields = ("compute_policy", "mig_profiles", "setup")
        return bool(self.policy) and any(getattr(self.policy, f) != getattr(goal, f) for f in fields)

    @property
    def waits_for_window(self):
        return self.keeps_to_closed_window and (self.needs_transition or not self.wanted)

    @property
    def instances(self):
        policy = self.policy or (self.wanted and self.wanted.policy)
        return policy.mig_profiles if policy else ()

    def needs(self, request, gpu, instance):
        """What one replica takes of one GPU."""
        if request.mig_profile:
            return {(gpu, instance): 1}
        memory = Fraction(request.gpu_memory, self.hardware.gpus[gpu].memory)
        memory += Fraction(request.gpu_memory_share, MILLION)
        return {(gpu, "memory"): memory or 1, (gpu, "compute"): Fraction(request.gpu_compute, MILLION)}

    def charge(self, request, gpu):
        if request.mig_profile:
            slices = 4 if "a30" in self.hardware.gpus[gpu].model.lower() else 7
            return Fraction(int(request.mig_profile.split("g")[0]), slices)
        return max(self.needs(request, gpu, None).values())

    def beyond_share(self, run):
        """Whether it holds more CPU here, and more memory, than goes with its GPUs."""
        here = [each for each in run.placements if each.node == self.name]
        gpus = sum(self.charge(run.request, gpu) for each in here for gpu in each.gpus)
        part = Fraction(gpus, len(self.hardware.gpus)) if self.hardware.gpus else 1
        return (
            len(here) * run.request.cpu > part * self.hardware.cpu,
            len(here) * run.request.memory > part * self.hardware.memory,
        )

    def book(self, run, placement, sign, only_gpus=False):
        if not only_gpus:
            self.cpu += sign * run.request.cpu
            self.memory += sign * run.request.memory
        self.jobs[run.job] += sign
        self.jobs = +self.jobs
        for gpu in placement.gpus:
            for key, amount in self.needs(run.request, gpu, placement.instance).items():
                self.booked[key] += sign * amount

    def overbooked(self, request, placement):
        """Which of the things that this replica takes are booked past their size."""
        over = [
            f"GPU {g} ({what})"
            for (g, what), taken in self.booked.items()
            if taken > 1 and g in placement.gpus
        ]
        over += ["CPU"] * bool(request.cpu and self.cpu > self.hardware.cpu)
        return over + ["memory"] * bool(request.memory and self.memory > self.hardware.memory)

    def room_for(self, request, most):
        """How many more replicas fit, up to `most`."""
        if self.report.max_replicas is not None:
            most = min(most, self.report.max_replicas - sum(self.jobs.values()))
        if request.cpu:
            most = min(most, (self.hardware.cpu - self.cpu) // request.cpu)
        if request.memory:
            most = min(most, (self.hardware.memory - self.memory) // request.memory)
        if most <= 0 or not request.gpus:
            return max(most, 0)
        gpus = [gpu for gpu in range(len(self.hardware.gpus)) if gpu not in self.barred]
        if request.mig_profile:
            slots = [at for at, profile in enumerate(self.instances) if profile == request.mig_profile]
            return min(most, sum(not self.booked[gpu, at] for gpu in gpus for at in slots))
        turns = [
            max(
                0,
                min(
                    math.floor((1 - self.booked[key]) / n)
                    for key, n in self.needs(request, gpu, 0).items()
                    if n
                ),
            )
            for gpu in gpus
        ]
        if request.gpus == 1:
            return min(most, sum(turns))
        count = 0  # a replica's GPUs are distinct, and binpack gives it the fullest
        while count < most and len(turns := sorted(filter(None, turns))) >= request.gpus:
            turns = [each - (at < request.gpus) for at, each in enumerate(turns)]
            count += 1
        return count


class ReplayedCluster:
    def __init__(self, desired, observed, now=0, after=None):
        self.desired, self.records, self.now = desired, observed.records, now
        self.settings, self.prerequisites = desired.cluster.fair_share, observed.prerequisites
        self.keeps_folders = not observed.prerequisites.loses_folders
        self.later = (after or observed).records
        # A plan takes in all of its news before it decides anything.
        self.epoch = self.later.counters.epoch if after else math.nan
        self.weight_factors = [each.counters.shares.weight_factors for each in (self.later, self.records)]
        self.displaced = {
            job for job, record in self.records.jobs.items() if record.displaced_in == self.epoch
        }
        self.folders = {job: (r.folder_on, r.longest_run) for job, r in self.records.jobs.items()}
        self.unmovable = {job for job in self.records.jobs if _is_unmovable(job, observed)}
        self.nodes = {
            name: ReplayedNode(name, report, observed.records.nodes.get(name), desired, now or observed.at)
            for name, report in observed.nodes.items()
        }
        self.reservations = [each for each in desired.reservations.values() if each.end > now]
        self._reserved_use = None, None
        self.runs = {}
        self.runs_of = defaultdict(dict)  # by project
        self.used = Counter()  # (project or department, group)
        self.firm = Counter()  # the same, of jobs that aren't preemptible
        self.parallel = Counter()  # by matrix

    def path(self, project):
        """From the top department down."""
        known = self.desired.projects.get(project)
        return [*self.path(known.parent), project] if known and known.parent else [project]

    def matching(self, reservation):
        return {
            name
            for name, node in self.nodes.items()
            if (node.pool or node.wanted)
            and all(satisfied(term, node.labels) for term in reservation.constraints)
        }

    def reserved_use(self):
        """Jobs that aren't preemptible use a reservation first, and then the oldest."""
        matching = {each.name: self.matching(each) for each in self.reservations if each.start <= self.now}
        if self._reserved_use[0] == (key := (matching, list(self.runs.values()))):
            return self._reserved_use[1]
        use, counted = ReservedUse(Counter(), Counter(), Counter(), set(), set()), Counter()
        runs = sorted(self.runs.values(), key=lambda run: (self._is_preemptible(run), run.order))
        in_force = (each for each in self.reservations if each.name in matching)
        for each in sorted(in_force, key=lambda each: (len(matching[each.name]), each.start, each.name)):
            use.unused[each.name] = each.gpus
            for run in runs:
                path = self.path(run.project)
                if each.project in path and all(at.node in matching[each.name] for at in run.placements):
                    part = min(run.charge - counted[run.job], use.unused[each.name])
                    use.unused[each.name] -= part
                    counted[run.job] += part
                    use.added.update({(name, run.group): part for name in path})
                    if not self._is_preemptible(run):
                        use.added_firm.update({(name, run.group): part for name in path})
                    use.users.update([run.job] if part else [])
                    if part and counted[run.job] == run.charge:
                        use.covered.add(run.job)
        self._reserved_use = key, use
        return use

    def reservations_for(self, project):
        return [
            each
            for each in self.reservations
            if each.start <= self.now and each.project in self.path(project)
        ]

    def quota(self, project, group):
        added = self.reserved_use().added[project, group] if self.reservations else 0
        return self.stated_quota(project, group) + added

    def firm_quota(self, project, group):
        added = self.reserved_use().added_firm[project, group] if self.reservations else 0
        return self.stated_quota(project, group) + added

    def stated_quota(self, project, group):
        known = self.desired.projects.get(project)
        return Fraction(known.quota.get(group, 0), MILLION) if known else Fraction(0)

    def is_oversubscribed(self, department, group):
        children = (name for name, each in self.desired.projects.items() if each.parent == department)
        return sum(self.stated_quota(name, group) for name in children) > self.stated_quota(department, group)

    def run_on(self, job, names):
        """The job on these nodes, charged for their dearest GPUs."""
        request, spots = job.terms.request, []
        for node in map(self.nodes.get, names):
            gpus = sorted(range(len(node.hardware.gpus)), key=lambda gpu: -node.charge(request, gpu))
            spots.append(Spot(node.name, tuple(gpus[: request.gpus])))
        return self.make_run(job.id, request, spots, self.now, math.inf)

    def make_run(self, job, request, placements, started_at, order, *history):
        known = tuple(each for each in placements if each.node in self.nodes)
        charge = sum(self.nodes[each.node].charge(request, gpu) for each in known for gpu in each.gpus)
        group = self.nodes[known[0].node].group if known else "default"
        return Run(job, request, known, started_at, order, group, Fraction(charge), *history)

    def add(self, run):
        self.runs[run.job] = self.runs_of[run.project][run.job] = run
        self._book(run, 1)

    def remove(self, run):
        del self.runs[run.job], self.runs_of[run.project][run.job]
        self._book(run, -1)

    def _book(self, run, sign):
        for placement in run.placements:
            self.nodes[placement.node].book(run, placement, sign)
        job = self.desired.jobs.get(run.job)
        for project in self.path(run.project):
            self.used[project, run.group] += sign * run.charge
            if job and not job.terms.preemptible:
                self.firm[project, run.group] += sign * run.charge
        if job and job.matrix:
            self.parallel[job.matrix] += sign

    def regroup(self, node, group):
        runs = [self.runs[job] for job in node.jobs]
        node.group = group
        for run in runs:
            self.remove(run)
            facts = run.request, run.placements, run.started_at, run.order
            self.add(self.make_run(run.job, *facts, run.epoch, run.was_held, run.yields_to))

    def protected(self, run):
        """Not preemptible, and not among the newest that an edit left beyond quota."""
        jobs = self.desired.jobs
        if run.job not in jobs or jobs[run.job].terms.preemptible:
            return False
        top, kept = self.path(run.project)[0], Counter()
        related = (runs for project, runs in self.runs_of.items() if self.path(project)[0] == top)
        for other in sorted(
            (each for runs in related for each in runs.values()), key=lambda each: each.order
        ):
            if other.group == run.group and other.job in jobs and not jobs[other.job].terms.preemptible:
                path = self.path(other.project)
                fits = all(kept[name] + other.charge <= self.firm_quota(name, run.group) for name in path)
                if other.job == run.job:
                    return fits or not run.charge
                kept.update(dict.fromkeys(path, other.charge * fits))
        raise AssertionError(f"{run.job} isn't running")

    def is_idle(self, run):
        """Preemptible, and marked under a timeout at least as long as the one that its project has now."""
        job, record = self.desired.jobs.get(run.job), self.records.jobs.get(run.job)
        if not (job and job.terms.preemptible and record and record.attempt):
            return False
        timeout = self.desired.projects[job.project].idle_timeout
        return record.attempt.serial == run.order and bool(timeout) and record.attempt.idle_for >= timeout

    def on_probation(self, job):
        record = self.later.jobs.get(job.id)
        until = record and record.probation and record.probation.until
        known = self.prerequisites
        return (
            (until or 0) > self.now
            or lacks_a_secret(job, known)
            or is_out_of_bounds(job.terms.request, known)
        )

    def refusers(self, job):
        records = (each.jobs.get(job.id) for each in (self.records, self.later))
        return {name for record in records if record for name in record.refused_by}

    def can_return(self, job, names):
        """Whether these nodes, one for each replica, will ever take the job again."""
        domains = set()
        for name, count in Counter(names).items():
            node, record = self.nodes.get(name), self.later.nodes.get(name)
            if not (node and node.wanted) or node.state == "drained" or (record and record.lost):
                return False
            node = node.as_wanted(self.desired.cluster)
            if self._mismatch(job, node) or node.room_for(job.terms.request, count) < count:
                return False
            domains.add((node.group, node.labels.get(job.terms.same_label)))
        return len(domains) == 1

    def can_follow(self, job, names):
        """Whether its working folder can leave these nodes."""
        records = [self.later.nodes.get(name) for name in names]
        return (
            job.id not in self.unmovable
            and all(
                name in self.nodes and self.nodes[name].report.working_folders != "stay" for name in names
            )
            and not any(record and record.lost for record in records)
        )

    def has_checkpoints(self, run):
        """Ones that it could get back to."""
        job, record = self.desired.jobs.get(run.job), self.records.jobs.get(run.job)
        if not (job and job.terms.checkpoint_every):
            return False
        attempt = record and record.attempt and record.attempt.serial == run.order and record.attempt
        if attempt and attempt.run_hash != job.run_hash:
            return False
        names = [each.node for each in (attempt or run).placements]
        is_in_reach = self.can_follow(job, names) or self.can_return(job, names)
        return has_outside_storage(job.launch) or (self.keeps_folders and is_in_reach)

    def seconds_at_risk(self, run):
        age = max(self.now - run.started_at, 0)
        return (
            min(age, self.desired.jobs[run.job].terms.checkpoint_every) if self.has_checkpoints(run) else age
        )

    def home(self, job):
        """The nodes that it waits for, as only they have its checkpoint; else empty."""
        names, longest_run = self.folders.get(job.id, ((), 0))
        every = job.terms.checkpoint_every
        if not (every and self.keeps_folders) or longest_run < every or has_outside_storage(job.launch):
            return []
        if self.can_follow(job, names) and not any(self.nodes[name].report.silent_since for name in names):
            return []
        return sorted(names) if len(names) == job.terms.replicas and self.can_return(job, names) else []

    def objection(self, job, node):
        """Why the job may not start on the node however empty it is, as (rule, cause); else None."""
        if not node.in_service:
            return "cordon", "it is out of service"
        if node.needs_transition and not (job.terms.preemptible or node.waits_for_window):
            return "policy", "it waits for a transition"
        return self._mismatch(job, node)

    def _mismatch(self, job, node):
        cluster, terms, labels = self.desired.cluster, job.terms, node.labels
        for term in (*cluster.default_constraints, *terms.constraints):
            if not satisfied(term, labels):
                return "constraint", f"it fails {term}"
        if terms.same_label and terms.same_label not in labels:
            return "constraint", f"it has no {terms.same_label}"
        tolerations = cluster.default_tolerations + terms.tolerations
        for taint in node.taints:
            if taint[2] != "PreferNoSchedule" and not tolerated(taint, tolerations):
                return "taint", f"it has the taint {taint}"
        if node.schedule not in (schedules_for(terms.request) or {node.schedule}):
            return "policy", f"its policy is {node.schedule}"
        return None

    def _firm_allowance(self, job, name, group, nodes):
        """The quota for jobs that aren't preemptible, were this one to start on these nodes."""
        if not self.reservations:
            return self.stated_quota(name, group)
        others = self.runs
        self.runs = others | {job.id: self.run_on(job, nodes)}
        quota, self.runs = self.firm_quota(name, group), others
        return quota

    def _is_preemptible(self, run):
        return run.job not in self.desired.jobs or self.desired.jobs[run.job].terms.preemptible

    def ceiling(self, job, group, charge, nodes):
        """Which limit another `charge` of this job on these nodes would pass; empty if none."""
        if job.max_parallel is not None and self.parallel[job.matrix] >= job.max_parallel:
            return "maxParallel"
        if not charge:
            return ""
        for name in self.path(job.project):
            firm = self.firm[name, group] + charge
            if not job.terms.preemptible and firm > self._firm_allowance(job, name, group, nodes):
                return f"{name}'s quota for jobs that aren't preemptible"
            project = self.desired.projects[name]
            if (self.used[name, group] + charge) * MILLION > project.group_limits.get(group, math.inf):
                return f"{name}'s limit in {group}"
            if project.limit is not None:
                total = sum(amount for (owner, _), amount in self.used.items() if owner == name)
                if (total + charge) * MILLION > project.limit:
                    return f"{name}'s limit"
        return ""

    def fits(self, job, nodes):
        """Nodes among these that could take the whole job now; empty if there are none."""
        terms, request = job.terms, job.terms.request
        found, home = defaultdict(list), Counter(self.home(job))
        for node in nodes:
            most = home[node.name] if home else terms.replicas
            if (room := node.room_for(request, most)) and not self.objection(job, node):
                dearest = max((node.charge(request, g) for g in range(len(node.hardware.gpus))), default=0)
                domain = node.group, node.labels[terms.same_label] if terms.same_label else ""
                found[domain] += [(dearest * request.gpus, node.name)] * room
        for (group, _), slots in found.items():
            chosen = sorted(slots)[: terms.replicas]
            charge, names = sum(cost for cost, _ in chosen), [name for _, name in chosen]
            if len(chosen) == terms.replicas and not self.ceiling(job, group, charge, names):
                return names
        return []
