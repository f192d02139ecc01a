"""The cases' numbers are those of the tests of NVIDIA's KAI Scheduler."""

import json
from pathlib import Path

import pytest

from reconciler.calendars import CALENDAR
from reconciler.reports.forecast import forecast
from tests.support.clusters import Lab

CASES = json.loads(Path(__file__).with_name("fair_share_cases.json").read_text())


def shares(plan):
    return {(each.name, each.group): (each.fair_share, each.before, each.after) for each in plan.projects}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_fair_share(case):
    """Jobs come in powers of two, so that a few of them make up any demand."""
    gpus = max(size for size in (1, 8, 11) if case["gpus"] % size == 0)
    lab = Lab().pool(count=case["gpus"] // gpus, gpus=gpus)
    departments = {project.get("parent") for project in case["projects"]}
    for project in case["projects"]:
        name = project["name"]
        lab.put("Project", name, **{key: project.get(key) for key in ("quota", "weight", "limit", "parent")})
        left, size = 0 if name in departments else project["demand"], 1
        while left:
            lab.job(f"{name}/j{left}", replicas=min(size, left))
            left, size = left - min(size, left), min(size * 2, case["gpus"])
    found = {
        each.name: each.fair_share
        for each in forecast(lab.desired, lab.observed, lab.now, CALENDAR).plan.projects
    }
    assert found == {project["name"]: project["fairShare"] for project in case["projects"]}


def test_each_group_has_its_own_shares_and_departments_are_summed():
    lab = Lab().pool("old", gpus=4).pool("new", gpus=2, quotaGroup="h100", labels={"fast": "yes"})
    lab.put("Project", "research")
    lab.put("Project", "a", parent="research", quota={"default": 1, "h100": 2})
    lab.put("Project", "b", parent="research", quota=1)
    lab.jobs("a", 3, constraints="fast").jobs("b", 5, constraints="!fast")
    assert shares(lab.plan()) == {
        ("research", "default"): (4, 0, 4),
        ("a", "default"): (0, 0, 0),
        ("b", "default"): (4, 0, 4),
        ("research", "h100"): (2, 0, 2),
        ("a", "h100"): (2, 0, 2),
    }
