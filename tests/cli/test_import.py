"""`import`, from the output of the other commands."""

import json
import shutil
import subprocess
from contextlib import closing

import pytest

from tests.support.cli import PROJECT, doc, job
from tests.support.fleet import LiveFleet


def test_a_running_cluster_is_taken_over_and_handed_back(lab):
    log = lab.top / "hooks.log"
    hooks = {name: ["sh", "-c", f"echo {name} >> '{log}'"] for name in ("setup", "reset")}
    pool = doc("NodePool", "main", nodes=["gpu-*"], gpuPolicy="linked", taints=["spot=true:NoExecute"])
    lab.write("pools", doc("GpuPolicy", "linked", schedule="topology", hooks=hooks), pool)
    lab.write("jobs", job("train", tolerations=["spot"], env={"TOKEN": "hunter2"}))
    lab.apply()
    ran, out = log.read_text(), lab.top / "out"
    importing = lab.start("import", "-", "-C", out, "-o", "json", stdin=subprocess.PIPE)
    answer = json.loads(importing.communicate(lab.run("snapshot").stdout)[0])
    assert (answer["cluster"], answer["pools"], answer["nodes"], answer["jobs"]) == ("lab", 1, 2, 1)
    assert {each["code"] for each in lab.json("validate", out)["diagnostics"]} == {"placeholder"}
    for repo in (out, lab.repo):
        assert lab.json("plan", repo)["actions"] == []
        lab.apply(repo)
    train = lab.jobs()["team-a/train"]
    assert (train["state"], train["attempt"], log.read_text()) == ("running", 1, ran)


def test_our_listing_of_pools_comes_back_the_same(lab):
    lab.write("cluster", doc("Cluster", "lab", policyLabels={"schedule": "x/mode", "placement": "x/fill"}))
    spec = {"labels": {"id": "007"}, "taints": ["a:NoSchedule"], "gpuPolicy": "iso", "quotaGroup": "big"}
    policy = doc("GpuPolicy", "iso", schedule="cgpu", placement="spread")
    lab.write("pools", policy, doc("NodePool", "main", nodes=["gpu-*"], **spec), doc("NodePool", "base"))
    lab.write("projects")
    pools, source, out = lab.json("pools"), lab.top / "pools.json", lab.top / "out"
    source.write_text(json.dumps(pools))
    assert "names no nodes" in lab.run("import", source, out).stderr
    lab.run("validate", "--strict", out)
    assert lab.json("plan", out)["blocked"] == []
    assert lab.json("pools", out) == [
        pools[0],
        pools[1] | {"nodes": 1, "gpus": 2, "otherSchedules": {"default": 1}},
    ]


@pytest.mark.parametrize("source", ["pools", "response"])
def test_a_listing_s_stand_ins_cannot_take_over_the_cluster(lab, source):
    lab.write("machines", doc("SimulatedNode", "gpu", count=1, gpus=2))  # too few for the mass-removal guard
    lab.write("jobs", job("train"))
    lab.apply()
    listing, out = lab.json("pools"), lab.top / "lab"
    if source == "response":
        listing = {"data": [{"properties": {"name": "lab", "clustertype": "local", "nodepools": listing}}]}
    (lab.top / "pools.json").write_text(json.dumps(listing))
    assert lab.json("import", lab.top / "pools.json", out)["cluster"] == "lab-draft"
    assert "belongs to cluster 'lab'" in lab.apply(out, status=1)["error"]
    assert lab.states() == {"team-a/train": "running"}


def test_a_listing_s_stand_ins_are_refused_by_a_server(tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.serve()
        fleet.apply()
        (tmp_path / "pools.json").write_text('[{"name": "main", "labels": []}]')
        warnings = fleet.json("import", tmp_path / "pools.json", tmp_path / "out", "--name", "lab")[
            "warnings"
        ]
        assert any("local cluster named 'lab'" in each for each in warnings)
        assert "backend is local" in fleet.apply(tmp_path / "out", status=1)["error"]


def test_the_source_may_lie_in_the_folder(lab):
    for path in lab.repo.iterdir():
        path.unlink()
    shutil.copy(PROJECT / "tests/repo/importing/nodes.yaml", lab.repo)
    assert "Imported prod: 2 pools, 4 nodes" in lab.run("import", "nodes.yaml", "--name", "prod").stdout
    lab.run("validate", "--strict")
    assert {each["type"] for each in lab.json("plan")["actions"]} == {"relabel"}
    assert "nothing is overwritten" in lab.run("import", "nodes.yaml", status=1).stderr
