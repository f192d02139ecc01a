"""Adds documents to a file and cuts them out of it. Every other byte stays as it was saved."""

import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

from reconciler.model.errors import ReconcilerError
from reconciler.repo.reading.encoding import decode
from reconciler.repo.reading.source_file import LOADER, SourceDocument

_MARK = "\ufeff"
_END_OF_FILE = "\x1a"
_BREAK = re.compile(r"\r{0,3}\n|\r")  # each is one line end to `decode`
_LINE = re.compile(rf"[^\r\n]*(?:{_BREAK.pattern})|[^\r\n]+")
_FILLER = re.compile(r"\s*(?:---|\.\.\.)?\s*(?:#\s*yaml-language-server:.*)?")
_FRAME = (yaml.StreamStartToken, yaml.DirectiveToken, yaml.DocumentStartToken)
_CLOSING = (yaml.BlockEndToken, yaml.StreamEndToken)


class _RawText:
    """A file's text with its line ends, and whatever in it isn't valid in its encoding."""

    def __init__(self, name: str, content: bytes) -> None:
        # A codec that handles the byte-order mark itself would write it in this machine's byte order.
        self._encoding = json.detect_encoding(content).removesuffix("-sig")
        if self._encoding in ("utf-16", "utf-32"):
            self._encoding += "-le" if content.startswith(b"\xff\xfe") else "-be"
        self._errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"
        try:
            text = content.decode(self._encoding, self._errors)
        except UnicodeDecodeError as error:
            raise ReconcilerError(f"{name} is not valid {self._encoding}", "Save it as UTF-8.") from error
        self._head = _MARK if text.startswith(_MARK) else ""
        self._tail = _END_OF_FILE if text.endswith(_END_OF_FILE) else ""
        self.text = text.removeprefix(_MARK).removesuffix(_END_OF_FILE)

    def with_text(self, text: str) -> bytes:
        return f"{self._head}{text}{self._tail}".encode(self._encoding, self._errors)


def appended(name: str, content: bytes, text: str) -> bytes:
    """The file with one more document, in its own encoding and line ends."""
    saved = _RawText(name, content)
    line_end = found[0] if (found := _BREAK.search(saved.text)) else "\n"
    gap = "\n" if saved.text and not saved.text.endswith(("\n", "\r")) else ""
    return saved.with_text(saved.text + f"{gap}---\n{text}".replace("\n", line_end))


def without(name: str, content: bytes, documents: Iterable[SourceDocument]) -> bytes | None:
    """None where no document and no comment of the file's own would be left."""
    saved, plain = _RawText(name, content), decode(content)[0].split("\n")
    cut = {line for document in documents for line in _lines_of(document, plain)}
    if all(_FILLER.fullmatch(line) for index, line in enumerate(plain) if index not in cut):
        return None
    lines = _LINE.findall(saved.text)
    return saved.with_text("".join(line for index, line in enumerate(lines) if index not in cut))


def _lines_of(document: SourceDocument, lines: list[str]) -> range:
    """Its `---`, its fields, and the comments among them, right above them or indented below them.

    A comment at the top of the file, one set off by a blank line, and one at the margin below may be about
    something else, so they stay.
    """

    def line_at(offset: int) -> int:
        return document.file.position(document.start + offset)[0] - 1

    tokens: list[Any] = [each for each in yaml.scan(document.text, LOADER) if not isinstance(each, _CLOSING)]
    opening = line_at(0)
    first = line_at(next(each for each in tokens if not isinstance(each, _FRAME)).start_mark.index)
    while first > opening and lines[first - 1].lstrip().startswith("#"):
        first -= 1
    if not any(line.lstrip().startswith("#") for line in lines[opening:first]):
        first = opening
    after = line_at(max(each.end_mark.index for each in tokens) - 1) + 1
    while after < len(lines) and lines[after][:1] in ("", " ", "\t"):
        after += 1
    return range(first, after)
