"""Which files of a folder are sent."""

import os
import socket
import subprocess

import pytest

from reconciler.model.errors import ReconcilerError
from reconciler.repo.uploading.scan import ScannedFolder
from reconciler.wire.uploads import UploadLimits
from tests.support.uploads import write_files


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    write_files(tmp_path / "home", {".config/git/ignore": "*.swp\n"})
    (tmp_path / "code").mkdir()
    return tmp_path / "code"


def git(folder, *arguments):
    settings = ("user.name=Test", "user.email=test@example.org", "protocol.file.allow=always")
    flags = [word for each in settings for word in ("-c", each)]
    subprocess.run(["git", *flags, *arguments], cwd=folder, check=True, capture_output=True)


def scan(folder, **limits):
    return ScannedFolder(folder, UploadLimits(**limits)).manifest


def sent(folder):
    return {path for path in scan(folder).files if not path.endswith("ignore")}


def refusal(folder, **limits):
    with pytest.raises(ReconcilerError) as caught:
        scan(folder, **limits)
    return f"{caught.value.message} {caught.value.hint}"


IGNORING = {
    ".gitignore": "*.log\nout/\n",
    ".reconcilerignore": "/data\n*.ckpt\n",
    "src/.gitignore": "generated.py\n!keep.log\n",
    "src/.reconcilerignore": "!small.ckpt\n",
    "new/deep/.gitignore": "*.tmp\n",
}
KEPT = {
    "train.py",
    "src/model.py",
    "src/keep.log",
    "src/small.ckpt",
    "src/data/load.py",
    "new/deep/a.py",
    ".envrc",
}
LEFT_OUT = {
    *("run.log", "out/a", "src/run.log", "src/generated.py", "data/x", "src/big.ckpt"),
    *("new/deep/a.tmp", "new/b.log", ".env", "src/.env.production"),
}


@pytest.mark.parametrize("setting", ["a repo", "no repo", "no git"])
def test_what_is_ignored_stays_at_home(folder, setting, monkeypatch):
    write_files(folder, IGNORING | dict.fromkeys(KEPT | LEFT_OUT, "x"))
    if setting != "no repo":
        git(folder, "init")
        write_files(folder, {".git/info/exclude": "notes.txt\n", "notes.txt": "", "src/a.swp": ""})
    if setting == "no git":
        monkeypatch.setenv("PATH", "")
    assert sent(folder) == KEPT
    if setting != "no repo":  # a repo's rules hold in its subfolders
        assert sent(folder / "src") == {path[4:] for path in KEPT if path.startswith("src/")}


def test_a_tracked_file_goes_as_it_is_now_whatever_git_ignores(folder):
    write_files(folder, IGNORING | dict.fromkeys(("out/a", "out/b", "gone", ".env", "data/x"), "old"))
    git(folder, "init")
    git(folder, "add", "--force", "out/a", "gone", ".env", "data/x")
    write_files(folder, {"out/a": "edited"})
    (folder / "gone").unlink()
    assert sent(folder) == {"out/a"}
    assert scan(folder).files["out/a"].size == len("edited")


@pytest.mark.parametrize("below", ["out", "out/deep", "data"])
def test_a_folder_that_its_repo_ignores_can_itself_be_sent(folder, below):
    write_files(folder, IGNORING | {f"{below}/a.py": "", f"{below}/.gitignore": "b.py", f"{below}/b.py": ""})
    git(folder, "init")
    assert sent(folder / below) == {"a.py"}


def test_a_subfolder_with_only_ignored_files_sends_none(folder):
    write_files(folder, {".gitignore": "*.key\n", "sub/a.key": "", "sub/deep/b.key": ""})
    git(folder, "init")
    assert sent(folder / "sub") == set()


def test_submodules_and_other_repos_go_by_their_own_rules(folder):
    library = folder.parent / "library"
    write_files(library, {"lib.py": "", ".gitignore": "*.o\n"})
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(library, *arguments)
    git(folder, "init")
    git(folder, "submodule", "add", library, "module")
    git(folder, "clone", library, "clone")
    write_files(folder, dict.fromkeys(("module/a.o", "module/new.py", "clone/a.o", "a.o"), ""))
    assert sent(folder) == {".gitmodules", "a.o", "module/lib.py", "module/new.py", "clone/lib.py"}


def test_nothing_is_sent_from_a_repo_that_git_cant_read(folder):
    git(folder, "init")
    write_files(folder, {".git/index": "damaged"})
    assert "git can't say what it ignores" in refusal(folder)


def test_sockets_pipes_and_a_state_folder_are_left_out(folder, monkeypatch):
    write_files(folder, {"a": "", "state/reconciler.lock": "", "state/access.db": ""})
    os.mkfifo(folder / "pipe")
    monkeypatch.chdir(folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    manifest = scan(folder)
    assert (list(manifest.files), manifest.links, manifest.folders) == (["a"], {}, ())


def test_a_name_that_isnt_text_is_named_and_can_be_ignored(folder):
    (folder / os.fsdecode(b"caf\xe9.txt")).touch()
    assert "isn't UTF-8" in refusal(folder)
    write_files(folder, {".reconcilerignore": "caf*"})
    assert sent(folder) == set()


def test_an_unreadable_file_is_named(folder, monkeypatch):
    def refuse(*arguments):  # no file is unreadable to root
        raise PermissionError(13, "Permission denied")

    write_files(folder, {"private": "x"})
    monkeypatch.setattr(os, "pread", refuse)
    assert "can't read 'private': Permission denied" in refusal(folder)


def test_the_home_folder_and_what_holds_it_are_refused(folder):
    for path in (folder.parent / "home", folder.parent):
        assert "your whole home folder" in refusal(path)
    assert "is not a folder" in refusal(folder / "absent")


def test_a_data_set_is_refused_unread_and_its_largest_files_are_named(folder):
    write_files(folder, {"train.py": "x", "data/a.bin": "", "data/b.bin": ""})
    os.truncate(folder / "data/a.bin", 100 << 30)
    os.truncate(folder / "data/b.bin", 300 << 30)
    said = refusal(folder)
    assert "holds 400 GiB, and the limit is 256 MiB" in said
    assert "'data/b.bin' (300 GiB), 'data/a.bin' (100 GiB)" in said and ".reconcilerignore" in said


def test_too_many_files_are_refused_and_their_folder_is_named(folder):
    write_files(folder, {f"images/{number}": "" for number in range(30)})
    assert "limit of 10 files. Of those counted, most are in 'images/'" in refusal(folder, entries=10)
