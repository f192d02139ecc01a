"""A change on its way from a branch to the cluster."""

import json
import re
from pathlib import Path

import pytest

from tests.support.cli import doc, job
from tests.support.golden import assert_golden

GOLDEN = Path(__file__).parent / "golden"


def pool(**spec):
    return doc("NodePool", "main", **{"nodes": ["gpu-*"], "labels": {"gpu-type": "a100"}} | spec)


def busy_lab(lab):
    lab.write("pools", pool())
    lab.write("jobs/a", job("a1", constraints="gpu-type=a100"), job("a2"), job("a3"))
    lab.write("jobs/b", job("b1", "team-b"), job("b2", "team-b"), job("b3", "team-b"))
    lab.commit()


def quota_change(lab):
    lab.write("projects", doc("Project", "team-a", quota=1), doc("Project", "team-b", quota=3))


def policy_change(lab):
    lab.write("pools", doc("GpuPolicy", "linked", schedule="topology"), pool(gpuPolicy="linked"))


def label_rename(lab):
    lab.write("pools", pool(labels={"accelerator": "a100"}))


def test_a_pull_request_from_branch_to_apply(lab):
    busy_lab(lab)
    lab.apply()
    lab.git("switch", "--quiet", "--create", "more-quota")
    quota_change(lab)
    lab.commit()
    lab.run("validate", "--base", "main", "--strict")
    (lab.top / "now.json").write_text(lab.run("snapshot").stdout)
    comment = lab.run("plan", "--base", "main", "--observed", lab.top / "now.json", "-o", "markdown").stdout
    assert "| `team-a/a2` | 1 | 0 | `reclaim for team-b/b3` | `waits` |" in comment
    lab.git("switch", "--quiet", "main")
    lab.git("merge", "--quiet", "--no-ff", "--no-edit", "more-quota")
    assert [(each["type"], each["job"]) for each in lab.apply()["actions"]] == [
        ("stop", "team-a/a2"),
        ("start", "team-b/b3"),
    ]
    assert lab.json("status")["applied"]["commit"] == lab.git("rev-parse", "HEAD")


@pytest.mark.parametrize("change", [quota_change, policy_change, label_rename])
@pytest.mark.parametrize(("output", "suffix"), [("markdown", "md"), ("text", "txt")])
def test_golden_plans(lab, change, output, suffix):
    busy_lab(lab)
    path = lab.top / "now.json"
    lab.run("plan", "--after", path)
    snapshot = json.loads(path.read_text())
    snapshot["at"] += 12 * 3600
    path.write_text(json.dumps(snapshot))
    change(lab)
    text = lab.run("plan", "--base", "main", "--observed", path, "-o", output).stdout
    text = re.sub(r"(commit|base) [0-9a-f]{8}", r"\1 1234abcd", text.replace(str(lab.state), "STATE"))
    assert_golden(GOLDEN / f"{change.__name__}.{suffix}", text)


def test_validate_with_a_base_warns_of_a_stranded_job(lab):
    busy_lab(lab)
    label_rename(lab)
    (found,) = lab.json("validate", "--base", "main", "--strict", status=1)["diagnostics"]
    assert (found["code"], found["file"]) == ("stranded", "jobs/a.yaml")


def test_a_branch_behind_main_is_planned_as_merged(lab):
    busy_lab(lab)
    lab.git("branch", "late")
    lab.write("jobs/c", job("merged", resources={}))
    lab.write("jobs/b", job("b1", "team-b", priority=1), job("b2", "team-b"), job("b3", "team-b"))
    lab.commit()
    lab.git("switch", "--quiet", "late")
    lab.write(
        "jobs/b",
        job("b1", "team-b"),
        job("b2", "team-b"),
        job("b3", "team-b"),
        job("new", "team-b", resources={}),
    )
    plan = lab.json("plan", "--base", "main", "--offline")
    assert [(each["type"], each["job"]) for each in plan["actions"]] == [("start", "team-b/new")]
    assert [(each["name"], each["change"]) for each in plan["changes"]] == [("team-b/new", "added")]
    assert "behind main" in plan["warnings"][0]

    lab.write("jobs/b", job("b1", "team-b", priority=2), job("b2", "team-b"), job("b3", "team-b"))
    assert "jobs/b.yaml" in lab.json("plan", "--base", "main", "--offline", status=1)["error"]


def test_a_base_that_does_not_load_is_a_warning(lab):
    (lab.repo / "broken.yaml").write_text("kind: [")
    lab.commit()
    lab.remove("broken")
    assert "doesn't load" in lab.json("plan", "--base", "main", "--offline")["warnings"][0]
    lab.run("validate", "--base", "main")
    assert "not a commit" in lab.run("plan", "--base", "nope", "--offline", status=1).stderr


def test_offline_with_no_nodes_at_all_lists_the_changes(lab):
    lab.remove("machines")
    busy_lab(lab)
    policy_change(lab)
    quota_change(lab)
    lab.write("jobs/a", job("a1", constraints="gpu-type=a100", env={"KEY": "hush"}), job("a2"))
    plan = lab.json("plan", "--base", "main", "--offline", "--detailed-exitcode", status=2)
    assert [(each["kind"], each["name"], each["disruption"]) for each in plan["changes"]] == [
        ("pool", "main", "each of its nodes is drained and reset"),
        ("project", "team-b", ""),
        ("job", "team-a/a1", "restarted if it is running, and run again if it has finished"),
        ("job", "team-a/a3", "stopped if it is running"),
    ]
    assert plan["pending"] == []
    for output in ("text", "markdown"):
        text = lab.run("plan", "--base", "main", "--offline", "-o", output).stdout
        assert "quota in default: 1 -> 3" in text
        assert "stopped if it is running" in text
        assert "hush" not in text
    assert not lab.state.exists()


def test_a_huge_comment_is_cut_to_size_and_says_so(lab):
    lab.write("machines", doc("SimulatedNode", "gpu", count=400, gpus=8))
    lab.write("jobs", job("x" * 40, matrix={"N": list(range(4000))}))
    lab.commit()
    lab.write("jobs", job("x" * 40, matrix={"N": list(range(4000))}, run=2))
    comment = lab.run("plan", "--base", "main", "--offline", "-o", "markdown").stdout
    assert 20_000 < len(comment) < 65_536
    assert "**3,200 jobs** stopped" in comment
    assert "Mass removal" in comment
    assert "left out" in comment
    assert comment.count("<details>") == comment.count("</details>")
