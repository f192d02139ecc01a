"""A private copy of one branch of a remote repository. It fetches and resolves, and never checks out."""

import os
import re
import signal
import subprocess
from pathlib import Path

from reconciler.repo.git import GitError

_REF = "refs/followed"
_LONGEST_FETCH = 300
_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]*@")


class Mirror:
    def __init__(self, top: Path, url: str, branch: str) -> None:
        self.top = top
        self._url = str(Path(url).resolve()) if os.path.exists(url) else url  # noqa: PTH110  # Path's raises on long names
        self.name = f"the branch {branch} of {_CREDENTIALS.sub('', self._url)}"
        self._branch = f"refs/heads/{branch}"
        try:
            self._git("check-ref-format", self._branch, cwd=Path("/"))
        except GitError as error:
            raise GitError(
                f"can't follow the branch {branch!r}: {error.message}", "Check --branch."
            ) from error
        self._is_ready = False

    def fetch(self) -> str:
        """The commit at the branch's tip, whatever was forced onto it."""
        if not self._is_ready:
            self._prepare()
        refspec = f"+{self._branch}:{_REF}"
        options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        self._git("-c", "gc.autoDetach=false", "fetch", *options, "--", self._url, refspec)
        return self._git("rev-parse", "--verify", f"{_REF}^{{commit}}")

    def _prepare(self) -> None:
        try:
            self.top.mkdir(mode=0o700, parents=True, exist_ok=True)
            for lock in (self.top / ".git").rglob("*.lock"):  # left by a server that was killed
                lock.unlink()
        except OSError as error:
            raise GitError(f"can't use {self.top}: {error.strerror}") from error
        self._git("init", "--quiet", "--template=")
        self._is_ready = True

    def _git(self, *arguments: str, cwd: Path | None = None) -> str:
        """In a session of its own, so that it can't ask for a password, and can be ended with its helpers."""
        env = {key: value for key, value in os.environ.items() if key not in ("GIT_DIR", "GIT_WORK_TREE")}
        try:
            process = subprocess.Popen(
                ["git", *arguments],
                cwd=cwd or self.top,
                env=env | {"GIT_TERMINAL_PROMPT": "0"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            self._is_ready = False
            raise GitError(f"can't run git: {error.strerror}", "Install git, or put it on PATH.") from error
        with process:
            try:
                output, complaint = process.communicate(timeout=_LONGEST_FETCH)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                self._is_ready = False
                raise GitError(f"git gave no answer in {_LONGEST_FETCH} seconds") from None
        if process.returncode:
            raise GitError(_CREDENTIALS.sub("", " ".join(complaint.split())) or "git refuses it")
        return output.strip()
