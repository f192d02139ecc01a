"""Finds secrets' values in output, and covers them with stars.

Output is masked when it is read, so the same code serves every back end, and logs that older agents wrote. A log
outlives the values that its job was given, and a deleted value must not be kept. So the search needs only
*fingerprints*: a line's first two bytes, its length and its hash. It hashes the output only where those two bytes
occur. Each byte becomes one star, so no offset moves.

A value is masked line by line, since tools indent lines, prefix them, and change their endings. It is also found
where escape codes break it up, or the cursor draws it in parts, since a terminal shows it whole. Then all the text
from its first part to its last is covered, and the codes are kept.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reconciler.model.shown_output import Shown, ShownOutput, starred

SHORTEST = 4  # bytes; a line such as `}` is no secret, and occurs everywhere
_START = 2
_ROOM_FOR_CODES = 32 << 10  # bytes, among those of one secret
_LONG_CODE = 40  # two colours of 24 bits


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
        self.reach = 0  # how far a secret's text can extend beyond a piece of output that holds some of it
        for start, length, digest in known:
            self._digests[start][length].add(digest)
            self.reach = max(self.reach, length - 1)

    def __bool__(self) -> bool:
        return bool(self._digests)

    @property
    def context(self) -> int:
        """How much output around a piece is searched with it."""
        return self.reach + _ROOM_FOR_CODES

    def cover(self, data: bytes, *, cut_start: bool = False, cut_end: bool = False) -> bytes:
        """Where output was cut off, whatever may be the rest of a secret is covered too."""
        output, covered = ShownOutput(data), bytearray(data)
        spans = [
            _span(shown, *each, len(data)) for shown in output.texts() for each in self._matches(shown.text)
        ]
        if cut_start:
            spans.append((0, self._end_of_cut_start(output.plain, data)))
        if cut_end:
            spans.append((self.unfinished_from(data), len(data)))
        for first, end in _joined(spans):
            covered[first:end] = starred(data[first:end])
        for first, end in self._matches(data):
            covered[first:end] = b"*" * (end - first)
        return bytes(covered)

    def cover_text(self, text: str, *, cut_start: bool = False, cut_end: bool = False) -> str:
        data = text.encode(errors="replace")
        return self.cover(data, cut_start=cut_start, cut_end=cut_end).decode(errors="replace")

    def unfinished_from(self, data: bytes) -> int:
        """Where the data's end may be the beginning of a secret; its length if it can't be."""
        end = data[-self.context :]
        found = [self._unfinished_from(end)]
        for line in ShownOutput(end).open_lines():
            if (at := self._unfinished_from(line.text)) < len(line.text):
                found.append(_span(line, at, len(line.text), len(end))[0])
        return len(data) - len(end) + min(found)

    def _unfinished_from(self, text: bytes) -> int:
        line = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        found = [len(text)]
        for start, lengths in self._digests.items():
            if (at := text.find(start, max(line, len(text) - max(lengths) + 1))) >= 0:
                found.append(at)
            elif text.endswith(start[:1]):
                found.append(len(text) - 1)
        return min(found)

    def _end_of_cut_start(self, plain: Shown, data: bytes) -> int:
        """The rest of a code that was cut in two passes for text."""
        size = (
            self.reach if data.startswith(plain.text[: self.reach + _LONG_CODE]) else self.reach + _LONG_CODE
        )
        return plain.place(len(plain.text[:size].partition(b"\n")[0]))

    def _matches(self, data: bytes) -> Iterator[tuple[int, int]]:
        for start, lengths in self._digests.items():
            at = -1
            while (at := data.find(start, at + 1)) >= 0:
                for length, digests in lengths.items():
                    if _digest(data[at : at + length]) in digests:
                        yield at, at + length


def _span(shown: Shown, first: int, end: int, size: int) -> tuple[int, int]:
    """The part of an output of that size which drew this part of the text. A gap has no place in it."""
    places = [at for at in map(shown.place, range(first, end)) if at < size]
    return min(places, default=size), max(places, default=size - 1) + 1


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for first, end in sorted(spans):
        if found and first <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((first, end))
    return found
