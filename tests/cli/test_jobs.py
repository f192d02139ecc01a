"""Real processes, through the command line."""

import sys

import psutil

from tests.support.cli import PROJECT, doc, eventually, job


def running(lab):
    return sorted(name for name, state in lab.states().items() if state == "running")


def pid_writer(lab, name, then="exec sleep 600"):
    return f"echo $$ >> {lab.top}/{name}.pids; {then}"


def pids(lab, name):
    path = lab.top / f"{name}.pids"
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def test_the_example_validates_and_runs_to_the_end(lab):
    example = PROJECT / "examples" / "cluster-repo"
    lab.run("validate", example, "--strict")
    lab.apply(example, "--wait")
    jobs = lab.json("jobs", example)
    assert {each["state"] for each in jobs} == {"succeeded"}
    assert len({each["job"].partition("/")[0] for each in jobs}) == 2
    assert lab.run("logs", jobs[0]["job"], "-C", example).stdout.strip()
    lab.run("plan", example, "--detailed-exitcode")


def test_the_defining_case(lab):
    def jobs(team, numbers):
        return [job(f"{team}{n}", f"team-{team}", pid_writer(lab, f"{team}{n}")) for n in numbers]

    def alive():
        names = [f"{team}{n}" for team in "ab" for n in range(1, 5)]
        return [f"team-{name[0]}/{name}" for name in names if any(map(psutil.pid_exists, pids(lab, name)))]

    def settle(expected):
        lab.apply()
        assert running(lab) == expected
        eventually(lambda: alive() == expected)
        assert lab.json("plan", "--detailed-exitcode")["actions"] == []

    lab.write("a", *jobs("a", [1, 2, 3, 4]))
    settle(["team-a/a1", "team-a/a2", "team-a/a3", "team-a/a4"])

    lab.write("b", *jobs("b", [1, 2, 3, 4]))
    plan = lab.json("plan", "--detailed-exitcode", status=2)
    stops = [(each["job"], each["reason"], each["for"]) for each in plan["actions"] if each["type"] == "stop"]
    assert stops == [("team-a/a4", "reclaim", "team-b/b1"), ("team-a/a3", "reclaim", "team-b/b2")]
    shares = [(each["name"], each["fairShare"], each["before"], each["after"]) for each in plan["projects"]]
    assert shares == [("team-a", 2, 4, 2), ("team-b", 2, 0, 2)]
    settle(["team-a/a1", "team-a/a2", "team-b/b1", "team-b/b2"])

    lab.write("b", *jobs("b", [1, 3, 4]))
    settle(["team-a/a1", "team-a/a2", "team-b/b1", "team-b/b3"])

    lab.write("a", *jobs("a", [2, 3, 4]))
    settle(["team-a/a2", "team-a/a3", "team-b/b1", "team-b/b3"])
    assert len(pids(lab, "a2")) == 1


def test_a_finished_job_runs_again_only_when_it_changes(lab):
    once = job("once", command=pid_writer(lab, "once", "true"))
    lab.write("jobs", once)
    lab.apply("--wait")
    lab.remove("jobs")
    once["spec"] = dict(reversed(once["spec"].items())) | {"priority": 5}
    lab.write("moved/elsewhere", once)
    assert lab.apply("--wait")["actions"] == []
    assert len(pids(lab, "once")) == 1

    once["spec"]["run"] = 2
    lab.write("moved/elsewhere", once)
    lab.apply("--wait")
    assert len(pids(lab, "once")) == 2
    assert lab.jobs()["team-a/once"]["attempt"] == 2


def test_a_job_that_ends_between_commands_is_seen_to_have_ended(lab):
    gate = lab.top / "gate"
    lab.write("jobs", job("late", command=f"until [ -e {gate} ]; do sleep 0.05; done; echo bye; exit 7"))
    lab.apply()
    assert running(lab) == ["team-a/late"]
    with lab.start("logs", "late", "-f") as follower:
        gate.touch()
        assert follower.communicate(timeout=60)[0] == "bye\nteam-a/late: attempt 1 failed with exit code 7\n"
    late = lab.jobs()["team-a/late"]
    assert (late["state"], late["exitCode"]) == ("failed", 7)
    assert lab.json("plan")["actions"] == []


def test_retries_timeouts_and_commands_that_cannot_run(lab):
    lab.write(
        "jobs",
        job(
            "flaky", command="echo try $RECONCILER_ATTEMPT; [ $RECONCILER_ATTEMPT = 2 ]", restart="on-failure"
        ),
        job("hopeless", command="exit 3", restart="on-failure", maxRetries=1),
        job("slow", timeout="1s"),
        job("typo", command=["no-such-program"]),
    )
    result = lab.apply("--wait", status=1)
    assert result["failedJobs"] == ["team-a/hopeless", "team-a/slow", "team-a/typo"]
    jobs = lab.jobs()
    assert {name: (each["state"], each["attempt"], each["exitCode"]) for name, each in jobs.items()} == {
        "team-a/flaky": ("succeeded", 2, 0),
        "team-a/hopeless": ("failed", 2, 3),
        "team-a/slow": ("failed", 1, 143),
        "team-a/typo": ("failed", 1, 127),
    }
    assert jobs["team-a/slow"]["reason"] == "timed out"
    assert lab.run("logs", "flaky", "--attempt", 1).stdout == "try 1\n"
    assert "no-such-program" in lab.run("logs", "typo").stdout


def test_a_service_is_started_again_after_a_clean_exit(lab):
    lab.write("jobs", job("web", command="[ $RECONCILER_ATTEMPT = 1 ] || exec sleep 600", restart="always"))
    eventually(lambda: lab.apply() and lab.jobs()["team-a/web"]["attempt"] == 2)
    assert running(lab) == ["team-a/web"]


def test_a_displaced_job_that_saves_and_exits_cleanly_resumes_in_its_folder(lab):
    script = (
        "if [ -e checkpoint ]; then cat checkpoint; exit; fi;"
        " trap 'echo saved > checkpoint; exit 0' TERM; echo ready; while :; do sleep 0.05; done"
    )
    lab.write("machines", doc("SimulatedNode", "gpu", count=1, gpus=1))
    lab.write("jobs", job("long", command=script))
    lab.apply()
    eventually(lambda: lab.run("logs", "long").stdout)
    lab.write("urgent", job("urgent", command=["true"], priority=1))
    lab.apply("--wait")
    assert lab.jobs()["team-a/long"]["attempt"] == 2
    assert lab.run("logs", "long").stdout == "saved\n"


MEET = """
import os, socket, time
rank, address = int(os.environ["NODE_RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if rank == 0:
    peer = socket.create_server(address).accept()[0]
else:
    for _ in range(600):
        try:
            peer = socket.create_connection(address)
            break
        except OSError:
            time.sleep(0.05)
peer.sendall(os.environ["RECONCILER_NODE"].encode())
print(os.getpid(), rank, "of", os.environ["NNODES"], "met", peer.recv(99).decode())
time.sleep(600)
"""


def test_a_gang_meets_and_is_displaced_and_restarted_as_one(lab):

    def met(attempt):
        logs = [lab.run("logs", "gang", "--replica", rank, "--attempt", attempt).stdout for rank in (0, 1)]
        return all(logs) and [each.split() for each in logs]

    lab.write("jobs", job("gang", command=[sys.executable, "-c", MEET], resources={"gpus": 2}, replicas=2))
    lab.apply()
    first = eventually(lambda: met(1))
    assert [" ".join(said[1:]) for said in first] == ["0 of 2 met gpu-1", "1 of 2 met gpu-0"]

    lab.write("b", job("small", "team-b"))
    lab.apply()
    assert lab.states() == {"team-a/gang": "pending", "team-b/small": "running"}
    assert not any(psutil.pid_exists(int(said[0])) for said in first)

    lab.remove("b")
    lab.apply()
    assert sorted(said[-1] for said in eventually(lambda: met(2))) == ["gpu-0", "gpu-1"]


def test_down_stops_every_job_and_forgets(lab):
    lab.write("jobs", job("a1", command=pid_writer(lab, "a1")))
    lab.apply()
    (pid,) = eventually(lambda: pids(lab, "a1"))
    assert "--yes" in lab.run("down", status=1).stderr
    assert psutil.pid_exists(pid)
    assert lab.json("down", "--yes")["stopped"] == ["team-a/a1"]
    assert not psutil.pid_exists(pid)
    assert lab.jobs()["team-a/a1"]["attempt"] == 0
