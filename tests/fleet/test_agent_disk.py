"""An agent whose disk fills up, on a small one of its own."""

import subprocess
from contextlib import closing

import psutil
import pytest

from tests.support.cli import eventually, job
from tests.support.fleet import LiveFleet


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "agents" / "gpu-0"
    folder.mkdir(parents=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("this user may not mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def fleet(small_disk, tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        yield fleet


def test_jobs_run_on_stops_get_through_and_new_jobs_go_elsewhere(fleet, small_disk):
    def noting(name, then):
        return job(name, resources={}, command=f"echo $$ > {fleet.top}/{name}; {then}")

    def pid(name):
        path = fleet.top / name
        return int(eventually(lambda: path.exists() and path.read_text()))

    stays = noting("stays", "while echo output; do sleep 0.1; done")
    ends = noting("ends", f"until [ -e {fleet.top}/go ]; do sleep 0.1; done; exit 3")
    fleet.write("jobs", stays, ends, noting("goes", "exec sleep 600"))
    fleet.serve(fleet.repo)
    agent = fleet.agent("gpu-0")
    pids = {name: pid(name) for name in ("stays", "ends", "goes")}

    # A running agent may find the disk full on a write of its own, and then `new` is never sent to it.
    with agent.paused():
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(1 << 20))
        fleet.write("more", job("new", resources={}))
        fleet.until("jobs", "attempt", {"new": 1})
    fleet.until("nodes", "ready", {"gpu-0": False})
    fleet.agent("gpu-1")
    assert fleet.until("jobs", "attempt", {"new": 2})["new"]["placements"][0]["node"] == "gpu-1"
    agent.kill()
    agent.start().says("No space left")
    fleet.write("jobs", stays, ends)
    eventually(lambda: not psutil.pid_exists(pids["goes"]))
    (fleet.top / "go").touch()
    eventually(lambda: not psutil.pid_exists(pids["ends"]))

    (small_disk / "filler").unlink()
    fleet.until("nodes", "ready", {"gpu-0": True})
    found = fleet.until_states(stays="running", ends="failed")
    assert (found["ends"]["exitCode"], found["stays"]["attempt"]) == (3, 1)
    assert psutil.pid_exists(pids["stays"])
    eventually(lambda: "goes" not in fleet.views("jobs"))
