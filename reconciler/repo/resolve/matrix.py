"""Names the jobs of a matrix. A name depends only on the values, and no release may change it: it is the job's id."""

import itertools
import re
from collections.abc import Iterator, Mapping

from reconciler.model.value import digest

_LONGEST = 128
_PLAIN = re.compile(r"[A-Za-z0-9_.]+(?:-[A-Za-z0-9_.]+)*")
_OTHER = re.compile(r"[^A-Za-z0-9_.]+")


def combinations(name: str, matrix: Mapping[str, list[str]]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each job's name, like `sweep-lr-0.1-seed-2`, and its variables.

    Where the values can't be read back from such a name, it ends in `--` and a hash of them.
    """
    keys = sorted(matrix)
    words = [_slug(key).lower() for key in keys]
    taken = {part for word in words for part in word.split("-")}
    axes = [
        [(value, f"{word}-{_slug(value)}".strip("-"), _is_plain(value, taken)) for value in matrix[key]]
        for key, word in zip(keys, words, strict=True)
    ]
    for choice in itertools.product(*axes):
        values, parts, plain = zip(*choice, strict=True)
        variables = dict(zip(keys, values, strict=True))
        full = "-".join((name, *parts))
        if len(full) > _LONGEST or not all(plain) or not all(words):
            full = f"{full[: _LONGEST - 14].rstrip('-')}--{digest(variables)[:12]}"
        yield full, variables


def _slug(text: str) -> str:
    return _OTHER.sub("-", text[:_LONGEST]).strip("-")


def _is_plain(value: str, key_words: set[str]) -> bool:
    """`1e-3` is, unless a variable is named `3`."""
    return bool(_PLAIN.fullmatch(value)) and key_words.isdisjoint(value.split("-")[1:])
