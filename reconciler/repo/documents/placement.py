"""Fields that say where a job may run: selectors, taints and tolerations, each in its several spellings."""

from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BeforeValidator, PlainValidator

from reconciler.model.errors import BadValue
from reconciler.model.selector_syntax import check_key, check_value
from reconciler.model.taint_syntax import parse_taint, parse_toleration
from reconciler.model.taints import Effect, Taint, Toleration
from reconciler.repo.documents.fields import (
    SCALAR_SCHEMA,
    TEXT_SCHEMA,
    LabelKey,
    Section,
    Text,
    WrongType,
    as_list,
    one_or_many,
)
from reconciler.repo.reading.source_file import Null

_Item = TypeVar("_Item")


class Clause(NamedTuple):
    """A piece of a selector, unparsed: what `gt` accepts depends on LabelSchemas in other files."""

    at: int | str  # its index in a list, or its key in a map
    text: str  # a selector, or in a map the key's value


def _clauses(value: Any) -> tuple[Clause, ...]:
    if isinstance(value, dict):
        pair = next((f"{key}={each}" for key, each in value.items() if isinstance(each, str)), "key=value")
        raise BadValue(
            "expected a selector or a list of them, found a map", f"Write {pair}, or use matchLabels."
        )
    clauses: list[Clause] = []
    unclosed = False
    for index, text in enumerate([value] if isinstance(value, str) else value):
        if not isinstance(text, str):
            raise BadValue(f"item {index + 1} is not a selector", "Write it like key=value, in quotes.")
        if type(text) is Null and not text:
            raise BadValue(f"item {index + 1} is empty", "Remove it, or quote a selector that starts with #.")
        if unclosed:  # YAML splits an unquoted [zone in (a,b)] at the comma
            clauses[-1] = Clause(clauses[-1].at, f"{clauses[-1].text},{text}")
        else:
            clauses.append(Clause(index, str(text)))
        unclosed = text.rfind("(") > text.rfind(")") or (unclosed and ")" not in text)
    return tuple(clauses)


def _clauses_or_map(value: Any) -> tuple[Clause, ...]:
    if not isinstance(value, dict):
        return _clauses(value)
    for each in value.values():
        if not isinstance(each, str):
            raise BadValue("each key in this map takes one value", 'For a choice, write "key in (a,b)".')
    return tuple(Clause(key, str(each)) for key, each in value.items())


class TaintObject(Section):
    key: LabelKey
    """The taint's key."""
    value: Text = ""
    """The taint's value."""
    effect: Effect
    """What it does to jobs that don't tolerate it."""

    def resolved(self) -> Taint:
        return Taint(self.key, check_value(self.value), self.effect)


class TolerationObject(Section):
    key: Text = ""
    """The taint's key. With none, and the operator Exists, every taint is tolerated."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Exists permits any value."""
    value: Text = ""
    """The taint's value."""
    effect: Literal[Effect, ""] = ""
    """The one effect that is tolerated. Default: any."""

    def resolved(self) -> Toleration:
        if self.operator == "Exists" and self.value:
            raise BadValue("the operator Exists takes no value", "Remove the value or the operator.")
        if self.operator == "Equal" and not self.key:
            raise BadValue("this toleration has no key", "Add one, or tolerate all with operator: Exists.")
        value = None if self.operator == "Exists" else check_value(self.value)
        return Toleration(self.key and check_key(self.key), value, self.effect or None)


def _text_or_object(
    parse: Callable[[str], _Item], build: Callable[[object], _Item]
) -> Callable[[object], _Item]:
    cached = lru_cache(maxsize=1024)(parse)

    def validate(value: object) -> _Item:
        if isinstance(value, list):
            raise WrongType("text or a map", value)
        return cached(str(value)) if isinstance(value, str) else build(value)

    return validate


_taint = _text_or_object(parse_taint, lambda value: TaintObject.model_validate(value).resolved())
_toleration = _text_or_object(
    parse_toleration, lambda value: TolerationObject.model_validate(value).resolved()
)

Selectors = Annotated[tuple[Clause, ...], PlainValidator(_clauses), one_or_many(SCALAR_SCHEMA)]
SelectorsOrMap = Annotated[
    tuple[Clause, ...],
    PlainValidator(_clauses_or_map),
    one_or_many(SCALAR_SCHEMA, {"type": "object", "additionalProperties": TEXT_SCHEMA}),
]
Taints = Annotated[
    list[Annotated[Any, PlainValidator(_taint)]],
    BeforeValidator(as_list, json_schema_input_type=str | list[str | TaintObject]),
]
Tolerations = Annotated[
    list[Annotated[Any, PlainValidator(_toleration)]],
    BeforeValidator(as_list, json_schema_input_type=str | list[str | TolerationObject]),
]
