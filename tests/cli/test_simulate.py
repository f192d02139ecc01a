import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from tests.support.cli import doc, job
from tests.support.workloads import line


@pytest.fixture
def workload(lab):
    path = lab.top / "workload.jsonl"
    lines = (
        line("team-a/wide", 0, 3600, gpus=2, replicas=2),
        line("team-b/late", 600, 60),
        line("team-b/big", gpus=3),
    )
    path.write_text("\n".join(lines))
    return path


def test_json_has_the_promised_fields_and_nothing_is_run_or_stored(lab, workload):
    lab.write("jobs", job("own"))
    done = lab.run("simulate", "--workload", workload, "-o", "json")
    played = json.loads(done.stdout)
    assert [[each[key] for key in ("job", "start", "end", "displaced")] for each in played["jobs"]] == [
        ["team-a/wide", 0, 4260, 1],
        ["team-b/late", 600, 660, 0],
        ["team-b/big", None, None, 0],
    ]
    assert played["jobs"][0]["placements"] == [{"node": f"gpu-{n}", "gpus": [0, 1]} for n in (0, 1)]
    assert played["jobs"][2]["placements"] == []
    assert played["projects"][0]["gpuHours"] == pytest.approx(4 * 4200 / 3600)
    assert played["gpuAllocation"] == 0.25
    assert not done.stderr
    assert not lab.state.exists()


def test_text(lab, workload):
    lines = lab.run("simulate", "--workload", workload).stdout.splitlines()
    assert lines[:8] == [
        "Played 3 jobs on 4 GPUs over 1h11m: 2 succeeded, 1 pending.",
        "GPUs allocated: 98.94% on average, 25.00% after the last arrival.",
        "",
        "PROJECT  JOBS  STARTED  MEAN WAIT  P95 WAIT  MAX WAIT  DISPLACED  GPU-HOURS  LOST",
        "team-a   1     1        0s         0s        0s        1          4.67       0.67",
        "team-b   2     1        0s         0s        0s        0          0.02       0",
        "",
        "Still pending",
    ]
    assert lines[8].startswith("  team-b/big: ")
    assert "1 dropped" in lab.run("simulate", "--workload", workload, "--no-queue").stdout


def test_progress_goes_to_a_terminal_and_stdout_stays_json(lab, workload):
    ours, theirs = pty.openpty()
    lab.env["TERM"] = "xterm"
    process = lab.start(
        "simulate", "--workload", workload, "-o", "json", stdout=subprocess.PIPE, stderr=theirs
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert len(json.loads(process.communicate(timeout=60)[0])["jobs"]) == 3
    assert b"Simulating" in shown


def test_a_snapshot_gives_the_nodes_of_a_repo_that_has_none(lab, workload):
    snapshot = lab.top / "snapshot.json"
    snapshot.write_text(lab.run("snapshot").stdout)
    lab.remove("machines")
    assert "--observed" in lab.run("simulate", "--workload", workload, status=1).stderr
    assert lab.json("simulate", "--workload", workload, "--observed", snapshot)["gpus"] == 4


def test_a_bad_workload_is_named_with_its_line(lab, workload):
    workload.write_text(f"{line('team-a/one')}\n{line('team-c/two')}\n")
    errors = lab.run("simulate", lab.repo, "--workload", workload, status=1).stderr
    assert errors.startswith(f"{workload}:2:")
    assert "can't read" in lab.run("simulate", "--workload", "missing.jsonl", status=1).stderr


def test_history_of_real_jobs_replays_against_a_changed_repo(lab):
    lab.write(
        "jobs", *(job(name, command=["sleep", "0.2"], env={"TOKEN": "hush"}) for name in ("one", "two"))
    )
    lab.apply("--wait")
    exported = lab.run("history", "--since", "1h").stdout
    lines = [json.loads(each) for each in exported.splitlines()]
    assert [(each["name"], each["arrival"]) for each in lines] == [("one", 0), ("two", 0)]
    assert lines[0]["spec"] == {"project": "team-a", "command": ["true"], "resources": {"gpus": 1}}
    assert lines[0]["duration"] >= 0.2
    assert lab.json("history") == lines
    assert lab.run("history", "--since", "0").stdout == ""

    (lab.top / "history.jsonl").write_text(exported)
    lab.write("machines", doc("SimulatedNode", "gpu", count=1, gpus=1))
    played = lab.json("simulate", "--workload", lab.top / "history.jsonl")
    assert [each["start"] for each in played["jobs"]] == [0, lines[0]["duration"]]


def test_history_before_any_apply_and_with_bad_input(lab):
    done = lab.run("history")
    assert (done.stdout, done.stderr) == ("", "There are no jobs to export.\n")
    assert "--since: '30' has no unit" in lab.run("history", "--since", "30", status=1).stderr
    lab.run("history", lab.top / "nowhere", status=1)


def test_a_base_is_played_beside_the_change_even_with_other_projects(lab, workload):
    lab.write("projects", *(doc("Project", name, quota=1) for name in ("team-a", "team-b", "old")))
    lab.commit()
    lab.write("projects", doc("Project", "team-a", quota=4), doc("Project", "team-b"), doc("Project", "new"))
    others = line("old/gone", 9000, 5), line("new/nightly", 0, 5, cron="0 2 * * *")
    workload.write_text("\n".join([workload.read_text(), *others]))
    compare = "simulate", "--workload", workload, "--base", "main", "--start", "2027-01-04 00:00"
    both = lab.json(*compare)
    assert [both[side]["jobs"][1]["start"] for side in ("before", "after")] == [600, 3600]
    assert both["after"]["jobs"][-1]["start"] == 7200
    assert both["warnings"] == [
        "the base has no project new, so it plays 1 job fewer",
        "the change has no project old, so it plays 1 job fewer",
    ]
    comment = lab.run(*compare, "-o", "markdown").stdout
    assert "| `team-a` | 1 | 1 | 0s | 0s | 0s | 1 → 0 | 4.67 → 4 | 0.67 → 0 |" in comment
    assert "The clock began on Mon 2027-01-04 00:00 UTC." in comment
    assert "0s -> 50m" in lab.run(*compare).stdout
    refused = lab.run(*compare[:-1], "soon", "-o", "markdown", status=1)
    assert "--start: 'soon' is not a date" in refused.stderr
    assert refused.stdout.startswith("## No simulation")
