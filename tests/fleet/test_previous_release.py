"""A real server, and an agent of the release before it, played from that release's own messages.

`agent_0_1/requests.json` is what a real agent of 0.1.0 sent, and `reply_schema.json` is `msgspec.json.schema` of
that release's `SyncReply`. Record both again at each release.
"""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import jsonschema
import msgspec
import pytest

from reconciler.client.connection import connect
from reconciler.wire.release import installed_version
from reconciler.wire.sync import SyncReply
from reconciler.wire.tokens import Token
from tests.support.cli import doc, eventually, job
from tests.support.fleet import LiveFleet, project

RECORDED = Path(__file__).with_name("agent_0_1")
REQUESTS = json.loads((RECORDED / "requests.json").read_text())
REPLY_SCHEMA = json.loads((RECORDED / "reply_schema.json").read_text())
SAFE_TO_IGNORE = {  # the fields added since, each with a comment on why
    "streams",  # sent only to an agent that says that it takes them
    "timeout",  # `deadline` says the same
    "listedScript",  # an older agent fills in no variables anyway
    "sharesUser",  # an older agent lets projects with one `runAs` share everything, as it always has
    "claim",  # a job that has one is refused on agents
    "faultsCleared",  # `clear-fault` is refused for a node whose agent would ignore it
    *("folders", "serials", "remove", "jobs"),  # sent only to an agent that says that it knows them
    *("upload", "move", "sources", "ownCopy"),  # a job that has either is never started by an older agent
    "isSending",  # an older agent sends no folder
    *("healthChecks", "interval"),  # an older agent runs none, and `status` says so
}


class RecordedAgent:
    """Sends the recorded requests, changing only the ids and counters that it has to quote from the server."""

    def __init__(self, fleet):
        credential = Token.generate()
        join = REQUESTS["join"] | {"id": credential.id, "digest": credential.digest}
        with connect(fleet.url, fleet.agent_token) as client:
            client.post("/api/v1/agent/join", json=join).raise_for_status()
        self.client, self.sequence = connect(fleet.url, credential.text), 0
        self.post(REQUESTS["first"])

    def post(self, request):
        self.sequence += 1
        request = request | {"session": REQUESTS["first"]["session"], "sequence": self.sequence}
        self.reply = self.client.post("/api/v1/agent/sync", json=request).raise_for_status().json()
        jsonschema.validate(self.reply, REPLY_SCHEMA)
        self.assignment = self.reply.get("assignment", {})
        assert self.reply["version"] == self.assignment.get("version", 1) == 1

    def sync(self, name, more=()):
        request, config = copy.deepcopy(REQUESTS[name]), self.assignment.get("config", {})
        report = request["report"] | {"serial": config.get("serial", 0)} | dict(more)
        for status, order in zip(
            report.get("replicas", ()), self.assignment.get("replicas", ()), strict=False
        ):
            status["serial"] = order["serial"]
        if "reset" in report:
            report["reset"]["serial"] = config["reset"]["serial"]
        for answer, asked in zip(request.get("logs", ()), self.reply.get("logs", ()), strict=False):
            answer["id"] = asked["id"]
        followed = {key: self.assignment[key] for key in ("store", "generation") if self.assignment}
        self.post(request | followed | {"report": report, "ticket": self.reply["ticket"], "seen": ""})
        return self.assignment


@pytest.fixture
def fleet(tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.serve(fleet.repo)
        yield fleet


def test_an_old_agent_joins_runs_jobs_serves_logs_and_is_reset(fleet):
    agent = RecordedAgent(fleet)
    with closing(agent.client):
        fleet.write("jobs", job("a1", ports=["web"]), job("b1", "team-b"))
        orders = eventually(lambda: len(found := agent.sync("idle").get("replicas", ())) == 2 and found)
        assert [order["start"]["job"] for order in orders] == ["team-a/a1", "team-b/b1"]
        eventually(lambda: agent.sync("running") and fleet.views("jobs")["a1"]["state"] == "running")
        assert not any("start" in order for order in agent.assignment["replicas"])

        with ThreadPoolExecutor() as pool:
            logs = pool.submit(fleet.run, "logs", "a1")
            eventually(lambda: agent.sync("running") and agent.reply.get("logs"))
            agent.sync("log")
            eventually(lambda: agent.sync("log_end") and logs.done())
        assert logs.result().stdout == "hello\n"

        with ThreadPoolExecutor() as pool:
            refused = pool.submit(fleet.run, "exec", "a1", "--", "true", status=1)
            eventually(lambda: agent.sync("running") and refused.done())
        assert "Upgrade reconciler on that node" in refused.result().stderr

        agent.sync("exited")
        assert fleet.until_states(a1="failed", b1="running")["a1"]["exitCode"] == 3

        fleet.remove("jobs")
        eventually(lambda: all(order.get("stop") for order in agent.sync("one_left")["replicas"]))
        policy = doc("GpuPolicy", "p", schedule="share", hooks={"setup": ["true"]})
        fleet.write("pools", doc("NodePool", "main", nodes=["gpu-*"], gpuPolicy="p"), policy)
        reset = eventually(lambda: agent.sync("idle")["config"].get("reset"))
        assert reset["target"]["setup"] == ["true"]
        agent.sync("reset_done")
        eventually(lambda: agent.sync("idle")["config"]["labels"]["gpu.schedule"] == "share")


def test_an_old_agent_is_never_told_to_start_a_job_that_has_an_upload(fleet):
    """Not even if it takes the place of a new one that has just been given the job."""
    fleet.write("projects", project("team-a", members=["ann"]))
    agent, new = RecordedAgent(fleet), {"workingFolders": "move"}
    with closing(agent.client):
        eventually(lambda: agent.sync("idle").get("config", {}).get("labels"))
        fleet.run("run", "-d", "-p", "team-a", "--name", "sent", "--", "true")
        eventually(lambda: agent.sync("idle") and "an agent too old" in fleet.views("jobs")["sent"]["reason"])
        [order] = eventually(lambda: agent.sync("idle", new).get("replicas"))
        assert order["start"]["launch"]["upload"]
        assert not any("start" in each for each in agent.sync("idle").get("replicas", ()))
        eventually(lambda: "upgrade the agent" in str(fleet.get("events", job="team-a/sent")))


def test_nodes_shows_each_agents_release(fleet):
    RecordedAgent(fleet).client.close()
    fleet.agent("gpu-1")
    fleet.until("nodes", "agentVersion", {"gpu-0": "before 0.2.0", "gpu-1": installed_version()})


def test_a_reply_has_no_new_field_that_an_old_agent_must_not_ignore():
    """It would drop the field in silence. If that does harm, raise the protocol's version: see `wire.sync`."""

    def fields(schema):
        return {name for each in schema["$defs"].values() for name in each.get("properties", ())}

    assert fields(msgspec.json.schema(SyncReply)) ^ fields(REPLY_SCHEMA) == SAFE_TO_IGNORE
