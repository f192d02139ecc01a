"""`token` and `secret`, beside a state folder and through a server."""

import subprocess
from pathlib import Path

import pytest

from reconciler.server.tls import fingerprint
from reconciler.store.access import AccessStore
from reconciler.wire.tokens import Token
from tests.support.cli import Workspace
from tests.support.guarded import guarded_app, serving


@pytest.fixture(params=["folder", "server"])
def lab(request, tmp_path):
    lab = Workspace(tmp_path)
    if request.param == "folder":
        yield lab
        return
    with serving(guarded_app(lab.state), force_tls=True) as url:
        token = AccessStore(lab.state).create_token("admin", pin=fingerprint(lab.state))
        lab.env |= {"RECONCILER_SERVER": url, "RECONCILER_TOKEN": token, "RECONCILER_STATE_DIR": "unused"}
        yield lab


def test_a_token_is_printed_alone_listed_and_revoked(lab):
    printed = lab.run("token", "create", "--role", "read", "--name", "ci", "--expires", "1d").stdout
    token = Token.parse(printed)
    assert (printed, token.pin) == (f"{token.text}\n", fingerprint(lab.state))
    listed = lab.json("token", "list")[-1]
    assert [listed[key] for key in ("id", "role", "name", "state")] == [token.id, "read", "ci", "valid"]
    assert listed["expiresAt"] - listed["createdAt"] == pytest.approx(86400)
    lab.run("token", "revoke", token.text)
    shown = lab.run("token", "list").stdout
    assert shown.splitlines()[-1].split()[:4] == [token.id, "read", "ci", "revoked"]
    assert "--expires: " in lab.run("token", "create", "--role", "read", "--expires", "soon", status=1).stderr
    assert "no token or node" in lab.run("token", "revoke", "nobody", status=1).stderr


def test_a_secret_is_set_from_standard_input_listed_and_deleted(lab):
    value = "two\nlines " + '"' * 60_000
    setting = lab.start("secret", "set", "hf", "-p", "team-a", stdin=subprocess.PIPE)
    assert "lines" not in setting.communicate(f"{value}\n", timeout=60)[0]
    assert AccessStore(lab.state).secret("team-a", "hf") == value
    assert [(each["project"], each["name"]) for each in lab.json("secret", "list")] == [("team-a", "hf")]
    lab.run("secret", "delete", "team-a/hf")
    assert AccessStore(lab.state).secrets() == []


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("hf", "one project"),
        ("team-a/hf -p team-b", "one project"),
        ("team-a/hf=hunter2", "command line"),
        ("team-a/hf", "is empty"),
        ("team-a/hf --from-file missing", "can't read missing"),
        ("../a/hf", "not a valid name"),
    ],
)
def test_a_secret_that_is_not_clear_is_refused(tmp_path, arguments, error):
    lab = Workspace(tmp_path)
    said = lab.run("secret", "set", *arguments.split(), status=1).stderr
    assert error in said and "hunter2" not in said
    assert not lab.state.exists()


def test_each_command_can_answer_in_json(tmp_path):
    lab, file = Workspace(tmp_path), tmp_path / "lab.tar.gz"
    token = Token.parse(lab.json("token", "create", "--role", "read")["token"])
    assert lab.json("token", "revoke", token.id)["id"] == token.id
    stored = lab.json("secret", "set", "team-a/hf", "--from-file", "cluster.yaml")
    assert "access.db" in lab.json("backup", file)["files"]
    assert lab.json("secret", "delete", "team-a/hf") == stored == {"project": "team-a", "name": "hf"}
    restored = lab.json("restore", file, "--state-dir", tmp_path / "new")["stateDir"]
    assert AccessStore(Path(restored)).secret("team-a", "hf").startswith("apiVersion")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("backup --server https://head.example.org", "the server's machine"),
        ("restore --kubernetes", "ConfigMaps"),
    ],
)
def test_a_backup_is_made_only_beside_the_state(tmp_path, arguments, cause):
    assert cause in Workspace(tmp_path).run(*arguments.split(), "lab.tar.gz", status=1).stderr
