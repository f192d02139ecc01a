"""A lost node that comes back, many nodes that fall silent together, and a node that is forgotten."""

import pytest
from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.errors import ReconcilerError
from reconciler.model.node_reports import ReplicaStatus
from reconciler.planning.apply_event import record
from reconciler.planning.nodes.forgetting import forget_node
from reconciler.reports.timeline import Timeline
from tests.planning.test_losses import cluster, silence, waiting
from tests.support.clusters import stops, story

JOB = "a/j"


def stranded(count=1, pool=(), **spec):
    """gpu-0, which has the job's rank 0, is lost."""
    lab = cluster(count, **dict(pool)).job(JOB, **spec)
    lab.settle()
    silence(lab, "gpu-0")
    lab.now += 300
    assert lab.settle().actions == [] and lab.running() == {}
    return lab


def come_back(lab, name="gpu-0"):
    lab.report(name, ready=True, silent_since=None)


def lost(lab):
    return {name for name, node in lab.records.nodes.items() if node.lost}


def commit(lab, events):
    records = lab.records.copy()
    for event in events:
        record(records, event, lab.now)
    lab.observed = replace(lab.observed, records=records)


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_attempt_that_nothing_replaced_is_adopted(replicas):
    lab = stranded(replicas, replicas=replicas)
    attempt = lab.records.jobs[JOB].attempt
    assert "goes on if that is back first" in lab.explain(JOB).job.reason
    come_back(lab)
    lab.report("gpu-0", replicas=(ReplicaStatus(attempt.serial, 0, "running"),))
    assert lab.job("a/next").settle().actions == []
    assert lab.records.jobs[JOB].attempt == replace(attempt, stranded=False, stopped_at=0.0)
    assert not lost(lab)


@pytest.mark.parametrize(("code", "outcome"), [(0, "succeeded"), (3, "failed")])
def test_its_result_is_adopted_even_after_its_timeout_would_have_passed(code, outcome):
    lab = stranded(timeout="2m")
    come_back(lab)
    lab.exit(JOB, code)
    assert lab.settle().actions == []
    job = lab.records.jobs[JOB]
    assert (job.outcome, job.exit_code, job.attempts, job.message) == (outcome, code, 1, "")


def test_a_gang_succeeds_though_its_other_rank_ended_while_the_node_was_lost():
    lab = stranded(2, replicas=2)
    lab.exit(JOB, 0)
    lab.settle()
    come_back(lab)
    lab.exit(JOB, 0)
    lab.settle()
    assert lab.records.jobs[JOB].outcome == "succeeded"


def test_it_is_given_up_once_its_job_has_other_room():
    lab = stranded()
    assert story(lab.pool("more").settle())[-2:] == [f"stop {JOB}", f"start {JOB}"]
    assert lab.running() == {JOB: ["more-0"]}


@pytest.mark.parametrize(
    "need",
    [
        lambda lab: lab.job("b/next"),
        lambda lab: lab.put("Node", "gpu-1", state="drained"),
        lambda lab: lab.put("Node", "gpu-1", taints=["broken=yes:NoExecute"]),
        lambda lab: lab.exit(JOB, 1),
    ],
    ids=["another job", "a drain", "a taint", "a crash"],
)
def test_the_rest_of_a_gang_is_stopped_only_when_it_is_in_the_way(need):
    lab = stranded(2, replicas=2)
    need(lab)
    assert [job for job, _ in stops(lab.settle())] == [JOB]
    job = lab.records.jobs[JOB]
    assert (job.attempt, job.outcome, job.retries) == (None, None, 0)


def test_the_first_node_that_is_back_does_not_take_the_jobs_of_the_next():
    lab = cluster(2).job(JOB)
    lab.settle()
    for name in ("gpu-0", "gpu-1"):
        silence(lab, name)
    lab.now += 300
    lab.settle()
    come_back(lab, "gpu-1")
    taken = lab.settle()
    assert (taken.actions, taken.wake_at) == ([], lab.now + 15)
    lab.now += 15
    lab.settle()
    assert lab.running() == {JOB: ["gpu-1"]}


def test_usage_counts_the_time_away_only_if_the_attempt_is_adopted():
    started = next(each for each in stranded().log if isinstance(each, e.Started))
    log = [(0, started), (300, e.Stranded(JOB, "gpu-0")), (900, e.Adopted(JOB))]
    timeline = Timeline()
    timeline.feed(e.LoggedEvent(serial, *each) for serial, each in enumerate(log[:2], 1))
    assert ([each[-2:] for each in timeline.gpu_spans()], timeline.queued) == ([(0, 300)], {JOB: 300})
    timeline.feed([e.LoggedEvent(3, *log[2])])
    assert [each[-2:] for each in timeline.gpu_spans()] == [(0, 300), (300, float("inf"))]
    assert not timeline.queued


@pytest.mark.parametrize(
    ("count", "silent", "apart", "patience"),
    [(5, 3, 0, 1800), (3, 3, 30, 1800), (6, 3, 0, 300), (2, 2, 0, 300), (3, 3, 140, 300)],
)
def test_most_nodes_that_fall_silent_together_get_six_times_as_long(count, silent, apart, patience):
    lab = cluster(count)
    lab.settle()
    began = lab.now
    for number in range(silent):
        lab.now = began + number * apart
        silence(lab, f"gpu-{number}")
        taken = lab.settle()
    assert ("own network" in waiting(taken)["gpu-0"]) == (patience > 300)
    lab.now = began + patience - 1
    lab.settle()
    assert not lost(lab)
    lab.now += 1
    lab.settle()
    assert "gpu-0" in lost(lab)


def test_the_longer_wait_outlasts_the_return_of_the_others_but_not_its_own():
    lab = cluster(3)
    lab.settle()
    for name in lab.records.nodes:
        silence(lab, name)
    lab.settle()
    lab.now += 600
    come_back(lab, "gpu-0")
    come_back(lab, "gpu-1")
    lab.settle()
    silence(lab, "gpu-0")
    lab.now += 300
    lab.settle()
    assert lost(lab) == {"gpu-0"}


@pytest.mark.parametrize("still_reported", [True, False])
def test_forgetting_a_silent_node_frees_its_jobs_at_once(still_reported):
    lab = cluster(2, lostAfter="never").job(JOB)
    lab.settle()
    with pytest.raises(ReconcilerError, match="not silent"):
        forget_node(lab.observed, "gpu-0")
    silence(lab, "gpu-0")
    commit(lab, forget_node(lab.observed, "gpu-0"))
    if not still_reported:
        lab.delete("SimulatedNode", "gpu")
        lab.observed = replace(lab.observed, nodes={"gpu-1": lab.observed.nodes["gpu-1"]})
    lab.settle()
    assert (lab.running(), list(lab.records.nodes)) == ({JOB: ["gpu-1"]}, ["gpu-1"])


def test_forget_stops_no_gang_that_has_finished_its_part_there():
    lab = cluster(2).job(JOB, replicas=2)
    lab.settle()
    lab.exit(JOB, rank=1)
    silence(lab, "gpu-1")
    with pytest.raises(ReconcilerError, match="has finished its part on gpu-1"):
        forget_node(lab.observed, "gpu-1")
