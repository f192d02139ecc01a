"""Turns pydantic's errors into diagnostics, with the line, the field's name as typed, and a fix."""

import re
from collections.abc import Collection, Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import BadValue
from reconciler.repo import limits
from reconciler.repo.documents.fields import Section, WrongType
from reconciler.repo.documents.placement import TaintObject, TolerationObject
from reconciler.repo.reading.source_file import FieldPath, SourceDocument
from reconciler.repo.suggest import closest, did_you_mean

_WANTED = {"string_type": "text", "list_type": "a list", "dict_type": "a map", "model_type": "a map"}
# These are checked inside a validator, so their fields' annotations don't name them.
_OBJECT_FORMS: dict[str | int, type[Section]] = {
    "taints": TaintObject,
    "tolerations": TolerationObject,
    "toleratedTaints": TolerationObject,
}
# What other schedulers call these fields.
_OUR_NAMES = {"schedule": "cron", "dependsOn": "after", "needs": "after"}


def describe(
    error: ValidationError, model: type[Section], document: SourceDocument
) -> tuple[list[Diagnostic], frozenset[str]]:
    """The diagnostics, and the fields of the spec that can't be trusted."""
    details = error.errors(include_url=False)
    bad_fields = {str(each["loc"][0]) for each in details if each["loc"]} or set(model.field_names())
    details = details[: limits.FIELD_ERRORS_IN_DOCUMENT]
    intended = {_intended_field(model, each["loc"]) for each in details if each["type"] == "extra_forbidden"}
    bad_fields.update(str(path[0]) for path in intended if path)
    problems = [
        _diagnostic(each, model, document)
        for each in details
        if not (each["type"] == "missing" and each["loc"] in intended)
    ]
    return problems, frozenset(bad_fields)


def unknown_field(
    document: SourceDocument,
    path: FieldPath,
    known: Collection[str],
    in_spec: Collection[str] = (),
    page: str = "reference/cluster-repo",
) -> Diagnostic:
    key = str(path[-1])
    if key in in_spec:
        hint = "It belongs directly under spec."
    elif key != key.strip():
        hint = "It starts or ends with a no-break or other special space. Indent with plain spaces."
    else:
        hint = did_you_mean(
            key, known, "" if len(known) == 1 else f"The fields are listed in docs/{page}.md."
        )
    where = f" in {dotted(path[:-1])}" if path[:-1] else ""
    return document.error(path, "unknown-field", f"unknown field {key!r}{where}", hint, at_key=True)


def dotted(path: FieldPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def _diagnostic(details: ErrorDetails, model: type[Section], document: SourceDocument) -> Diagnostic:
    at_key = details["type"] == "value_error" and details["loc"][-1:] == ("[key]",)
    inner = details["loc"][:-1] if at_key else details["loc"]
    path, kind, found = ("spec", *inner), details["type"], details["input"]
    if kind == "extra_forbidden":
        return _extra(model, inner, document)
    if kind == "missing":
        message, hint = f"{dotted(path)} is required", f"Add {path[-1]} to {dotted(path[:-1])}."
        return document.error(path, "missing-field", message, hint, at_key=True)
    cause = details.get("ctx", {}).get("error")
    if kind == "literal_error":
        choices = re.findall(r"'([^']+)'", details["ctx"]["expected"])
        cause = BadValue(f"{found!r} is not one of {', '.join(choices)}", did_you_mean(str(found), choices))
    elif kind in _WANTED:
        cause = WrongType(_WANTED[kind], found)
    elif not isinstance(cause, BadValue):
        cause = BadValue(details["msg"], "Check the value.")
    message = f"{dotted(path[:-1] if at_key else path)}: {cause.message}"
    code = "wrong-type" if isinstance(cause, WrongType) else "bad-value"
    return document.error(path, code, message, cause.hint, at_key)


def _extra(model: type[Section], inner: FieldPath, document: SourceDocument) -> Diagnostic:
    section, path, key = _section_at(model, inner[:-1]), ("spec", *inner), inner[-1]
    if section is TolerationObject and key == "tolerationSeconds":
        hint = "It isn't supported: a toleration holds for as long as the job runs. Remove it."
    elif (ours := _OUR_NAMES.get(str(key))) in section.field_names():
        hint = f"Did you mean {ours!r}?"
    elif subsection := _subsection_with(section, str(key)):
        hint = f"It belongs under {subsection}."
    else:
        return unknown_field(document, path, section.field_names(), model.field_names())
    message = f"unknown field {key!r} in {dotted(path[:-1])}"
    return document.error(path, "unknown-field", message, hint, at_key=True)


def _intended_field(model: type[Section], path: FieldPath) -> FieldPath:
    """The field that an unknown one was likely meant to be, so that it is not also reported as missing."""
    key, section = str(path[-1]), _section_at(model, path[:-1])
    if key in model.field_names():
        return (key,)
    match = _subsection_with(section, key) or closest(key, section.field_names())
    return (*path[:-1], match) if match else ()


def _subsection_with(section: type[Section], key: str) -> str | None:
    """The name of the map in this section that has such a field."""
    return next((name for name, each in _subsections(section).items() if key in each.field_names()), None)


def _section_at(model: type[Section], path: FieldPath) -> type[Section]:
    steps = iter(path)
    for step in steps:
        model = _OBJECT_FORMS.get(step) or _subsections(model).get(str(step), model)
        if step == "keys":
            next(steps, None)  # a label's key, which may look like any field
    return model


def _subsections(model: type[Section]) -> dict[str, type[Section]]:
    fields = zip(model.field_names(), model.model_fields.values(), strict=True)
    return {name: section for name, field in fields for section in _sections_in(field.annotation)}


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, Section):
        yield annotation
    for each in get_args(annotation):
        yield from _sections_in(each)
