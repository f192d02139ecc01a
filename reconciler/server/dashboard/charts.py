"""What the usage page shows: each project's GPUs over time, and the sums of `reconciler usage`."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from reconciler.model.usage import ProjectUsage
from reconciler.model.value import MILLION
from reconciler.reports.timeline import HOUR
from reconciler.reports.usage import UsageLevel, levels, usage_from_levels
from reconciler.server.dashboard.overview import palette_of
from reconciler.server.event_totals import KEPT
from reconciler.server.view_cache import CachedView

PERIODS = {"1h": HOUR, "6h": 6 * HOUR, "24h": 24 * HOUR, "7d": 7 * 24 * HOUR, "30d": KEPT}
_WIDTH, _HEIGHT = 240, 100
_MOST_DISPLACEMENTS = 50


class Chart(NamedTuple):
    """One project's use and quota over the period, as SVG paths."""

    use: ProjectUsage
    top: float  # GPUs
    area: str
    quota: str


def usage_page(cached: CachedView, since: str = "") -> dict[str, object]:
    period, timeline = since if since in PERIODS else "24h", cached.timeline()
    start = min(max(cached.at - PERIODS[period], timeline.began), cached.at)
    found = levels(timeline, start, cached.at, cached.view.world.events)
    usage = usage_from_levels(timeline, found, start, cached.at, cached.view.world.events)
    charts = [_chart(each, found[each.project, each.group], start, cached.at) for each in usage.projects]
    return {
        "period": period,
        "periods": PERIODS,
        "usage": usage,
        "displacements": usage.displacements[::-1][:_MOST_DISPLACEMENTS],
        "charts": charts,
        "palette": palette_of(cached),
    }


def _chart(use: ProjectUsage, found: Sequence[UsageLevel], since: float, until: float) -> Chart:
    used, quota = averages(found, since, until, _WIDTH)
    top = ceil(max(use.peak_gpus, max(each.quota for each in found) / MILLION))
    line = "M0 " + _steps(quota, top).removeprefix("V")
    return Chart(use, top, f"M0 {_HEIGHT}{_steps(used, top)}V{_HEIGHT}z", line)


def averages(
    found: Sequence[UsageLevel], since: float, until: float, count: int
) -> tuple[list[float], list[float]]:
    """GPUs used and guaranteed, in so many equal parts of the period."""
    used, quota, scale = [0.0] * count, [0.0] * count, count / (until - since)
    for level in found:
        start, end = (level.start - since) * scale, (level.end - since) * scale
        for at in range(int(start), min(int(end) + 1, count)):
            overlap = (min(end, at + 1) - max(start, at)) / MILLION
            used[at] += level.used * overlap
            quota[at] += level.quota * overlap
    return used, quota


def _steps(values: Sequence[float], top: float) -> str:
    heights = [round(_HEIGHT * (1 - each / top), 1) + 0.0 for each in values]
    ends = [at for at in range(1, _WIDTH + 1) if at == _WIDTH or heights[at] != heights[at - 1]]
    return "".join(f"V{heights[at - 1]:g}H{at}" for at in ends)
