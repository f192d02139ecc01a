"""`image`, `source` and `secrets`, from the repo to the job's output."""

import os
import subprocess

from reconciler.model.jobs import Launch, Request, run_hash
from reconciler.model.value import digest
from tests.support.cli import COMMAND, doc, eventually, job
from tests.support.podman import IMAGE, private_podman


def set_secret(lab, name, value):
    subprocess.run([*COMMAND, "secret", "set", name], input=value.encode(), env=lab.env, check=True)


def test_a_job_that_asks_for_none_of_it_keeps_its_run_hash():
    as_it_was = [{"command": ["true"], "env": {"A": "b"}}, {"gpus": 1}, 1, 1]
    assert run_hash(Launch(("true",), {"A": "b"}), Request(gpus=1), 1, 1) == digest(as_it_was)


def test_a_gang_and_its_later_attempts_keep_the_first_commit(lab):
    def push(text):
        (lab.repo / "version").write_text(text)
        return lab.commit()

    def declare(**spec):
        source = {"repo": str(lab.repo), "ref": "main"}
        lab.write("jobs", job("a", command="cat version; sleep 600", source=source, replicas=3, **spec))
        lab.apply()

    def outputs():
        return [eventually(lambda n=n: lab.run("logs", "a", "--replica", n).stdout) for n in range(3)]

    first = push("one")
    declare()
    assert outputs() == ["one"] * 3
    declare(suspend=True)
    second = push("two")
    (lab.state / "work").rename(lab.top / "as on another node")
    declare()
    assert outputs() == ["one"] * 3
    declare(run=2)
    assert outputs() == ["two"] * 3
    pins = [line.split()[-1] for line in lab.run("events").stdout.splitlines() if "pinned" in line]
    assert pins == [first, second]


def test_a_job_waits_for_its_own_projects_secret_which_shows_nowhere_else(lab):
    secret = os.urandom(8).hex()
    lab.write("projects", doc("Project", "team-a", quota=1, runAs="ignored-here"), doc("Project", "team-b"))
    lab.write("jobs", job("a", command=f"echo $KEY >{lab.top}/seen", secrets={"KEY": "hub"}))
    set_secret(lab, "team-b/hub", "not theirs")
    lab.apply()
    assert (
        f"`reconciler secret set team-a/hub` with --state-dir {lab.state.resolve()}"
        in lab.run("events").stdout
    )
    set_secret(lab, "team-a/hub", secret)
    said = lab.run("apply", "--yes", "--wait").stdout
    assert (lab.top / "seen").read_text() == f"{secret}\n"
    assert secret not in said + lab.run("snapshot").stdout + lab.run("events").stdout
    holders = [
        path.name for path in lab.state.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]
    assert holders == ["access.db"]
    lab.run("down", "--yes")
    assert [path.name for path in lab.state.iterdir()] == ["access.db"]
    lab.apply("--wait")


def test_a_gang_runs_its_source_in_containers(lab):
    (lab.repo / "train.sh").write_text("echo $NODE_RANK of $NNODES at $MASTER_ADDR:$MASTER_PORT in $PWD")
    lab.commit()
    source = {"repo": str(lab.repo)}
    lab.write("jobs", job("a", command=["sh", "train.sh"], image=IMAGE, source=source, replicas=2))
    with private_podman():
        lab.env |= {
            key: value
            for key, value in os.environ.items()
            if key.startswith(("CONTAINERS_", "XDG_R", "XDG_D"))
        }
        lab.apply("--wait")
    first, second = (lab.run("logs", "a", "--replica", rank).stdout for rank in (0, 1))
    assert first.startswith("0 of 2 at 127.0.0.1:") and first.endswith(" in /job\n")
    assert second == "1" + first[1:]
