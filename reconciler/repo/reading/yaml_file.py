"""Parses a file into documents. After an error it goes on at the next `---`, to report every problem at once."""

import re
from itertools import pairwise
from typing import NamedTuple

import yaml

from reconciler.model.diagnostics import Diagnostic
from reconciler.repo import limits
from reconciler.repo.reading.encoding import decode
from reconciler.repo.reading.source_file import LOADER, Null, SourceDocument, SourceFile
from reconciler.repo.reading.yaml_builder import RejectedYaml, ValueBuilder
from reconciler.repo.reading.yaml_errors import explain, file_problem, template_problem

SEPARATOR = r"(?m)^---(?=\s|$)"


class YamlFile(NamedTuple):
    documents: list[SourceDocument]
    problems: list[Diagnostic]
    unread: list[str]  # the text of the parts that could not be parsed


def read_yaml(name: str, content: bytes, *, limit_size: bool = True) -> YamlFile:
    text, decoded = decode(content)
    file = SourceFile(name, text)
    if problem := (limit_size and _oversized(file)) or file_problem(file, decoded):
        return YamlFile([], [problem], [text])
    reader = _DocumentReader(file)
    for _ in range(limits.SYNTAX_ERRORS_IN_FILE):
        if reader.read_to_next_error():
            return reader.result
    reader.result.unread.append(file.text[reader.start :])
    return reader.result


def _oversized(file: SourceFile) -> Diagnostic | None:
    """Found before parsing, which is what would take the time and the memory."""
    if len(file.text) > limits.DOCUMENT_CHARACTERS:
        starts = [0, *(match.start() for match in re.finditer(SEPARATOR, file.text)), len(file.text)]
        for start, end in pairwise(starts):
            if end - start > limits.DOCUMENT_CHARACTERS:
                message = (
                    f"this document is longer than the limit of {limits.DOCUMENT_CHARACTERS:,} characters"
                )
                hint = "Split it, or list the file in .reconcilerignore."
                return file.error(start, "limit", message, hint)
    return None


class _DocumentReader:
    def __init__(self, file: SourceFile) -> None:
        self.result = YamlFile([], [], [])
        self.start = 0  # of the document being read
        self._file = file
        self._index = 0

    def read_to_next_error(self) -> bool:
        """Returns whether the file is done."""
        file, base = self._file, self.start
        try:
            self._read_documents(base)
            return True
        except RejectedYaml as rejection:
            failed_at = base + rejection.offset
            problem = template_problem(file, failed_at) or self._diagnostic(base, rejection)
        except yaml.MarkedYAMLError as error:
            failed_at = base + (error.problem_mark.index if error.problem_mark else 0)
            problem = explain(file, base, error)
        self.result.problems.append(problem)
        following = re.compile(SEPARATOR).search(file.text, max(failed_at, self.start + 1))
        end = following.start() if following and problem.code not in ("limit", "template") else len(file.text)
        self.result.unread.append(file.text[self.start : end])
        self.start, self._index = end, self._index + 1
        return end == len(file.text)

    def _read_documents(self, base: int) -> None:
        text = self._file.text[base:]
        next_event = LOADER(text).get_event
        builder = ValueBuilder(text, next_event)
        next_event()  # the start of the stream
        while type(event := next_event()) is yaml.DocumentStartEvent:
            self.start = base + event.start_mark.index  # type: ignore[union-attr]
            data = builder.document()
            end = base + next_event().end_mark.index
            document = SourceDocument(self._file, self._index, self.start, end, data)
            if builder.rejections:
                self.result.problems.extend(self._diagnostic(base, each) for each in builder.rejections)
            if any(each.code != "duplicate-key" for each in builder.rejections):
                self.result.unread.append(document.text)
            elif type(data) is not Null:
                self.result.documents.append(document)
            self.start, self._index = end, self._index + 1

    def _diagnostic(self, base: int, rejection: RejectedYaml) -> Diagnostic:
        return self._file.error(base + rejection.offset, rejection.code, rejection.message, rejection.hint)
