"""Small random clusters, and the edits and accidents that happen to them."""

import copy
import os
import random
from datetime import UTC, datetime

from reconciler.model import events as e
from reconciler.model.health_checks import checks_of
from reconciler.model.node_reports import CheckResult, ForeignProcess
from reconciler.planning.jobs import requests
from tests.support.clusters import DAY, Lab

POLICIES = {
    "plain": {"schedule": "default"},
    "linked": {"schedule": "topology"},
    "shared": {"schedule": "share", "placement": "spread"},
    "isolated": {"schedule": "cgpu", "hooks": {"setup": ["install"], "reset": ["uninstall"]}},
    "metered": {"schedule": "core_mem"},
    "sliced": {"schedule": "mig", "migProfiles": ["3g.40gb", "2g.20gb", "1g.10gb"]},
}
TAINTS = ["spot=true:NoSchedule", "slow:PreferNoSchedule", "broken:NoExecute"]
CHECKS = [None, *([{"name": "gpus", "run": [each]}] for each in ("query", "query", "burn"))]
CONSTRAINTS = ["zone=a", "zone!=a", "zone in (b,c)", "gpu-count gt 2", "gpu-mem-gb>=80", "rack", "!rack"]
CONTENTION = {"gangs", "priorities", "weights", "departments", "limits", "cpu", "constraints"}
CONTENTION |= {"fairShare", "halfLife", "checkpoints", "days", "no GPU"}
_BUSY_RATES = {
    **dict.fromkeys(("gangs", "priorities", "departments", "limits", "cpu", "memory"), (0, 0.2, 0.5, 0.7)),
    **dict.fromkeys(("firm", "restarts", "constraints", "matrices", "minRuntime", "weights"), (0, 0.15)),
    **dict.fromkeys(("fairShare", "halfLife", "checkpoints", "no GPU"), (0, 0.5)),
    "timeouts": (0.6, 0.9, 1),
    "groups": (0, 0.8),
}


def seeds(usual):
    """PLANNER_SEEDS=5000 runs more, and PLANNER_SEEDS=4100:4200 a range."""
    first, _, last = os.environ.get("PLANNER_SEEDS", str(usual)).rpartition(":")
    return range(int(first or 0), int(last))


class RandomLab(Lab):
    """Each seed draws how often each feature is used, so that some clusters are plain and crowded."""

    def __init__(self, seed, features=None):
        super().__init__()
        self.chance = chance = random.Random(seed)
        self._people = people = random.Random(f"owners {seed}")
        self._owners = people.choice([[None], [None, "ann"], ["ann", "bo"], [None, "ann", "bo", "cy"]])
        self._folders = random.Random(f"folders {seed}")
        self.working_folders = self._folders.choice(["stay", "move", "move", "shared"])
        self._idleness = random.Random(f"idleness {seed}")
        self._idle_rate = self._idleness.choice((0, 0, 0.15, 0.5))
        self._health = random.Random(f"health {seed}")
        self._failure_rate = self._health.choice((0, 0, 0, 0.2, 0.6))
        self._rates = {}
        self._features = features
        self._names = 0
        self.history = []
        for name, spec in POLICIES.items():
            self.put("GpuPolicy", name, **spec)
        self.modes = chance.choice(
            [[None], [None], ["shared", "isolated"], [None, "shared"], [None, *POLICIES]]
        )
        self.pools = [f"p{at}" for at in range(chance.randint(1, 3))]
        self.groups = ["default"]
        for name in self.pools:
            self._add_pool(name)
        self.teams = list("abcd"[: chance.randint(2, 4)])
        self.put("Project", "x").put("Project", "y")
        self._edit_fair_share()
        self._set_secrets()
        for name in self.teams:
            self._edit_project(name)
        for _ in range(chance.randint(3, 12)):
            self._add_job(chance.choice(self.teams[:2]))

    def _maybe(self, feature, value):
        if feature not in self._rates:
            allowed = self._features is None or feature in self._features
            self._rates[feature] = self.chance.choice((0, 0.15, 0.5)) if allowed else 0
        return value if self.chance.random() < self._rates[feature] else None

    def _pick(self, feature, *values):
        return self._maybe(feature, self.chance.choice(values))

    def _named(self, kind):
        return [name for each, name in self.documents if each == kind]

    def _node(self):
        pool = self.chance.choice(self.pools)
        return f"{pool}-{self.chance.randrange(self.documents['SimulatedNode', pool]['count'])}"

    def _add_pool(self, name):
        chance = self.chance
        policy = chance.choice(self.modes)
        machine = {"cpu": 8, "memory": "32Gi", "gpuLinks": None}
        if policy != "sliced":
            machine["gpuMemory"] = self._maybe("small GPUs", "48Gi")
        group = self._maybe("groups", "other") if name != "p0" else None
        if group and group not in self.groups:
            self.groups.append(group)
        self.pool(name, chance.randint(1, 3), chance.choice((1, 2, 4, 4)), machine, quotaGroup=group)
        self.put("NodePool", name, gpuPolicy=policy)
        self._edit_pool(name)

    def _edit_pool(self, name=None):
        rollout = {
            "maxUnavailable": self.chance.choice((1, 1, 2, "50%")),
            "onTimeout": self.chance.choice(("hold", "evict")),
            "drainTimeout": "10m",
        }
        self.put(
            "NodePool",
            name or self.chance.choice(self.pools),
            labels={"zone": self.chance.choice("abc")},
            taints=self._pick("taints", *([each] for each in TAINTS)),
            rollout=rollout,
            healthChecks=self._health.choice(CHECKS) if self._failure_rate else None,
        )

    def _edit_project(self, name=None):
        chance = self.chance
        name = name or chance.choice(self.teams)
        quota = {group: chance.choice((0, 0.5, 1, 1, 2, 3, 4)) for group in self.groups}
        self.put(
            "Project",
            name,
            quota=quota,
            weight=self._pick("weights", 0, 1, 3),
            limit=self._pick("limits", 4, 5, 6, {"default": 4}),
            parent=self._pick("departments", "x", "x", "y"),
            minRuntime=self._maybe("minRuntime", "5m"),
            idleTimeout=self._idleness.choice((None, "1m", "1m", "1h")) if self._idle_rate else None,
        )

    def _edit_fair_share(self):
        settings = {
            "patience": self._pick("fairShare", 0, 0, "10m", "3d"),
            "maxWorkLost": self._pick("fairShare", 0, 0.05, 100),
            "halfLife": self._pick("halfLife", "1h", "7d"),
        }
        self.fair_share(**{key: value for key, value in settings.items() if value is not None})

    def _set_secrets(self):
        self.set_secrets(*(f"{team}/key" for team in self.teams if self.chance.random() < 0.4))

    def _edit_department(self):
        spec = {"quota": self._pick("departments", 1, 2, 6), "limit": self._pick("limits", 6, 7)}
        self.put("Project", self.chance.choice("xy"), weight=self._pick("weights", 0, 2), **spec)

    def _resources(self):
        chance = self.chance
        policy = chance.choice([self.documents["NodePool", name].get("gpuPolicy") for name in self.pools])
        resources = {"gpus": chance.choice((1, 1, 1, 2, 2, 3, 4))}
        if policy == "sliced":
            resources = {"migProfile": chance.choice(POLICIES[policy]["migProfiles"])}
        elif policy in ("shared", "isolated", "metered"):
            resources = {
                "gpus": chance.choice((1, 1, 2)),
                "gpuMemory": chance.choice(("25%", "50%", "100%", "30Gi")),
            }
            if policy == "metered":
                resources["gpuCompute"] = chance.choice(("30%", "50%"))
        if self._maybe("no GPU", chance.random() < 0.3):
            resources = {}
        extras = {"cpu": self._pick("cpu", 1, 3, 6), "memory": self._pick("memory", "8Gi", "20Gi")}
        return resources | {key: value for key, value in extras.items() if value}

    def _terms(self):
        return {
            "priority": self._pick("priorities", -1, 1, 2),
            "preemptible": self._maybe("firm", False),
            "constraints": self._pick("constraints", *CONSTRAINTS),
            "tolerations": self._pick("taints", ["spot"], ["spot=true:NoSchedule", "broken"]),
            "timeout": self._pick("timeouts", "2m", "20m"),
            "restart": self._pick("restarts", "always", "on-failure"),
            "checkpointEvery": self._pick("checkpoints", "30s", "30m"),
            "suspend": self._maybe("suspend", self.chance.random() < 0.3),
        }

    def _add_job(self, project=None):
        self._names += 1
        project = project or self.chance.choice(self.teams)
        spec = self._terms() | {"secrets": self._maybe("secrets", {"KEY": "key"})}
        if spec["checkpointEvery"] and self.chance.random() < 0.5:
            spec["workdir"] = "/shared"
        if replicas := self._pick("gangs", 2, 2, 3):
            spec |= {"replicas": replicas, "sameLabel": self._pick("sameLabel", "zone", "rack")}
        if self._maybe("matrices", self.chance.random() < 0.4):
            spec |= {"matrix": {"N": [1, 2, 3]}, "maxParallel": self.chance.choice((1, 2))}
        self.job(
            f"{project}/j{self._names}", 0, self._resources(), owner=self._people.choice(self._owners), **spec
        )

    def _add_jobs(self):
        project = self.chance.choice(self.teams)
        for _ in range(self.chance.randint(1, 4)):
            self._add_job(project)

    def _edit_job(self):
        if jobs := self._named("Job"):
            name = self.chance.choice(jobs)
            change = self.chance.choice(
                (self._terms(), {"run": self._names}, {"resources": self._resources()})
            )
            self.put("Job", name, **change)

    def _delete_job(self):
        if jobs := self._named("Job"):
            self.delete("Job", self.chance.choice(jobs))

    def _edit_node(self):
        self.put(
            "Node",
            self._node(),
            labels=self._pick("sameLabel", {"rack": "r1"}, {"rack": "r2"}),
            taints=self._pick("taints", *([each] for each in TAINTS)),
            disabledGpus=self._maybe("disabled GPUs", [0]),
            state=self._pick("node states", "cordoned", "drained"),
        )

    def _start_a_transition(self):
        pool = self.chance.choice(self.pools)
        if not self._maybe("transitions", True):
            return
        if self.documents["NodePool", pool].get("gpuPolicy") == "sliced" or self.chance.random() < 0.4:
            self.put("NodePool", pool, maintenance={"id": f"m{self.chance.randrange(3)}", "run": ["upgrade"]})
        else:
            self.put("NodePool", pool, gpuPolicy=self.chance.choice([m for m in self.modes if m != "sliced"]))

    def _move_nodes(self):
        if self._maybe("moves", True):
            homes = {name: [] for name in self.pools}
            for name in self.pools:
                for at in range(self.documents["SimulatedNode", name]["count"]):
                    home = self.chance.choice([name, name, name, *self.pools, None])
                    homes.get(home, []).append(f"{name}-{at}")
            for name, nodes in homes.items():
                self.put("NodePool", name, nodes=nodes or None)

    def _resize(self):
        if self._maybe("resizing", True):
            self.put("SimulatedNode", self.chance.choice(self.pools), count=self.chance.randint(1, 3))

    def edit(self):
        """One commit of a few changes. One that the loader refuses is taken back."""
        edits = [self._add_jobs] * 5 + [self._edit_job, self._delete_job, self._start_a_transition] * 2
        edits += [self._edit_project, self._edit_department, self._edit_pool, self._edit_node]
        edits += [self._move_nodes, self._resize, self._edit_fair_share]
        self.commit_edits(self.chance.choices(edits, k=self.chance.randint(1, 3)))

    def commit_edits(self, changes):
        before = copy.deepcopy(self.documents)
        for change in changes:
            change()
        if self.load().desired is None:
            self.documents, self._loaded = before, None

    def happen(self):
        """Time passes, jobs end, and nodes have accidents."""
        chance = self.chance
        self.now += self._pick("days", 7200, DAY, 3 * DAY, 20 * DAY) or chance.choice((0, 1, 100, 1000))
        if self._maybe("secrets", True):
            self._set_secrets()
        self.commit(self.idle_news(self.records, self._idleness))
        self.run_checks()
        for job_id in self.running():
            if self.working_folders == "move" and self._folders.random() < 0.15:
                self.tell(job_id, folder_stays=self._folders.choice(["", "it is too large"]))
            if chance.random() < 0.12:
                code, state = chance.choice([(0, "exited")] * 3 + [(1, "exited"), (None, "refused")])
                self.exit(job_id, code, chance.choice((None, None, 0)), state)
        for name, report in self.observed.nodes.items():
            if chance.random() < 0.2 and name in self.records.nodes:
                foreign = self._maybe("foreign", (ForeignProcess(0, 99, "stranger"),)) or ()
                self.report(name, ready=not self._maybe("silence", True), foreign=foreign)
            elif chance.random() < 0.1 and report.carried_labels and self._maybe("drift", True):
                self.report(name, carried_labels=report.carried_labels | {"gpu.schedule": "by-hand"})

    def run_checks(self):
        """Some nodes' health checks give a result."""
        for name in self.observed.nodes:
            if self._failure_rate and self._health.random() < 0.5:
                self._report_checks(name, "exited 1" * (self._health.random() < self._failure_rate))

    def _report_checks(self, name, failure):
        if checks := checks_of(self.desired, self.records.nodes.get(name)):
            self.report(name, checks=tuple(CheckResult(x.name, x.fingerprint, failure) for x in checks))

    def answer(self, name, failing=None, hooks=True):
        """A reset mends the node, as a plan assumes."""
        before = self.observed.nodes[name].reset
        super().answer(name, failing, hooks)
        if (
            self.observed.nodes[name].reset != before
            and self.records.nodes[name].failed_checks
            and not failing
        ):
            self._report_checks(name, "")

    def idle_news(self, records, chance):
        """Running jobs go idle and become busy, and some of those that were stopped are retried."""
        for job_id, record in sorted(records.jobs.items()):
            job = self.desired.jobs.get(job_id)
            timeout = job and job.terms.request.gpus and self.desired.projects[job.project].idle_timeout
            if record.is_running and record.attempt.idle_for and chance.random() < 0.2:
                yield e.IdleMarkLifted(job_id, "busy")
            elif record.is_running and timeout and chance.random() < self._idle_rate:
                yield e.MarkedIdle(job_id, timeout)
            elif job and record.stopped_idle and chance.random() < 0.3:
                yield from requests.retry(job, records, "ann", failed_only=False)

    def rounds(self, count):
        """Yields at first, and after each lot of changes."""
        yield
        for _ in range(count):
            if self.chance.random() < 0.6:
                self.happen()
            if self.chance.random() < 0.85:
                self.edit()
            yield


class BusyLab(RandomLab):
    """Far more jobs than room, most with a timeout, so that holds overlap and are lent."""

    def __init__(self, seed):
        self._size = 1 + seed % 3
        super().__init__(seed, set(_BUSY_RATES))
        for name in "xy":
            self.put("Project", name, limit=self.chance.choice((None, 6 * self._size)))
        for _ in range(25 + 18 * self._size):
            self._add_job()

    def _maybe(self, feature, value):
        if feature not in self._rates:
            self._rates[feature] = self.chance.choice(_BUSY_RATES.get(feature, (0,)))
        return super()._maybe(feature, value)

    def _add_pool(self, name):
        super()._add_pool(name)
        self.put("SimulatedNode", name, count=self.chance.randint(self._size, 3 * self._size))

    def _edit_project(self, name=None):
        name = name or self.chance.choice(self.teams)
        super()._edit_project(name)
        quota = self.documents["Project", name]["quota"]
        quota = {group: gpus * self._size for group, gpus in quota.items()}
        self.put("Project", name, quota=quota, limit=self._pick("limits", 4 * self._size, 6 * self._size))

    def _terms(self):
        return super()._terms() | {"timeout": self._pick("timeouts", "1m", "3m", "5m", "10m", "20m", "40m")}


class WithTime:
    """Gives a random lab pipelines, schedules, windows and reservations. Each seed uses some of those."""

    def __init__(self, seed, *arguments, **uses):
        self._times = times = random.Random(f"times {seed}")
        self._uses = {each: times.choice((0, 0.3, 0.6)) for each in ("after", "cron", "window", "firm")}
        self._uses["reservations"] = times.choice((0, 1, 2, 2, 3))
        self._uses |= uses
        super().__init__(seed, *arguments)
        self.now += 365 * DAY
        self.put("Cluster", "lab", timeZone=times.choice((None, "Asia/Kolkata")))
        for _ in range(self._uses["reservations"]):
            self.commit_edits([self._reserve])

    def _sometimes(self, feature, *values):
        return self._times.choice(values) if self._times.random() < self._uses[feature] else None

    def _terms(self):
        terms = super()._terms()
        if terms["restart"] == "always":
            terms["restart"] = None
        if self._uses["reservations"] and self._sometimes("firm", True):
            terms["preemptible"] = False
        return terms | {"cron": self._sometimes("cron", "*/5 * * * *", "*/20 * * * *", "0 2 * * *")}

    def _add_job(self, project=None):
        earlier = self._named("Job")
        super()._add_job(project)
        if count := earlier and self._sometimes("after", 1, 1, 2):
            parents = self._times.sample(earlier, min(count, len(earlier)))
            after = [{"job": each, "when": self._times.choice(("succeeded", "ended"))} for each in parents]
            self.put("Job", self._named("Job")[-1], after=after)

    def _edit_pool(self, name=None):
        name = name or self.chance.choice(self.pools)
        super()._edit_pool(name)
        windows = ("*/20 * * * *", "5m"), ("0 * * * *", "30m"), ("0 22 * * *", "6h")
        if window := self._sometimes("window", *windows):
            self.documents["NodePool", name]["rollout"]["window"] = {"cron": window[0], "duration": window[1]}

    def maintain(self):
        """The pools that have a window."""
        for name in self.pools:
            if "window" in self.documents["NodePool", name]["rollout"]:
                self.put(
                    "NodePool", name, maintenance={"id": f"m{self._times.randrange(99)}", "run": ["upgrade"]}
                )

    def _reserve(self):
        times = self._times
        start = self.now + times.choice((-100, -100, 50, 400, 3000))
        start, end = (
            datetime.fromtimestamp(int(at), UTC).isoformat()
            for at in (start, start + times.choice((300, 2000, DAY, 30 * DAY)))
        )
        self.put(
            "Reservation",
            f"r{times.randrange(self._uses['reservations'])}",
            project=times.choice([*self.teams, *self.teams, "x"]),
            gpus=times.choice((1, 2, 2, 3, 4, 6)),
            start=start,
            end=end,
            constraints=times.choice((None, None, ["zone=a"], ["zone!=a"])),
        )

    def edit(self):
        super().edit()
        if self._times.random() < 0.3:
            self.maintain()
        if self._uses["reservations"] and self._times.random() < 0.3:
            self.commit_edits([self._reserve])

    def happen(self):
        """Parents end more often than other jobs do, and are cancelled and retried."""
        super().happen()
        jobs = self.desired.jobs
        parents = {each.job for job in jobs.values() for each in job.after}
        for job in jobs.values():
            if not (job.cron or (job.matrix or job.id) in parents):
                continue
            if job.id in self.running():
                if self._times.random() < 0.5:
                    self.exit(job.id, self._times.choice((0, 0, 0, 1)))
            elif job.id in self.records.jobs and self._times.random() < 0.15:
                asked = requests.retry(job, self.records, "ann", failed_only=False)
                self.commit(self._times.choice((asked, asked, requests.cancel(job, self.records, "ann"))))


class TimedLab(WithTime, RandomLab):
    pass


class BusyTimedLab(WithTime, BusyLab):
    pass
