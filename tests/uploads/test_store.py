"""From a folder to a back end's store, and back as a tar."""

import io
import os
import shutil
import sqlite3
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

from reconciler.backends.backups import backup, restore
from reconciler.backends.local import LocalBackend
from reconciler.backends.uploads import KEPT_UNUSED_FOR
from reconciler.control.uploading import send_folder
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs import Job, Launch, Request, Terms
from reconciler.model.records import Records, Submission
from reconciler.store.reserve import Reserve
from reconciler.wire.uploads import PART_SIZE, File, Manifest, UploadRequest, content_hash
from tests.support.disks import small_disk
from tests.support.uploads import files_in, write_files

DAY = KEPT_UNUSED_FOR + 1


class Sender:
    """A state folder's uploads, and a folder to send there."""

    def __init__(self, top):
        self.state, self.folder, self.requests = top / "state", top / "code", []
        for each in (self.state, self.folder):
            each.mkdir(exist_ok=True)
        self.store = LocalBackend(self.state, "lab").uploads

    def send(self, files={}, project="a", after_each=lambda: None):  # noqa: B006
        def add(request):
            self.requests.append(request)
            reply = self.store.add(project, request)
            after_each()
            return reply

        self.requests.clear()
        return send_folder(write_files(self.folder, files), add)

    def parts_sent(self):
        return [part for request in self.requests for part in request.parts]

    def files(self, digest):
        return files_in(self.store.archive("a", digest))


@pytest.fixture
def sender(tmp_path):
    return Sender(tmp_path)


def naming(digest):
    job = Job("a", "train", Terms(Request()), Launch(("true",), upload=digest), "")
    return Records(submissions={job.id: Submission(job, 0)})


def test_a_folder_arrives_as_it_was(sender, tmp_path):
    odd = ("-rf", "with space", "line\nbreak", "back\\slash", "ünï/数据", "d" * 200 + "/" + "f" * 255)
    files = {name: name.encode() for name in odd} | {
        "empty": b"",
        "run.sh": b"x",
        "zeros": bytes(2 * PART_SIZE),
    }
    write_files(sender.folder, files := files | {"large": os.urandom(5 * PART_SIZE + 1)})
    (sender.folder / "run.sh").chmod(0o4700)
    (sender.folder / "results/none").mkdir(parents=True)
    links = {"near": "./run.sh", "far": str(tmp_path), "broken": "../nothing", "loop": "loop"}
    for name, target in links.items():
        (sender.folder / name).symlink_to(target)

    digest = sender.send()
    archive = b"".join(sender.store.archive("a", digest))
    assert files_in([archive]) == files
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert {each.name: each.linkname for each in tar if each.issym()} == links
        assert [tar.getmember(name).mode for name in ("run.sh", "empty")] == [0o755, 0o644]
        assert tar.getmember("results/none").isdir()
    os.utime(sender.folder / "empty", (1, 1))
    assert sender.send() == digest and b"".join(sender.store.archive("a", digest)) == archive


def test_only_what_changed_is_sent_again(sender):
    first = sender.send({f"src/{number}.py": f"x = {number}" for number in range(200)})
    second = sender.send({"src/7.py": "edited"})
    assert (len(sender.requests), sender.parts_sent()) == (2, [b"edited"])
    assert (sender.files(first)["src/7.py"], sender.files(second)["src/7.py"]) == (b"x = 7", b"edited")
    assert sender.send() == second and len(sender.requests) == 1


def test_an_empty_folder_is_an_upload(sender):
    assert sender.store.has("a", digest := sender.send()) and sender.files(digest) == {}


def test_a_project_learns_nothing_of_anothers_files(sender):
    digest = sender.send({"key": "private"})
    manifest = sender.requests[0].manifest
    assert not sender.store.has("b", digest)
    assert sender.store.add("b", UploadRequest(manifest)).missing == (content_hash(b"private"),)
    with pytest.raises(ReconcilerError, match="missing"):
        sender.store.archive("b", digest)


ONE = File(1, (content_hash(b"x"),))


@pytest.mark.parametrize(
    "contents",
    [
        *({"files": {path: ONE}} for path in ("../a", "/a", "", ".", "a\0", "absent/a", "n" * 256)),
        {"files": {"a/../b": ONE}, "folders": ("a", "a/..")},
        {"files": {"a/b": ONE}, "links": {"a": "/tmp"}},
        {"files": {"a/b": ONE}, "links": {"a": "/tmp"}, "folders": ("a",)},
        {"files": {"a": ONE}, "links": {"a": "/tmp/a"}},
        {"links": {"a": ""}},
        {"files": {"a": replace(ONE, size=2)}},
        {"files": {"a": replace(ONE, size=2), "b": ONE}},
        {"files": {"a": File(-1)}},
        {"files": {"a": File(1, ("x",))}},
        {"files": {"a": File(600 * PART_SIZE, ONE.parts * 600)}},
        {"version": 2},
    ],
)
def test_a_bad_manifest_is_never_an_upload(sender, contents):
    manifest = Manifest(**{"version": 1} | contents)
    with pytest.raises(ReconcilerError):
        sender.store.add("a", UploadRequest(manifest, (b"x",)))
    sender.store.add("a", UploadRequest(None, (b"x", manifest.encoded())))  # as if it were a file
    with pytest.raises(ReconcilerError):
        files_in(sender.store.archive("a", content_hash(manifest.encoded())))


def test_a_file_that_changes_meanwhile_goes_whole_or_is_named(sender):
    digest = sender.send({"a": "old"}, after_each=lambda: write_files(sender.folder, {"a": "new"}))
    assert sender.files(digest) == {"a": b"new"}
    with pytest.raises(ReconcilerError, match="'a' keeps changing"):
        sender.send({"a": "1"}, after_each=lambda: write_files(sender.folder, {"a": os.urandom(9)}))


def test_a_log_that_grows_meanwhile_goes_as_it_was(sender):
    with (sender.folder / "log").open("ab", buffering=0) as log:
        log.write(b"first")
        assert sender.files(sender.send(after_each=lambda: log.write(b"more"))) == {"log": b"first"}


def test_what_no_job_names_is_deleted_after_a_day_and_frees_its_space(sender):
    old = sender.send({"shared": "both", "large": os.urandom(4 << 20)})
    kept = sender.send({"large": "small now"})
    for now in (0, DAY - 2):
        sender.store.collect(naming(kept), now)
    assert sender.store.manifest("a", old)
    sender.store.collect(naming(kept), DAY)
    assert not sender.store.has("a", old)
    assert sender.files(kept) == {"large": b"small now", "shared": b"both"}
    assert (sender.state / "uploads.db").stat().st_size < 1 << 20


@pytest.mark.parametrize("use", ["has", "upload"])
def test_collection_spares_what_a_submit_has_just_asked_for(sender, use):
    digest = sender.send({"a": "1"})
    sender.store.collect(Records(), 0)
    assert sender.store.has("a", digest) if use == "has" else sender.send() == digest
    sender.store.collect(Records(), 9 * DAY)
    assert sender.files(digest) == {"a": b"1"}


def test_many_first_uploads_at_once_all_succeed(tmp_path):
    def send(number):
        folder = write_files(tmp_path / str(number), {"same": "x", "own": str(number)})
        store = LocalBackend(tmp_path, "lab").uploads  # a connection each, as without a server
        return files_in(store.archive("a", send_folder(folder, lambda sent: store.add("a", sent))))["own"]

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(send, range(20))) == [b"%d" % number for number in range(20)]


def test_damage_is_never_handed_to_a_node(sender):
    digest = sender.send({"a": "right"})
    with closing(sqlite3.connect(sender.state / "uploads.db")) as db, db:
        db.execute("UPDATE bodies SET body = ? WHERE body = ?", (b"wrong", b"right"))
    with pytest.raises(ReconcilerError, match="damaged"):
        sender.files(digest)
    assert sender.files(sender.send()) == {"a": b"right"}  # as the error advises


def test_uploads_leave_the_state_its_room(tmp_path):
    with small_disk(tmp_path / "state", "32m") as disk:
        sender, reserve = Sender(tmp_path), Reserve(disk)
        reserve.refill()
        with pytest.raises(ReconcilerError, match="is nearly full"):
            sender.send({"large": os.urandom(32 << 20)})
        assert not reserve.is_needed() and shutil.disk_usage(disk).free > 4 << 20


def test_a_backup_has_the_uploads_and_submitted_jobs_and_down_removes_them(lab):
    lab.apply()
    sender = Sender(lab.top)
    digest = sender.send({"a": "1"})
    lab.run("run", "-d", "-p", "team-a", "--name", "kept", "-g", 99, "--no-folder", "--", "true")
    backup(lab.state, lab.top / "backup")
    restore(lab.top / "backup", lab.top / "restored")
    assert list(LocalBackend(lab.top / "restored", "lab").observe().records.submissions) == ["team-a/kept"]
    assert files_in(LocalBackend(lab.top / "restored", "lab").uploads.archive("a", digest)) == {"a": b"1"}
    lab.run("down", "--yes")
    assert not list(lab.state.glob("uploads*"))
