"""A writer killed before each of its effects in turn, and a reader that races a writer."""

import itertools
import multiprocessing
import os
import signal
import sys

import pytest

from reconciler.backends.local import LocalBackend
from reconciler.model import events as e
from reconciler.model.policy import Policy
from reconciler.model.records import Placement
from tests.backends.harness import BackendDriver, job, machines

EFFECTS = {"os.rename", "os.link", "os.mkdir", "os.rmdir", "subprocess.Popen"}
FORK = multiprocessing.get_context("fork")
STRIDE = 4


def connect(folder):
    return LocalBackend(folder / "state", "lab", machines("n0", "n1"))


def play(folder):
    """A reset and then a gang. Like the real loop, it goes by the records alone."""
    gang = job("a", f"echo rank $NODE_RANK >>{folder}/trace; exit 7", replicas=2)
    driver = BackendDriver(connect(folder))
    with driver.backend.lease():
        driver.accept(gang)
        if not driver.records().nodes:
            driver.reset(Policy("p", setup=("sh", "-c", f"echo setup >>{folder}/trace")))
        if order := driver.records().nodes["n0"].order:
            driver.commit(
                e.ResetEnded("n0", driver.reset_end(order)), e.Relabelled("n0", "p", {"k": "v"}, ())
            )
        if not driver.records().jobs:
            driver.start(gang, Placement("n1", (0,)), Placement("n0", (0,)))
        if driver.records().jobs[gang.id].attempt:
            code = sum(end.exit_code for end in driver.ends(gang))
            driver.commit(e.Ended(gang.id, 1, "failed", "finish", 0.0, code))
        driver.backend.wait(0)


def play_until_killed(folder, survived):
    count = itertools.count()

    def die_before_an_effect(event, _):
        if event in EFFECTS and next(count) == survived:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die_before_an_effect)
    play(folder)


@pytest.mark.parametrize("first", range(STRIDE))
def test_killed_before_any_effect_a_rerun_ends_the_same(tmp_path, first):
    for survived in itertools.count(first, STRIDE):
        folder = tmp_path / str(survived)
        folder.mkdir()
        writer = FORK.Process(target=play_until_killed, args=(folder, survived))
        writer.start()
        writer.join()
        play(folder)
        observed = connect(folder).observe()
        assert sorted((folder / "trace").read_text().splitlines()) == ["rank 0", "rank 1", "setup"]
        assert (observed.records.jobs["p/a"].exit_code, observed.records.counters.serial) == (14, 6)
        assert observed.nodes["n0"].carried_labels == {"k": "v"}
        assert not any(report.replicas or report.reset for report in observed.nodes.values())
        if writer.exitcode != -signal.SIGKILL:
            break
    assert (writer.exitcode, survived > 20) == (0, True)


def test_a_reader_beside_a_writer_never_misreads_a_replica(tmp_path):
    def write():
        for _ in range(15):
            driver, a = BackendDriver(connect(tmp_path)), job("a", "exit 7")
            with driver.backend.lease():
                driver.run(a)
                driver.acknowledge(a)

    writer, seen, serials = FORK.Process(target=write), set(), [0]
    writer.start()
    while writer.is_alive():
        observed = connect(tmp_path).observe()
        serials.append(observed.records.counters.serial)
        seen |= {(each.state, each.exit_code) for each in observed.nodes["n0"].replicas}
        assert all(each.serial <= serials[-1] for each in observed.nodes["n0"].replicas)
    assert (writer.exitcode, serials) == (0, sorted(serials))
    assert seen and seen <= {("running", None), ("exited", 7)}
