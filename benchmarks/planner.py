"""Times `forecast` on large clusters, from loaded state to plan.

Usage: python benchmarks/planner.py [CASE...]
"""

import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from reconciler.model.desired import Cluster, DesiredState, Machine, Pool, Project
from reconciler.model.hardware import GIB, Gpu, Hardware
from reconciler.model.jobs import Job, Launch, Request, Terms
from reconciler.model.observed import Observed, Target
from reconciler.model.policy import Policy, Rollout
from reconciler.model.records import Records
from reconciler.model.value import MILLION
from reconciler.planning.forecast import forecast
from reconciler.planning.predict import with_machines

Case = tuple[DesiredState, Observed]
HARDWARE = Hardware(96_000, 1024 * GIB, tuple(Gpu(f"GPU-{n}", "A100", 80 * GIB) for n in range(8)))


def cluster(nodes: int, quotas: dict[str, int], jobs: Iterable[Job], policy: Policy | None = None) -> Case:
    desired = DesiredState(
        Cluster("large"),
        "first",
        pools={"all": Pool("all", ("*",), policy=policy or Policy())},
        projects={name: Project(name, quota={"default": gpus * MILLION}) for name, gpus in quotas.items()},
        jobs={each.id: each for each in jobs},
        machines={f"gpu-{n}": Machine(HARDWARE, {"rack": f"r{n // 20}"}) for n in range(nodes)},
    )
    return desired, with_machines(Observed(Target("large", "local", ""), 0, {}, Records()), desired)


def job(project: str, number: int, request: Request, replicas: int = 1, priority: int = 0) -> Job:
    return Job(project, f"j{number}", Terms(request, replicas, priority=priority), Launch(("true",)), "run")


def then(case: Case, added: Iterable[Job] = (), **changes: object) -> Case:
    """A second commit, an hour after the first was applied."""
    desired, observed = case
    applied = replace(forecast(desired, observed, 0).world.observed(), at=3600)
    jobs = desired.jobs | {each.id: each for each in added}
    return replace(desired, content_hash="second", jobs=jobs, **changes), applied


def mixed_jobs(count: int, projects: range) -> Iterable[Job]:
    chance = random.Random(1)
    for number in range(count):
        gpus = chance.choice((1, 1, 1, 2, 4, 8))
        request = Request(gpus, cpu=gpus * chance.choice((4000, 8000)), memory=gpus * 64 * GIB)
        yield job(f"team-{chance.choice(projects)}", number, request, priority=chance.randrange(3))


def many_jobs() -> Case:
    """50,000 jobs of 100 projects arrive on 5,000 empty nodes"""
    return cluster(5000, {f"team-{n}": 400 for n in range(100)}, mixed_jobs(50_000, range(100)))


def at_rest() -> Case:
    """the same cluster once applied, after a commit that changes nothing"""
    return then(many_jobs())


def newcomers() -> Case:
    """50 projects fill 5,000 nodes, and 25,000 jobs of 50 others arrive"""
    quotas = {f"team-{n}": 400 for n in range(100)}
    return then(cluster(5000, quotas, mixed_jobs(25_000, range(50))), mixed_jobs(25_000, range(50, 100)))


def rollout(count: int = 10_000) -> Case:
    """5,000 busy nodes go from cgpu to share, one at a time"""
    request = Request(4, gpu_memory_share=MILLION)
    jobs = (job(f"team-{n % 100}", n, request) for n in range(count))
    first = cluster(5000, {f"team-{n}": 400 for n in range(100)}, jobs, Policy("old", "cgpu", "binpack", 5))
    pool = Pool("all", ("*",), policy=Policy("new", "share", "binpack"), rollout=Rollout(1))
    return then(first, pools={"all": pool})


def rollout_with_queue() -> Case:
    """the same rollout, with 10,000 more jobs waiting"""
    return rollout(20_000)


def gang(replicas: int = 500, quota: int = 4000) -> Case:
    """a gang of 500 replicas of 8 GPUs reclaims from 8,000 jobs"""
    jobs = (job("small", n, Request(1)) for n in range(8000))
    return then(
        cluster(1000, {"small": 8000 - quota, "large": quota}, jobs), [job("large", 0, Request(8), replicas)]
    )


def gang_out_of_reach() -> Case:
    """the same gang, where fairness leaves it one node short"""
    return gang(500, 3992)


def gang_too_large() -> Case:
    """a gang of 1,001 replicas, on 1,000 nodes"""
    return gang(1001)


def widest_gang() -> Case:
    """a gang of 10,000 replicas on 5,000 empty nodes"""
    return cluster(5000, {"large": 40_000}, [job("large", 0, Request(4), 10_000)])


CASES: list[Callable[[], Case]] = [
    *(many_jobs, at_rest, newcomers, rollout, rollout_with_queue),
    *(gang, gang_out_of_reach, gang_too_large, widest_gang),
]


def main(names: list[str]) -> None:
    if unknown := set(names) - {case.__name__ for case in CASES}:
        sys.exit(f"No case {', '.join(unknown)}. There are: {', '.join(case.__name__ for case in CASES)}")
    for case in CASES:
        if not names or case.__name__ in names:
            desired, observed = case()
            start = time.process_time()  # which other work on the machine disturbs least
            plan = forecast(desired, observed, observed.at).plan
            seconds = time.process_time() - start
            actions = Counter(type(action).__name__.lower() for action in plan.actions)
            print(
                f"{seconds:6.2f} s  {case.__doc__}: {dict(actions)}, {len(plan.pending)} pending", flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1:])
