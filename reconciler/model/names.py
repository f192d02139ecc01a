"""How names are ordered and counted in messages."""

import re
from collections.abc import Sequence
from functools import lru_cache

_DIGITS = re.compile(r"([0-9]+)")


def natural_key(name: str) -> str:
    """Sorts `a2` before `a10`. The name itself comes last, to part `a01` from `a1`."""
    parts = _DIGITS.split(name)
    parts[1::2] = map(_with_length, parts[1::2])
    return f"{''.join(parts)}\0{name}"


@lru_cache(1 << 14)
def _with_length(digits: str) -> str:
    digits = digits.lstrip("0")
    return f"0{len(digits):03}{digits}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
