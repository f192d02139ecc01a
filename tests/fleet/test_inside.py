"""`exec`, `port-forward`, `cp` and `run -it`, through a real server over TLS, to agents that nothing can reach."""

import hashlib
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import psutil
import pytest

from reconciler import Client
from reconciler.client.connection import Refused, Unavailable
from reconciler.client.identity import AgentFolder
from reconciler.client.relay import open_stream
from reconciler.client.service import RemoteService
from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Forbidden
from reconciler.server.stream_routes import STREAMS_PER_CALLER
from reconciler.wire import relay
from reconciler.wire.relay import ANSWER_PATH, NODE_OPEN_PATH
from reconciler.wire.streams import (
    Channel,
    Connect,
    Exec,
    ReadFolder,
    StreamCut,
    StreamRequest,
    TerminalSize,
    archive_of,
    exit_code_of,
)
from reconciler.wire.tokens import Token
from tests.support.cli import COMMAND, doc, eventually, job
from tests.support.fleet import LiveFleet, project
from tests.support.terminal import Terminal

pytestmark = pytest.mark.xdist_group("inside")

WEB = f"head -c 20000000 /dev/urandom >big; exec {sys.executable} -m http.server -b 127.0.0.1 $PORT_HTTP"


def projects(*members):
    """The jobs of `shared-a` and `shared-b` run as the agent's default user."""
    shared = (doc("Project", name) for name in ("shared-a", "shared-b"))
    return project("team-a", quota=4, members=list(members)), project("team-b", members=["eve"]), *shared


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with closing(LiveFleet(tmp_path_factory.mktemp("inside"))) as fleet:
        fleet.access.set_secret("team-a", "key", "hunter2-hunter2")
        fleet.write("projects", *projects("alice", "bob", "carol"))
        sweep = "[ $N = 3 ] || { mkdir results; echo $N >results/score; }"
        fleet.write(
            "jobs",
            job("web", command=WEB, ports=["http"], secrets={"KEY": "key"}),
            job("gang", command="echo $NODE_RANK >rank; sleep 600", replicas=2, resources={"gpus": 3}),
            job("sweep", command=sweep, matrix={"N": [1, 2, 3]}, resources={}),
            *(job(name, f"shared-{name}", command="echo >own; sleep 600", resources={}) for name in "ab"),
        )
        fleet.serve(fleet.repo, "--tls")
        for name in ("gpu-0", "gpu-1"):
            fleet.agent(name, gpus=5, isolated=True, wait=False)
        fleet.tokens = {name: fleet.token("user", name) for name in ("alice", "bob", "carol", "eve")}
        fleet.until_states(**dict.fromkeys(["web", "gang", "a", "b"], "running"))
        yield fleet


def client(fleet, name=None):
    return Client(fleet.url, fleet.tokens[name] if name else fleet.env["RECONCILER_TOKEN"])


def events(fleet, name, kind):
    return [each["message"] for each in fleet.get("events", job=name) if each["type"] == kind]


def test_exec_has_the_jobs_secrets_folder_and_exit_code_and_is_recorded_without_its_text(fleet):
    script = 'echo "$KEY $RECONCILER_JOB $(ls)"; echo wrong >&2; exit 7'
    done = fleet.run("exec", "web", "--token", fleet.tokens["bob"], "--", script, status=7)
    assert (done.stdout, done.stderr) == ("hunter2-hunter2 team-a/web big\n", "wrong\n")
    assert "bob opened a shell or ran a command" in events(fleet, "web", "exec")
    on_disk = (each for each in (fleet.top / "agents").rglob("*") if each.is_file())
    assert not any(b"hunter2" in each.read_bytes() for each in on_disk)
    assert client(fleet).exec("gang", "cat rank", replica=1).output == b"1\n"
    assert client(fleet).exec("web", ["no-such-program"]).exit_code == 127
    with pytest.raises(ReconcilerError, match="no replica 2"):
        client(fleet).exec("gang", "true", replica=2)


def test_large_input_and_output_flow_at_once_and_unchanged(fleet):
    data = os.urandom(30 << 20)
    echoed = client(fleet).exec("web", ["cat"], input=data).output
    assert hashlib.sha256(echoed).digest() == hashlib.sha256(data).digest()


def test_a_terminal_follows_its_size_and_its_ctrl_c_spares_the_job(fleet):
    with Terminal(fleet, "exec", "web") as terminal:
        eventually(lambda: terminal.is_raw)
        terminal.type("echo $TERM `stty size`; sh -c 'echo $((6*7)); exec sleep 600'\r")
        terminal.shows(r"vt100 30 100\s+42")
        terminal.resize(40, 120)
        terminal.type("\x03")
        terminal.shows(r"\^C")
        terminal.type("until [ \"`stty size`\" = '40 120' ]; do sleep 0.05; done; exit 5\r")
        assert (terminal.status(), terminal.is_raw) == (5, False)
    assert (fleet.views("jobs")["web"]["state"], fleet.views("jobs")["web"]["attempt"]) == ("running", 1)


def test_a_command_that_reads_nothing_is_hung_up_on_when_its_caller_is_killed(fleet):
    with open("/dev/zero") as endless:  # noqa: PTH123
        caller = fleet.start("exec", "web", "--", "echo $$; exec sleep 600", stdin=endless)
    with caller:
        pid = int(caller.stdout.readline())
        written = psutil.Process(caller.pid).io_counters
        eventually(lambda: written().read_chars == (fleet.get("nodes") and written().read_chars))
        caller.kill()
    eventually(lambda: not psutil.pid_exists(pid))


def test_a_shell_is_kept_from_the_projects_that_share_its_user(fleet):
    admin = client(fleet)
    other = admin.exec("b", "echo $PWD").output.decode().strip()
    [sleeper] = [
        each for each in fleet.processes() if each.name() == "sleep" and each.cwd().endswith(other[-12:])
    ]
    said = admin.exec("a", f"id -un; ls; ls {other}; cat /proc/{sleeper.pid}/environ")
    assert (said.output, len(said.errors.splitlines())) == (b"nobody\nown\n", 2)
    with Terminal(fleet, "exec", "b", "--", "tty >/dev/stdout; exec sleep 600") as terminal:
        device = terminal.shows(r"(/dev/pts/\d+)\s")[1]
        may_open = f"[ -r {device} ] || [ -w {device} ]"
        assert [admin.exec(name, may_open).exit_code for name in "ab"] == [1, 0]


def test_port_forward_carries_several_connections_and_only_to_declared_ports(fleet):
    admin = client(fleet)
    eventually(
        lambda: (
            admin.exec(
                "web",
                f"{sys.executable} -c 'import socket; socket.create_connection((\"localhost\", '$PORT_HTTP'))'",
            ).exit_code
            == 0
        )
    )
    wanted = admin.exec("web", "sha256sum <big").output.split()[0].decode()
    [ports] = fleet.views("jobs")["web"]["ports"]
    with pytest.raises(ConnectionRefusedError):  # so the relay is the only way there
        socket.create_connection(("127.0.0.1", ports["http"]))
    with fleet.start("port-forward", "web", "0", "--token", fleet.tokens["alice"]) as forward:
        try:
            address = forward.stdout.readline().split()[0]
            with ThreadPoolExecutor(3) as browsers:
                pages = browsers.map(
                    lambda _: httpx.get(f"http://{address}/big", trust_env=False, timeout=60), range(3)
                )
            assert [hashlib.sha256(each.content).hexdigest() for each in pages] == [wanted] * 3
        finally:
            forward.kill()
    assert events(fleet, "web", "port-forward").count("alice connected to the port http") == 1
    for typed in ("", "http", "0:http", ports["http"]):
        with admin.port_forward("web", typed) as forward:
            assert (forward.name, forward.port != ports["http"]) == ("http", True)
    for name, typed, why in (
        ("web", "0:22", "no port '22'"),
        ("web", "x:http", "number"),
        ("gang", 0, "no ports"),
    ):
        with pytest.raises(ReconcilerError, match=why):
            admin.port_forward(name, typed)
    with pytest.raises(ReconcilerError, match="no such port"):
        RemoteService(fleet.url, fleet.tokens["alice"]).open_stream("web", 0, Connect("http", 22))


def test_cp_reads_a_replica_and_gathers_a_finished_matrix(fleet, tmp_path):
    fleet.until_states(**{f"sweep-n-{n}": "succeeded" for n in (1, 2, 3)})
    done = fleet.run("cp", "sweep:results", tmp_path / "out", "--token", fleet.tokens["bob"])
    found = {str(each.relative_to(tmp_path)): each.read_text() for each in tmp_path.rglob("score")}
    assert found == {"out/sweep-n-1/results/score": "1\n", "out/sweep-n-2/results/score": "2\n"}
    assert (
        done.stderr == "1 job had no results: team-a/sweep-n-3\n" and len(list(tmp_path.glob("out/*"))) == 2
    )
    client(fleet).cp("gang", "rank", tmp_path, replica=1)
    assert (tmp_path / "rank").read_text() == "1\n"
    for name, path, why in (
        ("web", "nope", "has no 'nope'"),
        ("sweep", "nope", "no job of"),
        ("web", "../x", "within"),
    ):
        with pytest.raises(ReconcilerError, match=why):
            client(fleet).cp(name, path, tmp_path)


def test_only_the_owner_gets_in_and_only_members_read_files(fleet, tmp_path):
    mine = client(fleet, "alice").run("echo >result; sleep 600", folder=None, ports="http", name="mine").id
    fleet.until_states(mine="running")
    eventually(lambda: client(fleet, "alice").exec(mine, "ls result").exit_code == 0)
    tokens = fleet.tokens | {role: fleet.token(role) for role in ("read", "plan", "agent", "admin")}
    allowed = {}
    for who, token in tokens.items():
        for operation in (Exec(("true",)), Connect("http"), ReadFolder("result")):
            try:
                RemoteService(fleet.url, token).open_stream(mine, 0, operation).close()
            except ReconcilerError as error:
                if isinstance(error, Forbidden) or (isinstance(error, Refused) and error.status == 403):
                    continue
                assert "nothing in" in error.message
            allowed.setdefault(who, []).append(type(operation).__name__)
    everything, files = ["Exec", "Connect", "ReadFolder"], ["ReadFolder"]
    assert allowed == {"alice": everything, "admin": everything, "bob": files, "carol": files}
    assert len(events(fleet, mine, "port-forward")) == 2
    client(fleet, "alice").cancel(mine)


def test_a_stream_ends_once_its_token_is_revoked_or_its_member_removed(fleet):
    spare = fleet.token("user", "bob")
    with ExitStack() as stack:
        revoked, removed = (
            stack.enter_context(
                closing(RemoteService(fleet.url, token).open_stream("web", 0, Exec(("cat",))))
            )
            for token in (spare, fleet.tokens["carol"])
        )
        stack.callback(eventually, lambda: fleet.get("status")["applied"] and can_exec(fleet, "carol"))
        stack.callback(fleet.write, "projects", *projects("alice", "bob", "carol"))
        fleet.run("token", "revoke", Token.parse(spare).id)
        fleet.write("projects", *projects("alice", "bob"))
        for stream, why in ((revoked, "was revoked"), (removed, "not a member")):
            with pytest.raises(Forbidden, match=why):
                exit_code_of(stream.receive())
    eventually(lambda: not any(each.name() == "cat" for each in fleet.processes()))


def can_exec(fleet, name):
    try:
        return client(fleet, name).exec("web", "true").exit_code == 0
    except Forbidden:
        return False


def test_a_node_reads_only_the_folder_of_a_job_that_is_placed_on_it(fleet):
    def ask(node, name, operation, path=NODE_OPEN_PATH, off_by=0):
        credential = AgentFolder(fleet.agent_dir(node)).identity().credential
        [folder, *_] = fleet.top.glob(f"agents/*/work/team-a/{name}.*")
        request = StreamRequest(home, f"team-a/{name}", int(folder.suffix[1:]) + off_by, 0, 0, operation)
        return open_stream(fleet.url, credential, path, request)

    home = fleet.views("jobs")["web"]["placements"][0]["node"]
    [other] = set(fleet.agents) - {home}
    assert b"./rank" in b"".join(archive_of(ask(other, "gang", ReadFolder()), pytest.fail))
    for name, operation, off_by in (
        ("web", ReadFolder(), 0),
        ("gang", Exec(("id",)), 0),
        ("gang", ReadFolder(), 1),
    ):
        with pytest.raises(Forbidden):
            ask(other, name, operation, off_by=off_by)
    with pytest.raises(Refused, match="nobody waits"):
        ask(other, "gang", ReadFolder(), ANSWER_PATH.format(id="0" * 32))


def test_no_token_goes_to_a_server_with_another_certificate(fleet):
    token = Token.parse(fleet.tokens["alice"])
    with pytest.raises(ReconcilerError, match="neither the one that the token pins"):
        Client(fleet.url, Token(token.id, token.secret, "0" * 64).text).exec("web", "true")


def test_streams_that_nobody_reads_cost_the_server_little_memory_and_no_thread_and_are_bounded(fleet):
    server, service = psutil.Process(fleet.server.process.pid), RemoteService(fleet.url, fleet.tokens["bob"])
    memory, threads = server.memory_info().rss, server.num_threads()
    with ExitStack() as stack:
        endless = stack.enter_context(closing(service.open_stream("web", 0, Exec(("cat", "/dev/zero")))))
        assert endless.receive().channel == Channel.OUTPUT
        with pytest.raises(Unavailable, match="streams open"), ThreadPoolExecutor(8) as openers:
            opening = [
                openers.submit(service.open_stream, "gang", 0, ReadFolder())
                for _ in range(STREAMS_PER_CALLER)
            ]
            # A stream that has been read to its END is still open until it is closed.
            for each in sorted(opening, key=lambda each: each.exception() is not None):
                stack.enter_context(closing(each.result()))
        assert server.memory_info().rss - memory < 150 << 20 and server.num_threads() - threads < 20
        assert client(fleet, "alice").exec("web", "true").exit_code == 0


def test_run_with_a_terminal_ends_with_its_shell_or_when_that_is_hung_up(fleet, tmp_path):
    (tmp_path / "train.py").touch()
    alice = {"RECONCILER_TOKEN": fleet.tokens["alice"], "cwd": tmp_path}
    with (
        Terminal(fleet, "run", "-g", 1, "-it", "--name", "left", "--", "bash", **alice) as left,
        Terminal(fleet, "run", "-it", "--name", "cut", **alice) as cut,
    ):
        eventually(lambda: left.is_raw and cut.is_raw)
        left.type("ls; echo $((6*7))\r")
        left.shows(r"train\.py\S*\s+42")
        left.type("exit 3\r")
        assert left.status() == 3
        cut.type("echo $((6*7))\r")
        cut.shows("42")
    found = fleet.until_states(left="failed", cut="failed")
    assert (found["left"]["exitCode"], found["cut"]["exitCode"]) == (3, 129)

    with Terminal(fleet, "run", "-g", 5, "-it", "--name", "waits", **alice) as waits:
        waits.shows("waiting: ")
        waits.type("\x03")
        assert waits.status() == 130
    fleet.until_states(waits="cancelled")


def test_a_copy_that_is_cut_is_an_error_and_leaves_no_file(fleet, tmp_path):
    client(fleet).exec("gang", "truncate -s 20G huge")
    agent = fleet.agents[fleet.views("jobs")["gang"]["placements"][0]["node"]]
    with fleet.start("cp", "gang:huge", tmp_path) as copy:
        eventually(lambda: list(tmp_path.iterdir()))
        agent.kill()
        assert re.match("error: the connection to gpu-. was lost", copy.stdout.read())
    assert (copy.returncode, list(tmp_path.iterdir())) == (1, [])
    agent.start().says("connected to")

    def cleaned():
        done = subprocess.run([*COMMAND, "exec", "gang", "rm huge"], env=fleet.env, stdin=subprocess.DEVNULL)
        return done.returncode == 0

    eventually(cleaned)  # a job that an earlier agent started takes commands too


def test_a_terminal_is_hung_up_on_when_its_connection_is_silent_but_not_when_it_is_idle(fleet, monkeypatch):
    impatient = "import reconciler.wire.relay as r, reconciler.cli.main as m; r.SILENCE_SECONDS = 2; m.main()"
    fleet.server.kill()
    fleet.server.start([sys.executable, "-c", impatient]).says("listening on")
    eventually(lambda: not fleet.run("exec", "web", "true", status=None).returncode)
    service = RemoteService(fleet.url, fleet.tokens["bob"])
    shell = Exec(("sh", "-c", "echo $$; exec sleep 600"), TerminalSize(24, 80))
    with ExitStack() as stack:
        monkeypatch.setattr(relay, "PING_SECONDS", 0.1)
        idle = stack.enter_context(closing(service.open_stream("web", 0, shell)))
        kept = int(idle.receive().data)
        with monkeypatch.context() as patch:
            patch.setattr("reconciler.client.relay._WebSocketPipe.mind_silence", lambda _: None)
            silent = stack.enter_context(closing(service.open_stream("web", 0, shell)))
        dropped = int(silent.receive().data)
        eventually(lambda: not psutil.pid_exists(dropped))
        assert psutil.pid_exists(kept)

        monkeypatch.setattr(relay, "SILENCE_SECONDS", 0.1)
        with pytest.raises(StreamCut, match="was silent"):
            idle.receive()
