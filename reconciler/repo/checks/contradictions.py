"""Whether any value of one key, or its absence, could pass several requirements at once."""

from collections.abc import Sequence
from typing import Any

from reconciler.model.selectors import ORDERINGS, Requirement


def satisfiable(requirements: Sequence[Requirement]) -> bool:
    def passes(value: str | None) -> bool:
        return all(each.accepts(value) for each in requirements)

    if passes(None):
        return True
    for each in requirements:
        if each.operator in ("in", "absent"):
            return any(map(passes, each.values))
    bounds = [each for each in requirements if each.operator in ORDERINGS]
    lower = [each for each in bounds if each.operator[0] == ">"]
    upper = [each for each in bounds if each.operator[0] == "<"]
    return all(_leaves_room(low, high) for low in lower for high in upper)


def _leaves_room(low: Requirement, high: Requirement) -> bool:
    least: Any = low.type.ordinal(low.values[0])
    most: Any = high.type.ordinal(high.values[0])
    strict = (low.operator == ">") + (high.operator == "<")
    if isinstance(least, int):
        return bool(least + strict <= most)
    return bool(least < most if strict else least <= most)
