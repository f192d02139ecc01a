"""Gives each project a tag and a colour, which it keeps when other projects come and go."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain, product
from string import ascii_lowercase, ascii_uppercase, digits

from msgspec.structs import replace

from reconciler.model.desired import AppliedRevision, ProjectMark
from reconciler.model.names import natural_key

_COLOURS = 10


def project_marks(names: Iterable[str], kept: Mapping[str, ProjectMark]) -> dict[str, ProjectMark]:
    """In the order of their names. One that has no mark in `kept` gets a free tag, and the rarest colour."""
    in_order = sorted(set(names), key=natural_key)
    marks = {name: kept[name] for name in in_order if name in kept}
    taken, colours = {"", *(each.tag for each in marks.values())}, Counter(x.colour for x in marks.values())
    spare = map("".join, product(ascii_uppercase, digits + ascii_lowercase))
    for name in (each for each in in_order if each not in kept):
        tag = next((each for each in chain(_fitting_tags(name), spare) if each not in taken), "?")
        marks[name] = ProjectMark(tag, min(range(_COLOURS), key=colours.__getitem__))
        taken.add(tag)
        colours[marks[name].colour] += 1
    return {name: marks[name] for name in in_order}


def _fitting_tags(name: str) -> list[str]:
    words = re.findall(r"[A-Za-z]+|[0-9]+", name) or [""]
    last = words[-1]
    best = [last[-2:]] if last.isdigit() else [last[:1].upper(), last[:2].title()]
    return [*best, (words[0][:1] + last[-1:]).title()]


def with_marks(applied: AppliedRevision, before: AppliedRevision | None) -> AppliedRevision:
    """A project that has just been removed keeps its mark too, as its jobs have yet to stop."""
    earlier = project_marks(before.desired.projects, before.marks) if before else {}
    return replace(applied, marks=project_marks([*earlier, *applied.desired.projects], earlier))
