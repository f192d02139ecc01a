"""Checks a label's value against the JSON Schema of its key.

The schema arrives as text, like all else. Its numbers are read by keyword, and its `enum` and `const` by the
label's type, so `enum: [1.10, on]` keeps its meaning.

Two keywords are replaced, so that no schema takes long. `pattern` has a time limit. A `$ref` is followed once
for each value, since 40 definitions that each name the next one twice would otherwise be followed 2**40 times.
"""

import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from reconciler.model.errors import BadValue
from reconciler.model.label_types import LabelType
from reconciler.repo import limits
from reconciler.repo.documents.fields import parse_boolean, parse_whole
from reconciler.repo.patterns import Matcher, check_pattern
from reconciler.repo.reading.source_file import FieldPath
from reconciler.repo.suggest import SuggestionBudget, did_you_mean

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_LENGTHS = ("minLength", "maxLength")
_TEXT_RULES = (*_LENGTHS, "pattern", "format")
_ONE_SCHEMA = ("not", "if", "then", "else")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf")
_SCHEMA_MAPS = ("$defs", "definitions")
_NOTES = ("$schema", "$id", "$comment", "title", "description", "default", "examples", "deprecated")
_KEYWORDS = (
    *(*_BOUNDS, *_TEXT_RULES, *_ONE_SCHEMA, *_SCHEMA_LISTS, *_SCHEMA_MAPS, *_NOTES),
    *("type", "enum", "const", "$ref", "$anchor"),
)
_NUMERIC = ("integer", "number", "quantity")


class BadSchema(BadValue):
    def __init__(self, path: FieldPath, message: str, hint: str) -> None:
        super().__init__(message, hint)
        self.path = path


def typed_value(text: str, label_type: LabelType) -> object | None:
    """What a schema sees, or None where the text isn't of the type. Fractions keep 0.3 a multiple of 0.1."""
    if label_type.name == "string":
        return text
    if label_type.name == "boolean":
        return {"true": True, "false": False}.get(text)
    value = label_type.ordinal(text)
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else _Decimal(value)
    return text if isinstance(value, tuple) else value


class _Decimal(Fraction):
    """Prints as it was typed in jsonschema's messages."""

    def __repr__(self) -> str:
        return repr(float(self))


@dataclass
class SchemaAllowance:
    """What all the schemas of a repo may still use. An alias can repeat a large schema for many keys."""

    matcher: Matcher
    suggestions: SuggestionBudget
    subschemas: int = limits.SUBSCHEMAS_IN_REPO


class ValueSchema:
    """The `schema` of one key in a LabelSchema.

    Most are just a list of the allowed values. jsonschema is slow to import, so it isn't asked about one of those.
    """

    def __init__(self, typed: object, label_type: LabelType, allowance: SchemaAllowance) -> None:
        self._type = label_type
        self._allowance = allowance
        self._ref_errors: dict[str, Any] = {}  # for the value being checked; None where it passes
        self._schema = self._converted(typed, ())
        self._validator: Any = None
        match self._schema:
            case {"enum": list(values), **others} if not others:
                self._listed = set(values)
            case _:
                self._listed, self._validator = set(), self._checked_validator()

    def _checked_validator(self) -> Any:
        from jsonschema import Draft202012Validator as Validator
        from jsonschema import SchemaError, validators
        from referencing import Registry

        self._follow_ref = Validator.VALIDATORS["$ref"]
        try:
            Validator.check_schema(self._schema)
        except SchemaError as error:
            raise BadSchema(tuple(error.path), f"invalid JSON Schema: {error.message}", "Fix it.") from None
        bounded = validators.extend(Validator, {"pattern": self._pattern, "$ref": self._ref})  # type: ignore[no-untyped-call]
        # With a registry of its own, jsonschema fetches nothing.
        return bounded(self._schema, registry=Registry(), format_checker=Validator.FORMAT_CHECKER)

    def _pattern(self, _validator: Any, pattern: str, value: object, _schema: Any) -> Iterator[Exception]:
        from jsonschema import ValidationError

        if isinstance(value, str) and not self._allowance.matcher.search(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _ref(self, validator: Any, ref: str, value: object, schema: Any) -> Iterator[Exception]:
        from jsonschema import ValidationError
        from jsonschema.exceptions import best_match

        if ref not in self._ref_errors:
            # Stop well before Python's recursion limit: the library that looks up references panics on it.
            if sum(1 for _ in traceback.walk_stack(None)) > sys.getrecursionlimit() // 2:
                raise RecursionError
            self._ref_errors[ref] = best_match(self._follow_ref(validator, ref, value, schema))
        if error := self._ref_errors[ref]:
            yield ValidationError(error.message, error.validator, validator_value=error.validator_value)

    def rejection(self, text: str) -> tuple[str, str] | None:
        """Why a value of the right type fails, and a hint."""
        value: Any = typed_value(text, self._type)
        if value in self._listed or self._allowance.matcher.has_given_up:
            return None
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        self._validator = self._validator or self._checked_validator()
        self._ref_errors.clear()
        try:
            error = best_match(self._validator.iter_errors(value))
        # A reference to something that isn't a schema raises one of the last three.
        except (Unresolvable, RecursionError, AttributeError, TypeError, ValueError):
            return "its schema has a $ref that leads nowhere, in a circle or too deep", "Fix the LabelSchema."
        if error is None:
            return None
        allowed = error.validator_value if error.validator == "enum" else []
        choices = list(map(str, self._allowance.suggestions.candidates(allowed)))
        return error.message, did_you_mean(text, choices) or "Change the value, or the LabelSchema."

    def _converted(self, schema: object, path: FieldPath) -> Any:
        self._allowance.subschemas -= 1
        if self._allowance.subschemas < 0:
            message = f"the repo's schemas have more than the limit of {limits.SUBSCHEMAS_IN_REPO:,} parts"
            raise BadSchema((), message, "Use `enum` for a list of values, and `$ref` in place of an alias.")
        if isinstance(schema, str) and schema.lower() in ("true", "false"):
            return parse_boolean(schema)
        if not isinstance(schema, dict):
            raise BadSchema(path, "a JSON Schema is a map", "Write it like {enum: [a, b]}.")
        converted = {}
        for keyword, value in schema.items():
            if keyword in _NOTES or keyword.startswith("x-"):
                continue
            try:
                converted[keyword] = self._keyword(keyword, value, (*path, keyword))
            except BadSchema:
                raise
            except BadValue as error:
                raise BadSchema((*path, keyword), error.message, error.hint) from None
        return converted

    def _keyword(self, keyword: str, value: Any, path: FieldPath) -> object:
        name = self._type.name
        if keyword not in _KEYWORDS:
            hint = did_you_mean(keyword, _KEYWORDS, "Remove it.")
            raise BadValue(f"{keyword!r} is not a JSON Schema keyword that applies to a label's value", hint)
        if (keyword in _BOUNDS and name not in _NUMERIC) or (
            keyword in _TEXT_RULES and name in (*_NUMERIC, "boolean")
        ):
            hint = "Change the key's type, or remove it."
            raise BadValue(f"{keyword} has no effect on a key of type {name}", hint)
        if keyword in _ONE_SCHEMA:
            return self._converted(value, path)
        if keyword in _SCHEMA_LISTS and isinstance(value, list):
            return [self._converted(each, (*path, index)) for index, each in enumerate(value)]
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            return {key: self._converted(each, (*path, key)) for key, each in value.items()}
        if keyword == "enum" and isinstance(value, list):
            return [self._constant(each, self._type) for each in value]
        if keyword == "const" or keyword in _BOUNDS:
            return self._constant(value, LabelType("number") if name == "integer" else self._type)
        if keyword == "pattern" and isinstance(value, str):
            return check_pattern(value)
        if keyword in _LENGTHS:
            return parse_whole(str(value), 0, 2**31 - 1)
        if keyword == "$ref" and not str(value).startswith("#"):
            raise BadValue("a $ref to another file or address is never fetched", "Copy that schema in here.")
        return value

    def _constant(self, text: object, label_type: LabelType) -> object:
        value = typed_value(str(text), label_type) if isinstance(text, str) else None
        if value is None:
            raise BadValue(f"{text!r} is not of the key's type, {self._type.name}", "Change one of them.")
        return value
