"""Drives the real command, in a process of its own, on a cluster repo in a temporary folder."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests.support import preloaded

PROJECT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "reconciler"]
FOREVER = ["sleep", "600"]


def doc(kind, name, **spec):
    return {"apiVersion": "reconciler/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def job(name, project="team-a", command=FOREVER, resources=None, **spec):
    resources = {"gpus": 1} if resources is None else resources
    return doc("Job", name, project=project, command=command, resources=resources, **spec)


def need(program, found, reason=""):
    """Skips where a program is missing, except in CI, which has to install it."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            reason or f"{program} is not installed"
        )


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def read_up_to(stream, last):
    """What comes before this line. Unlike `iter(stream.readline, last)`, it doesn't spin at the stream's end."""
    lines = []
    while (line := stream.readline()) != last:
        assert line, f"it never said {last!r}, and ended with {lines[-10:]}"
        lines.append(line)
    return last[:0].join(lines)


class Workspace:
    """A repo and a state folder to run commands in: two nodes of two GPUs, and two teams with a quota of one."""

    def __init__(self, top):
        self.top = top
        self.repo = top / "repo"
        self.state = top / "state"
        self.repo.mkdir()
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith(("RECONCILER_", "GIT_"))
        }
        self.env = inherited | {
            "RECONCILER_STATE_DIR": str(self.state),
            "XDG_STATE_HOME": str(top / "xdg-state"),
            "XDG_CONFIG_HOME": str(top / "xdg-config"),
            "XDG_CACHE_HOME": str(top / "xdg-cache"),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            **{f"GIT_{role}_NAME": "Test" for role in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{role}_EMAIL": "test@example.org" for role in ("AUTHOR", "COMMITTER")},
        }
        self.write("cluster", doc("Cluster", "lab"))
        self.write("machines", doc("SimulatedNode", "gpu", count=2, gpus=2))
        self.write("pools", doc("NodePool", "main", nodes=["gpu-*"]))
        self.write("projects", doc("Project", "team-a", quota=1), doc("Project", "team-b", quota=1))

    def write(self, name, *documents):
        path = self.repo / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump_all(json.loads(json.dumps(documents)), sort_keys=False))

    def remove(self, name):
        (self.repo / f"{name}.yaml").unlink()

    def run(self, *arguments, status=0, command=COMMAND):
        """In the repo. With `status=None`, any exit status will do."""
        done = self._run(command, list(map(str, arguments)), self.repo)
        assert "Traceback" not in done.stderr, done.stderr
        assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def _run(self, command, arguments, cwd):
        if command is COMMAND and preloaded.can_run_with(self.env):
            return preloaded.run(arguments, cwd, self.env, timeout=180)
        return subprocess.run(
            [*command, *arguments],
            cwd=cwd,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )

    def start(self, *arguments, **options):
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        } | options
        return subprocess.Popen(
            [*COMMAND, *map(str, arguments)], cwd=self.repo, env=self.env, text=True, **options
        )

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "-o", "json", status=status).stdout)

    def apply(self, *arguments, status=0):
        return self.json("apply", "--yes", *arguments, status=status)

    def jobs(self):
        return {each["job"]: each for each in self.json("jobs")}

    def states(self):
        return {name: each["state"] for name, each in self.jobs().items()}

    def git(self, *arguments):
        done = subprocess.run(
            ["git", *arguments], cwd=self.repo, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def commit(self, message="A change"):
        if not (self.repo / ".git").exists():
            self.git("init", "--quiet", "--initial-branch=main")
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", message)
        return self.git("rev-parse", "HEAD")

    def close(self):
        if self.state.exists():
            self._run(COMMAND, ["down", "--yes"], self.top)
