"""Problems in a repo, for people and for CI systems."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

from msgspec.structs import asdict

from reconciler.model.desired import DesiredState
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.names import counted
from reconciler.render.text import clean, styled


def diagnostics_text(diagnostics: Sequence[Diagnostic], prefix: str = "") -> Iterator[str]:
    """`prefix` leads from where the reader is to the cluster repo."""
    for each in diagnostics:
        place = clean(f"{prefix}{each.file}:{each.line}:{each.column}: ") if each.file else ""
        severity = styled(each.severity, "red" if each.severity == "error" else "yellow")
        yield f"{place}{severity}: {clean(each.message)} {styled(f'[{each.code}]', 'dim')}"
        if each.source:
            yield f"  {each.line:>4} | {clean(each.source.replace(chr(9), ' '))}"
            if each.column <= len(each.source) + 1:
                yield f"       | {' ' * (each.column - 1)}^"
        yield from (f"  {clean(line)}" for line in each.hint.splitlines())
        yield ""


def verdict(diagnostics: Sequence[Diagnostic], valid: DesiredState | None) -> str:
    """The last line of `validate`. `valid` is the repo, if it has passed."""
    errors = sum(each.severity == "error" for each in diagnostics)
    warnings = counted(len(diagnostics) - errors, "warning")
    if valid is None:
        return f"Not valid: {counted(errors, 'error')}, {warnings}."
    sizes = {"pool": len(valid.pools), "project": len(valid.projects), "job": len(valid.jobs)}
    listed = ", ".join(counted(count, noun) for noun, count in sizes.items())
    return f"Valid, with {warnings}: {listed}." if diagnostics else f"Valid: {listed}."


def diagnostics_json(diagnostics: Sequence[Diagnostic]) -> dict[str, object]:
    return {"diagnostics": [asdict(each) for each in diagnostics]}


def _message_and_hint(diagnostic: Diagnostic) -> str:
    return f"{diagnostic.message}\n{diagnostic.hint}" if diagnostic.hint else diagnostic.message


def github_annotations(diagnostics: Sequence[Diagnostic], prefix: str) -> Iterator[str]:
    """Workflow commands. The runner reads them line by line, and ends the properties at `::`."""
    for each in diagnostics:
        place = {"file": prefix + each.file, "line": each.line, "col": each.column} if each.file else {}
        properties = ",".join(
            f"{key}={_escaped(str(value)).replace(':', '%3A').replace(',', '%2C')}"
            for key, value in (place | {"title": each.code}).items()
        )
        yield f"::{each.severity} {properties}::{_escaped(_message_and_hint(each))}"


def _escaped(text: str) -> str:
    return "%0A".join(map(clean, text.replace("%", "%25").split("\n")))


def sarif(diagnostics: Sequence[Diagnostic], prefix: str, version: str) -> dict[str, object]:
    codes = sorted({each.code for each in diagnostics})
    results = [
        {
            "ruleId": each.code,
            "ruleIndex": codes.index(each.code),
            "level": each.severity,
            "message": {"text": _message_and_hint(each)},
            "locations": [
                {
                    "physicalLocation": {
                        "artifactLocation": {"uri": quote(prefix + each.file, errors="replace") or "."},
                        "region": {"startLine": each.line, "startColumn": each.column},
                    }
                }
            ],
        }
        for each in diagnostics
    ]
    driver = {"name": "reconciler", "version": version, "rules": [{"id": code} for code in codes]}
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}],
    }


def junit(diagnostics: Sequence[Diagnostic], prefix: str, *, strict: bool) -> str:
    """A test case for each problem. It fails if that problem makes the command fail."""
    from xml.etree import ElementTree

    failing = [strict or each.severity == "error" for each in diagnostics]
    counts = {
        "name": "reconciler validate",
        "tests": str(len(diagnostics) or 1),
        "failures": str(sum(failing)),
    }
    suites = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(suites, "testsuite", counts | {"errors": "0"})
    if not diagnostics:
        ElementTree.SubElement(suite, "testcase", classname="reconciler", name="the cluster repo is valid")
    for each, fails in zip(diagnostics, failing, strict=True):
        file, name = clean(prefix + each.file), f"{each.code} at line {each.line}, column {each.column}"
        case = ElementTree.SubElement(suite, "testcase", classname=file or "reconciler", name=name, file=file)
        attributes = {"message": clean(each.message), "type": each.code} if fails else {}
        detail = ElementTree.SubElement(case, "failure" if fails else "system-out", attributes)
        detail.text = "\n".join(
            map(clean, f"{file}:{each.line}: {each.severity}: {_message_and_hint(each)}".split("\n"))
        )
    ElementTree.indent(suites)
    document: bytes = ElementTree.tostring(suites, "us-ascii", xml_declaration=True)
    return document.decode()
