"""Seeded damage to a repo that uses every field: the answer is a state or an error, never a traceback."""

import copy
import json
import random
from pathlib import Path

import msgspec
import pytest
import yaml

from reconciler.model.desired import DesiredState
from reconciler.repo.change import check_change
from reconciler.repo.documents.entries import KINDS
from reconciler.repo.load import load

TEXT = Path(__file__).with_name("every_field.yaml").read_text()
DOCUMENTS = list(yaml.load_all(TEXT, yaml.BaseLoader))
SCRAPS = [
    *"[]{}:,-!&*#|>'\"%@\t\n\0\\? é",
    "---\n",
    "<<: ",
    "{{",
    "null",
    "&a ",
    "*a",
    "!!map ",
    "\u2028",
    "%TAG ",
]
VALUES = [
    None,
    "",
    " ",
    "0",
    "-1",
    "1.5",
    "9" * 40,
    "a b",
    "*",
    "%",
    "200%",
    "\0",
    "base",
    "team",
    "mig",
    True,
]
VALUES += [[], {}, [[]], [None], [{}], {"a": None}, {"": {}}, {"a": ["b"]}, ["a", "a"], {"[key]": []}]


def check(folder, text, base):
    loaded = load(folder, overlay={"all.yaml": text.encode()})
    assert (loaded.desired is None) == any(each.severity == "error" for each in loaded.diagnostics)
    for each in (*loaded.diagnostics, *check_change(base, loaded)):
        assert each.message and each.hint and 1 <= each.line <= text.count("\n") + 1
    if loaded.desired:
        assert msgspec.json.decode(msgspec.json.encode(loaded.desired), type=DesiredState) == loaded.desired


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.fixture
def base(tmp_path):
    loaded = load(tmp_path, overlay={"all.yaml": TEXT.encode()})
    assert loaded.diagnostics == ()
    return loaded.desired


def test_damaged_text(tmp_path, base, rounds=200, seed=1):
    chance = random.Random(seed)
    for _ in range(rounds):
        text = TEXT
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(SCRAPS) + text[at + chance.choice((0, 0, 1, 9)) :]
        check(tmp_path, text, base)


def test_wrong_values(tmp_path, base, rounds=200, seed=1):
    chance = random.Random(seed)
    for _ in range(rounds):
        documents = copy.deepcopy(DOCUMENTS)
        for _ in range(chance.randint(1, 3)):
            parent, key = chance.choice(list(places(documents)))
            value = parent.pop(key) if isinstance(parent, dict) else None
            if isinstance(parent, dict) and chance.random() < 0.3:
                other = chance.choice(list(places(DOCUMENTS)))[1]
                parent[str(other)] = value
            else:
                parent[key] = copy.deepcopy(chance.choice(VALUES))
        check(tmp_path, "\n---\n".join(map(json.dumps, documents)), base)


@pytest.mark.parametrize("kind", KINDS)
def test_the_sample_has_every_field(kind):
    used = {field for each in DOCUMENTS if each["kind"] == kind for field in each.get("spec", ())}
    assert used == set(KINDS[kind].field_names())
