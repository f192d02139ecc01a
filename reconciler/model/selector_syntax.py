"""Reads a selector: Kubernetes' grammar, plus `gt`, `lt`, `>=`, `<=`, `k=(a,b)` and `k!=(a,b)`."""

import re
from collections.abc import Iterable, Mapping

from reconciler.model.errors import BadValue
from reconciler.model.label_types import UNTYPED, LabelType
from reconciler.model.selectors import Operator, Requirement, Selector

_TOKEN = re.compile(r"==|!=|>=|<=|[=!<>(),]|[^ \t\r\n=!<>(),]+")
_SIGNS = frozenset(("==", "!=", ">=", "<=", "=", "!", "<", ">", "(", ")", ",", ""))
_WORD = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_DNS_LABEL = re.compile(r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?")
_EQUALITIES: dict[str, Operator] = {"=": "in", "==": "in", "in": "in", "!=": "notin", "notin": "notin"}
_COMPARISONS: dict[str, Operator] = {">": ">", "gt": ">", "<": "<", "lt": "<", ">=": ">=", "<=": "<="}
_WORD_HINT = "Use up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end."
_FORMS = (
    "Write key=value, key!=value, key in (a,b), key notin (a,b), key gt 3, key or !key, joined by commas."
)


class UntypedOrdering(BadValue):
    """An ordering that would be right if a LabelSchema gave the key a type."""

    def __init__(self, key: str, operand: str) -> None:
        super().__init__(
            f"{operand!r} is not a whole number, and {key!r} has no type that says how to compare it",
            f"Give {key} a type in a LabelSchema: number, quantity or version.",
        )
        self.key = key


def parse_selector(text: str, types: Mapping[str, LabelType]) -> Selector:
    """The requirements in the order typed. Blank text selects everything."""
    tokens = _Tokens(text)
    requirements: list[Requirement] = []
    while tokens.next:
        if requirements:
            tokens.expect(",", "a comma")
        requirements.append(_requirement(tokens, types))
    return tuple(requirements)


def normalized(requirements: Iterable[Requirement]) -> Selector:
    """Distinct and sorted, so that equal selectors compare equal."""
    return tuple(sorted(set(requirements), key=lambda each: (each.key, each.operator, each.values)))


def check_key(key: str) -> str:
    """Label and taint keys are Kubernetes' qualified names."""
    prefix, slash, name = key.rpartition("/")
    if not _WORD.fullmatch(name):
        raise BadValue(f"{key!r} is not a valid key", _WORD_HINT)
    if slash and (len(prefix) > 253 or not all(map(_DNS_LABEL.fullmatch, prefix.split(".")))):
        hint = "What comes before the slash must be a lower-case DNS name."
        raise BadValue(f"{key!r} is not a valid key", hint)
    return key


def check_value(value: str) -> str:
    """What a selector or a taint may hold as a value."""
    if value and not _WORD.fullmatch(value):
        raise BadValue(f"{value!r} is not a valid value", _WORD_HINT)
    return value


class _Tokens:
    def __init__(self, text: str) -> None:
        self._text = text
        self._rest: list[str] = _TOKEN.findall(text)[::-1]

    @property
    def next(self) -> str:
        return self._rest[-1] if self._rest else ""

    def take(self) -> str:
        return self._rest.pop()

    def skip(self, token: str) -> bool:
        return self.next == token and bool(self.take())

    def expect(self, token: str, wanted: str) -> None:
        if not self.skip(token):
            raise self.unexpected(wanted)

    def word(self, wanted: str) -> str:
        if self.next in _SIGNS:
            raise self.unexpected(wanted)
        return self.take()

    def value(self) -> str:
        return "" if self.next in _SIGNS else check_value(self.take())

    def unexpected(self, wanted: str) -> BadValue:
        found = repr(self.next) if self.next else "its end"
        return BadValue(f"in the selector {self._text!r}, expected {wanted} but found {found}", _FORMS)


def _requirement(tokens: _Tokens, types: Mapping[str, LabelType]) -> Requirement:
    if tokens.skip("!"):
        return Requirement(check_key(tokens.word("a key")), "absent")
    key = check_key(tokens.word("a key"))
    if tokens.next in ("", ","):
        return Requirement(key, "exists")
    if tokens.next in _COMPARISONS:
        return _ordering(key, _COMPARISONS[tokens.take()], tokens.word("a number"), types.get(key, UNTYPED))
    if tokens.next not in _EQUALITIES:
        raise tokens.unexpected("an operator")
    sign = tokens.take()
    operator = _EQUALITIES[sign]
    if sign not in ("in", "notin") and tokens.next != "(":
        return Requirement(key, operator, (tokens.value(),))
    tokens.expect("(", "'('")
    values = {tokens.value()}
    while tokens.skip(","):
        values.add(tokens.value())
    tokens.expect(")", "a comma or ')'")
    return Requirement(key, operator, tuple(sorted(values)))


def _ordering(key: str, operator: Operator, operand: str, label_type: LabelType) -> Requirement:
    typed = label_type.name not in ("string", "boolean")
    check_value(operand.removeprefix("-") if typed else operand)
    if label_type.ordinal(operand) is not None:
        return Requirement(key, operator, (operand,), label_type)
    if not typed:
        raise UntypedOrdering(key, operand)
    hint = f"Write it like {example_of(label_type)}."
    raise BadValue(f"{operand!r} is not of type {label_type.name}, as {key!r} is", hint)


def example_of(label_type: LabelType) -> str:
    examples = {"boolean": "true or false", "number": "1.5", "version": "12.4"}
    return examples.get(label_type.name, f"10{label_type.unit}")
