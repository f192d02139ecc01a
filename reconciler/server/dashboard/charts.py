"""What the usage page shows: each project's GPUs over time, and the sums of `reconciler usage`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from reconciler.calendars import parse_time, timestamp
from reconciler.model.errors import BadValue
from reconciler.model.quantities import parse_duration
from reconciler.model.usage import ProjectUsage, Usage
from reconciler.model.value import MILLION
from reconciler.reports.usage import UsageLevel, levels, usage_from_levels
from reconciler.server.dashboard.overview import palette_of
from reconciler.server.dashboard.time_chart import Series, TimeChart, round_top
from reconciler.server.view_cache import CachedView

_PERIODS = ("1h", "6h", "24h", "7d", "30d")
_POINTS = 240
_MOST_DISPLACEMENTS = 50


class TeamTotal(NamedTuple):
    """GPU-hours over all quota groups."""

    name: str  # empty for the whole cluster
    gpu_hours: float
    measured_hours: float
    busy_hours: float | None
    simulated_hours: float
    over_quota: float


def may_be_long(since: str = "", until: str = "") -> bool:
    """Whether the period may begin before the events that the server keeps in memory."""
    return since not in ("", *_PERIODS)


def usage_page(cached: CachedView, since: str = "", until: str = "") -> dict[str, object]:
    """Each is a duration before now, or a date in the Cluster's time zone."""
    since, zone = since.strip() or "24h", cached.view.desired.cluster.time_zone
    values: dict[str, object] = {"since": since, "until": until, "periods": _PERIODS, "zone": zone}
    try:
        start, end = _moment(since, cached.at, zone), min(_moment(until or "0", cached.at, zone), cached.at)
        if start >= end:
            raise BadValue("the period is empty", "It must begin in the past, and before its end.")
    except BadValue as error:
        return values | {"problem": error}
    timeline = cached.totals.timeline_since(cached.view, start)
    is_shortened, start = start < timeline.began, min(max(start, timeline.began), end)
    found = levels(timeline, start, end, cached.view.world.events)
    usage = usage_from_levels(timeline, found, start, end, cached.view.world.events)
    usage = cached.view.real_use.with_busy_hours(usage, timeline)
    top = round_top(max((max(x.used, x.quota) for each in found.values() for x in each), default=0) / MILLION)
    palette, charts = palette_of(cached), []
    for use in usage.projects:
        used, quota = averages(found[use.project, use.group], start, end, _POINTS)
        series = Series("booked", used, "area", palette.colour(use.project)), Series("quota", quota, "limit")
        charts.append((use, TimeChart(start, end, series, top)))
    return values | {
        "problem": None,
        "usage": usage,
        "is_shortened": is_shortened,
        "totals": _team_totals(usage),
        "displacements": usage.displacements[::-1][:_MOST_DISPLACEMENTS],
        "charts": charts,
        "palette": palette,
    }


def _moment(text: str, now: float, zone: str) -> float:
    return timestamp(parse_time(text), zone) if re.match(r"\s*\d+-", text) else now - parse_duration(text)


def _team_totals(usage: Usage) -> list[TeamTotal]:
    """Of each department and each project outside one, the largest first; and then their sum."""
    teams: defaultdict[str, list[ProjectUsage]] = defaultdict(list)
    for use in (each for each in usage.projects if not each.parent):
        teams[use.project].append(use)
    totals = sorted((_total(name, uses) for name, uses in teams.items()), key=lambda each: -each.gpu_hours)
    return [*totals, _total("", [use for uses in teams.values() for use in uses])] if teams else []


def _total(name: str, uses: Sequence[ProjectUsage]) -> TeamTotal:
    busy = [each.busy_hours for each in uses if each.busy_hours is not None]
    return TeamTotal(
        name,
        sum(each.gpu_hours for each in uses),
        sum(each.measured_hours for each in uses),
        sum(busy) if busy else None,
        sum(each.simulated_hours for each in uses),
        sum(each.over_quota for each in uses),
    )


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
