"""Another tool's JSON or YAML as dicts, lists and text, with errors that say where in it they are."""

import json
import re
from dataclasses import dataclass

from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.model.taint_syntax import parse_taint
from reconciler.model.taints import Taint
from reconciler.repo.reading.encoding import UNDECODED, decode
from reconciler.repo.reading.json_text import JSON_DECODER, syntax_cause
from reconciler.repo.reading.source_file import Null, SourceFile, printable
from reconciler.repo.reading.yaml_file import read_yaml

SOURCES = (
    "Give it the output of `reconciler snapshot`, of `kubectl get nodes -o yaml` or `-o json`,"
    " or of `reconciler pools -o json` or GET /api/process/cluster/list."
)
_AGAIN = "Export it again, and pass it on unedited."
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class InputValue:
    """A value in the input, with its path there for errors. One that is missing or null reads as empty."""

    source: str
    path: str
    value: object

    def error(self, message: str, hint: str = _AGAIN) -> ReconcilerError:
        located = ": ".join(filter(None, (self.source, self.path, message)))
        return ReconcilerError(printable(located), printable(hint))

    @property
    def is_missing(self) -> bool:
        return self.value is None or type(self.value) is Null

    def has(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def __getitem__(self, key: str) -> "InputValue":
        return InputValue(self.source, f"{self.path}.{key}".removeprefix("."), self._map().get(key))

    def _map(self) -> dict[str, object]:
        if not isinstance(self.value, dict) and not self.is_missing:
            raise self.error("expected a map")
        return self.value if isinstance(self.value, dict) else {}

    def items(self) -> list["InputValue"]:
        if not isinstance(self.value, list) and not self.is_missing:
            raise self.error("expected a list")
        values = self.value if isinstance(self.value, list) else []
        return [InputValue(self.source, f"{self.path}[{index}]", each) for index, each in enumerate(values)]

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


def read_source(name: str, content: bytes) -> list[InputValue]:
    """Each YAML document, or each of several JSON values in a row."""
    text, is_whole = decode(content)
    may_be_json = text.lstrip().startswith(("{", "[", "//"))
    if not may_be_json or (values := _read_json(SourceFile(name, text), is_whole)) is None:
        # A list of thousands of nodes is one document, far past the size limit of a repo's.
        file = read_yaml(name, content, limit_size=False)
        if problem := next(iter(file.problems), None):
            raise ReconcilerError(f"{name}:{problem.line}: {problem.message}", problem.hint)
        values = [document.data for document in file.documents]
    if not (inputs := [InputValue(name, "", value) for value in values if value is not None]):
        raise ReconcilerError(f"{name} is empty", SOURCES)
    return inputs


def _read_json(file: SourceFile, is_whole: bool) -> list[object] | None:
    """None for YAML in brackets, whose keys have no quotes."""
    if not is_whole:
        line = file.position(file.text.find(UNDECODED))[0]
        raise ReconcilerError(f"{file.name}:{line}: this text is not UTF-8", "Save the file as UTF-8.")
    values, end = [], 0
    try:
        while start := _NOT_SPACE.search(file.text, end):
            value, end = JSON_DECODER.raw_decode(file.text, start.start())
            values.append(value)
    except BadValue as error:
        raise ReconcilerError(f"{file.name}: {error.message}", _AGAIN) from error
    except RecursionError as error:
        raise ReconcilerError(f"{file.name} nests too deeply", SOURCES) from error
    except json.JSONDecodeError as error:
        if not re.match(r'[\s\[{]*(?:"|//)', file.text):
            return None
        message = f"{file.name}:{error.lineno}: invalid JSON: {syntax_cause(error)}"
        raise ReconcilerError(message, _AGAIN) from error
    return values
