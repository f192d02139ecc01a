"""Working folders move between real agents, each in its own network namespace, through a server that speaks TLS."""

import subprocess
import time
from contextlib import closing

import pytest

from tests.support.cli import COMMAND, doc, eventually, job
from tests.support.fleet import LiveFleet, project

NODES = ("gpu-0", "gpu-1")
TRAIN = """
trap 'echo "saved on $RECONCILER_NODE" >> checkpoint; exit' TERM
[ -e weights ] || { head -c $SIZE /dev/zero > weights; echo end >> weights; chmod 640 weights; }
[ -e sparse ] || { truncate -s 30G sparse; ln sparse linked; ln -s /usr/bin/env python; }
touch "began-$RECONCILER_ATTEMPT"
sleep 600 & wait
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with closing(LiveFleet(tmp_path_factory.mktemp("moves"))) as fleet:
        fleet.write("projects", project("team-a", members=["ann"]))
        fleet.serve(fleet.repo, "--tls")
        for name in NODES:
            fleet.agent(name, isolated=True)
        yield fleet


class Training:
    """A job that saves when it is stopped. It begins on gpu-0."""

    def __init__(self, fleet, name):
        self.fleet, self.name = fleet, name

    def submit(self, size, *, from_folder=None):
        self.drain("gpu-1")
        self.fleet.until("nodes", "cordoned", {"gpu-0": False, "gpu-1": True})
        if from_folder:
            flags = ["-d", "-p", "team-a", "-g", "1", "--name", self.name, "--env", f"SIZE={size}"]
            words = [*COMMAND, "run", *flags, "--", "sh", "train.sh"]
            subprocess.run(words, cwd=from_folder, env=self.fleet.env, check=True)
        else:
            self.fleet.write("jobs", job(self.name, command=TRAIN, env={"SIZE": size}, checkpointEvery="1s"))
        return self.began(1, "gpu-0")

    def drain(self, node):
        self.fleet.write("nodes", doc("Node", node, state="drained"))

    def work(self, node):
        return self.fleet.agent_dir(node) / "work" / "team-a"

    def began(self, attempt, node):
        return eventually(lambda: next(self.work(node).glob(f"{self.name}.*/began-{attempt}"), None)).parent

    def events(self):
        return [each["message"] for each in self.fleet.get("events", job=f"team-a/{self.name}")]


def test_an_uploaded_job_keeps_its_checkpoint_through_a_drain_and_on_the_way_back(fleet, tmp_path):
    (tmp_path / "train.sh").write_text(TRAIN)
    (tmp_path / "checkpoint").write_text("uploaded\n")
    training = Training(fleet, "there-and-back")
    first = training.submit("1K", from_folder=tmp_path)
    training.drain("gpu-0")
    second = training.began(2, "gpu-1")
    assert (second / "checkpoint").read_text() == "uploaded\nsaved on gpu-0\n"
    old, new = ((folder / "weights").stat() for folder in (first, second))
    assert (new.st_mode, new.st_mtime) == (old.st_mode, pytest.approx(old.st_mtime, abs=1e-3))
    assert str((second / "python").readlink()) == "/usr/bin/env"
    assert (second / "sparse").samefile(second / "linked") and (second / "sparse").stat().st_size == 30 << 30

    (second / "began-1").unlink()
    training.drain("gpu-1")
    assert training.began(3, "gpu-0") == first
    assert (first / "checkpoint").read_text() == "uploaded\nsaved on gpu-0\nsaved on gpu-1\n"
    assert not (first / "began-1").exists()
    assert list(first.parent.glob("there-and-back.*")) == [first]
    assert "its working folder has moved from gpu-1" in training.events()
    fleet.run("cancel", "team-a/there-and-back")


def test_kill_9_of_either_agent_or_the_server_in_the_middle_of_a_move_loses_nothing(fleet):
    training = Training(fleet, "killed")
    training.submit("100M")
    seen = set()

    def until_another_try_is_in_the_large_file():
        deadline = time.monotonic() + 60
        while not (found := set(training.work("gpu-1").glob(".incoming/*/*/weights")) - seen):
            assert time.monotonic() < deadline
            time.sleep(0.002)
        seen.update(found)

    training.drain("gpu-0")
    for victim in (fleet.agents["gpu-0"], fleet.server, fleet.agents["gpu-1"]):
        until_another_try_is_in_the_large_file()
        victim.kill()
        if victim is fleet.agents["gpu-0"]:
            eventually(lambda: "from gpu-0; trying again" in fleet.views("jobs")["killed"]["reason"])
        assert not list(training.work("gpu-1").glob("killed.*"))
        victim.start()

    moved = training.began(2, "gpu-1")
    assert (moved / "checkpoint").read_text() == "saved on gpu-0\n"
    assert (moved / "weights").read_bytes() == bytes(100 << 20) + b"end\n"
    eventually(lambda: not list(training.work("gpu-1").glob(".incoming/*")))
    assert training.events().count("its working folder has moved from gpu-0") == 1
