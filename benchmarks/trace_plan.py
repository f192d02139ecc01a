"""Plans the whole trace through the real commands, and replays the plan through the tests' checker.

Usage: python benchmarks/trace_plan.py TRACE_FOLDER
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.trace import read_nodes, read_tasks, write_repo
from reconciler.control.snapshots import read_snapshot
from reconciler.model.observed import Observed
from reconciler.model.plan import Plan, Start
from reconciler.model.records import Records
from reconciler.planning.predict import with_machines
from reconciler.repo.load import load
from tests.support.checker import check_plan

RECONCILER = str(Path(sys.executable).with_name("reconciler"))


def run(label: str, *arguments: object) -> bytes:
    start = time.perf_counter()
    done = subprocess.run([RECONCILER, *map(str, arguments)], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(f"{label} exited {done.returncode}:\n{done.stdout.decode()}")
    print(f"{label}: {time.perf_counter() - start:.1f} s")
    return done.stdout


def main(trace: Path) -> None:
    nodes, tasks = read_nodes(trace), read_tasks(trace)
    with tempfile.TemporaryDirectory() as name:
        repo, state, after = (Path(name, each) for each in ("repo", "state", "after.json"))
        write_repo(repo, nodes, tasks)
        run("validate", "validate", repo)
        output = run("plan", "plan", repo, "--state-dir", state, "--after", after, "-o", "json")
        plan = msgspec.json.decode(output, type=Plan)
        output = run("the plan after it", "plan", repo, "--observed", after, "-o", "json")
        replan = msgspec.json.decode(output, type=Plan)
        desired, predicted = load(repo).require(), read_snapshot(after)
    before = with_machines(Observed(plan.target, plan.at, {}, Records()), desired)
    violations = check_plan(desired, before, plan, predicted, replan)
    starts = [action for action in plan.actions if isinstance(action, Start)]
    allocated, capacity = sum(each.gpus for each in starts), sum(node.gpus for node in nodes)
    wanted = sum(task.gpus * task.gpu_milli for task in tasks) / 1000
    print(f"{len(starts):,} of {len(tasks):,} jobs start on {len(nodes):,} nodes; {len(plan.pending):,} wait")
    print(
        f"GPUs allocated: {allocated:,.1f} of {capacity:,}, {allocated / capacity:.2%}; {wanted:,.1f} are wanted"
    )
    if violations:
        sys.exit(f"The checker found {len(violations)} violations, first {violations[0]}")
    print("The checker found no violation.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
