"""Builds dicts, lists and text from the events of PyYAML's parser.

`safe_load` would turn `1.10` into 1.1 and `no` into False, keep the last of two equal keys, and expand
aliases without bound. This is the loader's hot loop, so plain scalars are handled inline.
"""

from collections.abc import Callable
from typing import Any

from yaml import AliasEvent, MappingEndEvent, MappingStartEvent, ScalarEvent, SequenceEndEvent

from reconciler.model.diagnostics import Diagnostic
from reconciler.repo import limits
from reconciler.repo.reading.source_file import Null, SourceFile

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_CORE_TAGS = frozenset(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq"))


class RejectedYaml(Exception):
    """YAML that parses, but is likely a mistake or passes a limit. The offset is in the text that was parsed."""

    def __init__(self, mark: Any, code: str, message: str, hint: str) -> None:
        self.offset, self.code, self.message, self.hint = mark.index, code, message, hint

    def diagnostic(self, file: SourceFile, base: int) -> Diagnostic:
        return file.error(base + self.offset, self.code, self.message, self.hint)


class ValueBuilder:
    """Builds the documents of one YAML stream, one for each call of `document`."""

    def __init__(self, text: str, next_event: Callable[[], Any]) -> None:
        self.rejections: list[RejectedYaml] = []  # those after which the document is still read, to find more
        self._text = text
        self._next = next_event
        self._anchors: dict[str, object] = {}
        self._measures: dict[int, tuple[int, int, object]] = {}
        self._expanded = self._expanded_in_file = 0

    def document(self) -> object:
        self.rejections, self._anchors, self._measures, self._expanded = [], {}, {}, 0
        return self._value(self._next(), 0)

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is AliasEvent:
            return self._alias(event, depth)
        value: object
        if kind is ScalarEvent:
            value = event.value
            if value in _NULLS and not event.style and event.tag is None:
                value = Null(value)
        elif depth >= limits.NESTING:
            raise too_deep(event.start_mark)
        else:
            value = self._mapping(event, depth + 1) if kind is MappingStartEvent else self._list(depth + 1)
        if event.tag is not None and event.tag not in _CORE_TAGS:
            typed = self._text[event.start_mark.index : event.end_mark.index].partition("\n")[0].strip()
            message = f"YAML reads an unquoted {event.tag} as a tag"
            self._reject(event, "needs-quotes", message, f'Quote it: "{typed}".')
        if event.anchor is not None:
            if type(value) is Null and not value:
                message = f"YAML reads an unquoted &{event.anchor} as an anchor"
                self._reject(event, "needs-quotes", message, f'Quote it: "&{event.anchor}".')
            self._anchors[event.anchor] = value
        return value

    def _list(self, depth: int) -> list[object]:
        items: list[object] = []
        next_event = self._next
        while type(event := next_event()) is not SequenceEndEvent:
            if type(event) is ScalarEvent and event.tag is event.anchor is None and event.value not in _NULLS:
                items.append(event.value)
            else:
                items.append(self._value(event, depth))
        return items

    def _mapping(self, start: Any, depth: int) -> dict[str, object]:
        fields: dict[str, object] = {}
        inherited = None
        next_event = self._next
        while type(key_event := next_event()) is not MappingEndEvent:
            plain = type(key_event) is ScalarEvent and key_event.tag is key_event.anchor is None
            key = key_event.value if plain else self._key(key_event, depth)
            event = next_event()
            if type(event) is ScalarEvent and event.tag is event.anchor is None and event.value not in _NULLS:
                value = event.value
            else:
                value = self._value(event, depth)
                if start.flow_style and type(value) is Null and not value:
                    self._check_colon(key, key_event, event)
            if key == "<<" and plain and not key_event.style:
                if inherited is not None:
                    hint = "Merge several maps with a list: <<: [*a, *b]."
                    self._reject(key_event, "duplicate-key", "'<<' appears twice in this map", hint)
                inherited = self._merged(value, key_event)
            elif key in fields:
                self._reject(key_event, "duplicate-key", f"{key!r} appears twice in this map", "Remove one.")
            else:
                fields[key] = value
        return fields if inherited is None else inherited | fields

    def _key(self, event: Any, depth: int) -> str:
        key = self._value(event, depth)
        if not isinstance(key, str):
            hint = "Quote a value that starts with { or [."
            raise RejectedYaml(event.start_mark, "syntax", "a key must be text, not a list or a map", hint)
        return str(key)

    def _check_colon(self, key: str, key_event: Any, event: Any) -> None:
        """`{gpus: 0,1}` is two keys to YAML, the second with no value."""
        if ":" not in self._text[key_event.end_mark.index : event.start_mark.index]:
            hint = "Inside { }, quote a value that holds a comma, and put a space after each key's colon."
            self._reject(key_event, "needs-quotes", f"YAML reads {key!r} as a key with no value", hint)

    def _merged(self, value: object, event: Any) -> dict[str, object]:
        merged: dict[str, object] = {}
        for each in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(each, dict):
                hint = "Write <<: *name, where &name marks a map."
                raise RejectedYaml(event.start_mark, "syntax", "only maps can be merged with <<", hint)
            merged.update(each)
        return merged

    def _alias(self, event: Any, depth: int) -> object:
        if event.anchor not in self._anchors:
            message = f"*{event.anchor} refers to no finished &{event.anchor} earlier in this document"
            hint = f'An anchor does not reach past ---. If it is meant as text, quote it: "*{event.anchor}".'
            raise RejectedYaml(event.start_mark, "syntax", message, hint)
        value = self._anchors[event.anchor]
        size, height = self._measure(value)
        self._expanded += size
        self._expanded_in_file += size
        if depth + height > limits.NESTING:
            raise too_deep(event.start_mark)
        for count, limit, scope in (
            (self._expanded, limits.ALIAS_VALUES_IN_DOCUMENT, "document"),
            (self._expanded_in_file, limits.ALIAS_VALUES_IN_FILE, "file"),
        ):
            if count > limit:
                message = f"aliases expand to more than the limit of {limit:,} values in one {scope}"
                hint = f"Split the {scope}, or use fewer aliases."
                raise RejectedYaml(event.start_mark, "limit", message, hint)
        return value

    def _measure(self, value: Any) -> tuple[int, int]:
        """Values and levels, once expanded."""
        if isinstance(value, str):
            return 1 + len(value) // limits.CHARACTERS_IN_VALUE, 0
        if id(value) not in self._measures:
            parts = list(map(self._measure, value if type(value) is list else [*value, *value.values()]))
            size, height = sum(size for size, _ in parts), max((height for _, height in parts), default=0)
            self._measures[id(value)] = (size + 1, height + 1, value)  # held, so that its id is not reused
        return self._measures[id(value)][:2]

    def _reject(self, event: Any, code: str, message: str, hint: str) -> None:
        if len(self.rejections) < limits.FIELD_ERRORS_IN_DOCUMENT:
            self.rejections.append(RejectedYaml(event.start_mark, code, message, hint))


def too_deep(mark: Any) -> RejectedYaml:
    message = f"lists and maps nest deeper than the limit of {limits.NESTING}"
    return RejectedYaml(mark, "limit", message, "Check for brackets that are never closed.")
