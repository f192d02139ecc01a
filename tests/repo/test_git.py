"""What protects a command and a server from git: no prompt, no hang, no process left, no foreign repository."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from reconciler.repo import mirror
from reconciler.repo.git import GitError, Repository
from reconciler.repo.writing.committing import Committer
from reconciler.repo.writing.files import FileChange
from tests.repo.helpers import BASE, PROJECT_ROOT, commit, git, write
from tests.support.cli import eventually


@pytest.fixture
def origin(tmp_path):
    folder = write(tmp_path / "origin", BASE)
    git(folder, "init", "-b", "main")
    commit(folder)
    return folder


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def fetch_through(ssh_script, tmp_path, monkeypatch):
    """The script stands in for ssh, so no connection is made. Returns the error's message."""
    monkeypatch.setenv("GIT_SSH_COMMAND", str(script(tmp_path / "ssh", ssh_script)))
    monkeypatch.setenv("GIT_SSH_VARIANT", "simple")
    with pytest.raises(GitError) as raised:
        mirror.BranchMirror(tmp_path / "mirror", "ssh://localhost/repo", "main").fetch()
    return raised.value.message


def test_a_fetch_that_hangs_is_killed_with_its_helpers(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "FETCH_TIMEOUT", 3)
    message = fetch_through(f"sleep 600 & echo $! > {tmp_path}/pid; wait", tmp_path, monkeypatch)
    assert "no answer in 3 seconds" in message
    helper = int((tmp_path / "pid").read_text())
    eventually(
        lambda: all(
            each.pid != helper or each.info["status"] == psutil.STATUS_ZOMBIE
            for each in psutil.process_iter(["status"])
        )
    )


def test_a_fetch_cannot_prompt_and_its_error_shows_no_password(tmp_path, monkeypatch):
    session = "$(cut -d' ' -f6 /proc/$$/stat)"
    ssh = f'echo "prompt=$GIT_TERMINAL_PROMPT session={session} https://me:hunter2@forge/repo" >&2; exit 1'
    message = fetch_through(ssh, tmp_path, monkeypatch)
    assert "prompt=0 session=" in message and f"session={os.getsid(0)} " not in message
    assert "https://forge/repo" in message and "\n" not in message


def test_an_address_is_never_an_option(tmp_path):
    with pytest.raises(GitError):
        mirror.BranchMirror(tmp_path / "mirror", f"--upload-pack=touch {tmp_path}/made", "main").fetch()
    assert not (tmp_path / "made").exists()


def test_a_mirror_ignores_an_inherited_repository_and_outlives_its_folder(tmp_path, origin, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(origin / ".git"))
    monkeypatch.setenv("GIT_WORK_TREE", str(origin))
    followed = mirror.BranchMirror(tmp_path / "mirror", str(origin), "main")
    assert followed.fetch() == git(origin, "rev-parse", "HEAD")
    assert "followed" not in git(origin, "for-each-ref")
    shutil.rmtree(followed.top)
    with pytest.raises(GitError):
        followed.fetch()
    assert commit(origin) == followed.fetch()


def test_git_never_runs_in_the_current_folder_instead(tmp_path, origin, monkeypatch):
    monkeypatch.chdir(origin)
    with pytest.raises(GitError, match="gone"):
        Repository(tmp_path / "gone").resolve("HEAD")


def test_hooks_run_in_the_users_locale(origin, monkeypatch):
    git(origin, "config", "user.name", "Test")
    git(origin, "config", "user.email", "test@example.org")
    git(origin, "config", "core.hooksPath", "hooks")
    script(origin / "hooks" / "pre-commit", 'echo "locale=$LC_ALL"; exit 1')
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    with pytest.raises(GitError, match=r"locale=C\.UTF-8"):
        Committer(origin, {"a.yaml": FileChange(None, b"")}).write_and_commit("Add")


def test_without_git_a_folder_loads_and_a_commit_says_why_not_until_git_is_back(origin):
    code = (
        "import os, pathlib, sys; from reconciler.repo.load import load; folder = pathlib.Path(sys.argv[1]);"
        "path, os.environ['PATH'] = os.environ['PATH'], sys.argv[1];"
        "print(load(folder).require().cluster.name, load(folder, 'HEAD').diagnostics[0].message);"
        "os.environ['PATH'] = path; print(load(folder, 'HEAD').require().cluster.name);"
        "os.environ['PATH'] = sys.argv[1]; print(load(folder, 'HEAD').diagnostics[0].message)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, origin], cwd=PROJECT_ROOT, text=True)
    assert output == "lab git is not installed\nlab\ngit is not installed\n"
