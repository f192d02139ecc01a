"""Small clusters on which a job within quota needs room, and an exhaustive search for its cheapest victims.

Nothing here comes from the planner.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

CORES_A_GPU = 8  # no job asks for more, so free GPUs always have the CPU that a job needs
MOST_JOBS = 12
AGES = (60, 10 * 86400)  # seconds; even on a logarithmic scale
GANGS, WITH_CPU = 0.25, 0.4  # shares of the jobs
CLAIMANT = "claimant/job"


class CaseJob(NamedTuple):
    id: str
    gpus: int  # of each replica
    cpu: int
    replicas: int
    nodes: tuple[int, ...] = ()  # one for each replica, if it runs
    age: int = 0  # seconds that it has run

    @property
    def project(self) -> str:
        return self.id.partition("/")[0]

    @property
    def size(self) -> int:
        return self.gpus * self.replicas


def work(jobs: Sequence[CaseJob]) -> int:
    """GPU-seconds."""
    return sum(job.size * job.age for job in jobs)


class Case(NamedTuple):
    nodes: tuple[int, ...]  # the GPUs of each
    quotas: dict[str, int]
    running: tuple[CaseJob, ...]
    claimant: CaseJob

    def fits_without(self, victims: Sequence[CaseJob]) -> bool:
        free = list(self.nodes)
        for job in self.running:
            if job not in victims:
                for node in job.nodes:
                    free[node] -= job.gpus
        return sum(each // self.claimant.gpus for each in free) >= self.claimant.replicas

    def allows(self, victims: Sequence[CaseJob]) -> bool:
        """Whether in some order each one's project is over quota before it stops. Largest last is the best."""
        for project in {job.project for job in victims}:
            used = sum(job.size for job in self.running if job.project == project)
            sizes = sorted(job.size for job in victims if job.project == project)
            if used - sum(sizes[:-1]) <= self.quotas[project]:
                return False
        return True

    def cheapest_victims(self) -> tuple[CaseJob, ...] | None:
        return min(self._sufficient((), self.running), key=work, default=None)

    def _sufficient(
        self, chosen: tuple[CaseJob, ...], rest: tuple[CaseJob, ...]
    ) -> Iterator[tuple[CaseJob, ...]]:
        """More victims never make a forbidden set allowed, or a sufficient one cheaper."""
        if not self.allows(chosen):
            return
        if self.fits_without(chosen):
            yield chosen
            return
        for at, job in enumerate(rest):
            yield from self._sufficient((*chosen, job), rest[at + 1 :])


def random_case(seed: int) -> Case:
    """The claimant would fit the empty cluster, and doesn't fit the free room. There may be no allowed set."""
    chance = random.Random(seed)
    while True:
        nodes = tuple(chance.choice((4, 8)) for _ in range(chance.randint(2, 4)))
        quotas = {project: chance.randint(0, 4) for project in "abc"[: chance.randint(2, 3)]}
        running = _fill(chance, nodes, list(quotas))
        claimant = _job(chance, CLAIMANT, (1, 2, 3, 4, 8))
        quotas[claimant.project] = claimant.size + chance.randint(0, 2)
        case = Case(nodes, quotas, running, claimant)
        if case.fits_without(running) and not case.fits_without(()):
            return case


def _job(chance: random.Random, job_id: str, sizes: Sequence[int]) -> CaseJob:
    gpus = chance.choice(sizes)
    cpu = chance.randint(1, gpus * CORES_A_GPU) if chance.random() < WITH_CPU else 0
    return CaseJob(job_id, gpus, cpu, chance.randint(2, 3) if chance.random() < GANGS else 1)


def _fill(chance: random.Random, nodes: Sequence[int], projects: Sequence[str]) -> tuple[CaseJob, ...]:
    """Each replica goes to any node with room, as on a cluster where jobs have come and gone."""
    free, jobs = list(nodes), []
    for number in range(2 * MOST_JOBS):
        job = _job(chance, f"{chance.choice(projects)}/j{number}", (1, 1, 1, 2, 2, 3, 4, 8))
        places = [node for node, gpus in enumerate(free) for _ in range(gpus // job.gpus)]
        if len(places) >= job.replicas and len(jobs) < MOST_JOBS:
            taken = tuple(chance.sample(places, job.replicas))
            for node in taken:
                free[node] -= job.gpus
            jobs.append(job._replace(nodes=taken, age=round(math.exp(chance.uniform(*map(math.log, AGES))))))
    return tuple(jobs)
