"""What the calendar shows: each pool's window and each reservation, in the Cluster's time zone."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import islice
from math import inf
from typing import Annotated, NamedTuple
from zoneinfo import ZoneInfo

from fastapi import Query

from reconciler.model.names import natural_key
from reconciler.model.plan import ComingWindow
from reconciler.model.policy import Window
from reconciler.reports.calendar_views import window_openings
from reconciler.server.dashboard.overview import palette_of
from reconciler.server.view_cache import CachedView

_PERIODS = (7, 14, 28, 91)
_MOST_LABELS = 7
_MOST_BARS = 400  # in a row
_OPENINGS_LISTED = 3


class Period(NamedTuple):
    """The days that are drawn. Places in it are percentages."""

    start: float
    end: float

    def place(self, at: float) -> float:
        return round(100 * (min(max(at, self.start), self.end) - self.start) / (self.end - self.start), 2)

    def bars(self, spans: Iterable[tuple[float, float]]) -> Iterator[tuple[float, float]]:
        """The left edge and the width of those that lie in it. Even a short one can be seen."""
        for start, end in spans:
            if start < self.end and end > self.start:
                yield self.place(start), max(round(self.place(end) - self.place(start), 2), 0.25)


class PoolWindow(NamedTuple):
    pool: str
    window: Window
    openings: list[float]  # the next few, and the present one
    bars: list[tuple[float, float]]
    coming: ComingWindow | None  # None: no node waits for it
    changing: list[str]  # the nodes that are in a transition now


def calendar(cached: CachedView, days: Annotated[int, Query(ge=1, le=366)] = 14) -> dict[str, object]:
    world, status = cached.view.world, cached.overview.status
    today = datetime.fromtimestamp(cached.at, ZoneInfo(status.time_zone)).replace(
        hour=0, minute=0, second=0, microsecond=0
    )
    midnights = [today + timedelta(days=each) for each in range(days + 1)]
    period = Period(today.timestamp(), midnights[-1].timestamp())
    labelled = midnights[: -1 : -(-days // _MOST_LABELS)]
    return {
        "days": days,
        "periods": _PERIODS,
        "period": period,
        "now": cached.at,
        "midnights": [period.place(each.timestamp()) for each in (midnights if days <= 28 else labelled)],
        "labels": [(period.place(each.timestamp()), each) for each in labelled],
        "windows": sorted(_pool_windows(cached, period), key=lambda x: (x.openings[0], natural_key(x.pool))),
        "describe_time": world.describe_time,
        "palette": palette_of(cached),
    }


def _pool_windows(cached: CachedView, period: Period) -> Iterator[PoolWindow]:
    world, coming = cached.view.world, {each.pool: each for each in cached.overview.status.windows}
    in_transition = [x.node for x in cached.nodes.values() if x.node.phase in ("draining", "resetting")]
    for pool in world.desired.pools.values():
        if (window := pool.rollout.window) and (pool.nodes or pool.selector is not None):
            drawn = window_openings(world, window, period.end, (period.end - period.start) / _MOST_BARS)
            yield PoolWindow(
                pool.name,
                window,
                list(islice(window_openings(world, window, inf), _OPENINGS_LISTED)),
                list(period.bars((each, each + window.duration) for each in drawn)),
                coming.get(pool.name),
                [each.name for each in in_transition if each.pool == pool.name],
            )
