"""Nodes whose health checks fail, and nodes on which jobs keep failing."""

import random

import pytest

from reconciler.calendars import CALENDAR
from reconciler.control.applying.world_cache import WorldCache
from reconciler.model import events as e
from reconciler.model.node_reports import CheckResult
from reconciler.model.plan import Cordon
from reconciler.planning.nodes.cordons import set_cordon
from reconciler.planning.options import StepOptions
from reconciler.planning.step import advance
from reconciler.planning.world import World
from reconciler.reports.forecast import forecast
from reconciler.reports.health import health_warnings
from reconciler.reports.suspect_nodes import suspect_nodes
from tests.support.clusters import DAY, Lab, starts

GPUS = {"name": "gpus", "run": ["nvidia-smi"]}
UPGRADE = {"id": "driver-580", "run": ["upgrade"]}


def checked(count=4, **spec):
    lab = Lab().pool(count=count, gpus=2, healthChecks=[GPUS], **spec).projects(a=2)
    lab.settle()
    return lab


def say(lab, failure, *numbers, output=""):
    [check] = lab.desired.pools["gpu"].health_checks
    for number in numbers:
        lab.report(f"gpu-{number}", checks=(CheckResult("gpus", check.fingerprint, failure, output),))


def closed(lab):
    lab.settle()
    return [name for name, node in lab.records.nodes.items() if node.closed_by_checks]


def cordons(result):
    return [each.node for each in result.actions if isinstance(each, Cordon)]


def world(lab):
    return World(lab.desired, lab.observed, lab.now, CALENDAR)


def test_a_failing_node_keeps_its_jobs_and_takes_no_more_until_it_passes():
    lab = checked(1).job("a/old")
    lab.settle()
    say(lab, "exited 1", 0)
    assert not lab.job("a/new", priority=5).settle().actions and list(lab.running()) == ["a/old"]
    assert "a health check fails: see `reconciler explain gpu-0`" in lab.explain("a/new").job.reason
    say(lab, "", 0)
    assert starts(lab.settle()) == ["a/new"]


def test_room_that_was_promised_on_a_node_is_not_used_once_it_is_closed():
    lab = checked(1).job("a/old", 2)
    lab.settle()
    lab.job("a/new", 2, priority=5).step()
    assert lab.records.jobs["a/new"].claim
    say(lab, "exited 1", 0)
    assert starts(lab.settle()) == []


def test_a_check_that_fails_everywhere_closes_the_same_few_nodes():
    lab = checked(6, rollout={"maxUnavailable": "34%"})
    say(lab, "exited 1", 4)
    assert closed(lab) == ["gpu-4"]
    say(lab, "exited 1", *range(6))
    assert closed(lab) == ["gpu-0", "gpu-4"]
    assert list(health_warnings(world(lab))) == [
        "the health check gpus fails on 6 nodes of gpu; closed to new jobs: gpu-0, gpu-4; left open, as checks"
        " close at most the pool's maxUnavailable of 2: gpu-1, gpu-2, gpu-3 and 1 more;"
        " `reconciler explain gpu-0` shows its output"
    ]
    say(lab, "", 0)
    assert closed(lab) == ["gpu-1", "gpu-4"]
    lab.commit(set_cordon(lab.observed, "gpu-4", True))
    assert closed(lab) == ["gpu-1", "gpu-2", "gpu-4"]
    lab.commit(set_cordon(lab.observed, "gpu-4", False))
    assert closed(lab.put("NodePool", "gpu", rollout=None)) == ["gpu-1"]


def test_a_node_is_closed_though_another_is_down():
    lab = checked()
    lab.report("gpu-0", ready=False)
    say(lab, "exited 1", 2)
    assert closed(lab) == ["gpu-2"]


def test_only_a_pass_or_the_end_of_the_check_reopens_a_node():
    lab = checked()
    say(lab, "exited 1", 1)
    assert closed(lab) == ["gpu-1"]
    lab.report("gpu-1", ready=False, checks=None)  # the server has restarted
    assert closed(lab) == ["gpu-1"]
    lab.report("gpu-1", ready=True, checks=())  # and so has the agent
    assert closed(lab) == ["gpu-1"]
    say(lab, "", 1)
    assert closed(lab.put("NodePool", "gpu", healthChecks=[GPUS | {"run": ["other"]}])) == ["gpu-1"]
    assert closed(lab.put("NodePool", "gpu", healthChecks=None)) == []
    assert lab.log[-2:] == [e.CheckCleared("gpu-1", "gpus", passed=False), e.Reopened("gpu-1")]


def test_an_old_agent_is_said_to_run_no_checks():
    lab = checked()
    say(lab, "exited 1", 1)
    assert closed(lab) == ["gpu-1"]
    lab.report("gpu-1", checks=None, agent_version="0.2.0")
    assert closed(lab) == []
    assert list(health_warnings(world(lab))) == [
        "no health check runs on gpu-1: the agent is too old; upgrade it"
    ]


def test_a_rollout_begins_with_the_closed_node_and_reaches_healthy_ones_only_once_that_passes():
    lab = checked()
    say(lab, "exited 1", 3)
    assert closed(lab) == ["gpu-3"]
    say(lab, "exited 1", 2)
    lab.put("NodePool", "gpu", maintenance=UPGRADE)
    planned = forecast(lab.desired, lab.observed, lab.now, CALENDAR).plan
    assert cordons(planned) == ["gpu-3", "gpu-2", "gpu-0", "gpu-1"]
    first = lab.step()
    assert cordons(first) == ["gpu-3"]
    rest = lab.settle()
    assert cordons(rest) == ["gpu-2"]
    assert rest.waits[0].reason.endswith("is 1, and out of service is gpu-3 (a health check fails)")
    say(lab, "", 2, 3)
    assert cordons(lab.settle()) == ["gpu-0", "gpu-1"]


def test_results_rebuild_no_world():
    lab, cache = checked(), WorldCache()

    def step():
        kept = cache.check_out(lab.desired, lab.observed, StepOptions())
        events = advance(kept, StepOptions())[0]
        assert events == lab.step().events
        cache.check_in(kept)
        return kept

    first = step()
    say(lab, "", 0, 1)
    assert step() is first
    say(lab, "exited 1", 1, output="one")
    assert step() is first and closed(lab) == ["gpu-1"]
    say(lab, "exited 2", 1, output="two")
    assert step() is first and not first.events
    say(lab, "", 1)
    assert step() is step() is first and not closed(lab)


@pytest.mark.parametrize("seed", range(5))
def test_flapping_checks_never_close_or_drain_more_than_the_budget(seed):
    chance, lab = random.Random(seed), checked(6, rollout={"maxUnavailable": 2}).jobs("a", 6)
    lab.settle()
    lab.put("NodePool", "gpu", maintenance=UPGRADE)
    for _ in range(60):
        say(lab, chance.choice(["", "exited 1"]), *chance.sample(range(6), 2))
        lab.answer(f"gpu-{chance.randrange(6)}")
        for job_id in lab.stopping():
            lab.exit(job_id, None, interrupted=True)
        taken, nodes = lab.step(), lab.records.nodes
        failing = sum(bool(each.failed_checks) for each in nodes.values())
        assert sum(each.closed_by_checks for each in nodes.values()) == min(failing, 2)
        assert sum(each.cordoned for each in nodes.values()) <= 2
        assert not any(nodes[lab.running()[each][0]].closed_by_checks for each in starts(taken))


def three_nodes():
    lab = Lab().projects(a=1, b=1, c=1)
    for name in "xyz":
        lab.pool(name, gpus=8, labels={"pool": name})
    lab.settle()
    return lab


def end(lab, pool, *job_ids, code=1, **spec):
    for job_id in job_ids:
        lab.job(job_id, constraints=[f"pool={pool}"], **spec)
    lab.settle()
    lab.now += 100
    for job_id in lab.running():
        lab.exit(job_id, code)
    lab.settle()
    return list(suspect_nodes(world(lab)))


def test_a_node_is_suspect_while_three_peoples_jobs_fail_there_and_still_takes_jobs():
    lab = three_nodes()
    assert end(lab, "x", "a/one", "b/one") == []
    assert end(lab, "x", "c/one") == ["x-0"]
    lab.now += DAY
    assert not suspect_nodes(world(lab))
    for owner in ("ana", "bo", "cy"):
        found = end(lab, "x", f"a/{owner}", owner=owner)
    assert found == ["x-0"]
    assert end(lab, "x", "a/good", code=0) == [] and lab.records.jobs["a/good"].outcome == "succeeded"


def test_a_sweep_a_typo_or_a_common_cause_accuses_no_node():
    lab = three_nodes()
    end(lab, "x", "a/sweep", matrix={"seed": list(range(6))})
    assert end(lab, "x", "a/typo", "b/typo", "c/typo", owner="ana") == []
    lab.job("b/wide", 8, matrix={"seed": [1, 2, 3]})  # it fails on every node
    assert end(lab, "x") == []
    lab = three_nodes()
    assert end(lab, "x", "a/x", "b/x", "c/x") == ["x-0"]
    assert end(lab, "y", "a/y", "b/y", "c/y") == []
