"""The replay beside its yardsticks, on a few jobs in the form of the Philly trace."""

from dataclasses import replace

import pytest

from benchmarks.__main__ import rows_of, trace_slice
from benchmarks.bench import CheckFailed, TraceSlice
from benchmarks.philly import JOBS_FILE, TraceJob, philly_repo, read_jobs
from benchmarks.sharing import slice_rows, summed_rows
from benchmarks.simulations import SimulateCommand
from benchmarks.yardsticks import SharingFigures, Yardstick

# On two nodes, `a` borrows the second one, and ten minutes later `b` wants it.
TRACE = """job_id,user,num_gpu,submit_time,duration
0,vc_b,8,10,20
1,vc_a,8,0,100
2,vc_b,0,5,20
3,vc_a,8,0,100
4,vc_b,12,1000,20
"""


@pytest.fixture
def traced(bench):
    (bench.folder("traces/philly") / JOBS_FILE).write_text(TRACE)
    return replace(bench, scale=1, trace=bench.top / "traces", slices=(TraceSlice(2),))


@pytest.mark.parametrize(
    ("policy", "minutes", "lost"),
    [("fixed", 100, 0), ("greedy", 90, 0), ("borrow", 30, round(100 * 80 / 2080, 2))],
)
def test_the_yardsticks(traced, policy, minutes, lost):
    delay = 60 * minutes / 4
    assert Yardstick(read_jobs(traced, TraceSlice(2)), 2, policy).run() == (delay, delay, lost)


def test_the_scheduler_does_what_borrow_does_where_there_is_no_choice(traced):
    rows = list(rows_of("sharing", traced))
    assert [row.ours for row in rows[:3]] == ["450 s", "450 s", "3.85%"]
    assert [row.verdict(judged=True) for row in rows] == ["reached", "", "", "", *["reached"] * 3]


def test_a_slice_counts_the_jobs_that_use_a_gpu(traced):
    own_folder = replace(traced, trace=traced.trace / "philly")
    jobs = read_jobs(own_folder, trace_slice("2:2:1"))
    assert [(job.team, job.arrival, job.replicas, job.gpus) for job in jobs] == [
        ("vc-a", 0, 1, 8),
        ("vc-b", 60_000, 3, 4),
    ]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"trace": None}, f"give --trace the folder that holds {JOBS_FILE}"),
        ({"slices": (TraceSlice(1),)}, "a job of 12 GPUs can't fit"),
        ({"slices": (TraceSlice(2, first=9),)}, "has no job in the slice 2:1:9"),
    ],
)
def test_what_cannot_be_replayed(traced, change, problem):
    (row,) = rows_of("sharing", replace(traced, **change))
    assert problem in row.problem


def test_a_job_that_never_runs_fails_the_replay(bench):
    jobs = [TraceJob(0, "a", 1, 0, 60), TraceJob(1, "a", 16, 0, 60)]
    simulation = SimulateCommand(
        philly_repo(bench, "small", jobs, nodes=1), [job.as_arrival() for job in jobs]
    )
    with pytest.raises(CheckFailed, match="jobs that succeeded: 1, where it should be 2"):
        simulation.play()


PEERS = {
    "fixed": SharingFigures(200, 900, 0),
    "greedy": SharingFigures(90, 400, 0),
    "borrow": SharingFigures(100, 500, 5),
}


@pytest.mark.parametrize(
    ("delay", "lost", "verdict"),
    [(200, 0, "MISSED: below `fixed`'s"), (91, 0, "reached"), (90, 1, "reached"), (90, 0.99, "aim reached")],
)
def test_the_bars_of_a_replay(delay, lost, verdict):
    assert slice_rows("", SharingFigures(delay, 0, lost), PEERS)[0].verdict(judged=True) == verdict


def test_only_the_sums_are_held_to_borrow():
    rows = summed_rows([SharingFigures(190, 601, 1), SharingFigures(50, 600, 11.1)], [PEERS, PEERS])
    assert [row.fails(judged=True) for row in rows] == [False, True, True]
