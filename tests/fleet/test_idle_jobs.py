"""`idleTimeout` with a real server, and an agent that plays a load."""

from contextlib import closing

import yaml

from reconciler import Client
from tests.support.cli import doc, eventually, job
from tests.support.fleet import LiveFleet, project
from tests.support.receivers import Webhook

LOAD = [{"jobs": "notebook", "utilisation": "0%"}, {"jobs": "train", "utilisation": "90%"}]
MARK = "its GPUs have been idle for 1s, so it may be stopped for a waiting job"


def test_an_idle_job_is_marked_and_makes_way_and_comes_back_when_retried(tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet, closing(Webhook()) as hook:
        fleet.access.set_secret("team-a", "chat", hook.url("chat"))
        team_a = project("team-a", quota=3, idleTimeout="1s", notify={"secret": "chat", "events": "idle"})
        fleet.write("projects", team_a, project("team-b", members=["bo"]))
        fleet.write("jobs", job("notebook"), job("train"), job("unmeasured"))
        (hardware := tmp_path / "hardware.yaml").write_text(
            yaml.safe_dump(doc("SimulatedNode", "gpu-0", gpus=3, load=LOAD))
        )
        fleet.serve(fleet.repo)
        fleet.agent("gpu-0", "--simulate", hardware, gpus=None)
        jobs = fleet.until("jobs", "reason", {"notebook": f"idle: {MARK}"})
        assert [each["state"] for each in jobs.values()] == ["running"] * 3
        assert jobs["train"]["reason"] == jobs["unmeasured"]["reason"] == ""
        eventually(lambda: hook.posts["chat"])
        assert hook.lines("chat") == [f"team-a/notebook: {MARK}"]
        followed = fleet.run("wait", "notebook", "--timeout", "1s", status=None)
        assert MARK in followed.stdout + followed.stderr

        Client(fleet.url, fleet.token("user", "bo")).run("true", name="next", gpus=1, folder=None)
        fleet.until_states(next="succeeded", notebook="suspended", train="running", unmeasured="running")
        fleet.restart_server()
        explained = fleet.run("explain", "notebook").stdout
        assert "`reconciler retry team-a/notebook` queues it again" in explained
        assert "for team-b/next, as its GPUs were idle" in explained
        fleet.run("retry", "notebook")
        assert fleet.until_states(notebook="running")["notebook"]["attempt"] == 2
