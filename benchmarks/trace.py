"""Plans the whole of Alibaba's trace at once, and replays the plan through the tests' checker."""

from collections.abc import Iterator

import msgspec

from benchmarks.alibaba import read_nodes, read_tasks, trace_repo
from benchmarks.bench import Bench, expect
from benchmarks.plans import Planning, PlanOutput
from benchmarks.repos import GeneratedRepo
from benchmarks.rows import Row
from reconciler.control.inspecting.snapshots import read_snapshot
from reconciler.model import plan as model
from reconciler.model.observed import Observed
from reconciler.model.records import Records
from reconciler.planning.predict import with_simulated_nodes
from reconciler.repo.load import load
from tests.support.checker import check_plan


def checked_plan(repo: GeneratedRepo) -> PlanOutput:
    bench, after = repo.bench, repo.folder.with_name("after.json")
    outputs = [
        bench.run(*repo.plan_command(flag, after, "-o", "json")).output for flag in ("--after", "--observed")
    ]
    plan, replan = (msgspec.json.decode(each, type=model.Plan) for each in outputs)
    desired = load(repo.folder).require()
    before = with_simulated_nodes(Observed(plan.target, plan.at, {}, Records()), desired)
    expect(
        "the checker's first finding", check_plan(desired, before, plan, read_snapshot(after), replan)[:1], []
    )
    return PlanOutput(outputs[0])


def run(bench: Bench) -> Iterator[Row]:
    nodes, tasks = read_nodes(bench), read_tasks(bench)
    repo = trace_repo(bench, "trace", nodes, tasks)
    plan = checked_plan(repo)
    planning = Planning(repo, lambda timed: expect("the actions' digest", timed.digest, plan.digest))
    validate, planned = bench.medians(
        lambda: bench.run(bench.reconciler, "validate", repo.folder).cost, planning.command
    )
    subject = f"Alibaba's trace, {len(nodes):,} nodes and {len(tasks):,} jobs"
    yield Row(f"`validate`: {subject}", str(validate))
    yield Row(f"`plan -o json`: {subject}", str(planned), digest=plan.digest)
    starts, capacity = plan.of_type("start"), sum(node.gpus for node in nodes)
    allocated, wanted = sum(each["gpus"] for each in starts), sum(t.gpus * t.gpu_milli for t in tasks) / 1000
    yield Row(
        "that plan, in which the checker finds no violation",
        f"{len(starts):,} jobs start; {allocated / capacity:.2%} of the GPUs allocated",
        f"asked for: {wanted / capacity:.2%}",
    )
