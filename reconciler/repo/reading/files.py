"""Reads the files of a cluster repo from a folder or a commit, and works out which revision they are."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from reconciler.model.desired import Revision
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import ReconcilerError
from reconciler.repo.git import GitError, Repository, repository_of
from reconciler.repo.reading.file_finder import FileFinder
from reconciler.repo.reading.source_file import printable
from reconciler.repo.reading.trees import CommitTree, FileTree, FolderTree, OverlaidTree


class RepoFiles(NamedTuple):
    """A repo's YAML files by name, what was wrong with finding them, and their revision."""

    contents: dict[str, bytes]
    problems: list[Diagnostic]
    revision: Revision


def read_file(path: Path) -> bytes:
    """One that was named on the command line."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise ReconcilerError(f"can't read {path}: {error.strerror}", "Check the path.") from error


def read_files(
    folder: Path, revision: str | None, overlay: Mapping[str, bytes | None], *, find_commit: bool = True
) -> RepoFiles:
    """Without `find_commit`, git isn't asked about a folder, and its revision names no commit."""
    where = Revision(printable(str(folder.absolute())))
    try:
        folder = folder.resolve()
        where = Revision(printable(str(folder)))
        if revision is not None:
            return _read_commit(folder, revision, overlay, where)
        walk = _walk_folder(folder, overlay)
        contents = walk.read()
        return RepoFiles(
            contents, walk.problems, _with_commit(folder, contents, where) if find_commit else where
        )
    except ReconcilerError as error:
        code = "revision" if isinstance(error, GitError) else "unreadable"
        message, hint = error.message, error.hint
    except (OSError, RuntimeError) as error:  # the second is a loop of links
        code, message, hint = "unreadable", f"can't read {folder}: {error}", "Check the path."
    return RepoFiles({}, [Diagnostic("error", "", 1, 1, code, printable(message), hint)], where)


def _walk_folder(folder: Path, overlay: Mapping[str, bytes | None]) -> FileFinder:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise ReconcilerError(f"{folder} {problem}", "Give the folder that holds the cluster repo.")
    return FileFinder(_overlaid(FolderTree(folder), overlay))


def _with_commit(folder: Path, contents: Mapping[str, bytes], where: Revision) -> Revision:
    try:
        repository = repository_of(folder)
        if head := repository.resolve("HEAD"):
            tree = CommitTree(repository, repository.blobs(head, _subfolder(repository, folder)))
            committed = FileFinder(tree).paths
            same = committed.keys() == contents.keys() and all(
                tree.has_content(path, contents[name]) for name, path in committed.items()
            )
            where = Revision(where.folder, head, modified=not same)
    except GitError:
        pass  # a folder needs no git; it is then a revision with no commit
    return where


def _read_commit(
    folder: Path, revision: str, overlay: Mapping[str, bytes | None], where: Revision
) -> RepoFiles:
    repository = repository_of(folder)
    commit = repository.resolve(revision)
    if commit is None:
        raise GitError(
            f"{revision!r} is not a commit in {repository.top}",
            "Check the name. In a shallow clone, as CI makes, fetch it first.",
        )
    subfolder = _subfolder(repository, folder)
    blobs = repository.blobs(commit, subfolder)
    if not blobs:
        raise GitError(
            f"commit {commit[:12]} has no files in {subfolder or 'it'}", "Commit the cluster repo first."
        )
    walk = FileFinder(_overlaid(CommitTree(repository, blobs), overlay))
    return RepoFiles(walk.read(), walk.problems, Revision(where.folder, commit, modified=bool(overlay)))


def _subfolder(repository: Repository, folder: Path) -> str:
    return "/".join(folder.relative_to(repository.top).parts)


def _overlaid(tree: FileTree, overlay: Mapping[str, bytes | None]) -> FileTree:
    return OverlaidTree(tree, overlay) if overlay else tree
