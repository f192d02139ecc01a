import pytest

from reconciler.model.errors import BadValue
from reconciler.model.taint_syntax import parse_taint, parse_toleration


@pytest.mark.parametrize(
    ("toleration", "taint", "permitted"),
    [
        ("spot", "spot=true:NoExecute", True),
        ("spot=true", "spot=true:NoSchedule", True),
        ("spot=false", "spot=true:NoSchedule", False),
        ("spot=", "spot=true:NoSchedule", False),
        ("spot=", "spot:NoSchedule", True),
        ("spot:NoSchedule", "spot=true:NoSchedule", True),
        ("spot=true:NoSchedule", "spot=true:NoExecute", False),
        ("a.example/spot", "spot:NoSchedule", False),
    ],
)
def test_tolerations(toleration, taint, permitted):
    assert parse_toleration(toleration).permits(parse_taint(taint)) == permitted
    assert (str(parse_toleration(toleration)), str(parse_taint(taint))) == (toleration, taint)


@pytest.mark.parametrize("text", ["", "spot=true", "spot:noschedule", ":NoSchedule", "a=b=c:NoSchedule"])
def test_bad_taints(text):
    with pytest.raises(BadValue):
        parse_taint(text)


@pytest.mark.parametrize("text", ["", "spot:", "spot!=true", "a=b,c=d"])
def test_bad_tolerations(text):
    with pytest.raises(BadValue):
        parse_toleration(text)
