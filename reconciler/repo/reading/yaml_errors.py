"""Turns a YAML parser's error, which says what it expected, into one that names the likely typing mistake."""

import re

import yaml

from reconciler.model.diagnostics import Diagnostic
from reconciler.repo.reading.encoding import UNDECODED
from reconciler.repo.reading.source_file import LOADER, SourceFile
from reconciler.repo.reading.yaml_builder import too_deep

_CONFLICT = r"(?m)^(?:<{7}|>{7})(?: |$)"
_CONTROL = "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]"
_TEMPLATE = r"(?:^|[:,\[-] *)(?:\{\{|\{%)"
_SPECIAL_SPACE = r"^ *(?:-|[\w./-]+:)?[^\S \t]"
_FENCE = r"(?m)^```"
_UNQUOTED = r"\S*(?: +[^\s#]\S*)*"
_UNQUOTED_IN_BRACKETS = r"[^\s,\]}]*(?: +[^\s#,\]}][^\s,\]}]*)*"


def file_problem(file: SourceFile, decoded: bool) -> Diagnostic | None:
    """What makes a whole file unfit to parse."""
    if control := re.search(_CONTROL, file.text):
        message = f"this file holds the control character U+{ord(control[0]):04X}"
        return file.error(control.start(), "encoding", message, "Remove it, and save as UTF-8 text.")
    if ("<<<<<<<" in file.text or ">>>>>>>" in file.text) and (marker := re.search(_CONFLICT, file.text)):
        hint = "Finish the merge: keep one side, and remove the <<<<<<<, ======= and >>>>>>> lines."
        return file.error(marker.start(), "merge-conflict", "this is a merge-conflict marker", hint)
    if "```" in file.text and (fence := re.search(_FENCE, file.text)):
        message = "this is a Markdown code fence, pasted with the YAML"
        return file.error(fence.start(), "syntax", message, "Remove the ``` lines.")
    if not decoded and (offset := _undecoded_value(file.text)) is not None:
        return file.error(offset, "encoding", "this text is not UTF-8", "Save the file as UTF-8.")
    return None


def _undecoded_value(text: str) -> int | None:
    """Comments in a legacy encoding do no harm. Values would have to be guessed."""
    try:
        for token in yaml.scan(text, LOADER):
            if isinstance(token, yaml.ScalarToken) and UNDECODED in token.value and token.start_mark:
                return text.find(UNDECODED, token.start_mark.index)
    except yaml.YAMLError:
        pass  # reading the file reports it
    return None


def explain(file: SourceFile, base: int, error: yaml.MarkedYAMLError) -> Diagnostic:
    """`base` is the offset in the file of the text that was parsed."""
    at = base + (error.problem_mark.index if error.problem_mark else 0)
    context = base + error.context_mark.index if error.context_mark else at
    during, problem = error.context or "", error.problem or "it can't be parsed"
    if found := template_problem(file, at) or template_problem(file, context):
        return found
    if "nesting" in problem and error.problem_mark:  # newer parsers have a limit too, and look ahead of ours
        return too_deep(error.problem_mark).diagnostic(file, base)
    line = file.line_at(at)
    indent = line[: len(line) - len(line.lstrip())]
    if "\t" in indent or file.text[at : at + 1] == "\t":
        return file.error(at, "tab", "this line is indented with a tab", "Indent with spaces.")
    for offset in (at, context, max(at - file.position(at)[1], 0)):  # the last is the line above
        if re.search(_SPECIAL_SPACE, file.line_at(offset)):
            message = "this line has a no-break or other special space where YAML needs a plain one"
            return file.error(offset, "syntax", message, "Type the spaces again.")
    if during.endswith(("a tag", "an alias", "an anchor", "the next token")) or "tag handle" in problem:
        may_be_in_brackets = re.search(r"[\[\]{}]|,\s*$", file.line_at(context))
        value = _UNQUOTED_IN_BRACKETS if may_be_in_brackets else _UNQUOTED
        typed = re.match(value, file.text[context:])[0]  # type: ignore[index]
        message = f"YAML gives {typed[:1]!r} a special meaning at the start of an unquoted value"
        return file.error(context, "needs-quotes", message, f'Quote it: "{typed}".')
    if "mapping values are not allowed" in problem:
        hint = (
            "Quote a value that holds ': '. Otherwise check the indentation and the colon on the line above."
        )
    elif "escape" in problem or "hexdecimal" in problem:
        hint = "Inside double quotes a backslash starts an escape. Use single quotes."
    elif "quoted scalar" in during:
        at, problem, hint = context, "this quote is never closed", "Close it."
    elif "flow" in during:
        hint = "Close each [ and {, and quote values in them that hold any of [ ] { } , : or #."
        if file.position(at)[0] > file.position(context)[0]:
            at, problem = context, f"{problem} by line {file.position(at)[0]}"
    elif "simple key" in during:
        at, hint = context, "Write key: value, with a space after the colon."
    else:
        hint = "Check the indentation. A value that starts with a quote must end with it."
    return file.error(at, "syntax", f"invalid YAML: {problem}", hint)


def template_problem(file: SourceFile, offset: int) -> Diagnostic | None:
    if not re.search(_TEMPLATE, file.line_at(offset).strip()):
        return None
    hint = "Render it first, quote it if it is meant as text, or list the file in .reconcilerignore."
    return file.error(offset, "template", "this looks like a Helm or Jinja template, not YAML", hint)
