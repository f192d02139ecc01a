"""The types of fields that need a calendar, which is imported only for a repo that has one."""

from datetime import datetime
from typing import Annotated

from pydantic import WithJsonSchema

from reconciler.model.errors import BadValue
from reconciler.repo.documents import fields
from reconciler.repo.suggest import did_you_mean

_TEXT = WithJsonSchema({"type": "string"})


def _cron(text: str) -> str:
    from reconciler.calendars import parse_cron

    return parse_cron(text)


def _time(text: str) -> datetime:
    from reconciler.calendars import parse_time

    return parse_time(text)


def _time_zone(text: str) -> str:
    from reconciler.calendars import time_zones

    if text not in (known := time_zones()):
        usual = "Write a name like Europe/Berlin or America/New_York."
        is_offset = any(each.isdigit() for each in text)  # the names that look like one count backwards
        hint = usual if is_offset else did_you_mean(text, known, usual)
        raise BadValue(f"{text!r} is not a time zone", hint)
    return text


Cron = Annotated[str, fields.from_text(_cron, "a cron expression"), _TEXT]
Time = Annotated[datetime, fields.from_text(_time, "a date and time"), _TEXT]
TimeZone = Annotated[str, fields.from_text(_time_zone, "a time zone"), _TEXT]
