"""What a terminal shows of some output, and where in the output each byte of that came from.

It serves the search for secrets, which has to change the output itself, and to get through megabytes. So it can't
use a terminal emulator, and follows only the cursor, on a screen of the size that the dashboard has.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

_COLUMNS, _ROWS = 300, 100
_MOST_REPEATS = 64

# Each may be unfinished, where the output ends.
_CODE = re.compile(
    rb"""(?=[\x00-\x1f\x7f\xc2\xe2\xef])(?:
      (?:\x1b\[|\xc2\x9b) (?P<numbers>[0-?]*) [ -/]* (?P<final>[@-~]?)
    | (?:\x1b[]PX^_]|\xc2[\x90\x98\x9d-\x9f])  # a string, such as a title or a link
      [^\x07\x18\x1a\x1b]*? (?:\x07|\xc2\x9c|(?=[\x18\x1a\x1b])|\Z)
    | \x1b [ -/]* [0-~]?
    | [\x00-\x08\x0b\x0c\x0e-\x1f\x7f] | \xc2[\x80-\x9f]
    | \xe2\x80[\x8b-\x8f] | \xe2\x81\xa0 | \xef\xbb\xbf  # characters of no width
    )""",
    re.VERBOSE,
)
_CODE_OR_SPACING = re.compile(rb"[\t\n\r]|" + _CODE.pattern, re.VERBOSE)
_CODE_OR_SPACING_OR_BYTE = re.compile(b"(%s)|." % _CODE_OR_SPACING.pattern, re.VERBOSE | re.DOTALL)
_MOVES = re.compile(rb"\x08|\r(?!\n|\Z)|\x1b[8M]|(?:\x1b\[|\xc2\x9b)[0-9;]*[A-HP`abdefu]")
_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{0,3}|.", re.DOTALL)


class Shown(NamedTuple):
    """Some text, and for each of its bytes the offset in the output."""

    text: bytes
    place: Callable[[int], int]


def starred(output: bytes) -> bytes:
    """With a star for each byte of text, and the codes kept."""
    return _CODE_OR_SPACING_OR_BYTE.sub(lambda each: each[1] or b"*", output)


class ShownOutput:
    def __init__(self, output: bytes) -> None:
        self._output = output

    def texts(self) -> list[Shown]:
        """The text less its codes, which has what was overwritten too; and what is left on the screen."""
        found = [self.plain] if len(self.plain.text) < len(self._output) else []
        return [*found, self._screen.whole()] if self._screen else found

    def open_lines(self) -> list[Shown]:
        """In the same two ways, the text that further output would go on from."""
        return [self.plain, self._screen.open_line()] if self._screen else [self.plain]

    @cached_property
    def plain(self) -> Shown:
        def place(at: int) -> int:
            places, skipped = self._codes
            return at + skipped[bisect_right(places, at)]

        return Shown(_CODE.sub(b"", self._output), place)

    @cached_property
    def _codes(self) -> tuple[list[int], list[int]]:
        """Where each would be in the plain text, and the bytes of those before it."""
        places, skipped = [], [0]
        for code in _CODE.finditer(self._output):
            places.append(code.start() - skipped[-1])
            skipped.append(skipped[-1] + len(code[0]))
        return places, skipped

    @cached_property
    def _screen(self) -> "_Screen | None":
        return _Screen(self._output) if _MOVES.search(self._output) else None


class _Screen:
    """A cell holds the offset of its character in the output."""

    def __init__(self, output: bytes) -> None:
        self._bytes = output + b" \n"
        self._blank, self._break = len(output), len(output) + 1
        self._rows: list[list[int]] = [[]]
        self._wrapped: set[int] = set()  # rows that go on in the next, counted from the very first
        self._top = self._x = self._y = 0
        self._saved = (0, 0)
        self._last_written = (-1, -1, self._blank)  # its row, the column after it, and the cell
        self._scrolled_off = array("i")
        at = 0
        for code in _CODE_OR_SPACING.finditer(output):
            if at < code.start():
                self._write(self._characters(at, code.start()))
            self._obey(code)
            at = code.end()
        self._write(self._characters(at, len(output)))

    def whole(self) -> Shown:
        places = self._scrolled_off[:]
        for y, row in enumerate(self._rows, self._top):
            places.extend(self._line(row, y not in self._wrapped))
        return self._shown(places)

    def open_line(self) -> Shown:
        """Up to the last character, unless the cursor has left that."""
        y, x, _ = self._last_written
        places = array("i")
        if y == self._top + self._y and self._x >= x - 1:
            first = y
            while first > self._top and first - 1 in self._wrapped:
                first -= 1
            for row in (*self._rows[first - self._top : self._y], self._rows[self._y][:x]):
                places.extend(self._line(row, False))
        return self._shown(places)

    def _shown(self, places: "array[int]") -> Shown:
        return Shown(bytes(map(self._bytes.__getitem__, places)), places.__getitem__)

    def _line(self, row: list[int], ends: bool) -> list[int]:
        """The offset of each byte. A gap becomes one space, which is a form in which secrets are known too."""
        if self._blank in row:
            row = [at for at, cells in groupby(row) for _ in ([at] if at == self._blank else cells)]
        if not bytes(map(self._bytes.__getitem__, row)).isascii():
            found = (_CHARACTER.match(self._bytes, at) for at in row)
            row = [at for each in found if each for at in range(*each.span())]
        return [*row, self._break] if ends else row

    def _characters(self, start: int, end: int) -> list[int]:
        if self._bytes[start:end].isascii():
            return list(range(start, end))
        return [each.start() for each in _CHARACTER.finditer(self._bytes, start, end)]

    def _write(self, cells: list[int]) -> None:
        done = 0
        while done < len(cells):
            if self._x == _COLUMNS:
                self._wrapped.add(self._top + self._y)
                self._next_row(0)
            part = cells[done : done + _COLUMNS - self._x]
            self._put(self._x, len(part), part)
            self._x, done = self._x + len(part), done + len(part)
            self._last_written = self._top + self._y, self._x, part[-1]

    def _put(self, x: int, replaced: int, cells: list[int]) -> None:
        row = self._rows[self._y]
        row += [self._blank] * (x - len(row))
        row[x : x + replaced] = cells
        del row[_COLUMNS:]

    def _next_row(self, x: int) -> None:
        if self._y == _ROWS - 1:
            self._scrolled_off.extend(self._line(self._rows.pop(0), self._top not in self._wrapped))
            self._top += 1
        self._move(x, self._y + 1)

    def _move(self, x: int, y: int) -> None:
        self._x, self._y = min(max(x, 0), _COLUMNS - 1), min(max(y, 0), _ROWS - 1)
        while len(self._rows) <= self._y:
            self._rows.append([])

    def _obey(self, code: re.Match[bytes]) -> None:
        x, y = self._x, self._y
        match code[0]:
            case b"\r":
                self._x = 0
            case b"\n" | b"\v" | b"\f" | b"\x1bE":
                self._next_row(0)
            case b"\b":
                self._move(x - 1, y)
            case b"\t":
                self._move(x + 8 - x % 8, y)
            case b"\x1bD":
                self._next_row(x)
            case b"\x1bM":
                self._move(x, y - 1)
            case b"\x1b7" | b"\x1b[s":
                self._saved = x, y
            case b"\x1b8" | b"\x1b[u":
                self._move(*self._saved)
            case _ if code["final"] not in (None, b"m") and not code["numbers"].strip(b"0123456789;"):
                numbers = [int(each[:4]) if each.isdigit() else 0 for each in code["numbers"].split(b";")]
                self._obey_numbered(code["final"], *[*numbers, 0][:2])

    def _obey_numbered(self, final: bytes, first: int, second: int) -> None:
        x, y, count = self._x, self._y, min(first or 1, _COLUMNS)
        moves = {
            b"A": (x, y - count),
            b"Be": (x, y + count),
            b"Ca": (x + count, y),
            b"D": (x - count, y),
            b"E": (0, y + count),
            b"F": (0, y - count),
            b"G`": (count - 1, y),
            b"Hf": (second - 1, count - 1),
            b"d": (x, count - 1),
        }
        if to := next((to for finals, to in moves.items() if final and final in finals), None):
            self._move(*to)
        elif final == b"b":
            self._write([self._last_written[2]] * min(count, _MOST_REPEATS))
        elif final in (b"@", b"P", b"X"):  # they insert, delete and erase characters
            self._put(x, count * (final != b"@"), [self._blank] * count * (final != b"P"))
        elif final == b"K" and first == 1:
            self._put(0, x + 1, [self._blank] * (x + 1))
        elif final == b"K":
            del self._rows[y][0 if first else x :]
