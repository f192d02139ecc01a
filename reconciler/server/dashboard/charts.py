"""What the usage page shows: each project's GPUs over time, and the sums of `reconciler usage`."""

from collections.abc import Sequence

from reconciler.model.value import MILLION
from reconciler.reports.timeline import HOUR
from reconciler.reports.usage import UsageLevel, levels, usage_from_levels
from reconciler.server.dashboard.overview import palette_of
from reconciler.server.dashboard.time_chart import Series, TimeChart, round_top
from reconciler.server.event_totals import KEPT
from reconciler.server.view_cache import CachedView

PERIODS = {"1h": HOUR, "6h": 6 * HOUR, "24h": 24 * HOUR, "7d": 7 * 24 * HOUR, "30d": KEPT}
_POINTS = 240
_MOST_DISPLACEMENTS = 50


def usage_page(cached: CachedView, since: str = "") -> dict[str, object]:
    period, timeline = since if since in PERIODS else "24h", cached.timeline()
    start = min(max(cached.at - PERIODS[period], timeline.began), cached.at)
    found = levels(timeline, start, cached.at, cached.view.world.events)
    usage = usage_from_levels(timeline, found, start, cached.at, cached.view.world.events)
    usage = cached.view.real_use.with_busy_hours(usage)
    top = round_top(max((max(x.used, x.quota) for each in found.values() for x in each), default=0) / MILLION)
    palette, charts = palette_of(cached), []
    for use in usage.projects:
        used, quota = averages(found[use.project, use.group], start, cached.at, _POINTS)
        series = Series("booked", used, "area", palette.colour(use.project)), Series("quota", quota, "limit")
        charts.append((use, TimeChart(start, cached.at, series, top)))
    return {
        "period": period,
        "periods": PERIODS,
        "usage": usage,
        "displacements": usage.displacements[::-1][:_MOST_DISPLACEMENTS],
        "charts": charts,
        "palette": palette,
    }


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
