"""The requests that a namespace's LimitRanges allow a replica's Pod.

Our containers always state a request for CPU and memory, even one of zero, and no limit. Admission gives them
a LimitRange's default limit, and refuses the Pod where the request is above that limit, or where either breaks
a `min`, a `max` or a `maxLimitRequestRatio`. The rules of the type Pod come to the same as those of the type
Container, because the checkout runs before the job's container and asks for the same CPU and memory.

Where several LimitRanges have a default, Kubernetes takes any of them. So a bound refuses only what all would.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import ceil, inf
from typing import Literal

from reconciler.backends.kubernetes.objects import LimitRange, LimitRule, quantity
from reconciler.backends.kubernetes.resources import resource_of
from reconciler.model.prerequisites import RequestBound

_MILLI = 1000  # Kubernetes compares quantities in thousandths


def bounds_of(limit_ranges: Sequence[LimitRange], scheme: str) -> tuple[RequestBound, ...]:
    """`scheme` is whose resource names the Pods ask for GPUs by."""
    found = (_bound(limit_ranges, "cpu"), _bound(limit_ranges, "memory"), _gpu_bound(limit_ranges, scheme))
    return tuple(each for each in found if each)


def _rules(limit_ranges: Sequence[LimitRange], resource: str) -> Iterator[tuple[str, LimitRule]]:
    """Those that say anything of the resource, each with the name of its LimitRange."""
    for each in limit_ranges:
        for rule in each.spec.limits or ():
            tables = (rule.min, rule.max, rule.default, rule.max_limit_request_ratio)
            if rule.type in ("Container", "Pod") and any(resource in table for table in tables):
                yield each.name, rule


def _source(names: set[str]) -> str:
    return f"the LimitRange{'s' if len(names) > 1 else ''} {', '.join(sorted(names))}"


def _bound(limit_ranges: Sequence[LimitRange], resource: Literal["cpu", "memory"]) -> RequestBound | None:
    named = list(_rules(limit_ranges, resource))
    if not named:
        return None
    source, rules = _source({name for name, _ in named}), [rule for _, rule in named]

    def amounts(tables: Iterator[dict[str, str]]) -> list[int]:
        return [quantity(table[resource], _MILLI) for table in tables if resource in table]

    least = max(amounts(each.min for each in rules), default=0)
    most = min(amounts(each.max for each in rules), default=inf)
    ratio = min(amounts(each.max_limit_request_ratio for each in rules), default=None)
    defaults = amounts(each.default for each in rules)
    unit = 1 if resource == "cpu" else _MILLI
    if not defaults and most == inf and ratio is None:
        return RequestBound(resource, source, ceil(Fraction(least, unit)))
    limits = [each for each in defaults if least <= each <= most]
    if not limits:  # a maximum and a ratio both need a limit
        return RequestBound(resource, source, 1, 0)
    if ratio:
        least = max(least, ceil(Fraction(min(limits) * _MILLI, ratio)), 1)
    return RequestBound(resource, source, ceil(Fraction(least, unit)), max(limits) // unit)


def _gpu_bound(limit_ranges: Sequence[LimitRange], scheme: str) -> RequestBound | None:
    """A node's schedule decides which resource stands for a whole GPU, so every one must have a maximum."""
    names, maxima = set(), []
    for resource in {resource_of(scheme, schedule) for schedule in ("default", "topology")}:
        found = [
            (quantity(rule.max[resource]), name)
            for name, rule in _rules(limit_ranges, resource)
            if resource in rule.max
        ]
        if not found:
            return None
        most, name = min(found)
        names.add(name)
        maxima.append(most)
    return RequestBound("gpus", _source(names), most=max(maxima))
