"""Helpers for names in messages: natural order (`a2` before `a10`), and the wording of counts."""

import re
from collections.abc import Sequence
from functools import lru_cache

_DIGITS = re.compile(r"[0-9]+")


def natural_key(name: str) -> str:
    """Sorts `a2` before `a10`. The name itself comes last, to tell `a01` from `a1`."""
    stem = name.rstrip("0123456789")  # most names differ from many others by a last number alone
    number = _with_length(name[len(stem) :]) if stem != name else ""
    return f"{_stem_key(stem)}{number}\0{name}"


@lru_cache(4096)
def _stem_key(stem: str) -> str:
    return _DIGITS.sub(lambda match: _with_length(match[0]), stem)


def _with_length(digits: str) -> str:
    """A number that sorts as text: where a digit would, then by its length as one character, then by its digits."""
    digits = digits.lstrip("0")
    return f"0{chr(len(digits))}{digits}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
