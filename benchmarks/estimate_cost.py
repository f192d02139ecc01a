"""What start estimates add to a plan with a long queue, and how rough they are deep in it.

Every job has its own CPU, memory and timeout, so the planner gains nothing from jobs that are alike. The jobs that
have finished are gone from the repo, so the plan itself pays little for them.
"""

import json
import math
import random
from collections.abc import Iterator
from functools import partial
from statistics import fmean, median, quantiles

import msgspec

from benchmarks.bench import HERE, Bench, check
from benchmarks.clusters import cluster, job, projects, teams
from benchmarks.queues import DEMANDS, GANGS, WITH_PRIORITY, own_resources
from benchmarks.repos import GeneratedDocument, GeneratedRepo
from benchmarks.rows import Cost, Row, as_long
from reconciler.calendars import CALENDAR
from reconciler.control.inspecting.snapshots import read_snapshot, snapshot_of
from reconciler.model.observed import Observed, Target
from reconciler.model.records import Records
from reconciler.planning import queries
from reconciler.planning.options import StepOptions
from reconciler.planning.predict import end_attempt, with_simulated_nodes
from reconciler.planning.world import World
from reconciler.repo.load import load
from reconciler.reports.estimates.estimator import LISTING, Estimator
from reconciler.reports.forecast import forecast, run_to_rest

NODES, WAITING, PROJECTS = 500, 2000, 20
DURATIONS = (600, 43_200)  # seconds; even on a logarithmic scale
HISTORY = range(600, 7201, 600)  # the times at which the jobs that are due end, before the snapshot
MUST, AIM = 3, 2


def varied_jobs(count: int, owners: list[str]) -> dict[str, tuple[GeneratedDocument, int]]:
    """By id, each with its duration."""
    chance, found = random.Random(1), {}
    demands = [DEMANDS[at % len(DEMANDS)] for at in range(len(owners))]
    for number, project in enumerate(chance.choices(owners, demands, k=count)):
        duration = round(math.exp(chance.uniform(*map(math.log, DURATIONS))))
        more = {
            "replicas": chance.randint(2, 4) if chance.random() < GANGS else 1,
            "priority": chance.randint(1, 2) if chance.random() < WITH_PRIORITY else 0,
            "timeout": f"{round(duration * chance.uniform(1.5, 4)) + HISTORY.step}s",
        }
        found[f"{project}/j{number}"] = job(project, f"j{number}", own_resources(chance), **more), duration
    return found


def busy_cluster(bench: Bench, nodes: int, waiting: int) -> GeneratedRepo:
    """Its snapshot is taken after two hours of work."""
    quotas = teams(min(PROJECTS, nodes), nodes)
    repo = cluster(bench, f"estimate-cost-{nodes}-{waiting}", nodes, quotas, {"gpu": {}})
    jobs = varied_jobs(10 * nodes + waiting, list(quotas))
    repo.write("jobs", (each for each, _ in jobs.values()))
    desired = load(repo.folder).require()
    empty = Observed(Target(desired.cluster.name, "local", ""), 0.0, {}, Records())
    world = World(desired, with_simulated_nodes(empty, desired), 0.0, CALENDAR)
    run_to_rest(world, StepOptions())
    for now in HISTORY:
        world.advance_to(now)
        for job_id, record in world.records.jobs.items():
            if record.attempt and record.attempt.started_at + jobs[job_id][1] <= now:
                end_attempt(world, job_id, interrupted=False)
        run_to_rest(world, StepOptions())
    queued = [each.id for each in queries.queued_jobs(world)]
    kept = {*queries.placed_jobs(world), *random.Random(1).sample(queued, waiting)}
    repo.write("jobs", ())
    repo.write_jobs([each for job_id, (each, _) in jobs.items() if job_id in kept])
    after = forecast(load(repo.folder).require(), world.observed(), world.now, CALENDAR).world.observed()
    repo.snapshot = repo.folder.with_name("snapshot.json")
    repo.snapshot.write_bytes(msgspec.json.encode(snapshot_of(after)))
    repo.forget_machines()
    repo.commit()
    first, *_, last = quotas
    repo.write("projects", projects(quotas | {first: quotas[first] - 1, last: quotas[last] + 1}))
    repo.commit()
    return repo


def timed(repo: GeneratedRepo, options: tuple[str, ...], waiting: int, *, estimates: bool) -> Cost:
    """Its processor time. The repo's files are in the cache, which makes the plan as cheap as it gets."""
    bench = repo.bench
    program, *arguments = repo.plan_command("-o", "json", *options)
    start = [program] if estimates else [bench.python, "-I", HERE / "without_estimates.py"]
    ran = bench.run(*start, *arguments, env=bench.environment(bench.folder("estimate-cost-cache")))
    pending = [each.get("estimatedStart") or {} for each in json.loads(ran.output)["pending"]]
    check(len(pending) >= 0.9 * waiting, f"only {len(pending)} jobs wait")
    known = sum(each.get("likely") is not None and each.get("latest") is not None for each in pending)
    check(
        known >= 0.95 * len(pending) if estimates else not known, f"{known} of {len(pending)} have estimates"
    )
    return Cost(ran.cost.processor or 0)


def roughness(repo: GeneratedRepo) -> Iterator[Row]:
    assert repo.snapshot
    observed = read_snapshot(repo.snapshot)
    plan, world = forecast(load(repo.folder).require(), observed, observed.at, CALENDAR)
    waiting = [each.job for each in plan.pending]
    listed = Estimator(world).starts(waiting)
    full = Estimator(world, effort=LISTING._replace(work=10**9)).starts(waiting)
    pairs = [(listed[each], full[each]) for each in waiting if listed[each].likely and listed[each].latest]
    errors = [abs(ours.likely - exact.likely) / max(exact.likely - world.now, 1) for ours, exact in pairs]
    yield Row(
        "how far `likely` is there from an unlimited playback's, as a part of the wait",
        f"{median(errors):.0%} at the median, {quantiles(errors, n=10)[-1]:.0%} at the 90th percentile",
    )
    looser = median((ours.latest - world.now) / max(exact.latest - world.now, 1) for ours, exact in pairs)
    holds = fmean(ours.latest >= exact.latest for ours, exact in pairs)
    yield Row(
        "`latest` there, beside that playback's", f"no sooner for {holds:.1%}; {looser:.1f} times as far"
    )


def run(bench: Bench) -> Iterator[Row]:
    nodes, waiting = bench.sized(NODES, least=4), bench.sized(WAITING, least=16)
    repo = busy_cluster(bench, nodes, waiting)
    for options in ((), ("--base", "HEAD~1")):
        with_them, without = (
            partial(timed, repo, options, waiting, estimates=each) for each in (True, False)
        )
        without()  # fills the cache
        ours, peer = bench.medians(with_them, without)
        command = " ".join(("plan --observed", *options[:1]))
        work = f"`{command}`, in processor time: {waiting:,} jobs wait on {nodes:,} nodes"
        yield as_long(work, ours, "without estimates", peer, MUST, AIM)
    yield from roughness(repo)
