"""Runs of health checks that no real process can be made to have: those that vanish, or outlive SIGKILL."""

from reconciler.agent.check_schedule import STUCK_SECONDS, CheckEnd, CheckSchedule
from reconciler.model.policy import HealthCheck

GPUS = HealthCheck("gpus", ("nvidia-smi",), interval=100, timeout=10)


class Machine:
    start_seconds = 0.0

    def __init__(self, end):
        self.end, self.runs, self.starts = end, set(), 0

    def present(self):
        return list(self.runs)

    def start(self, check):
        self.runs.add(check.name)
        self.starts += 1

    def end_of(self, check):
        return self.end

    def remove(self, name):
        self.runs -= {name} if self.end else set()
        return name not in self.runs


def follow(schedule, machine, seconds, checks=(GPUS,)):
    for now in seconds:
        schedule.match(checks, machine, now)
    return [each.failure for each in schedule.results]


def test_a_run_that_cannot_be_killed_fails_is_not_doubled_and_holds_up_no_reset():
    schedule, machine = CheckSchedule(), Machine(end=None)
    assert follow(schedule, machine, range(30)) == []
    assert follow(schedule, machine, range(30, 50)) == ["timed out after 10s"]
    assert schedule.holds_up_reset(50)
    assert follow(schedule, machine, range(50, 500)) == ["hangs, and can't be killed"]
    assert machine.starts == 1 and not schedule.holds_up_reset(500)
    after_restart = CheckSchedule()
    assert follow(after_restart, machine, range(int(STUCK_SECONDS) + 1)) == ["hangs, and can't be killed"]
    machine.end = CheckEnd()
    assert follow(schedule, machine, range(500, 610)) == [""]


def test_a_run_that_vanishes_is_no_failure_until_the_third_in_a_row():
    schedule, machine = CheckSchedule(), Machine(CheckEnd("keeps vanishing", vanished=True))
    assert (follow(schedule, machine, range(6)), machine.starts) == ([], 2)
    assert (follow(schedule, machine, range(6, 100)), machine.starts) == (["keeps vanishing"], 3)
