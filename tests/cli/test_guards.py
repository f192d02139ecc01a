"""What `apply` refuses, and what it asks."""

import os
import pty

import pytest

from tests.support.cli import doc, eventually, job


def many_running(lab, count=8):
    lab.write("jobs", *(job(f"a{n}", resources={}) for n in range(count)))
    lab.commit()
    lab.apply()


def keep(lab, count):
    lab.write("jobs", *(job(f"a{n}", resources={}) for n in range(count)))


def test_a_repo_that_does_not_load_causes_no_action_and_can_still_be_read(lab):
    lab.write("jobs", job("a1"))
    lab.apply()
    (lab.repo / "jobs.yaml").write_text("kind: [")
    lab.remove("cluster")
    assert "jobs.yaml:" in lab.run("apply", "--yes", status=1).stderr
    assert lab.json("plan", status=1)["diagnostics"]
    assert lab.states() == {"team-a/a1": "running"}
    for command in ("status", "nodes", "pools", "labels", "events", "snapshot"):
        assert lab.json(command)


def test_the_state_is_found_by_cluster_name_or_else_by_folder(lab):
    del lab.env["RECONCILER_STATE_DIR"]
    lab.write("jobs", job("a1", command=["true"]))
    lab.apply("--wait")
    assert (lab.top / "xdg-state" / "reconciler" / "lab").is_dir()
    lab.remove("cluster")
    assert lab.states() == {"team-a/a1": "succeeded"}


def test_state_refuses_another_cluster(lab):
    lab.apply()
    lab.write("cluster", doc("Cluster", "other"))
    for command in (["apply", "--yes"], ["plan"], ["jobs"], ["down", "--yes"]):
        assert "'lab'" in lab.run(*command, status=1).stderr


def test_mass_removal_needs_the_flag(lab):
    many_running(lab)
    keep(lab, 3)
    assert lab.json("plan")["warnings"] == []
    keep(lab, 2)
    assert "stops 6 of the 8 running jobs" in lab.json("plan")["warnings"][0]
    assert "--allow-mass-removal" in lab.run("apply", "--yes", status=1).stderr
    assert len(lab.states()) == 8
    lab.apply("--allow-mass-removal")
    assert len(lab.states()) == 2


def test_a_trailer_allows_mass_removal_once(lab):
    many_running(lab, 14)
    keep(lab, 6)
    lab.commit("Clean up\n\nReconciler-Allow: mass-removal")
    lab.commit("Something later")
    lab.apply()
    keep(lab, 0)
    lab.commit()
    lab.apply(status=1)
    assert len(lab.states()) == 6


def test_releasing_most_nodes_is_mass_removal(lab):
    lab.apply()
    lab.write("pools", doc("NodePool", "main", nodes=["gpus-*"]))
    assert "releases 2 of the 2 managed nodes" in lab.apply(status=1)["error"]
    lab.apply("--allow-mass-removal")
    assert [(each["pool"], each["labels"]["gpu.schedule"]) for each in lab.json("nodes")] == [
        (None, "default")
    ] * 2


def test_an_ancestor_of_the_applied_commit_is_refused_and_a_force_push_is_not(lab):
    first = lab.commit()
    lab.write("jobs", job("a1"))
    lab.commit()
    lab.apply()
    assert "ancestor" in lab.apply("--revision", first, status=1)["error"]
    lab.write("jobs", job("a1"), job("a2"))
    lab.git("commit", "--quiet", "--all", "--amend", "--no-edit")
    assert "force-push" in lab.json("plan")["warnings"][0]
    lab.apply()
    lab.apply("--revision", first, "--allow-rollback")
    assert lab.states() == {}


def test_a_cluster_for_another_back_end_is_refused(lab):
    lab.write("cluster", doc("Cluster", "lab", backend="agents"))
    assert "backend is agents" in lab.apply(status=1)["error"]
    assert not lab.state.exists()


def test_a_pool_never_changes_to_mig(lab):
    lab.apply()
    (lab.top / "now.json").write_text(lab.run("snapshot").stdout)
    mig = doc("GpuPolicy", "mig", schedule="mig", migProfiles=["3g.40gb", "3g.40gb"])
    lab.write("pools", mig, doc("NodePool", "main", nodes=["gpu-*"], gpuPolicy="mig"))
    for command in (["apply", "--yes"], ["plan"], ["plan", "--observed", lab.top / "now.json"]):
        assert "Delete the pool and declare another" in lab.run(*command, status=1).stderr
    lab.write("pools", mig, doc("NodePool", "sliced", nodes=["gpu-*"], gpuPolicy="mig"))
    lab.write("jobs", job("slice", command="echo $CUDA_VISIBLE_DEVICES", resources={"migProfile": "3g.40gb"}))
    lab.apply("--wait")
    assert lab.run("logs", "slice").stdout.startswith("MIG-")


def test_a_saved_plan_holds_for_its_repo_and_target_only(lab):
    saved = lab.top / "plan.json"
    lab.write("jobs", job("a1"))
    lab.run("plan", "--out", saved)
    assert "target" in lab.run("apply", "--plan", saved, "--state-dir", lab.top / "other", status=1).stderr
    lab.write("more", job("a2"))
    assert "content has changed" in lab.run("apply", "--plan", saved, status=1).stderr
    lab.remove("more")
    (lab.repo / "jobs.yaml").write_text("# Only a comment is new.\n" + (lab.repo / "jobs.yaml").read_text())
    lab.run("apply", "--plan", saved)
    assert lab.states() == {"team-a/a1": "running"}


def test_a_saved_plan_stops_no_job_that_it_did_not_name(lab):
    saved = lab.top / "plan.json"
    lab.write("b", job("b1", "team-b"))
    lab.run("plan", "--out", saved)
    lab.remove("b")
    lab.write("a", job("a1"))
    lab.apply()
    lab.remove("a")
    lab.write("b", job("b1", "team-b"))
    assert "stop team-a/a1" in lab.run("apply", "--plan", saved, "--yes", status=1).stderr
    assert lab.states() == {"team-a/a1": "running"}


def test_a_rollout_that_meets_a_job_nobody_approved_finishes_its_node_and_stops(lab):
    saved, gate = lab.top / "plan.json", lab.top / "gate"
    lab.write("machines", doc("SimulatedNode", "gpu", count=2, gpus=1))
    pinned = {"constraints": "rack=r1"}
    lab.write("nodes", doc("Node", "gpu-1", labels={"rack": "r1"}))
    lab.write(
        "jobs", job("a1", command=f"until [ -e {gate} ]; do sleep 0.05; done", **pinned), job("a2", **pinned)
    )
    lab.apply()
    wait_for_a2 = f"touch {gate}; until [ -e {lab.top}/go ]; do sleep 0.05; done"
    lab.write(
        "pools",
        doc("NodePool", "main", nodes=["gpu-*"], maintenance={"id": "m", "run": ["sh", "-c", wait_for_a2]}),
    )
    lab.run("plan", "--out", saved)
    with lab.start("apply", "--plan", saved) as applying:
        eventually(lambda: lab.states()["team-a/a2"] == "running")
        (lab.top / "go").touch()
        assert "stop team-a/a2" in applying.communicate(timeout=60)[0]
    assert applying.returncode == 1
    assert lab.states()["team-a/a2"] == "running"
    assert [each["cordoned"] for each in lab.json("nodes")] == [False, False]


def test_without_a_terminal_apply_needs_yes(lab):
    lab.write("jobs", job("a1"))
    assert "--yes" in lab.run("apply", status=1).stderr
    assert lab.states() == {"team-a/a1": "pending"}


@pytest.mark.parametrize(("answer", "status", "state"), [("yes", 0, "running"), ("", 1, "pending")])
def test_on_a_terminal_apply_asks_and_shows_live_progress(lab, answer, status, state):
    lab.write("jobs", job("a1"))
    lab.env["TERM"] = "xterm"
    ours, theirs = pty.openpty()
    with lab.start("apply", stdin=theirs, stdout=theirs) as applying:
        os.close(theirs)
        os.write(ours, f"{answer}\n".encode())
        screen = b""
        while chunk := _read(ours):
            screen += chunk
    os.close(ours)
    assert applying.returncode == status
    assert b"Apply this plan?" in screen
    assert (b"1 running, 0 stopping" in screen) == (status == 0)
    assert lab.states() == {"team-a/a1": state}


def _read(terminal):
    try:
        return os.read(terminal, 4096)
    except OSError:  # how Linux says that the other side has closed
        return b""


def test_an_approved_cordon_goes_ahead_though_its_drain_has_to_wait(lab):
    lab.write("jobs", job("precious", preemptible=False))
    lab.apply()
    lab.write("pools", doc("NodePool", "main", nodes=["gpu-*"], maintenance={"id": "m", "run": ["true"]}))
    lab.run("plan", "--out", lab.top / "plan.json")
    lab.run("apply", "--plan", lab.top / "plan.json")
    assert [each["cordoned"] for each in lab.json("nodes")] == [True, False]
    lab.run("plan", "--detailed-exitcode")


def test_rewritten_history_revives_no_old_trailer(lab):
    used_up = lab.commit("Long ago\n\nReconciler-Allow: mass-removal")
    many_running(lab)
    assert "mass removal" in lab.apply("--revision", used_up, "--allow-rollback", status=1)["error"]
    keep(lab, 0)
    lab.commit()
    lab.env["GIT_COMMITTER_NAME"] = "Rewriter"
    lab.git("rebase", "--quiet", "--root", "--force-rebase")
    assert "mass removal" in lab.apply(status=1)["error"]
