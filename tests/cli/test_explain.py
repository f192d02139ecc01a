"""Why is my job waiting?"""

import re

import pytest

from tests.support.cli import doc, job


@pytest.fixture
def explain(lab):
    """Explains on the state that the repo's plan would leave."""

    def run(name):
        after = lab.top / "after.json"
        lab.run("plan", "--after", after, *(["--observed", after] if after.exists() else []))
        return lab.json("explain", name, "--observed", after)

    return run


def spot_lab(lab):
    lab.write(
        "machines",
        doc("SimulatedNode", "gpu", count=12, gpus=2, memory="64Gi"),
        doc("SimulatedNode", "big", gpus=8, memory="1Ti"),
    )
    lab.write(
        "pools",
        doc("NodePool", "main", nodes=["gpu-*"]),
        doc("NodePool", "spot", nodes=["big"], taints=["spot=true:NoSchedule"]),
    )


def test_every_time_is_on_the_clusters_clock_and_a_matrix_is_not_called_missing(lab):
    lab.env["TZ"] = "America/New_York"
    lab.write("cluster", doc("Cluster", "lab", timeZone="Asia/Tokyo"))
    lab.write("jobs", job("nightly", cron="0 2 * * *", matrix={"N": [1, 2]}))
    lab.apply()
    for command in (["explain", "nightly-n-1"], ["explain", "gpu-0"], ["status"]):
        assert set(re.findall(r" \d\d:\d\d(?::\d\d)?(.{0,4})", lab.run(*command).stdout)) == {" JST"}
    said = lab.run("explain", "nightly", status=1).stderr
    assert "'nightly' is a matrix" in said and "team-a/nightly-n-1, team-a/nightly-n-2" in said


def test_it_counts_what_ruled_each_node_out_and_offers_the_smallest_changes(lab, explain):
    spot_lab(lab)
    lab.write("jobs", job("a1", constraints="mem-gb gt 128"))
    found = explain("a1")
    assert found["ruledOut"] == [
        {"cause": "not `mem-gb gt 128`", "nodes": 12},
        {"cause": "tainted `spot=true:NoSchedule`", "nodes": 1},
    ]
    assert found["suggestions"] == [
        "drop `mem-gb gt 128`: 12 nodes have 64",
        "tolerate the taint `spot=true`: 1 node could take it",
    ]
    assert "12 nodes have 64" in lab.run("explain", "a1", "--observed", lab.top / "after.json").stdout


@pytest.mark.parametrize(
    ("spec", "suggestion"),
    [
        ({"resources": {"gpus": 16}}, "ask for `gpus: 2`"),
        ({"resources": {"gpus": 1, "memory": "2Ti"}}, "ask for `memory: 64Gi`"),
        ({"resources": {"gpuMemory": "8Gi"}}, "ask for whole GPUs, with `gpus` alone"),
        ({"replicas": 99}, "ask for `replicas: 24`"),
        ({"preemptible": False, "resources": {"gpus": 2}}, "set `preemptible: true`"),
        (
            {"resources": {"gpus": 16}, "constraints": "gpu-count gt 4"},
            "tolerate the taint `spot=true`: 1 node could take it, and ask for `gpus: 8`",
        ),
        ({"suspend": True}, "remove `suspend: true`"),
    ],
)
def test_suggestions(lab, explain, spec, suggestion):
    spot_lab(lab)
    lab.write("jobs", job("a1", **spec))
    assert suggestion in explain("a1")["suggestions"]


def test_it_shows_the_standing_who_is_ahead_and_what_a_priority_would_displace(lab, explain):
    lab.write("jobs", *(job(f"a{n}") for n in range(1, 6)), *(job(f"b{n}", "team-b") for n in range(1, 3)))
    found = explain("a5")
    assert found["standings"] == [
        {"name": "team-a", "group": "default", "used": 2, "quota": 1, "fairShare": 2, "limit": None}
        | {"pastUse": None, "weightFactor": 1, "promised": 0, "stopping": 0}
    ]
    assert found["ahead"] == ["team-a/a3", "team-a/a4"]
    assert found["ruledOut"] == [{"cause": "too busy for 1 GPU", "nodes": 2}]
    assert found["suggestions"] == ["set `priority: 1`, which displaces team-a/a2"]


def test_a_limit_is_named(lab, explain):
    lab.write("projects", doc("Project", "team-a", quota=1, limit=1))
    lab.write("jobs", job("a1"), job("a2"))
    found = explain("a2")
    assert "past its limit" in found["job"]["reason"]
    assert "raise the limit of team-a to 2" in found["suggestions"]


def test_a_node_shows_where_each_label_came_from_and_what_runs_on_each_gpu(lab):
    lab.write("cluster", doc("Cluster", "lab", labels={"site": "eu", "tier": "c"}))
    lab.write("machines", doc("SimulatedNode", "gpu", count=1, gpus=2, labels={"env": "torch"}))
    lab.write(
        "pools",
        doc("GpuPolicy", "halves", schedule="share"),
        doc("NodePool", "base", labels={"tier": "b"}),
        doc("NodePool", "main", nodes=["gpu-*"], extends="base", gpuPolicy="halves"),
        doc("Node", "gpu-0", labels={"rack": "r1"}, disabledGpus=[0]),
    )
    lab.write("jobs", job("a1", resources={"gpuMemory": "20Gi"}))
    lab.apply()
    found = lab.json("explain", "gpu-0")
    origins = {each["key"]: (each["origin"], *each["overrides"]) for each in found["labels"]}
    assert {key: origins[key] for key in ("gpu-count", "env", "site", "tier", "rack", "gpu.schedule")} == {
        "gpu-count": ("detected",),
        "env": ("the agent's labels",),
        "site": ("Cluster lab",),
        "tier": ("NodePool base", "c from Cluster lab"),
        "rack": ("Node gpu-0",),
        "gpu.schedule": ("GpuPolicy halves",),
    }
    assert [(each["unusable"], each["jobs"]) for each in found["gpus"]] == [
        ("disabled in the repo", []),
        (None, [{"job": "team-a/a1", "share": 0.25, "profile": None}]),
    ]
    assert "team-a/a1 (25%)" in lab.run("explain", "gpu-0").stdout
    assert [each["type"] for each in lab.json("explain", "a1")["events"]][-1] == "start"

    lab.write("more", job("new", resources={"gpuMemory": "70Gi"}))
    assert "is not applied yet. It would be pending" in lab.run("explain", "new").stdout
