"""An agent fills a working folder from tar streams, which the tests write by hand."""

import io
import pwd
import shutil
import tarfile
import threading

import pytest
from msgspec.structs import replace

from reconciler.agent import filling, folder_sizes, unpacking
from reconciler.agent.filling import FolderSources
from reconciler.agent.job_folders import JobFolders
from reconciler.agent.unpacking import BadArchive, unpack
from reconciler.model.errors import ReconcilerError
from reconciler.model.folders import TOO_LARGE, TOO_MANY_FILES
from reconciler.model.policy import NO_POLICY, Maintenance
from reconciler.model.records import ResetOrder
from reconciler.wire.assignment import FolderMove, ReplicaOrder
from reconciler.wire.folders import FolderRequest
from reconciler.wire.outage import Outage
from reconciler.wire.streams import NothingThere
from tests.agent.node import as_root, order
from tests.support.cli import eventually

UPLOAD = {"upload": "d1"}


def tar(*entries, mtime=1000):
    """Each is a name, the text of a file or None, and any other fields."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, text, *fields in entries:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(text or ""), mtime
            for field, value in (fields[0] if fields else {}).items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO((text or "").encode()))
    return packed.getvalue()


def link(name, target, kind=tarfile.SYMTYPE):
    return name, None, {"type": kind, "linkname": str(target)}


def folder(name, mode=0o755):
    return name, None, {"type": tarfile.DIRTYPE, "mode": mode}


def contents(top):
    return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}


class Archives(dict):
    """By digest or node, the pieces of a stream: bytes, an error to raise once, or an event to wait for."""

    def serve(self, node):
        node.sources = FolderSources(self._stream, self._stream)
        node.restart()
        node.own = node.root / "work" / "p" / "a.1"
        self.asked = 0
        return self

    def _stream(self, _, key):
        self.asked += 1
        if key not in self:
            raise NothingThere("it has no such folder")
        for piece in list(self[key]):
            if isinstance(piece, Exception):
                self[key].remove(piece)
                raise piece
            if isinstance(piece, threading.Event):
                piece.wait(60)
            else:
                yield piece


def until(node, condition):
    return eventually(lambda: (found := node.sync().replicas) and condition(found[0]) and found[0])


def run(node, command, **options):
    node.serial += 1
    node.assign(order(command, node.serial, **options))
    return until(node, lambda status: status.state != "running"), node.log(node.serial)


def move(node, *sources, own_copy="set-aside", upload=""):
    node.serial += 1
    wanted = FolderMove(sources, own_copy, upload=upload)
    node.assign(ReplicaOrder(node.serial, 0, 5.0, job="p/a", job_serial=1, move=wanted))


def arrival(node):
    return until(node, lambda status: status.folder_arrived)


def is_tidy(node):
    return not list(node.root.glob("work/p/.incoming/*"))


def test_an_upload_is_unpacked_once_and_is_then_the_jobs_own(node):
    files = ("src/run.sh", "#!/bin/sh\necho hi", {"mode": 0o755}), ("state", "0"), ("gone", "x")
    archives = Archives(d1=[tar(*files)]).serve(node)
    assert run(node, "src/run.sh; echo 1 > state; rm gone", asks=UPLOAD)[1] == "hi\n"
    node.restart()
    assert run(node, "cat state; ls", asks=UPLOAD)[1] == "1\nsrc\nstate\n"
    assert archives.asked == 1


def test_the_replicas_of_a_gang_on_one_node_share_one_fill(node):
    archives = Archives(d1=[tar(("a", "x"))]).serve(node)
    first = order("cat a", asks=UPLOAD, replicas=2)
    node.assign(first, replace(first, rank=1))
    eventually(lambda: [each.exit_code for each in node.sync().replicas] == [0, 0])
    assert archives.asked == 1


def test_a_fill_shows_as_starting_and_is_outside_the_timeout(node):
    gate = threading.Event()
    Archives(d1=[gate, tar(("a", "x"))]).serve(node)
    [status] = node.assign(order("cat a", asks=UPLOAD, timeout=30.0, deadline=1.0)).replicas
    assert (status.state, status.starting, status.message) == (
        "running",
        True,
        "fetching its uploaded folder",
    )
    gate.set()
    end = until(node, lambda status: status.state != "running")
    assert (end.exit_code, end.timed_out, node.log()) == (0, False, "x")


def test_a_stop_during_a_fill_ends_it_at_once_and_leaves_no_folder(node):
    gate = threading.Event()
    Archives(d1=[tar(("a", "x")), gate]).serve(node)
    node.assign(order("true", asks=UPLOAD))
    eventually(lambda: not is_tidy(node))
    [status] = node.assign(order("true", asks=UPLOAD, stop=True)).replicas
    assert (status.state, status.interrupted) == ("exited", True)
    gate.set()
    eventually(lambda: is_tidy(node))
    assert not node.own.exists()


def test_a_stream_that_is_cut_between_two_files_is_fetched_again(node):
    whole = tar(("a", "x"), ("b", "y"))
    Archives(d1=[whole[:1024], Outage("the server is away"), whole[1024:]]).serve(node)
    node.assign(order("cat a b", asks=UPLOAD))
    until(node, lambda status: "trying again, as the server is away" in status.message)
    until(node, lambda status: status.exit_code == 0)
    assert node.log() == "xy"


def test_a_lost_upload_refuses_the_start(node):
    Archives(d1=[ReconcilerError("it is missing")]).serve(node)
    end, _ = run(node, "true", asks=UPLOAD)
    assert (end.state, end.message) == ("refused", "it is missing")


@as_root
def test_a_root_agent_gives_the_files_to_the_job_and_follows_none_of_its_links(open_node):
    node, outside = open_node, open_node.root / "outside"
    outside.mkdir()
    (outside / "b").write_text("root's")
    archives = Archives(
        d1=[tar(("src/a", "1"), ("b", "1"), link("c", outside))], d2=[tar(("src/a", "2"), ("b", "2"))]
    )
    node.allow()
    archives.serve(node)
    assert run(node, f"rm -r src b; ln -s {outside} src; ln -s {outside}/b b", asks=UPLOAD)[0].exit_code == 0
    assert run(node, "cat src/a b", asks={"upload": "d2"})[1] == "22"
    assert {path.lstat().st_uid for path in (node.own, *node.own.iterdir())} == {
        pwd.getpwnam("nobody").pw_uid
    }
    assert (contents(outside), outside.stat().st_uid) == ({"b": "root's"}, 0)


@pytest.mark.parametrize(
    "entries",
    [
        lambda outside: [("../outside/b", "x")],
        lambda outside: [(f"{outside}/b", "x")],
        lambda outside: [link("a", outside), ("a/new", "x")],
        lambda outside: [link("a", outside / "b"), ("a", "x")],
        lambda outside: [link("a", outside), folder("a", 0o777)],
        lambda outside: [link("a", outside / "b", tarfile.LNKTYPE)],
        lambda outside: [link("a", outside), link("c", "a/b", tarfile.LNKTYPE)],
        lambda outside: [link(".", outside)],
    ],
)
def test_nothing_unpacks_outside_the_folder(tmp_path, entries):
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    inside.mkdir()
    outside.mkdir(0o700)
    (outside / "b").write_text("kept")
    with pytest.raises(BadArchive):
        unpack([tar(*entries(outside))], inside, None)
    assert contents(outside) == {"b": "kept"}
    assert (outside.stat().st_mode & 0o777, (outside / "b").stat().st_nlink) == (0o700, 1)


def test_a_path_that_no_node_could_hold_is_not_blamed_on_this_one(tmp_path):
    with pytest.raises(BadArchive, match="too long"):
        unpack([tar(("x" * 300, ""))], tmp_path, None)


def test_a_move_keeps_modes_times_and_links_and_starts_nothing_by_itself(node):
    entries = (
        folder("."),
        folder("ro", 0o555),
        ("ro/a", "x", {"mode": 0o4750}),
        link("python", "/usr/bin/python3"),
    )
    device = "null", None, {"type": tarfile.CHRTYPE}
    archives = Archives(n1=[tar(*entries, link("b", "ro/a", tarfile.LNKTYPE), device, mtime=1234.5)]).serve(
        node
    )
    move(node, "n1", upload="d1")
    assert arrival(node).starting
    found = {name: (node.own / name).lstat() for name in ("ro", "ro/a", "python")}
    assert [each.st_mode & 0o7777 for each in found.values()][:2] == [0o555, 0o750]
    assert {each.st_mtime for each in found.values()} == {1234.5}
    assert (str((node.own / "python").readlink()), found["ro/a"].st_nlink) == ("/usr/bin/python3", 2)
    node.restart()
    assert node.sync().replicas[0].folder_arrived
    node.assign(order("ls", node.serial, asks=UPLOAD))
    assert (node.end().exit_code, node.log(), archives.asked) == (0, "b\npython\nro\n", 1)


def test_an_earlier_copy_is_deleted_only_if_it_is_known_to_be_older_and_gc_finds_the_others(node):
    Archives(n1=[tar(("checkpoint", "2h"))]).serve(node)
    run(node, "echo 100h > checkpoint; touch other")
    move(node, "n1")
    arrival(node)
    aside = node.own.with_name("a.1.before-2")
    assert (contents(node.own), contents(aside)) == (
        {"checkpoint": "2h"},
        {"checkpoint": "100h\n", "other": ""},
    )
    (node.own / "stale").touch()
    move(node, "n1", own_copy="delete", upload="d1")
    arrival(node)
    assert (contents(node.own), sorted(node.own.parent.glob("a.*"))) == (
        {"checkpoint": "2h"},
        [node.own, aside],
    )
    node.assign()
    JobFolders("n0", node.root / "work", [node.folder]).answer(FolderRequest("", "", (1,), True, ("p/a",)))
    assert [path.name for path in node.own.parent.iterdir()] == [".incoming"]


def test_folders_that_come_together_are_merged_and_the_newer_file_stays(node):
    older, newer = tar(("d/one", "1"), ("d/last", "old")), tar(("d/two", "2"), ("d/last", "new"), mtime=2000)
    Archives(n1=[newer], n2=[older], n3=[tar(("own", "old"))]).serve(node)
    run(node, "printf 0 > own")
    move(node, "n1", "n2", "n3", "n4", own_copy="merge")
    assert arrival(node).message == "n4 had no working folder of it"
    assert contents(node.own) == {"own": "0", "d/one": "1", "d/two": "2", "d/last": "new"}


@pytest.mark.parametrize(
    ("limit", "cause"), [("MOST_MOVED_BYTES", TOO_LARGE), ("MOST_MOVED_FILES", TOO_MANY_FILES)]
)
def test_a_folder_past_a_limit_is_reported_by_the_node_that_has_it_and_the_one_that_fetches_it(
    node, monkeypatch, limit, cause
):
    for module in (unpacking, folder_sizes):
        monkeypatch.setattr(module, limit, 1)
    monkeypatch.setattr(folder_sizes, "_EVERY", 0.0)
    Archives(n1=[tar(folder("."), ("a", "xx"), ("b", ""))]).serve(node)
    node.serial += 1
    node.assign(replace(order("sleep 600"), job="p/a", job_serial=1))
    until(node, lambda status: status.folder_stays == "")
    (node.own / "a").write_text("own")
    (node.own / "b").touch()
    until(node, lambda status: status.folder_stays == cause)
    node.assign()
    eventually(lambda: not node.sync().replicas)
    move(node, "n1")
    assert not until(node, lambda status: status.folder_stays == cause).folder_arrived
    assert contents(node.own) == {"a": "own", "b": ""}


def test_a_disk_without_room_refuses_the_move_before_it_is_full(node, monkeypatch):
    Archives(n1=[tar(("a", "x" * (1 << 20)))]).serve(node)
    monkeypatch.setattr(unpacking, "_LEFT_FREE", 2 * shutil.disk_usage(node.root).total)
    move(node, "n1")
    end = until(node, lambda status: status.state == "refused")
    assert "it takes at least 1 MiB, and the node's disk has no room" in end.message


def test_what_a_killed_agent_was_unpacking_is_removed(node):
    Archives(d1=[tar(("a", "x"))]).serve(node)
    (node.root / "work/p/.incoming/another-process/half").mkdir(parents=True)
    filling.remove_leftovers(node.root / "work")
    assert is_tidy(node)


def test_maintenance_waits_until_the_folders_have_left(node):
    done, node.serial = node.root / "rebooted", 1
    node.assign(reset=ResetOrder(1, (), NO_POLICY, Maintenance("m", ("touch", str(done)))), is_sending=True)
    assert not list(node.folder.glob("hooks/*"))
    node.assign(reset=node.assignment.config.reset)
    assert (node.reset_end().state, done.exists()) == ("done", True)
