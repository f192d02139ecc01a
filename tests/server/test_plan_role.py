"""What a token with the role `plan` can and can't see, on every route of a real server."""

import re
from contextlib import closing

import pytest

from reconciler.server.dashboard import pages
from tests.support.cli import doc, eventually, job
from tests.support.dashboard import client_of
from tests.support.fleet import LiveFleet, project

PRIVATE = "hush"  # in every command, variable and output below
OPEN = {"/api/v1/whoami", "/api/v1/snapshot", "/api/v1/applied", "/api/v1/history", "/healthz"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Jobs that run, were refused and were removed, a hook that failed, and a project that is held back."""
    with closing(LiveFleet(tmp_path_factory.mktemp("fleet"))) as fleet:
        hooks = {
            "setup": ["sh", "-c", "echo hush-output; exit 3"],
            "reset": ["hush-reset"],
            "verify": ["hush-verify"],
        }
        fleet.write("projects", project("team-a", quota=2), project("team-b", paths=["team-b"]))
        fleet.write(
            "pools",
            doc("NodePool", "main", nodes=["gpu-0"]),
            doc("GpuPolicy", "broken", schedule="share", hooks=hooks),
            doc("NodePool", "other", nodes=["gpu-1"], gpuPolicy="broken"),
        )
        runs = job("runs", command="echo hush; sleep 600", env={"HUSH": "hush"}, secrets={"KEY": "hush-name"})
        source = {"repo": f"{fleet.top}/hush-repo"}  # it is missing, and git's message is stored
        fleet.access.set_secret("team-a", "hush-name", "a value")
        fleet.write("jobs", runs)
        fleet.write("refused", job("refused", source=source))
        fleet.write("removed", job("removed", source=source))
        fleet.serve(fleet.repo), fleet.agent("gpu-0"), fleet.agent("gpu-1")
        fleet.until_states(runs="running")
        for name in ("refused", "removed"):
            eventually(lambda name=name: PRIVATE in str(fleet.get("events", job=name)))
        fleet.until("nodes", "phase", {"gpu-1": "failed"})
        fleet.remove("removed")
        fleet.write("team-b/jobs", job("bad", "team-b", timeout="hush-typo"))
        fleet.get("status", fetch=True)
        yield fleet


def routes(fleet):
    with client_of(fleet, fleet.token("read")) as client:
        described = client.get("/openapi.json").json()["paths"]
    found = [(method.upper(), path) for path, methods in described.items() for method in methods]
    return [*found, *(("GET", each.path) for each in pages.router.routes), ("GET", "/openapi.json")]


def test_no_route_shows_it_a_command_env_or_output(fleet):
    token, answered = fleet.token("plan"), set()
    assert PRIVATE in str(fleet.get("status"))
    assert PRIVATE in str(fleet.get("explain", name="gpu-1"))
    with client_of(fleet, token) as client:
        for method, path in routes(fleet):
            answer = client.request(method, re.sub("{[^}]*}", "any", path))
            assert PRIVATE not in answer.text.lower(), path
            if answer.status_code not in (401, 403):
                answered.add(path)
        assert client.post("/sign-in", data={"token": token}).status_code == 403
    assert answered == OPEN


def test_its_plan_is_that_of_an_admin(fleet, tmp_path):
    token = fleet.run("token", "create", "--role", "plan").stdout.strip()
    for name in ("cluster", "pools", "projects", "jobs"):
        text = (fleet.repo / f"{name}.yaml").read_text()
        (tmp_path / f"{name}.yaml").write_text(text.replace("HUSH: hush", "HUSH: edited"))
    theirs, admins = fleet.json("plan", tmp_path, "--token", token), fleet.json("plan", tmp_path)
    for plan in (theirs, admins):  # `refused` comes and goes, and the work at risk grows
        plan["actions"] = [each | {"gpuHours": 0} for each in plan["actions"] if "refused" not in str(each)]
    assert {"type": "stop", "job": "team-a/runs", "reason": "changed"}.items() <= theirs["actions"][0].items()
    assert [theirs[key] for key in ("actions", "pending")] == [admins[key] for key in ("actions", "pending")]
    assert PRIVATE not in fleet.run("snapshot", tmp_path, "--token", token).stdout.lower()
