"""`after`, `cron`, a window and a reservation, through a restart of the server and the loss of its state."""

import sys
from contextlib import closing

import pytest

from tests.support.cli import doc, eventually
from tests.support.fleet import LiveFleet
from tests.support.kube import OURS, job

pytestmark = pytest.mark.xdist_group("kubernetes")

# The real command, on a calendar whose minute is a second.
IN_A_HURRY = """
from reconciler import calendars
from reconciler.cli.main import main

real = calendars._next_time
calendars._next_time = lambda cron, zone, after: real(cron, zone, after * 60) / 60
main()
"""


def test_they_work_and_outlast_the_server_and_its_state(plane, kubelet, tmp_path, monkeypatch):
    kubelet.add_node("gpu-0")
    monkeypatch.setenv("KUBECONFIG", str(plane.config))
    command, runs, go = [sys.executable, "-c", IN_A_HURRY], tmp_path / "runs", tmp_path / "go"
    upgraded, both = tmp_path / "upgraded", {"gpus": 2}
    waits = f"until [ -e {go} ]; do sleep 0.05; done"
    ticks = f"echo >> {runs}; n=$(wc -l < {runs}); echo $n; case $n in 2) {waits};; 5) exec sleep 600;; esac"

    def upgrade(cron, duration):
        rollout = {"window": {"cron": cron, "duration": duration}}
        maintenance = {"id": "1", "run": ["touch", str(upgraded)]}
        fleet.write(
            "pools", doc("NodePool", "main", nodes=["gpu-*"], maintenance=maintenance, rollout=rollout)
        )

    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.write("projects", doc("Project", "team-a"), doc("Project", "team-b", quota=2))
        fleet.write(
            "jobs",
            doc("Reservation", "paper", project="team-a", gpus=2, start="2020-01-01", end="2900-01-01"),
            job("other", project="team-b", resources=both),
            job("prep", command=waits, resources={}),
            job("train", resources=both, after="prep"),
            job("tick", command=ticks, resources={}, cron="* * * * *"),
        )
        fleet.serve(fleet.repo, "--kubernetes", command=command)
        fleet.until_states(other="running", prep="running")
        upgrade("0 0 29 2 *", "1s")
        fleet.server.says("waits for its window")
        eventually(lambda: runs.exists() and len(runs.read_text()) == 2)

        fleet.server.stop()
        plane.delete(f"{OURS}/configmaps")
        fleet.server.start(command).says("listening on")
        before = fleet.until_states(other="running", prep="running", train="pending")
        go.touch()
        found = fleet.until_states(train="running", other="pending")
        assert (before["train"]["attempt"], found["other"]["attempt"]) == (0, 1)
        fleet.until("jobs", "attempt", {"tick": 5})
        logs = [fleet.run("logs", "tick", "--attempt", each).stdout for each in (1, 4)]
        assert logs == ["1\n", "4\n"] and not upgraded.exists()

        upgrade("* * * * *", "1h")
        eventually(upgraded.exists)
