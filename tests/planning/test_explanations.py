"""What `explain` says that a job waits for, held against what then happens."""

import pytest

from tests.support.cli import doc, job
from tests.support.clusters import DAY, HOUR, Lab, reasons, starts


def beyond_quota():
    return Lab().pool(gpus=4).projects(a=1, b=1).jobs("a", 4).after(5 * HOUR).jobs("b", 3).after(HOUR)


def behind_a_hold():
    lab = Lab().pool(gpus=4).projects(a=0, b=0).job("a/long").after(DAY)
    return lab.job("b/big", 4).after(100).job("a/next").after(100)


def on_probation():
    lab = Lab().pool().projects(a=0, b=1).job("a/victim").after(HOUR).job("b/broken", restart="always")
    lab.settle()
    lab.exit("b/broken", 127)
    lab.settle()
    lab.now += 10
    lab.settle()
    return lab


def behind_a_minimum_runtime():
    lab = Lab().pool().put("Project", "a", minRuntime="2h").projects(b=1).job("a/young").after(HOUR)
    return lab.job("b/new").after(10)


def away_from_its_checkpoint():
    lab = Lab().pool("x", labels={"zone": "x"}).projects(a=0, b=1).job("a/saves", checkpointEvery="30m")
    return lab.after(HOUR).pool("y").job("b/new", constraints="zone=x").after(100)


@pytest.mark.parametrize(
    ("cluster", "job_id", "words"),
    [
        (
            beyond_quota,
            "b/b2",
            "would lose 6 GPU-hours. Beyond its quota, a job may cost others at most 1 GPU-hour ",
        ),
        (behind_a_hold, "a/next", "until it may borrow the room that is held for b/big"),
        (on_probation, "b/broken", "waits for its probation to end"),
        (behind_a_minimum_runtime, "b/new", "until a/young may be displaced"),
    ],
)
def test_a_job_starts_when_explain_says_and_no_sooner(cluster, job_id, words):
    lab = cluster()
    explained = lab.explain(job_id)
    assert words in explained.waits_for
    lab.now = explained.waits_until - 1
    assert job_id not in starts(lab.apply())
    lab.now = explained.waits_until
    assert job_id in starts(lab.apply())


def test_no_time_is_promised_to_a_job_whose_share_an_earlier_job_will_take():
    lab = beyond_quota()
    explained = lab.explain("b/b3")
    assert explained.waits_until is None
    assert explained.job.reason.endswith("it is beyond the quota of b, and waits for other jobs to end")
    assert starts(lab.after(DAY).plan()) == ["b/b2"]


def test_a_job_finds_its_own_deadline_behind_those_of_many_others(monkeypatch):
    until = beyond_quota().explain("b/b2").waits_until
    monkeypatch.setattr("reconciler.reports.outlook._MOST_DEADLINES", 0)
    assert beyond_quota().explain("b/b2").waits_until == until


def test_only_the_holds_that_keep_a_job_out_are_named(monkeypatch):
    monkeypatch.setattr("reconciler.scheduling.holds.MOST_HOLDS", 2)
    lab = Lab().projects(a=0, b=0, c=0)
    for zone in "xy":
        lab.pool(zone, gpus=4, labels={"zone": zone}).job(f"a/on-{zone}", constraints=f"zone={zone}")
    lab.after(DAY).job("b/big", 4, constraints="zone=x").job("c/big", 4, constraints="zone=y").after(100)
    for zone in "xy":
        lab.job(f"a/next-{zone}", constraints=f"zone={zone}")
    found = reasons(lab.plan())
    assert found["a/next-x"] == "the free room is held for b/big"
    assert found["a/next-y"] == "the free room is held for c/big"


def test_a_job_on_probation_is_told_to_be_fixed_and_not_to_outrank_others():
    explained = on_probation().explain("b/broken")
    assert "after 1 failed start it is on probation" in explained.job.reason
    assert explained.suggestions == (
        "see `reconciler logs b/broken`, and fix the job: an edit ends its probation",
    )


def test_a_free_node_without_the_checkpoint_is_ruled_out():
    explained = away_from_its_checkpoint().explain("a/saves")
    assert explained.job.reason.startswith("waits for room on x-0, where its checkpoint is")
    assert [(each.cause, each.nodes) for each in explained.ruled_out] == [
        ("without its checkpoint", 1),
        ("too busy for 1 GPU", 1),
    ]
    assert explained.suggestions == ("remove `checkpointEvery`, to start from nothing on another node",)


def test_giving_up_a_checkpoint_is_suggested_only_where_another_node_has_room():
    lab = away_from_its_checkpoint().job("a/other").after(100)
    assert lab.explain("a/saves").suggestions == ()


def test_a_job_whose_checkpoint_is_on_a_cordoned_node_waits_for_the_node_and_not_for_room():
    lab = away_from_its_checkpoint().put("Node", "x-0", state="cordoned")
    lab.delete("Job", "b/new")
    assert reasons(lab.plan()) == {"a/saves": "waits for x-0, where its checkpoint is, to be back in service"}


def test_a_missing_secret_is_known_to_a_plan_from_a_base_and_to_the_snapshot_that_it_writes(lab):
    lab.write("machines", doc("SimulatedNode", "gpu", count=1, gpus=1))
    lab.write("projects", doc("Project", "team-a", quota=0), doc("Project", "team-b", quota=1))
    lab.write("jobs", job("victim"))
    base, after = lab.commit(), lab.top / "after.json"
    lab.apply()
    lab.write("more", job("broken", "team-b", secrets={"KEY": "hub"}))
    lab.commit()
    missing = "the secret team-b/hub is not set"
    for arguments in (["--base", base, "--after", after], ["--observed", after]):
        plan = lab.json("plan", *arguments)
        assert plan["actions"] == []
        assert missing in plan["pending"][0]["reason"]
    assert missing in lab.json("explain", "broken", "--observed", after)["suggestions"][0]


def test_advice_for_a_job_of_a_matrix_holds_when_its_document_is_edited():
    def sweep(**spec):
        return lab.job("a/sweep", matrix={"SEED": [1, 2, 3]}, **spec)

    lab = Lab().pool(gpus=2).pool("spot", taints=["spot:NoSchedule"]).projects(a=2).job("a/old").after(HOUR)
    sweep().apply()
    assert lab.explain("a/sweep-seed-3").suggestions == ()  # any room goes to the second
    assert lab.explain("a/sweep-seed-2").suggestions == (
        "for the whole matrix a/sweep, tolerate the taint `spot`: 1 node could take it",
        "for the whole matrix a/sweep, set `priority: 1`, which displaces a/old",
    )
    assert starts(sweep(priority=1).apply()) == ["a/sweep-seed-2"]


def test_advice_counts_only_the_nodes_that_have_room():
    lab = (
        Lab()
        .pool(labels={"zone": "x"})
        .pool("spot", count=3, taints=["spot:NoSchedule"], labels={"zone": "y"})
    )
    lab.projects(a=3).job("a/first").after(10).job("a/second", tolerations=["spot"]).after(10)
    lab.job("a/new").job("a/picky", constraints="zone=z", tolerations=["spot"]).apply()
    assert lab.explain("a/new").suggestions[0] == "tolerate the taint `spot`: 2 nodes could take it"
    assert lab.explain("a/picky").suggestions[0] == "drop `zone=z`: 2 nodes have y"
