"""`run`, `wait`, `cancel` and `retry` with no server, and how a request is checked."""

import sys
from pathlib import Path

import pytest
import yaml

from reconciler import Client, ReconcilerError, StillRunning
from reconciler.model.diagnostics import InvalidInput
from tests.support.cli import FOREVER, Workspace, doc, job

DYING = Path(__file__).parents[1] / "support" / "dying.py"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Workspace(tmp_path_factory.mktemp("run"))
    keys = {"site": {"schema": {"enum": ["north", "south"]}}}
    lab.write("labels", doc("LabelSchema", "labels", keys=keys, unknownKeys="error"))
    lab.write("jobs", job("served", resources={}))
    lab.apply()
    yield lab
    lab.close()


@pytest.fixture
def client(lab):
    return Client.local(lab.repo, state_dir=lab.state)


def test_run_prints_the_output_and_exits_with_the_code_while_the_repo_is_broken(lab):
    (lab.repo / "broken.yaml").write_text("kind: [")
    done = lab.run("run", "-p", "team-a", "-g", "1", "--", "cat broken.yaml; exit 7", status=7)
    (lab.repo / "broken.yaml").unlink()
    assert done.stdout == "kind: ["
    assert "attempt 1 failed with exit code 7" in done.stderr


def test_run_says_where_the_output_of_a_gangs_failed_replica_is(lab, client):
    command = 'test "$NODE_RANK" = 0 && sleep 600; exit 7'
    done = lab.run("run", "-p", "team-a", "--name", "gang", "--replicas", 2, "--", command, status=7)
    assert "`reconciler logs team-a/gang --replica 1` shows" in done.stderr
    assert "team-a/gang" in [each.job for each in client.jobs(states="failed")]
    with pytest.raises(StillRunning):
        client.wait("served", timeout="0.1s")


def test_a_gang_that_asks_for_no_resources_is_listed_by_its_replicas(client):
    client.run("true", folder=None, project="team-a", name="bare", replicas=2)
    client.wait("bare")
    assert {each.job: each.request for each in client.jobs()}["team-a/bare"] == "2 replicas"


@pytest.mark.parametrize(
    "flags", [("-g", 99), ("-g", 2, "--replicas", 99), ("-g", 99, "--matrix", "N=1,2")], ids=str
)
def test_a_detached_run_says_why_no_node_could_take_its_job(lab, client, flags):
    done = lab.run("run", "-d", "-p", "team-a", "--no-folder", *flags, "--", "true")
    name = done.stdout.strip()
    (reason,) = {each.reason for each in client.jobs(states="pending") if each.job.startswith(name)}
    client.cancel(name)
    assert done.stderr.endswith(f"warning: {name} can't start: {reason}\n")


def test_flags_after_the_programs_name_are_the_programs(lab):
    text = lab.run("run", "-p", "team-a", "--dry-run", "python", "train.py", "--name", "x", "-d").stdout
    assert yaml.safe_load(text)["spec"]["command"] == ["python", "train.py", "--name", "x", "-d"]


def test_following_a_job_ends_when_it_is_cancelled_in_the_queue(client):
    client.run("true", folder=None, project="team-a", name="never", gpus=99)
    client.cancel("never")
    notices = []
    for attempt in (None, 1):  # 1 is what a follower asks for that began earlier
        assert not list(
            client.logs("never", attempt=attempt, follow=True, on_notice=lambda _, text: notices.append(text))
        )
    assert [each.endswith("before attempt 1 began") for each in notices] == [True, True]


def test_a_waiting_command_starts_the_jobs_whose_turn_has_come(lab, client):
    client.run("echo $N", folder=None, project="team-a", name="turns", gpus=2, matrix={"N": [1, "a,b", 3]})
    output = []
    assert {each.state for each in client.wait("turns", on_output=output.append)} == {"succeeded"}
    assert sorted(line.split()[1] for line in output) == [b"1", b"3", b"a,b"]


def test_a_job_of_the_repo_is_cancelled_and_retried_with_no_commit(lab):
    assert lab.run("cancel", "served").stdout == "cancelled: team-a/served\n"
    lab.apply()
    assert "cancelled" in lab.run("wait", "served", status=1).stderr
    assert lab.run("cancel", "served").stdout == "left alone (cancelled): team-a/served\n"
    assert lab.json("retry", "served") == {"changed": ["team-a/served"], "unchanged": {}}
    assert [each["attempt"] for each in lab.json("jobs", "--state", "running")] == [2]
    assert "it goes on" in lab.run("wait", "served", "--timeout", "0s", status=124).stderr


def test_run_leaves_what_an_apply_has_not_been_allowed_to_stop(tmp_path):
    lab = Workspace(tmp_path)
    try:
        lab.write("jobs", job("old"))
        lab.apply()
        lab.remove("jobs")
        dying = [sys.executable, str(DYING), "2"]  # just after the revision is stored
        lab.run("apply", "--yes", command=dying, status=-9)
        Client.local(state_dir=lab.state).run("true", folder=None, project="team-b")
        assert lab.states()["team-a/old"] == "running"
    finally:
        lab.close()


@pytest.mark.parametrize(
    "flags",
    [
        ["-g", "half"],
        ["--constraints", "site=east"],
        ["--constraints", "sight=north"],
        ["--gpu-compute", "30%"],
    ],
)
def test_run_gives_the_errors_that_submit_gives(lab, flags):
    submitted = lab.run("submit", "x", "-p", "team-a", *flags, "--", "true", status=1)
    assert lab.run("run", "-p", "team-a", *flags, "--", "true", status=1).stderr == submitted.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"project": None}, "say which project"),
        ({"project": "team-c"}, "there is no Project named 'team-c'"),
        ({"name": "served"}, "the repo already has a job team-a/served"),
        ({"name": "a/b"}, "is not a valid name"),
        ({"matrix": ["N"]}, "--matrix: 'N' has no values"),
        ({"gpu": 1}, "a job has no option 'gpu'"),
        ({"env": {"A": "\udc80"}}, "is not UTF-8"),
        ({"file": "nowhere.yaml"}, "can't read nowhere.yaml"),
        ({"matrix": {"A": range(200), "B": range(101)}}, "the limit is 20,000"),
    ],
)
def test_a_bad_request_stores_nothing(client, options, message):
    before = len(client.jobs())
    with pytest.raises(ReconcilerError) as raised:
        client.run("true", folder=None, **{"project": "team-a"} | options)
    assert message in raised.value.message
    assert len(client.jobs()) == before


def test_a_name_is_taken_again_only_on_request_and_from_a_finished_job(client):
    def run(command, **more):
        return client.run(command, folder=None, project="team-a", name="again", **more)

    run(FOREVER)
    with pytest.raises(ReconcilerError, match="which has not finished"):
        run("true", replace=True)
    with pytest.raises(StillRunning):
        client.wait("again", timeout=0)
    client.cancel("again")
    with pytest.raises(ReconcilerError, match="which has finished"):
        run("true")
    for _ in range(2):
        run("echo new", replace=True, uid="once")
    assert [(each.state, each.attempt) for each in client.wait("again")] == [("succeeded", 1)]
    assert b"".join(client.logs("again")) == b"new\n"


def test_a_dry_run_prints_a_document_that_the_repo_takes(lab, tmp_path):
    file = tmp_path / "job.yaml"
    spec = {
        "command": ["echo", "007"],
        "env": {"run": "1"},
        "resources": {"gpus": 1, "cpu": 2},
        "preemptible": False,
    }
    file.write_text(yaml.safe_dump(doc("Job", "from-file", **spec)))
    text = lab.run("run", "-f", file, "-p", "team-b", "--cpu", "1", "--dry-run").stdout
    assert yaml.safe_load(text)["spec"] == spec | {"project": "team-b", "resources": {"gpus": 1, "cpu": 1}}
    assert "team-b/from-file" not in lab.states()
    (lab.repo / "new.yaml").write_text(text)
    lab.run("validate")
    lab.remove("new")


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("spec:\n  command: x\n  resources: {gpus: many}\n", 5, "whole number"),
        ("spec:\n  command: x\n  suspend: true\n", 5, "can't be suspended"),
        ("spec:\n  command: x\n  comand: y\n", 5, "comand"),
        ("metadata: {name: café}\nspec: {command: x}\n", 3, "not a valid name"),
        ("spec: [x]\n", 3, "spec"),
    ],
)
def test_an_error_in_the_file_is_shown_at_its_line(client, tmp_path, text, line, message):
    (file := tmp_path / "job.yaml").write_text(f"apiVersion: reconciler/v1\nkind: Job\n{text}")
    with pytest.raises(InvalidInput) as raised:
        client.run(file=file, project="team-a", folder=None)
    found = raised.value.diagnostics[0]
    assert (found.file, found.line) == (str(file), line) and message in found.message


@pytest.mark.parametrize("lines", [0, 1, 3, 100_000, 300_000])
def test_tail_gives_the_last_lines_of_a_long_log(client, lines):
    client.run(["seq", "250000"], folder=None, project="team-a", name="long", uid="long")
    client.wait("long")
    wanted = "".join(f"{each}\n" for each in range(max(250_001 - lines, 1), 250_001))
    assert b"".join(client.logs("long", tail=lines)).decode() == wanted
