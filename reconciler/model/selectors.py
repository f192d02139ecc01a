"""What a selector means. `selector_syntax` reads one from text."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal

from reconciler.model.label_types import UNTYPED, LabelType
from reconciler.model.value import Value

Operator = Literal["in", "notin", "exists", "absent", ">", "<", ">=", "<="]

ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    ">": operator.gt,
    "<": operator.lt,
    ">=": operator.ge,
    "<=": operator.le,
}


class Requirement(Value, frozen=True, cache_hash=True):
    """One term of a selector. `k=v` is `in` with one value, and `k!=v` is `notin`."""

    key: str
    operator: Operator
    values: tuple[str, ...] = ()  # sorted and distinct
    type: LabelType = UNTYPED  # set for orderings only

    def accepts(self, value: str | None) -> bool:
        """Whether a node with this value for the key passes; None is a node without the key."""
        if value is None:
            return self.operator in ("notin", "absent")
        if self.operator in ORDERINGS:
            left, right = self.type.ordinal(value), self.type.ordinal(self.values[0])
            return left is not None and right is not None and ORDERINGS[self.operator](left, right)
        if self.operator == "in":
            return value in self.values
        if self.operator == "notin":
            return value not in self.values
        return self.operator == "exists"

    def __str__(self) -> str:
        """Selector text that parses back to this requirement."""
        if self.operator == "exists":
            return self.key
        if self.operator == "absent":
            return f"!{self.key}"
        if self.operator in ORDERINGS:
            sign = {">": "gt", "<": "lt"}.get(self.operator, self.operator)
            return f"{self.key} {sign} {self.values[0]}"
        if len(self.values) == 1:
            return f"{self.key}{'=' if self.operator == 'in' else '!='}{self.values[0]}"
        return f"{self.key} {self.operator} ({','.join(self.values)})"


Selector = tuple[Requirement, ...]


def selects(selector: Iterable[Requirement], labels: Mapping[str, str]) -> bool:
    return all(each.accepts(labels.get(each.key)) for each in selector)


@lru_cache(maxsize=4096)
def as_texts(selector: Selector) -> tuple[str, ...]:
    return tuple(map(str, selector))
