"""Cron expressions, dates and time zones. The pure layers get these only as a `Calendar`.

When the clocks change for daylight saving, a time that is left out counts at the moment of the change, and one that
comes twice counts the first time. An expression for every hour has no time of day, so it goes by elapsed time.
"""

from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from reconciler.model.errors import BadValue

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_CRON_HINT = 'Write minute, hour, day, month and weekday in quotes, like "0 2 * * *" for 02:00 every day.'
_TIME_HINT = "Write it like 2027-01-04 09:00, in the Cluster's timeZone, or with an offset like 2027-01-04T09:00+01:00."
_TIME_FORMS = [  # `fromisoformat` refuses 9:00, and reads 2027-01-04+01:00 as one o'clock
    "%Y-%m-%d",
    *(f"%Y-%m-%d %H:%M{seconds}{zone}" for seconds in ("", ":%S", ":%S.%f") for zone in ("", "%z", " %z")),
]
_FIRST_YEAR, _LAST_YEAR = 1971, 2999


class SystemCalendar:
    """A `Calendar` with the system's time zones."""

    def next_time(self, cron: str, zone: str, after: float) -> float:
        return _next_time(cron, zone, after)

    def describe(self, at: float, zone: str) -> str:
        time = datetime.fromtimestamp(at, ZoneInfo(zone))
        return time.strftime("%a %Y-%m-%d %H:%M:%S %Z" if time.second else "%a %Y-%m-%d %H:%M %Z")


CALENDAR = SystemCalendar()


@lru_cache(1024)  # the jobs of a matrix ask the same
def _next_time(cron: str, zone: str, after: float) -> float:
    minute, hour, *days = cron.split()
    if hour != "*":  # cronsim goes by the time of day only where neither field begins with a star
        cron = " ".join((minute.replace("*", "0-59"), hour.replace("*", "0-23"), *days))
    times = (each.timestamp() for each in CronSim(cron, datetime.fromtimestamp(after, ZoneInfo(zone))))
    return next(each for each in times if each > after)


def parse_cron(text: str) -> str:
    """As five fields."""
    cron = _NICKNAMES.get(text.strip().lower(), " ".join(text.split()))
    if len(cron.split()) != 5 or len(cron) > 1000:
        raise BadValue(f"{text[:100]!r} is not a cron expression of five fields", _CRON_HINT)
    try:
        next(CronSim(cron, datetime(2000, 1, 1)))
    except (CronSimError, ValueError) as error:
        raise BadValue(f"{text!r} is not a cron expression: {str(error).lower()}", _CRON_HINT) from None
    except StopIteration:
        raise BadValue(f"{text!r} names no time that ever comes", _CRON_HINT) from None
    return cron


def time_zones() -> set[str]:
    """Without `localtime`, which would mean something else on each machine."""
    return available_timezones() - {"localtime"}


def parse_time(text: str) -> datetime:
    """It has a zone only if the text has an offset."""
    plain = text.strip().upper().replace("UTC", "Z").replace("T", " ")
    for form in _TIME_FORMS:
        try:
            time = datetime.strptime(plain, form)
        except ValueError:
            continue
        if not _FIRST_YEAR <= time.year <= _LAST_YEAR:
            raise BadValue(f"{text!r} is out of range", f"Write a year from {_FIRST_YEAR} to {_LAST_YEAR}.")
        return time
    raise BadValue(f"{text[:100]!r} is not a date and time", _TIME_HINT)


def timestamp(time: datetime, zone: str) -> float:
    if time.tzinfo:
        return time.timestamp()
    first, second = (time.replace(tzinfo=ZoneInfo(zone), fold=fold) for fold in (0, 1))
    if first.timestamp() != second.timestamp():
        how = "comes twice" if first.timestamp() < second.timestamp() else "doesn't exist"
        raise BadValue(
            f"{time:%Y-%m-%d %H:%M} {how} in {zone}, as the clocks change",
            f"Add an offset, like {first.isoformat(timespec='minutes')}.",
        )
    return first.timestamp()
