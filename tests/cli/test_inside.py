"""`exec`, `port-forward`, `cp` and `run -it` on the local back end, with no server and with `serve --local`."""

import os
import signal
import socket
import sys
from contextlib import closing

import psutil
import pytest

from reconciler import Client
from reconciler.agent.agent import runs_in
from reconciler.backends.local import LocalBackend
from reconciler.model.errors import ReconcilerError
from tests.support.cli import eventually, job
from tests.support.fleet import LiveFleet
from tests.support.podman import IMAGE, private_podman
from tests.support.terminal import Terminal

ANSWERS_AT_THE_END = """
import os, socket
with socket.create_server(("127.0.0.1", int(os.environ["PORT_ECHO"]))) as server:
    open("listening", "w").close()
    while True:
        with server.accept()[0] as peer:
            peer.sendall(peer.makefile("rb").read().upper())
"""
ECHO = job("echo", command=[sys.executable, "-c", ANSWERS_AT_THE_END], ports=["echo", "other"])


def check_exec_port_and_copy(client, folder):
    eventually(lambda: client.exec("echo", "test -e listening").exit_code == 0)
    with (
        client.port_forward("echo", "echo") as forward,
        socket.create_connection(("127.0.0.1", forward.port)) as peer,
    ):
        peer.sendall(b"hello")
        peer.shutdown(socket.SHUT_WR)
        assert peer.makefile("rb").read() == b"HELLO"
    with pytest.raises(ReconcilerError, match="several ports"):
        client.port_forward("echo", 8888)
    client.exec("echo", "cat >result", input=b"saved")
    client.cp("echo", "result", folder)
    assert (folder / "result").read_text() == "saved"


def test_with_no_server_it_works_and_is_recorded_while_another_command_has_the_lease(lab):
    def recorded():
        return [each["type"] for each in lab.json("events", "--job", "echo")]

    lab.write("jobs", ECHO)
    lab.apply()
    with LocalBackend(lab.state, "lab").lease():
        check_exec_port_and_copy(Client.local(lab.repo, state_dir=lab.state), lab.top)
        before = recorded()
    assert before[-2:] == ["port-forward", "exec"]
    lab.apply()
    assert recorded() == before and not list((lab.state / "opened-sessions").iterdir())


def test_it_works_through_serve_local(tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.write(
            "machines",
            {
                "apiVersion": "reconciler/v1",
                "kind": "SimulatedNode",
                "metadata": {"name": "gpu-0"},
                "spec": {"gpus": 1},
            },
        )
        fleet.write("jobs", ECHO)
        fleet.serve(fleet.repo, "--local")
        fleet.until_states(echo="running")
        check_exec_port_and_copy(Client(fleet.url, fleet.env["RECONCILER_TOKEN"]), tmp_path)
        with fleet.start("exec", "echo", "--", "echo in; sleep 600") as caller:
            assert caller.stdout.readline() == "in\n"
            assert fleet.server.stop() == 0
            assert "error: " in caller.stdout.read()


def test_what_exec_leaves_behind_ends_with_the_job_also_after_its_supervisor_was_killed(lab):
    lab.write("jobs", job("a", command="until [ -e done ]; do sleep 0.05; done"))
    lab.apply()
    client = Client.local(lab.repo, state_dir=lab.state)
    [run] = [run for node in (lab.state / "nodes").iterdir() for run in runs_in(node)]
    left = int(client.exec("a", "nohup sleep 600 >/dev/null 2>&1 & echo $!").output)
    os.kill(run.claim().pid, signal.SIGKILL)
    eventually(lambda: not run.claim().is_alive())
    assert psutil.pid_exists(left)
    assert "the job has ended" in lab.run("exec", "a", "--", "touch done; sleep 600", status=1).stderr
    eventually(lambda: not run.is_running())
    assert (run.state().exit_code, psutil.pid_exists(left)) == (0, False)
    assert "has ended" in lab.run("exec", "a", "--", "true", status=1).stderr


def test_run_with_a_terminal_needs_no_server_and_takes_no_gang(lab):
    lab.apply()
    with Terminal(
        lab, "run", "-p", "team-a", "-g", 1, "-it", "--", "sh", "-c", "test -t 0 && ls cluster.yaml"
    ) as terminal:
        terminal.shows("cluster.yaml")
        assert terminal.status() == 0
    assert list(lab.states().values()) == ["succeeded"]
    assert "-it" in lab.run("run", "-it", "--replicas", 2, status=1).stderr


def test_a_terminal_in_a_container_is_hung_up_on_and_ends_with_the_job(lab):
    lab.write("jobs", job("a", image=IMAGE, env={"OF_THE_JOB": "yes"}, gracePeriod="1s"))
    with private_podman():
        lab.env |= {
            key: value
            for key, value in os.environ.items()
            if key.startswith(("CONTAINERS_", "XDG_R", "XDG_D"))
        }
        lab.apply()
        done = lab.run("exec", "a", "--", "echo $OF_THE_IMAGE $OF_THE_JOB $PWD; exit 4", status=4)
        assert done.stdout == "image yes /job\n"
        with Terminal(lab, "exec", "a") as terminal:
            eventually(lambda: terminal.is_raw)
            terminal.type(
                "trap 'echo >hung-up; exit' HUP; test -t 0 && echo $TERM-$((6*7)); while :; do sleep 1; done\r"
            )
            terminal.shows("vt100-42")
        eventually(lambda: list(lab.state.glob("work/team-a/*/hung-up")))
        with lab.start("exec", "a", "--", "echo in; sleep 600") as caller:
            assert caller.stdout.readline() == "in\n"
            lab.remove("jobs")
            lab.apply("--allow-mass-removal")
        assert caller.returncode != 0
