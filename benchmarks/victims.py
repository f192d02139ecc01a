"""Compares the planner's victims with the cheapest that an exhaustive search finds.

It plans in this process, so `--reconciler` has no effect. `compare(random_case(seed))` repeats one case.
"""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.bench import Bench, check
from benchmarks.clusters import pool, projects
from benchmarks.repos import GeneratedDocument
from benchmarks.rows import Row
from benchmarks.victim_cases import CLAIMANT, CORES_A_GPU, Case, CaseJob, random_case, work
from reconciler.calendars import CALENDAR
from reconciler.model.desired import DesiredState
from reconciler.model.observed import Observed, Target
from reconciler.model.plan import Plan, Start, Stop
from reconciler.model.records import Placement, Records
from reconciler.planning.predict import with_simulated_nodes
from reconciler.repo.load import load
from reconciler.reports.forecast import forecast

CASES = 2000
NOW = 1e9


class Comparison(NamedTuple):
    cheapest: tuple[CaseJob, ...] | None  # None: no allowed set makes room
    chosen: tuple[CaseJob, ...]  # what the planner stops for the claimant
    fault: str  # the rule that its choice breaks, if any
    knock_on: int  # further stops, made for victims that look for new room

    @property
    def gave_up(self) -> bool:
        return self.cheapest is not None and not self.chosen

    @property
    def excess(self) -> int:
        """GPU-seconds that it loses needlessly."""
        return work(self.chosen) - work(self.cheapest) if self.cheapest and self.chosen else 0

    @property
    def is_miss(self) -> bool:
        return self.gave_up or self.excess > 0


def compare(case: Case) -> Comparison:
    plan = planned(case)
    stops = [each for each in plan.actions if isinstance(each, Stop)]
    stopped = {each.job for each in stops if each.claimant == CLAIMANT}
    chosen = tuple(job for job in case.running if job.id in stopped)
    starts = any(isinstance(each, Start) and each.job == CLAIMANT for each in plan.actions)
    fault = ""
    if not case.allows(chosen):
        fault = "a job is stopped while its project is within quota"
    elif stops and not starts:
        fault = "jobs are stopped, and the claimant doesn't start"
    elif starts and not case.fits_without(chosen):  # it uses room that a victim's own victim left
        chosen = tuple(job for job in case.running if job.id in {each.job for each in stops})
        fault = (
            "" if case.fits_without(chosen) else "the claimant starts, and the stops don't make room for it"
        )
    return Comparison(case.cheapest_victims(), chosen, fault, len(stops) - len(chosen))


def planned(case: Case) -> Plan:
    """The plan for a commit that adds the claimant."""
    desired = _desired(case, case.nodes, (*case.running, case.claimant))
    return forecast(desired, with_simulated_nodes(_before(case), desired), NOW, CALENDAR).plan


def _before(case: Case) -> Observed:
    """The planner starts the jobs on nodes with room to spare. They then get the case's places and ages."""
    roomy = _desired(case, [sum(case.nodes)] * len(case.nodes), case.running)
    empty = with_simulated_nodes(Observed(Target("small", "local", ""), NOW, {}, Records()), roomy)
    observed = forecast(roomy, empty, NOW, CALENDAR).world.observed()
    records, names = observed.records.copy(), sorted(observed.nodes)
    free = [iter(range(gpus)) for gpus in case.nodes]
    for job in case.running:
        record = records.jobs[job.id]
        check(record.attempt, f"{job.id} doesn't start on an empty cluster")
        places = tuple(Placement(names[at], tuple(itertools.islice(free[at], job.gpus))) for at in job.nodes)
        attempt = replace(record.attempt, placements=places, started_at=NOW - job.age)
        records.jobs[job.id] = replace(record, attempt=attempt)
    return replace(observed, records=records)


def _desired(case: Case, nodes: Sequence[int], jobs: Sequence[CaseJob]) -> DesiredState:
    machines = (
        GeneratedDocument("SimulatedNode", f"gpu-{at}", {"gpus": gpus, "cpu": gpus * CORES_A_GPU})
        for at, gpus in enumerate(nodes)
    )
    cluster = [GeneratedDocument("Cluster", "small", {}), pool("gpu"), *machines, *projects(case.quotas)]
    text = "---\n".join(each.text() for each in (*cluster, *map(_document, jobs)))
    with tempfile.TemporaryDirectory(prefix="empty-repo-") as empty:
        return load(Path(empty), overlay={"all.yaml": text.encode()}).require()


def _document(job: CaseJob) -> GeneratedDocument:
    resources = {"gpus": job.gpus} | ({"cpu": job.cpu} if job.cpu else {})
    spec = {"project": job.project, "command": ["true"], "replicas": job.replicas, "resources": resources}
    return GeneratedDocument("Job", job.id.partition("/")[2], spec)


def run(bench: Bench) -> Iterator[Row]:
    results = {seed: compare(random_case(seed)) for seed in range(bench.sized(CASES, least=20))}
    faults = [f"seed {seed}: {each.fault}" for seed, each in results.items() if each.fault]
    check(not faults, f"{len(faults)} plans break a rule, such as {faults[:1]}")
    solvable = {seed: each for seed, each in results.items() if each.cheapest}
    misses = [seed for seed, each in solvable.items() if each.is_miss]
    yield Row(
        f"misses of the cheapest victims, in the {len(solvable):,} of {len(results):,} small cases that have any",
        f"{len(misses):,} ({len(misses) / len(solvable):.2%})" + _such_as(misses),
    )
    gave_up = [seed for seed in misses if solvable[seed].gave_up]
    yield Row("misses where it stops nothing", f"{len(gave_up):,}" + _such_as(gave_up))
    times = {seed: work(each.chosen) / work(each.cheapest) for seed, each in solvable.items() if each.excess}
    how_much = ""
    if times:
        worst = max(times, key=times.__getitem__)
        how_much = f"; median {median(times.values()):,.2f} times the least, worst {times[worst]:,.2f} (seed {worst})"
    yield Row("misses where it loses more work", f"{len(times):,}{how_much}")
    served = [each for each in solvable.values() if each.chosen]
    check(served, "the planner never stops a job")
    ours = sum(work(each.chosen) for each in served) / 3600
    least = sum(work(each.cheapest) for each in served) / 3600
    yield Row(
        f"work lost in the {len(served):,} cases where it makes room",
        f"{ours:,.0f} GPU-hours",
        f"exhaustive search: {least:,.0f}",
        f"{ours / least:.3f} as much",
    )
    knock_on = [seed for seed, each in results.items() if each.knock_on]
    yield Row(
        "cases where a victim then displaces another job, not counted above",
        f"{len(knock_on):,}" + _such_as(knock_on),
    )


def _such_as(seeds: Sequence[int]) -> str:
    return f", first at seed {seeds[0]}" if seeds else ""
