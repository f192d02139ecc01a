"""Joining, and what an agent does with its token and its folder."""

import json
import socket
import stat
import sys
from contextlib import closing

import psutil
import pytest
import yaml

from reconciler.wire.tokens import Token
from tests.support.cli import doc, eventually, job
from tests.support.fleet import IS_ROOT, LiveFleet

DIES_BEFORE_NOTING_THE_JOIN = """
import os
from reconciler.cli.main import main
from reconciler.client.agent_link import ServerLink
ServerLink._remember = lambda *_: os.kill(os.getpid(), 9)
main()
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Over TLS. Each test has nodes of its own."""
    with closing(LiveFleet(tmp_path_factory.mktemp("fleet"))) as fleet:
        fleet.serve(fleet.repo, "--tls")
        yield fleet


def without_token(agent):
    at = agent.arguments.index("--token")
    del agent.arguments[at : at + 2]
    return agent


def with_token(agent, token):
    agent.arguments[agent.arguments.index("--token") + 1] = token
    return agent


def test_a_job_never_sees_the_token_and_outlives_the_agent_which_needs_it_only_once(fleet):
    agent = fleet.agent("gpu-0", "--labels", "role=first", "--pass-env", "ALIAS", wait=False)
    agent.kill()
    agent.env |= {"ALIAS": fleet.agent_token}
    agent.start()
    command = "env; echo $$ > $OUT.new; mv $OUT.new $OUT; exec sleep 600"
    fleet.write(
        "jobs", job("a1", command=command, env={"OUT": str(fleet.top / "pid")}, constraints="role=first")
    )
    eventually((fleet.top / "pid").exists)
    process = psutil.Process(int((fleet.top / "pid").read_text()))
    credential = fleet.agent_dir("gpu-0") / "identity/credential.json"
    secrets = [
        Token.parse(each).secret
        for each in (fleet.agent_token, json.loads(credential.read_text())["credential"])
    ]
    visible = fleet.run("logs", "a1").stdout + str([each.cmdline() for each in fleet.processes()])
    assert "RECONCILER_NODE=gpu-0" in visible
    assert not any(secret in visible + str(process.parent().environ()) for secret in secrets)
    assert stat.S_IMODE(credential.stat().st_mode) == 0o600
    assert secrets[0] not in credential.read_text()

    second = fleet.run(*agent.arguments, status=1)
    assert f"another agent, process {agent.process.pid}" in second.stderr
    assert agent.stop() == 0
    renamed = fleet.run(*agent.arguments, "--name", "gpu-other", status=1)
    assert "belongs to node gpu-0" in renamed.stderr
    without_token(agent).start().says("connected to")
    assert process.is_running()
    fleet.remove("jobs")
    eventually(lambda: not process.is_running())


def test_a_name_is_taken_until_it_is_revoked_and_the_old_token_cannot_undo_that(fleet):
    agent = fleet.agent("gpu-1")
    twin = fleet.run(*agent.arguments, "--state-dir", fleet.top / "twin", status=1)
    assert "a node named gpu-1 has already joined" in twin.stderr
    fleet.run("token", "revoke", "gpu-1")
    agent.says("was revoked")
    agent.stop()
    assert "was revoked" in fleet.run(*agent.arguments, status=1).stderr
    with_token(agent, fleet.token("agent")).start().says("connected to")
    fleet.until("nodes", "ready", {"gpu-1": True})
    agent.stop()


def test_an_agent_killed_as_it_joins_gets_in_with_no_token(fleet):
    agent = fleet.agent("gpu-2", wait=False, command=[sys.executable, "-c", DIES_BEFORE_NOTING_THE_JOIN])
    assert agent.process.wait(60) == -9
    without_token(agent).start().says("connected to")
    fleet.until("nodes", "ready", {"gpu-2": True})
    agent.stop()


def test_this_machine_joins_from_a_config_file_whatever_gpus_it_has(fleet):
    config = fleet.top / "agent.yaml"
    config.write_text(
        f"server: {fleet.url}\ntoken: {fleet.agent_token}\nstate-dir: real\n"
        "labels: {version: 1.10, spot: no, rack: r1}\n"
    )
    agent = fleet.daemon("real", "agent", "run", "--config-file", config, "--labels", "rack=r2")
    name = socket.gethostname().lower()
    node = fleet.until("nodes", "ready", {name: True})[name]
    assert node["labels"].items() >= {"version": "1.10", "spot": "no", "rack": "r2"}.items()
    assert node["labels"]["gpu-count"] == str(node["gpus"])
    assert (fleet.top / "real/identity").is_dir()
    agent.stop()


def test_a_gang_meets_at_the_address_that_its_first_node_gives(fleet):
    agents = [fleet.agent(f"gpu-{n}", "--labels", "role=gang", "--address", f"127.0.0.{n}") for n in (3, 4)]
    spec = {"replicas": 2, "resources": {"gpus": 2}, "constraints": "role=gang"}
    fleet.write("gang", job("gang", command="echo $MASTER_ADDR:$MASTER_PORT", **spec))
    first = fleet.until_states(gang="succeeded")["gang"]["placements"][0]["node"]
    seen = {fleet.run("logs", "gang", "--replica", rank).stdout for rank in (0, 1)}
    assert [each.partition(":")[0] for each in seen] == [f"127.0.0.{first[-1]}"]
    for agent in agents:
        agent.stop()


def test_only_an_agent_token_of_this_server_joins(fleet):
    command = ("agent", "run", "--name", "gpu-5", "--state-dir", fleet.top / "refused", "--token")
    assert "needs the role agent" in fleet.run(*command, fleet.token("admin"), status=1).stderr
    assert "token pins" in fleet.run(*command, Token.generate("0" * 64).text, status=1).stderr
    assert "gpu-5" not in [grant.name for grant in fleet.access.grants()]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--server", "http://head.invalid"], "plain HTTP"),
        (["--token", "hello"], "isn't a reconciler token"),
        (["--token", ""], "hasn't joined"),
        (["--name", "a/b"], "not a valid node name"),
        (["--labels", "rack"], "has no value"),
        (["--default-user", "root"], "can't be root"),
        (["--allow-mount", "data"], "not an absolute path"),
        (["--simulate", "cluster.yaml"], "has no SimulatedNode"),
        (["--simulate", ".two.yaml"], "Choose one with --name: gpu-0, gpu-1"),
        (["--config-file", ".typo.yaml"], ".typo.yaml:2"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(fleet, tmp_path, flags, error):
    (fleet.repo / ".two.yaml").write_text(yaml.safe_dump(doc("SimulatedNode", "gpu", count=2, gpus=1)))
    (fleet.repo / ".typo.yaml").write_text(f"name: x\ntokn: {fleet.agent_token}\n")
    said = fleet.run("agent", "run", "--state-dir", tmp_path / "agent", *flags, status=1).stderr
    assert error in said
    assert fleet.agent_token not in said
    assert not (tmp_path / "agent").exists()


@pytest.mark.skipif(not IS_ROOT, reason="only root can change user")
def test_a_root_agents_job_is_nobody_and_cannot_read_the_credential(fleet):
    agent = fleet.agent("gpu-6", "--labels", "role=plain")
    command = f"id -un; touch mine && ! cat {fleet.agent_dir('gpu-6')}/identity/credential.json"
    fleet.write("plain", doc("Project", "plain"), job("who", "plain", command, constraints="role=plain"))
    fleet.until_states(who="succeeded")
    assert fleet.run("logs", "who").stdout.startswith("nobody\n")
    agent.stop()


def test_a_node_follows_the_server_to_a_new_certificate_given_one_new_token(tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.serve("--tls")
        agent = fleet.agent("gpu-0")
        (fleet.state / "tls").rename(tmp_path / "old-tls")
        fleet.restart_server()
        agent.says("token pins")
        agent.stop()
        with_token(agent, fleet.token("agent")).start().says("connected to")
        agent.stop()
        without_token(agent).start().says("connected to")
        assert [grant.name for grant in fleet.access.grants() if grant.role == "node"] == ["gpu-0"]
