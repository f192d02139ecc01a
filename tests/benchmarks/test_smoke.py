"""The benchmarks that need no other program, at a tiny size. Their own checks are the test; no time is."""

import subprocess
import sys

import pytest

from benchmarks.__main__ import rows_of
from benchmarks.bench import CheckFailed
from benchmarks.queues import queued_rollout
from benchmarks.rows import Cost, as_fast, as_long, without_peer
from tests.support.cli import PROJECT


def test_the_command_prints_a_table_and_judges_no_smaller_size(tmp_path):
    names = ["validate", "large-repo", "reclaim", "newcomers"]
    options = ["--scale=0.001", "--runs=1", f"--keep={tmp_path}"]
    command = [sys.executable, "-m", "benchmarks", *names, *options]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("|")][2:]
    assert [verdict for *_, verdict, _ in rows] == [""] * 7
    assert (tmp_path / "reclaim-20" / "snapshot.json").exists()


@pytest.mark.parametrize("name", ["at-rest", "dashboard", "use-history"])
def test_a_benchmark_passes_its_own_checks(bench, name):
    assert {row.problem for row in rows_of(name, bench)} == {""}


def test_without_slurm_our_side_of_that_race_is_still_run(bench):
    assert [row.problem.partition(":")[0] for row in rows_of("slurm", bench)] == ["NO PEER"] * 3 + [""]


def test_a_plan_that_leaves_the_work_undone_gets_no_time(bench):
    planning = queued_rollout(bench, nodes=4, projects=2)
    planning.planner()
    pools = planning.repo.folder / "pools.yaml"
    pools.write_text(pools.read_text().replace("new", "old"))
    with pytest.raises(CheckFailed, match="nodes with a cordon: 0, where it should be 4"):
        planning.planner()


@pytest.mark.parametrize(
    ("row", "verdict", "fails"),
    [
        (as_fast("", Cost(1), "", Cost(1.4), must=1.5, aim=4), "MISSED", True),
        (as_fast("", Cost(1), "", Cost(1.5), must=1.5, aim=4), "reached", False),
        (as_fast("", Cost(1), "", Cost(4), must=1.5, aim=4), "aim reached", False),
        (as_long("", Cost(2.1), "", Cost(1), must=2, aim=1), "MISSED", True),
        (as_long("", Cost(2), "", Cost(1), must=2, aim=1), "reached", False),
        (without_peer("", Cost(1), ["nomad"], "nomad"), "NO PEER", True),
    ],
)
def test_verdicts(row, verdict, fails):
    assert (row.verdict(judged=True).partition(":")[0], row.fails(judged=True)) == (verdict, fails)
