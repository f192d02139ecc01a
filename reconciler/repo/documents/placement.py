"""Fields that say where a job may run: selectors, taints and tolerations, each in its several spellings."""

from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, PlainValidator

from reconciler.model.errors import BadValue
from reconciler.model.selector_syntax import check_key, check_value
from reconciler.model.taint_syntax import parse_taint, parse_toleration
from reconciler.model.taints import Effect, Taint, Toleration
from reconciler.repo.documents import fields
from reconciler.repo.reading.source_file import Null


class Clause(NamedTuple):
    """A piece of a selector, unparsed: what `gt` accepts depends on LabelSchemas in other files."""

    at: int | str  # its index in a list, or its key in a map
    text: str  # a selector, or in a map the key's value


def _clauses(value: Any) -> tuple[Clause, ...]:
    if isinstance(value, dict):
        pair = next((f"{key}={each}" for key, each in value.items() if isinstance(each, str)), "key=value")
        hint = f"Write {pair}, or use matchLabels."
        raise BadValue("expected a selector or a list of them, found a map", hint)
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
    if not all(isinstance(each, str) for each in value.values()):
        raise BadValue("each key in this map takes one value", 'For a choice, write "key in (a,b)".')
    return tuple(Clause(key, str(each)) for key, each in value.items())


class TaintObject(fields.Section):
    key: fields.LabelKey
    """The taint's key."""
    value: fields.Text = ""
    """The taint's value."""
    effect: Effect
    """What it does to jobs that don't tolerate it."""

    def resolved(self) -> Taint:
        return Taint(self.key, check_value(self.value), self.effect)


class TolerationObject(fields.Section):
    key: fields.Text = ""
    """The taint's key. With none, and the operator Exists, every taint is tolerated."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Exists permits any value."""
    value: fields.Text = ""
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
    parse: Callable[[str], Any], form: type[TaintObject | TolerationObject]
) -> PlainValidator:
    cached = lru_cache(maxsize=1024)(parse)

    def validate(value: object) -> object:
        if isinstance(value, list):
            raise fields.WrongType("text or a map", value)
        return cached(str(value)) if isinstance(value, str) else form.model_validate(value).resolved()

    return PlainValidator(validate)


Selectors = Annotated[tuple[Clause, ...], PlainValidator(_clauses), fields.one_or_many(fields.SCALAR_SCHEMA)]
SelectorsOrMap = Annotated[
    tuple[Clause, ...],
    PlainValidator(_clauses_or_map),
    fields.one_or_many(fields.SCALAR_SCHEMA, {"type": "object", "additionalProperties": fields.TEXT_SCHEMA}),
]
Taints = Annotated[
    list[Annotated[Any, _text_or_object(parse_taint, TaintObject)]],
    BeforeValidator(fields.as_list, json_schema_input_type=str | list[str | TaintObject]),
]
Tolerations = Annotated[
    list[Annotated[Any, _text_or_object(parse_toleration, TolerationObject)]],
    BeforeValidator(fields.as_list, json_schema_input_type=str | list[str | TolerationObject]),
]
