"""The commands that only look, and the rules that all commands share."""

import json

import pytest

from tests.support.cli import doc, job


def test_plan_changes_nothing_and_chains_through_snapshots(lab):
    first, second = lab.top / "first.json", lab.top / "second.json"
    lab.write("a", *(job(f"a{n}") for n in range(4)))
    lab.run("plan", "--after", first)
    assert not lab.state.exists()
    assert lab.json("plan", "--observed", first)["actions"] == []
    lab.write("b", job("b1", "team-b"))
    actions = lab.json("plan", "--observed", first, "--after", second)["actions"]
    assert [(each["type"], each["job"]) for each in actions] == [
        ("stop", "team-a/a3"),
        ("start", "team-b/b1"),
    ]
    assert actions[1]["placements"] == [{"node": "gpu-1", "gpus": [1]}]
    lab.run("plan", "--observed", second, "--detailed-exitcode")


def test_outside_a_repo_a_researcher_is_told_to_log_in(lab):
    for each in lab.repo.glob("*.yaml"):
        each.unlink()
    for command in ("jobs", "whoami"):
        assert "`reconciler login URL`" in lab.run(command, status=1).stderr


def test_plan_reads_a_commit(lab):
    lab.write("jobs", job("committed"))
    lab.commit()
    lab.write("jobs", job("edited"))
    assert lab.json("plan", "--revision", "HEAD")["actions"][-1]["job"] == "team-a/committed"
    assert "not a commit" in lab.run("plan", "--revision", "nope", status=1).stderr


def test_a_snapshot_holds_no_command_env_or_output_and_still_plans_alike(lab):
    hooks = {
        "setup": ["true", "hush-setup"],
        "verify": ["sh", "-c", "echo hush-output; [ $RECONCILER_NODE = gpu-0 ]"],
    }
    lab.write(
        "pools",
        doc("GpuPolicy", "p", schedule="default", hooks=hooks),
        doc("NodePool", "main", nodes=["gpu-*"], gpuPolicy="p"),
    )
    lab.write(
        "jobs",
        job("a1", command="sleep 600 # hush-command", env={"TOKEN": "hush-env"}),
        job("a2", command=["hush-typo"]),
    )
    lab.apply(status=1)
    text = lab.run("snapshot").stdout
    assert "hush" not in text
    assert json.loads(text)["formatVersion"] == 3
    (lab.top / "now.json").write_bytes(text.encode("utf-16"))
    assert lab.json("plan", "--observed", lab.top / "now.json")["actions"] == lab.json("plan")["actions"]


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda text: text[:100], "is not a snapshot"),
        (lambda text: "[]", "is not a snapshot"),
        (lambda text: text.replace('"formatVersion":3', '"formatVersion":99'), "Upgrade"),
        (lambda text: text.replace('"cluster":"lab"', '"cluster":"other"'), "'other'"),
    ],
)
def test_a_bad_snapshot_is_refused_with_the_cause(lab, edit, complaint):
    (lab.top / "bad.json").write_text(edit(lab.run("snapshot").stdout))
    assert complaint in lab.run("plan", "--observed", lab.top / "bad.json", status=1).stderr


def test_nodes_pools_and_labels(lab):
    lab.write(
        "schema", doc("LabelSchema", "keys", keys={"speed": {"type": "quantity", "unit": "gbps"}, "rack": {}})
    )
    lab.write(
        "pools",
        doc("NodePool", "main", nodes=["gpu-0"], labels={"speed": "100gbps"}),
        doc("NodePool", "spot", nodes=["gpu-1"], labels={"speed": "25gbps"}, taints=["spot=true:NoSchedule"]),
    )
    lab.write("jobs", job("a1", constraints="speed gt 40"))
    lab.apply()
    (node,) = lab.json("nodes", "-l", "speed < 40gbps")
    assert {key: node[key] for key in ("name", "pool", "ready", "cordoned", "schedule", "taints")} == {
        "name": "gpu-1",
        "pool": "spot",
        "ready": True,
        "cordoned": False,
        "schedule": "default",
        "taints": ["spot=true:NoSchedule"],
    }
    pools = [(each["name"], each["labels"], each["taints"], each["gpusUsed"]) for each in lab.json("pools")]
    assert pools == [
        ("main", ["speed=100gbps"], [], 1),
        ("spot", ["speed=25gbps"], ["spot=true:NoSchedule"], 0),
    ]
    labels = {each["key"]: each for each in lab.json("labels")}
    assert labels["speed"]["users"] == ["team-a/a1"]
    assert [(each["value"], each["nodes"]) for each in labels["speed"]["values"]] == [
        ("25gbps", ["gpu-1"]),
        ("100gbps", ["gpu-0"]),
    ]
    assert labels["rack"]["unused"]
    assert labels["gpu.schedule"]["type"] == "string"
    assert not labels["speed"]["unused"]
    assert [each["type"] for each in lab.json("events", "--job", "a1")] == ["submit", "start"]
    for command, word in {
        "status": "1 running",
        "nodes": "1/2",
        "pools": "spot",
        "labels": "unused",
        "jobs": "gpu-0[0]",
    }.items():
        assert word in lab.run(command).stdout


def test_with_no_simulated_node_and_no_gpu_a_message_says_what_to_do(lab):
    lab.remove("machines")
    done = lab.run("plan", status=None)
    if done.returncode == 0:
        pytest.skip("this machine has a GPU")
    assert "kind: SimulatedNode" in done.stderr
    assert lab.json("pools")[0]["name"] == "main"


@pytest.mark.parametrize(
    "arguments",
    [
        ["plan", "--nope"],
        ["nope"],
        ["logs"],
        ["logs", "nope"],
        ["jobs", "missing"],
        ["nodes", "-l", "a in"],
        ["explain", "nope"],
    ],
)
def test_every_error_exits_with_1(lab, arguments):
    done = lab.run(*arguments, status=1)
    assert done.stderr
    assert not done.stdout


def test_a_large_plan_is_summarised(lab):
    lab.write("machines", doc("SimulatedNode", "gpu", count=200, gpus=2))
    lab.write("jobs", job("sweep", matrix={"N": list(range(500))}))
    text = lab.run("plan").stdout
    assert len(text.splitlines()) < 100
    assert text.endswith(
        "Plan: 400 jobs to start, 0 to stop, 0 nodes to drain, 200 to update; 100 jobs waiting.\n"
    )
    assert all(f"sweep-n-{n}" in lab.run("plan", "--full").stdout for n in (399, 499))
