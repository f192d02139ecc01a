"""The researcher's commands on real kubelets, with the roles that we ship: through a server, and without one."""

import os
import socket
import subprocess
from contextlib import closing

import pytest

from tests.support.cli import COMMAND, doc, eventually
from tests.support.fleet import LiveFleet, quiet_port
from tests.support.kube import LEASE, OURS
from tests.support.kube_cluster.images import IMAGE, USER_IMAGE
from tests.support.terminal import Terminal
from tests.support.uploads import write_files

pytestmark = pytest.mark.xdist_group("kubelet")
K = "--kubernetes"
CLAIMS = f"{OURS}/persistentvolumeclaims"
WITH_CLAIMS = doc("Cluster", "lab", kubernetes={"folderClaims": {"size": "1Gi", "storageClassName": "work"}})
ODD_NAME = "-a 'b' $(c)\n*"

TRAIN = """#!/bin/sh
echo "$RECONCILER_NODE" >>visited
echo "edited on $RECONCILER_NODE" >>notes
nc -ll -p $PORT_ECHO -e cat &
echo "attempt $RECONCILER_ATTEMPT is up"
exec sleep 600
"""


def add_volume(plane, name, path, node=""):
    """In the place of a provisioner. Both nodes see the tests' temporary folders."""
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "work",
        "capacity": {"storage": "1Gi"},
        "hostPath": {"path": str(path), "type": "DirectoryOrCreate"},
    }
    if node:
        only_there = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": [only_there]}]}}
    plane.post("/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec})


def in_folder(lab, folder, *arguments, status=0):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=folder,
        env=lab.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def test_a_members_job_keeps_its_folder_through_a_drain_and_a_failover(plane, tmp_path, monkeypatch):
    def is_up(attempt):
        return f"attempt {attempt} is up" in fleet.run("logs", "train", status=None).stdout

    data = os.urandom(1 << 20)
    code = write_files(
        tmp_path / "code", {"train": TRAIN, "notes": "sent\n", f"sub/{ODD_NAME}": data, "none": ""}
    )
    (code / "train").chmod(0o755)
    (code / "data").symlink_to("/mnt/data")
    for at in range(2):
        add_volume(plane, f"shared-{at}", tmp_path / f"volume-{at}")
    monkeypatch.setenv("KUBECONFIG", str(plane.config))
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.write("cluster", WITH_CLAIMS)
        fleet.write("pools", doc("NodePool", "main", nodes=["n*"]))
        fleet.write("projects", doc("Project", "team-a", members=["ann"]))
        fleet.serve(fleet.repo, K).says("is applied")
        fleet.env["RECONCILER_TOKEN"] = fleet.token("user", "ann")
        flags = ["--name", "train", "-g", 1, "-i", USER_IMAGE, "--port", "echo"]
        assert in_folder(fleet, code, "run", "-d", *flags, "--", "./train").stdout == "team-a/train\n"
        with Terminal(fleet, "run", "-i", IMAGE, "-it", cwd=code) as terminal:
            terminal.shows("# ")
            terminal.type("echo $(cat notes) $(stty size); exit 3\n")
            terminal.shows("sent 30 100")
            assert terminal.status() == 3
        eventually(lambda: is_up(1))
        first = fleet.run("exec", "train", "--", "echo $RECONCILER_NODE; exit 4", status=4).stdout.strip()

        fleet.write("nodes", doc("Node", first, state="drained"))
        eventually(lambda: is_up(2))
        pod = plane.job_pods("Running")["team-a/train", 0]
        second = pod["spec"]["nodeName"]
        assert second != first and "without its working folder" not in fleet.run("events").stdout

        with Terminal(fleet, "exec", "train") as terminal:
            terminal.type("echo $((6 * 7)); sleep 601\n")
            terminal.shows("42")
            fleet.server.kill()
        plane.patch(LEASE, {"spec": {"leaseDurationSeconds": 1}})  # to spare the test its wait
        fleet.server.start().says("listening on")
        assert "sleep 601" not in fleet.run("exec", "train", "--", "ps").stdout
        forward = fleet.daemon("forward", "port-forward", "train", port := quiet_port(), *server_flags(fleet))
        forward.says(str(port))
        with socket.create_connection(("127.0.0.1", port)) as peer:
            peer.sendall(b"hello\n")
            assert peer.makefile().readline() == "hello\n"
        assert plane.job_pods("Running")["team-a/train", 0]["metadata"]["uid"] == pod["metadata"]["uid"]

        fleet.run("cancel", "train")
        fleet.until_states(train="cancelled")
        eventually(lambda: not plane.job_pods("Running"))
        fleet.run("cp", "train:", out := tmp_path / "out")
    assert (out / "visited").read_text().split() == [first, second]
    assert (out / "notes").read_text() == f"sent\nedited on {first}\nedited on {second}\n"
    assert ((out / "sub" / ODD_NAME).read_bytes(), (out / "none").read_bytes()) == (data, b"")
    assert str((out / "data").readlink()) == "/mnt/data" and len(list(out.iterdir())) == 6


def server_flags(fleet):
    return ["--server", fleet.url, "--token", fleet.env["RECONCILER_TOKEN"]]


def test_with_no_server_a_gang_gets_its_folder_and_keeps_it_when_claims_are_turned_on(lab, plane, tmp_path):
    code = write_files(tmp_path / "code", {"count": "sent\n"})
    lab.write("pools", doc("NodePool", "main", nodes=["n0"]))
    lab.apply(K)
    script = "echo x >>count; until [ $(wc -l <count) -gt $((2 * RECONCILER_ATTEMPT)) ]; do sleep 0.1; done"
    flags = [K, "--name", "gang", "-p", "team-a", "--replicas", 2, "-i", USER_IMAGE]
    assert in_folder(lab, code, "run", *flags, "--", f"{script}; head -n 1 count").stdout == "sent\n"

    lab.write("cluster", WITH_CLAIMS)
    lab.apply(K)
    lab.run("retry", "gang", K)
    lab.run("wait", "gang", K)
    lab.run("cp", "gang:count", tmp_path, K)
    assert (tmp_path / "count").read_text().split() == ["sent", "x", "x", "x", "x"]
    assert plane.items(CLAIMS) == []
    mounted = [
        each.get("hostPath", {}).get("path", "")
        for each in plane.job_pods()["team-a/gang", 0]["spec"]["volumes"]
    ]
    assert {path.rpartition("/")[2] for path in mounted if path} == {
        "work",
        "marks",
    }  # never the folder around them
