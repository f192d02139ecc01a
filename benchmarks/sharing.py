"""Replays the Philly trace through `reconciler simulate`, with default settings, beside three plain policies.

The figures don't vary from run to run, so each slice is played once, whatever `--runs` is.
"""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.bench import Bench, TraceSlice, check
from benchmarks.clusters import GPUS_A_NODE
from benchmarks.philly import TraceJob, philly_repo, read_jobs
from benchmarks.rows import Cost, Row, Threshold
from benchmarks.simulations import SimulateCommand
from benchmarks.yardsticks import LARGE, POLICIES, SharingFigures, Yardstick, figures

SLICES = (TraceSlice(32, every=4), TraceSlice(144), TraceSlice(176))
MARGIN = 1.2  # over `borrow`, for the sums
LOST_AIM = 1  # percent
MEASURES = (  # in the order of Figures
    ("mean delay", "{:,} s"),
    (f"mean delay of jobs of {LARGE} GPUs or more", "{:,} s"),
    ("GPU time lost", "{:.2f}%"),
)


def replayed(bench: Bench, part: TraceSlice, jobs: Sequence[TraceJob]) -> tuple[SharingFigures, Cost]:
    repo = philly_repo(bench, f"sharing-{part.nodes}-{part.every}-{part.first}", jobs, part.nodes)
    played = SimulateCommand(repo, [job.as_arrival() for job in jobs]).play()
    lost = 3600 * sum(job["lostGpuHours"] for job in played.jobs)
    return figures(jobs, [job["end"] for job in played.jobs], lost), played.cost


def unjudged(subject: str, ours: SharingFigures, peers: Mapping[str, SharingFigures]) -> Iterator[Row]:
    for at, (measure, form) in enumerate(MEASURES):
        beside = ", ".join(f"`{policy}` {form.format(each[at])}" for policy, each in peers.items())
        borrow = peers["borrow"][at]
        ratio = f"{ours[at] / borrow:.2f} of `borrow`'s" if borrow else ""
        yield Row(f"{subject}: {measure}", form.format(ours[at]), beside, ratio)


def slice_rows(subject: str, ours: SharingFigures, peers: Mapping[str, SharingFigures]) -> list[Row]:
    delay, *others = unjudged(subject, ours, peers)
    must = Threshold("below `fixed`'s", ours.delay < peers["fixed"].delay)
    is_ideal = ours.delay <= peers["greedy"].delay and ours.lost < LOST_AIM
    aim = Threshold(f"`greedy`'s, with under {LOST_AIM}% lost", is_ideal)
    return [delay._replace(must=(must,), aim=aim), *others]


def summed_rows(
    ours: Sequence[SharingFigures], peers: Sequence[Mapping[str, SharingFigures]]
) -> Iterator[Row]:
    our_sums, sums = total(ours), {policy: total([each[policy] for each in peers]) for policy in POLICIES}
    rows = unjudged("summed over those replays", our_sums, sums)
    for row, figure, borrow in zip(rows, our_sums, sums["borrow"], strict=True):
        yield row.also(Threshold(f"at most {MARGIN:g} of `borrow`'s", figure <= MARGIN * borrow))


def total(parts: Sequence[SharingFigures]) -> SharingFigures:
    return SharingFigures(*map(sum, zip(*parts, strict=True)))


def run(bench: Bench) -> Iterator[Row]:
    all_ours, all_peers = [], []
    for part in bench.slices or SLICES:
        jobs = read_jobs(bench, part)
        largest = max(job.size for job in jobs)
        check(largest <= part.nodes * GPUS_A_NODE, f"a job of {largest} GPUs can't fit in the slice {part}")
        peers = {policy: Yardstick(jobs, part.nodes, policy).run() for policy in POLICIES}
        ours, cost = replayed(bench, part, jobs)
        subject = f"Philly {part}, {len(jobs):,} jobs on {part.nodes:,} nodes"
        yield from slice_rows(subject, ours, peers)
        yield Row(f"{subject}: `simulate`, once", str(cost))
        all_ours.append(ours)
        all_peers.append(peers)
    yield from summed_rows(all_ours, all_peers)
