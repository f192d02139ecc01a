"""The planner alone, from loaded state to plan, on cases that are harder than those with a target."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.bench import Bench, check, expect
from benchmarks.clusters import GPUS_A_NODE, cluster, mixed_jobs, teams
from benchmarks.plans import Planning, PlanOutput
from benchmarks.repos import GeneratedRepo
from benchmarks.rows import Row


def timed(work: str, planning: Planning) -> Row:
    (cost,) = planning.repo.bench.medians(planning.planner)
    return Row(f"the planner alone: {work}", str(cost), digest=planning.digest)


def size(bench: Bench) -> tuple[int, list[str]]:
    """Nodes, and an even number of projects."""
    projects = 2 * bench.sized(50)
    nodes = projects * max(2, bench.sized(5000) // projects)
    return nodes, list(teams(projects, nodes))


def filled(bench: Bench, name: str, active: list[str], jobs: int) -> GeneratedRepo:
    nodes, projects = size(bench)
    repo = cluster(bench, name, nodes, teams(len(projects), nodes), {"gpu": {}})
    repo.write_jobs(mixed_jobs(jobs, active))
    repo.settle()
    repo.forget_machines()
    repo.commit()
    return repo


def at_rest(bench: Bench) -> Iterator[Row]:
    nodes, projects = size(bench)

    def nothing_happens(plan: PlanOutput) -> None:
        expect("actions", len(plan.actions), 0)
        check(5 * nodes < len(plan.pending) < 10 * nodes, f"{len(plan.pending)} jobs wait, and most should")

    work = f"{10 * nodes:,} jobs already applied on {nodes:,} nodes, after a commit that changes none"
    yield timed(work, Planning(filled(bench, "at-rest", projects, 10 * nodes), nothing_happens))


def newcomers(bench: Bench) -> Iterator[Row]:
    nodes, projects = size(bench)
    old, new = projects[: len(projects) // 2], projects[len(projects) // 2 :]
    repo = filled(bench, "newcomers", old, 5 * nodes)
    repo.write_jobs(mixed_jobs(5 * nodes, new), "newcomers")
    repo.commit()

    def half_changes_hands(plan: PlanOutput) -> None:
        gained: Counter[bool] = Counter()
        for sign, kind in ((1, "start"), (-1, "stop")):
            for each in plan.of_type(kind):
                gained[each["job"].partition("/")[0] in new] += sign * each["gpus"]
        share = gained[True] / (nodes * GPUS_A_NODE)
        check(0.35 <= share <= 0.55, f"the newcomers get {share:.0%} of the GPUs, and are owed half")

    work = f"{len(old)} projects fill {nodes:,} nodes, and {5 * nodes:,} jobs of {len(new)} others arrive"
    yield timed(work, Planning(repo, half_changes_hands))
