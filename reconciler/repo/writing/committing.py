"""Commits the files that a command changed, and leaves all else that is staged or modified as it is."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from reconciler.model.names import first_few
from reconciler.repo.git import GitError, work_tree_of
from reconciler.repo.writing.files import Changes, undo_changes, write_changes

_OR_WITHOUT = "or leave out --commit."
_UNFINISHED = {"MERGE_HEAD": "merge", "CHERRY_PICK_HEAD": "cherry-pick", "REVERT_HEAD": "revert"}
_FROM_INPUT = ("--pathspec-from-file=-", "--pathspec-file-nul")


class Committer:
    """Making one refuses, before anything is written, what git would refuse or would sweep in."""

    def __init__(self, folder: Path, changes: Changes) -> None:
        top = work_tree_of(folder)
        if top is None:
            raise GitError(f"{folder} is not in a git repository", f"Run `git init`, {_OR_WITHOUT}")
        self._top, self._folder, self._changes = top, folder, changes
        self._paths = {name: (folder.resolve() / name).relative_to(top).as_posix() for name in changes}
        self._check_repository()
        self._check_files()

    def write_and_commit(self, message: str) -> str:
        """The new commit. Where git or one of its hooks refuses, the files are put back."""
        new = [self._paths[name] for name, change in self._changes.items() if change.before is None]
        write_changes(self._folder, self._changes)
        try:
            if new:
                self._on_paths(new, "add", "--intent-to-add")
            self._on_paths(self._paths.values(), "commit", "--quiet", "--only", f"--message={message}")
        except GitError as error:
            undo_changes(self._folder, self._changes)
            if new:
                self._on_paths(new, "rm", "--quiet", "--cached", "--force", "--ignore-unmatch", check=False)
            raise GitError(error.message, f"Nothing was changed. Mend that, {_OR_WITHOUT}") from error
        return self._git("rev-parse", "HEAD").strip()

    def _check_repository(self) -> None:
        git_folder = Path(self._git("rev-parse", "--absolute-git-dir").removesuffix("\n"))
        for marker, operation in _UNFINISHED.items():
            if (git_folder / marker).exists():
                raise GitError(f"a git {operation} is under way", f"Finish it, {_OR_WITHOUT}")
        if not all(self._git("var", f"GIT_{role}_IDENT", check=False) for role in ("AUTHOR", "COMMITTER")):
            raise GitError(
                "git doesn't know who is committing", f"Set user.name and user.email in git, {_OR_WITHOUT}"
            )

    def _check_files(self) -> None:
        listing = self._git("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
        if edited := sorted({entry[3:] for entry in listing.split("\0")} & set(self._paths.values())):
            raise GitError(
                f"there are uncommitted edits in {first_few(edited)}",
                f"Commit or discard them first, {_OR_WITHOUT}",
            )
        asked = [f"./{path}" for path in self._paths.values()]
        if ignored := self._git("check-ignore", "--stdin", "-z", paths=asked, check=False):
            names = [each.removeprefix("./") for each in ignored.split("\0") if each]
            raise GitError(f"git ignores {first_few(names)}", f"Take it out of .gitignore, {_OR_WITHOUT}")

    def _on_paths(self, paths: Iterable[str], command: str, *options: str, check: bool = True) -> None:
        # Not --literal-pathspecs, which the user's hooks would inherit.
        literal = [f":(literal){path}" for path in paths]
        self._git(command, *options, *_FROM_INPUT, paths=literal, check=check)

    def _git(self, *arguments: str, paths: Iterable[str] = (), check: bool = True) -> str:
        try:
            done = subprocess.run(
                ["git", *arguments],
                cwd=self._top,
                input="".join(f"{path}\0" for path in paths).encode(errors="surrogateescape"),
                capture_output=True,
            )
        except FileNotFoundError as error:
            raise GitError("git is not installed", f"Install it, {_OR_WITHOUT}") from error
        if check and done.returncode:
            said = (done.stderr + done.stdout).decode(errors="replace").strip()
            raise GitError(f"git {arguments[0]} failed: {said or f'exit status {done.returncode}'}")
        return done.stdout.decode(errors="surrogateescape")
