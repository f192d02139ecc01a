"""Read-only questions to git. Nothing here checks out, or runs a hook or a filter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from reconciler.model.errors import ReconcilerError


class GitError(ReconcilerError):
    """Git is missing, or refused."""


class Blob(NamedTuple):
    mode: str
    id: str
    size: int


def work_tree_of(folder: Path) -> Path | None:
    """The top of the work tree that holds the folder, found without starting git."""
    folder = folder.resolve()
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


class Repository:
    def __init__(self, top: Path) -> None:
        try:
            import git
        except ImportError as error:  # GitPython looks for the program as it is imported
            raise GitError("git is not installed", "Install git, or put it on PATH.") from error
        self.top = top
        self._git = git.Git(top)

    def resolve(self, revision: str) -> str | None:
        """The id of a commit, or None where the revision names none."""
        if not revision or revision.startswith(("-", "^")) or not revision.isprintable():
            return None
        # Two steps, because a suffix would become part of the pattern in `:/message`.
        status, found = self._run("rev-parse", "--verify", "--quiet", "--end-of-options", revision, ok=(0, 1))
        if status:
            return None
        status, commit = self._run(
            "rev-parse", "--verify", "--quiet", f"{found.strip()}^{{commit}}", ok=(0, 1)
        )
        return None if status else commit.strip()

    def blobs(self, commit: str, folder: str) -> dict[str, Blob]:
        """Every file, link and submodule under a folder ("" is the top), by its path from there."""
        prefix = f"{folder}/" if folder else ""
        paths = ("--", prefix) if prefix else ()
        _, listing = self._run("--literal-pathspecs", "ls-tree", "-rlz", "--full-tree", commit, *paths)
        blobs = {}
        for entry in filter(None, listing.split("\0")):
            details, _, path = entry.partition("\t")
            mode, _, blob_id, size = details.split()
            blobs[path.removeprefix(prefix)] = Blob(mode, blob_id, int(size) if size.isdigit() else 0)
        return blobs

    def read(self, blob: Blob) -> bytes:
        try:
            return self._git.get_object_data(blob.id)[3]
        except ValueError as error:
            raise OSError(0, f"git has no object {blob.id}") from error

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self._run("merge-base", "--is-ancestor", older, newer, ok=(0, 1))[0] == 0

    def merge_base(self, one: str, other: str) -> str | None:
        """None for unrelated commits, and where a shallow clone lacks the history."""
        return self._run("merge-base", one, other, ok=(0, 1))[1].strip() or None

    def merge_into(self, ours: Path, old: Path, theirs: Path) -> bool:
        """Merges two edits of a file into the first. False where they conflict, or aren't text."""
        return (
            self._run("merge-file", "--quiet", *map(str, (ours, old, theirs)), ok=tuple(range(256)))[0] == 0
        )

    def trailers(self, since: str | None, head: str) -> list[tuple[str, str]]:
        commits = (head, f"^{since}") if since else ("--max-count=1", head)
        _, text = self._run("rev-list", "--format=%(trailers:only,unfold)", *commits, "--")
        lines = (line.partition(":") for line in text.split("\n"))
        return [(key.strip(), value.strip()) for key, colon, value in lines if colon]

    def close(self) -> None:
        self._git.clear_cache()

    def _run(self, *arguments: str, ok: tuple[int, ...] = (0,)) -> tuple[int, str]:
        status, output, complaint = self._git.execute(
            ["git", *arguments], with_extended_output=True, with_exceptions=False, stdout_as_string=False
        )
        if status not in ok:
            raise GitError(f"git can't read {self.top}: {complaint.strip() or f'exit status {status}'}")
        return status, output.decode(errors="surrogateescape")


@contextmanager
def repository_of(folder: Path) -> Iterator[Repository]:
    top = work_tree_of(folder)
    if top is None:
        raise GitError(f"{folder} is not in a git repository", "Leave out the revision to read the folder.")
    repository = Repository(top)
    try:
        yield repository
    finally:
        repository.close()


def is_ancestor(folder: Path, older: str, newer: str) -> bool | None:
    """A commit counts as its own ancestor. None: one of them is gone, as after a force-push."""
    if work_tree_of(folder) is None:
        return None
    with repository_of(folder) as repository:
        first, second = repository.resolve(older), repository.resolve(newer)
        return repository.is_ancestor(first, second) if first and second else None


def trailers_since(folder: Path, since: str, head: str, key: str) -> list[str]:
    """A trailer's values in since..head, merges included; in head alone where since is empty or gone."""
    if work_tree_of(folder) is None:
        return []
    with repository_of(folder) as repository:
        last = repository.resolve(head)
        found = repository.trailers(repository.resolve(since), last) if last else []
    return [value for name, value in found if name.lower() == key.lower()]
