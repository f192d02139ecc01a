"""A chart of values over time, which the macro `time_chart` draws.

A series has one value for each of a number of equal parts of the period. Its SVG path is in those very units: x is the
part's index, and y the value. So `static/charts.js` reads the values for the pointer from the path, and they are sent
once. It also adds the dated ticks, since only the browser knows its time zone.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import floor, log10
from typing import Literal, NamedTuple

_ROUND_TOPS = (1, 2, 3, 4, 6, 8, 10)


class Series(NamedTuple):
    name: str
    values: Sequence[float | None]  # None is unknown, and leaves a gap
    style: Literal["area", "line", "limit"] = "area"  # a limit is dashed, and has its last value beside it
    colour: str = "filled"  # a class of figures.css

    @property
    def last(self) -> float | None:
        return self.values[-1] if self.values else None

    @property
    def path(self) -> str:
        return "".join(self._steps())

    def _steps(self) -> Iterator[str]:
        x, is_open, closing = 0, False, "V0" if self.style == "area" else ""
        for value, run in groupby(None if each is None else round(each, 2) + 0.0 for each in self.values):
            start, x = x, x + len(list(run))
            if value is None:
                yield closing * is_open
            else:
                opening = f"M{start} 0V" if self.style == "area" else f"M{start} "
                yield f"{'V' if is_open else opening}{value:.10g}H{x}"
            is_open = value is not None
        yield closing * is_open


class TimeChart(NamedTuple):
    since: float
    until: float
    series: Sequence[Series]  # all of one length, in the order of painting
    top: float  # of the scale
    unit: str = ""  # follows each value, like "%" or " GiB"


def round_top(highest: float) -> float:
    """The least round number that is no lower, and whose half is round too."""
    scale: float = 10.0 ** floor(log10(highest)) if highest > 1 else 1
    return next(each * scale for each in _ROUND_TOPS if each * scale >= highest - 1e-9)
