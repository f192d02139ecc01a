"""Checking out `source`, with real git."""

import os
import pwd
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from reconciler.model.jobs import GitSource
from tests.agent.node import as_root, order


class Code:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.path, text=True).strip()

    def commit(self, text):
        (self.path / "file").write_text(text)
        self.git("add", "file")
        self.git("commit", "--message", text)
        return self.git("rev-parse", "HEAD")

    def at(self, ref="HEAD"):
        return {"source": GitSource(str(self.path), ref)}


@pytest.fixture(autouse=True)
def _no_git_config(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


@pytest.fixture
def code(tmp_path):
    return Code(tmp_path / "code")


def test_branches_tags_and_commits_are_checked_out_and_reported(node, code):
    first = code.commit("one")
    code.git("tag", "--annotate", "--message=A tag", "v1")
    for odd in ("-x", "+main", "a,b", "cafe"):
        code.git("update-ref", f"refs/heads/{odd}", first)
    latest = code.commit("two")
    for ref in (first[:8], "HEAD", "v1", "main", first, "-x", "+main", "a,b", "cafe"):
        end, log = node.run("cat file", asks=code.at(ref))
        assert (end.commit, log) == ((latest, "two") if ref in ("HEAD", "main") else (first, "one")), ref


def test_a_pinned_attempt_keeps_the_folder_as_it_is_and_needs_no_remote(node, code):
    first = code.commit("one")
    node.run("echo edited >file; echo saved >checkpoint", asks=code.at())
    code.commit("two")
    code.path.rename(code.path.with_name("away"))
    assert node.run("cat file checkpoint", asks=code.at(), commit=first)[1] == "edited\nsaved\n"
    code.path.with_name("away").rename(code.path)
    assert node.run("cat file checkpoint", asks=code.at())[1] == "twosaved\n"


def test_the_repo_of_a_git_hook_that_runs_us_is_left_alone(node, code, monkeypatch):
    code.commit("one")
    monkeypatch.setenv("GIT_DIR", str(code.path / ".git"))
    assert node.run("cat file", asks=code.at())[1] == "one"
    assert (code.git("branch", "--show-current"), code.git("remote")) == ("main", "")


@pytest.mark.parametrize(
    "ref", ["absent", "abcdef0", "main:refs/heads/other", "--upload-pack=touch ran", "*"]
)
def test_a_bad_ref_is_a_refusal(node, code, ref):
    code.commit("one")
    end, _ = node.run("touch ran", asks=code.at(ref))
    assert (end.state, end.commit, list(node.root.rglob("ran"))) == ("refused", "", [])
    assert end.message.startswith("can't check out its source: fatal:")


@pytest.mark.parametrize("repo", ["ext::touch ran", "--upload-pack=touch ran"])
def test_an_address_runs_nothing(node, repo):
    env = {"GIT_ALLOW_PROTOCOL": "ext:file"}
    end, _ = node.run("true", asks={"source": GitSource(repo)}, env=env)
    assert (end.state, list(node.root.rglob("ran"))) == ("refused", [])


def test_a_password_is_never_asked_for_and_no_secret_is_quoted(node):
    class Locked(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Locked) as server:
        threading.Thread(target=server.serve_forever).start()
        asks = {"source": GitSource(f"http://127.0.0.1:{server.server_port}/r"), "secrets": {"KEY": "key"}}
        env = {"GIT_ASKPASS": "echo", "no_proxy": "*"}
        try:
            end, _ = node.run("true", asks=asks, env=env, secrets={"KEY": "127.0.0.1"})
        finally:
            server.shutdown()
    assert end.state == "refused"
    assert "prompts disabled" in end.message and "http://***:" in end.message


def test_a_slow_fetch_holds_up_nothing_and_can_be_stopped(node):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        node.assign(order("true", asks={"source": GitSource(f"git://127.0.0.1:{server.getsockname()[1]}/r")}))
        with server.accept()[0]:
            assert node.sync().replicas[0].state == "running"
            node.assign(order("true", stop=True))
            assert (node.end().interrupted, node.end().exit_code) == (True, None)


@as_root
def test_git_runs_as_the_jobs_user(node, open_node):
    code = Code(open_node.root / "code")
    code.commit("one")
    subprocess.run(["chown", "-R", "nobody", code.path], check=True)
    node.allow()
    end, log = node.run("cat file", asks=code.at())
    if "can't mount" in log:
        pytest.skip("root may not mount here")
    owners = {path.lstat().st_uid for path in (node.root / "work/p/a.1").rglob("*")}
    assert (end.exit_code, log, owners) == (0, "one", {pwd.getpwnam("nobody").pw_uid})
