"""What holds on random clusters with pipelines, schedules, windows and reservations. See also PLANNER_SEEDS."""

import pytest

from tests.support.clusters_random import CONTENTION, BusyTimedLab, TimedLab, seeds


@pytest.mark.parametrize("seed", seeds(40))
def test_every_plan_passes_the_checker(seed):
    lab = TimedLab(seed)
    for _ in lab.rounds(7):
        lab.apply()
