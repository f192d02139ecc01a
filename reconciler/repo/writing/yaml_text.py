"""Documents as YAML that every parser reads back the same.

YAML 1.1 and 1.2 disagree on what an unquoted `no`, `1e3` or `12:30` is, so text goes unquoted only where it is
plainly a word.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal

import yaml

from reconciler.model.quantities import format_size
from reconciler.repo.documents.entries import API_VERSION

DocumentData = dict[str, object]

_PLAIN = re.compile(r"[A-Za-z/][A-Za-z0-9_./=-]*|[0-9]+(?:\.[0-9]+)?(?:[KMGT]i|[%smhd])")
_KEYWORDS = frozenset(("y", "n", "yes", "no", "on", "off", "true", "false", "null"))
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,14}")
_WIDEST_ROW = 80
_TAG = "tag:yaml.org,2002:"


def document(kind: str, name: str, spec: Mapping[str, object]) -> DocumentData:
    """Fields that are None or empty are left out."""
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": section(spec)}


def section(fields: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value not in (None, [], (), {})}


def as_number(text: str | None) -> int | str | None:
    """For a numeric field: a number where that is spelled as the text was, else the text."""
    return int(text) if text and _WHOLE.fullmatch(text) else text


def size_text(size: int) -> str | None:
    """None for zero. The loader takes a small number with no unit for a slip."""
    text = format_size(size)
    return (f"{text}B" if text.isdigit() else text) if size else None


def to_yaml(documents: Iterable[DocumentData]) -> str:
    nodes = (_node(each) for each in documents)
    # The width keeps each value on one line, where nothing in it can look like a marker.
    text: str = yaml.serialize_all(nodes, Dumper=yaml.SafeDumper, allow_unicode=True, width=sys.maxsize)
    return text


def _node(value: object) -> yaml.Node:
    if isinstance(value, str):
        plain = _PLAIN.fullmatch(value) and value.lower() not in _KEYWORDS
        return yaml.ScalarNode(f"{_TAG}str", str(value), style=None if plain else '"')
    if isinstance(value, bool):
        return yaml.ScalarNode(f"{_TAG}bool", str(value).lower())
    if isinstance(value, int | Decimal):
        text = f"{Decimal(value).normalize():f}"
        return yaml.ScalarNode(f"{_TAG}{'float' if '.' in text else 'int'}", text)
    if isinstance(value, Mapping):
        pairs = [(_node(key), _node(each)) for key, each in value.items()]
        return yaml.MappingNode(f"{_TAG}map", pairs, flow_style=list(value) == ["name"])
    assert isinstance(value, list | tuple), value
    items = [_node(each) for each in value]
    is_row = all(isinstance(each, yaml.ScalarNode) for each in items) and (
        sum(len(each.value) + 2 for each in items) <= _WIDEST_ROW
    )
    return yaml.SequenceNode(f"{_TAG}seq", items, flow_style=is_row)
