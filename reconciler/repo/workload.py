"""Reads a workload for a simulation: JSON Lines, whose specs are checked just as a Job's are.

A trace has tens of thousands of lines but few distinct specs, so each spec is checked once.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from reconciler.model.desired import DesiredState
from reconciler.model.errors import BadValue
from reconciler.model.jobs import LONGEST_MATRIX_NAME
from reconciler.model.quantities import parse_duration
from reconciler.model.wanted_jobs import capped
from reconciler.model.workload import Arrival
from reconciler.repo import limits
from reconciler.repo.checks.parents import check_parents
from reconciler.repo.documents.entries import JobEntry, check_job
from reconciler.repo.documents.field_errors import unknown_field
from reconciler.repo.documents.fields import WrongType, check_name
from reconciler.repo.documents.job import JobSpec
from reconciler.repo.load import gc_paused, in_order, invalid
from reconciler.repo.reading.encoding import UNDECODED, decode
from reconciler.repo.reading.files import read_file
from reconciler.repo.reading.json_text import JSON_DECODER, syntax_cause
from reconciler.repo.reading.source_file import Null, SourceDocument, SourceFile, printable
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.jobs import JobResolver
from reconciler.repo.resolve.label_rules import LabelRules

T = TypeVar("T")

_FIELDS = ("name", "arrival", "duration", "owner", "origin", "spec")
_FORM = 'Write one object a line, like {"name": "j1", "arrival": 0, "duration": 60, "spec": {…}}.'
_CONSTANTS = {True: "true", False: "false", None: Null("null")}
_LATEST = 1e12  # seconds; sums of times stay exact to the millisecond
_LATEST_ORIGIN = 3e10  # in the year 2920


def load_workload(path: Path, desired: DesiredState) -> list[Arrival]:
    """In file order. Raises InvalidInput with every problem."""
    text, decoded = decode(read_file(path))
    file = SourceFile(printable(str(path)), text)
    if not decoded:
        at = text.find(UNDECODED)
        raise invalid(file.name, (file.error(at, "encoding", "this is not UTF-8", "Save it as UTF-8."),))
    reader, arrivals, start = _LineReader(desired), [], 0
    with gc_paused():
        for line in text.split("\n"):
            try:
                if line.strip():
                    arrivals += reader.read(SourceDocument(file, start, start + len(line), _parse(line)))
            except BadValue as error:
                reader.inventory.problems.append(file.error(start, "syntax", error.message, error.hint))
                if line.strip() in ("[", "{"):  # indented JSON: every other line would say the same
                    break
            start += len(line) + 1
    if reader.children and reader.inventory.is_valid:  # or a parent's line may be a broken one
        check_parents(reader.inventory, reader.children, {each.job.id: each.job for each in arrivals})
    if not reader.inventory.is_valid:
        raise invalid(file.name, in_order(reader.inventory.problems))
    return arrivals


class _LineReader:
    def __init__(self, desired: DesiredState) -> None:
        self.inventory = Inventory()
        self.children: list[JobEntry] = []
        rules = LabelRules(self.inventory, desired.cluster, desired.label_types)
        # A workload may be older than a `maxPriority`, so its jobs count as at the cap, like submitted ones.
        uncapped = {name: replace(each, max_priority=None) for name, each in desired.projects.items()}
        self._desired, self._resolver = desired, JobResolver(self.inventory, rules, uncapped)
        self._valid_specs: dict[str, JobEntry] = {}  # by their repr

    def read(self, line: SourceDocument) -> list[Arrival]:
        data: Any = line.data
        misplaced = [key for key in data if key not in _FIELDS]
        for key in misplaced:
            self.inventory.problems.append(unknown_field(line, (key,), _FIELDS, JobSpec.field_names()))
        name = self._field(
            line, "name", lambda text: check_name(text, LONGEST_MATRIX_NAME), required=not misplaced
        )
        at = self._field(line, "arrival", _seconds, required=not misplaced)
        duration = self._field(line, "duration", _seconds, required=False)
        owner = self._field(line, "owner", check_name, required=False)
        origin = self._field(line, "origin", _origin, required=False)
        if misplaced and "spec" not in data:
            return []
        entry = self._entry(name or "", data.get("spec", {}), line)
        jobs = self._resolver.resolve(entry) if name else {}
        if entry.spec.after:
            self.children.append(entry)
        owned = (replace(job, owner=owner) if owner else job for job in jobs.values())
        return [Arrival(capped(self._desired, job), at or 0.0, duration, origin) for job in owned]

    def _field(self, line: Any, field: str, parse: Callable[[str], T], *, required: bool) -> T | None:
        value = line.data.get(field)
        try:
            if type(value) is str:
                return parse(value)
            if isinstance(value, dict | list):
                raise WrongType("text" if field in ("name", "owner") else "a number", value)
            if value is not None:
                return parse(_CONSTANTS[value])
            if required:
                self.inventory.problems.append(line.error((), "missing-field", f"{field} is required", _FORM))
        except BadValue as error:
            message = f"{field}: {error.message}"
            self.inventory.problems.append(line.error((field,), "bad-value", message, error.hint))
        return None

    def _entry(self, name: str, spec: object, line: SourceDocument) -> JobEntry:
        try:
            key = repr(spec)
        except RecursionError:
            raise _too_deep() from None
        if known := self._valid_specs.get(key):
            return replace(known, name=name, spec=replace(known.spec, name=name), document=line)
        entry = check_job(name, _as_text(spec, 1), line, self.inventory.problems)
        if name and not entry.bad_fields:
            self._valid_specs[key] = entry
        return entry


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = parse_duration(text)
    if not 0 <= seconds <= _LATEST:  # NaN fails this too
        raise BadValue(f"{text} is out of range", "Write seconds, zero or more.")
    return seconds


def _origin(text: str) -> float:
    if not (text.isascii() and text.isdigit() and float(text) <= _LATEST_ORIGIN):
        raise BadValue(f"{text[:100]!r} is not a time", "Write whole seconds since 1970.")
    return float(text)


def _parse(line: str) -> dict[str, object]:
    try:
        data = JSON_DECODER.decode(line)
    except json.JSONDecodeError as error:
        if line.strip() in ("[", "{"):
            raise BadValue("this is one JSON value over many lines, not JSON Lines", _FORM) from None
        raise BadValue(f"invalid JSON at column {error.colno}: {syntax_cause(error)}", _FORM) from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(data, dict):
        raise BadValue("this line is not a JSON object", _FORM)
    return data


def _as_text(value: Any, depth: int) -> object:
    """As the YAML reader would give it."""
    if isinstance(value, str):
        if not value.isascii() and any("\ud800" <= each <= "\udfff" for each in value):
            raise BadValue("a \\u escape stands for half of a character", "Write the whole character.")
        return value
    if depth >= limits.NESTING:
        raise _too_deep()
    if isinstance(value, dict):
        return {_as_text(key, depth): _as_text(each, depth + 1) for key, each in value.items()}
    return [_as_text(each, depth + 1) for each in value] if isinstance(value, list) else _CONSTANTS[value]


def _too_deep() -> BadValue:
    return BadValue(f"lists and objects nest deeper than the limit of {limits.NESTING}", _FORM)
