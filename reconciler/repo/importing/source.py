"""Another tool's JSON or YAML as dicts, lists and text, with errors that say where in it they are."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.model.taint_syntax import parse_taint
from reconciler.model.taints import Taint
from reconciler.repo.reading.encoding import UNDECODED, decode
from reconciler.repo.reading.source import LOADER, Null, SourceFile, printable
from reconciler.repo.reading.yaml_builder import Builder, Refusal
from reconciler.repo.reading.yaml_errors import explain, file_problem

SOURCES = (
    "Give it the output of `reconciler snapshot`, of `kubectl get nodes -o yaml` or `-o json`,"
    " or of `reconciler pools -o json` or GET /api/process/cluster/list."
)
_AGAIN = "Export it again, and pass it on unedited."
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Part:
    """A value in the source. One that is missing or null reads as empty."""

    source: str
    path: str
    value: object

    def error(self, message: str, hint: str = _AGAIN) -> ReconcilerError:
        return ReconcilerError(
            printable(": ".join(filter(None, (self.source, self.path, message)))), printable(hint)
        )

    @property
    def is_missing(self) -> bool:
        return self.value is None or type(self.value) is Null

    def has(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def __getitem__(self, key: str) -> "Part":
        return Part(self.source, f"{self.path}.{key}".removeprefix("."), self._map().get(key))

    def _map(self) -> dict[str, object]:
        if not isinstance(self.value, dict) and not self.is_missing:
            raise self.error("expected a map")
        return self.value if isinstance(self.value, dict) else {}

    def items(self) -> list["Part"]:
        if not isinstance(self.value, list) and not self.is_missing:
            raise self.error("expected a list")
        values = self.value if isinstance(self.value, list) else []
        return [Part(self.source, f"{self.path}[{index}]", each) for index, each in enumerate(values)]

    def text(self) -> str:
        if isinstance(self.value, dict | list):
            raise self.error("expected text")
        if isinstance(self.value, bool):
            return str(self.value).lower()
        return "" if self.is_missing else str(self.value)

    def texts(self) -> dict[str, str]:
        return {key: value if type(value) is str else self[key].text() for key, value in self._map().items()}

    def taint(self) -> Taint:
        if isinstance(self.value, dict):
            text = f"{self['key'].text()}={self['value'].text()}:{self['effect'].text()}"
        else:
            text = self.text()
        try:
            return parse_taint(text)
        except BadValue as error:
            raise self.error(error.message, error.hint) from error


def read_source(name: str, content: bytes) -> list[Part]:
    """Each document, or each of several JSON values in a row."""
    text, whole = decode(content)
    file = SourceFile(name, text)
    values = _json_or_yaml(file, whole) if text.lstrip().startswith(("{", "[", "//")) else _yaml(file, whole)
    parts = [Part(name, "", value) for value in values]
    if not (parts := [part for part in parts if not part.is_missing]):
        raise ReconcilerError(f"{name} is empty", SOURCES)
    return parts


def _json_or_yaml(file: SourceFile, whole: bool) -> list[object]:
    if not whole:
        line = file.position(file.text.find(UNDECODED))[0]
        raise ReconcilerError(f"{file.name}:{line}: this text is not UTF-8", "Save the file as UTF-8.")
    try:
        return list(_json(file))
    except RecursionError as error:
        raise ReconcilerError(f"{file.name} nests too deeply", SOURCES) from error
    except json.JSONDecodeError as error:
        if not re.match(r'[\s\[{]*(?:"|//)', file.text):  # YAML in brackets, whose keys have no quotes
            return list(_yaml(file, whole))
        cause = "it ends too early" if error.pos >= len(file.text.rstrip()) else error.msg
        if file.text.startswith("//", error.pos):
            cause = "it can't have comments"
        raise ReconcilerError(f"{file.name}:{error.lineno}: invalid JSON: {cause}", _AGAIN) from error


def _json(file: SourceFile) -> Iterator[object]:
    def fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found = dict(pairs)
        if len(found) < len(pairs):
            keys = [key for key, _ in pairs]
            twice = next(key for key in found if keys.count(key) > 1)
            raise ReconcilerError(f"{file.name}: {twice!r} appears twice in one object", _AGAIN)
        return found

    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=fields)
    end = 0
    while (space := _SPACE.match(file.text, end)) and space.end() < len(file.text):
        value, end = decoder.raw_decode(file.text, space.end())
        yield value


def _yaml(file: SourceFile, whole: bool) -> Iterator[object]:
    """Not `read_yaml`: a list of thousands of nodes is one document, far past the limit of a repo's."""
    if problem := file_problem(file, whole):
        raise _refusal(problem)
    next_event = LOADER(file.text).get_event
    builder = Builder(file.text, next_event)
    try:
        next_event()  # the start of the stream
        while type(next_event()) is yaml.DocumentStartEvent:
            value = builder.document()
            next_event()
            if builder.refusals:
                raise builder.refusals[0]
            yield value
    except Refusal as error:
        raise _refusal(
            file.diagnostic("error", error.offset, error.code, error.message, error.hint)
        ) from error
    except yaml.MarkedYAMLError as error:
        raise _refusal(explain(file, 0, error)) from error


def _refusal(problem: Diagnostic) -> ReconcilerError:
    return ReconcilerError(f"{problem.file}:{problem.line}: {problem.message}", problem.hint)
