"""Notifications from a real server."""

from contextlib import closing

import pytest

from reconciler import Client
from tests.support.cli import doc, eventually, job
from tests.support.fleet import LiveFleet, project
from tests.support.receivers import Webhook


@pytest.mark.parametrize("backend", ["agents", "local"])
def test_news_reaches_a_receiver_that_was_down_while_the_server_was_killed(tmp_path, backend):
    with closing(LiveFleet(tmp_path)) as fleet, closing(Webhook()) as hook:
        hook.refusing.add("s3cret")
        hook.hanging.add("hangs")
        fleet.access.set_secret("team-a", "chat", f"{hook.url('s3cret')}\n{hook.url('hangs')}")
        fleet.write(
            "projects", project("team-a", notify="chat"), project("team-b", notify="unset", members=["ana"])
        )
        fleet.write("jobs", job("train", command="exit 3", resources={}))
        if backend == "agents":
            fleet.serve(fleet.repo)
            fleet.agent("gpu-0")
        else:
            fleet.write("machines", doc("SimulatedNode", "gpu-0", gpus=1))
            fleet.serve(fleet.repo, "--local")
        fleet.server.says("address 1 in the secret team-a/chat didn't take")
        assert "the secret team-b/unset isn't set" in fleet.run("status").stdout
        started = Client(fleet.url, fleet.token("user", "ana")).run("true", folder=None, notify="typo")
        assert "the secret team-b/typo is not set" in started.warnings[-1]
        fleet.server.kill()
        hook.refusing.clear()
        hook.posts.clear()
        fleet.restart_server()
        eventually(lambda: hook.posts["s3cret"] and hook.posts["hangs"])
        assert hook.lines("s3cret") == ["team-a/train: attempt 1 failed with exit code 3"]
        assert fleet.server.stop() == 0
        assert "s3cret" not in fleet.server.log.read_text()
