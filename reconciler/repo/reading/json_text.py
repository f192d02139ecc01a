"""Parses JSON by our rules for YAML: a number keeps the text that was typed, and a repeated key is an error."""

import json
from collections import Counter

from reconciler.model.errors import BadValue


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadValue(f"{key!r} appears twice in one object", "Remove one.")
    return fields


def syntax_cause(error: json.JSONDecodeError) -> str:
    if error.pos >= len(error.doc.rstrip()):
        return "it ends too early"
    if error.doc.startswith(("#", "//", "```"), error.pos):
        return "it can't have comments or Markdown fences"
    if error.doc[: error.pos + 1].rstrip("]} \t\n").endswith(","):
        return "a comma has nothing after it"
    return error.msg


JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_object)
