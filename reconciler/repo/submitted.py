"""Loads the Job of a `run` request, by the rules that the repo's own are checked by, against the applied revision."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from reconciler.model.desired import AppliedRevision
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.model.jobs import Job, run_hash
from reconciler.repo.checks.jobs import check_jobs
from reconciler.repo.checks.known_nodes import known_nodes
from reconciler.repo.checks.parents import check_parents
from reconciler.repo.checks.placeholders import check_placeholders
from reconciler.repo.documents.entries import FileEntries, JobEntry, check_document, read_entries
from reconciler.repo.documents.fields import check_name
from reconciler.repo.load import in_order, invalid
from reconciler.repo.reading.source_file import Null, SourceDocument, printable
from reconciler.repo.reading.yaml_file import read_yaml
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.jobs import JobResolver
from reconciler.repo.resolve.label_rules import LabelRules
from reconciler.repo.writing.job_flags import JobFlags, in_terms_of_flags, refuse_flags
from reconciler.repo.writing.yaml_text import as_number, to_yaml
from reconciler.wire.jobs import RunReceipt, RunRequest

_IDENTITY = (("metadata", "name"), ("spec", "project"))
_FROM_FILE = "as-in-the-file"  # stands in for the flag, so that the file's value is checked at its line
_NUMBERS = ("gpus", "cpu", "replicas", "priority", "maxParallel", "maxRetries", "run")
_BOOLEANS = ("preemptible", "suspend", "readOnly")
_USERS_OWN = ("env", "secrets", "matrix", "matchLabels")  # whose keys aren't fields


class LoadedJob(NamedTuple):
    """The jobs of one request: one, or those of its matrix."""

    jobs: dict[str, Job]
    receipt: RunReceipt
    refuse_bad_parents: Callable[[Mapping[str, Job]], None]  # given all jobs, the repo's and the submitted


def load_job(
    request: RunRequest, applied: AppliedRevision, owner: str, usual_project: Callable[[], str]
) -> LoadedJob:
    """`usual_project` is asked where neither a flag nor the file names one."""
    try:
        check_name(request.uid)
    except BadValue as error:
        raise ReconcilerError(f"the request's uid: {error.message}", error.hint) from error
    file = _read_file(request) if request.file_name else None
    flags = _flags(request, file, usual_project)
    text = to_yaml([flags.document(request.uid)])
    written = _only_document("the flags", text.encode())
    document = _merged(file, written) if file else written
    problems: list[Diagnostic] = []
    entry = check_document(document, problems)
    jobs = _resolve(entry, request.upload, applied, problems) if isinstance(entry, JobEntry) else {}

    def refuse_errors(found: list[Diagnostic]) -> None:
        errors = [each for each in in_order(found) if each.severity == "error"]
        if errors and file:
            raise invalid(request.file_name, in_order(found))
        refuse_flags(errors, written)

    refuse_errors(problems)
    assert isinstance(entry, JobEntry)
    launch = entry.spec.launch
    reworded = ((each.message, each.hint) if file else in_terms_of_flags(each, written) for each in problems)
    receipt = RunReceipt(
        entry.spec.id,
        tuple(jobs),
        to_yaml([_as_typed(document.data)]) if file else text,
        tuple(f"{message}. {hint}".strip() for message, hint in reworded),
        not launch.source and bool(launch.image or not launch.workdir.startswith(("/", "~"))),
    )
    owned = {job_id: replace(job, owner=owner) for job_id, job in jobs.items()}
    return LoadedJob(owned, receipt, lambda others: refuse_errors(_parent_problems(entry, jobs, others)))


def _parent_problems(entry: JobEntry, own: Mapping[str, Job], others: Mapping[str, Job]) -> list[Diagnostic]:
    """As it would be once it has replaced any jobs of its name."""
    ids, inventory = {entry.spec.id, *own}, Inventory()
    staying = {job_id: job for job_id, job in others.items() if job_id not in ids and job.matrix not in ids}
    check_parents(inventory, [entry], staying | dict(own))
    return inventory.problems


def _read_file(request: RunRequest) -> SourceDocument:
    document = _only_document(printable(request.file_name), request.file)
    data = document.data
    if not isinstance(data, dict) or data.get("kind") != "Job":
        hint = "Give it `apiVersion: reconciler/v1` and `kind: Job`. `reconciler run --dry-run` prints an example."
        raise invalid(
            document.file.name, (document.error(("kind",), "unknown-kind", "this is not a Job", hint),)
        )
    return document


def _only_document(name: str, content: bytes) -> SourceDocument:
    file = read_yaml(name, content)
    if any(each.severity == "error" for each in file.problems):
        raise invalid(name, in_order(file.problems))
    if len(file.documents) != 1:
        raise ReconcilerError(
            f"{name} has {len(file.documents)} documents",
            "`run` takes one Job. For many, give it a `matrix`.",
        )
    return file.documents[0]


def _flags(request: RunRequest, file: SourceDocument | None, usual_project: Callable[[], str]) -> JobFlags:
    given: dict[str, Any] = dict(request.flags)
    if unknown := given.keys() - JobFlags.__dataclass_fields__.keys():
        raise ReconcilerError(
            f"a job has no option {min(unknown)!r}", "If this release knows it, upgrade the server."
        )
    for section, key in _IDENTITY:
        given.setdefault(key, _FROM_FILE if _is_set(file, section, key) else "")
    try:
        flags = msgspec.convert(given, JobFlags)
    except msgspec.ValidationError as error:
        raise ReconcilerError(f"can't read the job's options: {error}") from None
    given["project"] = flags.project or usual_project()
    given["name"] = flags.name or f"{_stem(flags.command)}-{re.sub('[^a-z0-9]', '', request.uid)[:7]}"
    return msgspec.convert(given, JobFlags)


def _is_set(file: SourceDocument | None, section: str, key: str) -> bool:
    data: Any = file.data if file else {}
    value = data[section].get(key) if isinstance(data.get(section), dict) else None
    return value is not None and type(value) is not Null


def _stem(command: Sequence[str]) -> str:
    """`train` for `python train.py`, and `bash` for `bash`."""
    words = " ".join(command).split()
    scripts = [word for word in words if word.endswith((".py", ".sh"))]
    stem = PurePosixPath((scripts or words or [""])[0]).stem
    return re.sub("[^A-Za-z0-9_]+", "-", stem)[:30].strip("-_") or "job"


def _merged(file: SourceDocument, flags: SourceDocument) -> SourceDocument:
    """The file with the flags laid over it. Its positions stay those of the file."""

    def over(base: Any, top: Any) -> Any:
        if not isinstance(top, dict) or base is None or type(base) is Null:
            return top
        if not isinstance(base, dict):  # the file's mistake, which is to be reported
            return base
        return base | {key: over(base.get(key), value) for key, value in top.items()}

    given: Any = flags.data
    for section, key in _IDENTITY:
        if given[section][key] == _FROM_FILE:
            del given[section][key]
    data = over(file.data, {"metadata": given["metadata"], "spec": given["spec"]})
    return SourceDocument(file.file, file.start, file.end, data)


def _resolve(
    entry: JobEntry, upload: str, applied: AppliedRevision, problems: list[Diagnostic]
) -> dict[str, Job]:
    desired, job = applied.desired, entry.spec
    launch = replace(job.launch, upload=upload)
    hashed = run_hash(launch, job.terms.request, job.terms.replicas, entry.run)
    entry.spec = replace(job, launch=launch, run_hash=hashed)
    schemas = [read_entries("the applied repo", text.encode()) for text in applied.label_schemas]
    inventory = Inventory([*schemas, FileEntries(entry.document.file.name, [entry], [], [])])
    rules = LabelRules(inventory, desired.cluster, desired.label_types)
    inventory.problems.clear()  # the schemas' own warnings are the repo's
    jobs = JobResolver(inventory, rules, desired.projects).resolve(entry)
    if job.suspend:
        message = "a job from `run` can't be suspended, since nothing could resume it"
        inventory.error(entry, ("suspend",), "no-effect", message, "Remove it; `cancel` and `retry` do that.")
    check_placeholders(inventory)
    check_jobs(inventory, replace(desired, jobs=jobs), known_nodes(desired))
    problems += inventory.problems
    return jobs


def _as_typed(data: Any, key: str = "") -> Any:
    """The reader keeps every value as text. This gives numbers and booleans back their form."""
    if isinstance(data, dict) and key not in _USERS_OWN:
        return {name: _as_typed(each, name) for name, each in data.items() if type(each) is not Null}
    if isinstance(data, list):
        return [_as_typed(each) for each in data]
    if key in _BOOLEANS and data in ("true", "false"):
        return data == "true"
    return as_number(data) if key in _NUMBERS and isinstance(data, str) else data
