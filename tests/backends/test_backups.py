"""A backup is whole while the server writes, and its agents accept it when it is put back."""

import io
import shutil
import subprocess
import sys
import tarfile
import threading

import pytest

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.backends.agents.liveness import RECONNECT_SECONDS
from reconciler.backends.backups import backup, restore
from reconciler.model import events as e
from reconciler.model.errors import ReconcilerError
from reconciler.model.records import Placement
from reconciler.store.access import AccessStore
from tests.backends.harness import BackendDriver, job
from tests.support.cli import eventually


@pytest.fixture
def file(tmp_path):
    return tmp_path / "backup.tar.gz"


def test_the_commands_carry_records_secrets_and_keys_in_a_private_file(rig, state, file, tmp_path):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "reconciler", *arguments], capture_output=True, text=True
        )

    rig.manage()
    AccessStore(state).set_secret("p", "hf", "value")
    (state / "tls").mkdir()
    (state / "tls" / "key.pem").write_text("key")
    copy = tmp_path / "copy"
    assert run("backup", file, "--state-dir", state).returncode == 0
    assert run("restore", file, "--state-dir", copy).returncode == 0
    assert AgentsBackend(copy, "lab").events() == rig.backend.events() != []
    assert (AccessStore(copy).secret("p", "hf"), (copy / "tls" / "key.pem").read_text()) == ("value", "key")
    assert not any(path.stat().st_mode & 0o077 for path in [file, copy, *copy.rglob("*")])
    for folder, message in [(copy, "already holds state"), (state, "is being changed by")]:
        done = run("restore", file, "--state-dir", folder)
        assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_backup_is_one_moment_of_a_store_that_is_being_written(rig, state, file, tmp_path):
    def write():
        while not done.is_set():
            rig.commit(*(e.Relabelled(name, "pool", {}, ()) for name in ("n0", "n1")))

    rig.manage()
    done, writer = threading.Event(), threading.Thread(target=write)
    writer.start()
    try:
        for number in range(5):
            backup(state, file)
            restore(file, tmp_path / str(number))
            copy = AgentsBackend(tmp_path / str(number), "lab")
            serials = [node.serial for node in copy.observe().records.nodes.values()]
            assert serials == [each.serial for each in copy.events(limit=2)]
    finally:
        done.set()
        writer.join()


def test_agents_accept_a_restored_store_and_nothing_runs_twice(rig, state, file):
    both, cleared, later = job("both", "sleep 60"), job("cleared", "true"), job("later", "sleep 60")
    rig.manage()
    rig.accept(both, cleared, later)
    rig.start(both)
    rig.start(cleared, Placement("n0", (1,)))
    backup(state, file)
    rig.start(later, Placement("n1", (0,)))
    eventually(lambda: rig.sync() or rig.statuses(cleared)[0].state == "exited")
    rig.acknowledge(cleared)
    rig.sync()
    used = rig.records().counters.serial
    for _ in range(2):
        rig.stop_server()
        shutil.rmtree(state)
        restore(file, state)
        rig.start_server()
        rig.pass_time(2 * RECONNECT_SECONDS, rig.n0)
        rig.backend.wait(0)
        assert "may still run on n1" in rig.backend.observe().paused
        assert [rig.statuses(each)[0].state for each in (both, cleared)] == ["running", "vanished"]
        eventually(lambda: rig.sync() or not rig.backend.observe().paused)
        assert rig.report("n1").ready and rig.report("n1").replicas == ()
        rig.commit(e.Cordoned("n0", "test"))
        assert rig.records().nodes["n0"].serial > used
        used = rig.records().counters.serial
        rig.sync()
        assert rig.report().serial == used


def test_the_local_back_end_is_restored_beside_its_running_jobs(local, state, file):
    both, later, driver = job("both", "sleep 60"), job("later", "sleep 60"), BackendDriver(local())
    with driver.backend.lease():
        driver.accept(both, later)
        driver.start(both)
        backup(state, file)
        driver.start(later, Placement("n1", (0,)))
    (state / "state.db").unlink()
    restore(file, state)
    driver = BackendDriver(local())
    with driver.backend.lease():
        assert "may still run on n1" in driver.backend.observe().paused
        driver.until(lambda: not driver.backend.observe().paused)
        assert (driver.statuses(both)[0].state, driver.report("n1").replicas) == ("running", ())


def archive_of(file, manifest):
    with tarfile.open(file, "w:gz") as archive:
        for name in ("reconciler-backup.json", "../outside.db"):
            member = tarfile.TarInfo(name)
            member.size = len(manifest)
            archive.addfile(member, io.BytesIO(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-20]), "damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:-8] + bytes(8)), "damaged"),
        (lambda file: file.write_text("text"), "not a backup"),
        (lambda file: file.unlink(), "No such file"),
        (lambda file: archive_of(file, b'{"version": 2}'), "format version 2"),
        (
            lambda file: archive_of(file, b'{"version":1,"cluster":"","at":0,"files":["../outside.db"]}'),
            "it lists",
        ),
    ],
)
def test_a_bad_backup_is_refused_and_leaves_nothing(rig, state, file, tmp_path, damage, message):
    rig.accept()
    backup(state, file)
    damage(file)
    with pytest.raises(ReconcilerError, match=message):
        restore(file, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_clock_that_would_repeat_serials_is_refused(rig, state, file, tmp_path):
    rig.accept()
    backup(state, file)
    with pytest.raises(ReconcilerError, match="clock"):
        restore(file, tmp_path / "copy", lambda: 0)


def test_a_backup_overwrites_only_a_backup(rig, state, file, tmp_path):
    with pytest.raises(ReconcilerError, match="holds no state"):
        backup(state, file)
    rig.accept()
    file.write_text("mine")
    for dest in (file, state / "state.db", state / "new", tmp_path):
        with pytest.raises(ReconcilerError, match="can't be written"):
            backup(state, dest)
    assert file.read_text() == "mine"
