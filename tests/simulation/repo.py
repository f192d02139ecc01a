"""A small cluster repo that changes at random. A job's command says how long it runs, and how it exits."""

from math import inf

from msgspec.structs import replace

from reconciler.model.desired import (
    AppliedRevision,
    Cluster,
    DesiredState,
    NodeSettings,
    Pool,
    Project,
    Revision,
)
from reconciler.model.jobs import Job, Launch, Request, Terms, run_hash
from reconciler.model.policy import HealthCheck, Maintenance, Policy, Rollout
from reconciler.model.value import MILLION, digest

POLICIES = {
    name: Policy(name, schedule, placement, setup=("setup", name), reset=("reset", name), verify=verify)
    for name, schedule, placement, verify in [
        ("whole", "default", None, ()),
        ("linked", "topology", None, ("verify", "linked")),
        ("shared", "share", "binpack", ()),
    ]
}


class RandomRepo:
    def __init__(self, random, nodes):
        self.random, self.nodes = random, nodes
        self.policies = [random.choice(["whole", "whole", "shared"])]  # the last is in force
        self.maintenance = ""
        self.states = {}
        self.lost_after = random.choice([16, 16, 28, None])
        self.max_unavailable = random.choice([1, 1, 2])
        self.idle_timeout, self.checks = None, ()
        self.jobs = {}
        self.runs = 0
        self.earlier_jobs = []  # for a revert
        for _ in range(random.randint(3, 5)):
            self.put_job()
        self.commit()

    @property
    def policy(self):
        return POLICIES[self.policies[-1]]

    def put_job(self):
        """A new job, or a change to one."""
        job = self.random_job()
        self.jobs[job.id] = job

    def random_job(self):
        choice = self.random.choice
        self.runs += 1
        shares = (self.policy.schedule == "share") != (self.random.random() < 0.1)
        request = Request(1, gpu_memory_share=MILLION // 2) if shares else Request(choice([1, 1, 2]))
        seconds = choice([4, 12, 20, inf, inf])
        launch = Launch(("work", str(seconds), choice("0003"), str(self.runs)))
        terms = Terms(
            request,
            replicas=choice([1, 1, 2]),
            priority=choice([0, 0, 1]),
            preemptible=self.random.random() < 0.8,
            timeout=choice([None, None, None, 20]),
        )
        return Job(
            choice("ab"),
            f"j{self.random.randrange(3)}",
            terms,
            launch,
            run_hash(launch, request, terms.replicas, 1),
            restart=choice(["never", "never", "on-failure"]),
            max_retries=1,
            grace_period=8,
            uid=choice(["", "", f"u{self.runs}"]),
        )

    def change_jobs(self):
        before, submitted = dict(self.jobs), sorted(key for key, job in self.jobs.items() if job.uid)
        match self.random.choice(["put", "put", "put", "remove", "hide", "revert", "revert", "submit"]):
            case "remove" if self.jobs:
                del self.jobs[self.random.choice(sorted(self.jobs))]
            case "hide" if self.jobs:
                self.jobs = {}
            case "submit" if submitted:  # the same work, as a new job
                job, self.runs = self.jobs[self.random.choice(submitted)], self.runs + 1
                self.jobs[job.id] = replace(job, uid=f"u{self.runs}")
            case "remove" | "hide" | "revert" if self.earlier_jobs:
                self.jobs = dict(self.random.choice(self.earlier_jobs[-2:]))
            case _:
                self.put_job()
        self.earlier_jobs.append(before)
        self.commit()

    def watch(self):
        """From now on, idle jobs are marked and the nodes are checked."""
        self.idle_timeout = self.random.choice([8.0, 8.0, 12.0, 20.0])
        self.checks = (HealthCheck("gpus", ("check", "gpus"), self.random.choice([4.0, 8.0]), 20.0),)
        self.commit()

    def change_nodes(self):
        match self.random.choice(["policy", "policy", "revert", "revert", "maintenance", "state"]):
            case "revert" if len(self.policies) > 1:
                self.policies.pop()
            case "policy" | "revert":
                self.policies.append(self.random.choice(sorted(POLICIES.keys() - {self.policies[-1]})))
            case "maintenance":
                self.maintenance += "m"
            case "state":
                state = self.random.choice(["active", "cordoned", "drained"])
                self.states[self.random.choice(self.nodes)] = state
        self.commit()

    def commit(self):
        pool = Pool(
            "gpu",
            ("n*",),
            policy=self.policy,
            maintenance=(
                self.maintenance and Maintenance(self.maintenance, ("maintenance", self.maintenance))
            )
            or None,
            rollout=Rollout(self.max_unavailable, 0, 12, "evict", lost_after=self.lost_after),
            health_checks=self.checks,
        )
        nodes = {name: NodeSettings(state=state) for name, state in self.states.items()}
        desired = DesiredState(
            Cluster("lab"),
            digest((pool, nodes, self.jobs)),
            policies=POLICIES,
            pools={"gpu": pool},
            nodes=nodes,
            projects={
                name: Project(name, quota={"default": MILLION}, idle_timeout=self.idle_timeout)
                for name in "ab"
            },
            jobs=dict(self.jobs),
        )
        self.accepted = AppliedRevision(desired, Revision("/repo"), 0)
