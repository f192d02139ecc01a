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
    result, start = YamlFile([], [], []), 0
    for _ in range(limits.SYNTAX_ERRORS_IN_FILE):
        if (start := _read_to_next_error(file, start, result)) == len(text):
            return result
    result.unread.append(text[start:])
    return result


def _oversized(file: SourceFile) -> Diagnostic | None:
    """Found before parsing, which is what would take the time and the memory."""
    if len(file.text) > (most := limits.DOCUMENT_CHARACTERS):
        starts = [0, *(match.start() for match in re.finditer(SEPARATOR, file.text)), len(file.text)]
        for start, end in pairwise(starts):
            if end - start > most:
                message = f"this document is longer than the limit of {most:,} characters"
                return file.error(start, "limit", message, "Split it, or list the file in .reconcilerignore.")
    return None


def _read_to_next_error(file: SourceFile, base: int, result: YamlFile) -> int:
    """Adds the documents from the offset `base` on to the result. Returns the offset to go on from."""
    start, text = base, file.text[base:]  # `start` is that of the document being read
    next_event = LOADER(text).get_event
    builder = ValueBuilder(text, next_event)
    try:
        next_event()  # the start of the stream
        while type(event := next_event()) is yaml.DocumentStartEvent:
            start = base + event.start_mark.index  # type: ignore[union-attr]
            data = builder.document()
            document = SourceDocument(file, start, base + next_event().end_mark.index, data)
            if builder.rejections:
                result.problems.extend(each.diagnostic(file, base) for each in builder.rejections)
            if any(each.code != "duplicate-key" for each in builder.rejections):
                result.unread.append(document.text)
            elif type(data) is not Null:
                result.documents.append(document)
            start = document.end
        return len(file.text)
    except RejectedYaml as rejection:
        failed_at = base + rejection.offset
        problem = template_problem(file, failed_at) or rejection.diagnostic(file, base)
    except yaml.MarkedYAMLError as error:
        failed_at = base + (error.problem_mark.index if error.problem_mark else 0)
        problem = explain(file, base, error)
    following = re.compile(SEPARATOR).search(file.text, max(failed_at, start + 1))
    end = following.start() if following and problem.code not in ("limit", "template") else len(file.text)
    result.problems.append(problem)
    result.unread.append(file.text[start:end])
    return end
