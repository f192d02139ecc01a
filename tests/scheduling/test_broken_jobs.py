"""A job that can't run hurts nobody else."""

import pytest
from msgspec.structs import replace

from reconciler.model.prerequisites import Prerequisites, RequestBound
from tests.support.clusters import HOUR, Lab, reasons, starts, stops

SECRET = {"secrets": {"KEY": "hub"}}


def borrowed():
    return Lab().pool().projects(a=0, b=1).job("a/victim").after(HOUR)


def fail(lab, how, job_id="b/broken"):
    lab.exit(job_id, *((None, None, "refused") if how == "refused" else (127,)))


def displacements(lab, how, seconds, every):
    """When a/victim is displaced, if b/broken fails whenever it starts."""
    start, times = lab.now, []
    while lab.now < start + seconds:
        if ("a/victim", "reclaim") in stops(lab.apply()):
            times.append(lab.now - start)
        if "b/broken" in lab.running():
            fail(lab, how)
            lab.apply()
        lab.now += every
    return times


def test_a_job_whose_secret_is_missing_displaces_nothing_until_it_is_set():
    lab = borrowed().set_secrets("a/hub").job("b/broken", **SECRET)
    assert displacements(lab, "refused", 140, 10) == []
    assert "b/hub" in reasons(lab.plan())["b/broken"]
    assert stops(lab.set_secrets("b/hub").plan()) == [("a/victim", "reclaim")]


@pytest.mark.parametrize("known", [Prerequisites(), Prerequisites({}, has_unlisted_secrets=True)])
def test_a_secret_that_isnt_known_to_be_missing_holds_nothing_back(known):
    lab = borrowed().job("b/j", **SECRET)
    lab.observed = replace(lab.observed, prerequisites=known)
    assert stops(lab.plan()) == [("a/victim", "reclaim")]


@pytest.mark.parametrize(("cpu", "stopped"), [(2, [("a/victim", "reclaim")]), (3, [])])
def test_a_job_that_a_limit_range_forbids_displaces_nothing(cpu, stopped):
    lab = borrowed().job("b/j", 1, {"cpu": cpu})
    bound = RequestBound("cpu", "the LimitRange small", most=2000)
    lab.observed = replace(lab.observed, prerequisites=Prerequisites(bounds=(bound,)))
    assert stops(lab.plan()) == stopped


@pytest.mark.parametrize("how", ["refused", "exited"])
def test_a_service_that_fails_at_once_displaces_once_in_its_first_minutes(how):
    assert displacements(borrowed().job("b/broken", restart="always"), how, 140, 5) == [0]


@pytest.mark.parametrize("how", ["refused", "exited"])
def test_probation_doubles_from_five_minutes_to_six_hours(how):
    lab, lengths = borrowed().job("b/broken", restart="always"), []
    for _ in range(9):
        assert stops(lab.apply()) == [("a/victim", "reclaim")]
        fail(lab, how)
        failed_at = lab.now
        while (wake_at := lab.settle().wake_at) < lab.records.jobs["b/broken"].probation.until:
            lab.now = wake_at
        assert list(lab.running()) == ["a/victim"]
        lab.now = wake_at
        lengths.append((wake_at - failed_at) / 60)
    assert lengths == [5, 10, 20, 40, 80, 160, 320, 360, 360]


def on_probation(**spec):
    lab = borrowed().set_secrets("b/hub").job("b/broken", restart="always", **spec)
    lab.apply()
    fail(lab, "exited")
    assert not lab.after(100).apply().actions
    return lab


def test_on_probation_it_takes_free_room():
    lab = on_probation()
    lab.exit("a/victim")
    assert starts(lab.plan()) == ["b/broken"]


@pytest.mark.parametrize("edit", [{"command": ["mended"]}, {"priority": 1}])
def test_an_edit_ends_probation(edit):
    assert stops(on_probation().put("Job", "b/broken", **edit).plan()) == [("a/victim", "reclaim")]


def test_only_a_newly_set_secret_of_its_own_ends_probation():
    lab = on_probation(**SECRET)
    assert not lab.set_secrets("b/hub", "b/other", "a/hub").plan().actions
    assert stops(lab.set_secrets().set_secrets("b/hub").plan()) == [("a/victim", "reclaim")]


def test_a_good_run_ends_probation_and_the_doubling_starts_afresh():
    lab = on_probation()
    lab.exit("a/victim")
    lab.after(60)
    fail(lab, "exited")
    lab.apply()
    assert lab.records.jobs["b/broken"].probation is None
    fail(lab, "exited")
    lab.apply()
    assert lab.records.jobs["b/broken"].probation.until == lab.now + 300


@pytest.mark.parametrize(("secrets", "is_held"), [(["b/hub"], True), ([], False)])
def test_nothing_is_held_for_a_job_on_probation(secrets, is_held):
    lab = Lab().pool(gpus=2).projects(a=1, b=2).job("a/long").after(100).set_secrets(*secrets)
    lab.job("b/big", 2, **SECRET).apply()
    assert bool(lab.records.jobs["b/big"].hold) == is_held


def test_a_refused_job_tries_every_other_node_before_it_goes_back():
    lab, tried = Lab().pool(count=3).projects(b=1).job("b/broken"), []
    for _ in range(4):
        lab.apply()
        tried += lab.running()["b/broken"]
        fail(lab, "refused")
        lab.after(30)
    assert sorted(tried[:3]) == ["gpu-0", "gpu-1", "gpu-2"]


@pytest.mark.parametrize(("nodes", "started"), [(1, ["b/broken"]), (2, [])])
def test_during_probation_it_goes_back_only_if_it_has_no_other_node(nodes, started):
    lab = Lab().pool(count=nodes).projects(a=1, b=1).jobs("a", nodes - 1).job("b/broken").after(0)
    fail(lab, "refused")
    assert starts(lab.after(30).plan()) == started
    assert "b/broken" in lab.after(300).after(0).running()
