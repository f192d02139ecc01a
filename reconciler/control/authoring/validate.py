"""Loads a repo as a pull request: merged with its base, and checked against it."""

from pathlib import Path
from typing import NamedTuple

from reconciler.model.desired import DesiredState
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import ReconcilerError
from reconciler.repo.git import repository_of
from reconciler.repo.load import LoadedRepo, in_order, load, load_files
from reconciler.repo.reading.files import read_files


class PullRequest(NamedTuple):
    """A loaded repo with the base that it is compared to, if `--base` names one."""

    loaded: LoadedRepo
    base: DesiredState | None  # None where there is none, or it doesn't load
    base_commit: str
    diagnostics: tuple[Diagnostic, ...]  # the repo's and the change's
    notes: list[str]


def load_change(folder: Path, revision: str | None, base: str | None, *, merged: bool) -> PullRequest:
    """`merged` also takes in the base's newer commits, so line numbers may differ from the files on disk."""
    if base is None:
        loaded = load(folder, revision)
        return PullRequest(loaded, None, "", loaded.diagnostics, [])
    from reconciler.repo.merge import changes_from_base

    repository = repository_of(folder)
    tip, head = repository.resolve(base), repository.resolve(revision or "HEAD")
    if tip is None:
        raise ReconcilerError(
            f"the base {base!r} is not a commit in {repository.top}",
            "Check the name. In a shallow clone, as CI makes, fetch it first.",
        )
    commit = tip if merged or head is None else repository.merge_base(head, tip) or tip
    overlay = changes_from_base(folder, revision, base) if merged else {}
    loaded, earlier = load(folder, revision, overlay), load(folder, commit)
    notes = [f"this branch is behind {base}; the plan is for the two merged"] if overlay else []
    if earlier.desired is None:
        first = next(each for each in earlier.diagnostics if each.severity == "error")
        where = f"{first.file}:{first.line}: " if first.file else ""
        notes.append(
            f"the base {base} doesn't load ({where}{first.message}), so the change from it is not known"
        )
        return PullRequest(loaded, None, "", loaded.diagnostics, notes)
    return PullRequest(
        loaded, earlier.desired, commit, diagnostics_with_change(earlier.desired, loaded), notes
    )


def diagnostics_with_change(base: DesiredState, loaded: LoadedRepo) -> tuple[Diagnostic, ...]:
    """Adds the change's diagnostics to the repo's. One about a stranded job replaces others at its position."""
    from reconciler.repo.change import check_change

    found = check_change(base, loaded)
    places = {(each.file, each.line, each.column) for each in found if each.code == "stranded"}
    rest = (each for each in loaded.diagnostics if (each.file, each.line, each.column) not in places)
    return in_order((*found, *rest))


def validate(
    folder: Path, revision: str | None, base: str | None
) -> tuple[LoadedRepo, tuple[Diagnostic, ...]]:
    if base is None:
        loaded = load_files(read_files(folder, revision, {}, find_commit=False))
        return loaded, loaded.diagnostics
    change = load_change(folder, revision, base, merged=False)
    hint = "This is no fault of the change."
    notes = (Diagnostic("warning", "", 1, 1, "base", note, hint) for note in change.notes)
    return change.loaded, (*notes, *change.diagnostics)
