"""JSON read as YAML is here: a number keeps the text that was typed, and a repeated key is an error."""

import json
from collections import Counter

from reconciler.model.errors import BadValue


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadValue(f"{key!r} appears twice in one object", "Remove one.")
    return fields


JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_object)
