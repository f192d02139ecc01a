"""A health check that fails and then passes, by every way of seeing it."""

from contextlib import closing

from tests.support.cli import doc, eventually, job
from tests.support.dashboard import client_of
from tests.support.fleet import LiveFleet

SECRET = "a-secret-value"


def checked_pool(broken, nodes):
    script = f"[ ! -e {broken} ] || {{ echo '<fell off the bus>'; cat {broken}; exit 3; }}"
    check = {"name": "gpus", "run": ["sh", "-c", script], "interval": "1s"}
    return doc("NodePool", "main", nodes=nodes, healthChecks=[check])


def test_a_failing_node_is_closed_shown_and_reopened(tmp_path):
    broken = tmp_path / "broken"
    with closing(LiveFleet(tmp_path)) as fleet:
        fleet.write("pools", checked_pool(broken, ["gpu-*"]))
        fleet.write("jobs", job("old"))
        fleet.access.set_secret("team-a", "key", SECRET)
        fleet.serve(fleet.repo), fleet.agent("gpu-0")
        fleet.until_states(old="running")
        broken.write_text(SECRET)
        eventually(lambda: fleet.get("nodes")[0].get("closedByChecks"))
        fleet.write("jobs", job("old"), job("new"))
        fleet.until_states(old="running", new="pending")

        shown = f"gpus fails: exited 3\n    | <fell off the bus>\n    | {'*' * len(SECRET)}\n"
        assert shown in fleet.run("explain", "gpu-0").stdout
        assert "ready, closed, failing gpus" in fleet.run("nodes").stdout
        assert "gpus fails on 1 node of main; closed to new jobs: gpu-0" in fleet.get("status")["warnings"][0]
        assert "the health check gpus exited 3" in [each["message"] for each in fleet.get("events")]
        with client_of(fleet, fleet.token("read")) as reader:
            assert "&lt;fell off the bus&gt;" in reader.get("/nodes/gpu-0").text
            assert 'health_check_failing_nodes{check="gpus",pool="main"} 1.0' in reader.get("/metrics").text
        with client_of(fleet, fleet.token("user", "ana")) as user:
            for path in ("/nodes/gpu-0", "/api/v1/explain?name=gpu-0", "/api/v1/snapshot", "/api/v1/applied"):
                text = user.get(path).raise_for_status().text
                assert "gpus" in text and "fell off" not in text

        broken.unlink()
        fleet.until_states(old="running", new="running")
        assert [each["attempt"] for each in fleet.get("jobs")] == [1, 1]
        fleet.server.says("(?s)gpu-0: closed to new jobs.*gpu-0: no longer closed by a health check")


def test_with_no_server_each_apply_runs_the_checks(lab):
    broken = lab.top / "broken"
    broken.touch()
    lab.write("pools", checked_pool(broken, ["gpu-0"]))
    applied = lab.run("apply", "--yes")
    assert "gpu-0: the health check gpus exited 3, so it takes no new jobs" in applied.stdout + applied.stderr
    assert "fell off the bus" in lab.run("explain", "gpu-0").stdout
    broken.unlink()
    lab.write("jobs", job("a"))
    assert lab.apply()["jobs"]["running"] == 1
