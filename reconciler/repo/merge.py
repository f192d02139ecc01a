"""Merges a pull request's base into its files, in memory, so that its plan doesn't seem to undo later commits."""

import tempfile
from pathlib import Path

from reconciler.model.errors import ReconcilerError
from reconciler.repo.git import Repository, repository_of
from reconciler.repo.reading.files import read_files


def changes_from_base(folder: Path, revision: str | None, base: str) -> dict[str, bytes | None]:
    """An overlay with what the base has gained since the branch left it. Nothing is written to the repo."""
    repository = repository_of(folder)
    head, tip = repository.resolve(revision or "HEAD"), repository.resolve(base)
    fork = head and tip and repository.merge_base(head, tip)
    if not fork or fork == tip or (revision and fork == head):  # the last: an older commit, named on purpose
        return {}
    old, theirs, ours = (read_files(folder, each, {}).contents for each in (fork, tip, revision))
    overlay: dict[str, bytes | None] = {}
    for name in sorted(old.keys() | theirs.keys()):
        mine, forked, other = versions = ours.get(name), old.get(name), theirs.get(name)
        if other not in (mine, forked):
            overlay[name] = other if mine == forked else _merged(repository, name, base, versions)
    return overlay


def _merged(repository: Repository, name: str, base: str, versions: tuple[bytes | None, ...]) -> bytes:
    merged = None
    if versions[0] is not None and versions[2] is not None:
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(scratch, side) for side in ("ours", "old", "theirs")]
            for path, content in zip(paths, versions, strict=True):
                path.write_bytes(content or b"")
            # The status is the number of conflicts, or 255 where a file isn't text.
            result = repository.run("merge-file", "--stdout", *map(str, paths), ok=range(256))
            merged = None if result.status else result.output
    if merged is None:
        raise ReconcilerError(
            f"this branch is behind {base}, and both have changed {name} in ways that conflict",
            f"Merge {base} into the branch, or rebase it, and try again.",
        )
    return merged
