"""Whose clock a timeout goes by, a server's clock that is set, and an exit that nobody saw."""

import pytest

from reconciler.calendars import CALENDAR
from reconciler.model import events as e
from reconciler.model.node_reports import ReplicaStatus
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World
from reconciler.reports.forecast import run_to_rest
from tests.planning.test_adoption import commit
from tests.planning.test_job_life import JOB, record, running
from tests.support.clusters import HOUR, starts, stops


def test_a_node_that_keeps_time_is_left_to_judge_the_timeout_but_a_prediction_foresees_it():
    lab = running(timeout="1h")
    lab.report("gpu-0", keeps_time=True)
    future = World(lab.desired, lab.observed, lab.now, CALENDAR)
    lab.now += 2 * HOUR
    taken = lab.step()
    assert taken.events == [] and taken.wake_at > lab.now
    future.advance_to(lab.now)
    assert [each.reason for each in run_to_rest(future, StepOptions())] == ["timeout"]


def test_a_timeout_counts_from_when_the_command_began():
    lab = running(timeout="1m")
    serial = record(lab).attempt.serial
    lab.report("gpu-0", replicas=(ReplicaStatus(serial, 0, "running", starting=True),))
    lab.now += 600
    assert not lab.step().actions
    lab.report("gpu-0", replicas=(ReplicaStatus(serial, 0, "running", began_at=lab.now),))
    assert lab.step().wake_at == lab.now + 60


@pytest.mark.parametrize("seconds", [40 * 24 * HOUR, -900])
def test_a_step_of_the_clock_changes_no_duration(seconds):
    lab = running(timeout="1h").job("a/gone", gpus=0)
    lab.settle()
    lab.delete("Job", "a/gone")
    lab.settle()
    lab.now += seconds
    commit(lab, [e.ClockStepped(seconds)])
    lab.now += HOUR - 1
    assert not lab.step().actions and lab.records.removed_jobs
    lab.now += 1
    assert stops(lab.step()) == [(JOB, "timeout")]


def test_a_clock_that_was_set_back_unseen_prolongs_no_back_off():
    lab = running(restart="on-failure")
    lab.exit(JOB, 1)
    assert not starts(lab.settle())
    lab.now -= 900
    assert starts(lab.settle()) == [JOB]


@pytest.mark.parametrize(
    ("restart", "outcome"), [("never", "failed"), ("on-failure", None), ("always", None)]
)
def test_after_an_exit_that_nobody_saw_a_job_runs_again_only_by_its_restart(restart, outcome):
    lab = running(restart=restart)
    lab.now += 100
    lab.exit(JOB, None)
    assert bool(starts(lab.settle())) == (outcome is None)
    assert (record(lab).outcome, record(lab).probation) == (outcome, None)
