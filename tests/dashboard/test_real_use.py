"""A simulated load, from the node through the recorder to the commands and the metrics."""

import re
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.dashboard.test_http import promtool
from tests.support.cli import doc, eventually, job
from tests.support.dashboard import client_of
from tests.support.fleet import LiveFleet

LOAD = [
    {"jobs": "train", "utilisation": "90%", "gpuMemory": "8Gi"},
    {"jobs": "notebook", "utilisation": "0%"},
]
LEVELS = {"team-a/train": 0.9, "team-b/notebook": 0, "team-b/unseen": None}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with closing(LiveFleet(tmp_path_factory.mktemp("served"))) as fleet:
        fleet.write("machines", doc("SimulatedNode", "gpu", count=1, gpus=4, load=LOAD))
        fleet.write("jobs", job("train"), job("notebook", "team-b"), job("unseen", "team-b"))
        fleet.serve(fleet.repo, "--local")
        fleet.until_states(train="running", notebook="running", unseen="running")
        eventually(lambda: all(each["measuredHours"] for each in fleet.get("usage")["projects"]))
        yield fleet


def test_top_and_usage_agree_with_the_load_for_a_user_and_with_no_server(fleet):
    for where in (["--token", fleet.token("user", "ann")], ["--server", ""]):
        jobs = fleet.json("top", *where)["jobs"]
        assert {each["job"]: each["utilisation"] for each in jobs} == LEVELS
        assert all(each["simulated"] and each["memory"] for each in jobs)
        busy, idle = fleet.json("usage", *where)["projects"]
        assert busy["busyHours"] == pytest.approx(0.9 * busy["simulatedHours"], rel=1e-3)
        assert idle["busyHours"] == 0 < idle["measuredHours"] <= idle["gpuHours"] / 2
    assert re.search(r"Attempt 1 \(simulated\)\n.*\n  █+  90% busy", fleet.run("top", "train").stdout)
    assert "there is no job" in fleet.run("top", "trian", status=1).stderr


def test_the_metrics_are_by_node_and_project(fleet):
    with client_of(fleet, fleet.token("read")) as client:
        text = eventually(lambda: "node_busy" in (text := client.get("/metrics").text) and text)
    promtool("check", "metrics", input=text)
    found = {
        (each.name.removeprefix("reconciler_"), each.labels.get("node") or each.labels["project"]): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
        if each.labels.get("simulated") == "true"
    }
    assert (found["node_busy_gpus", "gpu-0"], found["node_measured_gpus", "gpu-0"]) == (0.9, 3)
    assert (found["project_busy_gpus", "team-a"], found["project_measured_gpus", "team-b"]) == (0.9, 1)
    assert (
        found["project_busy_gpu_seconds_total", "team-a"]
        > found["project_busy_gpu_seconds_total", "team-b"]
        == 0
    )
    assert "train" not in text
