"""The planner's hard cases, each beside itself at a tenth of the size."""

from collections.abc import Callable, Iterator

from benchmarks.bench import Bench, check, expect
from benchmarks.clusters import GPUS_A_NODE, gang_arrival, job, policy_change, teams
from benchmarks.large_repo import large_repo
from benchmarks.plans import Planning, PlanOutput
from benchmarks.rows import Row, Threshold, as_long, duration

GANG = "large/gang"
MUST, AIM = 15, 10  # times as long, for ten times the size


def beside_a_tenth(bench: Bench, work: str, size: int, build: Callable[[int], Planning]) -> Iterator[Row]:
    """Start-up is the same at both sizes, which flatters the command's ratio, so the planner's is shown too."""
    full, tenth = build(size), build(size // 10)
    costs = bench.medians(full.command, tenth.command, full.planner, tenth.planner)
    ceiling = large_repo(bench).uncached.wall
    row = as_long(f"`plan --observed -o json`: {work}", costs[0], "a tenth", costs[1], MUST, AIM, full.digest)
    yield row.also(Threshold(f"under the large repo's {duration(ceiling)}", costs[0].wall < ceiling))
    yield as_long("the planner's part of that", costs[2], "a tenth", costs[3])


def every_node_changes(plan: PlanOutput, nodes: int) -> None:
    for step in ("cordon", "reset", "relabel", "uncordon"):
        expect(f"nodes with a {step}", len({each["node"] for each in plan.of_type(step)}), nodes)


def rolling_out(bench: Bench, nodes: int) -> Planning:
    """Two jobs fill each node."""

    def every_job_moves(plan: PlanOutput) -> None:
        every_node_changes(plan, nodes)
        check(len(plan.of_type("stop")) >= 2 * nodes, "not every node was busy")
        expect("starts", len(plan.started()), len(plan.of_type("stop")))
        expect("jobs left waiting", len(plan.pending), 0)

    quotas, half = teams(max(1, nodes // 50), nodes), {"gpus": GPUS_A_NODE // 2, "gpuMemory": "100%"}
    jobs = [job(f"team-{n % len(quotas)}", f"j{n}", half) for n in range(2 * nodes)]
    return Planning(policy_change(bench, f"rollout-{nodes}", nodes, quotas, jobs), every_job_moves)


def rollout(bench: Bench) -> Iterator[Row]:
    nodes = 10 * bench.sized(500, least=2)
    work = f"a policy change across {nodes:,} busy nodes"
    return beside_a_tenth(bench, work, nodes, lambda size: rolling_out(bench, size))


def reclaim(bench: Bench) -> Iterator[Row]:
    def build(replicas: int) -> Planning:
        def gang_starts(plan: PlanOutput) -> None:
            expect("jobs that start", plan.started(), [GANG])
            expect("the gang's GPUs", len(plan.whole_gpus_taken()), replicas * GPUS_A_NODE)
            stops = plan.of_type("stop")
            expect("stops", len(stops), replicas * GPUS_A_NODE)
            expect("their reasons", {(each["reason"], each["for"]) for each in stops}, {("reclaim", GANG)})

        return Planning(
            gang_arrival(bench, f"reclaim-{replicas}", 2 * replicas, replicas, replicas), gang_starts
        )

    replicas = 10 * bench.sized(50, least=2)
    work = f"a gang of {replicas:,} 8-GPU replicas reclaims from {2 * replicas * GPUS_A_NODE:,} one-GPU jobs"
    return beside_a_tenth(bench, work, replicas, build)


def no_fit(bench: Bench) -> Iterator[Row]:
    def nothing_happens(plan: PlanOutput) -> None:
        expect("actions", len(plan.actions), 0)
        expect("jobs that wait", plan.pending, [GANG])

    def by_fairness(half: int) -> Planning:
        return Planning(gang_arrival(bench, f"unfair-{half}", 2 * half, half, half - 1), nothing_happens)

    def by_size(half: int) -> Planning:
        return Planning(
            gang_arrival(bench, f"too-wide-{half}", 2 * half, 2 * half + 1, half), nothing_happens
        )

    half = 10 * bench.sized(50, least=2)
    busy = f"{2 * half:,} busy nodes"
    yield from beside_a_tenth(bench, f"a gang of {half:,} on {busy}, owed one too few", half, by_fairness)
    yield from beside_a_tenth(bench, f"a gang of {2 * half + 1:,} on {busy}", half, by_size)
