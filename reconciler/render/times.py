"""Dates in the Cluster's time zone, and words for what lies ahead: windows, reservations and expected starts."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

from reconciler.calendars import CALENDAR
from reconciler.model.names import counted, first_few
from reconciler.model.plan import ComingWindow, MovedStart, ReservationView
from reconciler.model.quantities import format_duration, rounded_duration
from reconciler.render.text import MOMENT, gpus, number


def moment_in(at: float, zone: str) -> str:
    return datetime.fromtimestamp(at, ZoneInfo(zone)).strftime(MOMENT)


def date(at: float, zone: str) -> str:
    """To the minute."""
    return CALENDAR.describe(at // 60 * 60, zone)


def opening(window: ComingWindow, zone: str) -> str:
    return f"{date(window.opens, zone)}, for {format_duration(round(window.closes - window.opens))}"


def window_effects(window: ComingWindow) -> Iterator[tuple[str, Sequence[str]]]:
    """What it does to the jobs that run there now, and to which."""
    if window.stops:
        yield f"{counted(len(window.stops), 'job')} would be stopped then", window.stops
    if window.waits_for:
        yield f"the drains would wait for {counted(len(window.waits_for), 'job')}", window.waits_for


def reserved_time(reservation: ReservationView, zone: str) -> str:
    return f"from {date(reservation.start, zone)} to {date(reservation.end, zone)}"


def reserved_use(reservation: ReservationView) -> str:
    return f"in force, {number(reservation.used)} in use" if reservation.in_force else "not begun"


def reservation_costs(reservation: ReservationView, most: int | None) -> Iterator[str]:
    for cut in reservation.cuts:
        quotas = [f"{project} (quota {number(quota)})" for project, quota in cut.quotas.items()]
        whose = first_few(quotas, most or len(quotas))
        yield f"cuts {gpus(cut.short_by)} in the group {cut.group} from the guarantee of {whose}"
    if reservation.missing:
        cause = "nodes are out of service, or run jobs that can't be displaced in time"
        yield f"{gpus(reservation.missing)} can't be guaranteed: {cause}"


def start_time(at: float | None, now: float, zone: str) -> str:
    if at is None:
        return "unknown"
    return "now" if at <= now else f"in {rounded_duration(at - now)} ({date(at, zone)})"


def describe_shift(moved: MovedStart) -> str:
    if moved.seconds is None:
        return "no longer known" if moved.after is None else "now known"
    return f"{rounded_duration(abs(moved.seconds))} {'later' if moved.seconds > 0 else 'sooner'}"
