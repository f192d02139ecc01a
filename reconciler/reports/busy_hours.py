"""Puts the GPU-hours that were measured, and busy, beside the booked ones of a usage report."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from reconciler.model.usage import OwnerUsage, ProjectUsage, Usage
from reconciler.model.use_history import Account, GpuTime
from reconciler.reports.timeline import HOUR, Timeline
from reconciler.reports.usage import department_spans

Row = TypeVar("Row", ProjectUsage, OwnerUsage)
_Parts = list[tuple[Account, GpuTime]]


def with_busy_hours(
    usage: Usage, timeline: Timeline, between: Callable[[float, float], Mapping[Account, GpuTime]]
) -> Usage:
    """A department has a project's time while the project was in it, as with booked time."""
    of_projects: defaultdict[tuple[str, str], _Parts] = defaultdict(list)
    of_owners: defaultdict[tuple[str, str, str], _Parts] = defaultdict(list)
    for start, end, paths in department_spans(timeline, usage.since, usage.until):
        for account, time in between(start, end).items():
            of_owners[account.project, account.owner, account.group].append((account, time))
            for name in paths.get(account.project, [account.project]):
                of_projects[name, account.group].append((account, time))
    return replace(
        usage,
        projects=tuple(_filled(x, of_projects[x.project, x.group]) for x in usage.projects),
        owners=tuple(_filled(x, of_owners[x.project, x.owner, x.group]) for x in usage.owners),
    )


def _filled(row: Row, parts: _Parts) -> Row:
    """The totals are interpolated at the period's ends, so they may hold a little of the time outside it."""
    measured = sum(time.measured for _, time in parts)
    if measured <= 0 or not row.gpu_hours:
        return row
    scale = min(1 / HOUR, row.gpu_hours / measured)
    busy = sum(time.busy for _, time in parts)
    simulated = sum(time.measured for account, time in parts if account.simulated)
    measured, busy, simulated = (round(each * scale, 9) for each in (measured, busy, simulated))
    return replace(row, measured_hours=measured, busy_hours=busy, simulated_hours=simulated)
