"""Puts back what `record.py` recorded of an earlier release."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from reconciler.reports.timeline import Timeline
from reconciler.reports.usage import usage
from tests.support.cli import PROJECT
from tests.support.kube import NODES, OURS, pod_path

RECORDINGS = Path(__file__).parent / "recordings"
RELEASES = sorted(each.name for each in RECORDINGS.glob("*/"))
TOP, URL, BOOT = "/recorded", "http://recorded.invalid", "recorded-boot"  # in the place of the machine's own
SECRET = "the value of the secret"


def read(path):
    return json.loads(path.read_text())


def load_databases(dumps, folder):
    """A server's state folder."""
    folder.mkdir(exist_ok=True)
    (folder / "reconciler.lock").touch()
    for dump in dumps.glob("*.sql"):
        path = folder / f"{dump.stem}.db"
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(dump.read_text())


def load_repo(recording, repo):
    shutil.rmtree(repo)
    shutil.copytree(recording / "repo", repo)


def load_objects(recording, plane, kubelet):
    """The kubelet starts the Pods that were running, as it would any others."""
    objects = read(recording / "objects.json")
    for kind in ("configmaps", "secrets"):
        for each in objects[kind]:
            plane.post(f"{OURS}/{kind}", each)
    for node in objects["nodes"]:
        name = node["metadata"]["name"]
        kubelet.frozen.add(name)
        kubelet.add_node(name)
        plane.patch(f"{NODES}/{name}", node)
    for pod in objects["pods"]:
        plane.post(f"{OURS}/pods", pod)
        if pod["status"]["phase"] != "Running":
            plane.patch(f"{pod_path(pod)}/status", {"status": pod["status"]})
    kubelet.frozen.clear()


def secret_command(lab, *arguments, kubernetes):
    """On Kubernetes the server's roles leave out projects' secrets, so an administrator's kubeconfig is used."""
    if not kubernetes:
        return lab.json("secret", *arguments)
    with patch.dict(lab.env):
        del lab.env["RECONCILER_SERVER"], lab.env["RECONCILER_STATE_DIR"]
        return lab.json("secret", *arguments, "--kubernetes")


def answers(lab, kubernetes=False):
    """What an upgrade must leave as it is. Wording may change, and so may what grows with time."""

    def fields(rows, *names):
        return [{name: row[name] for name in names} for row in rows]

    used = lab.json("usage", "--since", "36500d")
    return {
        "jobs": fields(lab.json("jobs"), "job", "state", "attempt", "placements", "startedAt", "endedAt"),
        "events": fields(lab.json("events"), "serial", "at", "type", "job", "node"),
        "usage": {"since": used["since"], "quotaChanges": used["quotaChanges"]},
        "gpuHoursOfFinishedJobs": [
            each["gpuHours"] for each in used["projects"] if each["project"] == "team-b"
        ],
        "tokens": [each for each in lab.json("token", "list") if each["name"] != "dashboard-link"],
        "secrets": fields(secret_command(lab, "list", kubernetes=kubernetes), "project", "name"),
    }


def is_killed_upgrading(step, what, path):
    """False once the upgrade has fewer steps than that."""
    command = [sys.executable, "-m", "tests.upgrade.killed", str(step), what, path]
    status = subprocess.run(command, cwd=PROJECT, timeout=180).returncode
    assert status in (0, -signal.SIGKILL)
    return status != 0


def usage_from(window, since):
    timeline = Timeline()
    timeline.feed(window.events)
    timeline.truncated = window.truncated
    return usage(timeline, since, since + 10**7)
