"""The quick way through a file gives what parsing it from end to end gives, or stands aside."""

import random
from pathlib import Path

import pytest
import yaml

from reconciler.repo.reading.source import Null, SourceFile
from reconciler.repo.reading.yaml_fields import NotPlain, read_plain
from reconciler.repo.reading.yaml_file import read_whole
from tests.repo.helpers import EXAMPLE

EVERY_FIELD = list(yaml.load_all(Path(__file__).with_name("every_field.yaml").read_text(), yaml.BaseLoader))
SAMPLES = [
    *(path.read_text() for path in sorted(EXAMPLE.rglob("*.yaml"))),
    *(yaml.dump(each, default_flow_style=style, width=30) for each in EVERY_FIELD for style in (False, None)),
    '# a\n\n---\n---\na: [x, "y, z", --b=1, ""]\nb:\n  c: {d: "e", f: 1.10}\n  g: |+\n    h\n\n  i:\n---\n',
]
SCRAPS = [
    *"[]{}:,-!&*#|>'\"%?\\ \t\né\u2028\x85",
    *("\n---\n", "\n--- ", "\n...\n", "\n%YAML 1.1\n", "\n  ", "\n ", "  ", ": ", ", ", "- ", " #", "\n? "),
    *("<<: {}\n", "\n  <<: {}", "null", " ~", "&a ", "*a", "!!str ", "\n  name: x", "\nkind: x", ", name: x"),
]


def exactly(value):
    """Null is equal to text, and maps in any order are equal."""
    if isinstance(value, dict):
        return {"pairs": [(key, exactly(each)) for key, each in value.items()]}
    return [*map(exactly, value)] if isinstance(value, list) else (value, type(value) is Null)


def is_plain(text):
    file = SourceFile("a.yaml", text)
    try:
        quick = read_plain(file)
    except NotPlain:
        return False
    whole = read_whole(file)
    assert not whole.problems, text
    one, other = (
        [(d.index, d.start, d.end, exactly(d.data)) for d in each] for each in (quick, whole.documents)
    )
    assert one == other, text
    return True


def test_usual_files_go_the_quick_way():
    assert all(map(is_plain, SAMPLES))


@pytest.mark.parametrize(
    "text",
    [
        'a: "b\nc: d"\n',
        "a: [b,\nc: d]\n",
        "a: b\na: b\n",
        "a: {b: c, b: c}\n",
        "a: &x b\nc: *x\n",
        "a: b\n...\nc: d\n",
        "a:\n    b: c\n  d: e\n",
        "a:\n  b: c\n  <<: {}\n  d: e\n  <<: {}\n",
        "a: b\n--- # next\nc: d\n",
    ],
)
def test_a_field_that_depends_on_another_is_not_plain(text):
    assert not is_plain(text)


def test_random_damage(rounds=3000, seed=1):
    chance, plain = random.Random(seed), 0
    for _ in range(rounds):
        text = "---\n".join(chance.sample(SAMPLES, chance.choice((1, 1, 2))))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text) + 1)
            if chance.random() < 0.5:
                at = text.rfind(chance.choice("\n "), 0, at) + chance.randrange(2)
            text = text[:at] + chance.choice(SCRAPS) + text[at + chance.choice((0, 0, 1, 2, 9)) :]
        plain += is_plain(text)
    assert rounds / 10 < plain < rounds
