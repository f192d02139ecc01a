"""`plan -o json` on a large repo, beside PyYAML's C loader only reading its files."""

import itertools
import random
from collections.abc import Iterator
from functools import cache

from benchmarks.bench import Bench, check, expect
from benchmarks.clusters import GPUS_A_NODE, cluster, job, teams
from benchmarks.plans import Planning, PlanOutput
from benchmarks.repos import JOBS_A_FILE, GeneratedDocument, Spec
from benchmarks.rows import Cost, Row, Threshold, as_long

READ_WITH_PYYAML = """
import pathlib, sys, yaml
top = pathlib.Path(sys.argv[1])
paths = [*top.glob("*.yaml"), *top.glob("jobs/*/*.yaml")]
print(sum(each["kind"] == "Job" for path in paths for each in yaml.load_all(path.read_bytes(), yaml.CSafeLoader)))
"""


def varied_job(chance: random.Random, project: str, name: str, zones: int) -> GeneratedDocument:
    gpus = chance.choice((1, 1, 1, 2, 4, 8))
    cpu, memory = gpus * chance.choice((4, 8, 12)), gpus * chance.choice((32, 64))
    more: Spec = {"env": {"EPOCHS": chance.randint(1, 100), "SEED": chance.randrange(1_000_000)}}
    sometimes = (
        (0.5, "constraints", [f"zone in (z{chance.randrange(zones)},z{chance.randrange(zones)})"]),
        (0.5, "priority", chance.randint(1, 2)),
        (0.3, "image", f"example.org/{project}/train:{chance.randrange(20)}"),
        (0.2, "timeout", chance.choice(("4h", "24h", "7d"))),
        (0.1, "restart", "on-failure"),
        (0.03, "replicas", chance.choice((2, 4))),
    )
    more |= {field: value for odds, field, value in sometimes if chance.random() < odds}
    return job(project, name, {"gpus": gpus, "cpu": cpu, "memory": f"{memory}Gi"}, **more)


class LargeRepo:
    """The jobs ask for nearly four times the GPUs, so most of them wait, and each of those gets a reason."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.nodes, zones = bench.sized(5000, least=8), bench.sized(10, least=2)
        quotas = teams(bench.sized(100), self.nodes)
        pools = {f"z{n}": {"labels": {"zone": f"z{n}"}} for n in range(zones)}
        self.repo = cluster(bench, "large-repo", self.nodes, quotas, pools)
        chance, self.files = random.Random(1), {}
        for number, project in zip(range(bench.sized(1000, least=2)), itertools.cycle(quotas)):
            names = (f"run-{number}-{n}" for n in range(JOBS_A_FILE))
            self.files[f"jobs/{project}/runs-{number}"] = [
                varied_job(chance, project, n, zones) for n in names
            ]
        for name, jobs in self.files.items():
            self.repo.write(name, jobs)
        self.repo.commit()
        self.ids = {f"{each.spec['project']}/{each.name}" for jobs in self.files.values() for each in jobs}
        self.about = f"{self.nodes:,} nodes, {len(quotas)} projects, {len(self.ids):,} jobs"
        self._added: set[str] = set()
        self._changes = itertools.count()
        self.first = Planning(self.repo, self.check_first_plan)
        self.uncached, self.read = bench.medians(self.first.command, self.read_with_pyyaml)

    def read_with_pyyaml(self) -> Cost:
        ran = self.bench.run(self.bench.python, "-c", READ_WITH_PYYAML, self.repo.folder)
        expect("jobs that PyYAML read", int(ran.output), len(self.ids | self._added))
        return ran.cost

    def change_one_file(self) -> None:
        """It gains a job that no run has seen, and loses the last such job."""
        name, jobs = next(iter(self.files.items()))
        added = job("team-0", f"added-{next(self._changes)}", {"gpus": 1}, priority=3)
        self._added = {f"team-0/{added.name}"}
        self.repo.write(name, [*jobs, added])
        self.repo.commit()

    def take_back_and_apply(self) -> None:
        self.repo.write(*next(iter(self.files.items())))
        self.repo.settle()
        self._changes = itertools.count(1_000_000)  # whatever --runs is, for the digest's sake

    def check_first_plan(self, plan: PlanOutput) -> None:
        listed = sorted(plan.started() + plan.pending)
        check(listed == sorted(self.ids | self._added), "not every job either starts or waits")
        expect("nodes labelled", len(plan.of_type("relabel")), self.nodes)
        taken = len(plan.whole_gpus_taken()) / (self.nodes * GPUS_A_NODE)
        check(taken > 0.9, f"only {taken:.0%} of the GPUs are given out")

    def check_later_plan(self, plan: PlanOutput) -> None:
        check(self._added <= set(plan.started()), "the added job, which outranks the rest, doesn't start")
        check(len(plan.actions) < 20, f"{len(plan.actions)} actions, for one added job")

    def after_changes(self, work: str, must: float = 0, aim: float = 0) -> Row:
        cache, digests = self.bench.folder("large-repo/cache"), []

        def changed() -> Cost:
            self.change_one_file()
            planning = Planning(
                self.repo, self.check_later_plan if self.repo.snapshot else self.check_first_plan
            )
            cost = planning.command(cache)
            digests.append(planning.digest)
            return cost

        ours, peer = self.bench.medians(changed, self.read_with_pyyaml)
        return as_long(work, ours, "PyYAML", peer, must, aim, digests[0])


@cache
def large_repo(bench: Bench) -> LargeRepo:
    """Built and timed once, as other rows have to stay under its time."""
    return LargeRepo(bench)


def run(bench: Bench) -> Iterator[Row]:
    large = large_repo(bench)
    work = f"`plan -o json`: {large.about} in {len(large.files):,} files; no cache"
    row = as_long(work, large.uncached, "PyYAML", large.read, 2, 1, large.first.digest)
    yield row.also(Threshold("in 1 GB", (large.uncached.memory or 0) <= 10**9))
    large.first.command(bench.folder("large-repo/cache"))
    yield large.after_changes("the same, after one file changed", must=0.75, aim=0.25)
    large.take_back_and_apply()
    yield large.after_changes("the same, `--observed` with the commit before it applied")
