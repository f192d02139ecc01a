"""What is special to the local back end: its folder, its machines, and a writer that is killed."""

import json
import multiprocessing
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from reconciler.agent.gpus import limits
from reconciler.backends.local import LocalBackend, default_state_dir, stored_state, this_machine, writer
from reconciler.model import events as e
from reconciler.model.errors import ReconcilerError
from reconciler.model.policy import Policy
from reconciler.model.records import Placement
from tests.backends.harness import PATIENCE, BackendDriver, accepted, blocked_until, job
from tests.support.cli import eventually
from tests.support.fake_mps import install_mps
from tests.support.nvml import install, machines

ROOT = Path(__file__).parents[2]


@pytest.fixture
def connect(local):
    return local


def files_of(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (folder, *folder.rglob("*"))}


def test_reading_and_an_unused_lease_create_nothing(local, state):
    backend = local()
    backend.observe(), backend.accepted(), backend.events()
    assert (stored_state(state), state.exists()) == (None, False)
    with backend.lease():
        backend.wait(0)
    assert not state.exists()


def test_reading_a_state_changes_no_file(local, state):
    driver, a = BackendDriver(local()), job("a", "echo hello")
    with driver.backend.lease():
        driver.run(a)
    eventually(lambda: not list(state.rglob(".*")))
    before, reader = files_of(state), BackendDriver(local())
    assert (reader.statuses(a)[0].exit_code, reader.log(a), len(reader.backend.events())) == (0, "hello\n", 2)
    stored = stored_state(state)
    assert (stored.cluster, stored.revision, stored.backend) == ("lab", accepted().revision, "local")
    assert files_of(state) == before
    assert state.stat().st_mode & 0o777 == 0o700


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert default_state_dir("lab") == tmp_path / ".local/state/reconciler/lab"
    monkeypatch.setenv("XDG_STATE_HOME", "/xdg")
    assert default_state_dir("../lab").parent == Path("/xdg/reconciler")


def test_forget_deletes_only_what_we_made(local, state, tmp_path):
    state.mkdir()
    (state / "notes.txt").touch()
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "kept").touch()
    driver = BackendDriver(local())
    with driver.backend.lease():
        driver.run(job("a", f"ln -s {tmp_path}/data link; mkdir -p locked/in; chmod 500 locked"))
        assert all(
            path.stat().st_mode & 0o077 == 0
            for path in state.iterdir()
            if path.suffix not in (".txt", ".json")
        )
        driver.backend.forget()
    assert ([path.name for path in state.iterdir()], (tmp_path / "data" / "kept").exists()) == (
        ["notes.txt"],
        True,
    )


def test_a_folder_that_uses_our_names_is_refused(tmp_path):
    (tmp_path / "work").mkdir()
    with pytest.raises(ReconcilerError, match="isn't a state folder"), LocalBackend(tmp_path, "lab").lease():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["work"]


def test_a_state_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    backend = LocalBackend(tmp_path / "file" / "state", "lab")
    with pytest.raises(ReconcilerError, match="Not a directory"), backend.lease():
        pass
    with pytest.raises(ReconcilerError, match="Not a directory"):
        backend.observe()


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"junk" * 2000), Path.unlink])
def test_without_its_database_nothing_is_stopped_until_forget(local, state, tmp_path, damage):
    driver, a = (
        BackendDriver(local()),
        job("a", f"trap 'touch {tmp_path}/stopped; exit' TERM; echo up; sleep 60 & wait"),
    )
    with driver.backend.lease():
        driver.accept(a)
        driver.start(a)
        driver.until_logged(a, "up")
    damage(state / "state.db")
    with driver.backend.lease():
        with pytest.raises(ReconcilerError) as refusal:
            driver.backend.wait(0)
        assert ("reconciler down" in refusal.value.hint, (tmp_path / "stopped").exists()) == (True, False)
        driver.backend.forget()
    assert ((tmp_path / "stopped").exists(), state.exists()) == (True, False)


def test_jobs_of_another_host_are_not_taken_for_dead(local, state):
    driver, a = BackendDriver(local()), job("a", "true")
    with driver.backend.lease():
        driver.run(a)
    [run] = state.glob("nodes/n0/runs/*")
    deputy = json.loads((run / "claim.json").read_text())["deputy"]["pid"]
    with suppress(psutil.NoSuchProcess):  # it would write the end again
        eventually(lambda: psutil.Process(deputy).status() == psutil.STATUS_ZOMBIE)
    (run / "end.json").unlink()
    for path in (run / "claim.json", state / "host.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"boot": "another", "name": "elsewhere"}))
    with pytest.raises(ReconcilerError, match="started on elsewhere"):
        local().observe()
    for write in (lambda backend: backend.wait(0), LocalBackend.forget):
        with pytest.raises(ReconcilerError, match="started on elsewhere"), driver.backend.lease():
            write(driver.backend)
    (state / "host.json").unlink()
    assert [(each.state, each.message) for each in driver.statuses(a)] == [
        ("vanished", "the machine restarted")
    ]


def test_a_forked_child_does_not_keep_the_lease(local):
    context = multiprocessing.get_context("fork")
    up = context.Event()
    child = context.Process(target=lambda: (up.set(), time.sleep(60)))
    with local().lease():
        (Path(local().target.location) / "work").mkdir()  # so that the lock's file stays
        child.start()
        up.wait(PATIENCE)
    try:
        with local().lease():
            assert child.is_alive()
    finally:
        child.kill()
        child.join()


def test_an_exit_wakes_the_writer(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "_TICK_SECONDS", 3600)
    a = job("a", f"{blocked_until(tmp_path / 'go')}; sleep 0.2")
    driver.accept(a)
    driver.start(a)
    assert driver.statuses(a)[0].state == "running"
    (tmp_path / "go").touch()
    began = time.monotonic()
    driver.backend.wait(PATIENCE)
    assert (driver.statuses(a)[0].state, time.monotonic() - began < PATIENCE) == ("exited", True)


@pytest.mark.parametrize(("text", "found"), [('{"labels": {"k": "edited"}}', {"k": "edited"}), ("{oops", {})])
def test_a_hand_edit_of_labels_shows_until_the_record_changes(local, driver, state, text, found):
    driver.accept()
    driver.commit(e.Relabelled("n0", "pool", {"k": "v"}, ()))
    (state / "nodes/n0/labels.json").write_text(text)
    driver.backend.wait(0)
    assert driver.report().carried_labels == local().observe().nodes["n0"].carried_labels == found
    driver.commit(e.Relabelled("n0", "pool", {"k": "v"}, (), drifted=True))
    assert driver.report().carried_labels == {"k": "v"}


def test_a_removed_machine_is_retired_until_its_record_and_its_replica_are_gone(local, driver):
    def retired():
        views = [
            {n: r.retired for n, r in each.observe().nodes.items()} for each in (driver.backend, local())
        ]
        assert views[0] == views[1]
        return views[0]

    a = job("a", "sleep 60")
    driver.accept(a, nodes=("n0", "n1", "n2", "n3"))
    driver.start(a, Placement("n1", (0,)))
    driver.commit(e.Cordoned("n2", "test"))
    driver.accept(a, nodes=("n0",))
    assert retired() == {"n0": False, "n1": True, "n2": True}
    driver.commit(e.Released("n2"))
    driver.stop(a)
    driver.ends(a)
    assert retired() == {"n0": False, "n1": True}
    driver.acknowledge(a)
    assert retired() == {"n0": False}


def test_a_pass_reads_few_idle_nodes(driver, monkeypatch):
    names = tuple(f"n{index}" for index in range(300))
    driver.accept(nodes=names)
    driver.commit(*(e.Relabelled(name, "pool", {"k": "v"}, ()) for name in names))
    driver.backend.observe()
    opened, real_open = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened.append(path) or real_open(path, *a, **k))
    driver.backend.wait(0)
    assert all(report.carried_labels for report in driver.backend.observe().nodes.values())
    assert 0 < len(opened) < 100


@pytest.mark.parametrize(("gpus", "broken"), [(0, ""), (2, "LIBRARY_NOT_FOUND")])
def test_with_no_gpu_the_error_shows_a_simulated_node(monkeypatch, tmp_path, state, gpus, broken):
    install(monkeypatch, tmp_path, machines.two_a100s()[:gpus]).break_driver(broken)
    for ask in (this_machine, LocalBackend(state, "lab").observe):
        with pytest.raises(ReconcilerError, match="no usable NVIDIA GPU") as error:
            ask()
        assert "kind: SimulatedNode" in error.value.hint


def test_this_machine_is_the_node_under_its_first_name(driver, monkeypatch, tmp_path):
    nvml = install(monkeypatch, tmp_path, machines.two_a100s())
    monkeypatch.setattr(socket, "gethostname", lambda: "box")
    a = job("a", "echo $RECONCILER_GPUS")
    driver.accept(a, nodes=())
    [(name, report)] = driver.backend.observe().nodes.items()
    assert (name, replace(report, enforces=None, checks=None)) == this_machine()
    driver.start(a, Placement("box", (1,)))
    driver.ends(a)
    assert driver.log(a) == "GPU-1\n"
    monkeypatch.setattr(socket, "gethostname", lambda: "renamed")
    for error in ("", "DRIVER_NOT_LOADED"):
        nvml.break_driver(error)
        driver.accept(nodes=())
        assert list(driver.backend.observe().nodes) == ["box"]


@pytest.mark.parametrize("policy", [Policy("a", "cgpu"), Policy("b", "mig", mig_profiles=("7g.80gb",))])
def test_forget_restores_the_gpus(driver, monkeypatch, tmp_path, policy):
    nvml = install(monkeypatch, tmp_path, machines.two_a100s())
    install_mps(monkeypatch, tmp_path / "bin")
    monkeypatch.setattr(limits, "CGPU_MODULE", tmp_path / "absent")
    before, (name, _) = nvml.gpus[0].state(), this_machine()
    driver.accept(nodes=())
    driver.commit(e.ResetEnded(name, driver.reset_end(driver.reset(policy, node=name), name)))
    assert nvml.gpus[0].state() != before
    driver.backend.forget()
    assert (nvml.gpus[0].state(), nvml.opened) == (before, 0)
