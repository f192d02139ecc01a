"""A researcher's day, through a server with TLS and agents in network namespaces of their own."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reconciler import Client, ReconcilerError
from tests.support.cli import COMMAND, FOREVER, eventually, job
from tests.support.fleet import LiveFleet, project

pytestmark = pytest.mark.xdist_group("run")

DYING = Path(__file__).parents[1] / "support" / "dying.py"
CROWD = [f"user{number}" for number in range(50)]


def write_projects(fleet, members=("ana", "ben")):
    fleet.write(
        "projects",
        project("team-a", quota=4, members=[*members, *CROWD]),
        project("team-b", quota=0, members=["cy"]),
        project("closed"),
    )


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    fleet = LiveFleet(tmp_path_factory.mktemp("run"))
    try:
        write_projects(fleet)
        fleet.serve(fleet.repo, "--tls")
        for name in ("gpu-0", "gpu-1"):
            fleet.agent(name, isolated=True, wait=False)
        fleet.until("nodes", "pool", {"gpu-0": "main", "gpu-1": "main"})
        fleet.code = fleet.top / "code"
        fleet.code.mkdir()
        yield fleet
    finally:
        fleet.close()


def client(fleet, name):
    return Client(fleet.url, fleet.token("user", name))


def start(fleet, name, *arguments):
    env = fleet.env | {"RECONCILER_TOKEN": fleet.token("user", name)}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *arguments], cwd=fleet.code, env=env, text=True, **pipes)


def run(fleet, name, *arguments, status=0):
    process = start(fleet, name, *arguments)
    output, errors = process.communicate(timeout=120)
    assert process.returncode == status, errors
    return output, errors


def read_until(stream, text):
    while text not in (line := stream.readline()):
        assert line, f"it never said {text!r}"
    return line


def test_run_sends_the_folder_as_it_is_while_the_repo_is_broken(fleet):
    (fleet.code / "train.sh").write_text('echo "on $CUDA_VISIBLE_DEVICES"; exit 5')
    (fleet.repo / "broken.yaml").write_text("kind: [")
    eventually(lambda: (fleet.get("status")["attempted"] or {}).get("refusal"))
    output, errors = run(fleet, "ana", "run", "-g", "2", "--", "sh", "train.sh", status=5)
    fleet.remove("broken")
    assert output == "on 0,1\n"
    assert errors.startswith("team-a/train-") and errors.endswith("attempt 1 failed with exit code 5\n")


def test_run_says_why_it_waits_and_outlives_a_restart_and_ctrl_c_stops_nothing(fleet):
    ben = client(fleet, "ben")
    ben.run(FOREVER, folder=None, name="wide", gpus=2, replicas=2)
    fleet.until_states(wide="running")
    process = start(fleet, "ana", "run", "--name", "late", "-g", "1", "--", "echo begun; exec sleep 600")
    assert "team-a/late: waiting: " in read_until(process.stderr, "waiting")
    fleet.restart_server()
    assert fleet.until_states(wide="running", late="pending")["wide"]["attempt"] == 1
    with pytest.raises(ReconcilerError, match="team-a/wide belongs to ben"):
        client(fleet, "ana").cancel("late", "wide")
    ben.cancel("wide")
    read_until(process.stdout, "begun")
    process.send_signal(signal.SIGINT)
    assert "reconciler cancel team-a/late" in process.communicate()[1] and process.returncode == 130
    assert [each.job for each in client(fleet, "ana").jobs(mine=True, states=["running"])] == ["team-a/late"]
    listed = run(fleet, "ben", "jobs", "--mine", "-p", "team-a")[0]
    assert "wide" in listed and "late" not in listed
    assert client(fleet, "ben").jobs(project="closed") == []
    following = start(fleet, "ben", "logs", "-f", "late")
    read_until(following.stdout, "begun")
    run(fleet, "ana", "cancel", "late")
    assert following.communicate()[1] == "team-a/late: attempt 1 stopped: cancelled by ana\n"


def test_run_follows_a_job_that_is_displaced(fleet):
    script = 'echo "attempt $RECONCILER_ATTEMPT"; [ $RECONCILER_ATTEMPT = 2 ] || exec sleep 600'
    process = start(fleet, "cy", "run", "--name", "borrower", "-g", "2", "--no-folder", "--", script)
    read_until(process.stdout, "attempt 1")
    client(fleet, "ana").run("true", folder=None, name="owed", gpus=2, replicas=2)
    read_until(process.stdout, "attempt 2")
    assert "attempt 1 stopped: displaced by team-a/owed" in process.communicate()[1]
    assert process.returncode == 0


def test_a_detached_run_warns_of_a_job_that_no_node_could_take_but_not_of_one_that_waits_its_turn(fleet):
    ana = client(fleet, "ana")
    output, errors = run(fleet, "ana", "run", "-d", "--name", "huge", "-g", "9", "--no-folder", "--", "true")
    assert output == "team-a/huge\n"
    assert errors == "warning: team-a/huge can't start: no node can take it: 2 too small for 9 GPUs\n"
    for name in ("fills", "queues"):
        assert not ana.run(FOREVER, folder=None, name=name, gpus=2, replicas=2).warnings
    ana.cancel("huge", "fills", "queues")
    fleet.until_states(fills="cancelled", queues="cancelled")


def test_a_sweep_is_retried_where_it_failed(fleet):
    script = '[ $N = 1 ] || [ -e tried ] || { touch tried; exit 4; }; echo first; echo "done $N"'
    output, _ = run(fleet, "ana", "run", "-d", "--name", "sweep", "--matrix", "N=1,2", "--", script)
    assert output == "team-a/sweep\n"
    assert run(fleet, "ana", "wait", "sweep", status=4)[1].endswith("1 succeeded, 1 failed\n")
    ana = client(fleet, "ana")
    assert ana.retry("sweep", failed=True).changed == ("team-a/sweep-n-2",)
    assert [(each.state, each.attempt) for each in ana.wait("sweep")] == [("succeeded", 1), ("succeeded", 2)]
    assert run(fleet, "ben", "logs", "sweep", "--tail", "1")[0] == "[sweep-n-1] done 1\n[sweep-n-2] done 2\n"
    with pytest.raises(ReconcilerError, match="cy is not a member"):
        list(client(fleet, "cy").logs("sweep"))


def test_a_loop_of_runs_gives_each_job_the_folder_as_it_was(fleet, tmp_path):
    ana, jobs = client(fleet, "ana"), []
    for text in ("one", "one", "two"):
        (tmp_path / "file").write_text(text)
        jobs.append(ana.run("cat file; rm file", folder=tmp_path).id)
    jobs.append(ana.run("pwd", folder=tmp_path, workdir="/").id)  # it takes no folder
    assert [ana.wait(each)[0].state for each in jobs] == ["succeeded"] * 4
    assert [b"".join(ana.logs(each)) for each in jobs] == [b"one", b"one", b"two", b"/\n"]


def test_fifty_people_submit_at_once(fleet):
    clients = [client(fleet, name) for name in CROWD]
    with ThreadPoolExecutor(len(clients)) as pool:
        receipts = list(pool.map(lambda each: each.run("true", folder=fleet.code, gpus=3), clients))
    owners = {each.job: each.owner for each in clients[0].jobs(states=["pending"])}
    assert [owners[each.id] for each in receipts] == CROWD
    Client(fleet.url, fleet.env["RECONCILER_TOKEN"]).cancel(*owners)


def test_a_clash_stops_nothing_and_a_removed_member_keeps_their_running_job(fleet):
    ana = client(fleet, "ana")
    ana.run(FOREVER, folder=None, name="mine", env={"KEY": "not-for-others"})
    fleet.write("jobs", job("mine"))
    eventually(lambda: "team-a/mine (ana)" in (fleet.get("status")["attempted"] or {}).get("refusal", ""))
    fleet.write("jobs", job("ours"))
    write_projects(fleet, ["ben"])
    eventually(lambda: "ana" not in str(fleet.get("applied")))
    for refused in (lambda: ana.cancel("mine"), lambda: ana.run("true", folder=None, project="team-a")):
        with pytest.raises(ReconcilerError, match="ana is not a member"):
            refused()
    assert fleet.until_states(mine="running", ours="running")["mine"]["attempt"] == 1
    assert client(fleet, "ben").cancel("ours").changed == ("team-a/ours",)
    for shared in ("snapshot", "job-events", "events"):
        assert "team-a/mine" in (text := str(fleet.get(shared))) and "not-for-others" not in text
    write_projects(fleet)
    eventually(lambda: "ana" in str(fleet.get("applied")))


def test_a_project_with_no_members_takes_only_the_repos_jobs(fleet):
    with pytest.raises(ReconcilerError, match="has no members"):
        Client(fleet.url, fleet.env["RECONCILER_TOKEN"]).run("true", folder=None, project="closed")


@pytest.mark.parametrize("dies_at", [1, 2], ids=["before it is stored", "before it answers"])
def test_a_server_that_is_killed_in_a_submit_ends_up_with_one_job(fleet, dies_at):
    name, ran = f"once{dies_at}", fleet.top / f"ran{dies_at}"
    fleet.server.kill()
    fleet.server.start([sys.executable, DYING, f"Received:{dies_at}"]).says("listening on")
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(client(fleet, "ben").run, f"echo x >> {ran}", folder=None, name=name)
        assert fleet.server.process.wait(60) == -signal.SIGKILL
        fleet.restart_server()
        assert sent.result().id == f"team-a/{name}"
    fleet.until_states(**{name: "succeeded"})
    assert ran.read_text() == "x\n"
    assert [each["type"] for each in fleet.get("events", job=name)].count("run") == 1
