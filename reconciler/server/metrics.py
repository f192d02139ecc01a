"""The cluster as Prometheus metrics. No series is for one job, so their number doesn't grow as jobs come and go."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter

from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reconciler.control.inspecting import reads
from reconciler.model.gpu_map import condition
from reconciler.model.jobs import project_of
from reconciler.reports.views import job_state, listed_jobs
from reconciler.server.context import ServerContext
from reconciler.server.view_cache import CachedView

disable_created_metrics()  # type: ignore[no-untyped-call]  # or each histogram has a `_created` series

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PHASES = (
    "ready",
    "cordoned",
    "draining",
    "drained",
    "resetting",
    "failed",
    "disk_full",
    "unhealthy",
    "not_ready",
    "lost",
)

Series = Mapping[tuple[str, ...], float]


class _Collected(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def exposition(cached: CachedView, server: ServerContext) -> bytes:
    cluster = cached.memo("metrics", lambda: [*_projects(cached), *_jobs(cached), *_nodes(cached)])
    use = cached.memo("use metrics", lambda: [*_node_use(cached), *_project_use(cached)])
    return generate_latest(_Collected([*cluster, *use, *_busy_time(server), *_server(server)]))


def _metric(
    family: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    labels: Sequence[str],
    series: Series,
) -> Metric:
    metric = family(f"reconciler_{name}", meaning, labels=labels)
    for values, value in sorted(series.items()):
        metric.add_metric(values, value)
    return metric


_gauge = partial(_metric, GaugeMetricFamily)
_counter = partial(_metric, CounterMetricFamily)


def _projects(cached: CachedView) -> Iterator[Metric]:
    shares = {(each.name, each.group, each.parent): each for each in cached.overview.status.projects}
    for name, field, meaning in (
        ("used", "in_use", "GPUs that the jobs of a project hold, or of all of a department."),
        ("promised", "promised", "GPUs that a project's jobs get once other jobs have left them."),
        ("quota", "quota", "GPUs guaranteed to a project."),
        ("fair_share", "fair_share", "GPUs that a project would have in a fair split of present demand."),
    ):
        series: Series = {key: getattr(each, field) for key, each in shares.items()}
        yield _gauge(f"project_{name}_gpus", meaning, ("project", "group", "parent"), series)


def _jobs(cached: CachedView) -> Iterator[Metric]:
    """A series is there from the start, at zero, or `increase` would miss its first rise."""
    world, totals = cached.view.world, cached.totals
    totals.count_all(cached.view)
    projects = world.desired.projects
    states: Counter[tuple[str, ...]] = Counter(
        {(name, state): 0 for name in projects for state in cached.overview.status.jobs}
    )
    for job in listed_jobs(world):
        states[project_of(job), job_state(world.jobs.get(job), world.records.jobs.get(job))] += 1
    yield _gauge("jobs", "Jobs by state. Those pending are the queue.", ("project", "state"), states)
    oldest: dict[tuple[str, ...], float] = {(name,): 0.0 for name in projects}
    for job, since in cached.timeline().queued.items():
        key = (project_of(job),)
        oldest[key] = max(oldest.get(key, 0.0), cached.at - since)
    yield _gauge("oldest_wait_seconds", "The longest that a pending job has waited.", ("project",), oldest)
    for name in projects:
        totals.waited.labels(name)
    for metric in totals.waited.collect():
        metric.samples = [each for each in metric.samples if each.labels["project"] in projects]
        yield metric
    displaced: Series = {
        (name, reason): totals.displaced[name, reason]
        for name in projects
        for reason in ("reclaim", "priority", "idle")
    }
    yield _counter(
        "displacements", "Jobs stopped to make room for another.", ("project", "reason"), displaced
    )


def _nodes(cached: CachedView) -> Iterator[Metric]:
    pools = cached.overview.status.pools
    phases: Counter[tuple[str, ...]] = Counter({(pool.name, phase): 0 for pool in pools for phase in _PHASES})
    unusable: Counter[tuple[str, ...]] = Counter({(pool.name,): 0 for pool in pools})
    for node in (each.node for each in cached.overview.nodes):
        phases[node.pool or "", condition(node).replace(" ", "_") or "ready"] += 1
        unusable[node.pool or "",] += len(node.gpus_unusable)
    yield _gauge("nodes", "Nodes by phase.", ("pool", "phase"), phases)
    declared = cached.view.world.desired.pools.values()
    failing = Counter({(pool.name, check.name): 0 for pool in declared for check in pool.health_checks})
    failing.update(
        (x.node.pool or "", check) for x in cached.overview.nodes for check in x.node.failed_checks
    )
    meaning = "Nodes on which a health check fails, closed or not."
    yield _gauge("health_check_failing_nodes", meaning, ("pool", "check"), dict(failing.items()))
    yield _gauge("pool_gpus", "GPUs in a pool.", ("pool",), {(x.name,): x.gpus for x in pools})
    yield _gauge("pool_used_gpus", "GPUs that jobs hold.", ("pool",), {(x.name,): x.gpus_used for x in pools})
    yield _gauge(
        "pool_unusable_gpus", "GPUs that are faulty, disabled or taken by others.", ("pool",), unusable
    )


def _node_use(cached: CachedView) -> Iterator[Metric]:
    """What is unknown has no series."""
    samples = cached.view.real_use.samples
    nodes = {
        (name, each.node.pool or "", _flag(samples[name].simulated)): samples[name].gpus
        for name, each in cached.nodes.items()
        if name in samples
    }
    for name, field, combine, meaning in (
        ("measured_gpus", "utilisation", len, "A node's GPUs whose utilisation is known."),
        ("busy_gpus", "utilisation", sum, "The sum of those GPUs' utilisation, each from 0 to 1."),
        ("gpu_memory_used_bytes", "memory_used", sum, "Memory in use on the GPUs that report it."),
        ("gpu_power_watts", "power", sum, "Power drawn by the GPUs that report it."),
        ("gpu_temperature_celsius", "temperature", max, "The temperature of a node's hottest GPU."),
    ):
        known = {
            key: [x for x in map(attrgetter(field), gpus) if x is not None] for key, gpus in nodes.items()
        }
        series: Series = {key: combine(values) for key, values in known.items() if values}
        yield _gauge(f"node_{name}", meaning, ("node", "pool", "simulated"), series)


def _project_use(cached: CachedView) -> Iterator[Metric]:
    measured: defaultdict[tuple[str, ...], float] = defaultdict(float)
    busy: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for job in cached.view.read(reads.top).jobs if cached.view.real_use.samples else ():
        if job.busy_gpus is not None:
            measured[key := (project_of(job.job), _flag(job.simulated))] += job.measured_gpus
            busy[key] += job.busy_gpus
    labels = ("project", "simulated")
    yield _gauge("project_measured_gpus", "Booked GPUs whose utilisation is known.", labels, measured)
    yield _gauge("project_busy_gpus", "The sum of those GPUs' utilisation, each from 0 to 1.", labels, busy)


def _busy_time(server: ServerContext) -> Iterator[Metric]:
    totals = server.recorder.totals if server.recorder else {}
    for field, meaning in (
        ("measured", "Booked GPU-time whose utilisation is known."),
        ("busy", "That time, multiplied by the utilisation."),
    ):
        series: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for account, time in totals.items():
            series[account.project, _flag(account.simulated)] += getattr(time, field)
        yield _counter(f"project_{field}_gpu_seconds", meaning, ("project", "simulated"), series)


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _server(server: ServerContext) -> Iterator[Metric]:
    controller, follower = server.controller, server.follower
    yield from controller.step_times.collect()
    if at := controller.last_step_at:
        yield _gauge("loop_timestamp_seconds", "When the loop last finished a pass.", (), {(): at})
    if accepted := controller.accepted:
        meaning = "When the revision in force was applied."
        yield _gauge("applied_timestamp_seconds", meaning, (), {(): accepted.at})
    errors: Series = {
        ("fetch",): follower.failures if follower else 0,
        ("revision",): controller.refused_revisions,
        ("loop",): controller.failed_steps,
    }
    yield _counter("sync_errors", "Failed fetches, refused revisions and failed passes.", ("stage",), errors)
    refusal = controller.attempted and controller.attempted.refusal
    failing: Series = {
        ("fetch",): bool(follower and follower.trouble),
        ("revision",): bool(refusal or (accepted and accepted.held_back)),
        ("loop",): bool(controller.trouble),
    }
    yield _gauge("sync_failing", "1 while the latest try at this stage has failed.", ("stage",), failing)
