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
                assert (following.stdout.read(), following.wait()) == (
                    "after\nteam-a/a: attempt 1 succeeded\n",
                    0,
                )
            finally:
                following.kill()


def pushing(lab):
    """Gives the repo a remote. The function that it returns pushes the job `a` with a new command."""
    lab.commit()
    lab.git("init", "--quiet", "--bare", str(lab.top / "remote"))
    lab.git("remote", "add", "origin", str(lab.top / "remote"))

    def push(command, **spec):
        lab.write("jobs", job("a", command=command, **spec))
        lab.commit()
        lab.git("push", "--quiet", "origin", "main")

    return push


def test_right_after_a_push_it_follows_the_new_attempt(tmp_path):
    with closing(LiveFleet(tmp_path)) as fleet:
        push = pushing(fleet)
        push("echo first")
        fleet.serve("--git", tmp_path / "remote", "--interval", "1h"), fleet.agent("gpu-0")
        fleet.until_states(a="succeeded")
        push("echo second; sleep 600")
        (elsewhere := tmp_path / "elsewhere").mkdir()
        fleet.repo, clone = elsewhere, fleet.repo  # only the server can know of the push
        with fleet.start("logs", "a", "-f") as following:
            try:
                assert following.stdout.readline() == "second\n"
            finally:
                following.kill()
        fleet.repo = clone
        push("echo third")
        assert fleet.run("logs", "a", "-f").stdout == "third\n"
        push("echo fourth", project="nobody")
        refused = fleet.run("logs", "a", "-f", status=1)
        assert (refused.stdout, "is not applied" in refused.stderr) == ("", True)


def test_it_waits_until_somebody_applies_a_pushed_change(lab):
    push = pushing(lab)
    push("echo first")
    lab.apply("--wait")
    push("echo second")
    with lab.start("logs", "a", "-f") as following:
        try:
            assert following.stdout.readline().startswith("waiting for commit")
            lab.apply("--wait")
            assert (following.stdout.read(), following.wait()) == (
                "second\nteam-a/a: attempt 2 succeeded\n",
                0,
            )
        finally:
            following.kill()
