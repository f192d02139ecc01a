"""A change to some files, with the repo as it will be once they are written."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from reconciler.model.errors import ReconcilerError
from reconciler.repo.documents.entries import Entry, read_entries
from reconciler.repo.documents.job_draft import JobDraft
from reconciler.repo.load import Loaded, load
from reconciler.repo.writing.files import Changes, FileChange, overlay_of


class Edit(NamedTuple):
    changes: Changes
    after: Loaded


def try_out(folder: Path, changes: Changes) -> Edit:
    return Edit(changes, load(folder, overlay=overlay_of(changes)))


def id_of(entry: Entry[JobDraft]) -> str:
    """For a matrix, the id of its document."""
    return f"{entry.spec.project}/{entry.name}"


def check_rest_is_kept(name: str, change: FileChange, jobs: Collection[str]) -> None:
    """The loader's word that the file's other documents mean what they did. A last line with no end may not."""

    def others(content: bytes | None) -> list[object]:
        entries = read_entries(name, content or b"").entries
        return [(e.kind, e.name, e.spec) for e in entries if e.kind != "Job" or id_of(e) not in jobs]

    if others(change.before) != others(change.after):
        raise ReconcilerError(
            f"this edit would change another document in {name}",
            "End the file with a line break, or make the edit by hand.",
        )
