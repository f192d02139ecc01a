"""A simulation's clock begins at 0. This gives it a date, for schedules, windows and reservations."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.model.calendar import Calendar
from reconciler.model.desired import DesiredState
from reconciler.model.workload import Arrival

_END_OF_CALENDARS = 2e11  # in the year 8307
_WEEK = 7 * 86400.0


class ShiftedCalendar(NamedTuple):
    """A `Calendar` whose times are seconds from `start`."""

    calendar: Calendar
    start: float

    def next_time(self, cron: str, zone: str, after: float) -> float:
        if after + self.start > _END_OF_CALENDARS:
            return inf
        return self.calendar.next_time(cron, zone, after + self.start) - self.start

    def describe(self, at: float, zone: str) -> str:
        at += self.start
        return "never" if at > _END_OF_CALENDARS else self.calendar.describe(at, zone)


def on_the_clock(desired: DesiredState, start: float) -> DesiredState:
    """With its reservations in seconds from `start`."""
    reservations = {
        name: replace(each, start=each.start - start, end=each.end - start)
        for name, each in desired.reservations.items()
    }
    return replace(desired, reservations=reservations)


def span_of(arrivals: Sequence[Arrival]) -> float:
    """Until the last job without `cron` could have ended; with no such job, a week past the last arrival."""
    ends = [each.at + (each.duration or 0) for each in arrivals if not each.job.cron]
    return max(ends) if ends else max((each.at for each in arrivals), default=0.0) + _WEEK
