"""The types of fields. Each parses the text that was typed, and tells an editor what YAML may stand there."""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from reconciler.model.errors import BadValue
from reconciler.model.quantities import parse_cpu, parse_duration, parse_size
from reconciler.model.selector_syntax import check_key
from reconciler.model.value import MILLION
from reconciler.repo import limits
from reconciler.repo.reading.source_file import Null

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
LONGEST_NAME = 100
LONGEST_NODE_NAME = 253

_NAME = re.compile(NAME_PATTERN)
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(?:\.0*)?")
_AMOUNT = re.compile(r"[0-9]{1,9}(?:\.[0-9]{0,30})?|\.[0-9]{1,30}")
_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)

SCALAR_SCHEMA = {"type": ["string", "number", "boolean"]}
TEXT_SCHEMA = {"type": ["string", "number", "boolean", "null"]}
NUMERIC_SCHEMA = {"type": ["string", "number"]}
NAME_SCHEMA = SCALAR_SCHEMA | {"pattern": f"^{NAME_PATTERN}$"}


class Section(BaseModel):
    """The base of every spec and of the maps in one. Unknown fields are errors; null counts as left out."""

    model_config = ConfigDict(extra="forbid", alias_generator=to_camel, defer_build=True)
    fallbacks: ClassVar[dict[str, str]] = {}  # replace bad required fields, so that the rest is checked

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if type(data) is not dict or Null not in map(type, data.values()):
            return data
        known = set(cls.field_names())
        return {key: value for key, value in data.items() if type(value) is not Null or key not in known}

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.alias or to_camel(name) for name, field in cls.model_fields.items()]


class WrongType(BadValue):
    def __init__(self, wanted: str, found: object) -> None:
        kind = "a map" if isinstance(found, dict) else "a list" if isinstance(found, list) else repr(found)
        quoting = "If it is meant as text, quote it." if wanted == "text" else f"Write {wanted} here."
        super().__init__(f"expected {wanted}, found {kind}", quoting)


def from_text(parse: Callable[[str], object], wanted: str) -> BeforeValidator:
    cached = lru_cache(maxsize=4096)(parse)

    def validate(value: object) -> object:
        if not isinstance(value, str):
            raise WrongType(wanted, value)
        return cached(value)

    return BeforeValidator(validate)


def whole_number(least: int, most: int = 2**31 - 1) -> BeforeValidator:
    return from_text(lambda text: parse_whole(text, least, most), "a whole number")


def parse_whole(text: str, least: int, most: int, hint: str = "") -> int:
    match = _WHOLE.fullmatch(text.strip())
    if not match or not least <= int(match[1]) <= most:
        problem = "is out of range" if match else "is not a whole number"
        raise BadValue(f"{text!r} {problem}", hint or f"Write a whole number from {least:,} to {most:,}.")
    return int(match[1])


def parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise BadValue(f"{text!r} is neither true nor false", "Write true or false.")
    return _BOOLEANS[text.lower()]


def parse_amount(text: str) -> int:
    """Millionths."""
    if not _AMOUNT.fullmatch(text.strip()):
        raise BadValue(f"{text!r} is not a number of zero or more", "Write it like 4 or 0.5.")
    return round(Fraction(text) * MILLION)


def parse_memory(text: str) -> int:
    size = parse_size(text)
    if 0 < size < 1 << 20 and not text.strip()[-1].isalpha():
        raise BadValue(f"{text!r} has no unit, so it would be bytes", f"Write {text}Gi or {text}Mi.")
    return size


def check_name(text: str, longest: int = LONGEST_NAME) -> str:
    if len(text) > longest or not _NAME.fullmatch(text):
        hint = f"Use up to {longest} letters, digits, '-', '_' and '.', starting with a letter or digit."
        raise BadValue(f"{text!r} is not a valid name", hint)
    return text


def check_argument(text: str) -> str:
    """What the kernel would refuse to pass to a program."""
    if "\0" in text:
        raise BadValue("a NUL character can't be passed to a program", "Remove it.")
    if len(text) > limits.ARGUMENT_BYTES // 4 and len(text.encode()) > limits.ARGUMENT_BYTES:
        raise BadValue("more than 128 KiB can't be passed to a program as one value", "Put it in a file.")
    return text


def check_program(arguments: list[str]) -> list[str]:
    if not arguments or not arguments[0].strip():
        raise BadValue("the command is empty", "Name a program to run.")
    for each in arguments:
        check_argument(each)
    return arguments


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _single_line(text: str) -> str:
    if not text.isprintable():
        hint = "Remove line breaks and invisible characters."
        raise BadValue(f"{text!r} is not a single line of visible text", hint)
    return text


def matching(pattern: str, what: str, hint: str) -> AfterValidator:
    """For text that has to match a pattern. `what` says what it should be."""

    def validate(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise BadValue(f"{text!r} is not {what}", hint)
        return text

    return AfterValidator(validate)


def above_zero(problem: str, hint: str = "Write a longer time, or remove the field.") -> AfterValidator:
    """For a duration. `problem` says what is wrong with zero."""

    def validate(seconds: float) -> float:
        if not seconds:
            raise BadValue(problem, hint)
        return seconds

    return AfterValidator(validate)


def one_or_many(item: dict[str, Any], *others: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [item, {"type": "array", "items": item}, *others]})


NUMBER_OR_TEXT = WithJsonSchema(NUMERIC_SCHEMA)
INTEGER_SCHEMA = WithJsonSchema({"type": ["integer", "string"], "pattern": r"^[+-]?[0-9]+(\.0*)?$"})

Text = Annotated[str, WithJsonSchema(TEXT_SCHEMA)]
Name = Annotated[str, AfterValidator(check_name), WithJsonSchema(NAME_SCHEMA)]
Line = Annotated[Text, AfterValidator(_single_line)]
Lines = Annotated[list[Line], BeforeValidator(as_list), one_or_many(SCALAR_SCHEMA)]
Argument = Annotated[Text, AfterValidator(check_argument)]
Program = Annotated[list[Text], AfterValidator(check_program)]
LabelKey = Annotated[str, AfterValidator(lru_cache(maxsize=4096)(check_key))]
Labels = dict[LabelKey, Line]

_BOOLEAN_SCHEMA = WithJsonSchema({"anyOf": [{"type": "boolean"}, {"enum": list(_BOOLEANS)}]})
Boolean = Annotated[bool, from_text(parse_boolean, "true or false"), _BOOLEAN_SCHEMA]
Count = Annotated[int, whole_number(0), INTEGER_SCHEMA]
PositiveCount = Annotated[int, whole_number(1), INTEGER_SCHEMA]
Amount = Annotated[int, from_text(parse_amount, "a number"), NUMBER_OR_TEXT]
Cpu = Annotated[int, from_text(parse_cpu, "a number of cores"), NUMBER_OR_TEXT]
Memory = Annotated[int, from_text(parse_memory, "a size"), NUMBER_OR_TEXT]
_DURATION_SCHEMA = WithJsonSchema({"anyOf": [{"type": "string"}, {"const": 0}]})
Duration = Annotated[float, from_text(parse_duration, "a duration"), _DURATION_SCHEMA]
TimeLimit = Annotated[Duration, above_zero("a time limit of zero would end it at once")]
