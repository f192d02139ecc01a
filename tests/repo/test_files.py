"""Which files are the repo, in a folder and in a commit alike."""

import os

import pytest

from reconciler.repo.cluster_name import find_cluster_name
from reconciler.repo.git import is_ancestor, trailers_since
from reconciler.repo.load import load
from tests.repo.helpers import BASE, commit, doc, git, job, only, write


@pytest.fixture
def folder(tmp_path):
    """A cluster repo in a subfolder of a work tree."""
    git(tmp_path, "init", "-b", "main")
    write(tmp_path, {"outside": job(name="outside"), "infra/gpu [1]-old/x": "broken: ["})
    return write(tmp_path / "infra" / "gpu [1]", BASE)


@pytest.fixture(params=["folder", "commit"])
def read(request, folder):
    return lambda: load(folder, commit(folder) if request.param == "commit" else None)


def names(loaded):
    return [each.name for each in loaded.require().jobs.values()]


def test_hidden_and_ignored_files_are_skipped(folder, read):
    kept = {"a/b/é c.yml": job(name="a"), "UP.YAML": job(name="b"), "keep.gen.yaml": job(name="c")}
    skipped = (".github/ci.yaml", "a/.x.yaml", "notes.txt", "charts/t.yaml", "a/x.gen.yaml")
    rules = "\ufeff# generated\r\ncharts/\r\n*.gen.yaml\r\n!keep.gen.yaml\r\n"
    write(folder, kept | dict.fromkeys(skipped, "[") | {".reconcilerignore": rules})
    assert names(read()) == ["a", "b", "c"]


def test_links_inside_the_repo_are_followed_and_each_file_read_once(folder, read):
    write(folder, {".store/a.yaml": job(name="a"), ".more/b.yaml": job(name="b")})
    for name, target in (
        ("a.yaml", ".store/a.yaml"),
        ("more", ".more"),
        ("again.yaml", "pool.yaml"),
        ("up", "."),
    ):
        (folder / name).symlink_to(target)
    loaded = read()
    assert (names(loaded), loaded.diagnostics) == (["a", "b"], ())
    assert loaded.inventory.pools["main"].document.file.name == "pool.yaml"


@pytest.mark.parametrize("target", ["../../outside.yaml", "{top}/outside.yaml", "gone.yaml", "link.yaml"])
def test_a_link_out_of_the_repo_is_not_followed(tmp_path, folder, read, target):
    (folder / "link.yaml").symlink_to(target.format(top=tmp_path))
    loaded = read()
    assert (only(loaded).code, only(loaded).file, loaded.desired) == ("symbolic-link", "link.yaml", None)


def test_a_linked_folder_outside_is_a_warning(folder, read):
    (folder / "data").symlink_to("../..")
    loaded = read()
    assert (only(loaded).severity, names(loaded)) == ("warning", [])


def test_a_submodule_is_not_taken_for_an_empty_folder(folder):
    head = commit(folder)
    git(folder.parents[1], "update-index", "--add", "--cacheinfo", f"160000,{head},infra/gpu [1]/jobs")
    git(folder, "commit", "-m", "Add a submodule")
    assert "submodule" in only(load(folder, "HEAD")).message


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read anything")
@pytest.mark.parametrize("name", ["jobs", "jobs/a.yaml"])
def test_what_cannot_be_read_is_an_error(folder, name):
    write(folder, {"jobs/a.yaml": job()})
    (folder / name).chmod(0)
    loaded = load(folder)
    (folder / name).chmod(0o700)
    assert (only(loaded).code, loaded.desired) == ("unreadable", None)


def test_a_pipe_is_not_opened(folder):
    os.mkfifo(folder / "pipe.yaml")
    assert only(load(folder)).code == "unreadable"


@pytest.mark.parametrize("name", ["missing", "pool.yaml"])
def test_no_folder_is_an_error(folder, name):
    loaded = load(folder / name)
    assert (only(loaded).code, loaded.desired) == ("unreadable", None)


def test_revisions(folder):
    assert (load(folder).revision.commit, load(folder).diagnostics) == ("", ())
    first = commit(folder, "First")
    git(folder, "tag", "-a", "v1", "-m", "v1")
    write(folder, {"notes.txt": "", "pool": BASE["pool"].replace("\n", "\r\n")})
    assert (load(folder).revision.commit, load(folder).revision.modified) == (first, False)
    write(folder, {"job": job()})
    assert load(folder).revision.modified
    commit(folder)
    for name in ("v1", "HEAD~1", first[:8], ":/First"):
        assert (names(load(folder, name)), load(folder, name).revision.commit) == ([], first)
    assert names(load(folder, "main")) == ["j"]


@pytest.mark.parametrize(
    "revision",
    [
        "nope",
        "",
        "0" * 40,
        "--output=made",
        "-h",
        "HEAD:outside.yaml",
        "HEAD~1..HEAD",
        "^HEAD",
        "a\0",
        "HEAD@{9}",
    ],
)
def test_a_bad_revision_is_an_error(folder, revision):
    commit(folder)
    commit(folder)
    loaded = load(folder, revision)
    assert (only(loaded).code, loaded.desired) == ("revision", None)
    assert git(folder, "status", "--porcelain") == ""


def test_a_commit_from_before_the_folder_is_an_error(folder):
    commit(folder)
    assert only(load(write(folder.parent / "new", BASE), "HEAD")).code == "revision"


def test_a_commit_with_a_lost_object_is_an_error(tmp_path, folder):
    commit(write(folder, {"lost": job(name="never-read")}))  # a process keeps the objects that it last read
    blob = git(folder, "rev-parse", "HEAD:./lost.yaml")
    (tmp_path / ".git" / "objects" / blob[:2] / blob[2:]).unlink()
    assert load(folder, "HEAD").desired is None
    assert load(folder).diagnostics == ()


def test_overlay(folder):
    write(folder, {"old": job(name="old"), "edit": job(name="before")})
    overlay = {
        "old.yaml": None,
        "edit.yaml": job(name="after").encode(),
        "a/b/new.yaml": job(name="new").encode(),
    }
    assert names(load(folder, overlay=overlay)) == ["after", "new"]
    assert names(load(folder)) == ["before", "old"]


def test_ancestry_and_trailers(folder):
    base = commit(folder, "Base\n\nAllow: old")
    git(folder, "switch", "-c", "side")
    side = commit(folder, "Side\n\nAllow: prose, not a trailer\nand more prose\n\nallow: merged")
    git(folder, "switch", "main")
    git(folder, "merge", "--no-ff", "side", "-m", "Merge")
    head = commit(folder, "Head\n\nAllow: last\nOther: x")
    assert (is_ancestor(folder, side, head), is_ancestor(folder, head, base)) == (True, False)
    assert is_ancestor(folder, "1" * 40, head) is None
    assert is_ancestor(folder, "--all", head) is None
    assert sorted(trailers_since(folder, base, head, "Allow")) == ["last", "merged"]
    assert trailers_since(folder, head, head, "Allow") == []
    assert (
        trailers_since(folder, "", head, "Allow")
        == trailers_since(folder, "1" * 40, head, "Allow")
        == ["last"]
    )


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (doc("Cluster", "lab", "bad: ["), "lab"),
        (job("x: [") + doc("Cluster", "'007'"), "007"),
        (
            "apiVersion: reconciler/v1\nkind: Cluster\nmetadata:\n  # name: old\n  name: lab # ours\n\tspec:",
            "lab",
        ),
        (doc("Cluster", "lab").encode("utf-16"), "lab"),
        (doc("Cluster", "a") + doc("Cluster", "b"), None),
        (doc("Cluster", "../up"), None),
        (doc("Cluster", "lab").replace("reconciler/v1", "kind.x-k8s.io/v1"), None),
        (job("env: {kind: Cluster}"), None),
        ("", None),
    ],
)
def test_the_cluster_name_is_found_in_a_broken_repo(tmp_path, text, name):
    assert find_cluster_name(write(tmp_path, {"a": text, "b": "["})) == name
    assert find_cluster_name(tmp_path / "missing") is None


def test_no_file_is_lost_behind_another_whose_name_is_shown_alike(tmp_path):
    write(tmp_path, BASE | {"a\x01": job(name="a")})
    git(tmp_path, "init")
    commit(tmp_path)
    loaded = load(tmp_path)
    assert list(loaded.require().jobs) == ["team/a"] and not loaded.revision.modified
    write(tmp_path, {"a\x02": job(name="b")})
    for loaded in (load(tmp_path), load(tmp_path, commit(tmp_path))):
        assert loaded.desired is None and "Rename" in only(loaded).hint
