"""`logs -f` through a server."""

from contextlib import closing

from tests.support.cli import job
from tests.support.fleet import LiveFleet


def test_it_goes_on_where_it_was_after_the_server_and_the_agent_were_away(tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        command = f"echo before; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo after"
        fleet.write("jobs", job("a", command=command))
        server, agent = fleet.serve(fleet.repo), fleet.agent("gpu-0")
        fleet.until_states(a="running")
        with fleet.start("logs", "a", "-f") as following:
            try:
                assert following.stdout.readline() == "before\n"
                server.kill()
                assert following.stdout.readline().endswith("still trying\n")
                agent.kill()
                (tmp_path / "go").touch()
                server.start().says("listening on")
                assert "doesn't answer" in fleet.run("logs", "a", status=1).stderr
                agent.start()
                assert (following.stdout.read(), following.wait()) == ("after\n", 0)
            finally:
                following.kill()
