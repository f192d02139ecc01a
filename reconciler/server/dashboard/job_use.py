"""The charts of an attempt's real use, which `job_use.html` draws on the job's page."""

from typing import NamedTuple

from reconciler.model.hardware import GIB
from reconciler.model.top import JobUse
from reconciler.model.use_history import UsePoint, in_slots, merged
from reconciler.reports.top import job_uses
from reconciler.server.dashboard.time_chart import Series, TimeChart, round_top
from reconciler.server.view_cache import CachedView

_SLOTS = 200
_FIGURES = (  # each with its title, and what turns it into its unit
    ("utilisation", "GPU utilisation", 100, "%"),
    ("gpu_memory", "Memory of each GPU", 1 / GIB, " GiB"),
    ("cpu", "CPU cores of each replica", 1, ""),
    ("memory", "Memory of each replica", 1 / GIB, " GiB"),
)


class UseChart(NamedTuple):
    title: str
    mean: float
    chart: TimeChart


class AttemptUse(NamedTuple):
    now: JobUse | None  # while it runs
    mean: UsePoint | None
    simulated: bool
    charts: list[UseChart]  # of what is known


def attempt_use(cached: CachedView, job: str, attempt: int) -> AttemptUse:
    world, real_use = cached.view.world, cached.view.real_use
    record = world.records.jobs.get(job)
    is_running = record and record.attempt and record.attempts == attempt
    now = next(job_uses(world, [job], real_use.samples)) if is_running else None
    history = real_use.attempt(job, attempt, record.serial if record else 0)
    simulated = bool((history and history.simulated) or (now and now.simulated))
    if history is None:
        return AttemptUse(now, None, simulated, [])
    mean, slots, charts = merged(history.points), in_slots(history.points, _SLOTS), []
    for name, title, scale, unit in _FIGURES:
        if (average := getattr(mean, name)) is not None:
            known = (getattr(each, name) if each else None for each in slots)
            values = [None if each is None else each * scale for each in known]
            top = 100 if unit == "%" else round_top(max(filter(None, values), default=0))
            chart = TimeChart(mean.start, mean.end, [Series(title, values)], top, unit)
            charts.append(UseChart(title, average * scale, chart))
    return AttemptUse(now, mean, simulated, charts)
