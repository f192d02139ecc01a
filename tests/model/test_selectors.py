import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.model.errors import BadValue
from reconciler.model.label_types import LabelType
from reconciler.model.selector_syntax import parse_selector
from reconciler.model.selectors import selects

# Each answer was checked against kubectl 1.34.3.
KUBECTL = json.loads(Path(__file__).with_name("selector_cases.json").read_text())
TYPES = {
    "speed": LabelType("quantity", "gbps"),
    "disk": LabelType("quantity", "gb"),
    "cuda": LabelType("version"),
    "ratio": LabelType("number"),
}


@pytest.mark.parametrize("case", KUBECTL, ids=lambda case: case["selector"][:40])
def test_agrees_with_kubectl(case):
    if case.get("error"):
        with pytest.raises(BadValue):
            parse_selector(case["selector"], {})
    else:
        assert selects(parse_selector(case["selector"], {}), case["labels"]) == case["matches"]


@pytest.mark.parametrize(
    ("text", "passes", "fails"),
    [
        ("n gt 8", "9", "8"),
        ("n lt 8", "7", "8"),
        ("n>=8", "8", "7"),
        ("n <= 8", "8", "9"),
        ("n=(a,b)", "b", "c"),
        ("n!=(a, b)", "c", "a"),
        ("cuda gt 12.9", "12.10", "12.9.0"),
        ("cuda >= 12", "12.0", "11.8"),
        ("speed >= 10gbps", "10000mbps", "9"),
        ("speed gt 100", "1tbps", "100Gbps"),
        ("speed gt 1", "2gbps", "2gb"),
        ("disk lt 1tb", "999", "1000gb"),
        ("ratio gt 0.3", "0.31", "0.30"),
        ("ratio gt -1", "-0.5", "-1"),
    ],
)
def test_extensions(text, passes, fails):
    (requirement,) = parse_selector(text, TYPES)
    assert requirement.accepts(passes)
    assert not requirement.accepts(fails)


def test_ordering_an_untyped_key_by_a_fraction_says_to_type_it():
    with pytest.raises(BadValue) as raised:
        parse_selector("driver gt 12.4", TYPES)
    assert "Give driver a type" in raised.value.hint


@pytest.mark.parametrize("text", ["speed gt 10gb", "cuda gt twelve", "n gt", "n > = 3", "n>-1", "n=(a"])
def test_refused(text):
    with pytest.raises(BadValue):
        parse_selector(text, TYPES)


PIECES = [*"=!<>(), \t/-\0é", " in ", " notin ", " gt ", "a", "b", "1", "1.5", "cuda", "speed", "10gbps"]


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join) | st.text(max_size=12))
def test_any_text_is_refused_or_prints_back_to_the_same_selector(text):
    try:
        selector = parse_selector(text, TYPES)
    except BadValue as error:
        assert error.message and error.hint
    else:
        assert parse_selector(",".join(map(str, selector)), TYPES) == selector
