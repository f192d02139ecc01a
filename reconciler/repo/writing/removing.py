"""Finds Job documents by what a user typed, and takes them out of their files."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import project_of
from reconciler.model.membership import is_glob
from reconciler.model.names import first_few, natural_key
from reconciler.repo.load import LoadedRepo, invalid
from reconciler.repo.project_faults import sound_part
from reconciler.repo.reading.encoding import decode
from reconciler.repo.reading.source_file import SourceDocument
from reconciler.repo.suggest import did_you_mean
from reconciler.repo.writing.edits import Edit, check_others_unchanged, preview
from reconciler.repo.writing.files import FileChange, changed_meanwhile, content_of
from reconciler.repo.writing.splicing import without


class Found(NamedTuple):
    ids: list[str]  # of the documents
    wide_globs: dict[str, list[str]]  # each glob that matches in several projects, with those
    warnings: list[str]  # of each matrix that stays though a glob matches its jobs


def find_documents(loaded: LoadedRepo, patterns: Sequence[str]) -> Found:
    documents = {entry.spec.id for entry in loaded.inventory.all_job_documents}
    matrices = {job: entry.spec.id for job, entry in loaded.inventory.jobs.items() if job not in documents}
    found: set[str] = set()
    passed_over: set[str] = set()
    wide_globs = {}
    for pattern in patterns:
        matching, members = _matching(pattern, documents), _matching(pattern, matrices)
        if len(matching) > 1 and not is_glob(pattern):
            hint = f"Say which: {first_few(matching, 8)}."
            raise ReconcilerError(f"several jobs are named {pattern!r}", hint)
        if not matching and members:
            matrix = matrices[members[0]]
            hint = f"Delete all of them with `reconciler delete {matrix}`, or take a value out of its matrix."
            raise ReconcilerError(f"{members[0]} is one job of the matrix {matrix}", hint)
        if not matching:
            raise _no_match(loaded, pattern, documents)
        if len(projects := set(map(project_of, matching))) > 1:
            wide_globs[pattern] = sorted(projects, key=natural_key)
        found.update(matching)
        passed_over.update(matrices[member] for member in members)
    warnings = [
        f"the matrix {matrix} stays: a matrix is deleted by its own name, not by those of its jobs"
        for matrix in sorted(passed_over - found)
    ]
    return Found(sorted(found, key=natural_key), wide_globs, warnings)


def _matching(pattern: str, ids: Collection[str]) -> list[str]:
    if "/" in pattern and not is_glob(pattern):
        return [pattern] if pattern in ids else []
    whole = pattern if "/" in pattern else f"*/{pattern}"
    return sorted((each for each in ids if fnmatchcase(each, whole)), key=natural_key)


def _no_match(loaded: LoadedRepo, pattern: str, ids: Collection[str]) -> ReconcilerError:
    part = sound_part(loaded)
    suspects = [each for each in part.faults if "/" not in pattern or fnmatchcase(each, project_of(pattern))]
    if not part.loads_for(suspects):  # the job may be in what couldn't be read
        return invalid(f"no job matches {pattern!r}, and the cluster repo", loaded.diagnostics)
    known = ids if "/" in pattern else {each.partition("/")[2] for each in ids}
    hint = did_you_mean(pattern, known, "Nothing was deleted.")
    return ReconcilerError(
        f"no job matches {pattern!r}", f"{hint}\nFor a job from `run`, use `reconciler cancel`."
    )


def _refuse_broken_chains(loaded: LoadedRepo, ids: Collection[str]) -> None:
    inventory = loaded.inventory
    links = [
        (parent.job, entry)
        for entry in inventory.job_documents
        if entry.spec.id not in ids
        for parent in entry.spec.after
        if parent.job in ids or (parent.job in inventory.jobs and inventory.jobs[parent.job].spec.id in ids)
    ]
    if links:
        parent = links[0][0]
        children = [
            f"{each.spec.id} ({each.document.file_and_line})" for name, each in links if name == parent
        ]
        raise ReconcilerError(
            f"{parent} is in the `after` of {first_few(children)}",
            "Nothing was deleted. Delete them together, or take it out of `after` first.",
        )


def remove_documents(folder: Path, loaded: LoadedRepo, ids: Iterable[str]) -> Edit:
    """The repo may have errors before, so that a broken job can be deleted, but none after, except other projects'."""
    wanted = set(ids)
    _refuse_broken_chains(loaded, wanted)
    by_file: defaultdict[str, list[SourceDocument]] = defaultdict(list)
    for entry in loaded.inventory.all_job_documents:
        if entry.spec.id in wanted:
            by_file[entry.document.file.name].append(entry.document)
    changes = {}
    for name, documents in sorted(by_file.items()):
        content = content_of(folder, name)
        if content is None or decode(content)[0] != documents[0].file.text:
            raise changed_meanwhile(name)
        changes[name] = FileChange(content, without(name, content, documents))
        check_others_unchanged(name, changes[name], wanted)
    edit = preview(folder, changes)
    if not edit.after.loads_for(set(map(project_of, wanted))):
        # Shown as the files are now, at the lines that they have now.
        raise invalid("the cluster repo", (edit.after if loaded.desired else loaded).diagnostics)
    return edit
