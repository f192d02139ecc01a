"""Picks the file for a new job, one that its project allows and the loader reads, and checks the job there."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import ReconcilerError
from reconciler.repo.load import LoadedRepo, invalid
from reconciler.repo.project_faults import SoundPart
from reconciler.repo.reading.source_file import SourceDocument
from reconciler.repo.resolve.project_paths import path_parts
from reconciler.repo.writing.edits import Edit, check_others_unchanged, preview
from reconciler.repo.writing.files import FileChange, content_of
from reconciler.repo.writing.job_flags import JobFlags, in_terms_of_flags, refuse_flags
from reconciler.repo.writing.splicing import appended
from reconciler.repo.writing.yaml_text import to_yaml

_SUFFIXES = (".yaml", ".yml")
_ONE_OF = re.compile(r"\[([^!\]])[^\]]*\]")


def add_job(folder: Path, before: SoundPart, job: JobFlags, file: str | None) -> tuple[Edit, list[str]]:
    """The edit, and the warnings about the new job."""
    text = to_yaml([job.document()])
    before.require_for([job.project])
    loaded = before.loaded
    if existing := loaded.inventory.jobs.get(job.id):
        hint = "Choose another name, or edit it there; raising its `run` runs a finished job again."
        raise ReconcilerError(f"the job {job.id} already exists, at {existing.document.file_and_line}", hint)
    names = _places(loaded, job, file)
    for name in names:
        content = content_of(folder, name)
        change = FileChange(content, text.encode() if content is None else appended(name, content, text))
        edit = preview(folder, {name: change})
        documents = (e.document for e in edit.after.whole.inventory.all_job_documents if e.spec.id == job.id)
        if written := [each for each in documents if each.file.name == name]:
            check_others_unchanged(name, change, [job.id])
            return edit, _warnings(edit.after, written[0], before)
        if not edit.after.loads_for([job.project]):
            raise invalid("with this job, the cluster repo", edit.after.diagnostics)
    hint = "With --file, name a .yaml file that is neither hidden nor in .reconcilerignore."
    raise ReconcilerError(f"a job in {names[0]} would never be read", hint)


def _warnings(after: SoundPart, written: SourceDocument, before: SoundPart) -> list[str]:
    def is_about_it(each: Diagnostic) -> bool:
        return each.file == written.file.name and each.line >= written.line

    def is_others(each: Diagnostic) -> bool:
        owners = before.whole.inventory.paths.owners(each.file)
        return bool(owners) and owners <= before.faults.keys()

    errors = [each for each in after.diagnostics if each.severity == "error" and not is_others(each)]
    if not all(map(is_about_it, errors)):
        raise invalid("with this job, the cluster repo", after.diagnostics)
    refuse_flags(errors, written)
    reworded = (in_terms_of_flags(each, written) for each in after.diagnostics if is_about_it(each))
    return [f"{message}. {hint}".strip() for message, hint in reworded]


def _places(loaded: LoadedRepo, job: JobFlags, file: str | None) -> list[str]:
    all_paths = loaded.inventory.paths
    paths = all_paths.by_project.get(job.project)
    usual = f"jobs/{job.project}/{job.name}.yaml"
    candidates = [Path(file).as_posix()] if file else [usual, *_examples(paths or (), job)]
    if paths is None:
        if owners := all_paths.owners(candidates[0]):
            message = (
                f"{candidates[0]} is in the paths of {min(owners)!r}, which hold only that project's jobs"
            )
            raise ReconcilerError(message, "Name another file with --file.")
        return candidates
    if allowed := [name for name in dict.fromkeys(candidates) if job.project in all_paths.owners(name)]:
        return allowed
    hint = "Name such a file with --file."
    raise ReconcilerError(f"jobs of {job.project!r} may be declared only in {', '.join(paths)}", hint)


def _examples(paths: Sequence[str], job: JobFlags) -> Iterator[str]:
    """A file for each folder, file or glob."""
    for path in paths:
        parts = [_ONE_OF.sub(r"\1", part).replace("?", "_") for part in path_parts(path) if part != "**"]
        if parts and (parts[-1].lower().endswith(_SUFFIXES) or (parts[-1] == "*" and path[-1] != "/")):
            last = parts.pop().replace("*", job.name, 1).replace("*", "")
        else:
            last = job.name
        folders = [job.project if part == "*" else part.replace("*", "") for part in parts]
        yield "/".join((*folders, last if last.lower().endswith(_SUFFIXES) else f"{last}.yaml"))
