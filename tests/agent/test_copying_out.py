"""A working folder, read on its node and unpacked as `cp` does. `cp -r` itself says what is right."""

import io
import os
import shutil
import subprocess
import tarfile

import pytest

from reconciler.agent.folder_archive import FolderArchive
from reconciler.agent.folder_sizes import why_too_large
from reconciler.agent.unpacking import unpack
from reconciler.control.inside.extraction import extract
from reconciler.model.errors import ReconcilerError
from reconciler.wire.streams import FRAME_BYTES, archive_of, torn_line
from tests.support.cli import need


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job/results/deep").mkdir(parents=True)
    (tmp_path / "job/results/deep/model").write_bytes(b"weights")
    (tmp_path / "job/results" / os.fsdecode(b"odd \xff\n" + b"x" * 200)).touch()
    (tmp_path / "job/results/outside").symlink_to(tmp_path / "private")
    (tmp_path / "job/run.sh").touch(0o755)
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("secret")
    return tmp_path / "job"


def read(folder, path, on_left_out=pytest.fail):
    return archive_of(FolderArchive(folder, path, "p/a"), on_left_out)


def listing(top):
    return {
        str(each.relative_to(top)): (
            each.lstat().st_mode,
            each.readlink() if each.is_symlink() else each.is_file() and each.read_bytes(),
        )
        for each in top.rglob("*")
    }


@pytest.mark.parametrize("path", ["results", "results/", "results/.", ".", "run.sh", "results/outside"])
def test_the_destination_is_treated_as_cp_treats_it(folder, tmp_path, path):
    for destination in ("new", "new/", "folder", "folder/", "file", "link", "file-link", "no/such"):
        outcomes = []
        for copier in ("cp", "ours"):
            (top := tmp_path / copier).mkdir()
            (top / "folder/results").mkdir(parents=True)
            (top / "folder/results/kept").touch()
            (top / "file").touch(0o600)
            (top / "link").symlink_to("folder")
            (top / "file-link").symlink_to("file")
            if copier == "cp":
                worked = not subprocess.run(
                    ["cp", "-r", f"{folder}/{path}", f"{top}/{destination}"]
                ).returncode
            else:
                try:
                    worked = bool(extract(read(folder, path), path, f"{top}/{destination}"))
                except ReconcilerError:
                    worked = False
            outcomes.append((worked, listing(top)))
            shutil.rmtree(top)
        assert outcomes[0] == outcomes[1], destination


def test_no_link_in_the_destination_is_written_through(folder, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "run.sh").symlink_to(tmp_path / "private/key")
    (out / "results").symlink_to(tmp_path / "private")
    extract(read(folder, "run.sh"), "run.sh", str(out))
    with pytest.raises(ReconcilerError, match="a link"):
        extract(read(folder, "results"), "results", str(out))
    assert (
        listing(tmp_path / "private").keys() == {"key"} and (tmp_path / "private/key").read_text() == "secret"
    )
    extract(read(folder, "results/deep/model"), "results/deep/model", os.devnull)
    assert not os.path.isfile(os.devnull)  # noqa: PTH113


@pytest.mark.parametrize(
    "name", ["../planted", "results/../../planted", "planted", "results/link/planted", None]
)
def test_an_archive_puts_nothing_outside_what_was_asked_for(tmp_path, name):
    (tmp_path / "out").mkdir()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        top, link = tarfile.TarInfo("results"), tarfile.TarInfo("results/link")
        top.type, link.type, link.linkname = tarfile.DIRTYPE, tarfile.SYMTYPE, str(tmp_path)
        for each in (top, link, tarfile.TarInfo(name or f"{tmp_path}/planted")):
            archive.addfile(each)
    with pytest.raises(ReconcilerError):
        extract((each for each in [packed.getvalue()]), "results", str(tmp_path / "out"))
    assert not list(tmp_path.rglob("planted"))


def test_the_node_follows_no_link_even_one_that_is_swapped_in_meanwhile(folder, tmp_path):
    with pytest.raises(ReconcilerError, match="is a link"):
        list(read(folder, "results/outside/key"))
    (folder / "a-large").write_bytes(bytes(2 * FRAME_BYTES))
    pieces = read(folder, ".")
    next(pieces)
    shutil.rmtree(folder / "results")
    (folder / "results").symlink_to(tmp_path / "private")
    assert b"secret" not in b"".join(pieces)


def test_root_leaves_out_another_users_file_that_was_linked_in(folder, tmp_path):
    need("root", os.geteuid() == 0, "it needs root")
    subprocess.run(["chown", "-hR", "nobody", folder], check=True)
    (tmp_path / "private/key").chmod(0o600)
    (folder / "stolen").hardlink_to(tmp_path / "private/key")
    said = []
    archive = b"".join(read(folder, ".", said.append))
    assert b"weights" in archive and b"secret" not in archive and len(said) == 1 and "stolen" in said[0]


def test_a_file_that_shrinks_meanwhile_leaves_the_older_copy_alone(folder, tmp_path):
    def shrinking():
        for piece in read(folder, "checkpoint"):
            (folder / "checkpoint").write_bytes(b"")
            yield piece

    (folder / "checkpoint").write_bytes(bytes(3 * FRAME_BYTES))
    (out := tmp_path / "out").mkdir()
    (out / "checkpoint").write_text("older")
    with pytest.raises(ReconcilerError, match="became shorter"):
        extract(shrinking(), "checkpoint", str(out))
    assert [each.read_text() for each in out.iterdir()] == ["older"]


def test_a_file_that_shrinks_meanwhile_is_named_and_the_rest_of_its_folder_is_copied(folder, tmp_path):
    def shrinking():
        for piece in read(folder, ".", said.append):
            (folder / "checkpoint").write_bytes(b"")
            yield piece

    (folder / "checkpoint").write_bytes(bytes(3 * FRAME_BYTES + 1))
    (out := tmp_path / "out").mkdir()
    (out / "checkpoint").write_text("older")
    said = []
    extract(shrinking(), ".", str(out), is_torn=lambda name: torn_line(name) in said)
    assert len(said) == 1 and (out / "checkpoint").read_text() == "older"
    assert listing(out).keys() == listing(folder).keys()
    assert (out / "results/deep/model").read_bytes() == b"weights"


def test_a_move_keeps_holes_and_hard_links(folder, tmp_path):
    offsets = (0, 5 << 20, (5 << 20) + 4095, 25 << 30)
    with (folder / "sparse").open("wb") as file:
        for offset in offsets:
            os.pwrite(file.fileno(), b"data", offset)
        file.truncate(30 << 30)
    (folder / "results/again").hardlink_to(folder / "sparse")
    assert why_too_large(folder) == ""
    (new := tmp_path / "new").mkdir()
    unpack(archive_of(FolderArchive(folder, ".", "p/a", is_move=True), pytest.fail), new, None)
    found = (new / "sparse").stat()
    assert (found.st_size, found.st_nlink) == (30 << 30, 2) and found.st_blocks < 1 << 16
    with (new / "sparse").open("rb") as file:
        assert {os.pread(file.fileno(), 5, offset) for offset in offsets} == {b"data\0"}
    assert (new / "results/deep/model").read_bytes() == b"weights"
