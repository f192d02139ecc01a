"""Sizes, CPU counts, durations and percentages, as people type them and as we print them.

Each `format_*` gives text that its `parse_*` reads back as the same value.
"""

import math
import re
from decimal import Decimal
from fractions import Fraction

from reconciler.model.errors import BadValue
from reconciler.model.value import MILLION

_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{0,60})?|\.[0-9]{1,60})"
_SIZE = re.compile(rf"({_NUMBER})\s?([kmgtp]i?)?(b?)", re.IGNORECASE | re.ASCII)
_CPU = re.compile(rf"({_NUMBER})\s?(m?)")
_PERCENT = re.compile(rf"({_NUMBER})\s?(%?)")
_DURATION_PART = re.compile(rf"({_NUMBER})\s?(ms|[smhdw])\s?")
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern}){{1,6}}")

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTP", 1)}
_DECIMAL = {letter: 1000**power for power, letter in enumerate("KMGTP", 1)}
_BYTES = {"": 1} | _BINARY | _DECIMAL
_MILLISECONDS = {"w": 604_800_000, "d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_LARGEST = 2**63 - 1  # what SQLite and Kubernetes can hold


def parse_size(text: str) -> int:
    """Bytes. `G`, `GB` and `gb` are powers of 1000; `Gi` and `GiB` are powers of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise BadValue(f"{text!r} is not a size", "Write it like 512Mi, 16Gi or 16GB.")
    if match[2] == "m" and not match[3]:
        raise BadValue(f"{text!r} could mean megabytes or thousandths of a byte", f"Write {match[1]}Mi.")
    return _bounded(text, math.ceil(Fraction(match[1]) * _BYTES[(match[2] or "").capitalize()]))


def format_size(size: int) -> str:
    """The shortest exact spelling."""
    spellings = [
        _decimal(size * 100 // scale, 2) + unit
        for unit, scale in (*reversed(_BINARY.items()), *reversed(_DECIMAL.items()))
        if size >= scale and size * 100 % scale == 0
    ]
    return min(spellings, key=lambda text: len(text.rstrip("i")), default=str(size))


def rounded_size(size: int) -> str:
    """For people to read, like 1.5 GiB."""
    units = [(unit, scale) for unit, scale in _BINARY.items() if size >= scale]
    return f"{size / units[-1][1]:.1f}".removesuffix(".0") + f" {units[-1][0]}B" if units else f"{size} B"


def parse_cpu(text: str) -> int:
    """Thousandths of a core."""
    match = _CPU.fullmatch(text.strip())
    if not match:
        raise BadValue(f"{text!r} is not a number of CPU cores", "Write it like 2, 0.5 or 500m.")
    return _bounded(text, math.ceil(Fraction(match[1]) * (1 if match[2] else 1000)))


def format_cpu(thousandths: int) -> str:
    return _decimal(thousandths, 3)


def parse_duration(text: str) -> float:
    """Seconds. Only zero may go without a unit."""
    typed = text.strip()
    if typed == "0":
        return 0.0
    if not _DURATION.fullmatch(typed):
        if re.fullmatch(_NUMBER, typed):
            raise BadValue(f"{text!r} has no unit", f"Write {typed}s, {typed}m or {typed}h.")
        raise BadValue(f"{text!r} is not a duration", "Write it like 90s, 1h30m or 2d.")
    seconds = sum(Fraction(each) * _MILLISECONDS[unit] / 1000 for each, unit in _DURATION_PART.findall(typed))
    _bounded(text, math.ceil(seconds * 1_000_000_000))
    return float(seconds)


def format_duration(seconds: float) -> str:
    """Exact, so round a measured time first."""
    rest, text = abs(Decimal(repr(float(seconds)))), ""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        count, rest = divmod(rest, length)
        if count:
            text += f"{count:f}{unit}"
    if rest or not text:
        text += f"{rest.normalize():f}s"
    return f"-{text}" if seconds < 0 else text


def rounded_duration(seconds: float) -> str:
    """A measured time: to the second, and from an hour up to the minute."""
    return format_duration(round(seconds) if seconds < 3600 else round(seconds / 60) * 60)


def parse_percent(text: str) -> int:
    """Millionths of the whole. A whole number may go without its sign; `0.5` would be ambiguous."""
    match = _PERCENT.fullmatch(text.strip())
    if not match or not (match[2] or match[1].isdigit()):
        raise BadValue(f"{text!r} is not a percentage", "Write it like 50%.")
    return _bounded(text, math.ceil(Fraction(match[1]) * MILLION / 100))


def format_percent(millionths: int) -> str:
    return f"{_decimal(millionths, 4)}%"


def _decimal(scaled: int, places: int) -> str:
    return f"{Decimal(scaled).scaleb(-places).normalize():f}"


def _bounded(text: str, value: int) -> int:
    if value > _LARGEST:
        raise BadValue(f"{text!r} is too large", "Check the number and its unit.")
    return value
