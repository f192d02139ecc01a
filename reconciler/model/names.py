"""How names are ordered and counted in messages."""

import re
from collections.abc import Sequence

_DIGITS = re.compile(r"[0-9]+")


def natural_key(name: str) -> str:
    """Sorts `a2` before `a10`. The name itself comes last, to part `a01` from `a1`."""
    return f"{_DIGITS.sub(_with_length, name)}\0{name}"


def _with_length(match: re.Match[str]) -> str:
    digits = match[0].lstrip("0")
    return f"0{len(digits):03}{digits}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
