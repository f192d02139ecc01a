"""`usage` as tables, and as CSV."""

import csv
import io
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import astuple, fields

from reconciler.model.jobs import project_of
from reconciler.model.quantities import rounded_duration
from reconciler.model.usage import DisplacedJob, OwnerUsage, ProjectUsage, QueueWaits, QuotaChange, Usage
from reconciler.render.text import clean, grouped, moment, number, section, table

_TABLES: dict[str, type[Struct]] = {
    "projects": ProjectUsage,
    "owners": OwnerUsage,
    "waits": QueueWaits,
    "displacements": DisplacedJob,
    "quota-changes": QuotaChange,
}


def usage_text(usage: Usage) -> Iterator[str]:
    if not (usage.projects or usage.waits):
        yield "Nothing has run or waited in this period."
        return
    yield f"From {moment(usage.since)} to {moment(usage.until)}."
    depths: dict[str | None, int] = {}
    for use in usage.projects:
        depths[use.project] = depths.get(use.parent, -1) + 1
    is_measured = any(each.measured_hours for each in usage.projects)
    hours = ("BOOKED", "BUSY", "IDLE", "UNKNOWN") if is_measured else ("BOOKED",)
    uses = [
        (
            "  " * depths[each.project] + each.project,
            each.group,
            *_booked_and_busy(each, is_measured),
            *map(_hours, (each.within_quota, each.over_quota, each.quota_hours)),
            number(each.peak_gpus),
        )
        for each in usage.projects
    ]
    header = ("PROJECT", "GROUP", *hours, "WITHIN QUOTA", "OVER QUOTA", "GUARANTEED", "PEAK GPUS")
    yield from section("GPU-hours", table(header, uses, "  "))
    yield from section("GPU-hours by owner", _owners(usage, hours, is_measured))
    if any(each.simulated_hours for each in usage.projects):
        yield from ("", "* Some or all of it is a simulated node's declared load, and no measurement.")
    waits = [
        (
            each.project,
            each.waits,
            *map(rounded_duration, (each.median, each.longest, each.total)),
            each.still_waiting,
        )
        for each in usage.waits
    ]
    columns = ("PROJECT", "WAITS", "MEDIAN", "LONGEST", "TOTAL", "STILL WAITING")
    yield from section("Time in the queue", table(columns, waits, "  "))
    yield from section("Who displaced whom", _displacements(usage))
    changes = [
        (moment(each.at), each.project, each.group, number(each.old), number(each.new))
        for each in usage.quota_changes
    ]
    yield from section("Quota changes", table(("TIME", "PROJECT", "GROUP", "FROM", "TO"), changes, "  "))


def _booked_and_busy(use: ProjectUsage | OwnerUsage, is_measured: bool) -> list[str]:
    booked, unknown = _hours(use.gpu_hours), _hours(round(use.gpu_hours - use.measured_hours, 9))
    if use.busy_hours is None:
        return [booked, "-", "-", unknown] if is_measured else [booked]
    mark, idle = "*" if use.simulated_hours else "", max(use.measured_hours - use.busy_hours, 0)
    return [booked, _hours(use.busy_hours) + mark, _hours(idle) + mark, unknown]


def _owners(usage: Usage, hours: Sequence[str], is_measured: bool) -> Iterator[str]:
    """Nothing where every job came from the repo."""
    rows = [
        (
            each.project,
            each.owner or "(the repo)",
            each.group,
            *_booked_and_busy(each, is_measured),
            number(each.peak_gpus),
        )
        for each in usage.owners
    ]
    if any(each.owner for each in usage.owners):
        yield from table(("PROJECT", "OWNER", "GROUP", *hours, "PEAK GPUS"), rows, "  ")


def _displacements(usage: Usage) -> Iterator[str]:
    pairs = grouped(
        ((project_of(x.claimant), project_of(x.job), x.reason), x.gpu_hours) for x in usage.displacements
    )
    rows = [(*key, len(hours), _hours(sum(hours))) for key, hours in sorted(pairs.items())]
    return table(("PROJECT", "DISPLACED", "BY", "JOBS", "GPU-HOURS INTERRUPTED"), rows, "  ")


def _hours(hours: float) -> str:
    return "<0.01" if 0 < hours < 0.005 else number(hours)


def usage_csv(usage: Usage, which: str) -> str:
    """The columns are the JSON's fields. Times are in UTC."""
    names = [field.encode_name for field in fields(_TABLES[which])]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(names)
    for row in getattr(usage, which.replace("-", "_")):
        writer.writerow(map(_cell, names, astuple(row)))
    return text.getvalue()


def _cell(name: str, value: object) -> object:
    if isinstance(value, str):  # a spreadsheet would run these as formulas
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + clean(value)
    if isinstance(value, float) and name == "at":
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(value))
    return f"{value:.9f}".rstrip("0").rstrip(".") if isinstance(value, float) else value
