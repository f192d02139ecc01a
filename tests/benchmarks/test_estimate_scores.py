"""The scoring of start estimates, on a few jobs in the form of the Philly trace."""

from dataclasses import replace
from math import inf

from benchmarks.__main__ import rows_of
from benchmarks.bench import TraceSlice
from benchmarks.estimates import Waits, rows
from benchmarks.philly import JOBS_FILE

# On one node: the first job is the history, and the others wait 50 and 100 minutes.
TRACE = """job_id,user,num_gpu,submit_time,duration
0,vc_a,8,0,60
1,vc_a,8,100,60
2,vc_a,8,110,60
3,vc_a,8,120,60
"""


def test_jobs_that_run_as_long_as_the_last_are_estimated_exactly(bench):
    (bench.folder("traces") / JOBS_FILE).write_text(TRACE)
    asked, listed, inside, _ = rows_of(
        "estimates", replace(bench, scale=1, trace=bench.top / "traces", slices=(TraceSlice(1),))
    )
    assert "2 of the 2 jobs that waited" in asked.work
    assert asked.ours == listed.ours == "0.0 min; 0 null"
    assert "waits: 75.0 min" in asked.peer and "Slurm's way: 180.0 min" in asked.peer
    assert inside.ours.startswith("100%")


def test_a_null_counts_against_us():
    exact, null = Waits(60, 0, 60, 60, 0, 0, 180), Waits(60, 0, inf, inf, 0, 0, 180)
    assert next(rows("", [exact, exact, null])).verdict(judged=True) == "aim reached"
    assert next(rows("", [exact, null, null])).fails(judged=True)


def test_the_cost_benchmark_passes_its_own_checks(bench):
    assert [row.problem for row in rows_of("estimate-cost", bench)] == [""] * 4
