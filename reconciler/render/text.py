"""Building blocks of terminal output. Users' text passes through `clean`, so it can't steer the terminal."""

import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from reconciler.reports.terminal_text import terminal_text

K = TypeVar("K")
V = TypeVar("V")
Style = Literal["bold", "dim", "red", "green", "yellow"]

MOMENT = "%Y-%m-%d %H:%M:%S %Z"
_CODES: dict[Style, int] = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}


def clean(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else "\ufffd" for each in text)


def styled(text: str, style: Style) -> str:
    """The printer strips the colour again where there is no terminal."""
    return f"\x1b[{_CODES[style]}m{clean(text)}\x1b[0m"


def warning_lines(warnings: Iterable[str]) -> Iterator[str]:
    return (f"{styled('warning', 'yellow')}: {clean(each)}" for each in warnings)


def next_command(command: str, folder: Path, *flags: str) -> str:
    """A line to paste into a shell."""
    where = f"./{folder}" if str(folder).startswith("-") else str(folder)
    return clean(f"  {shlex.join(['reconciler', command, where, *flags])}")


def number(value: float, places: int = 2) -> str:
    return f"{value:,.{places}f}".rstrip("0").rstrip(".")


def gpus(amount: float) -> str:
    return f"{number(amount)} GPU{'' if amount == 1 else 's'}"


def moment(at: float) -> str:
    """On this machine's clock. It names the zone, as a message beside it may have a date in the Cluster's."""
    return time.strftime(MOMENT, time.localtime(at))


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def table(header: Sequence[str], rows: Iterable[Iterable[object]], indent: str = "") -> Iterator[str]:
    """With an empty header, only aligned columns. With no rows, nothing."""
    rows = list(rows)
    cells = [[clean(str(cell)) for cell in row] for row in ([header, *rows] if header and rows else rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for at, row in enumerate(cells):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        yield indent + (styled(line, "dim") if header and at == 0 else line)


def section(title: str, lines: Iterable[str], style: Style = "bold") -> Iterator[str]:
    """Nothing where there are no lines."""
    if body := list(lines):
        yield from ("", styled(title, style), *body)


def indented(output: str) -> Iterator[str]:
    return (f"    | {clean(line)}" for line in terminal_text(output).splitlines())
