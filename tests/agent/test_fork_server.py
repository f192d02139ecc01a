"""Supervisors are forked from one process, and owe it nothing afterwards."""

import json
import os
import subprocess
import sys

import msgspec
import psutil

from reconciler.agent.launcher import RunSpec
from reconciler.agent.runs import SupervisedRun
from reconciler.agent.supervisor import processes, start
from tests.agent.node import order
from tests.support.cli import eventually


def fork_server(folder):
    """Supervisors have the same command line, and are younger."""
    alike = (each for each in psutil.process_iter(["cmdline"]) if str(folder) in (each.info["cmdline"] or ()))
    return min(alike, key=lambda each: (each.create_time(), each.pid))


def has_ended(process):
    return processes.find(process.pid) is None


def test_jobs_outlive_it_and_the_next_job_gets_another(node):
    first = order("echo up; until [ -e go ]; do sleep 0.05; done; exit 3")
    node.assign(first)
    node.until_logged("up")
    server = fork_server(node.root)
    assert server.pid == psutil.Process(node.only_run().claim().deputy.pid).ppid()
    assert server not in psutil.Process().children(recursive=True)
    server.kill()
    eventually(lambda: has_ended(server))
    node.assign(first, order("touch go", 2))
    eventually(lambda: [each.exit_code for each in node.sync().replicas] == [3, 0])


def test_it_ends_with_an_agent_that_is_killed(tmp_path):
    script = (
        "import pathlib, sys; from reconciler.agent.launcher import Launcher;"
        "(launcher := Launcher(pathlib.Path(sys.argv[1]))).warm_up(); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path / "doorbell"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        server = fork_server(tmp_path)
        agent.kill()
    eventually(lambda: has_ended(server))


def test_a_later_job_has_nothing_of_an_earlier_one(node):
    node.run("true", env={"EARLIER": "secret"})
    _, log = node.run('echo "[$EARLIER]"; ls /proc/$$/fd; grep SigIgn /proc/$$/status')
    *words, ignored = log.split()
    assert words == ["[]", "0", "1", "2", "SigIgn:"]
    assert int(ignored, 16) & ~(0b11 << 31) == 0  # 32 and 33 are glibc's own, which no program can reset


def test_an_agent_of_the_last_release_still_starts_one_by_its_script(tmp_path):
    spec = msgspec.to_builtins(RunSpec(("/bin/sh", "-c", "exit 4"), {}, tmp_path, tmp_path), enc_hook=str)
    spec |= {"segmentBytes": 1000, "token": os.urandom(16).hex(), "doorbell": str(tmp_path / "doorbell")}
    subprocess.run([sys.executable, "-I", "-S", start.__file__, tmp_path], input=json.dumps(spec), text=True)
    assert eventually(lambda: (end := SupervisedRun(tmp_path).state()) and end.exit_code) == 4
