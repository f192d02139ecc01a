"""Records what a release stores, for the upgrade tests. Run it once for each release, and never edit the result:

    git worktree add ../release COMMIT
    python -m tests.upgrade.record ../release tests/upgrade/recordings/COMMIT

The release's own server runs one scenario twice, with an agent and on Kubernetes. Databases are kept as SQL.
Paths, addresses and ids of the recording machine are replaced, and the TLS key is left out. Run it as root.
"""

import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
import zlib
from base64 import b64decode, b64encode
from contextlib import closing
from pathlib import Path

from reconciler.agent.supervisor.processes import boot_id
from tests.support import kube
from tests.support.cli import doc, eventually, job
from tests.support.fleet import LiveFleet
from tests.support.kubelet import Kubelet
from tests.upgrade.recordings import BOOT, SECRET, TOP, URL, answers, load_databases, secret_command

# So that a small state has a base and several segments of history.
_SMALL_HEAD = (
    "from reconciler.backends.kubernetes import state; state.HEAD_BYTES = 1500;"
    " from reconciler.cli.main import main; main()"
)


class Recorder(LiveFleet):
    def __init__(self, top, out):
        top.mkdir()
        super().__init__(top)
        self.out = out

    def token(self, role, name=""):
        return self.run("token", "create", "--role", role, "--name", name or f"the-{role}").stdout.strip()

    def scrubbed(self, text):
        for own, neutral in ((str(self.top), TOP), (self.url, URL), (boot_id(), BOOT)):
            text = text.replace(own, neutral)
        return re.sub(r'"machine":"\w+"', '"machine":""', text)

    def keep(self, name, content):
        text = content if isinstance(content, str) else json.dumps(content, indent=1) + "\n"
        (self.out / name).parent.mkdir(parents=True, exist_ok=True)
        (self.out / name).write_text(self.scrubbed(text))

    def keep_folder(self, name, folder):
        for path in folder.rglob("*"):
            if path.is_file() and "spare" not in path.name:  # random bytes, which reserve disk space
                self.keep(Path(name, path.relative_to(folder)), path.read_text())

    def play(self, kubernetes=False):
        """Leaves a job running, one finished, one waiting and one removed, after a change of quota."""
        spec, owner = ({"image": "job"}, {}) if kubernetes else ({}, {"runAs": "root"})
        teams = ("team-a", "team-b")
        self.write("projects", *(doc("Project", name, quota=1, **owner) for name in teams))
        (self.top / "secret").write_text(SECRET)
        secret_command(self, "set", "team-a/key", "--from-file", self.top / "secret", kubernetes=kubernetes)
        tokens = {"admin": self.token("admin", "operator"), "revoked": self.token("read", "leaked")}
        self.run("token", "revoke", "leaked")
        self.write("running", job("running", command="echo started; exec sleep 600", **spec))
        self.write("finished", job("finished", "team-b", "echo done", **spec))
        self.write("removed", job("removed", "team-b", resources={}, **spec))
        self.run("apply", "--yes")
        self.until_states(running="running", finished="succeeded", removed="running")
        self.remove("removed")
        self.write("projects", *(doc("Project", name, quota=2, **owner) for name in teams))
        waiting = {"command": 'echo "$KEY"', "resources": {"gpus": 2}, "secrets": {"KEY": "key"}}
        self.write("waiting", job("waiting", **waiting, **spec))
        self.run("apply", "--yes", "--allow-mass-removal")
        eventually(lambda: "removed" not in self.views("jobs"))
        self.keep_folder("repo", self.repo)
        self.keep("tokens.json", tokens)
        self.keep("answers.json", answers(self, kubernetes))
        self.keep("snapshot.json", self.run("snapshot").stdout)


def dump(path):
    """With its JSON as text, so that it can be read and searched."""

    def readable(found):
        return "CAST('{}' AS BLOB)".format(bytes.fromhex(found[1]).decode().replace("'", "''"))

    with closing(sqlite3.connect(path)) as connection:
        settings = [
            f"PRAGMA {name} = {connection.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("journal_mode", "application_id", "user_version")
        ]
        return re.sub(r"X'([0-9A-F]+)'", readable, "\n".join([*settings, *connection.iterdump(), ""]))


def record_fleet(fleet):
    fleet.serve()
    agent = fleet.agent("gpu-0")
    fleet.play()
    fleet.remove("running")
    fleet.run("plan", "--out", fleet.top / "plan.json", status=None)
    fleet.keep("plan-without-running.json", (fleet.top / "plan.json").read_text())
    fleet.server.stop()
    agent.stop()
    for name in ("state", "access"):
        fleet.keep(f"server/{name}.sql", dump(fleet.state / f"{name}.db"))
    fleet.keep_folder("agent", fleet.agent_dir("gpu-0"))
    load_databases(fleet.out / "server", fleet.top / "scrubbed")
    fleet.run("backup", fleet.out / "backup.tar.gz", "--state-dir", fleet.top / "scrubbed")


def record_kubernetes(fleet, plane):
    def essentials(item):
        kept = ("name", "namespace", "labels", "annotations", "finalizers")
        return item | {"metadata": {key: item["metadata"][key] for key in kept if key in item["metadata"]}}

    fleet.env["KUBECONFIG"] = str(plane.admin_config)
    fleet.serve("--kubernetes", command=[sys.executable, "-c", _SMALL_HEAD])
    fleet.play(kubernetes=True)
    fleet.server.stop()
    paths = {kind: f"{kube.OURS}/{kind}" for kind in ("configmaps", "secrets", "pods")} | {
        "nodes": kube.NODES
    }
    objects = {kind: list(map(essentials, plane.items(path))) for kind, path in paths.items()}
    for each in objects["configmaps"]:
        for key, packed in each["binaryData"].items():
            text = fleet.scrubbed(zlib.decompress(b64decode(packed)).decode())
            text = re.sub(r'"writer":"[^"]*"', '"writer":"recorded"', text)
            each["binaryData"][key] = b64encode(zlib.compress(text.encode())).decode()
    for each in objects["secrets"]:
        each["data"] = {key: value for key, value in each["data"].items() if not key.endswith(".pem")}
    for each in objects["nodes"]:
        del each["status"]
    fleet.keep("objects.json", objects)
    fleet.keep("snapshot.json", (fleet.out / "snapshot.json").read_text().replace(plane.server, URL))


def main(release, out):
    os.environ["PYTHONPATH"] = str(release)  # for every command that is started from here on
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        with closing(Recorder(top / "fleet", out / "fleet")) as fleet:
            record_fleet(fleet)
        (top / "plane").mkdir()
        plane = kube.ControlPlane(top / "plane")
        try:
            plane.start()
            os.environ["KUBECONFIG"] = str(plane.config)
            kubelet = Kubelet(plane, top / "kubelet")
            try:
                kubelet.add_node("gpu-0")
                with closing(Recorder(top / "kubernetes", out / "kubernetes")) as fleet:
                    record_kubernetes(fleet, plane)
            finally:
                kubelet.stop()
        finally:
            plane.stop()


if __name__ == "__main__":
    main(*(Path(each).resolve() for each in sys.argv[1:]))
