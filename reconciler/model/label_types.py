"""What a label's text means, where a LabelSchema gives its key a type."""

import re
from fractions import Fraction
from typing import Literal

from reconciler.model.value import Value

TypeName = Literal["string", "boolean", "integer", "number", "quantity", "version"]
Ordinal = int | Fraction | tuple[int, ...]

_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_NUMBER = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]{1,30})?")
_QUANTITY = re.compile(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) ?([A-Za-z]*)")
_VERSION = re.compile(r"v?([0-9]{1,30}(?:\.[0-9]{1,30})*)")
_UNIT = re.compile(r"([kmgtp]i?)?(bps|b|hz|w|flops|)")
_PREFIXES = {"": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("i", 1024))
}


class LabelType(Value, frozen=True):
    """A label key's type, which says how its values are ordered."""

    name: TypeName = "string"
    unit: str = ""

    def ordinal(self, text: str) -> Ordinal | None:
        """What `gt` and `lt` compare, or None where the text isn't of this type."""
        if self.name == "version":
            return _version(text)
        if self.name == "quantity":
            return _quantity(text, self.unit)
        if self.name == "number":
            return Fraction(text) if _NUMBER.fullmatch(text) else None
        return int(text) if _INTEGER.fullmatch(text) else None


UNTYPED = LabelType()


def _version(text: str) -> tuple[int, ...] | None:
    match = _VERSION.fullmatch(text)
    if not match:
        return None
    parts = [int(part) for part in match[1].split(".")]
    while parts and parts[-1] == 0:  # 12 and 12.0 are one version
        parts.pop()
    return tuple(parts)


def _quantity(text: str, key_unit: str) -> Fraction | None:
    """The amount in the key's unit."""
    match = _QUANTITY.fullmatch(text)
    if not match:
        return None
    scale, dimension = _split_unit(match[2] or key_unit)
    key_scale, key_dimension = _split_unit(key_unit)
    if dimension and key_dimension and dimension != key_dimension:
        return None
    return Fraction(match[1]) * scale / key_scale


def _split_unit(unit: str) -> tuple[int, str]:
    match = _UNIT.fullmatch(unit.lower())
    return (_PREFIXES[match[1] or ""], match[2]) if match else (1, unit.lower())
