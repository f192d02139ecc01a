"""Commits the files that a command changed, and leaves all else that is staged or modified as it is."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from reconciler.model.names import first_few
from reconciler.repo.git import GitError, Repository, work_tree_of
from reconciler.repo.writing.files import Changes, undo_changes, write_changes

_OR_WITHOUT = "or leave out --commit."
_IDENTITIES = ("GIT_AUTHOR_IDENT", "GIT_COMMITTER_IDENT")
_UNFINISHED = {"MERGE_HEAD": "merge", "CHERRY_PICK_HEAD": "cherry-pick", "REVERT_HEAD": "revert"}


class Committer:
    """Checks, before anything is written, that git will take the commit and add no other edit to it."""

    def __init__(self, folder: Path, changes: Changes) -> None:
        top = work_tree_of(folder)
        if top is None:
            raise GitError(f"{folder} is not in a git repository", f"Run `git init`, {_OR_WITHOUT}")
        # GitPython would run the user's hooks in the C locale.
        self._git = Repository(top, {name: os.environ.get(name, "") for name in ("LANGUAGE", "LC_ALL")})
        self._folder, self._changes = folder, changes
        self._paths = {name: (folder.resolve() / name).relative_to(top).as_posix() for name in changes}
        self._check_repository()
        self._check_files()

    def write_and_commit(self, message: str) -> str:
        """The new commit. Where git or one of its hooks refuses, the files are put back."""
        new = [self._paths[name] for name, change in self._changes.items() if change.before is None]
        write_changes(self._folder, self._changes)
        try:
            if new:
                self._run_on(new, "add", "--intent-to-add")
            self._run_on(self._paths.values(), "commit", "--quiet", "--only", f"--message={message}")
        except GitError as error:
            undo_changes(self._folder, self._changes)
            if new:
                with suppress(GitError):
                    self._run_on(new, "rm", "--quiet", "--cached", "--force", "--ignore-unmatch")
            raise GitError(error.message, f"Nothing was changed. Fix that, {_OR_WITHOUT}") from error
        return self._git.run("rev-parse", "HEAD").text

    def _check_repository(self) -> None:
        git_folder = Path(self._git.run("rev-parse", "--absolute-git-dir").text)
        for marker, operation in _UNFINISHED.items():
            if (git_folder / marker).exists():
                raise GitError(f"a git {operation} is under way", f"Finish it, {_OR_WITHOUT}")
        if any(self._git.run("var", name, ok=(0, 128)).status for name in _IDENTITIES):
            hint = f"Set user.name and user.email in git, {_OR_WITHOUT}"
            raise GitError("git doesn't know who is committing", hint)

    def _check_files(self) -> None:
        listing = self._git.run("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all").text
        if edited := sorted({entry[3:] for entry in listing.split("\0")} & set(self._paths.values())):
            hint = f"Commit or discard them first, {_OR_WITHOUT}"
            raise GitError(f"there are uncommitted edits in {first_few(edited)}", hint)
        asked = _nul_separated(f"./{path}" for path in self._paths.values())
        if ignored := self._git.run("check-ignore", "--stdin", "-z", stdin=asked, ok=(0, 1, 128)).text:
            names = [each.removeprefix("./") for each in ignored.split("\0") if each]
            raise GitError(f"git ignores {first_few(names)}", f"Take it out of .gitignore, {_OR_WITHOUT}")

    def _run_on(self, paths: Iterable[str], *arguments: str) -> None:
        # Not --literal-pathspecs, which the user's hooks would inherit.
        literal = _nul_separated(f":(literal){path}" for path in paths)
        self._git.run(*arguments, "--pathspec-from-file=-", "--pathspec-file-nul", stdin=literal)


def _nul_separated(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))
