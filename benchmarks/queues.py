"""Clusters with a long queue, each beside itself at a tenth of the nodes, jobs and projects.

Every job asks for its own amounts of CPU and memory, so the planner gains nothing from jobs that are alike.
"""

import math
import random
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench, check, expect
from benchmarks.clusters import CORES, GPUS_A_NODE, MEMORY_GIB, cluster, job, policy_change, teams
from benchmarks.plans import Planning, PlanOutput
from benchmarks.repos import Spec
from benchmarks.rows import Cost, Row, as_long
from benchmarks.scaling import AIM, MUST, every_node_changes
from benchmarks.simulations import SimulateCommand, WorkloadLine

JOBS_A_NODE = 10
NODES_A_PROJECT = (10, 1)  # one variant for each
SIZES = (1, 1, 1, 2, 4, 8)
APPETITE = (0.25, 1.5)  # the least and most CPU or memory, as a part of what comes with the job's GPUs
BUSY = 0.6  # the share of the GPUs that a busy cluster has in use at least; CPU and memory strand some

OVERLOAD = 3  # how many times faster work arrives than the cluster can do it
DURATIONS = (600, 7200)  # seconds; even on a logarithmic scale
GANGS, WITH_PRIORITY = 0.03, 0.2  # shares of the jobs
DEMANDS = (1, 2, 4, 8, 16)  # of the projects in turn, whose quotas are equal


def own_resources(chance: random.Random) -> Spec:
    gpus = chance.choice(SIZES)
    least, most = (min(1, each * gpus / GPUS_A_NODE) for each in APPETITE)
    cpu, memory = (round(whole * chance.uniform(least, most)) for whole in (CORES * 1000, MEMORY_GIB * 1024))
    return {"gpus": gpus, "cpu": f"{cpu}m", "memory": f"{memory}Mi"}


def variants(bench: Bench) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Nodes and projects, at full size and at a tenth."""
    nodes = bench.sized(100, least=4)
    for each in NODES_A_PROJECT:
        projects = max(1, nodes // each)
        yield (10 * nodes, 10 * projects), (nodes, projects)


def about(nodes: int, projects: int) -> str:
    return f"{nodes:,} nodes, {JOBS_A_NODE * nodes:,} jobs of {projects:,} projects"


def queued_rollout(bench: Bench, nodes: int, projects: int) -> Planning:
    chance, quotas = random.Random(1), teams(projects, nodes)
    jobs = [
        job(f"team-{n % projects}", f"j{n}", own_resources(chance) | {"gpuMemory": "100%"})
        for n in range(JOBS_A_NODE * nodes)
    ]

    def rolls_out_under_load(plan: PlanOutput) -> None:
        every_node_changes(plan, nodes)
        stops, gpus = plan.of_type("stop"), nodes * GPUS_A_NODE
        drained = sum(each["gpus"] for each in stops if each["reason"] == "drain")
        check(drained >= BUSY * gpus, f"only {drained:g} of {gpus} GPUs had to be drained")
        # Every job that ran before is stopped, so those that run afterwards are those that last started.
        last = {each["job"]: each for each in plan.actions if each["type"] in ("start", "stop")}
        running = [each["gpus"] for each in last.values() if each["type"] == "start"]
        check(sum(running) >= BUSY * gpus, f"only {sum(running):g} of {gpus} GPUs are in use afterwards")
        expect("jobs that run or wait", len(running) + len(plan.pending), len(jobs))
        check(len(plan.pending) >= 2 * nodes, f"only {len(plan.pending)} jobs wait")

    repo = policy_change(bench, f"rollout-queue-{nodes}-{projects}", nodes, quotas, jobs)
    return Planning(repo, rolls_out_under_load)


def rollout(bench: Bench) -> Iterator[Row]:
    for sizes in variants(bench):
        full, tenth = (queued_rollout(bench, *each) for each in sizes)
        costs = bench.medians(full.command, tenth.command, full.planner, tenth.planner)
        work = f"`plan --observed -o json`: a policy change with a queue; {about(*sizes[0])}"
        yield as_long(work, costs[0], "a tenth", costs[1], MUST, AIM, full.digest)
        yield as_long("the planner's part of that", costs[2], "a tenth", costs[3], MUST, AIM)


def overload(nodes: int, projects: list[str]) -> list[WorkloadLine]:
    """Times are in 1,024ths of a second: hardly any two jobs are planned together, and their sums are exact."""
    chance, drawn = random.Random(1), []
    demands = [DEMANDS[at % len(DEMANDS)] for at in range(len(projects))]
    for project in chance.choices(projects, demands, k=JOBS_A_NODE * nodes):
        spec = {
            "project": project,
            "command": ["true"],
            "resources": own_resources(chance),
            "replicas": chance.randint(2, 4) if chance.random() < GANGS else 1,
            "priority": chance.randint(1, 2) if chance.random() < WITH_PRIORITY else 0,
        }
        drawn.append((round(math.exp(chance.uniform(*map(math.log, DURATIONS)))), spec))
    work = sum(duration * spec["replicas"] * spec["resources"]["gpus"] for duration, spec in drawn)
    window = work / (OVERLOAD * nodes * GPUS_A_NODE)
    times = sorted(chance.randrange(round(1024 * window)) / 1024 for _ in drawn)
    return [WorkloadLine(f"j{n}", times[n], duration, spec) for n, (duration, spec) in enumerate(drawn)]


def backlogged(bench: Bench, nodes: int, projects: int) -> SimulateCommand:
    quotas = teams(projects, nodes)
    repo = cluster(bench, f"backlog-{nodes}-{projects}", nodes, quotas, {"gpu": {}})
    repo.commit()
    return SimulateCommand(repo, overload(nodes, list(quotas)))


def play_backlog(simulation: SimulateCommand) -> Cost:
    played, last = simulation.play(), simulation.arrivals[-1].arrival
    waiting = sum(each["start"] > last for each in played.jobs)
    check(waiting >= len(played.jobs) / JOBS_A_NODE, f"only {waiting} jobs wait after the last arrival")
    check(played.allocation >= BUSY, f"only {played.allocation:.0%} of the GPUs are in use beside the queue")
    return played.cost


def backlog(bench: Bench) -> Iterator[Row]:
    for sizes in variants(bench):
        full, tenth = bench.medians(*(partial(play_backlog, backlogged(bench, *each)) for each in sizes))
        yield as_long(f"`simulate` with a backlog: {about(*sizes[0])}", full, "a tenth", tenth, MUST, AIM)
