"""Scores start estimates on the Philly trace, for a sample of the jobs that waited, beside two baselines.

Each is made as its job arrives, as `run` and `explain` make it. Our jobs have no timeouts, so it has only the past to
go by. The figures don't vary from run to run, so each slice is played once, whatever `--runs` is.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.bench import Bench, TraceSlice, check
from benchmarks.clusters import GPUS_A_NODE
from benchmarks.estimates_replay import RECENT_WAITS, Question, Replay
from benchmarks.philly import TraceJob, philly_repo, read_jobs
from benchmarks.rows import Row, Threshold
from reconciler.calendars import CALENDAR
from reconciler.planning.options import StepOptions
from reconciler.planning.step import advance
from reconciler.planning.world import World
from reconciler.repo.load import load
from reconciler.reports.estimates.estimator import Estimator
from reconciler.reports.estimates.playback import Playback, unfinished_part

SLICES = (TraceSlice(32, every=4), TraceSlice(16, every=8, first=1), TraceSlice(64, every=2, first=1))
QUESTIONS = 200  # of each slice
TIMEOUT_FACTOR = 3
INSIDE_AIM = 0.8


class Waits(NamedTuple):
    """Of one job, in seconds. What is null is infinite."""

    real: float
    earliest: float
    likely: float
    listed: float  # `likely` in a listing, which takes less trouble
    recent: float
    recent_if_any: float
    slurm: float


def slurms_start(world: World, job_id: str, trace: Mapping[str, TraceJob]) -> float:
    desired, observed = unfinished_part(world)
    jobs = {
        name: replace(job, terms=replace(job.terms, timeout=TIMEOUT_FACTOR * trace[name].duration))
        for name, job in desired.jobs.items()
    }
    playback = Playback(replace(desired, jobs=jobs), observed, CALENDAR, lambda job, elapsed: inf)
    return playback.play([job_id], 10**9, lambda: None).starts.get(job_id, inf)


def answer(question: Question, start: float, trace: Mapping[str, TraceJob]) -> Waits:
    job_id, now = question.job, question.observed.at
    world = World(question.desired, question.observed, now, CALENDAR)
    advance(world, StepOptions())
    asked = Estimator(world, is_asked=True)
    estimate = asked.starts([job_id])[job_id]
    listed = Estimator(world, run_times=asked.run_times).likely([job_id])[job_id]
    ours = (inf if at is None else at - now for at in (estimate.earliest, estimate.likely, listed))
    slurm = slurms_start(world, job_id, trace) - now
    return Waits(start - now, *ours, question.recent_wait, question.recent_wait_if_any, slurm)


def median_error(scored: Sequence[Waits], field: str) -> float:
    """No answer is an infinite error."""
    return median(abs(getattr(each, field) - each.real) for each in scored)


def minutes(seconds: float) -> str:
    return f"{seconds / 60:,.1f} min"


def rows(subject: str, scored: Sequence[Waits]) -> Iterator[Row]:
    recent, if_any, slurm = (median_error(scored, each) for each in ("recent", "recent_if_any", "slurm"))
    best = min(recent, if_any, slurm)
    beside = (
        f"the mean of the project's last {RECENT_WAITS} waits: {minutes(recent)}, or {minutes(if_any)} without "
        f"those of zero; Slurm's way: {minutes(slurm)}"
    )
    for field, where in (("likely", "asked about"), ("listed", "in a listing")):
        error, nulls = median_error(scored, field), sum(getattr(each, field) == inf for each in scored)
        yield Row(
            f"{subject}: median error of `likely`, {where}",
            f"{minutes(error)}; {nulls} null",
            beside,
            f"{error / best:.2f} of the best" if best else "",
            must=(Threshold("below both", error < best),),
            aim=Threshold("half", error <= best / 2),
        )
    inside = fmean(each.earliest <= each.real for each in scored)
    yield Row(
        f"{subject}: starts inside the range, which has no `latest` without timeouts",
        f"{inside:.0%}; the median `earliest` is {minutes(median(each.earliest for each in scored))}",
        f"the median wait is {minutes(median(each.real for each in scored))}",
        aim=Threshold(f"{INSIDE_AIM:.0%}", inside >= INSIDE_AIM),
    )
    closed = fmean(each.earliest <= each.real <= each.slurm for each in scored)
    yield Row(f"{subject}: the same, with Slurm's way as its end", f"{closed:.0%}")


def run(bench: Bench) -> Iterator[Row]:
    for part in bench.slices or SLICES:
        jobs = read_jobs(bench, part)
        largest = max(job.size for job in jobs)
        check(largest <= part.nodes * GPUS_A_NODE, f"a job of {largest} GPUs can't fit in the slice {part}")
        repo = philly_repo(bench, f"estimates-{part.nodes}-{part.every}-{part.first}", jobs, part.nodes)
        replay = Replay(load(repo.folder).require(), jobs, QUESTIONS)
        replay.play()
        check(replay.questions, f"no job waits in the slice {part}")
        scored = [answer(each, replay.starts[each.job], replay.jobs) for each in replay.questions]
        yield from rows(f"Philly {part}, {len(scored):,} of the {replay.waited:,} jobs that waited", scored)
