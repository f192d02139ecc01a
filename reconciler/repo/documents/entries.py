"""Checks each document of a file on its own, against the spec of its kind.

The result depends only on the file's name and bytes, which is what lets it be cached. A document with a bad
field still gives an entry, with that field at its default, so that one run reports every other problem too.
"""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from pydantic import ValidationError

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import BadValue
from reconciler.model.jobs import Job
from reconciler.repo.documents.cluster import ClusterSpec, LabelSchemaSpec, ProjectSpec
from reconciler.repo.documents.field_errors import describe, unknown_field
from reconciler.repo.documents.fields import LONGEST_NAME, LONGEST_NODE_NAME, Section, WrongType, check_name
from reconciler.repo.documents.job import JobSpec
from reconciler.repo.documents.job_conversion import Constraints, constraints_of, job_of, job_problems
from reconciler.repo.documents.nodes import GpuPolicySpec, NodePoolSpec, NodeSpec, SimulatedNodeSpec
from reconciler.repo.documents.reservation import ReservationSpec
from reconciler.repo.reading.source_file import Null, SourceDocument
from reconciler.repo.reading.yaml_file import read_yaml
from reconciler.repo.suggest import did_you_mean

API_VERSION = "reconciler/v1"
KINDS: dict[str, type[Section]] = {
    "Cluster": ClusterSpec,
    "LabelSchema": LabelSchemaSpec,
    "GpuPolicy": GpuPolicySpec,
    "NodePool": NodePoolSpec,
    "Node": NodeSpec,
    "Project": ProjectSpec,
    "Reservation": ReservationSpec,
    "Job": JobSpec,
    "SimulatedNode": SimulatedNodeSpec,
}
_TOP_FIELDS = frozenset(("apiVersion", "kind", "metadata", "spec"))
_NOT_OURS = "If the file belongs to another tool, list it in .reconcilerignore."

Spec = TypeVar("Spec", bound=Section | Job)


class Entry(Struct, Generic[Spec], eq=False, gc=False):
    """One document, checked: its kind, name and spec, and where it was typed."""

    kind: str
    name: str
    spec: Spec
    document: SourceDocument
    # Fields that had errors and now hold defaults. Later checks draw no conclusion from them.
    bad_fields: frozenset[str] = frozenset()


class JobEntry(Entry[Job], eq=False, gc=False):
    """A Job document. `resolve.jobs` adds the constraints to its Job, and expands the matrix."""

    constraints: Constraints = ()
    matrix: dict[str, list[str]] | None = None
    run: int = 1


class FileEntries(Struct):
    """What one file declares, and what is wrong with it."""

    name: str
    entries: list[Entry[Any]]
    problems: list[Diagnostic]
    unread: list[str]  # text that may declare things we could not read


def read_entries(name: str, content: bytes) -> FileEntries:
    file = read_yaml(name, content)
    result = FileEntries(name, [], file.problems, file.unread)
    for document in file.documents:
        if entry := check_document(document, result.problems):
            result.entries.append(entry)
        else:
            result.unread.append(document.text)
        if entry is None or entry.kind == "Job":
            document.data = None  # saves memory: the entry holds all of it
    return result


def check_spec(
    kind: str, name: str, data: object, document: SourceDocument, problems: list[Diagnostic]
) -> Entry[Any]:
    model = KINDS[kind]
    if type(data) is Null:
        data = {}
    try:
        return Entry(kind, name, model.model_validate(data), document)
    except ValidationError as error:
        found, bad_fields = describe(error, model, document)
    problems += found
    given = data if isinstance(data, dict) else {}
    intact = {key: value for key, value in given.items() if key not in bad_fields}
    fallbacks = {key: value for key, value in model.fallbacks.items() if key in bad_fields}
    return Entry(kind, name, model.model_validate(intact | fallbacks), document, bad_fields)


def check_job(
    name: str,
    data: object,
    document: SourceDocument,
    problems: list[Diagnostic],
    misplaced: Sequence[str] = (),
) -> JobEntry:
    """`misplaced` are fields that stand outside the spec, and so only seem to be missing."""
    entry = check_spec("Job", name, data, document, problems)
    spec, bad_fields = entry.spec, entry.bad_fields.union(misplaced) if misplaced else entry.bad_fields
    for path, code, message, hint in job_problems(spec, bad_fields) if name else ():
        problems.append(document.error(("spec", *path), code, message, hint, at_key=code == "missing-field"))
        bad_fields |= {str(path[0])}
    job, constraints = job_of(name, spec), constraints_of(spec)
    return JobEntry("Job", name, job, document, bad_fields, constraints, spec.matrix, spec.run)


def check_document(document: SourceDocument, problems: list[Diagnostic]) -> Entry[Any] | None:
    data = document.data
    if problem := _kind_problem(document):
        problems.append(problem)
        return None
    assert isinstance(data, dict)
    kind = data["kind"]
    name = _name(document, data.get("metadata"), kind, problems)
    misplaced = [key for key in data if key not in _TOP_FIELDS]
    for key in misplaced:
        problems.append(unknown_field(document, (key,), _TOP_FIELDS, KINDS[kind].field_names()))
    if misplaced and not isinstance(data.get("spec"), dict):
        return None  # its fields are misplaced, not missing
    entry: Entry[Any]
    if kind == "Job":
        entry = check_job(name, data.get("spec", {}), document, problems, misplaced)
        if name and (uid := _uid(document, data["metadata"].get("uid"), problems)):
            entry.spec = replace(entry.spec, uid=uid)
    else:
        entry = check_spec(kind, name, data.get("spec", {}), document, problems)
        entry.bad_fields = entry.bad_fields.union(misplaced)
    return entry if name else None


def _kind_problem(document: SourceDocument) -> Diagnostic | None:
    """Why this is not a reconciler document, or None if it is one."""
    data, error = document.data, document.error
    if not isinstance(data, dict):
        message = "this is not a reconciler document: it is not a map with apiVersion and kind"
        return error((), "not-ours", message, f"Separate documents with a line of ---. {_NOT_OURS}")
    version, kind = data.get("apiVersion"), data.get("kind")
    if version is None:
        message = "this is not a reconciler document: it has no apiVersion"
        return error((), "not-ours", message, f"Add apiVersion: {API_VERSION}. {_NOT_OURS}")
    if version != API_VERSION:
        if str(version).startswith("reconciler/"):
            message = f"this release reads {API_VERSION}, not {version}"
            hint = f"Write {API_VERSION}, or upgrade reconciler."
            return error(("apiVersion",), "api-version", message, hint)
        message = f"this is not a reconciler document: its apiVersion is {version!r}"
        return error(("apiVersion",), "not-ours", message, f"Reconciler reads {API_VERSION}. {_NOT_OURS}")
    if not isinstance(kind, str) or kind not in KINDS:
        message = f"unknown kind {kind!r}" if kind else "this document has no kind"
        return error(("kind",), "unknown-kind", message, did_you_mean(str(kind or ""), KINDS))
    return None


def _name(document: SourceDocument, metadata: object, kind: str, problems: list[Diagnostic]) -> str:
    """Empty where it is missing or bad."""
    fields = metadata if isinstance(metadata, dict) else {}
    known = ("name", "uid") if kind == "Job" else ("name",)
    for key in fields:
        if key not in known:
            problems.append(unknown_field(document, ("metadata", key), known, KINDS[kind].field_names()))
    name = fields.get("name")
    if name is None or type(name) is Null:
        message, hint = "metadata.name is required", "Add metadata: {name: NAME}."
        problems.append(document.error(("metadata",), "missing-field", message, hint))
        return ""
    try:
        if not isinstance(name, str):
            raise WrongType("text", name)
        return check_name(name, LONGEST_NODE_NAME if kind == "Node" else LONGEST_NAME)
    except BadValue as error:
        problems.append(document.error(("metadata", "name"), "bad-value", error.message, error.hint))
        return ""


def _uid(document: SourceDocument, uid: object, problems: list[Diagnostic]) -> str:
    """Empty where it is missing or bad."""
    if uid is None or type(uid) is Null:
        return ""
    try:
        if not isinstance(uid, str):
            raise WrongType("text", uid)
        return check_name(uid)
    except BadValue as error:
        problems.append(document.error(("metadata", "uid"), "bad-value", error.message, error.hint))
        return ""
