"""What an upload leaves out.

Git itself is asked what it ignores, once for each repo, so all its rules hold: nested files, `info/exclude`, the
user's own excludes, and that a tracked file is never ignored. Where there is no repo or no git, `.gitignore` files are
read like `.reconcilerignore`. Git is run directly, since importing GitPython would take longer than the whole upload.
"""

import os
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reconciler.model.errors import ReconcilerError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_OURS, _GITS = ".reconcilerignore", ".gitignore"
_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
_NAMES_A_REPO = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")  # as in a git hook


class _RuleFile(NamedTuple):
    base: str  # the folder that its patterns are relative to, ending in a slash
    patterns: "GitIgnoreSpec"


class IgnoreRules(NamedTuple):
    """Those in force in one folder. Paths are absolute, and a folder's ends in a slash."""

    ours: tuple[_RuleFile, ...] = ()  # innermost first
    gits: tuple[_RuleFile, ...] = ()
    listed_by_git: frozenset[str] | None = None  # None where git wasn't asked

    def ignores(self, path: str, name: str) -> bool:
        return (
            name in (".git", ".env")
            or name.startswith(".env.")
            or path in (self.listed_by_git or ())
            or _matches(self.ours, path)
            or _matches(self.gits, path)
        )

    def inside(self, folder: str, names: Collection[str]) -> "IgnoreRules":
        """The rules in a folder that has these entries."""
        ours, gits, listed = self
        if ".git" in names:  # a submodule, or another repo
            listed = _ask_git(folder)
            gits = _repo_wide_files(folder) if listed is None else ()
        if _OURS in names:
            ours = (*_read(folder, folder + _OURS), *ours)
        if _GITS in names and listed is None:
            gits = (*_read(folder, folder + _GITS), *gits)
        return IgnoreRules(ours, gits, listed)


def rules_from_above(folder: Path) -> IgnoreRules:
    """Those that a subfolder of a repo inherits. Rules that ignore all of it are dropped: it was asked for."""
    top = next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), folder)
    if top == folder:
        return IgnoreRules()
    own = with_slash(folder)
    above = [with_slash(each) for each in folder.parents if each.is_relative_to(top)]
    ours = tuple(file for each in above for file in _read(each, each + _OURS))
    gits: tuple[_RuleFile, ...] = ()
    if (listed := _ask_git(own)) is None:
        gits = (*(file for each in above for file in _read(each, each + _GITS)), *_repo_wide_files(above[-1]))
    return IgnoreRules(
        tuple(file for file in ours if not _matches((file,), own)),
        tuple(file for file in gits if not _matches((file,), own)),
        listed,
    )


def with_slash(folder: Path) -> str:
    return f"{str(folder).rstrip('/')}/"


def _matches(files: tuple[_RuleFile, ...], path: str) -> bool:
    for file in files:
        if (verdict := file.patterns.check_file(path[len(file.base) :]).include) is not None:
            return verdict
    return False


def _ask_git(folder: str) -> frozenset[str] | None:
    """What git ignores in the folder. None with no git, with no repo, or if it ignores the folder itself."""
    try:
        listing = _git(folder, *_LIST_IGNORED)
    except FileNotFoundError:
        return None
    paths = os.fsdecode(listing.stdout).split("\0")[:-1]
    if not listing.returncode and "./" not in paths:
        return frozenset(folder + path for path in paths)
    cause = listing.stderr.decode(errors="replace").strip()
    if (
        not listing.returncode
        or "not a git repository" in cause
        or not _git(folder, "check-ignore", ".").returncode
    ):
        return None
    raise ReconcilerError(
        f"git can't say what it ignores in {folder}: {' '.join(cause.split())}",
        "Nothing was sent. Make `git status` work there.",
    )


def _git(folder: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    env = {name: value for name, value in os.environ.items() if name not in _NAMES_A_REPO} | {"LC_ALL": "C"}
    return subprocess.run(
        ["git", "-C", folder, *arguments], env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )


def _repo_wide_files(top: str) -> tuple[_RuleFile, ...]:
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return (*_read(top, f"{top}.git/info/exclude"), *_read(top, f"{config}/git/ignore"))


def _read(base: str, path: str) -> tuple[_RuleFile, ...]:
    """Nothing where there is no such file."""
    try:
        if not Path(path).is_file():
            return ()
        from reconciler.repo.reading.encoding import decode
        from reconciler.repo.reading.ignore_rules import ignore_rules

        return (_RuleFile(base, ignore_rules(decode(Path(path).read_bytes())[0])),)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ReconcilerError(
            f"can't use {path}: {cause}", "Nothing was sent. Fix it or remove it."
        ) from None
