"""Adds a timeline up over a period. Each moment is judged by the quotas that were in force then."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby, pairwise, takewhile
from math import inf
from statistics import median
from typing import NamedTuple

from reconciler.model import events as e
from reconciler.model.names import natural_key
from reconciler.model.usage import NOT_MEASURED, OwnerUsage, ProjectUsage, QueueWaits, QuotaChange, Usage
from reconciler.model.value import MILLION
from reconciler.reports.timeline import HOUR, GpuSpan, QuotaSpan, Timeline

_TRUNCATED = (
    "the oldest events are no longer kept: attempts and waits that began before the rest are missing,"
    " and quotas count as 0 until the first revision that is kept"
)

Key = tuple[str, str]
"""A project and a quota group."""


class UsageLevel(NamedTuple):
    """A stretch in which neither use nor quota changed. Amounts are millionths of a GPU."""

    start: float
    end: float
    used: int
    quota: int


def usage(timeline: Timeline, since: float, until: float, unnoticed: Sequence[e.Event] = ()) -> Usage:
    since = min(max(since, timeline.began), until)
    return usage_from_levels(timeline, levels(timeline, since, until, unnoticed), since, until, unnoticed)


def usage_from_levels(
    timeline: Timeline,
    found: Mapping[Key, list[UsageLevel]],
    since: float,
    until: float,
    unnoticed: Iterable[e.Event],
) -> Usage:
    spans = [span for span, _ in _quota_spans(timeline, since, until)]
    shares = {name: each for span in spans for name, each in span.shares.items()}
    uses = [
        _use(key, shares[key[0]].parent if key[0] in shares else "", found[key])
        for key in sorted(found, key=lambda key: ([*map(natural_key, _path(shares, key[0])[::-1])], key[1]))
    ]
    return Usage(
        since,
        until,
        tuple(each for each in uses if each.peak_gpus or each.quota_hours),
        tuple(_owners(timeline.gpu_spans(unnoticed), since, until)),
        tuple(_waits(timeline, since, until)),
        tuple(each for each in timeline.displacements if since <= each.at <= until),
        tuple(each for each in _quota_changes(timeline) if since < each.at <= until),
        (*[_TRUNCATED] * timeline.truncated, *_moves(spans, uses)),
    )


def levels(
    timeline: Timeline, since: float, until: float, unnoticed: Iterable[e.Event] = ()
) -> dict[Key, list[UsageLevel]]:
    changes: defaultdict[Key, Counter[float]] = defaultdict(Counter)
    for project, _, group, amount, start, end in timeline.gpu_spans(unnoticed):
        if amount and max(start, since) < min(end, until):
            changes[project, group][max(start, since)] += amount
            changes[project, group][min(end, until)] -= amount
    pending = {key: sorted(each.items(), reverse=True) for key, each in changes.items()}
    used: Counter[Key] = Counter()
    found: defaultdict[Key, list[UsageLevel]] = defaultdict(list)
    for span, end in _quota_spans(timeline, since, until):  # a project may move between departments
        steps: defaultdict[Key, Counter[float]] = defaultdict(Counter)
        for key, later in pending.items():
            own = Counter({span.start: used[key]})
            while later and later[-1][0] < end:
                at, amount = later.pop()
                own[at] += amount
                used[key] += amount
            for name in _path(span.shares, key[0]):
                steps[name, key[1]].update(own)
        quotas = _quotas(span)
        for key in steps.keys() | quotas.keys():
            level = 0
            for start, stop in pairwise(sorted({span.start, end, *steps[key]})):
                level += steps[key][start]
                found[key].append(UsageLevel(start, stop, level, quotas.get(key, 0)))
    return found


def department_spans(
    timeline: Timeline, since: float, until: float
) -> Iterator[tuple[float, float, dict[str, list[str]]]]:
    """The stretches in which no project moved: each one's start, its end, and by project, that and its departments."""
    spans = _quota_spans(timeline, since, until)
    for paths, group in groupby(spans, lambda x: {name: _path(x[0].shares, name) for name in x[0].shares}):
        alike = list(group)
        yield alike[0][0].start, alike[-1][1], paths


def _quota_spans(timeline: Timeline, since: float, until: float) -> list[tuple[QuotaSpan, float]]:
    """Those of the period, each with its end."""
    spans = list(_clipped_spans(timeline, since, until))
    latest = {name: each for span, _ in spans for name, each in span.shares.items()}
    return [(QuotaSpan(span.start, _with_later_departments(span.shares, latest)), end) for span, end in spans]


def _with_later_departments(
    shares: dict[str, e.Entitlement], latest: Mapping[str, e.Entitlement]
) -> dict[str, e.Entitlement]:
    """A department that came later in the period has its projects from the start, with the sum of their quotas."""
    found = dict(shares)
    for name, own in shares.items():
        later = list(takewhile(lambda each: each not in shares and each in latest, _path(latest, name)[1:]))
        if later:
            found[name] = e.Entitlement(own.quota, later[0])
        for each in later:
            quota = Counter(own.quota) + Counter(found[each].quota if each in found else {})
            found[each] = e.Entitlement(dict(quota), latest[each].parent)
    return found


def _moves(spans: Sequence[QuotaSpan], uses: Iterable[ProjectUsage]) -> Iterator[str]:
    """Why a department shows less than the projects that it has now."""
    for name, parent in dict.fromkeys((x.project, x.parent) for x in uses if x.parent and x.gpu_hours):
        if any(name in span.shares and span.shares[name].parent != parent for span in spans):
            yield f"{name} joined {parent} in this period, and only its use since then counts for {parent}"


def _clipped_spans(timeline: Timeline, since: float, until: float) -> Iterator[tuple[QuotaSpan, float]]:
    """Clipped to the period, each with its end. A clock that was set back can't make them overlap."""
    start = since
    for span, following in pairwise([QuotaSpan(-inf, {}), *timeline.quota_spans, QuotaSpan(inf, {})]):
        if start < (end := min(following.start, until)):
            yield QuotaSpan(start, span.shares), end
            start = end


def _path(shares: Mapping[str, e.Entitlement], name: str) -> list[str]:
    """The project, then its departments."""
    path = [name]
    while name in shares and (name := shares[name].parent) and name not in path:
        path.append(name)
    return path


def _quotas(span: QuotaSpan) -> dict[Key, int]:
    return {(name, group): quota for name, each in span.shares.items() for group, quota in each.quota.items()}


def _use(key: Key, parent: str, found: list[UsageLevel]) -> ProjectUsage:
    within = sum((each.end - each.start) * min(each.used, each.quota) for each in found)
    over = sum((each.end - each.start) * max(each.used - each.quota, 0) for each in found)
    quota = sum((each.end - each.start) * each.quota for each in found)
    total, within, over, quota = (round(x / MILLION / HOUR, 9) for x in (within + over, within, over, quota))
    (project, group), peak = key, max(each.used for each in found) / MILLION
    return ProjectUsage(project, group, parent or None, total, within, over, quota, peak, *NOT_MEASURED)


def _owners(spans: Iterable[GpuSpan], since: float, until: float) -> Iterator[OwnerUsage]:
    """By project, whoever used the most first."""
    changes: defaultdict[tuple[str, str, str], Counter[float]] = defaultdict(Counter)
    seconds: defaultdict[tuple[str, str, str], float] = defaultdict(float)
    for project, owner, group, amount, start, end in spans:
        if amount and (start := max(start, since)) < (end := min(end, until)):
            changes[key := (project, owner, group)][start] += amount
            changes[key][end] -= amount
            seconds[key] += (end - start) * amount / MILLION
    for key in sorted(seconds, key=lambda key: (natural_key(key[0]), -seconds[key], key)):
        peak = max(accumulate(amount for _, amount in sorted(changes[key].items())))
        yield OwnerUsage(*key, round(seconds[key] / HOUR, 9), peak / MILLION, *NOT_MEASURED)


def _waits(timeline: Timeline, since: float, until: float) -> Iterator[QueueWaits]:
    lengths: defaultdict[str, list[float]] = defaultdict(list)
    waiting: Counter[str] = Counter()
    for project, start, end, _ in timeline.all_waits():
        if end >= since and start <= until:
            lengths[project].append(min(end, until) - max(start, since))
            waiting[project] += end > until
    for project in sorted(lengths, key=natural_key):
        each = lengths[project]
        figures = (round(figure, 3) for figure in (median(each), max(each), sum(each)))
        yield QueueWaits(project, len(each), waiting[project], *figures)


def _quota_changes(timeline: Timeline) -> Iterator[QuotaChange]:
    for before, after in pairwise(timeline.quota_spans):
        old, new = _quotas(before), _quotas(after)
        for key in sorted(old.keys() | new.keys()):
            if old.get(key, 0) != new.get(key, 0):
                yield QuotaChange(after.start, *key, old.get(key, 0) / MILLION, new.get(key, 0) / MILLION)
