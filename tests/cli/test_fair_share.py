"""What the commands do for a job whose secret is missing, and what they say of patience and past use."""

import json

from tests.support.cli import doc, job


def test_a_job_whose_secret_is_missing_displaces_nothing_until_it_is_set(lab):
    lab.write("a", job("big", resources={"gpus": 2}, replicas=2))
    lab.apply()
    lab.write("b", job("needy", "team-b", secrets={"KEY": "hub"}))
    assert lab.json("plan")["actions"] == []
    lab.apply()
    assert lab.states() == {"team-a/big": "running", "team-b/needy": "pending"}
    assert "team-b/hub" in lab.run("explain", "team-b/needy").stdout
    (lab.top / "value").write_text("a value")
    lab.run("secret", "set", "team-b/hub", "--from-file", lab.top / "value")
    lab.apply()
    assert lab.states() == {"team-a/big": "pending", "team-b/needy": "running"}


def test_status_and_explain_show_past_use_and_what_patience_waits_for(lab):
    snapshot = lab.top / "snapshot.json"
    lab.write("cluster", doc("Cluster", "lab", fairShare={"halfLife": "7d"}))
    lab.write("a", *(job(f"a{n}") for n in range(4)))
    lab.run("plan", "--after", snapshot)
    state = json.loads(snapshot.read_text())
    snapshot.write_text(json.dumps(state | {"at": state["at"] + 7 * 86400}))
    lab.write("b", *(job(f"b{n}", "team-b") for n in range(2)))
    lab.run("plan", "--observed", snapshot, "--after", snapshot)
    past_use = "past use of 363.6 GPU-hours beyond quota leaves it 60% of its weight"
    assert past_use in lab.run("status", "--observed", snapshot).stdout
    assert past_use in lab.run("explain", "team-a/a0", "--observed", snapshot).stdout
    said = " ".join(lab.run("explain", "team-b/b1", "--observed", snapshot).stdout.split())
    assert "would lose 168 GPU-hours" in said and "fairShare.patience" in said
    explained = lab.json("explain", "team-b/b1", "--observed", snapshot)
    assert abs(explained["waitsUntil"] - state["at"] - 8 * 86400) < 1
