"""Read-only questions to git. Nothing here checks out, or runs a hook or a filter."""

import os
import subprocess
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from reconciler.model.errors import ReconcilerError


class GitError(ReconcilerError):
    """Git is missing, or refused."""


class Blob(Struct, frozen=True, gc=False):
    mode: str
    id: str


def work_tree_of(folder: Path) -> Path | None:
    """The top of the work tree that holds the folder, found without starting git."""
    folder = folder.resolve()
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


class Repository:
    def __init__(self, top: Path) -> None:
        self.top = top

    def resolve(self, revision: str) -> str | None:
        """The id of a commit, or None where the revision names none."""
        if not revision or revision.startswith(("-", "^")) or not revision.isprintable():
            return None
        # A suffix would become part of the pattern in `:/message`, so that takes two steps.
        found = self._object(revision) if ":" in revision else revision
        return found and self._object(f"{found}^{{commit}}")

    def _object(self, name: str) -> str | None:
        status, found = self._run("rev-parse", "--verify", "--quiet", "--end-of-options", name, ok=(0, 1))
        return None if status else found.strip()

    def blobs(self, commit: str, folder: str) -> dict[str, Blob]:
        """Every file, link and submodule under a folder ("" is the top), by its path from there."""
        prefix = f"{folder}/" if folder else ""
        paths = ("--", prefix) if prefix else ()
        _, listing = self._run("--literal-pathspecs", "ls-tree", "-rz", "--full-tree", commit, *paths)
        blobs = {}
        for entry in filter(None, listing.split("\0")):
            details, _, path = entry.partition("\t")
            mode, _, blob_id = details.split()
            blobs[path.removeprefix(prefix)] = Blob(mode, blob_id)
        return blobs

    def sizes(self, blob_ids: Collection[str]) -> dict[str, int]:
        """Of those that git has."""
        lines = map(str.split, self._ask_about(blob_ids, "--batch-check").decode().splitlines())
        return {line[0]: int(line[2]) for line in lines if line[1] == "blob"}

    def contents(self, blob_ids: Collection[str]) -> dict[str, bytes]:
        """Of those that git has."""
        output, start, contents = self._ask_about(blob_ids, "--batch"), 0, {}
        while start < len(output):
            body = output.index(b"\n", start) + 1
            blob_id, *details = output[start:body].decode().split()
            start = body
            if details[1:]:  # else it is missing
                start += int(details[1]) + 1
                contents[blob_id] = output[body : start - 1]
        return contents

    def _ask_about(self, blob_ids: Collection[str], option: str) -> bytes:
        asked = "".join(f"{each}\n" for each in blob_ids).encode()
        return self._start(("cat-file", option, "--buffer"), (0,), asked).stdout if asked else b""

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

    def _run(self, *arguments: str, ok: tuple[int, ...] = (0,)) -> tuple[int, str]:
        done = self._start(arguments, ok, b"")
        return done.returncode, done.stdout.decode(errors="surrogateescape")

    def _start(
        self, arguments: tuple[str, ...], ok: tuple[int, ...], given: bytes
    ) -> subprocess.CompletedProcess[bytes]:
        env = os.environ | {"LANGUAGE": "C", "LC_ALL": "C"}
        try:
            done = subprocess.run(
                ["git", *arguments], cwd=self.top, env=env, input=given, capture_output=True
            )
        except OSError as error:
            if error.filename == "git":
                raise GitError("git is not installed", "Install git, or put it on PATH.") from error
            raise GitError(f"git can't read {self.top}: {error.strerror}") from error
        if done.returncode not in ok:
            complaint = done.stderr.decode(errors="replace").strip() or f"exit status {done.returncode}"
            raise GitError(f"git can't read {self.top}: {complaint}")
        return done


def repository_of(folder: Path) -> Repository:
    top = work_tree_of(folder)
    if top is None:
        raise GitError(f"{folder} is not in a git repository", "Leave out the revision to read the folder.")
    return Repository(top)


def is_ancestor(folder: Path, older: str, newer: str) -> bool | None:
    """A commit counts as its own ancestor. None: one of them is gone, as after a force-push."""
    if (top := work_tree_of(folder)) is None:
        return None
    repository = Repository(top)
    first, second = repository.resolve(older), repository.resolve(newer)
    return repository.is_ancestor(first, second) if first and second else None


def trailers_since(folder: Path, since: str, head: str, key: str) -> list[str]:
    """A trailer's values in since..head, merges included; in head alone where since is empty or gone."""
    if (top := work_tree_of(folder)) is None:
        return []
    repository = Repository(top)
    last = repository.resolve(head)
    found = repository.trailers(repository.resolve(since), last) if last else []
    return [value for name, value in found if name.lower() == key.lower()]
