"""A real server that follows a repo, with real agents and commands."""

import hmac
import json
import re
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from reconciler.client.service import RemoteService
from reconciler.repo.load import load
from reconciler.wire.join import SYNC_PATH
from reconciler.wire.tokens import Token
from tests.support.cli import COMMAND, doc, eventually, job
from tests.support.fleet import LiveFleet


@pytest.fixture
def fleet(tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        yield fleet


def states(fleet):
    return {each["job"].partition("/")[2]: (each["state"], each["attempt"]) for each in fleet.get("jobs")}


def attempted(fleet, commit):
    """The server's status once it has judged the commit."""

    def status():
        found = fleet.get("status")
        return (
            found if found["attempted"] and found["attempted"]["revision"].get("commit") == commit else None
        )

    return eventually(status)


def push(fleet, message="A change"):
    origin = fleet.top / "origin.git"
    commit = fleet.commit(message)
    if not origin.exists():
        fleet.git("init", "--quiet", "--bare", str(origin))
    fleet.git("push", "--quiet", "--force", str(origin), "main")
    return commit


def follow_git(fleet, *arguments):
    push(fleet)
    fleet.serve("--git", fleet.top / "origin.git", *(arguments or ("--interval", "200ms")))


def test_pushes_reach_three_agents_and_bad_ones_do_no_harm(fleet):
    follow_git(fleet)
    for n in range(3):
        fleet.agent(f"gpu-{n}", gpus=1, wait=False)
    fleet.write("jobs", *(job(f"a{n}", command="echo on $RECONCILER_NODE; exec sleep 600") for n in range(3)))
    push(fleet)
    eventually(lambda: list(states(fleet).values()) == [("running", 1)] * 3)
    assert eventually(lambda: fleet.run("logs", "a0").stdout).startswith("on gpu-")

    hooks = {"setup": ["sh", "-c", f"echo $RECONCILER_NODE >> {fleet.top}/hooks"]}
    policy = doc("GpuPolicy", "linked", schedule="topology", hooks=hooks)
    fleet.write("pools", policy, doc("NodePool", "main", nodes=["gpu-*"], gpuPolicy="linked"))
    good = push(fleet)
    eventually(
        lambda: [(n["schedule"], n["cordoned"]) for n in fleet.get("nodes")] == [("topology", False)] * 3
    )
    eventually(lambda: list(states(fleet).values()) == [("running", 2)] * 3)
    assert sorted((fleet.top / "hooks").read_text().split()) == ["gpu-0", "gpu-1", "gpu-2"]
    steps = [each["type"] for each in fleet.get("events") if each["type"] in ("cordon", "uncordon")]
    assert steps == ["cordon", "uncordon"] * 3

    (fleet.repo / "jobs.yaml").write_text("kind: [")
    status = attempted(fleet, push(fleet))
    assert status["applied"]["commit"] == good
    assert status["attempted"]["diagnostics"][0]["file"] == "jobs.yaml"
    assert "was not applied" in fleet.run("status").stdout

    fleet.git("reset", "--quiet", "--hard", good)
    fleet.git("commit", "--quiet", "--amend", "--message", "The same, rewritten")
    rewritten = push(fleet)
    status = attempted(fleet, rewritten)
    assert status["applied"]["commit"] == rewritten
    assert "force-push" in status["warnings"][0]

    (fleet.top / "origin.git").rename(fleet.top / "gone.git")
    assert "can't follow" in eventually(lambda: fleet.get("status")["trouble"])
    assert list(states(fleet).values()) == [("running", 2)] * 3


def test_a_mass_removal_stays_refused_until_it_is_allowed(fleet):
    gate = fleet.top / "gate"
    waiting = f"until [ -e {gate} ]; do sleep 0.1; done"
    fleet.write("jobs", *(job(f"a{n}", command=waiting, resources={}) for n in range(6)))
    follow_git(fleet)
    fleet.agent("gpu-0")
    eventually(lambda: list(states(fleet).values()) == [("running", 1)] * 6)
    fleet.remove("jobs")
    assert "mass removal" in attempted(fleet, push(fleet))["attempted"]["refusal"]
    gate.touch()
    eventually(lambda: list(states(fleet).values()) == [("succeeded", 1)] * 6)
    fleet.restart_server()
    fleet.write("other", job("elsewhere"))
    assert "follows" in fleet.apply(status=1)["error"]
    assert len(states(fleet)) == 6
    fleet.remove("other")
    fleet.apply("--allow-mass-removal")
    assert states(fleet) == {}
    assert "refusal" not in fleet.get("status")["attempted"]


def test_only_a_signed_webhook_hastens_a_fetch(fleet):
    follow_git(fleet, "--interval", "1h", "--webhook-secret", "shared")
    attempted(fleet, fleet.git("rev-parse", "HEAD"))

    def post(headers):
        return httpx.post(
            f"{fleet.url}/api/v1/webhook", content=b"{}", headers=headers, trust_env=False
        ).status_code

    def signed(secret):
        return {"X-Hub-Signature-256": f"sha256={hmac.digest(secret, b'{}', 'sha256').hex()}"}

    assert [post({}), post(signed(b"other")), post({"X-Gitlab-Token": "other"})] == [401] * 3
    for headers in (signed(b"shared"), {"X-Gitlab-Token": "shared"}):
        commit = push(fleet)
        assert post(headers) == 202
        attempted(fleet, commit)


def test_a_folder_is_watched_and_served_on_this_machine(fleet):
    fleet.write("machines", doc("SimulatedNode", "gpu", count=1, gpus=1))
    fleet.serve(fleet.repo, "--local", "--interval", "1h")
    eventually(lambda: fleet.get("nodes") if fleet.get("status")["applied"] else None)
    fleet.write("jobs", job("a1"), job("a2", command=["true"], priority=1))
    eventually(lambda: states(fleet) == {"a1": ("running", 1), "a2": ("succeeded", 1)})

    (fleet.repo / ".git").mkdir()
    (fleet.repo / ".git" / "index.lock").touch()
    fleet.remove("jobs")
    assert "git is at work" in eventually(lambda: fleet.get("status")["trouble"])
    assert len(states(fleet)) == 2

    fleet.write("jobs", job("a1", project="nobody"))
    (fleet.repo / ".git" / "index.lock").unlink()
    eventually(lambda: fleet.get("status")["attempted"].get("refusal"))
    del fleet.env["RECONCILER_SERVER"]
    assert "was not applied" in fleet.run("status").stdout
    fleet.write("jobs", job("a1"))
    assert str(fleet.server.process.pid) in fleet.apply(status=1)["error"]
    assert fleet.server.stop() == 0


def test_the_commands_work_through_a_server(fleet):
    gate, saved = fleet.top / "gate", fleet.top / "plan.json"
    fleet.serve()
    fleet.agent("gpu-0", "--labels", "rack=r1")
    script = f"echo one; until [ -e {gate} ]; do sleep 0.05; done; echo two"
    fleet.write("jobs", job("a1", command=script, env={"KEY": "hush"}), job("a2", resources={"gpus": 4}))
    plan = fleet.json("plan", "--out", saved)
    assert plan["target"] == {"cluster": "lab", "backend": "agents", "location": fleet.url}
    assert fleet.json("apply", "--plan", saved)["actions"] == plan["actions"]
    fleet.run("plan", "--detailed-exitcode")
    with fleet.start("logs", "a1", "-f") as follower:
        assert follower.stdout.readline() == "one\n"
        gate.touch()
        assert follower.communicate(timeout=60)[0] == "two\nteam-a/a1: attempt 1 succeeded\n"

    fleet.run("cordon", "gpu-0")
    fleet.write("more", job("a3", command="exit 3"))
    assert [each["job"] for each in fleet.apply()["pending"]] == ["team-a/a2", "team-a/a3"]
    assert fleet.json("nodes", "-l", "rack=r1")[0]["cordoned"]
    fleet.run("uncordon", "gpu-0")
    assert fleet.apply("--wait", status=1)["failedJobs"] == ["team-a/a3"]

    fleet.env["RECONCILER_TOKEN"] = fleet.token("read")
    assert fleet.json("explain", "a2")["suggestions"][0] == "ask for `gpus: 2`"
    assert fleet.json("pools")[0]["gpus"] == 2
    assert "rack" in [each["key"] for each in fleet.json("labels")]
    assert len(fleet.run("history").stdout.splitlines()) == 3
    assert fleet.json("prune", "--older-than", "0s", "--dry-run")["jobs"] == ["team-a/a1", "team-a/a3"]
    assert not any("hush" in json.dumps(fleet.get(route)) for route in ("snapshot", "applied", "job-events"))
    assert "admin" in fleet.apply(status=1)["error"]
    assert fleet.run("token", "create", "--role", "read", "--state-dir", fleet.state).stdout
    assert "local back end only" in fleet.run("down", "--yes", status=1).stderr
    fleet.write("cluster", doc("Cluster", "other"))
    assert "runs the cluster 'lab'" in fleet.run("plan", status=1).stderr


def test_every_route_but_health_needs_its_role_and_the_server_checks_a_repo_itself(fleet):
    fleet.serve()
    paths = {"/openapi.json": {"get": {}}}
    with httpx.Client(base_url=fleet.url, trust_env=False) as client:

        def ask(method, path, token=None, **options):
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            return client.request(method, path, headers=headers, **options)

        reader, admin = fleet.token("read"), fleet.env["RECONCILER_TOKEN"]
        description = ask("GET", "/openapi.json", reader).json()
        assert "exitCode" in description["components"]["schemas"]["JobView"]["properties"]
        paths |= description["paths"]
        assert ask("GET", "/healthz").status_code == ask("HEAD", "/healthz").status_code == 200
        del paths["/healthz"]
        for path, methods in paths.items():
            for method in methods:
                assert ask(method, path).status_code == 401, path
                if "agent" not in path:
                    assert ask(method, path, fleet.agent_token).status_code in (401, 403), path
                if method != "get":
                    assert ask(method, path, reader).status_code in (401, 403), path

        credential = Token.generate()
        fleet.access.join("gpu-0", credential.id, credential.digest)
        for token, body, status in (
            (credential.text, b"{", 400),
            (credential.text, b'{"version": 99}', 400),
            (credential.text, bytes(9 << 20), 413),
            (None, bytes(1 << 17), 401),
        ):
            answer = ask("POST", SYNC_PATH, token, content=body)
            assert (answer.status_code, list(answer.json())) == (status, ["error", "hint"])

        broken = {"files": {"a.yaml": "a2luZDogWw=="}, "revision": {"folder": "/"}, "replacing": ""}
        assert ask("POST", "/api/v1/apply", admin, json=broken).json()["diagnostics"][-1]["file"] == "a.yaml"
        for path in (
            "/api/v1/logs?job=a&offset=x",
            "/api/v1/nodes?selector=a+in",
            "/api/v1/explain?name=a",
            "/nope",
        ):
            answer = ask("GET", path, reader)
            assert (answer.status_code // 100, list(answer.json())) == (4, ["error", "hint"])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--listen", "8640"], "127.0.0.1:8640"),
        (["missing"], "not a folder"),
        (["--branch", "main"], "--git"),
        (["--git", "x", "--branch", "a..b"], "can't follow the branch"),
        (["--git", "x", "--path", "../up"], "leads out"),
    ],
)
def test_bad_settings_are_refused(lab, arguments, complaint):
    assert complaint in lab.run("serve", *arguments, status=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
def test_a_service_raises_its_limit_on_files_and_logs_no_token(fleet):
    script = 'ulimit -Sn 256; ulimit -Hn 900; JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/1) exec "$@"'
    server = fleet.serve(command=["sh", "-c", script, "sh", *COMMAND])
    assert server.says(r"the dashboard is at (\S+)\n")[1] == f"{fleet.url}/"
    assert "may open 900 files" in server.output
    assert re.search(r"Max open files +900 ", Path(f"/proc/{server.process.pid}/limits").read_text())


def test_apply_sees_a_push_at_once_and_ends_on_a_failed_hook(fleet):
    follow_git(fleet, "--interval", "1h")
    fleet.agent("gpu-0")
    once = f"[ -e {fleet.top}/tried ] || {{ touch {fleet.top}/tried; exit 1; }}"
    policy = doc("GpuPolicy", "linked", schedule="topology", hooks={"setup": ["sh", "-c", once]})
    fleet.write("pools", policy, doc("NodePool", "main", nodes=["gpu-*"], gpuPolicy="linked"))
    push(fleet)
    assert fleet.apply(status=1)["failedNodes"][0]["node"] == "gpu-0"
    assert fleet.apply()["failedNodes"] == []


def test_apply_that_loses_its_server_says_that_the_revision_stands(fleet):
    fleet.serve()
    agent = fleet.agent("gpu-0")
    fleet.apply()
    agent.kill()
    fleet.restart_server()
    fleet.write("jobs", job("a1"))
    with fleet.start("apply", "--yes") as applying:
        assert any(line.startswith("waiting") for line in applying.stdout)
        fleet.server.kill()
        assert "has accepted the revision" in applying.communicate(timeout=60)[0]
    assert applying.returncode == 1
    fleet.restart_server()
    agent.start()
    fleet.until_states(a1="running")


def test_apply_waits_for_agents_to_come_back_after_a_restart(fleet):
    fleet.serve()
    agent = fleet.agent("gpu-0")
    fleet.apply()
    agent.kill()
    fleet.restart_server()
    fleet.write("jobs", job("a1", command="exit 7"))
    with fleet.start("apply", "--yes", "--wait") as applying:
        assert any(line.startswith("waiting") for line in applying.stdout)
        agent.start()
        assert "exit code 7" in applying.communicate(timeout=60)[0]
    assert applying.returncode == 1


def test_a_plan_through_the_server_knows_which_secrets_are_set(fleet):
    fleet.write("jobs", job("a1", secrets={"TOKEN": "hub"}, suspend=True))
    fleet.serve(fleet.repo)
    desired = load(fleet.repo).require()

    def unmet():
        state = RemoteService(fleet.url, fleet.token("read")).state(desired)
        return state.observed.prerequisites.unmet(desired.jobs["team-a/a1"])

    assert unmet() == "the secret team-a/hub is not set"
    fleet.run("secret", "set", "team-a/hub", "--from-file", "cluster.yaml")
    assert unmet() == ""
