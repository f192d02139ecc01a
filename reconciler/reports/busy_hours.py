"""Puts the GPU-hours that were measured, and busy, beside the booked ones of a usage report."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from reconciler.model.usage import OwnerUsage, ProjectUsage, Usage
from reconciler.model.use_history import Account, GpuTime
from reconciler.reports.timeline import HOUR

Row = TypeVar("Row", ProjectUsage, OwnerUsage)
_Parts = list[tuple[Account, GpuTime]]


def with_busy_hours(usage: Usage, times: Mapping[Account, GpuTime]) -> Usage:
    """`times` are those of the report's period. A department has those of the projects that are listed under it."""
    parents = {each.project: each.parent for each in usage.projects}
    of_projects: defaultdict[tuple[str, str], _Parts] = defaultdict(list)
    of_owners: defaultdict[tuple[str, str, str], _Parts] = defaultdict(list)
    for account, time in times.items():
        of_owners[account.project, account.owner, account.group].append((account, time))
        path = [account.project]
        while (parent := parents.get(path[-1])) and parent not in path:
            path.append(parent)
        for name in path:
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
