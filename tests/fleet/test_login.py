"""`login`: what it keeps, and which commands then go where."""

import json
import os
import pty
import stat
import subprocess
from contextlib import closing

import pytest

from reconciler.client.login import find_server, login_path
from reconciler.client.login_file import NO_LOGINS, write_logins
from tests.support.cli import COMMAND, Workspace, doc, eventually, job
from tests.support.fleet import LiveFleet, project

pytestmark = pytest.mark.xdist_group("login")
ANA = "ana@example.org"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with closing(LiveFleet(tmp_path_factory.mktemp("fleet"))) as fleet:
        fleet.write("projects", project("team-a", members=[ANA]), project("team-b"))
        fleet.write("jobs", job("a1"))
        fleet.serve(fleet.repo)
        fleet.until_states(a1="pending")
        yield fleet


@pytest.fixture
def laptop(tmp_path):
    """In a repo of another cluster, with none of our variables set."""
    laptop = Workspace(tmp_path)
    laptop.write("cluster", doc("Cluster", "toy"))
    del laptop.env["RECONCILER_STATE_DIR"]
    laptop.file = tmp_path / "xdg-config" / "reconciler" / "login.json"
    return laptop


def piped(laptop, text, *arguments):
    with laptop.start(*arguments, stdin=subprocess.PIPE) as process:
        return process.communicate(text, timeout=60)[0], process.returncode


def test_after_a_login_commands_go_to_the_server_unless_told_otherwise(fleet, laptop):
    said, status = piped(laptop, fleet.token("user", ANA) + "\n", "login", fleet.url + "/")
    assert status == 0 and f"You are {ANA}, with the role user" in said and "Your projects: team-a" in said
    assert stat.S_IMODE(laptop.file.stat().st_mode) == 0o600
    assert list(laptop.jobs()) == ["team-a/a1"]
    assert "export RECONCILER_SERVER=local" in laptop.run("plan", status=1).stderr
    assert "export RECONCILER_SERVER=local" in laptop.run("init", laptop.top / "new").stdout
    assert laptop.json("jobs", "--server", "local") == []
    assert "no state" in laptop.run("down", "--yes").stdout
    laptop.run("plan", "--offline")
    assert laptop.json("token", "list", "--state-dir", laptop.state) == []
    assert laptop.json("logout") == {"server": fleet.url, "kept": []}
    assert not laptop.file.exists() and laptop.json("whoami")["server"] is None


def test_the_prompt_shows_no_token(fleet, laptop):
    token, (ours, theirs) = fleet.token("user", "bo"), pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "login", fleet.url],
        env=laptop.env,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
    ) as process:
        shown = bytearray()
        eventually(lambda: shown.extend(os.read(ours, 4096)) or b"(not shown)" in shown)
        os.write(ours, f"{token}\n".encode())
        assert process.wait(60) == 0
    shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"You are in no project yet" in shown and token.encode() not in shown


def test_a_token_that_is_refused_replaces_nothing(fleet, laptop):
    laptop.file.parent.mkdir(parents=True)
    laptop.file.write_text("{")
    assert "is damaged" in laptop.run("jobs", status=1).stderr
    laptop.run("login", fleet.url, "--token", fleet.token("read"))
    kept = laptop.file.read_text()
    assert (
        "has the role agent" in laptop.run("login", fleet.url, "--token", fleet.agent_token, status=1).stderr
    )
    assert laptop.file.read_text() == kept
    assert laptop.json("login", fleet.url)["role"] == "read"  # with no token, the kept one is checked again
    laptop.file.write_text(json.dumps(json.loads(kept) | {"version": 99}))
    assert "Upgrade reconciler" in laptop.run("logout", status=1).stderr


@pytest.mark.parametrize(
    ("given", "variables", "found"),
    [
        ((), {}, ("https://b:1", "for-b")),
        (("HTTPS://A:1/",), {}, ("HTTPS://A:1/", "for-a")),
        ((), {"SERVER": "https://a:1"}, ("https://a:1", "for-a")),
        ((), {"TOKEN": "other"}, ("https://b:1", "other")),
        (("https://b:2",), {}, ("https://b:2", "")),
        (("http://b:1",), {}, ("http://b:1", "")),
        (("https://b:1/elsewhere",), {}, ("https://b:1/elsewhere", "")),
        ((), {"SERVER": "local"}, None),
        ((), {"STATE_DIR": "/state"}, None),
    ],
)
def test_a_kept_token_goes_only_to_its_own_server(tmp_path, monkeypatch, given, variables, found):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for name in ("SERVER", "TOKEN", "STATE_DIR"):
        monkeypatch.setenv(f"RECONCILER_{name}", variables.get(name, ""))
    logins = NO_LOGINS.with_login("https://a:1", "for-a").with_login("https://b:1", "for-b")
    write_logins(login_path(), logins)
    assert find_server(*given) == found
    assert logins.without("https://b:1").current == ""
