"""A file's documents, each checked on its own. The result depends only on the file's name and bytes."""

from collections.abc import Collection
from typing import Any, Generic, TypeVar

from msgspec import Struct
from pydantic import ValidationError

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import BadValue
from reconciler.repo.documents.cluster import ClusterSpec, LabelSchemaSpec, ProjectSpec
from reconciler.repo.documents.demands import DEMAND_FIELDS, Checked, check_demands, check_typed_demands
from reconciler.repo.documents.field_errors import describe, unknown_field
from reconciler.repo.documents.fields import LONGEST_NAME, LONGEST_NODE_NAME, Section, WrongType, check_name
from reconciler.repo.documents.job import JobSpec
from reconciler.repo.documents.job_draft import JobDraft, draft_job, job_faults
from reconciler.repo.documents.nodes import GpuPolicySpec, NodePoolSpec, NodeSpec, SimulatedNodeSpec
from reconciler.repo.reading.source import Document, FieldPath, Null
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
    "Job": JobSpec,
    "SimulatedNode": SimulatedNodeSpec,
}
_TOP_FIELDS = frozenset(("apiVersion", "kind", "metadata", "spec"))
_NOT_OURS = "If the file belongs to another tool, list it in .reconcilerignore."

Spec = TypeVar("Spec", bound=Section | JobDraft)


class Entry(Struct, Generic[Spec], eq=False, gc=False):
    kind: str
    name: str
    spec: Spec
    document: Document
    # Fields that had errors and now hold defaults. Nothing is concluded from them.
    damaged: frozenset[str] = frozenset()


class FileEntries(Struct):
    entries: list[Entry[Any]]
    problems: list[Diagnostic]
    unread: list[str]  # text that may declare things we could not read


def read_entries(name: str, content: bytes) -> FileEntries:
    file = read_yaml(name, content)
    result = FileEntries([], file.problems, file.unread)
    for document in file.documents:
        if entry := _entry(document, result.problems):
            result.entries.append(entry)
        else:
            result.unread.append(document.text)
        if entry is None or entry.kind == "Job":
            document.data = None  # the entry holds all of it, and a large repo would hold it twice
    return result


def check_spec(
    kind: str, name: str, data: object, document: Document, problems: list[Diagnostic]
) -> Entry[Any]:
    model = KINDS[kind]
    if type(data) is Null:
        data = {}
    try:
        return Entry(kind, name, model.model_validate(data), document)
    except ValidationError as error:
        found, damaged = describe(error, model, document)
    problems += found
    intact = (
        {key: value for key, value in data.items() if key not in damaged} if isinstance(data, dict) else {}
    )
    stand_ins = {key: value for key, value in model.stand_ins.items() if key in damaged}
    return Entry(kind, name, model.model_validate(intact | stand_ins), document, damaged)


def check_job(
    name: str, data: object, document: Document, problems: list[Diagnostic], strays: Collection[str] = ()
) -> Entry[JobDraft]:
    """`strays` are fields that stand outside the spec, and so only seem to be missing."""
    damaged = frozenset(strays)
    if parsed := _parse_job(data):
        spec, demands = parsed
    else:
        entry = check_spec("Job", name, data, document, problems)
        spec, demands, damaged = entry.spec, check_demands(entry.spec), damaged | entry.damaged
    for path, code, message, hint, at_key in (*demands.faults, *job_faults(spec, damaged)) if name else ():
        problems.append(document.diagnostic("error", ("spec", *path), code, message, hint, at_key))
        damaged |= {str(path[0])}
    return Entry("Job", name, draft_job(spec, demands), document, damaged)


def _parse_job(data: object) -> tuple[JobSpec, Checked] | None:
    """The spec without its demands, and those apart. None where any field doesn't parse."""
    if type(data) is not dict:
        return None
    rest = data.copy()
    demands = check_typed_demands({key: rest.pop(key) for key in data if key in DEMAND_FIELDS})
    try:
        return (JobSpec.model_validate(rest), demands) if demands else None
    except ValidationError:
        return None


def _entry(document: Document, problems: list[Diagnostic]) -> Entry[Any] | None:
    data = document.data
    if foreign := _foreign(document):
        problems.append(foreign)
        return None
    assert isinstance(data, dict)
    kind = data["kind"]
    name = _name(document, data.get("metadata"), kind, problems)
    strays = [key for key in data if key not in _TOP_FIELDS]
    for key in strays:
        problem = unknown_field(document, (key,), _TOP_FIELDS, KINDS[kind].field_names())
        problems.append(problem)
    if strays and not isinstance(data.get("spec"), dict):
        return None  # its fields are misplaced, not missing
    if kind == "Job":
        entry = check_job(name, data.get("spec", {}), document, problems, strays)
    else:
        entry = check_spec(kind, name, data.get("spec", {}), document, problems)
        entry.damaged = entry.damaged.union(strays)
    return entry if name else None


def _foreign(document: Document) -> Diagnostic | None:
    """Why this is not a document of ours."""

    def error(path: FieldPath, code: str, message: str, hint: str) -> Diagnostic:
        return document.diagnostic("error", path, code, message, hint)

    data = document.data
    if not isinstance(data, dict):
        message = "this is not a reconciler document: it is not a map with apiVersion and kind"
        return error((), "not-ours", message, f"Part documents with ---. {_NOT_OURS}")
    version, kind = data.get("apiVersion"), data.get("kind")
    if version is None:
        message = "this is not a reconciler document: it has no apiVersion"
        return error((), "not-ours", message, f"Add apiVersion: {API_VERSION}. {_NOT_OURS}")
    if version != API_VERSION:
        if str(version).startswith("reconciler/"):
            message = f"this release reads {API_VERSION}, not {version}"
            return error(
                ("apiVersion",), "api-version", message, f"Write {API_VERSION}, or upgrade reconciler."
            )
        message = f"this is not a reconciler document: its apiVersion is {version!r}"
        return error(("apiVersion",), "not-ours", message, f"Ours is {API_VERSION}. {_NOT_OURS}")
    if not isinstance(kind, str) or kind not in KINDS:
        message = f"unknown kind {kind!r}" if kind else "this document has no kind"
        return error(("kind",), "unknown-kind", message, did_you_mean(str(kind or ""), KINDS))
    return None


def _name(document: Document, metadata: object, kind: str, problems: list[Diagnostic]) -> str:
    """Empty where it is missing or bad."""
    fields = metadata if isinstance(metadata, dict) else {}
    for key in fields:
        if key != "name":
            problems.append(unknown_field(document, ("metadata", key), ["name"], KINDS[kind].field_names()))
    name = fields.get("name")
    if name is None or type(name) is Null:
        message, hint = "metadata.name is required", "Add metadata: {name: NAME}."
        problems.append(document.diagnostic("error", ("metadata",), "missing-field", message, hint))
        return ""
    try:
        if not isinstance(name, str):
            raise WrongType("text", name)
        return check_name(name, LONGEST_NODE_NAME if kind == "Node" else LONGEST_NAME)
    except BadValue as error:
        problems.append(
            document.diagnostic("error", ("metadata", "name"), "bad-value", error.message, error.hint)
        )
        return ""
