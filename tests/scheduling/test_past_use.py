"""With a half-life, use beyond quota lowers a project's claim on spare GPUs."""

import msgspec
import pytest

from reconciler.calendars import CALENDAR
from reconciler.control.inspecting.snapshots import read_snapshot, snapshot_of
from reconciler.model.events import WeightsUpdated
from reconciler.reports.forecast import forecast
from tests.support.clusters import DAY, HOUR, Lab, stops

MONTH = 30 * DAY


def after_having_them_all(seconds, quota=0, **settings):
    """Two equal teams on 16 GPUs. `a` has had them all for so long, and now `b` wants them too."""
    lab = Lab().fair_share(**settings).pool(count=2, gpus=8).projects(a=quota, b=quota)
    return lab.jobs("a", 16).after(seconds).jobs("b", 16)


@pytest.mark.parametrize("patience", [0, "1d"])
@pytest.mark.parametrize(
    ("seconds", "settings", "keeps"),
    [(MONTH, {"halfLife": "7d"}, range(1, 7)), (600, {"halfLife": "7d"}, [8]), (MONTH, {}, [8])],
)
def test_a_team_that_has_had_them_all_gets_less(seconds, settings, keeps, patience):
    lab = after_having_them_all(seconds, patience=patience, **settings)
    lab.after(DAY).apply()
    assert lab.counts()["a"] in keeps
    assert lab.counts().total() == 16


def test_past_use_never_touches_a_quota():
    lab = after_having_them_all(12 * MONTH, quota=8, halfLife="7d", patience=0)
    lab.apply()
    assert lab.counts() == {"a": 8, "b": 8}


def test_use_within_quota_is_not_remembered():
    lab = after_having_them_all(0, quota=16, halfLife="7d").after(MONTH).job("b/news")
    assert {(each.past_use, each.weight_factor) for each in lab.plan().projects} == {(0, 1)}


def test_past_use_never_lowers_a_claim_to_nothing():
    lab = after_having_them_all(12 * MONTH, halfLife="7d", patience=0)
    lab.projects(**{f"idle{number}": 0 for number in range(20)}).apply()
    assert lab.records.counters.shares.weight_factors == {"default/a": 1 / 8}
    assert lab.counts()["a"] in (1, 2)


def test_past_use_fades():
    lab = after_having_them_all(MONTH, halfLife="7d", patience=0)
    lab.delete("Job", *lab.desired.jobs)
    lab.after(4 * MONTH).jobs("a", 16).jobs("b", 16).apply()
    assert lab.counts() == {"a": 8, "b": 8}


def test_without_the_half_life_it_is_forgotten():
    lab = after_having_them_all(MONTH, halfLife="7d", patience=0).after(HOUR)
    lab.fair_share(patience=0).apply()
    assert lab.counts() == {"a": 8, "b": 8}


@pytest.mark.parametrize("patience", [0, "1d"])
def test_time_alone_never_makes_two_teams_displace_each_other(patience):
    lab = after_having_them_all(MONTH, halfLife="7d", patience=patience).after(DAY)
    lab.apply()
    for _ in range(30):
        lab.now += 2 * DAY
        assert not lab.settle().actions


def test_with_daily_news_the_split_settles():
    lab = after_having_them_all(MONTH, halfLife="7d", patience=0)
    displaced = []
    for day in range(60):
        displaced.append(len(stops(lab.put("Project", "idle", limit=day + 1, weight=0).apply())))
        lab.now += DAY
    assert sum(displaced[30:]) <= 1
    assert lab.counts()["a"] in (7, 8, 9)


def test_the_plan_and_explain_show_it():
    lab = after_having_them_all(MONTH, halfLife="7d", patience=0)
    shares = {each.name: each for each in lab.apply().projects}
    (standing,) = lab.explain("a/a16").standings
    remembered = 1 - 0.5 ** (30 / 7)
    for each in (shares["a"], standing):
        assert each.past_use == pytest.approx(16 * remembered * 7 * 24 / 0.693147, rel=1e-4)
        assert each.weight_factor == pytest.approx(2 ** (-remembered / 0.5), abs=1e-3)
    assert (shares["b"].past_use, shares["b"].weight_factor) == (0, 1)


def test_a_commit_and_a_snapshot_reproduce_the_plan(tmp_path):
    lab = after_having_them_all(MONTH, halfLife="7d").after(DAY).job("b/news")
    path = tmp_path / "snapshot.json"
    path.write_bytes(msgspec.json.encode(snapshot_of(lab.observed)))
    observed = read_snapshot(path)
    plan = forecast(lab.desired, observed, observed.at, CALENDAR).plan
    assert len(stops(plan)) > 8
    assert msgspec.json.encode(plan) == msgspec.json.encode(lab.plan())


@pytest.mark.parametrize("weight", ["0.000001", "1", "1000"])
def test_past_use_counts_the_same_whatever_the_size_of_equal_weights(weight):
    lab = Lab().pool(gpus=9).fair_share(halfLife="7d")
    lab.put("Project", "a", quota=0, weight=weight).put("Project", "b", quota=0, weight=weight).apply()
    lab.commit([WeightsUpdated({"default/a": 0.6})])
    plan, _ = forecast(lab.jobs("a", 9).jobs("b", 9).desired, lab.observed, lab.now, CALENDAR)
    assert {each.name: (each.after, each.weight_factor) for each in plan.projects} == {
        "a": (3, 0.6),
        "b": (6, 1),
    }
