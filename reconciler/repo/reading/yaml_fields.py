"""A quick way through plain block-style files, whose documents have most of their fields in common.

A block map is cut before each of its keys, and each piece is parsed once however often it is typed. A piece
that is one whole field on its own means the same among the others. Anything else, errors included, raises
NotPlain, and the file is then parsed from end to end.
"""

import re
from collections.abc import Callable
from functools import cache

import yaml

from reconciler.repo.reading.source import LOADER, Document, SourceFile
from reconciler.repo.reading.yaml_builder import Builder, Refusal

_KEY = r"[A-Za-z][A-Za-z0-9_./-]{0,200}+"
_DEEPEST_INDENT = 8
_MOST_KNOWN = 4000  # few enough to stay in the processor's cache
_BLANK = r"(?: *+(?:#[ -~]*+)?\n)*"
_BLANK_LINES = re.compile(_BLANK)
_STARTS_WITH_KEY = re.compile(f"{_KEY}:")
# Text that YAML takes as it stands, in a list or map as well: a word, or quoted with no escape.
_TEXT = r"""(?:(?!null|Null|NULL)-{0,2}[A-Za-z0-9/][A-Za-z0-9_./=-]*+|"[ !#-\[\]-~]*+")"""
_ITEM = re.compile(_TEXT)
_PAIR = re.compile(f"({_KEY}): ({_TEXT})")
_SIMPLE_FIELD = re.compile(
    rf" *({_KEY}):(?:"
    rf" (?P<text>{_TEXT})\n\Z"
    rf"| \[(?P<list>(?:{_TEXT}(?:, |(?=\])))+)\]\n\Z"
    rf"| \{{(?P<map>(?:{_KEY}: {_TEXT}(?:, |(?=\}})))+)\}}\n\Z"
    rf"|\n(?P<block> {{1,{_DEEPEST_INDENT}}})(?={_KEY}:))"
)


class NotPlain(Exception):
    pass


class _KnownFields(dict[str, tuple[str, object]]):
    """By piece. A value is shared by every document that has the piece, so it must never be changed."""

    def __missing__(self, piece: str) -> tuple[str, object]:
        if len(self) > _MOST_KNOWN:
            self.clear()
        field = self[piece] = _field(piece)
        return field


_known = _KnownFields()


def read_plain(file: SourceFile) -> list[Document]:
    documents, text = [], file.text
    start, index = 0, 0
    while start < len(text):
        marked = text.startswith("---\n", start)
        end = text.find("\n---\n", start) + 1 or len(text)
        first = _BLANK_LINES.match(text, start + 4 * marked, end).end()  # type: ignore[union-attr]
        if first < end:
            if not _STARTS_WITH_KEY.match(text, first):
                raise NotPlain
            documents.append(Document(file, index, start if marked else first, end, _map(text[first:end], 0)))
        start, index = end, index + (marked or first < end)
    return documents


def forget_fields() -> None:
    _known.clear()


def _map(text: str, indent: int) -> dict[str, object]:
    pieces = _cutter(indent)(text)
    fields = dict(map(_known.__getitem__, pieces))
    if len(fields) < len(pieces):  # a key is there twice
        raise NotPlain
    return fields


@cache
def _cutter(indent: int) -> Callable[[str], list[str]]:
    """Finds each line with the lines after it, up to one that starts with a key at this indent."""
    return re.compile(rf".++\n?(?:(?!{' ' * indent}[A-Za-z]).*+\n?)*").findall


def _field(piece: str) -> tuple[str, object]:
    if match := _SIMPLE_FIELD.match(piece):
        key, text, items, pairs, indent = match.groups()
        if text:
            return key, text.strip('"')
        if items:
            return key, [each.strip('"') for each in _ITEM.findall(items)]
        if pairs:
            found = _PAIR.findall(pairs)
            if len(fields := {name: each.strip('"') for name, each in found}) == len(found):
                return key, fields
        elif len(indent) > match.start(1):
            return key, _map(piece[match.start("block") :], len(indent))
    return _parsed(piece)


def _parsed(piece: str) -> tuple[str, object]:
    next_event = LOADER(piece).get_event
    builder = Builder(piece, next_event)
    try:
        next_event(), next_event()  # the starts of the stream and the document
        fields = builder.document(depth=_DEEPEST_INDENT)
        is_whole = not next_event().explicit and type(next_event()) is yaml.StreamEndEvent
    except (Refusal, yaml.YAMLError):
        raise NotPlain from None
    if not is_whole or builder.refusals or builder.shares or type(fields) is not dict or len(fields) != 1:
        raise NotPlain
    return fields.popitem()
