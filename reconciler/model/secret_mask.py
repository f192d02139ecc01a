"""Finds secrets' values in output, and covers them with stars.

Output is masked when it is read, so the same code serves every back end, and logs that older agents wrote. A log
outlives the values that its job was given, and a deleted value must not be kept. So the search needs only
*fingerprints*: a line's first two bytes, its length and its hash. It hashes the output only where those two bytes
occur. Each byte becomes one star, so no offset moves.

A value is masked line by line, since tools indent lines, prefix them, and change their endings. It is also found
where a tool such as `grep` has coloured a part of it, since a terminal shows it whole.
"""

import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SHORTEST = 4  # bytes; a line such as `}` is no secret, and occurs everywhere
_START = 2
_COLOUR = re.compile(rb"\x1b\[[0-9;:]*[mK]")  # grep clears the rest of the line after each change
_COLOUR_OR_BYTE = re.compile(b"(%s)|." % _COLOUR.pattern, re.DOTALL)


class Fingerprint(NamedTuple):
    """Enough to recognise one line of a secret, but not to rebuild it. It is stored."""

    start: bytes
    length: int
    digest: bytes


def fingerprints(value: str) -> set[Fingerprint]:
    """Of each line: as it is, as `echo $VALUE` prints it, and as a shell, JSON and Python quote it."""
    lines = {line.strip() for line in value.splitlines()}
    forms = {
        form.encode()
        for line in lines
        if len(line.encode()) >= SHORTEST
        for form in (
            line,
            " ".join(line.split()),
            line.replace("'", "'\\''"),
            *(
                quoted[1:-1]
                for quoted in (json.dumps(line), json.dumps(line, ensure_ascii=False), repr(line))
            ),
            repr(line.encode())[2:-1],
        )
    }
    return {Fingerprint(form[:_START], len(form), _digest(form)) for form in forms if len(form) >= SHORTEST}


def _digest(line: bytes) -> bytes:
    return hashlib.sha256(line).digest()[:12]


class SecretMask:
    """Covers the lines that have these fingerprints. It is false where there are none."""

    def __init__(self, known: Iterable[Fingerprint] = ()) -> None:
        self._digests: defaultdict[bytes, defaultdict[int, set[bytes]]] = defaultdict(
            lambda: defaultdict(set)
        )
        self.reach = 0  # how far a secret can extend beyond a piece of output that holds some of it
        for start, length, digest in known:
            self._digests[start][length].add(digest)
            self.reach = max(self.reach, length - 1)

    def __bool__(self) -> bool:
        return bool(self._digests)

    def cover(self, data: bytes, *, cut_start: bool = False, cut_end: bool = False) -> bytes:
        """Where output was cut off, whatever may be the rest of a secret is covered too."""
        spans = list(self._matches(data))
        if cut_start:
            spans.append((0, len(data[: self.reach].partition(b"\n")[0])))
        if cut_end:
            spans.append((self.unfinished_from(data), len(data)))
        covered = bytearray(data)
        for first, end in self._coloured_matches(data):
            covered[first:end] = _COLOUR_OR_BYTE.sub(lambda each: each[1] or b"*", data[first:end])
        for first, end in spans:
            covered[first:end] = b"*" * (end - first)
        return bytes(covered)

    def cover_text(self, text: str, *, cut_start: bool = False, cut_end: bool = False) -> str:
        data = text.encode(errors="replace")
        return self.cover(data, cut_start=cut_start, cut_end=cut_end).decode(errors="replace")

    def unfinished_from(self, data: bytes) -> int:
        """Where the data's end may be the beginning of a secret; its length if it can't be."""
        line = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        found = [len(data)]
        for start, lengths in self._digests.items():
            if (at := data.find(start, max(line, len(data) - max(lengths) + 1))) >= 0:
                found.append(at)
            elif data.endswith(start[:1]):
                found.append(len(data) - 1)
        return min(found)

    def _coloured_matches(self, data: bytes) -> Iterator[tuple[int, int]]:
        plain, codes = _COLOUR.subn(b"", data)
        if not (codes and (found := list(self._matches(plain)))):
            return
        places, skipped = [], [0]  # where each code would be in `plain`, and the bytes of those before it
        for code in _COLOUR.finditer(data):
            places.append(code.start() - skipped[-1])
            skipped.append(skipped[-1] + len(code[0]))
        for first, end in found:
            yield first + skipped[bisect_right(places, first)], end + skipped[bisect_left(places, end)]

    def _matches(self, data: bytes) -> Iterator[tuple[int, int]]:
        for start, lengths in self._digests.items():
            at = -1
            while (at := data.find(start, at + 1)) >= 0:
                for length, digests in lengths.items():
                    if _digest(data[at : at + length]) in digests:
                        yield at, at + length
