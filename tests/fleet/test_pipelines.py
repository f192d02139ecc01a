"""`after` and `cron` through a real server and agent."""

from contextlib import closing

from tests.repo.helpers import commit, git
from tests.support.cli import job
from tests.support.clocks import Clocks
from tests.support.fleet import LiveFleet

DAY = 86_400


def test_a_pipeline_and_a_schedule_go_on_through_a_failure_and_an_outage(tmp_path):
    order, mended, code = tmp_path / "order", tmp_path / "mended", tmp_path / "code"
    clocks = Clocks(tmp_path / "clocks")
    code.mkdir()
    git(code, "init")
    (code / "nightly.sh").write_text("echo first; exit 3")
    commit(code)
    with closing(LiveFleet(tmp_path)) as fleet:
        trains = f"test $SEED = 1 -o -e {mended} && echo train >> {order}"
        fleet.write(
            "jobs",
            job("report", command=f"echo report >> {order}", after="train"),
            job("train", command=trains, matrix={"SEED": [1, 2]}, after="prep"),
            job("prep", command=f"sleep 0.3; echo prep >> {order}"),
            job("nightly", command="sh nightly.sh", cron="0 0 1 1 *", source={"repo": str(code)}),
        )
        fleet.serve(fleet.repo, command=clocks.command)
        fleet.agent("gpu-0")
        fleet.until_states(**{"train-seed-1": "succeeded", "train-seed-2": "failed"})
        fleet.run("retry", "nightly")
        fleet.until("jobs", "exitCode", {"nightly": 3})
        (code / "nightly.sh").write_text("echo second")
        commit(code)

        fleet.server.kill()
        clocks.step(3 * 366 * DAY)
        fleet.server.start(clocks.command).says("listening on")
        report = fleet.until("jobs", "exitCode", {"nightly": 0})["report"]
        assert (report["attempt"], order.read_text().split()) == (0, ["prep", "train"])
        assert "failed" in report["reason"]

        mended.touch()
        fleet.run("retry", "train-seed-2")
        assert fleet.until_states(report="succeeded")["nightly"]["attempt"] == 2
        assert order.read_text().split() == ["prep", "train", "train", "report"]
        logs = [fleet.run("logs", "nightly", "--attempt", each).stdout for each in (1, 2)]
        assert logs == ["first\n", "second\n"]
