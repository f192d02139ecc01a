"""Reads a workload for a simulation: JSON Lines, whose specs are checked just as a Job's are."""

import json
import math
from pathlib import Path
from typing import Any

from reconciler.model.desired import DesiredState
from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.model.quantities import parse_duration
from reconciler.model.workload import Arrival
from reconciler.repo import limits
from reconciler.repo.documents.entries import check_job
from reconciler.repo.documents.field_errors import unknown_field
from reconciler.repo.documents.fields import WrongType, check_name
from reconciler.repo.documents.job import JobSpec
from reconciler.repo.load import collector_paused, in_order, invalid
from reconciler.repo.reading.encoding import UNDECODED, decode
from reconciler.repo.reading.source import Document, Null, SourceFile, printable
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.jobs import JobResolver
from reconciler.repo.resolve.label_rules import LabelRules

_FIELDS = ("name", "arrival", "duration", "spec")
_FORM = 'Write one object a line, like {"name": "j1", "arrival": 0, "duration": 60, "spec": {…}}.'
_CONSTANTS = {True: "true", False: "false", None: Null("null")}
_LONGEST_NAME = 128  # a matrix job's, as a history holds it
_LATEST = 1e12  # seconds; sums of times stay exact to the millisecond


def load_workload(path: Path, desired: DesiredState) -> list[Arrival]:
    """In file order. Raises InvalidInput with every problem."""
    try:
        text, decoded = decode(path.read_bytes())
    except OSError as error:
        raise ReconcilerError(f"can't read {path}: {error.strerror}", "Check the workload's path.") from error
    file, inventory = SourceFile(printable(str(path)), text), Inventory()
    resolver = JobResolver(
        inventory, LabelRules(inventory, desired.cluster, desired.label_types), desired.projects
    )
    if not decoded:
        problem = file.diagnostic(
            "error", text.find(UNDECODED), "encoding", "this is not UTF-8", "Save it as UTF-8."
        )
        raise invalid(file.name, (problem,))
    arrivals: list[Arrival] = []
    start = 0
    with collector_paused():
        for index, line in enumerate(text.split("\n")):
            if line.strip():
                try:
                    document = Document(file, index, start, start + len(line), _parse(line))
                except BadValue as error:
                    inventory.problems.append(
                        file.diagnostic("error", start, "syntax", error.message, error.hint)
                    )
                    if line.strip() in ("[", "{"):  # indented JSON: every other line would say the same
                        break
                else:
                    arrivals += _arrivals(document, inventory, resolver)
            start += len(line) + 1
    if not inventory.sound:
        raise invalid(file.name, in_order(inventory.problems))
    return arrivals


def _arrivals(document: Document, inventory: Inventory, resolver: JobResolver) -> list[Arrival]:
    data: Any = document.data
    strays = [key for key in data if key not in _FIELDS]
    inventory.problems += [unknown_field(document, (key,), _FIELDS, JobSpec.field_names()) for key in strays]
    values: dict[str, Any] = {}
    for field, parse in (("name", _name), ("arrival", _seconds), ("duration", _seconds)):
        value = data.get(field, _CONSTANTS[None])
        try:
            if not isinstance(value, str):
                raise WrongType("text" if field == "name" else "a number", value)
            if type(value) is not Null:
                values[field] = parse(value)
            elif field != "duration" and not strays:
                problem = document.diagnostic("error", (), "missing-field", f"{field} is required", _FORM)
                inventory.problems.append(problem)
        except BadValue as error:
            message = f"{field}: {error.message}"
            inventory.problems.append(
                document.diagnostic("error", (field,), "bad-value", message, error.hint)
            )
    if strays and "spec" not in data:
        return []
    entry = check_job(values.get("name", ""), data.get("spec", {}), document, inventory.problems)
    jobs = resolver.resolve(entry) if entry.name else []
    return [Arrival(job, values.get("arrival", 0.0), values.get("duration")) for job in jobs]


def _name(text: str) -> str:
    return check_name(text, _LONGEST_NAME)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = parse_duration(text)
    if math.isnan(seconds) or not 0 <= seconds <= _LATEST:
        raise BadValue(f"{text} is out of range", "Write seconds, zero or more.")
    return seconds


def _parse(line: str) -> dict[str, object]:
    try:
        data = _as_text(_DECODER.decode(line), 0)
    except json.JSONDecodeError as error:
        raise BadValue(_cause(line.strip(), error), _FORM) from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(data, dict):
        raise BadValue("this line is not a JSON object", _FORM)
    return data


def _cause(line: str, error: json.JSONDecodeError) -> str:
    if line in ("[", "{"):
        return "this is one JSON value over many lines, not JSON Lines"
    if line.startswith(("#", "//", "```")):
        return "JSON Lines has no comments or Markdown fences"
    if error.doc[: error.pos + 1].rstrip("]} \t").endswith(","):
        return f"a comma at or before column {error.colno} has nothing after it"
    return f"invalid JSON at column {error.colno}: {error.msg}"


def _as_text(value: Any, depth: int) -> object:
    """As the YAML reader would give it."""
    if isinstance(value, str):
        if not value.isascii() and any("\ud800" <= each <= "\udfff" for each in value):
            raise BadValue("a \\u escape stands for half of a character", "Mend the text.")
        return value
    if depth >= limits.NESTING:
        raise _too_deep()
    if isinstance(value, dict):
        return {_as_text(key, depth): _as_text(each, depth + 1) for key, each in value.items()}
    return [_as_text(each, depth + 1) for each in value] if isinstance(value, list) else _CONSTANTS[value]


def _distinct(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if key in fields:
            raise BadValue(f"{key!r} appears twice in one object", "Remove one.")
        fields[key] = value
    return fields


def _too_deep() -> BadValue:
    return BadValue(f"lists and objects nest deeper than the limit of {limits.NESTING}", _FORM)


_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_distinct)
